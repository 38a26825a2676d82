"""A profiler's summary of kernels: sums by name, with no timeline."""

from dataclasses import dataclass

import pandas as pd

KERNEL_SUMS = {
    "name": "object",  # as printed, so perhaps cut short; two kernels may then share one
    "calls": "int64",
    "total_ns": "int64",  # summed durations
}


@dataclass(frozen=True, eq=False)
class KernelTable:
    label: str
    kernels: pd.DataFrame  # KERNEL_SUMS, of kernels and copies only: no operators or annotations
    rank: int | None = None  # None for a table of nsys, which adds up all the GPUs of its report
    unlisted_ns: int = 0  # the part of the table's own total that is in rows it left out

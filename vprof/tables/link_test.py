"""What nccl-tests measured of the link between GPUs."""

from dataclasses import dataclass

import pandas as pd

LINK_SIZES = {
    "operation": "object",  # as in the kernel catalog: all_reduce, all_gather, ..., unknown
    "ranks": "Int64",  # missing where the list of devices was left out
    "bytes": "int64",  # the whole buffer, so for all_gather and reduce_scatter every rank's share together
    "time_us": "float64",  # out of place, as vLLM calls it
    "bus_gb_s": "float64",
}


@dataclass(frozen=True, eq=False)
class LinkTest:
    label: str
    sizes: pd.DataFrame  # LINK_SIZES, in the file's order
    hosts: int | None = None  # that its list of devices names

"""The events of a trace. Times are nanoseconds on the capture's own clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd


class OpKind(IntEnum):
    KERNEL = 0
    GRAPH = 1  # a whole replay whose kernels were not traced
    COPY = 2
    SET = 3


_EVENT = {
    "start_ns": "int64",
    "end_ns": "int64",
    "name": "int32",  # an index into the capture's `names`
}

OPS = {
    **_EVENT,  # copies are named "Memcpy HtoD", "Memcpy DtoH", "Memcpy DtoD", "Memcpy PtoP"...; sets "Memset"
    "kind": "int8",  # an OpKind
    "stream": "int32",
    "correlation": "int64",  # that of the call that launched it, unique only within a process; -1 if unknown
    "grid_x": "int32",  # 0 if unknown, or not a kernel
    "grid_y": "int32",
    "grid_z": "int32",
    "bytes": "int64",  # of a copy or set, or of a collective where the trace gives it on the kernel; else 0
}

CALLS = {
    **_EVENT,  # CUDA runtime and driver calls, without a version suffix: "cudaLaunchKernel"
    "thread": "int64",
    "correlation": "int64",
}

RANGES = {
    **_EVENT,  # NVTX ranges and marks (which end where they start), and PyTorch's annotations and operators
    "thread": "int64",
    "payload": "int32",  # an index into `names` of a JSON object, such as NCCL's message size; -1 if none
}


@dataclass(frozen=True)
class Events:
    """What one process did, with the operations of one of its GPUs. Each frame is sorted by `start_ns`."""

    names: list[str]
    ops: pd.DataFrame
    calls: pd.DataFrame
    ranges: pd.DataFrame


def empty_frame(columns: Mapping[str, str]) -> pd.DataFrame:
    return pd.DataFrame({name: np.empty(0, dtype) for name, dtype in columns.items()})

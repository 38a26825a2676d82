"""What a trace shows of a start. Times are seconds from the beginning of the capture."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Activity = Literal["nccl_setup", "module_load", "copy_to_gpu", "graph_capture", "file_read", "compiler"]


class Busy(NamedTuple):
    """A stretch of one activity in one process. Events close together are joined."""

    pid: int
    activity: Activity
    start_s: float
    end_s: float
    bytes: int = 0


class WorkerCall(NamedTuple):
    """A call of one of the methods by which a vLLM worker starts, as vprof's plug-in marks it."""

    pid: int
    method: str
    start_s: float
    end_s: float | None  # None if it had not returned when the capture ended


@dataclass(frozen=True)
class StartupTrace:
    label: str
    origin_s: float | None  # the capture's beginning on a log's clock (see tables.log)
    busy: tuple[Busy, ...]
    calls: tuple[WorkerCall, ...]
    ranks: dict[int, int]  # by pid
    last_event_s: float
    replayed: bool  # graphs ran after the last one was captured

"""What is kept of a log. All text is redacted.

Logs name no year or time zone, so times are seconds on the log's own clock, from 1 January.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import pandas as pd

from vprof.tables.line_kinds import LineKind

DAY_S = 86_400
YEAR_S = 365 * DAY_S
_DAYS_BEFORE_MONTH = (0, *accumulate((31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))

# One row for each periodic line. A line gives either the figures up to `preemptions`, or those after it.
STATS = {
    "number": "int64",  # of the line
    "service": "category",
    "time_s": "float64",
    "engine": "float32",
    "prompt_tokens_per_s": "float32",
    "tokens_per_s": "float32",
    "requests": "float32",  # running at the end of the window
    "waiting": "float32",
    "deferred": "float32",  # of the waiting, those held back by something other than room
    "kv_percent": "float32",
    "prefix_cache_hit_percent": "float32",  # over the latest requests, not over the window
    "preemptions": "float32",  # in the window; a line names them only if there were any
    "acceptance_length": "float32",
    "drafted_tokens": "float32",
    "by_position": "category",  # the acceptance rates as logged, such as "0.800, 0.550"; empty if none
}

# One row for each line of --enable-logging-iteration-details that times a step.
ITERATIONS = {
    "number": "int64",
    "service": "category",
    "time_s": "float64",
    "engine": "float32",
    "prompt_tokens": "float32",
    "decoding": "float32",  # requests
    "decoding_tokens": "float32",  # with their drafts
    "ms": "float32",
}


def clock_s(month: int, day: int, hour: int, minute: int, second: float) -> float:
    return (_DAYS_BEFORE_MONTH[month - 1] + day - 1) * DAY_S + hour * 3600 + minute * 60 + second


class Line(NamedTuple):
    log: str  # the file's label
    number: int  # as an editor counts: a progress bar's redraws share one
    time_s: float | None  # its own stamp, else the latest before it
    stamped: bool
    service: str  # the container, pod or host that Docker, Kubernetes or journald put in front
    node: str  # the address that Ray put in front
    process: str  # such as "Worker_TP0"
    pid: int | None
    kind: LineKind
    text: str  # without prefixes
    values: Mapping[str, str]  # the wording's named groups

    def figure(self, name: str) -> float | None:
        return float(self.values[name]) if name in self.values else None


def names_the_frontend(process: str) -> bool:
    """vLLM calls its API server "APIServer", or "ApiServer_0" where there are several."""
    return process.lower().startswith("apiserver")


def is_foreign(line: Line) -> bool:
    """Whether it is an exception whose traceback has no frame of vLLM's."""
    return line.kind is LineKind.REASON and "file" in line.values


@dataclass(frozen=True, eq=False)
class Log:
    label: str
    lines: tuple[Line, ...]  # in the file's order
    stats: pd.DataFrame
    from_vllm: bool  # it holds a line of vLLM's or a known error
    iterations: pd.DataFrame

    def __bool__(self) -> bool:
        return self.from_vllm

    def to_frames(self) -> dict[str, pd.DataFrame]:
        """Flat frames, each with a `log` column, so that those of several logs can share a table."""
        lines = pd.DataFrame(self.lines, columns=Line._fields)
        lines["kind"] = [line.kind.value for line in self.lines]
        lines["values"] = [json.dumps(dict(line.values)) for line in self.lines]
        return {
            "log_lines": lines.astype({"time_s": "float64", "pid": "float64"}).assign(from_vllm=self.from_vllm),
            "log_stats": self.stats.astype({"service": str, "by_position": str}).assign(log=self.label),
            "log_iterations": self.iterations.astype({"service": str}).assign(log=self.label),
        }

    @classmethod
    def from_frames(cls, frames: Mapping[str, pd.DataFrame]) -> "Log":
        """The inverse of `to_frames`, for the rows of one log."""
        frame = frames["log_lines"].astype({"time_s": "float64", "pid": "float64", "stamped": bool})
        frame["values"] = frame["values"].map(json.loads)
        # A later release may know kinds of line that this one does not.
        known_kinds = {kind.value: kind for kind in LineKind}
        frame["kind"] = [known_kinds.get(value, LineKind.OTHER) for value in frame["kind"]]
        frame = frame.astype({"pid": "Int64"}).astype(object)
        rows = frame.where(frame.notna(), None)[list(Line._fields)].itertuples(index=False)
        lines = tuple(map(Line._make, rows))
        stats, iterations = (
            frames[name].reindex(columns=list(dtypes)).astype(dtypes).reset_index(drop=True)
            for name, dtypes in (("log_stats", STATS), ("log_iterations", ITERATIONS))
        )
        return cls(lines[0].log if lines else "", lines, stats, bool(frame["from_vllm"].any()), iterations)

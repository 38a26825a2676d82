"""A run in the trace event format, for ui.perfetto.dev: all ranks on one clock, written one rank at a time."""

import gzip
import heapq
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import pandas as pd

from vprof.errors import VprofError
from vprof.phrases import step_noun
from vprof.run.export_tables import event_frames
from vprof.run.loaded import LoadedRun
from vprof.tables.export_format import PERFETTO_OPENING
from vprof.trace.comm.calls import collective_frames
from vprof.trace.rank.frames import OP_FRAMES
from vprof.trace.step_tables import step_frame

_BATCH_ROWS = 50_000
_OP_COLUMNS = ["start_ns", "end_ns", "name", "stream", "role", "step", "own_ns", "correlation"]

# A name, a category, and slices: `start_ns`, `end_ns`, `name`, and any other columns as their arguments.
Track = tuple[str, str, pd.DataFrame]


def write_perfetto(run: LoadedRun, path: Path) -> None:
    processes = run.trace.processes
    if not processes:
        raise VprofError(f"{run.label}: --format perfetto needs a trace that holds events.")
    zero_s = _seconds_before_zero(run)
    about = json.dumps({"simulated": run.trace.simulated, "first_gpu_operation_s": zero_s})
    collectives, steps = collective_frames(run.trace, run.token_bytes), step_frame(run.trace)
    with gzip.open(path, "wb", compresslevel=3) if path.suffix == ".gz" else path.open("wb") as file:
        file.write(f'{PERFETTO_OPENING}{about[1:]},"displayTimeUnit":"ns","traceEvents":[\n'.encode())
        separator = b""
        for index in range(len(processes)):
            tracks = _tracks(run, index, steps, next(collectives, None))
            for events in _events(index + 1, _title(run, index), tracks, zero_s * 10**9):
                file.write(separator + b",\n".join(map(msgspec.json.encode, events)))
                separator = b",\n"
        file.write(b"\n]}\n")


def _seconds_before_zero(run: LoadedRun) -> int:
    """Perfetto drops what has a negative time, and the host is at work before the first GPU operation."""
    earliest_ns = 0
    for process, shift_ns in zip(run.trace.processes, run.trace.shifts, strict=True):
        events = run.trace_files.events(process)
        firsts = [frame["start_ns"].iloc[0] for frame in (events.ops, events.calls, events.ranges) if len(frame)]
        earliest_ns = min([earliest_ns, *(int(first) + shift_ns for first in firsts)])
    return math.ceil(-earliest_ns / 1e9)


def _title(run: LoadedRun, index: int) -> str:
    process = run.trace.processes[index]
    capture = run.trace.captures[process.capture]
    who = (process.name or "process") if process.rank is None else f"rank {process.rank}"
    where = [process.gpu, capture.host, f"pid {process.pid}", "simulated" if capture.simulated else None]
    return f"{who} ({', '.join(filter(None, where))})"


def _tracks(run: LoadedRun, index: int, run_steps: pd.DataFrame, collectives: pd.DataFrame | None) -> Iterator[Track]:
    """`collectives` is None for a process that is no rank."""
    if collectives is not None:
        own = run.trace.by_rank[run.trace.by_rank["rank"] == run.trace.processes[index].rank]
        steps = own[["start_ns", "end_ns", "step"]].merge(
            run_steps[["step", "phase", "requests", "tokens", "stall"]], on="step"
        )
        yield "steps", "step", steps.assign(name=steps["phase"].map(step_noun))
        # A collective first waits for the last rank to arrive, and then all transfer together.
        waits = collectives[collectives["wait_ns"].fillna(0) > 0]
        end_ns = waits["end_ns"] - waits["transfer_ns"]
        waits = waits.assign(start_ns=end_ns - waits["wait_ns"], end_ns=end_ns, name="waiting")
        yield "waiting for other ranks", "wait", waits[["start_ns", "end_ns", "name", "operation", "step"]]
    frames = event_frames(run, index)
    ops = pd.concat([frames[name][_OP_COLUMNS].astype({"name": object}) for name in OP_FRAMES], ignore_index=True)
    for stream, rows in ops.groupby("stream"):
        yield f"GPU stream {stream}", "gpu", rows.drop(columns="stream")
    for name, category, what in (("nvtx", "range", "ranges"), ("api_calls", "call", "CUDA calls")):
        for thread, rows in frames[name].groupby("thread") if name in frames else ():
            yield f"thread {thread}: {what}", category, rows.drop(columns=["rank", "thread", "process"])


def _events(pid: int, title: str, tracks: Iterator[Track], zero_ns: int) -> Iterator[Sequence[object]]:
    yield _naming("process", title, pid, 0)
    # Perfetto takes a thread id to mean one thread in the whole file.
    first_tid = pid << 20
    for name, category, slices in tracks:
        slices = slices.sort_values(["start_ns", "end_ns"], ascending=[True, False])
        starts, ends = ((slices[key].astype("int64") + zero_ns).tolist() for key in ("start_ns", "end_ns"))
        lanes = assign_lanes(starts, ends, nest=category in ("range", "call"))
        lane_count = max(lanes, default=-1) + 1
        for lane in range(lane_count):
            yield _naming("thread", f"{name}, overlap {lane}" if lane else name, pid, first_tid + lane)
        for low in range(0, len(slices), _BATCH_ROWS):
            batch = slices.iloc[low : low + _BATCH_ROWS].drop(columns=["start_ns", "end_ns"])
            yield [
                {
                    "ph": "X",
                    "cat": category,
                    "name": fields.pop("name") or "(no name)",
                    "pid": pid,
                    "tid": first_tid + lanes[row],
                    "ts": starts[row] / 1000,
                    "dur": (ends[row] - starts[row]) / 1000,
                    "args": {key: value for key, value in fields.items() if value is not None},
                }
                for row, fields in enumerate(batch.astype(object).where(batch.notna(), None).to_dict("records"), low)
            ]
        first_tid += lane_count


def _naming(what: str, name: str, pid: int, tid: int) -> list[object]:
    named = {"name": {"name": name}, "sort_index": {"sort_index": tid or pid}}
    return [{"ph": "M", "name": f"{what}_{key}", "pid": pid, "tid": tid, "args": args} for key, args in named.items()]


def assign_lanes(starts: Sequence[int], ends: Sequence[int], nest: bool) -> list[int]:
    """A lane for each slice, so that no two in a lane cross. With `nest`, those in lane 0 may hold each other.

    The slices are in order of start, and of two that start together the longer is first.
    """
    lanes, count = [], 1
    open_ends: list[int] = []  # in lane 0
    busy: list[tuple[int, int]] = []  # when each other lane is free again
    free: list[int] = []
    for start, end in zip(starts, ends, strict=True):
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if not open_ends or (nest and end <= open_ends[-1]):
            open_ends.append(end)
            lanes.append(0)
            continue
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes.append(heapq.heappop(free) if free else count)
        count = max(count, lanes[-1] + 1)
        heapq.heappush(busy, (end, lanes[-1]))
    return lanes

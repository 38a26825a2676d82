"""A run as the tables of an export."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from vprof.analysis.rank.frames import HOST_FRAMES, OP_FRAMES, host_frames
from vprof.analysis.rank.tables import RankPlan
from vprof.catalog.markers import PLUGIN_PREFIX
from vprof.pipeline.answers import Answers
from vprof.pipeline.frames import EVENT_FRAMES, member_frames, pieces
from vprof.tables.export_format import Piece, rows_frame
from vprof.tables.startup_trace import StartupTrace

# They tell of the run and of its steps wherever in time they lie.
_PLUGIN_FACTS = (f"{PLUGIN_PREFIX}rank ", f"{PLUGIN_PREFIX}output ")


def export_pieces(answers: Answers) -> Iterator[Piece]:
    yield from answers.documents.pieces(embedded_logs=not answers.inputs.documents.logs)
    if not answers.traced.traces:
        return
    yield from _captures(answers)
    yield from pieces(answers, ("ranks", "steps", "budget"))
    stepped = answers.joined.by_rank["rank"].unique() if answers.options.window else ()
    for name, calls in pieces(answers, ["collectives"]):
        yield name, calls[calls["step"].notna() | ~calls["rank"].isin(stepped)]
    processes: list[tuple[object, ...]] = []
    for index, member in enumerate(answers.joined.members):
        frames, process = event_frames(answers, index), member.process
        yield from frames.items()
        events = sum(map(len, frames.values()))
        events_ns = sum(int((frame["end_ns"] - frame["start_ns"]).sum()) for frame in frames.values())
        place = (index, member.capture, member.rank, process.pid, process.device if process.device >= 0 else None)
        named = (process.gpu, process.name, process.claimed_rank, process.claimed_world)
        processes.append((*place, *named, events, events_ns))
    yield "processes", rows_frame("processes", processes)


def event_frames(answers: Answers, index: int) -> dict[str, pd.DataFrame]:
    """A member's events. A window keeps whole steps, as part of one would pass for a short step when read again."""
    frames = member_frames(answers, index, EVENT_FRAMES)
    joined, member = answers.joined, answers.joined.members[index]
    if not answers.options.window or member.rank is None or joined.host_only:
        return frames
    frames |= _whole_steps(answers, index, frames)
    if not set(HOST_FRAMES) <= set(frames):
        return frames
    gpus = [frames] + [
        _whole_steps(answers, other, member_frames(answers, other, OP_FRAMES))
        for other, peer in enumerate(joined.members)
        if other != index and (peer.capture, peer.process.pid) == (member.capture, member.process.pid)
    ]
    ops = pd.concat([gpu[name][["launch_ns", "start_ns", "end_ns"]] for gpu in gpus for name in OP_FRAMES])
    if ops.empty:
        return frames | {name: frames[name].iloc[:0] for name in HOST_FRAMES}
    launches = ops["launch_ns"].fillna(ops["start_ns"])
    events = answers.traced.events(member)
    calls, ranges = (
        frame.assign(rank=member.rank, process=index)
        for frame in host_frames(events, RankPlan(), joined.shifts[index]).values()
    )
    facts = np.array([name.startswith(_PLUGIN_FACTS) for name in ranges["name"].cat.categories], bool)
    during = (ranges["end_ns"] >= launches.min()) & (ranges["start_ns"] <= ops["end_ns"].max())
    return frames | {
        # A launch without its kernel would read as a lost kernel.
        "api_calls": calls[(calls["end_ns"] >= launches.min()) & (calls["start_ns"] <= launches.max())],
        "nvtx": ranges[during | facts[ranges["name"].cat.codes]],
    }


def _whole_steps(answers: Answers, index: int, frames: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    if answers.joined.all_tables[index].steps.empty:
        return {name: frames[name] for name in OP_FRAMES}
    return {name: frames[name][frames[name]["step"].notna()] for name in OP_FRAMES}


def _captures(answers: Answers) -> Iterator[Piece]:
    shifts = {
        member.capture: shift for member, shift in zip(answers.joined.members, answers.joined.shifts, strict=True)
    }
    for index, (trace, survey) in enumerate(zip(answers.traced.traces, answers.traced.surveys, strict=True)):
        capture, file = survey.capture, Path(trace.source.label).name
        about = (index, file, capture.profiler, capture.host, capture.command, capture.utc_origin_ns)
        more = (shifts.get(index, 0), capture.stacks, capture.simulated, json.dumps(capture.warnings))
        yield "captures", rows_frame("captures", [(*about, *more)])
        if survey.startup:
            yield from _startup(index, survey.startup)


def _startup(index: int, trace: StartupTrace) -> Iterator[Piece]:
    tables: dict[str, list[tuple[object, ...]]] = {
        "startup_traces": [(trace.label, trace.origin_s, trace.last_event_s, trace.replayed)],
        "startup_activity": [(row.pid, row.activity, row.start_s, row.end_s, row.bytes) for row in trace.busy],
        "startup_calls": [(row.pid, row.method, row.start_s, row.end_s) for row in trace.calls],
        "startup_ranks": list(trace.ranks.items()),
    }
    return ((name, rows_frame(name, [(index, *row) for row in rows])) for name, rows in tables.items())

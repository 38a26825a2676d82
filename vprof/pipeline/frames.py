"""The run's events as frames, rank by rank."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from vprof.analysis.comm.report import collective_frames
from vprof.analysis.rank.frames import HOST_FRAMES, OP_FRAMES, host_frames, op_frames
from vprof.analysis.rank.tables import RankPlan
from vprof.analysis.summary import budget_frame
from vprof.errors import VprofError
from vprof.pipeline.answers import Answers
from vprof.readers.sqlite import open_database, quoted
from vprof.readers.traces import NSYS_KINDS, Trace
from vprof.tables.events import TABLES, Events
from vprof.tables.export_format import SCHEMAS, Piece

EVENT_FRAMES = (*OP_FRAMES, *HOST_FRAMES)
FRAMES = ("ranks", *EVENT_FRAMES, "collectives", "steps", "budget")

_NO_EVENTS = Events(
    [], *(pd.DataFrame({name: np.empty(0, dtype) for name, dtype in table.items()}) for table in TABLES.values())
)


def pieces(answers: Answers, names: Sequence[str]) -> Iterator[Piece]:
    """Each named frame in one or more pieces, so that only one rank is in memory at a time."""
    joined = answers.joined
    small = {
        "ranks": lambda: joined.rank_frame,
        "steps": lambda: answers.steps.steps,
        "budget": lambda: budget_frame(joined.phases),
    }
    yield from ((name, make()) for name, make in small.items() if name in names)
    if "collectives" in names:
        yield from (("collectives", calls) for calls in collective_frames(joined, answers.token_bytes))
        if not joined.ranks:
            yield "collectives", pd.DataFrame(columns=SCHEMAS["collectives"].names)
    if set(names) & set(EVENT_FRAMES):
        for index in range(len(joined.members)) or [None]:
            yield from ((name, frame) for name, frame in member_frames(answers, index, names).items() if name in names)


def whole_frame(answers: Answers, name: str) -> pd.DataFrame:
    parts = [part.drop(columns="process", errors="ignore") for _, part in pieces(answers, [name])]
    for column in parts[0].select_dtypes("category"):
        categories = pd.Index(
            np.concatenate([part[column].cat.categories.to_numpy(object) for part in parts]), dtype=object
        ).unique()
        parts = [part.assign(**{column: part[column].cat.set_categories(categories)}) for part in parts]
    return pd.concat(parts, ignore_index=True)


def member_frames(answers: Answers, index: int | None, names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """With no member, the frames' columns and no rows."""
    joined, events, plan, shift_ns, rank, steps, first_gpu = answers.joined, _NO_EVENTS, RankPlan(), 0, None, None, True
    if index is not None:
        member = joined.members[index]
        events = answers.traced.events(member)
        plan, shift_ns, rank = answers.traced.plans[index], joined.shifts[index], member.rank
        steps = None if rank is None else joined.pairing.step_numbers[index]
        # A process's calls and ranges are listed once, however many GPUs it drives.
        first_gpu = all(
            (other.capture, other.process.pid) != (member.capture, member.process.pid)
            for other in joined.members[:index]
        )
    frames = op_frames(events, plan, steps, shift_ns) if set(names) & set(OP_FRAMES) else {}
    if first_gpu and set(names) & set(HOST_FRAMES):
        frames |= host_frames(events, plan, shift_ns)
    for frame in frames.values():
        frame.insert(
            0,
            "rank",
            pd.arrays.IntegerArray(np.full(len(frame), rank or 0, np.int32), np.full(len(frame), rank is None)),
        )
        frame.insert(len(frame.columns), "process", np.full(len(frame), index or 0, np.int32))
    return frames


def nsys_traces(answers: Answers, wanted_for: str) -> list[Trace]:
    if traces := [trace for trace in answers.traced.traces if trace.kind in NSYS_KINDS]:
        return traces
    raise VprofError(f"{answers.label}: {wanted_for} needs an nsys report, or nsys's own SQLite export.")


def nsys_table(answers: Answers, name: str) -> pd.DataFrame:
    """With several reports, a `file` column tells their rows apart."""
    known: set[str] = set()

    def read(path: Path, label: str) -> pd.DataFrame | None:
        with open_database(path, label) as database:
            known.update(database.tables)
            if not any(table.lower() == name.lower() for table in database.tables):
                return None
            return pd.read_sql(f"SELECT * FROM {quoted(name)}", database.connection, dtype_backend="numpy_nullable")

    traces, frames = nsys_traces(answers, "table()"), []
    for trace in traces:
        frame = trace.with_database(lambda path: read(path, trace.source.label), whole=True)  # noqa: B023 - called at once
        if frame is not None:
            frames.append(frame.assign(file=trace.source.label) if len(traces) > 1 else frame)
    if not frames:
        listing = ", ".join(sorted(table for table in known if not table.startswith("ENUM_")))
        raise VprofError(f"{answers.label}: has no table '{name}'; nsys leaves out empty ones. It has: {listing}.")
    return pd.concat(frames, ignore_index=True)

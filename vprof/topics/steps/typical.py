"""One step as it ran on each rank: the budget row that owns each instant, on the run's clock."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vprof import intervals
from vprof.catalog.roles import ROWS
from vprof.intervals import Array
from vprof.render.chart import MOST_LANES
from vprof.run.loaded import LoadedRun
from vprof.tables.events import Events
from vprof.trace.comm.matching import UNSPLIT
from vprof.trace.phases import Phase
from vprof.trace.rank.timeline import OP_ROLES, Timeline
from vprof.trace.run_trace import RunTrace

MOST_SLICES = 20_000  # for each rank


@dataclass(frozen=True)
class Stretch:
    """A step, or the whole capture where no step was timed."""

    step: int | None
    phase: str | None
    start_ns: int
    end_ns: int
    ranks: list[int]  # those that took part, as positions in `RunTrace.ranks`


@dataclass(frozen=True)
class TypicalStep:
    stretch: Stretch
    slices: dict[int | None, pd.DataFrame]  # by rank, of as many ranks as a chart has room for
    sampled: bool
    collectives_matched: bool
    clock_words: str


def typical_step(run: LoadedRun) -> TypicalStep | None:
    """Its events are read again, one rank at a time."""
    trace = run.trace
    stretch = None if trace.host_only else _typical_stretch(trace)
    if stretch is None:
        return None
    if stretch.step is None and (window := run.options.window):
        low_ns, high_ns = (int(min(max(seconds * 1e9, 0), stretch.end_ns)) for seconds in window)
        stretch = replace(stretch, start_ns=low_ns, end_ns=high_ns)
    slices, sampled = {}, False
    for index in stretch.ranks[:MOST_LANES]:
        process = trace.ranks[index]
        slices[process.rank], thinned = _rank_slices(trace, index, run.trace_files.events(process), stretch)
        sampled |= thinned
    matched = any(peers.any() for peers in trace.matching.peers)
    return TypicalStep(stretch, slices, sampled, matched, clock_words(trace, stretch))


def clock_words(trace: RunTrace, stretch: Stretch) -> str:
    """Sentences, each after a space, on how well the ranks' lanes lie together."""
    words = " The ranks are on one clock." * (len(stretch.ranks) > 1)
    if not _clocks_fitted(trace, stretch.ranks):
        words += " No collectives were matched to set it by, so it is only as good as the hosts' own clocks."
    return words + " Ranks that took no part in it are left out." * (len(stretch.ranks) < len(trace.ranks))


def median_step(trace: RunTrace, phase: Phase) -> int:
    """Of the steady steps at the commonest batch."""
    steps = trace.steady_steps(phase.name)
    usual = steps[steps["requests"] == phase.batch] if phase.batch else steps
    return int(usual["ms"].sort_values(kind="stable").index[(len(usual) - 1) // 2])


def step_stretch(trace: RunTrace, step: int) -> Stretch:
    rows = trace.by_rank[trace.by_rank["step"] == step]
    ranks = [index for index, numbers in enumerate(trace.step_numbers) if step in numbers]
    return Stretch(step, trace.steps["phase"][step], int(rows["start_ns"].min()), int(rows["end_ns"].max()), ranks)


def _clocks_fitted(trace: RunTrace, ranks: list[int]) -> bool:
    fitted = {trace.ranks[index].capture for rank, fit in trace.matching.clocks.items() for index in (rank, fit.leader)}
    captures = {trace.ranks[index].capture for index in ranks}
    return len(captures) < 2 or captures <= fitted


def _typical_stretch(trace: RunTrace) -> Stretch | None:
    if (phase := trace.main_phase) and phase.damaged_steps and not phase.budget_ms:
        return None  # lost records would be drawn as idle time
    if phase:
        return step_stretch(trace, median_step(trace, phase))
    ranks = [index for index, table in enumerate(trace.tables) if table.span_ns]
    if not ranks:
        return None
    ends = [(trace.ranks[index].last_ns or 0) + trace.shifts[index] for index in ranks]
    return Stretch(None, None, 0, max(ends), ranks)


def _rank_slices(trace: RunTrace, index: int, events: Events, stretch: Stretch) -> tuple[pd.DataFrame, bool]:
    """start_ns, end_ns and row of slices that do not overlap; and whether there were so many that they are a sample."""
    shift_ns = trace.shifts[index]
    low, high = stretch.start_ns - shift_ns, stretch.end_ns - shift_ns
    timeline = Timeline(_around(events, low, high))
    layers = _layers(timeline, trace.tables[index].collectives, trace.matching.transfer_ns[index])
    # Before a rank's capture began, and after it ended, nothing is known: that is not idle time.
    low, high = max(low, timeline.start[0]), min(high, timeline.end.max())
    edges = np.unique(np.concatenate([times for _, *both in layers for times in both]).clip(low, high))
    if sampled := len(edges) > MOST_SLICES:
        edges = np.linspace(low, high, MOST_SLICES + 1).astype(np.int64)
    row = np.full(len(edges) - 1, ROWS.index("idle_gpu"))
    for name, start, end in layers:
        row[intervals.innermost(start, end, edges[:-1]) >= 0] = ROWS.index(name)
    first = np.flatnonzero(np.diff(row, prepend=-1))
    edges = np.append(edges[first], edges[-1]) + shift_ns
    return pd.DataFrame({"start_ns": edges[:-1], "end_ns": edges[1:], "row": np.array(ROWS)[row[first]]}), sampled


def _around(events: Events, low: int, high: int) -> Events:
    """The operations between two times, and one on either side, which bound the gaps there."""
    first = np.searchsorted(np.maximum.accumulate(events.ops["end_ns"].to_numpy()), low)
    last = np.searchsorted(events.ops["start_ns"].to_numpy(), high)
    ops = events.ops.iloc[max(first - 1, 0) : last + 1]
    return replace(events, ops=ops, calls=events.calls[events.calls["correlation"].isin(ops["correlation"])])


def _layers(timeline: Timeline, calls: pd.DataFrame, transfer_ns: Array) -> list[tuple[str, Array, Array]]:
    """Each covers those before it, as compute hides communication in the budget."""
    owned = {
        role: intervals.disjoint(timeline.ownership.begin, timeline.end, timeline.role == code)
        for code, role in enumerate(OP_ROLES)
    }
    end = calls["end_ns"].to_numpy()
    split = (transfer_ns != UNSPLIT) & (end > timeline.start[0]) & (end <= timeline.end.max())

    def last_part(length_ns: Array) -> tuple[Array, Array]:
        start = (end - length_ns)[split]
        order = np.argsort(start)
        return start[order], end[split][order]

    return [
        ("idle_host", *timeline.host_waits[:2]),
        ("comm", *owned.pop("comm")),
        ("comm_wait", *last_part(calls["time_ns"].to_numpy())),
        ("comm_transfer", *last_part(transfer_ns)),
        *((role, *times) for role, times in owned.items()),
    ]

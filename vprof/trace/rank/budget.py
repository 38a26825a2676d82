"""Where each step's window of time went on one rank, and what the host was doing while the GPU waited."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from vprof import intervals, thresholds
from vprof.arrays import look_up
from vprof.catalog.anchors import STALL_CALLS
from vprof.catalog.markers import MARKERS, PLUGIN_PREFIX
from vprof.intervals import Array
from vprof.phrases import shortened
from vprof.trace.rank.timeline import OP_ROLES, Timeline, innermost_name

BETWEEN_STEPS = "between steps"  # a pause's cause, beside those of STALL_CALLS

_HOST_SAMPLES = 4_000
_LONGEST_NAME = 48
_IN_THE_MODEL = "Python in the model runner"
_OUTSIDE_ANY_RANGE = "Python outside any range"
_SERIAL_NUMBERS = re.compile(r", (?:seq|op_id) = \d+")


def step_budgets(timeline: Timeline, steps: pd.DataFrame) -> pd.DataFrame:
    """Nanoseconds by budget row, which add up to each step; and the long pauses in it."""
    edges = np.append(steps["start_ns"].to_numpy(), steps["end_ns"].to_numpy()[-1:])
    rows = {}
    for code, role in enumerate(OP_ROLES):
        if role != "comm":
            owned = intervals.disjoint(timeline.ownership.begin, timeline.end, timeline.role == code)
            rows[role] = intervals.covered_between(*owned, edges)
    busy = intervals.covered_between(*intervals.union(timeline.start, timeline.end), edges)
    rows["comm"] = busy - sum(rows.values())
    rows["idle_host"] = intervals.covered_between(*timeline.host_waits[:2], edges)
    rows["idle_gpu"] = np.diff(edges) - busy - rows["idle_host"]
    return pd.DataFrame(rows).join(_pauses(timeline, edges))


def _pauses(timeline: Timeline, edges: Array) -> pd.DataFrame:
    gap_start, following = timeline.gaps
    long = timeline.start[following] - gap_start >= thresholds.PAUSE_NS
    start, end = gap_start[long], timeline.start[following[long]]
    pause_ns = intervals.covered_between(start, end, edges)
    cause = np.full(len(pause_ns), "", object)
    explained_ns = thresholds.PAUSE_EXPLAINED * pause_ns
    if len(start):
        # A pause that lasts until the next step begins is no part of this step's own work.
        trailing = np.isin(end, edges)
        cause[intervals.covered_between(start[trailing], end[trailing], edges) > explained_ns] = BETWEEN_STEPS
        calls = timeline.events.calls
        for name, pattern in reversed(STALL_CALLS.items()):
            chosen = calls[timeline.calls_named(pattern)]
            pause = np.searchsorted(end, chosen["start_ns"].to_numpy())
            pause = np.unique(pause[look_up(start, pause, np.inf) < chosen["end_ns"].to_numpy()])
            cause[intervals.covered_between(start[pause], end[pause], edges) > explained_ns] = name
    return pd.DataFrame({"pause_ns": pause_ns, "pause_cause": pd.Series(cause, dtype=object)})


def host_activity(timeline: Timeline, steps: pd.DataFrame) -> pd.DataFrame:
    """`idle_host` by phase group and by what the host was in: the innermost call or range.

    A phase's waits are laid end to end, and sampled at instants spread evenly over them.
    """
    start, end, call = timeline.host_waits
    step = np.searchsorted(steps["start_ns"].to_numpy(), start, side="right") - 1
    not_stalled = steps["pause_ns"].to_numpy() < thresholds.STALL_EXCESS_MS * 1e6  # stalls are told on their own
    usual = look_up(not_stalled, step, False) & (start < steps["end_ns"].max())
    rows: list[tuple[int, str, float]] = []
    for phase in steps["phase"].unique():
        waits = np.flatnonzero(usual & look_up((steps["phase"] == phase).to_numpy(), step, False))
        if not len(waits):
            continue
        waited_ns = np.cumsum(end[waits] - start[waits])
        sample_ns = waited_ns[-1] / _HOST_SAMPLES
        offsets = ((np.arange(_HOST_SAMPLES) + 0.5) * sample_ns).astype(np.int64)
        position = np.searchsorted(waited_ns, offsets, side="right")
        sampled = waits[position]
        instants = end[sampled] - (waited_ns[position] - offsets)
        activities = _doing(timeline, instants, timeline.events.calls["thread"].to_numpy()[call[sampled]])
        groups = steps["phase_group"].to_numpy()[step[sampled]].tolist()
        rows += [(*key, samples * sample_ns) for key, samples in Counter(zip(groups, activities, strict=True)).items()]
    return pd.DataFrame(rows, columns=["phase_group", "activity", "ns"]).astype({"phase_group": int, "ns": float})


def _doing(timeline: Timeline, times: Array, threads: Array) -> list[str]:
    events = timeline.events
    call = np.searchsorted(events.calls["start_ns"].to_numpy(), times, side="right")
    # Calls hardly nest, so a few neighbours of each instant stand for millions of rows.
    nearby = events.calls.iloc[np.unique((call[:, None] - np.arange(1, 17)).clip(0))]
    in_call = innermost_name(nearby, times, threads)
    in_range = innermost_name(events.ranges, times, threads)
    codes = np.where(in_call >= 0, in_call, in_range).tolist()
    words = {code: _OUTSIDE_ANY_RANGE if code < 0 else _activity(events.names[code]) for code in set(codes)}
    return [words[code] for code in codes]


def _activity(name: str) -> str:
    if any(marker.pattern.match(name) for marker in MARKERS[:-1]):
        return _IN_THE_MODEL
    name = re.sub(rf"^{PLUGIN_PREFIX}(\w+) .*", r"Python in \1", _SERIAL_NUMBERS.sub("", name[:200]))
    return shortened(name, _LONGEST_NAME)

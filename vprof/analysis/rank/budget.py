"""Where each step's window of time went on one rank, and what the host was doing while the GPU waited."""

import re

import numpy as np
import pandas as pd

from vprof import intervals
from vprof.analysis.rank.timeline import OP_ROLES, PAUSE_NS, Timeline, innermost_event
from vprof.catalog.anchors import STALL_CALLS
from vprof.catalog.markers import MARKERS, PLUGIN_PREFIX
from vprof.intervals import Array
from vprof.phrases import shortened

_HOST_SAMPLES = 4_000
_LONGEST_NAME = 48
_IN_THE_MODEL = "Python in the model runner"
_BETWEEN_STEPS = "Python outside any range"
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
    long = timeline.start[following] - gap_start >= PAUSE_NS
    start, end = gap_start[long], timeline.start[following[long]]
    pause_ns = intervals.covered_between(start, end, edges)
    cause = np.full(len(pause_ns), "", object)
    if len(start):
        # A pause that lasts until the next step begins is no part of this step's own work.
        trailing = np.isin(end, edges)
        cause[intervals.covered_between(start[trailing], end[trailing], edges) > pause_ns / 2] = "between steps"
        calls = timeline.events.calls
        for name, pattern in reversed(STALL_CALLS.items()):
            chosen = calls[timeline.calls_named(pattern)]
            pause = np.searchsorted(end, chosen["start_ns"].to_numpy())
            pause = np.unique(pause[np.append(start, np.inf)[pause] < chosen["end_ns"].to_numpy()])
            cause[intervals.covered_between(start[pause], end[pause], edges) > pause_ns / 2] = name
    return pd.DataFrame({"pause_ns": pause_ns, "pause_cause": pd.Series(cause, dtype=object)})


def host_activity(timeline: Timeline, steps: pd.DataFrame) -> pd.DataFrame:
    """`idle_host` by phase and by the innermost call or range, from instants spread evenly over it."""
    start, end, call = timeline.host_waits
    step = np.searchsorted(steps["start_ns"].to_numpy(), start, side="right") - 1
    # Stalls are told on their own.
    usual = (
        (step >= 0)
        & np.append(steps["pause_ns"].to_numpy() < 5 * PAUSE_NS, False)[step]
        & (start < steps["end_ns"].max())
    )
    parts = []
    for phase in steps["phase"].unique():
        chosen = np.flatnonzero(usual & np.append((steps["phase"] == phase).to_numpy(), False)[step])
        if len(chosen):
            running = np.cumsum(end[chosen] - start[chosen])
            offsets = ((np.arange(_HOST_SAMPLES) + 0.5) * (running[-1] / _HOST_SAMPLES)).astype(np.int64)
            wait = np.searchsorted(running, offsets, side="right")
            threads = timeline.events.calls["thread"].to_numpy()[call[chosen[wait]]]
            shares = pd.Series(_doing(timeline, end[chosen[wait]] - (running[wait] - offsets), threads)).value_counts(
                normalize=True
            )
            parts.append(
                pd.DataFrame({"phase": phase, "activity": shares.index, "ns": shares.to_numpy() * running[-1]})
            )
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame({"phase": [], "activity": [], "ns": []})


def _doing(timeline: Timeline, times: Array, threads: Array) -> list[str]:
    events = timeline.events
    call = np.searchsorted(events.calls["start_ns"].to_numpy(), times, side="right")
    # Calls hardly nest, so a few neighbours of each instant stand for millions of rows.
    nearby = events.calls.iloc[np.unique((call[:, None] - np.arange(1, 17)).clip(0))]
    in_call = np.append(nearby["name"].to_numpy(), -1)[innermost_event(nearby, times, threads)]
    in_range = np.append(events.ranges["name"].to_numpy(), -1)[innermost_event(events.ranges, times, threads)]
    codes = np.where(in_call >= 0, in_call, in_range).tolist()
    words = {code: _BETWEEN_STEPS if code < 0 else _activity(events.names[code]) for code in set(codes)}
    return [words[code] for code in codes]


def _activity(name: str) -> str:
    if any(marker.pattern.match(name) for marker in MARKERS[:-1]):
        return _IN_THE_MODEL
    name = re.sub(rf"^{PLUGIN_PREFIX}(\w+) .*", r"Python in \1", _SERIAL_NUMBERS.sub("", name[:200]))
    return shortened(name, _LONGEST_NAME)

"""One process's events as the frames that users see, on the run's clock."""

import numpy as np
import pandas as pd

from vprof.arrays import look_up
from vprof.intervals import Array
from vprof.tables.events import Events, OpKind
from vprof.trace.rank.tables import RankPlan, steps_in_window
from vprof.trace.rank.timeline import NO_CALL, NO_STEP, OP_ROLES, Timeline, innermost_name

_OP_COLUMNS = ["start_ns", "end_ns", "name", "stream", "role", "own_ns", "step", "correlation", "launch_ns", "nvtx"]
_OP_FRAMES = {
    "kernels": ((OpKind.KERNEL,), [*_OP_COLUMNS, "grid_x", "grid_y", "grid_z", "payload"]),
    "graphs": ((OpKind.GRAPH,), _OP_COLUMNS),
    "memcpys": ((OpKind.COPY, OpKind.SET), [*_OP_COLUMNS, "bytes"]),
}
OP_FRAMES = tuple(_OP_FRAMES)
HOST_FRAMES = ("api_calls", "nvtx")


def op_frames(events: Events, plan: RankPlan, step_numbers: Array | None, shift_ns: int) -> dict[str, pd.DataFrame]:
    """`step_numbers` is None for a process that is no rank."""
    timeline = Timeline(events)
    steps, kept = steps_in_window(timeline, plan)
    step = np.full(len(timeline), NO_STEP) if step_numbers is None else look_up(step_numbers, steps.step_of, NO_STEP)
    no_call = timeline.call == NO_CALL
    thread = look_up(events.calls["thread"].to_numpy(), timeline.call, -1)
    enclosing = innermost_name(events.ranges, timeline.launch, thread)
    ops = _on_the_clock(events.ops, events.names, shift_ns).assign(
        role=pd.Categorical.from_codes(timeline.role, OP_ROLES),
        own_ns=timeline.ownership.own_ns,
        step=pd.arrays.IntegerArray(step.astype(np.int32), step < 0),
        launch_ns=pd.arrays.IntegerArray(timeline.launch + shift_ns, no_call),
        nvtx=_named(enclosing, events.names),
    )
    return {
        name: ops.loc[kept & np.isin(timeline.kind, kinds), columns] for name, (kinds, columns) in _OP_FRAMES.items()
    }


def host_frames(events: Events, plan: RankPlan, shift_ns: int) -> dict[str, pd.DataFrame]:
    low, high = plan.window_ns or (-np.inf, np.inf)
    # The host runs ahead, so what launched the window's work came before the window.
    ops = events.ops[(events.ops["start_ns"] >= low) & (events.ops["start_ns"] < high)]
    launches = events.calls["start_ns"][events.calls["correlation"].isin(ops["correlation"])] if plan.window_ns else []
    low = min([low, *launches[:1]])
    return {
        name: _on_the_clock(frame[(frame["end_ns"] >= low) & (frame["start_ns"] < high)], events.names, shift_ns)
        for name, frame in zip(HOST_FRAMES, (events.calls, events.ranges), strict=True)
    }


def _on_the_clock(frame: pd.DataFrame, names: list[str], shift_ns: int) -> pd.DataFrame:
    texts = {column: _named(frame[column].to_numpy(), names) for column in ("name", "payload") if column in frame}
    return frame.assign(start_ns=frame["start_ns"] + shift_ns, end_ns=frame["end_ns"] + shift_ns, **texts)


def _named(codes: Array, names: list[str]) -> pd.Categorical:
    used = np.flatnonzero(np.bincount(codes + 1)[1:])
    position = np.full(len(names) + 1, -1, np.int32)
    position[used] = np.arange(len(used))
    return pd.Categorical.from_codes(position[codes], pd.Index([names[code] for code in used.tolist()], dtype=object))

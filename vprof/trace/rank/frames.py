"""One process's events as the frames that users see, on the run's clock."""

from typing import Any

import numpy as np
import pandas as pd

from vprof.arrays import first_from, last_up_to, look_up
from vprof.intervals import Array
from vprof.tables.events import Events, OpKind
from vprof.trace.rank.model_kernels import NO_LAYER, pick_model_kernels
from vprof.trace.rank.tables import RankPlan, steps_in_window
from vprof.trace.rank.timeline import NO_CALL, NO_STEP, OP_ROLES, Timeline

_OP_COLUMNS = ["start_ns", "end_ns", "name", "stream", "role", "own_ns", "step", "correlation", "launch_ns", "nvtx"]
_KERNEL_DETAILS = ["layer", "op", "shapes", "block_size", "registers"]
_OP_FRAMES = {
    "kernels": ((OpKind.KERNEL,), [*_OP_COLUMNS, "grid_x", "grid_y", "grid_z", "payload", *_KERNEL_DETAILS]),
    "graphs": ((OpKind.GRAPH,), _OP_COLUMNS),
    "memcpys": ((OpKind.COPY, OpKind.SET), [*_OP_COLUMNS, "bytes"]),
}
OP_FRAMES = tuple(_OP_FRAMES)
HOST_FRAMES = ("api_calls", "nvtx")


def op_frames(
    events: Events, plan: RankPlan, step_numbers: Array | None, shift_ns: int, named: pd.DataFrame | None
) -> dict[str, pd.DataFrame]:
    """`named` has the layer and op of each model kernel. It and `step_numbers` are None if the process is no rank."""
    timeline = Timeline(events)
    steps, kept = steps_in_window(timeline, plan)
    step = np.full(len(timeline), NO_STEP) if step_numbers is None else look_up(step_numbers, steps.step_of, NO_STEP)
    no_call = timeline.call == NO_CALL
    enclosing = timeline.launching_ranges(slice(None))
    # A graph's launch has no shapes for the kernels inside it.
    shapes = look_up(events.ranges["shapes"].to_numpy(), np.where(timeline.in_graph, -1, enclosing), -1)
    ops = on_the_clock(events.ops, events.names, shift_ns).assign(
        role=pd.Categorical.from_codes(timeline.role, OP_ROLES),
        own_ns=timeline.ownership.own_ns,
        step=pd.arrays.IntegerArray(step.astype(np.int32), step < 0),
        launch_ns=pd.arrays.IntegerArray(timeline.launch + shift_ns, no_call),
        nvtx=_named(look_up(events.ranges["name"].to_numpy(), enclosing, -1), events.names),
        shapes=_named(shapes, events.names),
        **layer_and_op_columns(timeline, steps.step_of, named),
    )
    return {
        name: ops.loc[kept & np.isin(timeline.kind, kinds), columns] for name, (kinds, columns) in _OP_FRAMES.items()
    }


def layer_and_op_columns(timeline: Timeline, step_of: Array, named: pd.DataFrame | None) -> dict[str, Any]:
    """A helper has no op. It is in the layer of the model kernel before it, if the one after it is in a layer too."""
    layer, op = np.full(len(timeline), NO_LAYER), np.full(len(timeline), -1)
    op_names = pd.Index([], dtype=object)
    if named is not None and len(named):
        picked = pick_model_kernels(timeline, step_of)
        codes, op_names = pd.factorize(named["op"].to_numpy(object))
        layer[picked.rows], op[picked.rows] = named["layer"].to_numpy(), codes
        in_time, everything = np.sort(picked.rows), np.arange(len(timeline))
        before, after = last_up_to(in_time, everything, -1), first_from(in_time, everything, -1)
        is_inside = (look_up(layer, after, NO_LAYER) != NO_LAYER) & (look_up(step_of, before, NO_STEP) == step_of)
        layer = np.where(is_inside & (step_of[after] == step_of), look_up(layer, before, NO_LAYER), NO_LAYER)
        for values in (layer, op):
            values[picked.reductions] = values[picked.rows[picked.reduced]]
    return {
        "layer": pd.arrays.IntegerArray(layer.astype(np.int32), layer == NO_LAYER),
        "op": pd.Categorical.from_codes(op, pd.Index(op_names, dtype=object)),
    }


def host_frames(events: Events, plan: RankPlan, shift_ns: int) -> dict[str, pd.DataFrame]:
    low, high = plan.window_ns or (-np.inf, np.inf)
    # The host runs ahead, so what launched the window's work came before the window.
    ops = events.ops[(events.ops["start_ns"] >= low) & (events.ops["start_ns"] < high)]
    launches = events.calls["start_ns"][events.calls["correlation"].isin(ops["correlation"])] if plan.window_ns else []
    low = min([low, *launches[:1]])
    return {
        name: on_the_clock(frame[(frame["end_ns"] >= low) & (frame["start_ns"] < high)], events.names, shift_ns)
        for name, frame in zip(HOST_FRAMES, (events.calls, events.ranges), strict=True)
    }


def on_the_clock(frame: pd.DataFrame, names: list[str], shift_ns: int) -> pd.DataFrame:
    texts = {
        column: _named(frame[column].to_numpy(), names) for column in ("name", "payload", "shapes") if column in frame
    }
    return frame.assign(start_ns=frame["start_ns"] + shift_ns, end_ns=frame["end_ns"] + shift_ns, **texts)


def _named(codes: Array, names: list[str]) -> pd.Categorical:
    used = np.flatnonzero(np.bincount(codes + 1)[1:])
    position = np.full(len(names) + 1, -1, np.int32)
    position[used] = np.arange(len(used))
    return pd.Categorical.from_codes(position[codes], pd.Index([names[code] for code in used.tolist()], dtype=object))

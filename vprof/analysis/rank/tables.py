"""The small tables that stand for a rank when ranks meet."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.analysis.rank.budget import host_activity, step_budgets
from vprof.analysis.rank.collectives import collectives
from vprof.analysis.rank.launches import Launches, count_launches
from vprof.analysis.rank.steps import NO_STEP, RankSteps, find_steps
from vprof.analysis.rank.timeline import Timeline
from vprof.catalog.markers import context_length, plugin_fields
from vprof.intervals import Array
from vprof.tables.events import Events, OpKind

MOE_PARTS = ("routing", "experts", "activation", "combine")
_REDUCTIONS = ("all_reduce", "all_gather", "reduce_scatter")


@dataclass(frozen=True)
class RankPlan:
    step_range: str | None = None
    window_ns: tuple[float, float] | None = None  # on the capture's clock
    host_only: bool = False


@dataclass(frozen=True)
class RankTables:
    steps: pd.DataFrame  # those of `RankSteps`, with the budget rows in nanoseconds, `is_last` and `comm_tail_ns`
    step_source: str
    engine: str | None
    totals: pd.DataFrame  # by name: kind, role, calls, raw_ns, own_ns
    by_phase: pd.DataFrame  # by phase and name: role, own_ns and calls in a mean step
    collectives: pd.DataFrame
    moe: pd.DataFrame  # by step and layer: own nanoseconds of each of MOE_PARTS
    host_activity: pd.DataFrame
    launches: Launches
    context: int | None  # tokens in a mean decoding request, where the markers say
    span_ns: int  # from its first operation to its last
    outputs: dict[int, int]  # the plug-in's count of output tokens, by step number


def analyse_rank(events: Events, plan: RankPlan) -> RankTables:
    timeline = Timeline(events)
    found, kept = steps_in_window(timeline, plan)
    steps, step_of = found.table, found.step_of
    if not plan.host_only:
        tails = timeline.of_type(lambda kind: not kind.detail.is_call and kind.detail.operation in _REDUCTIONS)
        tail_ns = np.bincount(step_of[tails] + 1, timeline.ownership.own_ns[tails], len(steps) + 1)[1:]
        steps = steps.join(step_budgets(timeline, steps)).assign(comm_tail_ns=tail_ns)
    else:
        steps = steps.assign(pause_ns=0, pause_cause="", comm_tail_ns=0.0)
    range_names = [events.names[code] for code in pd.unique(events.ranges["name"]).tolist()]
    outputs = (plugin_fields(name, "output") for name in range_names)
    contexts = list(filter(None, map(context_length, range_names)))
    return RankTables(
        steps=steps,
        step_source=found.source,
        engine=found.engine,
        totals=_totals(timeline, kept),
        by_phase=_by_phase(timeline, steps, step_of),
        collectives=collectives(timeline, step_of, kept),
        moe=_moe_layers(timeline, step_of),
        host_activity=host_activity(timeline, steps),
        launches=count_launches(timeline),
        context=round(float(np.mean(contexts))) if contexts else None,
        span_ns=int(timeline.end[kept].max() - timeline.start[kept].min()) if kept.any() else 0,
        outputs={fields["n"]: fields["tokens"] for fields in outputs if fields and {"n", "tokens"} <= set(fields)},
    )


def steps_in_window(timeline: Timeline, plan: RankPlan) -> tuple[RankSteps, Array]:
    """The steps that lie wholly in the window, and a mask of the operations that start in it."""
    found = find_steps(timeline, plan.step_range, plan.host_only)
    table = found.table.assign(is_last=np.arange(len(found.table)) == len(found.table) - 1)
    low, high = plan.window_ns or (-np.inf, np.inf)
    inside = ((table["start_ns"] >= low) & (table["end_ns"] <= high)).to_numpy()
    renumbered = np.append(np.where(inside, np.cumsum(inside) - 1, NO_STEP), NO_STEP).astype(np.int32)
    steps = RankSteps(table[inside].reset_index(drop=True), renumbered[found.step_of], found.source, found.engine)
    return steps, (timeline.start >= low) & (timeline.start < high)


def _totals(timeline: Timeline, kept: Array) -> pd.DataFrame:
    type_of, count = timeline.type_of[kept], len(timeline.types)
    raw_ns, own_ns = np.zeros(count, np.int64), np.zeros(count, np.int64)
    np.add.at(raw_ns, type_of, (timeline.end - timeline.start)[kept])
    np.add.at(own_ns, type_of, timeline.ownership.own_ns[kept])
    totals = _names(timeline).assign(calls=np.bincount(type_of, minlength=count), raw_ns=raw_ns, own_ns=own_ns)
    return totals[totals["calls"] > 0]


def _names(timeline: Timeline) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "name": pd.Series([kind.name for kind in timeline.types], dtype=object),
            "kind": np.array([kind.kind for kind in timeline.types], np.int8),
            "role": pd.Series([kind.role for kind in timeline.types], dtype=object),
        }
    )


def _by_phase(timeline: Timeline, steps: pd.DataFrame, step_of: Array) -> pd.DataFrame:
    names, count = _names(timeline), len(timeline.types)
    parts = [names.iloc[:0].assign(phase="", calls=0.0, own_ns=0.0)]
    for phase, group in steps.groupby("phase"):
        # The last step may be cut short, and one with a long pause is not like the rest.
        usual = group[~group["is_last"] & (group["pause_ns"] == 0)]
        chosen = steps.index.isin((usual if len(usual) else group).index)
        rows = np.append(chosen, False)[step_of]
        calls = np.bincount(timeline.type_of[rows], minlength=count) / chosen.sum()
        own_ns = np.bincount(timeline.type_of[rows], timeline.ownership.own_ns[rows], count) / chosen.sum()
        parts.append(names.assign(phase=phase, calls=calls, own_ns=own_ns)[calls > 0])
    return pd.concat(parts, ignore_index=True)


def _moe_layers(timeline: Timeline, step_of: Array) -> pd.DataFrame:
    """A layer is a run of MoE kernels with no attention between them."""
    part = timeline.of_type(lambda kind: MOE_PARTS.index(kind.detail.part) if kind.role == "moe" else -1, np.int8)
    rows = np.flatnonzero((part >= 0) & (timeline.kind == OpKind.KERNEL))
    attention = np.flatnonzero(timeline.of_type(lambda kind: kind.detail.part == "core"))
    step = step_of[rows]
    begins = (np.diff(np.searchsorted(attention, rows), prepend=-1) != 0) | (np.diff(step, prepend=NO_STEP - 1) != 0)
    block, count = np.cumsum(begins) - 1, int(begins.sum())
    times = np.bincount(block * len(MOE_PARTS) + part[rows], timeline.ownership.own_ns[rows], count * len(MOE_PARTS))
    layers = pd.DataFrame(times.reshape(count, len(MOE_PARTS)).astype(np.float32), columns=list(MOE_PARTS))
    layers = layers.assign(step=step[begins])[layers["experts"] > 0]
    return layers.assign(layer=layers.groupby("step").cumcount().astype(np.int32)).reset_index(drop=True)

"""The budget, the steps through the run, and one step close up."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from vprof.phrases import milliseconds, step_noun
from vprof.render.chart import (
    MOST_LANES,
    Chart,
    NoChart,
    draw_spans,
    first_of,
    frame_axes,
    ink,
    key_of_spans,
    lanes_height,
    legend_above,
    log_y,
    name_lanes,
    stacked,
    thinned,
    thinning_words,
)
from vprof.topics.kernels.shares import KernelShares
from vprof.topics.steps.analysis import RankBudgets, Steps
from vprof.topics.steps.typical import MOST_SLICES, TypicalStep

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_WIDE_RANGE = 8  # the longest step over the shortest, from which the scale is logarithmic
_CLOSE_UP_SLICES = 60
_WORTH_A_CLOSE_UP = 4 * _CLOSE_UP_SLICES


def budget_chart(budgets: RankBudgets | KernelShares | None) -> Chart | NoChart:
    if budgets is None:
        return NoChart("holds no GPU work. A budget needs a trace or a kernel table.")
    if isinstance(budgets, KernelShares):
        ms = budgets.roles.pivot_table("total_ms", "table", "role", "sum", sort=False)
        files = ms.index.str.rpartition("/").get_level_values(2)
        ms = ms.set_axis(files) if files.is_unique else ms
        title, unit = "Where the GPU's time goes", "ms, summed over kernels"
        reading = "Each bar is one table's kernels, by role. A table does not show idle time."
    elif budgets.phase:
        ms = budgets.ms.rename("rank {}".format)
        title, unit = f"Where a {step_noun(budgets.phase)} goes", "ms of the mean step"
        reading = "Each bar is one rank's mean step. Each instant counts once, so the parts add up to the step."
    else:
        ms = budgets.ms.rename("rank {}".format)
        title, unit = "Where the GPU's time goes", "ms busy, in the whole capture"
        reading = "Each bar is one rank's busy time, by role. No step was timed, so idle time is left out."
    return stacked(title, reading + first_of(MOST_LANES, len(ms), "bars"), ms.head(MOST_LANES), unit)


def step_times_chart(result: Steps) -> Chart | NoChart:
    steps = result.steps
    steps = steps[(steps["steady"] | steps["stall"].notna()) & (steps["duration_ms"] > 0)]
    if len(steps) < 2:
        return NoChart("holds fewer than two timed steps. Step times need a trace of several.")
    kinds = steps["phase"].replace("unknown", "step").mask(steps["stall"].notna(), "stall")
    series = {kind: thinned(group, "duration_ms") for kind, group in steps.groupby(kinds)}
    wide = steps["duration_ms"].max() > _WIDE_RANGE * steps["duration_ms"].min()

    def draw(ax: Axes) -> None:
        frame_axes(ax, "seconds from the first GPU operation", "ms a step")
        for kind, shown in series.items():
            marker = {"prefill": "^", "mixed": "s", "stall": "x"}.get(kind, "o")
            size, fill = (5 if len(shown) < 100 else 2), ("full" if marker == "o" else "none")
            x, y = shown["start_ns"] / 1e9, shown["duration_ms"]
            ax.plot(x, y, marker, color=ink(ax), markersize=size, fillstyle=fill, label=kind)
        if wide:
            log_y(ax)
        else:
            ax.set_ylim(0, steps["duration_ms"].max() * 1.15)
        legend_above(ax)

    reading = "Each mark is one step. A flat row is a steady run; a slope or a stray mark is worth a closer look."
    reading += " The scale is logarithmic." * bool(wide)
    reading += thinning_words(sum(map(len, series.values())), len(steps), "steps")
    return Chart("Step time through the run", reading, draw)


def timeline_charts(typical: TypicalStep | None) -> Sequence[Chart | NoChart]:
    """The typical step, and then a close-up of it where its slices are too thin to see."""
    if typical is None:
        return [NoChart("holds no GPU work to lay out in time. That needs a trace.")]
    stretch, names = typical.stretch, [f"rank {rank}" for rank in typical.slices]
    origin_ns = 0 if stretch.step is None else stretch.start_ns
    lanes = [
        slices.assign(start=(slices["start_ns"] - origin_ns) / 1e6, end=(slices["end_ns"] - origin_ns) / 1e6)
        for slices in typical.slices.values()
    ]

    def between(low_ms: float, high_ms: float) -> Chart:
        shown = [spans[(spans["end"] > low_ms) & (spans["start"] < high_ms)] for spans in lanes]

        def draw(ax: Axes) -> None:
            thickness = name_lanes(ax, names, f"ms into the {'capture' if stretch.step is None else 'step'}")
            for lane, spans in enumerate(shown):
                draw_spans(ax, lane, thickness, spans, as_pixels=True)
            ax.set_xlim(low_ms, high_ms)
            ax.ticklabel_format(axis="x", useOffset=False)
            ax.locator_params(axis="x", nbins=max(round(ax.bbox.width / ax.figure.dpi), 4))

        return Chart("", "", draw, lanes_height(names), key_of_spans(shown))

    what = "The capture" if stretch.step is None else f"Step {stretch.step:,}, of median length,"
    reading = f"{what} from left to right, coloured by what each GPU was doing."
    reading += typical.clock_words + first_of(MOST_LANES, len(stretch.ranks), "ranks")
    reading += f" It is sampled at {MOST_SLICES:,} instants." * typical.sampled
    title = "The capture in time" if stretch.step is None else f"One typical {step_noun(stretch.phase)}"
    whole = between((stretch.start_ns - origin_ns) / 1e6, (max(stretch.end_ns, stretch.start_ns + 1) - origin_ns) / 1e6)
    charts = [replace(whole, title=title, reading=reading)]
    if len(lanes[0]) >= _WORTH_A_CLOSE_UP and not typical.sampled:
        middle = lanes[0].iloc[len(lanes[0]) // 2 :].head(_CLOSE_UP_SLICES)
        low_ms, high_ms = middle["start"].min(), middle["end"].max()
        reading = f"{milliseconds(high_ms - low_ms)} from within the figure above."
        if typical.collectives_matched:
            reading += " Ranks that reach a collective early wait there; the last does not."
        charts.append(replace(between(low_ms, high_ms), title="Close-up", reading=reading))
    return charts

"""Runs side by side."""

from dataclasses import replace

import pandas as pd
from matplotlib.axes import Axes

from vprof.analysis.diff import Diff
from vprof.analysis.scaling import Scaling
from vprof.errors import VprofError
from vprof.phrases import step_noun
from vprof.render.colours import COLOURS, LABELS, NEUTRAL
from vprof.render.plots.chart import Chart, draw_bars, frame_axes, ink, lanes_height, stacked

WHOLE_CAPTURE, START = "capture", "start"
_SMALLEST_CHANGE = 0.01  # of the largest


def speedup(scaling: Scaling) -> Chart:
    tp, measured, guess = scaling.runs["tp"].to_numpy(), scaling.runs["speedup"].to_numpy(), scaling.estimate
    sizes = [*tp, *([guess.tp] if guess else [])]

    def draw(ax: Axes) -> None:
        frame_axes(ax, "tensor-parallel size", f"times as fast as TP {tp[0]}")
        ax.plot(sizes, sizes / tp[0], "--", color=NEUTRAL, label="ideal")
        ax.plot(tp, measured, "o-", color=ink(ax), label="measured")
        for size, value in zip(tp[1:], measured[1:], strict=True):
            ax.annotate(f"{value:.2f}", (size, value), (0, -14), textcoords="offset points", ha="center")
        if guess:
            ax.plot([guess.tp] * 2, [guess.low, guess.high], color=ink(ax), linewidth=1)
            ax.plot(guess.tp, guess.speedup, "o", color=ink(ax), fillstyle="none", label="estimate")
        ax.set_xticks(sizes)
        ax.set_ylim(bottom=0)
        ax.legend(loc="upper left", frameon=False)

    return Chart(
        "Speed-up", "On the dashed line, twice the GPUs are twice as fast. The gap to it is what is lost.", draw
    )


def shortfall(scaling: Scaling) -> Chart:
    if scaling.shortfall.empty:
        raise VprofError("These runs hold no budgets. To see where the shortfall goes, give a trace of each size.")
    ms, ideal_ms = (scaling.shortfall.pivot(index="tp", columns="row", values=name) for name in ("ms", "ideal_ms"))
    base = scaling.runs["tp"].iloc[0]
    ms = pd.concat([(ideal_ms.head(1) * ideal_ms.index[0] / base).set_axis([base]), ms])
    reading = (
        "Each bar is the mean step, and the upright line is where it would ideally end. Look for parts that appear, "
        "or do not shrink."
    )
    bars = stacked(f"A {step_noun(scaling.phase)} at each size", reading, ms.rename("TP {}".format), "ms a step")

    def draw(ax: Axes) -> None:
        bars.draw(ax)
        lanes = pd.RangeIndex(1, len(ms))
        ax.vlines(ideal_ms.sum(axis=1), lanes - 0.46, lanes + 0.46, color=ink(ax), linewidth=2)

    return replace(bars, draw=draw)


def changes(diff: Diff) -> dict[str, Chart]:
    """By what changed: a phase's name, WHOLE_CAPTURE or START."""
    found = {
        phase: (f"a {step_noun(phase)}", rows.set_index("row")["change_ms"], "ms")
        for phase, rows in diff.budget.groupby("phase")
    }
    whole = diff.kernels[diff.kernels["phase"].isna()]
    found[WHOLE_CAPTURE] = ("the whole capture", whole.groupby("role")["change_ms"].sum(), "ms")
    if diff.startup:
        found[START] = ("the start", diff.startup.phases.set_index("phase")["change_s"], "s")
    return {name: _change(*item) for name, item in found.items() if item[1].any()}


def main_change(diff: Diff) -> Chart:
    if charts := changes(diff):
        return charts.get("decode") or next(iter(charts.values()))
    raise VprofError(
        f"{diff.before} and {diff.after}: no budget row and no phase of the start changed, or neither is known."
    )


def _change(what: str, change: pd.Series, unit: str) -> Chart:
    change = change[change.abs() >= _SMALLEST_CHANGE * change.abs().max()].sort_values(key=abs, ascending=False)
    names = [f"{LABELS[row]}: {value:+,.{1 if unit == 's' else 3}f} {unit}" for row, value in change.items()]

    def draw(ax: Axes) -> None:
        colours = [COLOURS[row] for row in change.index]
        draw_bars(ax, names, [(0, value) for value in change], colours, f"change, {unit}")
        lanes = pd.RangeIndex(len(names))
        ax.vlines([0] * len(names), lanes - 0.28, lanes + 0.28, color=ink(ax), linewidth=1)
        ax.set_xlim(-1.05 * change.abs().max(), 1.05 * change.abs().max())

    return Chart(
        f"What changed in {what}",
        "A bar to the right takes longer than before, and one to the left less.",
        draw,
        lanes_height(names),
    )

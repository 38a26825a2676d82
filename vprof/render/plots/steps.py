"""The budget, the steps through the run, one step close up, and a log's rate."""

from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.typical_step import MOST_SLICES
from vprof.errors import VprofError
from vprof.phrases import milliseconds, step_noun
from vprof.pipeline.answers import Answers
from vprof.pipeline.typical_step import MOST_RANKS, typical_step
from vprof.render.colours import NEUTRAL
from vprof.render.plots.chart import (
    MARKERS,
    Chart,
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
)

MOST_POINTS = 600  # of one series
_WIDE_RANGE = 8  # the longest step over the shortest, from which the scale is logarithmic
_CLOSE_UP_SLICES = 60
_WORTH_A_CLOSE_UP = 4 * _CLOSE_UP_SLICES


def budget(run: Answers) -> Chart:
    joined, phase = run.joined, run.joined.main_phase
    if phase and phase.budget_ms:
        ms = joined.budget_by_rank(phase.name).rename("rank {}".format)
        title, unit = f"Where a {step_noun(phase.name)} goes", "ms of the mean step"
        reading = "Each bar is one rank's mean step. Each instant counts once, so the parts add up to the step."
    elif isinstance(run.kernels, KernelShares):
        ms = run.kernels.roles.pivot_table("total_ms", "table", "role", "sum", sort=False)
        files = ms.index.str.rpartition("/").get_level_values(2)
        ms = ms.set_axis(files) if files.is_unique else ms
        title, unit = "Where the GPU's time goes", "ms, summed over kernels"
        reading = "Each bar is one table's kernels, by role. A table does not show idle time."
    elif run.kernels and run.kernels.roles_ms:
        own_ns = [table.totals.groupby("role")["own_ns"].sum() for table in joined.tables]
        ms = pd.DataFrame(own_ns, index=[f"rank {member.rank}" for member in joined.ranks]) / 1e6
        title, unit = "Where the GPU's time goes", "ms busy, in the whole capture"
        reading = "Each bar is one rank's busy time, by role. No step was timed, so idle time is left out."
    else:
        raise VprofError(f"{run.label}: holds no GPU work. A budget needs a trace or a kernel table.")
    return stacked(title, reading + first_of(MOST_RANKS, len(ms), "bars"), ms.head(MOST_RANKS), unit)


def step_times(run: Answers) -> Chart:
    steps = run.steps.steps
    steps = steps[(steps["steady"] | steps["stall"].notna()) & (steps["duration_ms"] > 0)]
    if len(steps) < 2:
        raise VprofError(f"{run.label}: holds fewer than two timed steps. Step times need a trace of several.")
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
    reading += _thinning(sum(map(len, series.values())), len(steps), "steps")
    return Chart("Step time through the run", reading, draw)


def serving(run: Answers) -> Chart:
    if not run.serving or run.serving.busy_windows < 2:
        raise VprofError(f"{run.label}: holds no serving rates. Give a log with vLLM's 'Avg generation throughput'.")
    windows = run.serving.windows
    timed = windows["time_s"].notna().all()
    windows = windows.assign(at=windows["time_s"] / 60 if timed else np.arange(len(windows)))
    steady, rest = (thinned(windows[windows["steady"] == wanted], "tokens_per_s") for wanted in (True, False))

    def draw(ax: Axes) -> None:
        frame_axes(ax, "minutes" if timed else "stats line", "output tokens/s")
        for shown, marker, colour, label in (
            (rest, MARKERS[1], NEUTRAL, "other"),
            (steady, MARKERS[0], ink(ax), "steady decoding"),
        ):
            if len(shown):
                size = 4 if len(windows) < 200 else 2.5
                ax.plot(shown["at"], shown["tokens_per_s"], marker, color=colour, markersize=size, label=label)
        ax.set_ylim(bottom=min(ax.get_ylim()[0], 0))
        legend_above(ax)

    reading = (
        "Each mark is one stats line of the log, for all requests together. Only steady decoding shows the server's "
        "speed; the others include prefill, idle time or a changing load."
    )
    return Chart("Rate through the log", reading + _thinning(len(steady) + len(rest), len(windows), "lines"), draw)


def thinned(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    """The least and the greatest of each stretch, so that no outlier is lost."""
    frame = frame.dropna(subset=column)
    if len(frame) <= MOST_POINTS:
        return frame
    stretches = frame[column].groupby(np.arange(len(frame)) * (MOST_POINTS // 2) // len(frame))
    return frame.loc[np.union1d(stretches.idxmin(), stretches.idxmax())]


def _thinning(shown: int, total: int, things: str) -> str:
    return f" Of {total:,} {things}, {shown:,} are drawn: the extremes of each stretch." if shown < total else ""


def timeline(run: Answers) -> list[Chart]:
    """The typical step, and then a close-up of it where its slices are too thin to see."""
    typical = typical_step(run)
    if typical is None:
        raise VprofError(f"{run.label}: holds no GPU work to lay out in time. That needs a trace.")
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
    reading += " The ranks are on one clock." * (len(names) > 1) + _caveats(run, stretch.ranks)
    reading += f" It is sampled at {MOST_SLICES:,} instants." * typical.sampled
    title = "The capture in time" if stretch.step is None else f"One typical {step_noun(stretch.phase)}"
    whole = between((stretch.start_ns - origin_ns) / 1e6, (max(stretch.end_ns, stretch.start_ns + 1) - origin_ns) / 1e6)
    charts = [replace(whole, title=title, reading=reading)]
    if len(lanes[0]) >= _WORTH_A_CLOSE_UP and not typical.sampled:
        middle = lanes[0].iloc[len(lanes[0]) // 2 :].head(_CLOSE_UP_SLICES)
        low_ms, high_ms = middle["start"].min(), middle["end"].max()
        reading = f"{milliseconds(high_ms - low_ms)} from within the figure above."
        if run.comm and run.comm.matched:
            reading += " Ranks that reach a collective early wait there; the last does not."
        charts.append(replace(between(low_ms, high_ms), title="Close-up", reading=reading))
    return charts


def _caveats(run: Answers, ranks: list[int]) -> str:
    joined = run.joined
    fitted = {
        joined.ranks[index].capture for rank, fit in joined.matching.clocks.items() for index in (rank, fit.leader)
    }
    captures = {joined.ranks[index].capture for index in ranks}
    unsure = len(captures) > 1 and not captures <= fitted
    return (
        " No collectives were matched to set it by, so it is only as good as the hosts' own clocks." * unsure
        + " Ranks that took no part in it are left out." * (len(ranks) < len(joined.ranks))
        + first_of(MOST_RANKS, len(ranks), "ranks")
    )

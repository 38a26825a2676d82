"""Transfer and waiting by rank, and latency by message size."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from vprof.errors import VprofError
from vprof.phrases import step_noun
from vprof.pipeline.answers import Answers
from vprof.pipeline.typical_step import MOST_RANKS
from vprof.render.colours import NEUTRAL, ROW_COLOURS
from vprof.render.plots.chart import MARKERS, Chart, first_of, frame_axes, legend_above, log_y, stacked
from vprof.render.plots.steps import thinned

_ROWS = {"transfer_ms": "comm_transfer", "wait_ms": "comm_wait", "unsplit_ms": "comm"}


def comm(run: Answers) -> Chart:
    if run.comm is None:
        raise VprofError(f"{run.label}: holds no collectives. They are in a trace of two or more GPUs.")
    phase = run.joined.main_phase
    ms = run.comm.waits[run.comm.waits["phase"] == (phase.name if phase else None)]
    unit = f"ms of the mean {step_noun(phase.name)}" if phase and len(ms) else "ms, in the whole capture"
    ms = (ms if len(ms) else run.comm.ranks).set_index("rank").rename(index="rank {}".format, columns=_ROWS)
    reading = (
        "Transfer is the link's cost. Waiting is for a slower rank, so the shortest bar is the one that the "
        "others wait for, and equal bars mean that none is late."
        if run.comm.matched
        else "Each bar is a rank's time in collectives. They were not matched, so waiting is not told from transfer."
    )
    title = "Transfer and waiting by rank" if run.comm.matched else "Communication by rank"
    return stacked(title, reading + first_of(MOST_RANKS, len(ms), "ranks"), ms.head(MOST_RANKS), unit)


def latency(run: Answers) -> Chart:
    sizes = run.comm.sizes if run.comm else pd.DataFrame(columns=["operation", "bytes", "latency_us"])
    sizes = sizes[(sizes["bytes"] > 0) & (sizes["latency_us"] > 0)]
    tests = [link.sizes[(link.sizes["bytes"] > 0) & (link.sizes["time_us"] > 0)] for link in run.documents.links]
    curves = pd.concat(tests).groupby(["operation", "bytes"])["time_us"].min() if tests else pd.Series()
    if sizes.empty and curves.empty:
        raise VprofError(
            f"{run.label}: holds no matched collectives of known size. Give all the ranks' traces with the model's "
            "config.json, or the output of nccl-tests."
        )

    def draw(ax: Axes) -> None:
        frame_axes(ax, "message size", "microseconds")
        for dashes, operation in zip(("-", "--", ":", "-."), curves.index.unique(0), strict=False):
            curve = curves[operation]
            ax.plot(curve.index, curve, f".{dashes}", color=NEUTRAL, label=f"{operation} test")
        for marker, (operation, rows) in zip(MARKERS, sizes.groupby("operation"), strict=False):
            rows = thinned(rows, "latency_us")
            x, y = rows["bytes"].to_numpy(float), rows["latency_us"]
            ax.plot(x, y, marker, color=ROW_COLOURS["comm_transfer"], markersize=7, label=operation)
        ax.set_xscale("log")
        low, high = ax.get_xlim()
        ax.set_xlim(max(low / 4, 0.8), high * 4)
        ax.xaxis.set_major_locator(LogLocator(numticks=6))
        ax.xaxis.set_major_formatter(EngFormatter("B"))
        ax.xaxis.set_minor_formatter(NullFormatter())
        log_y(ax)
        legend_above(ax)

    reading = "Each mark is the usual transfer time at one size, on logarithmic scales."
    reading += " Where time does not grow with size, the cost is the link's latency and not its bandwidth."
    if len(curves):
        reading += (
            " A line is nccl-tests at its best: a mark well above its operation's is slower than the link can be."
        )
    return Chart("Latency by message size", reading, draw)

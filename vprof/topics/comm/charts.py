"""Transfer and waiting by rank, and latency by message size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from vprof.phrases import step_noun
from vprof.render.chart import (
    MOST_LANES,
    SHAPES,
    Chart,
    NoChart,
    first_of,
    frame_axes,
    legend_above,
    log_y,
    stacked,
    thinned,
)
from vprof.render.colours import NEUTRAL, ROW_COLOURS
from vprof.tables.link_test import LinkTest
from vprof.topics.comm.analysis import Comm
from vprof.trace.phases import Phase

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_ROWS = {"transfer_ms": "comm_transfer", "wait_ms": "comm_wait", "unsplit_ms": "comm"}


def comm_chart(comm: Comm | None, phase: Phase | None) -> Chart | NoChart:
    """Of a mean step of the phase, else of the whole capture."""
    if comm is None:
        return NoChart("holds no collectives. They are in a trace of two or more GPUs.")
    ms = comm.waits[comm.waits["phase"] == (phase.name if phase else None)]
    unit = f"ms of the mean {step_noun(phase.name)}" if phase and len(ms) else "ms, in the whole capture"
    ms = (ms if len(ms) else comm.ranks).set_index("rank").rename(index="rank {}".format, columns=_ROWS)
    reading = (
        "Transfer is the link's cost. Waiting is for a slower rank, so the shortest bar is the one that the "
        "others wait for, and equal bars mean that none is late."
        if comm.matched
        else "Each bar is a rank's time in collectives. They were not matched, so waiting is not told from transfer."
    )
    title = "Transfer and waiting by rank" if comm.matched else "Communication by rank"
    return stacked(title, reading + first_of(MOST_LANES, len(ms), "ranks"), ms.head(MOST_LANES), unit)


def latency_chart(comm: Comm | None, links: Sequence[LinkTest]) -> Chart | NoChart:
    sizes = comm.sizes if comm else pd.DataFrame(columns=["operation", "bytes", "latency_us"])
    sizes = sizes[(sizes["bytes"] > 0) & (sizes["latency_us"] > 0)]
    tests = [link.sizes[(link.sizes["bytes"] > 0) & (link.sizes["time_us"] > 0)] for link in links]
    curves = pd.concat(tests).groupby(["operation", "bytes"])["time_us"].min() if tests else pd.Series()
    if sizes.empty and curves.empty:
        return NoChart(
            "holds no matched collectives of known size. Give all the ranks' traces with the model's "
            "config.json, or the output of nccl-tests."
        )

    def draw(ax: Axes) -> None:
        from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

        frame_axes(ax, "message size", "microseconds")
        for dashes, operation in zip(("-", "--", ":", "-."), curves.index.unique(0), strict=False):
            curve = curves[operation]
            ax.plot(curve.index, curve, f".{dashes}", color=NEUTRAL, label=f"{operation} test")
        for marker, (operation, rows) in zip(SHAPES, sizes.groupby("operation"), strict=False):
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

"""The roofline: each operation's rate beside the most that memory and arithmetic allow."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from vprof.phrases import step_noun
from vprof.render.chart import SHAPES, Chart, NoChart, frame_axes, legend_above, log_y
from vprof.render.colours import NEUTRAL, ROW_COLOURS
from vprof.topics.ops.result import Ops

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = [
    ROW_COLOURS[row] for row in ("gemm", "comm_wait", "moe", "comm_transfer", "graph", "attention", "other", "comm")
]
_SMALLEST_SHARE = 0.005  # of a step
_HEIGHT_IN = 4.4


def roofline_chart(ops: Ops) -> Chart | NoChart:
    rows = ops.ops.assign(intensity=ops.ops["flops"] / ops.ops["bytes"])
    rows = rows[(rows["intensity"] > 0) & (rows["tflop_per_s"] > 0) & (rows["share"] >= _SMALLEST_SHARE)]
    bandwidth, peak = ops.bandwidth_gb_s, ops.tflop_per_s
    if rows.empty or not bandwidth:
        return NoChart(
            "holds no operations of known bytes and FLOPs on a known GPU. Give a trace and the model's config.json."
        )
    main = rows["phase"].iloc[0]
    drawn = rows[rows["phase"] == main].groupby("op")["ms"].sum().nlargest(len(SHAPES)).index

    def draw(ax: Axes) -> None:
        from matplotlib.ticker import FuncFormatter, NullFormatter

        frame_axes(ax, "FLOPs for each byte of weights or cache", "TFLOP/s")
        low, high = rows["intensity"].min() / 3, rows["intensity"].max() * 3
        # Quantised operations may multiply faster than the 16-bit roof, so the memory's goes on past it.
        ax.plot([low, high], np.array([low, high]) * bandwidth / 1e3, color=NEUTRAL, linewidth=1)
        if peak and (ridge := 1e3 * peak / bandwidth) < high:
            ax.plot([max(ridge, low), high], [peak, peak], "--", color=NEUTRAL, linewidth=1)
        for op, marker, colour in zip(drawn, SHAPES, _COLOURS, strict=False):
            for phase, own in rows[rows["op"] == op].groupby("phase", sort=False):
                fill, label = (colour, op) if phase == main else ("none", None)
                ax.plot(own["intensity"], own["tflop_per_s"], marker, color=colour, mfc=fill, ms=7, label=label)
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        ax.xaxis.set_minor_formatter(NullFormatter())
        log_y(ax)
        legend_above(ax)

    reading = (
        f"Each solid mark is an operation of a {step_noun(main)}, on logarithmic scales. The rising line is what "
        f"{bandwidth:,.0f} GB/s allow, and a mark far below it is slower than the memory."
    )
    if peak and rows["intensity"].max() * 3 > 1e3 * peak / bandwidth:
        reading += f" The dashed line is the GPU's {peak:,.0f} TFLOP/s in 16 bits, which narrower types can pass."
    if rows["phase"].nunique() > 1:
        reading += " Hollow marks are of the other phases."
    return Chart("Roofline", reading, draw, _HEIGHT_IN)

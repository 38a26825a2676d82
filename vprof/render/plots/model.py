"""The experts' heat map, and the steps down from the ceiling."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vprof.analysis.placement import in_blocks
from vprof.errors import VprofError
from vprof.phrases import figure, milliseconds
from vprof.pipeline.answers import Answers
from vprof.render.colours import LABELS, NEUTRAL, ROW_COLOURS
from vprof.render.plots.chart import Chart, draw_bars, lanes_height

_MOST_CELLS = (128, 512)  # layers, experts
_MOST_DIVIDED_RANKS = 16
_SMALLEST_DROP = 0.002  # of the ceiling


def experts(run: Answers) -> Chart:
    load = run.moe.experts if run.moe else None
    if load is None:
        raise VprofError(f"{run.label}: holds no expert counts, and a trace never does. Give vLLM's routed experts.")
    grid = load.load.pivot(index="layer", columns="expert", values="over_mean")
    first, last = int(grid.index[0]), int(grid.index[-1])
    cells = grid.reindex(range(first, last + 1)).to_numpy(float)
    pooled = any(size > most for size, most in zip(cells.shape, _MOST_CELLS, strict=True))
    for axis, most in enumerate(_MOST_CELLS):
        cells = np.fmax.reduceat(cells, np.arange(0, cells.shape[axis], math.ceil(cells.shape[axis] / most)), axis)
    # A few very busy experts would leave all the rest one colour.
    top = max(2, math.ceil(np.nanquantile(cells, 0.99)))
    ep = load.ep if load.ep and 1 < load.ep <= _MOST_DIVIDED_RANKS else 1

    def draw(ax: Axes) -> None:
        extent = (-0.5, load.experts - 0.5, last + 0.5, first - 0.5)
        image = ax.imshow(cells, "viridis", aspect="auto", interpolation="none", vmin=0, vmax=top, extent=extent)
        for edge in np.cumsum(in_blocks(np.ones((1, load.experts)), ep))[:-1]:
            ax.axvline(edge - 0.5, color="white", linewidth=1.2)
        ax.set(xlabel="expert", ylabel="layer")
        ax.grid(False)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        ax.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        extend = "max" if np.nanmax(cells) > top else "neither"
        ax.figure.colorbar(image, ax=ax, label="times the layer's mean", extend=extend, pad=0.02)

    reading = "Each cell is one expert of one layer: the brighter, the more tokens it got. Even load is 1 everywhere."
    reading += f" White lines divide the experts among the {ep} ranks." * (ep > 1)
    reading += " Neighbouring cells are merged, and show the busiest of them." * pooled
    return Chart("Load by layer and expert", reading, draw, 3.6)


def ceiling(run: Answers) -> Chart:
    limit = run.ceiling
    top, measured = limit.tokens_per_s_per_request, limit.measured_tokens_per_s_per_request
    if limit.mismatch:
        raise VprofError(f"{run.label}: an assumption of the ceiling is wrong. {limit.mismatch}")
    if measured is None or limit.share_of_ceiling is None:
        need = "Add a trace or a log." if measured is None else "Give the acceptance length."
        raise VprofError(f"{run.label}: holds no rate to set beside the ceiling. {need}")
    lanes, above = [(f"ceiling: {figure(top)}", (0.0, top), NEUTRAL)], top
    for row in () if limit.waterfall is None else limit.waterfall.itertuples():
        below = row.tokens_per_s_per_request
        if abs(above - below) >= _SMALLEST_DROP * top:
            lanes.append(
                (
                    f"{LABELS[row.row]}: {figure(below - above)} ({milliseconds(row.beyond_ms)})",
                    (below, above),
                    ROW_COLOURS[row.row],
                )
            )
        above = below
    lanes.append((f"measured: {figure(measured)}", (0.0, measured), NEUTRAL))
    names, bars, colours = zip(*lanes, strict=True)
    reading = "The top bar is what memory bandwidth allows, and the bottom one was measured." + (
        " Those between are what each budget row costs beyond the ceiling. A millisecond costs more near the "
        "top, so compare rows by their milliseconds."
        if len(lanes) > 2
        else " A trace would show what lies between." * (limit.waterfall is None)
    )
    return Chart(
        "From the ceiling to the measured rate",
        reading,
        lambda ax: draw_bars(ax, names, bars, colours, limit.unit),
        lanes_height(names),
    )

"""The experts' heat map."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from vprof.render.chart import Chart, NoChart
from vprof.topics.moe.load import ExpertLoad
from vprof.topics.moe.placement import in_blocks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MOST_CELLS = (128, 512)  # layers, experts
_MOST_DIVIDED_RANKS = 16


def experts_chart(load: ExpertLoad | None) -> Chart | NoChart:
    if load is None:
        return NoChart("holds no expert counts, and a trace never does. Give vLLM's routed experts.")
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
        from matplotlib.ticker import MaxNLocator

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

"""What a figure is, and the ways of drawing that figures share.

A chart is a description, for the report and for `vprof.plot` alike. matplotlib is slow to load, so it is imported only
inside the functions that draw.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from vprof.phrases import printable, shortened
from vprof.render.colours import COLOURS, LABELS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


SHAPES = "o^sDv<>P"
MOST_LANES = 16
MOST_POINTS = 600  # of one series
_LONGEST_TICK = 9  # a longer name goes above its lane, where it costs a narrow figure no width
_LONGEST_NAME = 48
_THICKNESS = 0.72
_TOO_SMALL_TO_SEE = 0.0005


@dataclass(frozen=True)
class Chart:
    title: str
    reading: str  # how to read it, and what was left out
    draw: Callable[[Axes], object]
    height_in: float = 3.0
    key: dict[str, str] = field(default_factory=dict)  # the legend: colours by label


@dataclass(frozen=True)
class NoChart:
    """Stands for a chart that the inputs cannot give."""

    reason: str  # said of the inputs: "holds no collectives"


def key_of(amounts: pd.Series) -> dict[str, str]:
    """The legend, from how much is drawn of each row. What is too small to see is left out."""
    seen = amounts.index[amounts > _TOO_SMALL_TO_SEE * amounts.sum()]
    return {LABELS[row]: colour for row, colour in COLOURS.items() if row in seen}


def key_of_spans(lanes: Iterable[pd.DataFrame]) -> dict[str, str]:
    spans = pd.concat(lanes)
    return key_of((spans["end"] - spans["start"]).groupby(spans["row"].to_numpy()).sum())


def legend_above(ax: Axes) -> None:
    """Among the marks, a legend's own would pass for data."""
    tight = {"borderpad": 0, "borderaxespad": 0.3, "handlelength": 1.2, "handletextpad": 0.3, "columnspacing": 0.8}
    columns = 4 if ax.bbox.width > 4 * ax.figure.dpi else 2
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False, **tight)


def first_of(shown: int, total: int, things: str) -> str:
    return f" The first {shown:,} of {total:,} {things} are shown." if total > shown else ""


def ink(ax: Axes) -> str:
    """The colour of text, so that marks suit a light or a dark style."""
    return ax.xaxis.label.get_color()  # type: ignore[return-value]


def frame_axes(ax: Axes, x_label: str, y_label: str = "") -> None:
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y" if y_label else "x", color=ink(ax), alpha=0.15, linewidth=0.6)


def log_y(ax: Axes) -> None:
    """With plain numbers, and at least two of them."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set_ylim(low / 1.6, high * 1.6)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    ax.yaxis.set_minor_formatter(NullFormatter())


def lanes_height(names: Sequence[str]) -> float:
    return 0.65 + len(names) * (0.46 if _named_above(names) or len(names) <= 4 else 0.3)


def name_lanes(ax: Axes, names: Sequence[str], x_label: str) -> float:
    """Lane n lies at y = n, from the top down. Returns the thickness of a lane."""
    frame_axes(ax, x_label)
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    if not _named_above(names):
        ax.set_yticks(range(len(names)), names)
        ax.set_ylim(len(names) - 0.5, -0.5)
        return _THICKNESS
    ax.set_yticks([])
    ax.set_ylim(len(names) - 0.6, -0.7)
    for lane, name in enumerate(names):
        # A name may come from the user's files, and must not be read as a formula.
        text, where = shortened(printable(name), _LONGEST_NAME), ax.get_yaxis_transform()
        ax.text(0, lane - 0.27, text, transform=where, va="bottom", parse_math=False, usetex=False, in_layout=False)
    return 0.46


def _named_above(names: Sequence[str]) -> bool:
    return any(len(name) > _LONGEST_TICK or not name.replace(" ", "").isalnum() for name in names)


def stacked(title: str, reading: str, values: pd.DataFrame, x_label: str) -> Chart:
    """`values` has a row for each lane, indexed by its name, and a column for each budget row."""
    values = values.fillna(0)
    values = values[[row for row in COLOURS if row in values and values[row].any()]]
    names = list(values.index)

    def draw(ax: Axes) -> None:
        thickness, left = name_lanes(ax, names, x_label), np.zeros(len(values))
        for row, widths in values.items():
            ax.barh(range(len(values)), widths, thickness, left, color=COLOURS[row])
            left = left + widths.to_numpy(float)
        ax.set_xlim(0, left.max() * 1.02 or 1)

    return Chart(title, reading, draw, lanes_height(names), key_of(values.sum()))


def draw_spans(ax: Axes, lane: int, thickness: float, spans: pd.DataFrame, as_pixels: bool = False) -> None:
    """`spans` has the columns start, end and row."""
    from matplotlib.collections import PolyCollection

    x = spans[["start", "start", "end", "end"]].to_numpy(float)
    y = np.broadcast_to(lane + thickness * np.array([-0.5, 0.5, 0.5, -0.5]), x.shape)
    colours = list(spans["row"].map(COLOURS))
    # Snapped to pixels, slices thinner than one are sampled, and not blended into a colour that is in no legend.
    ax.add_collection(
        PolyCollection(np.dstack([x, y]), facecolors=colours, linewidths=0, snap=True, rasterized=as_pixels),  # type: ignore[arg-type]
        autolim=False,
    )


def draw_bars(
    ax: Axes, names: Sequence[str], bars: Sequence[tuple[float, float]], colours: Sequence[str], x_label: str
) -> None:
    """One bar in each lane, from its first value to its second."""
    start, end = np.array(bars, float).T
    ax.barh(range(len(names)), end - start, name_lanes(ax, names, x_label), start, color=colours)


def thinned(frame: pd.DataFrame, column: str, most: int = MOST_POINTS) -> pd.DataFrame:
    """The least and the greatest of each stretch, so that no outlier is lost."""
    frame = frame.dropna(subset=column)
    if len(frame) <= most:
        return frame
    stretches = frame[column].groupby(np.arange(len(frame)) * (most // 2) // len(frame))
    return frame.loc[np.union1d(stretches.idxmin(), stretches.idxmax())]


def thinning_words(shown: int, total: int, things: str) -> str:
    return f" Of {total:,} {things}, {shown:,} are drawn: the extremes of each stretch." if shown < total else ""

"""How first tokens and gaps are spread, and the rate by concurrency."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from vprof.loads.choice import at_once, sweeps_of
from vprof.phrases import printable, shortened
from vprof.render.chart import SHAPES, Chart, NoChart, first_of, frame_axes, log_y
from vprof.render.colours import ROW_COLOURS
from vprof.tables.latency import PERCENTILES, Latency
from vprof.tables.load import Load
from vprof.topics.requests.words import in_reading_order, load_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = [ROW_COLOURS[row] for row in ("gemm", "comm_transfer", "moe", "comm_wait", "graph", "attention")]
_TITLES = {"ttft_ms": ("Time to the first token", "requests"), "itl_ms": ("Gaps between tokens", "gaps")}
_HIGHEST_SHARE = 0.9999
_TICKS = {0: "0", 0.5: "50", 0.9: "90", 0.99: "99", 0.999: "99.9", _HIGHEST_SHARE: "99.99"}
_LONGEST_NAME = 36


def distribution_chart(loads: Sequence[Load], name: str) -> Chart | NoChart:
    (title, things), loads = _TITLES[name], in_reading_order(loads)
    timed = [(label, getattr(load, name)) for load, label in zip(loads, load_names(loads), strict=True)]
    timed = [(label, latency) for label, latency in timed if latency.p50 or latency.bins]
    if not timed:
        return NoChart(f"holds no percentiles of the {title.lower()}. Give a benchmark's result or a /metrics page.")
    chosen = [timed[index] for index in np.unique(np.linspace(0, len(timed) - 1, len(_COLOURS)).round().astype(int))]

    def draw(ax: Axes) -> None:
        frame_axes(ax, f"percentile of the {things}", "ms")
        for (_, latency), colour, shape in zip(chosen, _COLOURS, SHAPES, strict=False):
            _draw_latency(ax, latency, colour, shape)
        log_y(ax)
        widest = ax.get_xlim()[1]
        ticks = {_stretched(share): text for share, text in _TICKS.items() if _stretched(share) <= widest}
        ax.set_xticks(list(ticks), list(ticks.values()))
        ax.set_xlim(left=0)

    reading = (
        f"The slowest {things} are stretched out to the right, so a step up there is what some of them waited for."
    )
    if any(latency.buckets for _, latency in chosen):
        reading += " A box is a histogram's bucket: the times lie somewhere in it."
    if any(not latency.bins for _, latency in chosen):
        reading += " Marks are the percentiles that a benchmark stated."
    if len(chosen) < len(timed):
        reading += f" Of {len(timed):,} loads, {len(chosen)} are drawn, from the first to the last."
    key = _key([label for label, _ in chosen]) if len(loads) > 1 else {}
    return Chart(title, reading, draw, key=key)


def _stretched(share: float) -> float:
    """90%, 99% and 99.9% lie evenly apart."""
    return -float(np.log10(1 - min(share, _HIGHEST_SHARE)))


def _draw_latency(ax: Axes, latency: Latency, colour: str, shape: str) -> None:
    if not latency.bins:
        stated = {percent: value for name, percent in PERCENTILES.items() if (value := getattr(latency, name))}
        ax.plot([_stretched(percent / 100) for percent in stated], list(stated.values()), f"{shape}:", color=colour)
        return
    # The last of n times stands for those beyond it too, and so ends at n in n + 1.
    edges = [
        _stretched(so_far / (latency.count + 1)) for so_far in (0, *accumulate(each.times for each in latency.bins))
    ]
    if not latency.buckets:
        ax.stairs(
            [(each.total_ms or 0) / each.times for each in latency.bins],
            edges,
            baseline=None,
            color=colour,
            linewidth=1.8,
        )
        return
    for each, left, right in zip(latency.bins, edges, edges[1:], strict=False):
        high = each.high_ms or 2 * each.low_ms or 1
        ax.fill_between([left, right], each.low_ms or high / 4, high, color=colour, alpha=0.45, linewidth=0.8)


def _key(names: Sequence[str]) -> dict[str, str]:
    """A name may come from the user's files, and must not be read as a formula."""
    plain = [shortened(printable(name), _LONGEST_NAME).replace("$", "") for name in names]
    labels = plain if len(set(plain)) == len(plain) else [f"{number}: {name}" for number, name in enumerate(plain, 1)]
    return dict(zip(labels, _COLOURS, strict=False))


def concurrency_chart(loads: Sequence[Load]) -> Chart | NoChart:
    sweeps = [sweep for sweep in sweeps_of(loads) if len({at_once(load) for load in sweep}) > 1]
    if not sweeps:
        return NoChart("holds no rates at two or more concurrencies. Give a benchmark of each, or a log that has them.")
    shown = sweeps[: len(_COLOURS)]

    def draw(ax: Axes) -> None:
        frame_axes(ax, "requests at once", "output tokens/s")
        ax.set_xscale("log", base=2)
        for sweep, colour in zip(shown, _COLOURS, strict=False):
            rates = pd.DataFrame(
                [(at_once(load), load.tokens_per_s, load.tokens_per_s_per_request) for load in sweep], dtype=float
            )
            for column, style in ((1, "o-"), (2, "^--")):
                medians = rates.groupby(0)[column].median()
                ax.plot(medians.index, medians, style[1:], color=colour)
                ax.plot(rates[0], rates[column], style[0], color=colour, markersize=4)
        log_y(ax)
        counts = [at_once(load) for sweep in shown for load in sweep]
        powers = 2 ** np.arange(np.floor(np.log2(min(counts))), np.ceil(np.log2(max(counts))) + 1)
        ticks = sorted(set(counts)) if len(set(counts)) <= 4 else list(powers)
        ax.set_xticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        ax.minorticks_off()

    reading = (
        "The solid line is all requests together, and the dashed one is each request. Where the solid line levels "
        "off, more requests only slow each other down."
    )
    key = _key([_sweep_name(sweep[0]) for sweep in shown]) if len(shown) > 1 else {}
    return Chart("Rate by concurrency", reading + first_of(len(shown), len(sweeps), "kinds of request"), draw, key=key)


def _sweep_name(load: Load) -> str:
    if load.kind == "llama-benchy" and load.name:
        return load.name
    return f"{load.input_tokens:,.0f} tokens in, {load.output_tokens:,.0f} out" if load.context else f"the {load.kind}"

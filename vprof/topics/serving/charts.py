"""The rate through a log."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from vprof.log.serving import Serving
from vprof.render.chart import SHAPES, Chart, NoChart, frame_axes, ink, legend_above, thinned, thinning_words
from vprof.render.colours import NEUTRAL

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def serving_chart(serving: Serving | None) -> Chart | NoChart:
    if not serving or serving.busy_windows < 2:
        return NoChart("holds no serving rates. Give a log with vLLM's 'Avg generation throughput'.")
    windows = serving.windows
    timed = windows["time_s"].notna().all()
    windows = windows.assign(at=windows["time_s"] / 60 if timed else np.arange(len(windows)))
    steady, rest = (thinned(windows[windows["steady"] == wanted], "tokens_per_s") for wanted in (True, False))

    def draw(ax: Axes) -> None:
        frame_axes(ax, "minutes" if timed else "stats line", "output tokens/s")
        for shown, marker, colour, label in (
            (rest, SHAPES[1], NEUTRAL, "other"),
            (steady, SHAPES[0], ink(ax), "steady decoding"),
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
    return Chart("Rate through the log", reading + thinning_words(len(steady) + len(rest), len(windows), "lines"), draw)

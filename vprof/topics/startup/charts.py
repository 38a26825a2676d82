"""A start's timeline."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from vprof.log.writers import Writer
from vprof.render.chart import MOST_LANES, Chart, NoChart, draw_spans, first_of, key_of_spans, lanes_height, name_lanes
from vprof.topics.startup.result import WHOLE_START, Start, Startup

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MOST_VECTORS = 100  # spans in a lane


def startup_chart(startup: Startup) -> Chart | NoChart:
    start = startup.main
    if not start or not start.total_s:
        return NoChart("holds no timed start. Give the server's log from its first line.")
    total_s, lanes = start.total_s, phase_lanes(startup, start)

    def draw(ax: Axes) -> None:
        thickness = name_lanes(ax, list(lanes), "seconds")
        for lane, shown in enumerate(lanes.values()):
            draw_spans(ax, lane, thickness, shown, as_pixels=len(shown) > _MOST_VECTORS)
        ax.set_xlim(0, total_s)

    reading = "The start from left to right, coloured by phase."
    if len(lanes) > 1:
        reading += " Below it is what each process reported of itself; where a lane is blank, it reported nothing."
    rows = startup.timeline[(startup.timeline["start"] == start.number) & (startup.timeline["process"] != WHOLE_START)]
    reading += first_of(MOST_LANES, len(rows[["process", "rank", "node"]].drop_duplicates()), "processes")
    title = "The start in time" if len(startup.starts) == 1 else f"Start {start.number} in time"
    key = key_of_spans(lanes.values())
    return Chart(title, reading, draw, lanes_height(list(lanes)), key)


def phase_lanes(startup: Startup, start: Start) -> dict[str, pd.DataFrame]:
    """By name, the whole start first. Each has start and end in seconds, and the phase as `row`."""
    rows = startup.timeline[startup.timeline["start"] == start.number]
    spans = rows.assign(start=rows["start_s"], end=rows["end_s"], row=rows["phase"])
    whole = spans["process"] == WHOLE_START
    writers = spans.loc[~whole, ["process", "rank", "node"]].astype(object)
    own = spans[~whole].sort_values("rank", kind="stable")
    own = (
        own.assign(name=writers.where(writers.notna(), None).apply(_name, axis=1)) if len(own) else own.assign(name="")
    )
    ending = {"failed": ", until it failed", "unfinished": ", as far as it got"}.get(start.outcome, "")
    lanes = {f"the whole start{ending}": spans[whole]}
    if own["name"].nunique() > 1:
        lanes |= dict(list(own.groupby("name", sort=False))[:MOST_LANES])
    return lanes


def _name(writer: tuple[str, int | None, str | None]) -> str:
    return str(Writer(*writer, None))

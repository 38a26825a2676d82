"""A start's timeline."""

from matplotlib.axes import Axes

from vprof.analysis.startup.result import WHOLE_START
from vprof.analysis.startup.writers import Writer
from vprof.errors import VprofError
from vprof.pipeline.answers import Answers
from vprof.pipeline.typical_step import MOST_RANKS
from vprof.render.plots.chart import Chart, draw_spans, first_of, key_of_spans, lanes_height, name_lanes

_MOST_VECTORS = 100  # spans in a lane


def startup(run: Answers) -> Chart:
    start = run.startup.main if run.startup else None
    if not run.startup or not start or not start.total_s:
        raise VprofError(f"{run.label}: holds no timed start. Give the server's log from its first line.")
    total_s, rows = start.total_s, run.startup.timeline
    rows = rows[rows["start"] == start.number]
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
        lanes |= dict(list(own.groupby("name", sort=False))[:MOST_RANKS])

    def draw(ax: Axes) -> None:
        thickness = name_lanes(ax, list(lanes), "seconds")
        for lane, shown in enumerate(lanes.values()):
            draw_spans(ax, lane, thickness, shown, as_pixels=len(shown) > _MOST_VECTORS)
        ax.set_xlim(0, total_s)

    reading = "The start from left to right, coloured by phase."
    if len(lanes) > 1:
        reading += " Below it is what each process reported of itself; where a lane is blank, it reported nothing."
    reading += first_of(MOST_RANKS, own["name"].nunique(), "processes")
    title = "The start in time" if len(run.startup.starts) == 1 else f"Start {start.number} in time"
    key = key_of_spans(lanes.values())
    return Chart(title, reading, draw, lanes_height(list(lanes)), key)


def _name(writer: tuple[str, int | None, str | None]) -> str:
    return str(Writer(*writer, None))

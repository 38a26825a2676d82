"""The start's timeline on a page: its phases, and the log's lines where they were written."""

import numpy as np
import pandas as pd

from vprof.catalog.startup_phases import PHASE_WORDS
from vprof.log.quote import Quote, place
from vprof.log.starts import StartLog
from vprof.log.writers import Writers
from vprof.phrases import capitalised, duration
from vprof.render.chart import Chart, NoChart
from vprof.render.explorer import Explorer, Lane, Scene
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import logged_starts, startup_of
from vprof.topics.startup.charts import phase_lanes, startup_chart
from vprof.topics.startup.result import Start
from vprof.topics.startup.timeline import stamped

MOST_LINES = 600
_SECOND = 1000  # the explorer counts milliseconds
_SILENCES = "Longest waits for the next line"


def start_timeline(run: LoadedRun) -> Explorer | Chart | NoChart:
    startup = startup_of(run)
    still, start = startup_chart(startup), startup.main
    if not isinstance(still, Chart) or not start or not start.total_s:
        return still
    lanes = [Lane(name, _phase_spans(spans)) for name, spans in phase_lanes(startup, start).items()]
    note = still.reading
    if start_log := next((logged.lines for logged in logged_starts(run) if logged.start is start), None):
        lines = _line_spans(start, start_log, lanes[0].spans)
        lanes.insert(1, Lane("the log's lines", _longest_waits(lines), coarse=True))
        note = (
            "The start from left to right, coloured by phase. The second lane has the log's lines, each lasting until "
            "the next. Routine lines are left out."
        )
        note += f" Of {len(lines):,}, the {MOST_LINES} before the longest waits are kept." * (len(lines) > MOST_LINES)
        note += " Below is what each process reported of itself." * (len(lanes) > 2)
    # The last second is drawn too, as the lines that end a start are stamped with it.
    scene = Scene(
        None, f"{still.title}: {duration(start.total_s)}", 0, round(_SECOND * (start.total_s + 1)), lanes, note
    )
    return Explorer("ms", [scene], [still])


def _phase_spans(spans: pd.DataFrame) -> pd.DataFrame:
    times = {name: (spans[name] * _SECOND).round() for name in ("start", "end")}
    return pd.DataFrame({**times, "row": spans["row"], "name": spans["row"].map(PHASE_WORDS)}).sort_values("start")


def _line_spans(start: Start, start_log: StartLog, phases: pd.DataFrame) -> pd.DataFrame:
    """Stamps are whole seconds, so the lines of one second are spread evenly over it."""
    writers, origin_s, total_s = Writers(start_log), stamped(start_log.lines)[0].time_s, start.total_s or 0
    rows = []
    for line in start_log.lines:
        at_s, is_the_cause = (line.time_s or origin_s) - origin_s, Quote.of(line) == start.cause_line
        if is_the_cause or (at_s <= total_s and line.kind not in (LineKind.IN_REPORT, LineKind.REQUESTS)):
            note = f"{capitalised(place(Quote.of(line)))}, by {writers.of(line)}." + " It is the cause." * is_the_cause
            rows.append((round(_SECOND * min(max(at_s, 0), total_s)), line.text, note, is_the_cause))
    lines = pd.DataFrame(rows, columns=["stamp", "name", "note", "chosen"]).sort_values("stamp", kind="stable")
    of_its_second = lines.groupby("stamp")["name"]
    early = of_its_second.cumcount() * _SECOND // of_its_second.transform("size")
    begins = (lines["stamp"] + early).cummax()
    ends = begins.shift(-1, fill_value=begins.max() + _SECOND)
    phase = np.searchsorted(phases["start"], (begins + ends) / 2, side="right") - 1
    return lines.assign(
        start=begins, end=ends, early=early, row=phases["row"].to_numpy()[phase.clip(0)], list=_SILENCES
    )


def _longest_waits(lines: pd.DataFrame) -> pd.DataFrame:
    worth = (lines["end"] - lines["start"]).mask(lines["chosen"], lines["end"].max())
    return lines[lines.index.isin(worth.nlargest(MOST_LINES).index)]

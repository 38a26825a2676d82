"""What a page's timeline shows: scenes, each with lanes of spans. `html/explorer.js` draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from vprof.render.chart import Chart, NoChart

# The columns of a lane's spans, with the value of each that is left out. Times are in the explorer's unit.
SPAN_NUMBERS = {
    "start": 0,
    "end": 0,
    "early": 0,  # how long before `start` it really began, where that part is not drawn
    "first": 0,  # the length of its first part, if it has two
    "layer": -1,
    "chosen": 0,  # 1 for the span that the scene opens with
}
SPAN_TEXTS = {
    "name": "",
    "full_name": "",
    "row": "",  # a budget row or a phase of the start, which settles the colour
    "first_row": "",  # that of its first part
    "op": "",
    "note": "",
    "list": "",  # the title of the list of longest spans that it may be in
}


@dataclass(frozen=True)
class Lane:
    name: str
    spans: pd.DataFrame  # in order of start
    coarse: bool = False  # its times are known only to the second


@dataclass(frozen=True)
class Scene:
    step: int | None
    title: str
    start: int
    end: int
    lanes: Sequence[Lane]
    note: str = ""


@dataclass(frozen=True)
class StepList:
    steps: pd.DataFrame  # step, phase, start_s, ms, requests, idle_ms, wait_ms, note
    total: int  # in the run, which may be more than those listed
    shortcuts: Mapping[str, int]  # steps, by what is special about each


@dataclass(frozen=True)
class Explorer:
    unit: Literal["ns", "ms"]
    scenes: Sequence[Scene]  # the most telling first, as a page holds only as many as it has room for
    stills: Sequence[Chart | NoChart]  # shown where scripts do not run
    step_list: StepList | None = None

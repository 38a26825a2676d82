"""A page, and its titled parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from vprof.render.blocks import Block
from vprof.render.chart import Chart, NoChart
from vprof.render.explorer import Explorer

ANSWER = "Answer"  # the title of a page's first section

SectionPart = Block | Chart | NoChart | Explorer


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[SectionPart]
    command: str | None = None  # that prints the same, so that a page can link here in its place
    whole_tables: bool = True  # else a table stops where it does in a terminal


@dataclass(frozen=True)
class Page:
    title: str
    inputs: Sequence[str]
    sections: Sequence[Section]
    simulated: bool

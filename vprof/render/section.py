"""A titled part of a page."""

from collections.abc import Sequence
from dataclasses import dataclass

from vprof.render.blocks import Block
from vprof.render.chart import Chart, NoChart

SectionPart = Block | Chart | NoChart


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[SectionPart]

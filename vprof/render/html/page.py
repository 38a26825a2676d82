"""Sections of blocks and charts, as one page."""

import itertools
from collections.abc import Iterable, Sequence

from vprof import __version__
from vprof.render.chart import NoChart
from vprof.render.html.markup import TEMPLATES
from vprof.render.html.svg import WIDTHS_IN, svg
from vprof.render.section import Section


def page(kind: str, inputs: Sequence[str], sections: Iterable[Section], simulated: bool) -> str:
    """A chart that could not be made is left out, and so is a section with nothing in it."""
    parts = {section.title: [part for part in section.parts if not isinstance(part, NoChart)] for section in sections}
    numbers = itertools.count()
    return TEMPLATES.get_template("page.html").render(
        kind=kind,
        inputs=inputs,
        sections={title: shown for title, shown in parts.items() if shown},
        simulated=simulated,
        version=__version__,
        drawings=lambda chart: [svg(chart, width, next(numbers)) for width in WIDTHS_IN],
    )

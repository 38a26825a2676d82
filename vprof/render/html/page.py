"""Sections of blocks, charts and timelines, as one page."""

import itertools
from dataclasses import replace

from vprof import __version__
from vprof.render.chart import NoChart
from vprof.render.html.markup import TEMPLATES
from vprof.render.html.packing import packed
from vprof.render.html.prose import Prose, anchor
from vprof.render.html.svg import WIDTHS_IN, svg
from vprof.render.section import Page


def page_html(page: Page) -> str:
    """A chart that could not be made is left out, and so is a section with nothing in it."""
    sections = [
        replace(section, parts=parts)
        for section in page.sections
        if (parts := [part for part in section.parts if not isinstance(part, NoChart)])
    ]
    numbers = itertools.count()
    return TEMPLATES.get_template("page.html").render(
        page=page,
        sections=sections,
        prose=Prose(sections),
        anchor=anchor,
        packed=packed,
        version=__version__,
        drawings=lambda chart: [svg(chart, width, next(numbers)) for width in WIDTHS_IN],
    )

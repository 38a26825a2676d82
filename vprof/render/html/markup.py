"""Blocks as HTML. Every string passes through the templates' escaping."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from vprof.phrases import printable, shortened
from vprof.render.blocks import UNKNOWN, Block, Column, Table, fix_blocks
from vprof.render.colours import COLOURS, LABELS
from vprof.render.html.prose import Prose

MOST_ROWS = 400
_LONGEST_TEXT = 300
_COLOUR_OF_LABEL = {label: COLOURS.get(key) for key, label in LABELS.items()}


class Cell(NamedTuple):
    text: str
    number: str | None = None  # what it sorts by, since the text is rounded and has units
    colour: str | None = None
    in_full: str | None = None


def table_rows(table: Table, whole: bool) -> list[list[Cell]]:
    rows = table.frame.head(MOST_ROWS if whole else table.limit).to_dict("records")
    return [[_cell(column, row) for column in table.columns] for row in rows]


def _cell(column: Column, row: dict[str, Any]) -> Cell:
    value = row[column.key]
    text = shortened(column.cell(value), _LONGEST_TEXT)
    if column.format is not None:
        return Cell(text, "" if text == UNKNOWN else f"{value:.9g}")
    colour = _COLOUR_OF_LABEL.get(text) if column.key in ("row", "role", "phase") else None
    in_full = shortened(row["name"], _LONGEST_TEXT) if column.key == "short_name" and row["name"] != value else None
    return Cell(text, None, colour, in_full)


def _harmless(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vprof.render.html", "."),
    autoescape=True,
    finalize=_harmless,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(
    colours=COLOURS, fix_blocks=fix_blocks, table_rows=table_rows, kind_of=lambda part: type(part).__name__
)


def as_html(blocks: Iterable[Block]) -> str:
    """For a notebook: no script, and styles that reach nothing outside it."""
    return TEMPLATES.get_template("fragment.html").render(blocks=blocks, prose=Prose(explains=False))

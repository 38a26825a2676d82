"""Blocks on a terminal."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Column as GridColumn
from rich.table import Table as Grid
from rich.text import Text as Styled

from vprof.phrases import printable, shortened
from vprof.render.blocks import Advice, Bars, Block, Code, Heading, Table, Text, gain_words

_WIDEST = 120
_UNLIMITED = 1 << 20
_GAP = 2  # between columns
_BAR_WIDTH = 30
_NARROWEST_TEXT_COLUMN = 24
_STYLES = {"plain": "", "strong": "bold", "muted": "dim", "warning": "yellow"}

Line = tuple[str, str]  # text and style


def show(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False, force_jupyter=False)
    width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    with console.capture() as styled:
        for text, style in _lines(blocks, width):
            console.print(Styled(printable(text), style), soft_wrap=True)
    print(styled.get(), end="")


def as_text(blocks: Iterable[Block]) -> str:
    return "\n".join(printable(text) for text, _ in _lines(blocks, _WIDEST))


def _lines(blocks: Iterable[Block], width: int) -> Iterator[Line]:
    previous: Block | None = None
    for block in blocks:
        if previous is not None and not _follows_closely(previous, block):
            yield "", ""
        previous = block
        match block:
            case Heading(text):
                yield text, "bold underline"
            case Text(text, tone):
                yield from ((line, _STYLES[tone]) for line in _wrap(text, width))
            case Code(text):
                yield from ((f"  {line}", "cyan") for line in text.splitlines())
            case Bars():
                yield from _bars(block, width)
            case Table():
                yield from _table(block, width)
            case Advice():
                yield from _advice(block, width)


def _follows_closely(previous: Block, block: Block) -> bool:
    if isinstance(previous, Heading) or isinstance(block, Code):
        return True
    return isinstance(previous, Text) and isinstance(block, Text) and block.tone != "strong"


def _wrap(text: str, width: int, first: str = "", rest: str = "") -> list[str]:
    # Flags and paths stay whole, so that they can be copied.
    return textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _bars(block: Bars, width: int) -> Iterator[Line]:
    label_width = max((len(bar.label) for bar in block.bars), default=0)
    value_width = max((len(bar.value) for bar in block.bars), default=0)
    room = min(_BAR_WIDTH, width - label_width - value_width - len("    100%   "))
    rows = []
    for bar in block.bars:
        marks = "#" * round(min(bar.share, 1) * room)
        rows.append([bar.label, f"{bar.value} {bar.share:>4.0%}", f"{marks}  {bar.note}"])
    return ((line, "") for line in _aligned(rows, ["left", "right", "left"]))


def _table(block: Table, width: int) -> Iterator[Line]:
    shown = block.frame.head(block.limit)
    columns = [
        [column.title, *(" ".join(printable(column.cell(value)).split()) for value in shown[column.key])]
        for column in block.columns
    ]
    widths = [max(map(cell_len, cells)) for cells in columns]
    # Only the widest text gives way to a narrow screen, as rich would cut numbers too.
    if texts := [index for index, column in enumerate(block.columns) if column.format is None]:
        widest = max(texts, key=widths.__getitem__)
        excess = sum(widths) + _GAP * len(widths) - width
        room = max(widths[widest] - excess, _NARROWEST_TEXT_COLUMN)
        columns[widest] = [shortened(cell, room) for cell in columns[widest]]
    sides: list[JustifyMethod] = ["left" if column.format is None else "right" for column in block.columns]
    for number, line in enumerate(_aligned(zip(*columns, strict=True), sides)):
        yield line, "" if number else "bold"
    if len(block.frame) > len(shown):
        yield f"  ... and {len(block.frame) - len(shown):,} more rows", "dim"


def _aligned(rows: Iterable[Sequence[str]], sides: Sequence[JustifyMethod]) -> list[str]:
    grid = Grid.grid(*(GridColumn(justify=side, no_wrap=True) for side in sides), padding=(0, _GAP))
    for row in rows:
        grid.add_row(*map(Styled, row))
    lines = Console(width=_UNLIMITED, force_jupyter=False).render_lines(grid, pad=False)
    return [(" " * _GAP + "".join(segment.text for segment in line)).rstrip() for line in lines]


def _advice(block: Advice, width: int) -> Iterator[Line]:
    for number, finding in enumerate(block.findings, 1):
        lead = f"{number}. "
        indent = " " * len(lead)
        text = "  ".join(filter(None, [finding.text, gain_words(finding), f"[{finding.id}]"]))
        yield from ((line, "") for line in _wrap(text, width, lead, indent))
        for paragraph in finding.fix.splitlines():
            # An indented line is a command: it is never wrapped.
            lines = [indent + paragraph] if paragraph.startswith(" ") else _wrap(paragraph, width, indent, indent)
            yield from ((line, "cyan") for line in lines)

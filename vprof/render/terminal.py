"""Blocks on a terminal."""

import functools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Column as GridColumn
from rich.table import Table as Grid
from rich.text import Text as Styled

from vprof.finding import is_command
from vprof.phrases import printable, shortened
from vprof.render.blocks import Action, Advice, Bars, Block, Code, Command, Facts, Heading, Table, Text

_WIDEST = 120
_UNLIMITED = 1 << 20
_GAP = 2  # between columns
_BAR_WIDTH = 30
_NARROWEST_TEXT_COLUMN = 24
_STYLES = {"plain": "", "strong": "bold", "muted": "dim", "warning": "yellow"}

Line = tuple[str, str]  # text and style


def show(blocks: Iterable[Block]) -> None:
    console = Console(highlight=False, force_jupyter=False)
    with console.capture() as styled:
        for text, style in _lines(blocks, _width(console)):
            console.print(Styled(printable(text), style), soft_wrap=True)
    print(styled.get(), end="")


def _width(console: Console) -> int:
    return min(console.width, _WIDEST) if console.is_terminal else _WIDEST


def height(blocks: Iterable[Block]) -> int:
    """The lines that `show` would fill. A command is not wrapped, so the terminal breaks a long one."""
    console = Console(force_jupyter=False)
    lengths = [cell_len(text) for text, _ in _lines(blocks, _width(console))]
    if not console.is_terminal:
        return len(lengths)
    return sum(max(math.ceil(length / console.width), 1) for length in lengths)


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
            case Code(text) | Command(text):
                yield from ((f"  {line}", "cyan") for line in text.splitlines())
            case Bars():
                yield from _bars(block, width)
            case Table():
                yield from _table(block, width)
            case Facts():
                yield from _facts(block, width)
            case Action():
                yield from _action(block, width)
            case Advice():
                for number, action in enumerate(block.actions, 1):
                    yield from _action(action, width, f"{number}. ")


def _follows_closely(previous: Block, block: Block) -> bool:
    if isinstance(previous, Heading) or isinstance(block, Code | Command):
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
    return _grid_lines(tuple(map(tuple, rows)), tuple(sides))


@functools.lru_cache(maxsize=16)  # a summary is laid out many times, to see what fits
def _grid_lines(rows: tuple[tuple[str, ...], ...], sides: tuple[JustifyMethod, ...]) -> list[str]:
    grid = Grid.grid(*(GridColumn(justify=side, no_wrap=True) for side in sides), padding=(0, _GAP))
    for row in rows:
        grid.add_row(*map(Styled, row))
    lines = Console(width=_UNLIMITED, force_jupyter=False).render_lines(grid, pad=False)
    return [(" " * _GAP + "".join(segment.text for segment in line)).rstrip() for line in lines]


def _facts(block: Facts, width: int) -> Iterator[Line]:
    indent = _GAP + max(map(len, block.by_label)) + _GAP
    for label, text in block.by_label.items():
        yield from ((line, "") for line in _wrap(text, width, f"{' ' * _GAP}{label}".ljust(indent), " " * indent))


def _action(action: Action, width: int, number: str = "") -> Iterator[Line]:
    indent = " " * len(number)
    text = "  ".join(filter(None, [action.text, action.gain, action.id and f"[{action.id}]"]))
    yield from ((line, "") for line in _wrap(text, width, number, indent))
    for paragraph in action.fix.splitlines():
        lines = [indent + paragraph] if is_command(paragraph) else _wrap(paragraph, width, indent, indent)
        yield from ((line, "cyan") for line in lines)

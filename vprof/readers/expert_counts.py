"""Tokens by layer and expert as CSV: long (layer, expert, count) or wide (a column for each expert, or each layer)."""

import re
from collections.abc import Sequence

import pandas as pd

from vprof.readers.source import Source
from vprof.readers.text_table import Header, Row, column_names, find_header, numbers, rows_below
from vprof.tables.expert_counts import EXPERT_COUNTS, MOST_EXPERTS, ExpertCounts
from vprof.tables.model import MOST_LAYERS

_LIMIT_BYTES = 8 << 20
_MOST_TOKENS = 1e17
_AXES = {axis: [axis + ending for ending in ("", " id", "id", " idx", " index", "s")] for axis in ("layer", "expert")}
_COUNTS = ("count", "tokens", "counts", "token count", "num tokens", "n tokens")
_NUMBERED = {axis: re.compile(rf"(?:{axis}|{axis[0]})?[ .-]?(\d{{1,9}})") for axis in _AXES}
_ID = re.compile(r"[A-Za-z_. ]*(\d{1,9})(?:[.,]0+)?[A-Za-z_.]*")  # 3, 3.0, layer_3, model.layers.3.mlp
_LIMITS = {"layer": MOST_LAYERS, "expert": MOST_EXPERTS}


def looks_like_expert_counts(head: str) -> bool:
    lines = head.splitlines()[:40]
    header = _find_header(lines[:20])
    if header is None:
        return False
    # Code and prose may list the same words, but have no rows of numbers below them.
    column = header.column([*_AXES["layer"], *_AXES["expert"]]) or 0
    cells = ["".join(row.cells[column : column + 1]) for row in rows_below(header, lines)]
    return 2 * sum(bool(_ID.fullmatch(cell)) for cell in cells) >= len(cells)


def read_expert_counts(source: Source) -> ExpertCounts:
    lines = source.read_text(_LIMIT_BYTES, "expert counts").splitlines()
    header = _find_header(lines)
    if header is None:
        raise source.error("has no columns named layer, expert and count.")
    rows = _data_rows(source, header, lines)
    ids = {
        axis: _ids(source, rows, column, axis)
        for axis, names in _AXES.items()
        if (column := header.column(names)) is not None
    }
    if len(ids) == len(_AXES):
        counts = _counts(source, rows, [header.column(_COUNTS) or 0])
        frame = pd.DataFrame({**ids, "count": counts})
        _refuse_if_cut(source, frame)
    else:
        ((down, row_ids),) = ids.items()
        across = _other(down)
        columns = _numbered_columns(header, across)
        frame = pd.MultiIndex.from_product([row_ids, list(columns.values())], names=[down, across]).to_frame(
            index=False
        )
        frame["count"] = _counts(source, rows, list(columns))
    return ExpertCounts(source.label, _tidy(source, frame))


def _find_header(lines: Sequence[str]) -> Header | None:
    return find_header(lines, "layer|expert", _is_header)


def _is_header(header: Header) -> bool:
    named = [axis for axis, names in _AXES.items() if header.column(names) is not None]
    if len(named) == 1:
        return len(_numbered_columns(header, _other(named[0]))) >= max(2, sum(map(bool, header.names)) - 3)
    return bool(named) and header.column(_COUNTS) is not None


def _other(axis: str) -> str:
    return "expert" if axis == "layer" else "layer"


def _numbered_columns(header: Header, axis: str) -> dict[int, int]:
    matches = map(_NUMBERED[axis].fullmatch, header.names)
    return {column: int(match[1]) for column, match in enumerate(matches) if match}


def _data_rows(source: Source, header: Header, lines: Sequence[str]) -> list[Row]:
    width = max(column for column, name in enumerate(header.names) if name) + 1
    rows = []
    for row in rows_below(header, lines):
        if not row.cells[0].isdigit():
            names = column_names(row.cells)
            is_note = sum(map(bool, names)) == 1
            if is_note or names == header.names or {"total", "sum"} & set(names):
                continue
        if len(row.cells) < width or any(row.cells[len(header.names) :]):
            raise source.error(f"line {row.line} has {len(row.cells)} cells where the header has {width}.")
        rows.append(row)
    return rows


def _ids(source: Source, rows: Sequence[Row], column: int, axis: str) -> list[int]:
    ids = []
    for row in rows:
        if not (match := _ID.fullmatch(row.cells[column])):
            raise source.error(
                f"line {row.line}: the {axis} should be a number from 0 up, not {row.cells[column][:40]!r}."
            )
        ids.append(int(match[1]))
    return ids


def _counts(source: Source, rows: Sequence[Row], columns: Sequence[int]) -> list[float]:
    """A pivot table leaves a pair with no tokens blank."""
    cells = [(row.line, row.cells[column] or "0") for row in rows for column in columns]
    return numbers(source, cells, "the count of tokens", whole=True)


def _refuse_if_cut(source: Source, frame: pd.DataFrame) -> None:
    """Pairs that are left out have no tokens, but not if the rows run through every pair and then stop."""
    layers, experts = frame["layer"].factorize()[0], frame["expert"].factorize()[0]
    width = experts.max(initial=0) + 1
    if layers.any() and len(frame) % width and (layers * width + experts == range(len(frame))).all():
        raise source.error(
            f"is cut short: its last layer has {len(frame) % width} of {width} experts. "
            "Copy it again, or, if the others had no tokens, add their rows with a count of 0."
        )


def _tidy(source: Source, frame: pd.DataFrame) -> pd.DataFrame:
    if not 0 < frame["count"].sum() <= _MOST_TOKENS:
        raise source.error("counts no tokens." if not frame["count"].any() else "its counts are too large to be real.")
    # Models have an even number of experts, so ids from 1 to an even number were counted from 1.
    if frame["expert"].min() == 1 and frame["expert"].max() % 2 == 0:
        frame["expert"] -= 1
    for axis, limit in _LIMITS.items():
        if frame[axis].max() >= limit:
            raise source.error(f"{axis} {frame[axis].max():,} is over the limit of {limit:,} {axis}s.")
    # Further columns, such as a step or a rank, repeat a pair.
    return frame.groupby(["layer", "expert"], as_index=False)["count"].sum().astype(EXPERT_COUNTS)

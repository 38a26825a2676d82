"""Results as JSON and CSV."""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from vprof.phrases import printable
from vprof.result import SCHEMA, plain

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\n")


def json_text(fields: Mapping[str, Any]) -> str:
    return json.dumps({"schema": SCHEMA, **plain(fields)}, indent=2, allow_nan=False)


def csv_text(frame: pd.DataFrame) -> str:
    texts = frame.select_dtypes(exclude=["number", "bool"])
    return frame.assign(**{name: texts[name].astype(object).map(_as_text) for name in texts}).to_csv(
        index=False, lineterminator="\n"
    )


def _as_text(cell: object) -> object:
    """A spreadsheet would run a kernel named `=cmd()`."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip(" ").startswith(_STARTS_A_FORMULA) + printable(cell)

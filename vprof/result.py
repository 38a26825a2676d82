"""What every analysis returns: a frozen object with named DataFrames and `to_dict()`."""

import dataclasses
import datetime
import enum
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

SCHEMA = 1  # of the JSON

# Field metadata for what is too long or too fine for JSON: `field(metadata=NOT_IN_JSON)`.
NOT_IN_JSON = {"json": False}


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    def to_dict(self) -> dict[str, Any]:
        """The result as JSON's types. A frame is a list of rows, and what is unknown is None."""
        return _fields(self)


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is pd.NA or value is pd.NaT or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    return value


def json_keys(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("json", True)]


def _fields(value: Any) -> dict[str, Any]:
    return {name: plain(getattr(value, name)) for name in json_keys(value)}


def known(value: float) -> float | None:
    """None for a figure that could not be worked out."""
    return float(value) if pd.notna(value) and np.isfinite(value) else None

"""What every analysis returns: a frozen object with named DataFrames and `to_dict()`."""

import dataclasses
import datetime
import enum
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

# Field metadata for a frame too long or too fine for JSON: `field(metadata=NOT_IN_JSON)`.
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


def _fields(value: Any) -> dict[str, Any]:
    kept = (field for field in dataclasses.fields(value) if field.metadata.get("json", True))
    return {field.name: plain(getattr(value, field.name)) for field in kept}

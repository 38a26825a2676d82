"""Columns that refer to one another by row, where -1 means that there is no such row."""

import numpy as np

from vprof.intervals import Array


def look_up(values: Array, rows: Array, missing: float) -> Array:
    """`values[rows]`, with `missing` wherever the row is -1 or one past the last."""
    return np.append(values, np.array(missing, np.result_type(values, missing)))[rows]


def total_by(rows: Array, count: int, amounts: Array | None = None) -> Array:
    """For each of `count` rows, how many entries refer to it, or the sum of their amounts."""
    return np.bincount(rows + 1, amounts, count + 1)[1:]


def first_from(places: Array, bounds: Array, missing: float) -> Array:
    """For each bound, the first of the sorted places that is not before it."""
    return look_up(places, np.searchsorted(places, bounds), missing)


def last_up_to(places: Array, bounds: Array, missing: float) -> Array:
    """For each bound, the last of the sorted places that is not after it."""
    return look_up(places, np.searchsorted(places, bounds, side="right") - 1, missing)

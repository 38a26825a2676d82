"""The figures of a log's periodic lines and of its steps, gathered in columns: a long log has millions."""

import math
import re
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from vprof.catalog.log_lines import NUMBER
from vprof.readers.log_line import Parts
from vprof.tables.log import ITERATIONS, STATS

_STATS = re.compile(
    rf"(?:Engine (\d{{1,6}}): |\d+ Engines Aggregated: )?Avg prompt throughput: ({NUMBER}) tokens/s, "
    rf"Avg generation throughput: ({NUMBER}) tokens/s.{{0,80}}?Running: (\d{{1,9}}) reqs"
    rf"(?:.{{0,80}}?(?:Waiting|Pending): (\d{{1,9}}) reqs)?(?:, Deferred: (\d{{1,9}}) reqs)?"
    rf"(?:.{{0,160}}?KV cache usage: ({NUMBER})%)?(?:, Prefix cache hit rate: ({NUMBER})%)?"
)
_PREEMPTIONS = re.compile(r", Preemptions: (\d{1,9})")
_SPECULATION = re.compile(
    rf"Mean acceptance length: ({NUMBER}),(?:.{{0,200}}?Drafted: (\d{{1,12}}) tokens)?"
    r"(?:.{0,200}?Per-position acceptance rate: ((?:[01]\.\d{1,6}, ){1,200})Avg)?"
)
_ITERATION = re.compile(
    r"(?:Engine (\d{1,6}): )?Iteration\(\d{1,12}\): \d{1,9} context requests, (\d{1,9}) context tokens, "
    rf"(\d{{1,9}}) generation requests, (\d{{1,9}}) generation tokens, "
    rf"iteration elapsed time: ({NUMBER}) ms(?! \(dummy)"
)
_NOT_A_STATS_LINE = (None,) * 9


class _Columns:
    def __init__(self, dtypes: Mapping[str, str]) -> None:
        self._columns = {name: array("f" if dtype == "float32" else "d") for name, dtype in dtypes.items()}
        self._codes: dict[str, dict[str, int]] = {name: {} for name, dtype in dtypes.items() if dtype == "category"}

    def code(self, name: str, text: str) -> int:
        return self._codes[name].setdefault(text, len(self._codes[name]))

    def add(self, row: Sequence[str | float | None]) -> None:
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(math.nan if value is None else float(value))

    def frame(self) -> pd.DataFrame:
        columns = {name: np.asarray(column) for name, column in self._columns.items()}
        texts = {
            name: pd.Categorical.from_codes(columns[name].astype("int32"), list(codes))
            for name, codes in self._codes.items()
        }
        return pd.DataFrame(columns | texts | {"number": columns["number"].astype("int64")}, copy=False)


class StatsReader:
    def __init__(self) -> None:
        self.stats, self.iterations = _Columns(STATS), _Columns(ITERATIONS)

    def add(self, number: int, parts: Parts, now_s: float | None) -> bool:
        """Says whether it is a periodic line."""
        message, positions = parts.message, ""
        figures: tuple[str | None, ...]
        if match := _STATS.match(message):
            preempted = _PREEMPTIONS.search(message, 0, 600)
            figures = (match[1] or "0", *match.groups()[1:], preempted[1] if preempted else None, None, None)
        elif message.startswith("SpecDecoding") and (match := _SPECULATION.search(message, 0, 2500)):
            figures, positions = (*_NOT_A_STATS_LINE, match[1], match[2]), (match[3] or "").rstrip(", ")
        else:
            if "Iteration(" in message and (match := _ITERATION.match(message)):
                service = self.iterations.code("service", parts.service)
                self.iterations.add(
                    (number, service, now_s if parts.stamp else None, match[1] or "0", *match.groups()[1:])
                )
            return False
        service, by_position = self.stats.code("service", parts.service), self.stats.code("by_position", positions)
        self.stats.add((number, service, now_s if parts.stamp else None, *figures, by_position))
        return True

"""A benchmark's load as the rows of an export, and back."""

import json
from dataclasses import replace
from typing import Any

import pandas as pd

from vprof.tables.export_format import SCHEMAS, rows_frame
from vprof.tables.latency import Bin, Latency
from vprof.tables.load import LATENCIES, Load

_STATISTICS = SCHEMAS["benchmark_latencies"].names[2:]
_WHOLE = ("concurrency", "requests", "failed")


def bench_tables(load: Load) -> dict[str, pd.DataFrame]:
    row: dict[str, Any] = vars(load) | {
        "median_itl_ms": load.itl_ms.p50,
        "acceptance_by_position": json.dumps(load.acceptance_by_position),
    }
    latencies: dict[str, Latency] = {name: row[name] for name in LATENCIES if row[name] != Latency()}
    figures = [(None, name, *(vars(latency)[key] for key in _STATISTICS)) for name, latency in latencies.items()]
    bins = [(None, name, *each) for name, latency in latencies.items() for each in latency.bins]
    return {
        "benchmarks": pd.DataFrame([{name: row[name] for name in SCHEMAS["benchmarks"].names if name in row}]),
        "benchmark_latencies": rows_frame("benchmark_latencies", figures),
        "benchmark_bins": rows_frame("benchmark_bins", bins),
    }


def bench_from_tables(about: Any, latencies: pd.DataFrame, bins: pd.DataFrame) -> Load:
    """Unknown text is empty, and an unknown number is NaN. An earlier export has no latency but the median gap."""
    known = {name: _plain(value) for name, value in about.drop("input").dropna().items() if value != ""}
    known |= {name: int(known[name]) for name in _WHOLE if name in known}
    by_position = tuple(map(float, json.loads(known.pop("acceptance_by_position", "[]"))))
    gaps = Latency(p50=known.pop("median_itl_ms", None))
    load = Load(known.pop("file"), **known, itl_ms=gaps, acceptance_by_position=by_position)
    restored: dict[str, Any] = {
        row["latency"]: _latency(row, bins[bins["latency"] == row["latency"]])
        for _, row in latencies[latencies["latency"].isin(LATENCIES)].iterrows()
    }
    return replace(load, **restored)


def _latency(row: Any, bins: pd.DataFrame) -> Latency:
    figures: dict[str, Any] = {name: float(value) for name, value in row[_STATISTICS].dropna().items()}
    return Latency(**figures, bins=tuple(map(Bin._make, bins[list(Bin._fields)].to_numpy(float).tolist())))


def _plain(value: Any) -> Any:
    return value if isinstance(value, str) else float(value)

"""Time by kernel and by role over the whole capture."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from vprof.analysis.rank.tables import RankTables
from vprof.analysis.result import Result
from vprof.catalog.kernels import short_name
from vprof.tables.events import OpKind


@dataclass(frozen=True, eq=False)
class Kernels(Result):
    roles_ms: dict[str, float]  # own time of all ranks, with copies and untraced graphs
    kernels: pd.DataFrame  # name, short_name, role, calls, raw_ms, own_ms, mean_us, share (of all own time)


def analyse_kernels(tables: Sequence[RankTables]) -> Kernels:
    if not tables:
        return Kernels(
            {}, pd.DataFrame(columns=["name", "short_name", "role", "calls", "raw_ms", "own_ms", "mean_us", "share"])
        )
    totals = pd.concat(table.totals for table in tables)
    roles_ms = totals.groupby("role")["own_ns"].sum().sort_values(ascending=False) / 1e6
    sums = (
        totals[totals["kind"] == OpKind.KERNEL]
        .groupby(["name", "role"])[["calls", "raw_ns", "own_ns"]]
        .sum()
        .reset_index()
    )
    kernels = sums[["name"]].assign(
        short_name=sums["name"].map(short_name),
        role=sums["role"],
        calls=sums["calls"],
        raw_ms=sums["raw_ns"] / 1e6,
        own_ms=sums["own_ns"] / 1e6,
        mean_us=sums["raw_ns"] / sums["calls"] / 1e3,
        share=sums["own_ns"] / max(totals["own_ns"].sum(), 1),
    )
    return Kernels(
        roles_ms.to_dict(), kernels.sort_values(["own_ms", "name"], ascending=[False, True], ignore_index=True)
    )

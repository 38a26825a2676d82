"""The steps, the budget and a mean step's kernels, as tables for answers."""

import pandas as pd

from vprof.catalog.roles import ROWS
from vprof.trace.phases import Phase
from vprof.trace.rank.tables import is_usual
from vprof.trace.run_trace import RunTrace


def step_frame(trace: RunTrace) -> pd.DataFrame:
    steps = trace.steps.rename(
        columns={"ms": "duration_ms", "output": "output_tokens", **{row: f"{row}_ms" for row in ROWS}}
    )
    counts = {name: steps[name].round().astype("Int64") for name in ("requests", "tokens", "context")}
    columns = [
        "phase",
        "start_ns",
        "duration_ms",
        "requests",
        "tokens",
        "output_tokens",
        "steady",
        "stall",
        "damage",
        "replica",
        *(f"{row}_ms" for row in ROWS),
        "context",
    ]
    return steps.assign(**counts)[columns].reset_index()


def budget_frame(phases: dict[str, Phase | None]) -> pd.DataFrame:
    rows = [
        (name, row, ms, phase.share(row))
        for name, phase in phases.items()
        if phase
        for row, ms in phase.budget_ms.items()
    ]
    return pd.DataFrame(rows, columns=["phase", "row", "ms", "share"]).astype({"ms": float, "share": float})


def kernels_by_phase(trace: RunTrace) -> pd.DataFrame:
    """For each rank: phase, name, role, and own_ns in a mean step. The usual steps stand for a phase that has any."""
    keys = ["rank", "phase", "is_usual"]
    steps = [table.steps[["phase_group"]].assign(is_usual=is_usual(table.steps)) for table in trace.tables]
    counts = trace.with_run_phase(steps).groupby(keys).size().reset_index(name="steps")
    chosen = counts.sort_values("is_usual").drop_duplicates(["rank", "phase"], keep="last")
    sums = trace.with_run_phase([table.by_group for table in trace.tables]).merge(chosen, on=keys)
    return sums[["phase", "name", "role"]].assign(own_ns=sums["own_ns"] / sums["steps"])

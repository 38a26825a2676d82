"""Rates and the budget of each phase, from its steady steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.analysis.comm.lateness import Lateness
from vprof.analysis.result import Result
from vprof.analysis.steps import IDLE_ROWS, ROWS

PHASES = ("prefill", "decode", "mixed", "unknown")
_MOST_ACTIVITIES = 5
_LEAST_ACTIVITY = 0.02


@dataclass(frozen=True, eq=False)
class Phase(Result):
    name: str
    steps: int
    steady_steps: int
    batch: int | None  # the commonest number of requests
    speculative: bool
    step_ms: float | None  # the median
    mean_step_ms: float | None
    spread_ms: float | None  # the standard deviation from step to step
    steps_per_s: float | None
    tokens_per_s: float | None
    tokens_per_s_per_request: float | None
    tokens_source: str | None
    gpu_bound_step_ms: float | None  # the busy time of the least busy rank
    gpu_bound_tokens_per_s: float | None
    busy_share: float | None
    kernels_per_step: float | None
    graph_launches_per_step: float | None
    late_rank: int | None
    budget_ms: dict[str, float]
    host_activity: pd.DataFrame  # activity, share of `idle_host`
    by_batch: pd.DataFrame

    def share(self, *rows: str) -> float:
        return (
            sum(self.budget_ms[row] for row in rows) / self.mean_step_ms
            if self.budget_ms and self.mean_step_ms
            else 0.0
        )


def describe_phase(
    name: str,
    steps: pd.DataFrame,
    by_rank: pd.DataFrame,
    activity: Sequence[pd.DataFrame],
    late: Lateness | None,
    pipelined: bool,
) -> Phase:
    """`steps` are the phase's own. In a pipeline a request waits several steps for each token."""
    steady = steps[steps["steady"]]
    if pipelined:
        steady = steady.assign(per_request=np.nan)
    rates = _rates(steady)
    ranks = by_rank[by_rank["step"].isin(steady.index)]
    busy_ms = (ranks["ms"] - ranks[list(IDLE_ROWS)].sum(axis=1, skipna=False)).groupby(ranks["rank"]).mean().min()
    budget = steady[list(ROWS)].mean()
    batches = (steady if len(steady) else steps)["requests"].mode()
    sources = steady["tokens_source"].mode()
    batch_rows = [
        {"requests": int(size), "steps": len(group), **_rates(group)} for size, group in steady.groupby("requests")
    ]
    return Phase(
        name=name,
        steps=int(by_rank["step"].isin(steps.index).groupby(by_rank["rank"]).sum().max()),
        steady_steps=int(ranks.groupby("rank").size().max()) if len(ranks) else 0,
        batch=int(batches.iloc[-1]) if len(batches) else None,
        speculative=bool(steps["speculative"].any()),
        spread_ms=known(steady["ms"].std()),
        tokens_source=sources.iloc[0] if len(sources) and rates["tokens_per_s"] is not None else None,
        gpu_bound_step_ms=known(busy_ms),
        gpu_bound_tokens_per_s=known(rates["tokens_per_s"] * steady["ms"].mean() / busy_ms)
        if rates["tokens_per_s"] and busy_ms
        else None,
        busy_share=known(1 - budget[list(IDLE_ROWS)].sum(skipna=False) / steady["ms"].mean())
        if rates["mean_step_ms"]
        else None,
        kernels_per_step=known(steady["kernels"].mean()),
        graph_launches_per_step=known(steady["graphs"].mean()),
        late_rank=late.rank if late else None,
        budget_ms={row: float(ms) for row, ms in budget.dropna().items()},
        host_activity=_host_activity(ranks["phase"].mode(), activity),
        by_batch=pd.DataFrame(batch_rows, columns=["requests", "steps", *rates]),
        **rates,
    )


def known(value: float) -> float | None:
    return float(value) if pd.notna(value) and np.isfinite(value) else None


def _rates(steady: pd.DataFrame) -> dict[str, float | None]:
    drafted = steady.loc[steady["speculative"], "counted"]
    if 2 * drafted.isna().sum() > len(drafted):  # the steps without draft tokens are the least fruitful
        steady = steady.assign(counted=np.nan, per_request=np.nan)

    def per_second(counts: pd.Series, weights: pd.Series | int = 1) -> float | None:
        # A rate from a few of the steps would pass for that of them all.
        counted_ms = (steady["ms"] * weights)[counts.notna()].sum()
        return float(1000 * counts.sum() / counted_ms) if counted_ms > 0 and counts.notna().mean() >= 0.5 else None

    return {
        "step_ms": known(steady["ms"].median()) if len(steady) else None,
        "mean_step_ms": known(steady["ms"].mean()),
        "steps_per_s": per_second(pd.Series(1.0, steady.index)),
        "tokens_per_s": per_second(steady["counted"]),
        "tokens_per_s_per_request": per_second(steady["per_request"] * steady["requests"], steady["requests"]),
    }


def _host_activity(phases: pd.Series, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """`phases` are as the ranks named them, who knew nothing of `--batch`."""
    table = pd.concat(tables)
    totals = table[table["phase"].isin(phases)].groupby("activity")["ns"].sum().sort_values(ascending=False)
    shares = totals / totals.sum()
    return shares[shares >= _LEAST_ACTIVITY].head(_MOST_ACTIVITIES).rename("share").reset_index()


def main_phase(phases: dict[str, Phase | None]) -> Phase | None:
    """The phase that the answer is about: decode where it was timed, else the one that took longest."""
    timed = [phase for phase in phases.values() if phase and phase.mean_step_ms]
    return max(timed, key=lambda phase: (phase.name == "decode", phase.steps * (phase.mean_step_ms or 0)), default=None)

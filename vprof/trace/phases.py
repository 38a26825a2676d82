"""Rates and the budget of each phase, from its steady steps."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof import thresholds
from vprof.catalog.roles import IDLE_ROWS, ROWS
from vprof.result import Result, known
from vprof.trace.comm.lateness import Lateness
from vprof.trace.concurrency import Concurrency
from vprof.trace.unprofiled import Range, as_rates, unprofiled_step_ms

STEP_PHASES = ("prefill", "decode", "mixed", "unknown")
_MOST_ACTIVITIES = 8
_LEAST_ACTIVITY = 0.02


@dataclass(frozen=True, eq=False)
class Phase(Result):
    name: str
    steps: int
    steady_steps: int
    damaged_steps: int
    replicas: int  # data-parallel ones that `tokens_per_s` sums; the other figures are one replica's
    batch: int | None  # the commonest number of requests in a step
    speculative: bool
    step_ms: float | None  # the median
    mean_step_ms: float | None
    spread_ms: float | None  # the standard deviation from step to step
    steps_per_s: float | None
    tokens_per_s: float | None
    tokens_per_s_per_request: float | None
    tokens_source: str | None
    gpu_bound_step_ms: float | None  # if the host kept up
    gpu_bound_tokens_per_s: float | None
    unprofiled_step_ms: Range | None  # from that to the mean step
    unprofiled_tokens_per_s: Range | None  # in all
    busy_share: float | None
    kernels_per_step: float | None
    graph_launches_per_step: float | None
    late_rank: int | None
    budget_ms: dict[str, float]
    host_activity: pd.DataFrame  # activity, share of `idle_host`, ms in a mean step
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
    activity: pd.DataFrame,
    late: Lateness | None,
    concurrency: Concurrency,
    profiler: str,
    measured_speedup: float | None,
) -> Phase:
    """`steps` and the host's `activity` are the phase's own."""
    steady = steps[steps["steady"]]
    steady = steady.assign(per_request=steady["per_request"] / (concurrency.steps_a_token or np.nan))
    rates = _rates(steady)
    if rates["tokens_per_s"]:
        rates["tokens_per_s"] *= concurrency.busy_replicas
    unprofiled_ms = unprofiled_step_ms(steady, profiler, measured_speedup)
    unprofiled_rate = as_rates(unprofiled_ms, rates["tokens_per_s"])
    budget = steady[list(ROWS)].mean()
    batches = (steady if len(steady) else steps)["requests"].mode()
    sources = steady["tokens_source"].mode()
    batch_rows = [
        {"requests": int(size), "steps": len(group), **_rates(group)} for size, group in steady.groupby("requests")
    ]
    return Phase(
        name=name,
        steps=_most_on_a_rank(by_rank, steps),
        steady_steps=_most_on_a_rank(by_rank, steady),
        damaged_steps=_most_on_a_rank(by_rank, steps[steps["damage"].notna()]),
        replicas=concurrency.replicas,
        batch=int(batches.iloc[-1]) if len(batches) else None,
        speculative=bool(steps["speculative"].any()),
        spread_ms=known(steady["ms"].std()),
        tokens_source=sources.iloc[0] if len(sources) and rates["tokens_per_s"] is not None else None,
        gpu_bound_step_ms=unprofiled_ms.low if unprofiled_ms else None,
        gpu_bound_tokens_per_s=unprofiled_rate.high if unprofiled_rate else None,
        unprofiled_step_ms=unprofiled_ms,
        unprofiled_tokens_per_s=unprofiled_rate,
        busy_share=known(1 - budget[list(IDLE_ROWS)].sum(skipna=False) / steady["ms"].mean())
        if rates["mean_step_ms"]
        else None,
        kernels_per_step=known(steady["kernels"].mean()),
        graph_launches_per_step=known(steady["graphs"].mean()),
        late_rank=late.rank if late else None,
        budget_ms={row: float(ms) for row, ms in budget.dropna().items()},
        host_activity=_host_activity(activity if budget.notna().any() else activity.iloc[:0], budget["idle_host"]),
        by_batch=pd.DataFrame(batch_rows, columns=["requests", "steps", *rates]),
        **rates,
    )


def _most_on_a_rank(by_rank: pd.DataFrame, steps: pd.DataFrame) -> int:
    return int(by_rank["step"].isin(steps.index).groupby(by_rank["rank"]).sum().max())


def _rates(steady: pd.DataFrame) -> dict[str, float | None]:
    drafted = steady.loc[steady["speculative"], "counted"]
    # The steps without draft tokens are the least fruitful, so they cannot stand for the rest.
    if drafted.notna().sum() < thresholds.ENOUGH_STEPS * len(drafted):
        steady = steady.assign(counted=np.nan, per_request=np.nan)

    def per_second(counts: pd.Series, weights: pd.Series | int = 1) -> float | None:
        counted_ms = (steady["ms"] * weights)[counts.notna()].sum()
        enough = counted_ms > 0 and counts.notna().mean() >= thresholds.ENOUGH_STEPS
        return float(1000 * counts.sum() / counted_ms) if enough else None

    return {
        "step_ms": known(steady["ms"].median()) if len(steady) else None,
        "mean_step_ms": known(steady["ms"].mean()),
        "steps_per_s": per_second(pd.Series(1.0, steady.index)),
        "tokens_per_s": per_second(steady["counted"]),
        "tokens_per_s_per_request": per_second(steady["per_request"] * steady["requests"], steady["requests"]),
    }


def _host_activity(activity: pd.DataFrame, idle_ms: float) -> pd.DataFrame:
    totals = activity.groupby("activity")["ns"].sum().sort_values(ascending=False)
    shares = totals / totals.sum()
    largest = shares[shares >= _LEAST_ACTIVITY].head(_MOST_ACTIVITIES).rename("share").reset_index()
    return largest.assign(ms=largest["share"] * idle_ms)


def main_phase(phases: dict[str, Phase | None]) -> Phase | None:
    """The phase that the answer is about: decode where it was timed or damaged, else the one that took longest."""
    timed = [phase for phase in phases.values() if phase and phase.mean_step_ms]
    decode = phases["decode"]
    if decode and decode.damaged_steps and not decode.mean_step_ms:
        return decode  # another phase's figures would pass for the answer
    return max(timed, key=lambda phase: (phase.name == "decode", phase.steps * (phase.mean_step_ms or 0)), default=None)

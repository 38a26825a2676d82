"""What recording cost a decode step, where the same steps were also timed with nsys off.

With `--load`, the client ran each load both ways. Otherwise the plug-in timed the steps before the window, and they
are set beside the traced steps of the same batch and a like context. Medians are compared, as the first steps are cold.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from vprof import thresholds
from vprof.tables.load import Load

BY_THE_CLIENT, BY_THE_PLUGIN = "vprof's client", "the steps before the window"


@dataclass(frozen=True)
class ProfilerCost:
    requests: int  # at once
    unprofiled_step_ms: float
    profiled_step_ms: float
    cost_percent: float  # of the step without it; noise can make it negative
    source: str


@dataclass(frozen=True)
class Timings:
    """Made outside the trace."""

    client: Sequence[tuple[Load, Load]] = ()  # each load without the profiler, and with it
    skipped: Sequence[tuple[int, float, float]] = ()  # decode steps: requests, tokens in each, milliseconds


def profiler_costs(timings: Timings, decode_steps: pd.DataFrame) -> list[ProfilerCost]:
    if timings.client:
        return [
            _cost(without.concurrency or 1, without.itl_ms.p50, recorded.itl_ms.p50, BY_THE_CLIENT)
            for without, recorded in timings.client
            if without.itl_ms.p50
            and recorded.itl_ms.p50
            and (recorded.output_tokens or 0) > thresholds.FEWEST_TIMED_STEPS
        ]
    costs = []
    for requests, skipped in pd.DataFrame(timings.skipped, columns=["requests", "context", "ms"]).groupby("requests"):
        traced = decode_steps[decode_steps["requests"] == requests]
        is_unlike = (traced["context"] - skipped["context"].median()).abs() > thresholds.LIKE_CONTEXT_TOKENS
        traced = traced[~is_unlike]
        if min(len(skipped), len(traced)) >= thresholds.FEWEST_TIMED_STEPS and skipped["ms"].median() > 0:
            costs.append(_cost(int(requests), skipped["ms"].median(), traced["ms"].median(), BY_THE_PLUGIN))
    return costs


def _cost(requests: int, unprofiled_ms: float, profiled_ms: float, source: str) -> ProfilerCost:
    percent = 100 * (profiled_ms / unprofiled_ms - 1)
    return ProfilerCost(requests, float(unprofiled_ms), float(profiled_ms), float(percent), source)


def measured_speedup(costs: Sequence[ProfilerCost]) -> float | None:
    """How many times as fast the steps were without the profiler, all loads together."""
    if not costs:
        return None
    return sum(cost.profiled_step_ms for cost in costs) / sum(cost.unprofiled_step_ms for cost in costs)

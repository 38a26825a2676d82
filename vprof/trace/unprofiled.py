"""What the steps would take without the profiler.

A profiler slows the host, and hardly the kernels. So the step without it is no longer than the traced one, and no
shorter than its GPU work, which is what would be left if the host kept up. A graph's replay asks little of the host,
and under PyTorch's profiler the launch itself is what slows down, so such a step is likely near its GPU work. Where
kernels are launched one by one, the host may be the limit without the profiler too, and nothing shows by how much.
"""

from dataclasses import dataclass

import pandas as pd

from vprof import thresholds


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    likely: float | None


def unprofiled_step_ms(steady: pd.DataFrame, profiler: str, measured_speedup: float | None) -> Range | None:
    """`measured_speedup`: how many times as fast like steps were, where the capture timed them without it."""
    traced_ms, needed_ms = steady["ms"].mean(), steady["needed_ms"].mean()
    if not needed_ms > 0:  # no budget
        return None
    likely_ms = None
    waiting_is_known = steady["comm"].mean() < thresholds.COMM_HEAVY * traced_ms
    if measured_speedup:
        likely_ms = float(min(max(traced_ms / measured_speedup, needed_ms), traced_ms))
    elif profiler == "torch" and _is_one_replay(steady) and waiting_is_known:
        likely_ms = float(min(needed_ms + steady["idle_gpu"].mean(), traced_ms))
    return Range(float(needed_ms), float(traced_ms), likely_ms)


def as_rates(step_ms: Range | None, traced_rate: float | None) -> Range | None:
    """The range of any rate that the traced steps gave."""
    if step_ms is None or not traced_rate:
        return None
    likely = traced_rate * step_ms.high / step_ms.likely if step_ms.likely else None
    return Range(traced_rate, traced_rate * step_ms.high / step_ms.low, likely)


def _is_one_replay(steady: pd.DataFrame) -> bool:
    """Piecewise graphs do not count: the host launches each layer's attention between them."""
    mostly_replayed = steady["replayed"].mean() >= thresholds.REPLAYED_SHARE * steady["kernels"].mean()
    return bool(mostly_replayed and steady["graphs"].mean() <= thresholds.MOST_WHOLE_GRAPHS)

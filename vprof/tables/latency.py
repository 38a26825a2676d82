"""How long something took, over many requests or tokens."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vprof.result import NOT_IN_JSON

PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99}
_BINS_IN_A_DOUBLING = 16
_SHORTEST_MS = 1e-6


class Bin(NamedTuple):
    """The times above `low_ms`, up to and with `high_ms`."""

    low_ms: float
    high_ms: float | None  # None in a histogram's last bucket, which has no end
    times: float  # how many
    total_ms: float | None = None  # a histogram does not keep it


@dataclass(frozen=True)
class Latency:
    """In milliseconds. What its source does not give is None."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    # From a histogram, each of the figures above but the mean is only the upper end of its bucket, which is here.
    buckets: dict[str, tuple[float, float | None]] | None = None
    std: float | None = field(default=None, metadata=NOT_IN_JSON)
    bins: tuple[Bin, ...] = field(default=(), metadata=NOT_IN_JSON)  # in order, without the empty ones

    @property
    def count(self) -> float:
        return sum(each.times for each in self.bins)

    @property
    def exact_median(self) -> float | None:
        return None if self.buckets else self.p50


def latency_of_times(times_ms: ArrayLike, repeats: ArrayLike | None = None) -> Latency:
    """`repeats` says how often each time was seen, as a step is by every request that was decoding in it."""
    times = np.asarray(times_ms, float)
    weights = np.ones(len(times)) if repeats is None else np.asarray(repeats, float)
    if not weights.sum():
        return Latency()
    percents = list(PERCENTILES.values())
    if repeats is None:
        percentiles = np.percentile(times, percents)  # as vLLM's benchmark does
    else:
        order = np.argsort(times)
        so_far = np.cumsum(weights[order])
        percentiles = times[order][np.searchsorted(so_far, so_far[-1] * np.array(percents) / 100)]
    mean = float(np.average(times, weights=weights))
    p50, p90, p95, p99 = map(float, percentiles)
    std = float(np.sqrt(np.average((times - mean) ** 2, weights=weights)))
    return Latency(mean, p50, p90, p95, p99, float(times.max()), std=std, bins=_bins(times, weights, p50))


def _bins(times: np.ndarray, weights: np.ndarray, median: float) -> tuple[Bin, ...]:
    """Each is 4% wide. They are laid out from the median, so that one ends at exactly twice that."""
    median = max(median, _SHORTEST_MS)
    places = np.ceil(_BINS_IN_A_DOUBLING * np.log2(np.maximum(times, _SHORTEST_MS) / median))
    used, bin_of_time = np.unique(places, return_inverse=True)
    lows, highs = (median * 2 ** (edge / _BINS_IN_A_DOUBLING) for edge in (used - 1, used))
    counts, totals = np.bincount(bin_of_time, weights), np.bincount(bin_of_time, weights * times)
    return tuple(map(Bin, lows.tolist(), highs.tolist(), counts.tolist(), totals.tolist()))


def latency_of_buckets(bins: list[Bin], mean_ms: float | None) -> Latency:
    used = tuple(each for each in bins if each.times > 0)
    if not used:
        return Latency(mean_ms)
    so_far = np.cumsum([each.times for each in used])
    holding = {name: used[np.searchsorted(so_far, so_far[-1] * percent / 100)] for name, percent in PERCENTILES.items()}
    buckets = {name: (each.low_ms, each.high_ms) for name, each in (holding | {"max": used[-1]}).items()}
    p50, p90, p95, p99, longest = (high_ms for _, high_ms in buckets.values())
    return Latency(mean_ms, p50, p90, p95, p99, longest, buckets, bins=used)

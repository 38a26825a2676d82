"""How long the ranks take to exchange a step's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vprof.catalog.step_costs import STEP_COSTS, StepCosts
from vprof.predict.setup import NETWORKS, Setup
from vprof.tables.bench import LinkTest

# A test that begins above this says nothing of the small messages that decoding sends.
_LARGEST_FIRST_SIZE = 1 << 16


@dataclass(frozen=True)
class TestedLink:
    """All-reduce, as nccl-tests measured it."""

    link: str
    ranks: int
    sizes: tuple[float, ...]  # bytes, rising
    times_us: tuple[float, ...]

    def covers(self, setup: Setup) -> bool:
        return (setup.all_reduce_link, setup.tp) == (self.link, self.ranks)

    def all_reduce_us(self, size: float) -> float:
        """Beyond the largest size tested, time grows in proportion."""
        return float(np.interp(size, self.sizes, self.times_us)) * max(size / self.sizes[-1], 1)


def tested_link(tests: Sequence[LinkTest], setup: Setup) -> TestedLink | None:
    """The best time for each size, in the tests with as many ranks as this setup has, or else the fewest.

    A test does not name its link. It is taken to be the one that so many of these GPUs would use, and between
    machines its latency shows whether that was RDMA or TCP.
    """
    own_ranks, best_us = max(setup.tp, 2), dict[int, dict[float, float]]()
    for test in tests:
        rows = test.sizes[(test.sizes["operation"] == "all_reduce") & (test.sizes["bytes"] > 0)]
        for ranks, size, time_us in zip(rows["ranks"].fillna(own_ranks), rows["bytes"], rows["time_us"], strict=True):
            if ranks > 1 and time_us > 0:
                curve = best_us.setdefault(int(ranks), {})
                curve[size] = min(time_us, curve.get(size, math.inf))
    usable = [ranks for ranks, curve in best_us.items() if min(curve) <= _LARGEST_FIRST_SIZE]
    if not usable:
        return None
    ranks = own_ranks if own_ranks in usable else min(usable)
    sizes, times_us = zip(*sorted(best_us[ranks].items()), strict=True)
    link = (setup if ranks == setup.tp else setup.holding_with(tp=ranks).placed(None, None)).all_reduce_link
    if link in NETWORKS:
        between_us = math.sqrt(STEP_COSTS.roce_us * STEP_COSTS.tcp_us) * math.log2(ranks)
        link = "roce" if min(times_us) < between_us else "tcp"
    return TestedLink(link or "", ranks, sizes, times_us)


def all_reduce_us(setup: Setup, size: float, costs: StepCosts, tested: TestedLink | None) -> float:
    if not (link := setup.all_reduce_link):
        return 0.0
    if tested and tested.covers(setup):
        return tested.all_reduce_us(size)
    latency_us, gb_s = costs.link(link)
    # On NVLink, vLLM's own kernel has each rank read all the others at once. NCCL takes more rounds for more ranks.
    rounds = 1 if link == "nvlink" else math.log2(setup.tp)
    bytes_on_the_bus = 2 * size * (setup.tp - 1) / setup.tp
    return rounds * latency_us + bytes_on_the_bus / gb_s / 1e3


def all_gather_us(setup: Setup, size: float, costs: StepCosts, tested: TestedLink | None) -> float:
    """It moves half the bytes that an all-reduce of its result would."""
    return all_reduce_us(setup, size / 2, costs, tested)

"""How long the ranks take to exchange a step's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vprof.catalog.machines import usual_link_in_a_machine
from vprof.catalog.step_costs import STEP_COSTS, StepCosts
from vprof.predict.setup import NETWORKS, Setup
from vprof.tables.link_test import LinkTest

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

    A test does not name its link. On one host it is the link that these GPUs have there, and between hosts its
    latency shows whether that was RDMA or TCP.
    """
    own_ranks = max(setup.tp, 2)
    curves: dict[tuple[int, bool], dict[float, float]] = {}  # by ranks, and whether they were on several hosts
    for test in tests:
        rows = test.sizes[test.sizes["operation"] == "all_reduce"].fillna({"ranks": own_ranks})
        for row in rows[rows["ranks"] > 1].itertuples():
            spans_hosts = test.hosts > 1 if test.hosts else _usual_link(setup, int(row.ranks)) in NETWORKS
            curve = curves.setdefault((int(row.ranks), bool(spans_hosts)), {})
            curve[row.bytes] = min(row.time_us, curve.get(row.bytes, math.inf))
    usable = [key for key, curve in curves.items() if min(curve) <= _LARGEST_FIRST_SIZE]
    if not usable:
        return None
    own = (own_ranks, _usual_link(setup, own_ranks) in NETWORKS)
    ranks, spans_hosts = own if own in usable else min(usable)
    sizes, times_us = zip(*sorted(curves[ranks, spans_hosts].items()), strict=True)
    if spans_hosts:
        between_us = math.sqrt(STEP_COSTS.roce_us * STEP_COSTS.tcp_us) * math.log2(ranks)
        link = "roce" if min(times_us) < between_us else "tcp"
    else:
        link = setup.link if setup.link and setup.link not in NETWORKS else usual_link_in_a_machine(setup.hardware.name)
    return TestedLink(link, ranks, sizes, times_us)


def _usual_link(setup: Setup, ranks: int) -> str | None:
    return (setup if ranks == setup.tp else setup.holding_with(tp=ranks).placed(None, None)).all_reduce_link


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

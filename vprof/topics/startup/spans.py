"""Stretches of time, and how to give each instant to one of them."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple


class Span(NamedTuple):
    phase: str
    start_s: float
    end_s: float

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s


def flatten(spans: Sequence[Span], start_s: float, end_s: float) -> list[Span]:
    """Cuts spans to a window and removes their overlap: of two, the earlier in the list keeps the time."""
    waiting = sorted(((span.start_s, index) for index, span in enumerate(spans)), reverse=True)
    inside = {time_s for span in spans for time_s in (span.start_s, span.end_s) if start_s < time_s < end_s}
    edges = sorted({start_s, end_s, *inside})
    begun: list[int] = []
    flat: list[Span] = []
    for left, right in pairwise(edges):
        while waiting and waiting[-1][0] <= left:
            heapq.heappush(begun, waiting.pop()[1])
        while begun and spans[begun[0]].end_s <= left:
            heapq.heappop(begun)
        if not begun:
            continue
        phase = spans[begun[0]].phase
        if flat and flat[-1].phase == phase and flat[-1].end_s == left:
            left = flat.pop().start_s
        flat.append(Span(phase, left, right))
    return flat


def seconds_by_phase(spans: Iterable[Span]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for span in spans:
        totals[span.phase] = totals.get(span.phase, 0) + span.seconds
    return totals

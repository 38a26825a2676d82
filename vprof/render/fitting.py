"""Fits an answer into a number of lines, by telling the lesser parts briefly or not at all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from vprof.render.blocks import Block


class Need(IntEnum):
    ALWAYS = 0
    FIRST = 1
    HIGH = 2
    MIDDLE = 3
    LOW = 4
    LAST = 5


@dataclass(frozen=True)
class Form:
    need: Need
    blocks: Sequence[Block]


Part = Sequence[Form]  # the ways of telling one thing, from the shortest to the whole


def part(need: Need, *blocks: Block) -> Part:
    """One that is told whole or not at all."""
    return [Form(need, blocks)]


def in_full(parts: Sequence[Part]) -> list[Block]:
    return [block for forms in parts if forms for block in forms[-1].blocks]


def fitted(
    parts: Sequence[Part], most_lines: int, height: Callable[[Sequence[Block]], int], if_cut: Block
) -> list[Block]:
    """The forms are tried in order of need, and each replaces its part's shorter form if the whole still fits.

    The parts keep their order. `if_cut` closes an answer that is not whole.
    """
    if height(whole := in_full(parts)) <= most_lines:
        return whole

    def blocks_of(chosen: dict[int, Form]) -> list[Block]:
        return [*(block for place in sorted(chosen) for block in chosen[place].blocks), if_cut]

    offers = [(place, form) for place, forms in enumerate(parts) for form in forms]
    chosen: dict[int, Form] = {}
    for place, form in sorted(offers, key=lambda offer: offer[1].need):
        if form.need is Need.ALWAYS or height(blocks_of(chosen | {place: form})) <= most_lines:
            chosen[place] = form
    return blocks_of(chosen)

"""The typical step's slices, read one rank at a time."""

from dataclasses import dataclass, replace

import pandas as pd

from vprof.analysis.typical_step import Stretch, rank_slices, typical_stretch
from vprof.pipeline.answers import Answers

MOST_RANKS = 16


@dataclass(frozen=True)
class TypicalStep:
    stretch: Stretch
    slices: dict[int | None, pd.DataFrame]  # by rank
    sampled: bool


def typical_step(run: Answers) -> TypicalStep | None:
    joined = run.joined
    stretch = None if joined.host_only else typical_stretch(joined)
    if stretch is None:
        return None
    if stretch.step is None and (window := run.options.window):
        low_ns, high_ns = (int(min(max(seconds * 1e9, 0), stretch.end_ns)) for seconds in window)
        stretch = replace(stretch, start_ns=low_ns, end_ns=high_ns)
    slices, sampled = {}, False
    for index in stretch.ranks[:MOST_RANKS]:
        member = joined.ranks[index]
        slices[member.rank], thinned = rank_slices(joined, index, run.traced.events(member), stretch)
        sampled |= thinned
    return TypicalStep(stretch, slices, sampled)

"""The ranges that mark steps on the host: the engine's own, or those that the user names."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from vprof.catalog.markers import MARKERS, Label, Marker, context_length
from vprof.intervals import Array
from vprof.tables.events import Events


@dataclass(frozen=True)
class MarkedRanges:
    """One entry for each range, in order of start."""

    marker: Marker
    start: Array
    end: Array
    labels: list[Label]


def engine_markers(events: Events) -> MarkedRanges | None:
    """The ranges of the most trusted kind of marker that the process has."""
    names_in_use = np.flatnonzero(np.bincount(events.ranges["name"].to_numpy())).tolist()
    any_marker = re.compile("|".join(marker.pattern.pattern for marker in MARKERS))
    candidates = [code for code in names_in_use if any_marker.match(events.names[code])]
    for marker in MARKERS:
        matches = {code: match for code in candidates if (match := marker.pattern.match(events.names[code]))}
        labels = {
            code: replace(marker.read(match), context=context_length(match.string)) for code, match in matches.items()
        }
        if labels:
            ranges = _outermost(events.ranges, list(labels))
            start, end = ranges["start_ns"].to_numpy(), ranges["end_ns"].to_numpy()
            return MarkedRanges(marker, start, end, [labels[code] for code in ranges["name"].tolist()])
    return None


def named_range_starts(events: Events, step_range: str) -> Array:
    pattern = re.compile(step_range)
    names = [code for code in pd.unique(events.ranges["name"]).tolist() if pattern.search(events.names[code])]
    return _outermost(events.ranges, names)["start_ns"].to_numpy()


def _outermost(ranges: pd.DataFrame, names: list[int]) -> pd.DataFrame:
    """The ranges with these names, less those that lie inside another of them."""
    ranges = ranges[ranges["name"].isin(names)]
    end = ranges["end_ns"].to_numpy()
    outlasts_all_before = np.ones(len(end), bool)
    outlasts_all_before[1:] = end[1:] > np.maximum.accumulate(end[:-1])
    return ranges[outlasts_all_before]

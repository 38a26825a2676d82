"""Steps as the regular repetition of a rare kernel, for a program whose kernels vprof does not know.

Some kernel runs once a step, at even distances in the launch sequence. In

    copy  embed  (norm  GEMM  attention  GEMM) x 8  pick  copy   copy  embed  (norm ...

`embed` recurs every 36 launches. `norm` recurs evenly too, every 4, but a layer is no step: it holds too few GEMMs,
and takes no input from the host.
"""

import numpy as np

from vprof import thresholds
from vprof.intervals import Array
from vprof.trace.rank.launch_sequence import LaunchSequence

# To bound the time taken, only the rarest kernels are tried.
_MOST_COUNTS = 24
_MOST_CANDIDATES = 384


def repetitions(launches: LaunchSequence) -> Array:
    """The places of the kernel whose even repeats cover most of the launches; none if no kernel repeats so."""
    best, best_cover = np.empty(0, np.int64), 0.0
    for kind in _rare_types(launches):
        places = np.flatnonzero(launches.type_of == kind)
        cover = _share_covered_evenly(places, len(launches))
        # A kernel that the capture holds more often gives more steps, which is worth a little cover.
        to_beat = best_cover * (thresholds.COMMONER_REPEAT_COVERS if len(places) > len(best) else 1)
        if cover >= thresholds.REPEATS_COVER and cover > to_beat and _spans_whole_passes(launches, places):
            best, best_cover = places, cover
    return best


def _rare_types(launches: LaunchSequence) -> Array:
    counts = np.bincount(launches.type_of)
    recurs = counts >= thresholds.FEWEST_REPEATS
    lowest_counts = np.unique(np.where(recurs, counts, 0))[:_MOST_COUNTS]
    return np.flatnonzero(recurs & np.isin(counts, lowest_counts))[:_MOST_CANDIDATES]


def _share_covered_evenly(places: Array, launches: int) -> float:
    """The share of all the launches that lie between places at the usual distance; 0 if too few are at it."""
    distances = np.diff(places)
    usual = np.median(distances)
    regular = np.abs(distances - usual) <= thresholds.REPEAT_TOLERANCE * usual
    return distances[regular].sum() / launches if regular.mean() >= thresholds.REGULAR_REPEATS else 0.0


def _spans_whole_passes(launches: LaunchSequence, places: Array) -> bool:
    model_kernels = np.add.reduceat(launches.model_kernels, places)[:-1]
    talks_to_host = np.logical_or.reduceat(launches.copies_to_or_from_host, places)[:-1]
    return bool(
        np.median(model_kernels) > thresholds.MOST_GEMMS_IN_ATTENTION
        and talks_to_host.mean() >= thresholds.REPEATS_WITH_HOST_COPIES
    )

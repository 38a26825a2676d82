"""A server's start runs forward passes too, on made-up requests. They are no steps.

A start is known by its capturing CUDA graphs, or by a first pass that skips attention. It ends with a few passes
that warm up, and then the server waits for real requests.
"""

import numpy as np

from vprof import thresholds
from vprof.catalog.anchors import CAPTURE_ENDS, GRAPH_LAUNCH
from vprof.intervals import Array
from vprof.trace.rank.launch_sequence import LaunchSequence
from vprof.trace.rank.timeline import Timeline


def last_graph_capture_of_the_start(timeline: Timeline) -> int | None:
    """A row of the calls. A server captures its graphs before it serves, so before replays outnumber them."""
    captures = np.flatnonzero(timeline.calls_named(CAPTURE_ENDS))
    if len(captures):
        replays_so_far = np.searchsorted(np.flatnonzero(timeline.calls_named(GRAPH_LAUNCH)), captures)
        captures_so_far = np.arange(1, len(captures) + 1)
        captures = captures[replays_so_far <= captures_so_far]
    return int(captures[-1]) if len(captures) else None


def opens_with_a_profile_run(launches: LaunchSequence, begins: Array) -> bool:
    """vLLM measures its memory with a whole pass that skips attention, as there is no KV cache yet."""
    first_attention = np.argmax((launches.attention_kernels > 0) | launches.is_graph)
    gemms_before = launches.model_kernels[:first_attention].sum()
    usual_pass = np.median(np.add.reduceat(launches.model_kernels, begins))
    return bool(gemms_before > max(thresholds.MOST_GEMMS_IN_ATTENTION, thresholds.PROFILE_RUN_SHARE * usual_pass))


def after_warming_up(launches: LaunchSequence, begins: Array) -> Array:
    """The passes from the last long wait among the first few. With no such wait, a few passes are all warm-up."""
    early = begins[: thresholds.MOST_WARM_UP_PASSES + 1]
    waited_ns = launches.time[early] - launches.time[np.maximum(early - 1, 0)]
    long_waits = np.flatnonzero(waited_ns >= thresholds.READY_NS)
    if len(long_waits):
        return begins[long_waits[-1] :]
    return begins if len(begins) > thresholds.MOST_WARM_UP_PASSES else begins[:0]

"""Steps without markers: forward passes, told apart by anchor kernels and graph launches, else by repetition."""

from dataclasses import dataclass

import numpy as np

from vprof.analysis.rank.timeline import NO_CALL, PAUSE_NS, Timeline
from vprof.catalog.anchors import CAPTURE_ENDS, GRAPH_LAUNCH, Sign
from vprof.intervals import Array
from vprof.tables.events import OpKind

_FEWEST_MODEL_KERNELS = 6  # in a forward pass; an output head or one layer's piece has fewer
_MOST_GEMMS_IN_ATTENTION = 15  # between two piecewise graphs; an eager pass has more
_SMALL_PASS = 0.25  # a drafter's pass is below this share of the model's
_WHOLE_PASS = 0.9
_FEWEST_REPEATS = 3
_MOST_TRIES = 24
_MOST_WARM_UP_PASSES = 4  # after the graphs are captured
_READY_NS = 200_000_000  # the least wait between warming up and the first request


@dataclass(frozen=True)
class _Launches:
    """The operations in order of launch, with those of one call (a graph's) taken together."""

    time: Array
    type_of: Array  # of its first operation
    size: Array
    model: Array  # counts of kernels
    attention: Array
    untraced_ns: Array
    model_ns: Array  # only under speculation
    is_graph: Array
    prefills: Array
    verifies: Array
    opens: Array
    opens_once: Array
    closes: Array
    reads_back: Array
    talks_to_host: Array


def find_passes(timeline: Timeline) -> tuple[Array, str]:
    """The launch times at which steps begin, and how they were found."""
    order, captured = np.argsort(timeline.launch, kind="stable"), _last_capture_of_the_start(timeline)
    if (timeline.call != NO_CALL).any():  # what was launched before the capture began is in no step
        order = order[timeline.launch[order] >= timeline.events.calls["start_ns"].iloc[captured or 0]]
    if not len(order):
        return np.empty(0, np.int64), ""
    launches = _launches(timeline, order)
    begins = _forward_passes(launches)
    source = "anchor kernels" if (launches.opens | launches.closes).any() else "graph launches"
    if len(begins) < _FEWEST_REPEATS and len(repeats := _repetitions(launches)):
        begins, source = repeats, "repetition"
    if len(begins) and (captured is not None or _opens_with_a_profile_run(launches, begins)):
        begins = _after_warming_up(launches, begins)
    return launches.time[begins], source if len(begins) else ""


def _last_capture_of_the_start(timeline: Timeline) -> int | None:
    """A row of the calls. A server captures its graphs before it serves, so before replays outnumber them."""
    captures = np.flatnonzero(timeline.calls_named(CAPTURE_ENDS))
    if len(captures):
        replays = np.searchsorted(np.flatnonzero(timeline.calls_named(GRAPH_LAUNCH)), captures)
        captures = captures[replays <= np.arange(1, len(captures) + 1)]
    return int(captures[-1]) if len(captures) else None


def _opens_with_a_profile_run(launches: _Launches, begins: Array) -> bool:
    """vLLM measures its memory with a whole pass that skips attention, as there is no KV cache yet."""
    before = launches.model[: np.argmax((launches.attention > 0) | launches.is_graph)].sum()
    return bool(before > _MOST_GEMMS_IN_ATTENTION and 2 * before > np.median(np.add.reduceat(launches.model, begins)))


def _after_warming_up(launches: _Launches, begins: Array) -> Array:
    """A start ends with a few passes on made-up requests, and then waits for real ones."""
    early = begins[: _MOST_WARM_UP_PASSES + 1]
    waits = np.flatnonzero(launches.time[early] - launches.time[np.maximum(early - 1, 0)] >= _READY_NS)
    if len(waits):
        return begins[waits[-1] :]
    return begins if len(begins) > _MOST_WARM_UP_PASSES else begins[:0]


def _launches(timeline: Timeline, order: Array) -> _Launches:
    time = timeline.launch[order]
    is_first = np.append(True, time[1:] != time[:-1])
    first = np.flatnonzero(is_first)
    launch_of = np.zeros(len(timeline), np.int32)  # from 1, as some operations are left out
    launch_of[order] = np.cumsum(is_first, dtype=np.int32)

    def total(chosen: Array, each: Array | np.int32) -> Array:
        totals = np.zeros(len(first) + 1, each.dtype)
        np.add.at(totals, launch_of[chosen], each)
        return totals[1:]

    def total_ns(chosen: Array) -> Array:
        return total(chosen, timeline.end[chosen] - timeline.start[chosen])

    def any_of(chosen: Array) -> Array:
        found = np.zeros(len(first) + 1, bool)
        found[launch_of[chosen]] = True
        return found[1:]

    untraced = timeline.kind == OpKind.GRAPH
    verifies = any_of(timeline.of_type(lambda kind: kind.shows(Sign.VERIFIES)))
    return _Launches(
        time=time[first],
        type_of=timeline.type_of[order[first]],
        size=np.diff(first, append=len(order)).astype(np.int32),
        model=total(timeline.is_model & ~untraced, np.int32(1)),
        attention=total(timeline.of_type(lambda kind: kind.detail.part == "core"), np.int32(1)),
        untraced_ns=total_ns(untraced),
        model_ns=total_ns(timeline.is_model & verifies.any()),
        is_graph=any_of(timeline.in_graph),
        prefills=any_of(timeline.of_type(lambda kind: kind.shows(Sign.PREFILLS))),
        verifies=verifies,
        opens=any_of(timeline.of_type(lambda kind: kind.shows(Sign.OPENS))),
        opens_once=any_of(timeline.of_type(lambda kind: kind.shows(Sign.OPENS_ONCE))),
        closes=any_of(timeline.of_type(lambda kind: kind.shows(Sign.CLOSES))),
        reads_back=any_of(timeline.of_type(lambda kind: kind.name == "Memcpy DtoH")),
        talks_to_host=any_of(timeline.of_type(lambda kind: kind.name in ("Memcpy DtoH", "Memcpy HtoD"))),
    )


def _forward_passes(launches: _Launches) -> Array:
    """Cut the launches wherever a pass may end, and keep the pieces that are as large as a pass."""
    count = len(launches.time)
    cuts = np.concatenate([np.flatnonzero(launches.opens), np.flatnonzero(launches.closes) + 1, _graph_cuts(launches)])
    if not len(cuts):
        return cuts
    pieces = np.union1d([0], cuts[cuts < count])
    model, untraced_ns = np.add.reduceat(launches.model, pieces), np.add.reduceat(launches.untraced_ns, pieces)
    full = (model >= _FEWEST_MODEL_KERNELS) & (model >= _SMALL_PASS * _typical(model))
    full |= (untraced_ns > 0) & (untraced_ns >= _SMALL_PASS * _typical(launches.untraced_ns))
    if not launches.attention.any():  # small graphs, replayed by something other than an LLM
        full |= np.logical_or.reduceat(launches.is_graph, pieces) & ~full.any()
    ends = np.append(pieces[1:], count)[full]
    pieces, model = pieces[full], model[full]
    if launches.opens_once.any():
        # A pass with no anchor of its own is a drafter's, unless it is as large as those that have one.
        anchored = np.diff(np.cumsum(launches.opens_once)[ends - 1], prepend=0) > 0
        if anchored.any():
            usual = np.median(model[anchored])
            keep = anchored | ((model >= _WHOLE_PASS * usual) & (model <= usual / _WHOLE_PASS) & (usual > 0))
            pieces, model = pieces[keep], model[keep]
    elif launches.verifies.any() and len(pieces):
        keep = ~_drafters(launches, pieces, model)
        pieces, model = pieces[keep], model[keep]
    whole = model[1:-1] if len(model) > 2 else model[1:]  # the last may be cut short too
    if len(whole) and pieces[0] == 0 and not launches.opens[0] and model[0] < _WHOLE_PASS * whole.min():
        pieces = pieces[1:]  # the capture began in the middle of it
    return _with_input_preparation(launches, pieces)


def _drafters(launches: _Launches, pieces: Array, model: Array) -> Array:
    """A draft model may have nearly as many layers as the model that checks it, but takes far less time."""
    verified = np.logical_or.reduceat(launches.verifies, pieces)
    if not verified.any():
        return verified
    model_ns = np.add.reduceat(launches.model_ns, pieces)
    share = np.where(model < _WHOLE_PASS * np.median(model[verified]), 2 * _SMALL_PASS, _SMALL_PASS)
    return ~verified & (model_ns < share * np.quantile(model_ns[verified], 0.1))


def _graph_cuts(launches: _Launches) -> Array:
    """Cuts on both sides of what lies between two graph launches, unless they are pieces of one pass."""
    graphs = np.flatnonzero(launches.is_graph)
    if not len(graphs):
        return graphs
    low, high = np.append(0, graphs + 1), np.append(graphs, len(launches.time))

    def between(values: Array) -> Array:
        running = np.append(0, np.cumsum(values))
        return running[high] - running[low]

    attention, model = between(launches.attention), between(launches.model)
    eager_pass = model - attention > _MOST_GEMMS_IN_ATTENTION
    eager_attention = (attention > 0) & ~eager_pass
    same_graph = np.zeros(len(low), bool)
    same_graph[1:-1] = (np.diff(launches.type_of[graphs]) == 0) & (np.diff(launches.size[graphs]) == 0)
    new_inputs = (between(launches.talks_to_host) > 0) | (same_graph & (high == low))
    whole = launches.attention[graphs] >= _FEWEST_MODEL_KERNELS
    apart = eager_pass | (new_inputs & ~eager_attention) | np.append(whole, False) | np.append(False, whole)
    return np.concatenate([low[apart], high[apart]])


def _typical(sizes: Array) -> float:
    """The size of the piece that the middle of all the work falls in, so that many small pieces do not count."""
    sizes = np.sort(sizes[sizes > 0])
    return float(sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]) if len(sizes) else 0.0


def _with_input_preparation(launches: _Launches, pieces: Array) -> Array:
    """Move each beginning back to just after the last work of the step before, or the last pause."""
    in_pass = (launches.model > 0) | launches.is_graph
    marks = np.flatnonzero(in_pass | launches.opens)
    first_work = marks[np.searchsorted(marks, pieces)]
    if len(anchors := np.flatnonzero(launches.opens_once)):
        anchor = anchors[np.searchsorted(anchors, first_work, side="right") - 1]
        first_work = np.where((anchor <= first_work) & (anchor > np.append(-1, pieces[:-1])), anchor, first_work)
    endings = np.append(-1, np.flatnonzero(in_pass | launches.closes | launches.reads_back))
    begins = endings[np.searchsorted(endings, first_work) - 1] + 1
    # Tidying up after a request runs small kernels too, long before the next request comes.
    prefills = np.append(np.flatnonzero(launches.prefills), len(in_pass))
    latest = np.minimum(first_work, prefills[np.searchsorted(prefills, begins)])
    resumed = np.append(0, np.flatnonzero(np.diff(launches.time) >= PAUSE_NS) + 1)
    return np.unique(np.maximum(begins, resumed[np.searchsorted(resumed, latest, side="right") - 1]))


def _repetitions(launches: _Launches) -> Array:
    """Steps as the rarest regular repetition. Layers repeat too, but hold no layers and take no input from the host."""
    counts = np.bincount(launches.type_of)
    _, one_of_each_count = np.unique(np.where(counts >= _FEWEST_REPEATS, counts, 0), return_index=True)
    rare = np.isin(counts, counts[one_of_each_count][:_MOST_TRIES]) & (counts >= _FEWEST_REPEATS)
    best, best_score = np.empty(0, np.int64), 0.0
    for kind in np.flatnonzero(rare)[: 16 * _MOST_TRIES]:
        places = np.flatnonzero(launches.type_of == kind)
        lengths = np.diff(places)
        usual = np.median(lengths)
        regular = np.abs(lengths - usual) <= (1 - _WHOLE_PASS) * usual
        covered = lengths[regular].sum() / len(launches.time)
        if (
            regular.mean() < 0.75
            or covered < 0.5
            or covered <= best_score * (1 if len(places) <= len(best) else _WHOLE_PASS)
        ):
            continue
        model = np.add.reduceat(launches.model, places)[:-1]
        talks = np.logical_or.reduceat(launches.talks_to_host, places)[:-1]
        if np.median(model) > _MOST_GEMMS_IN_ATTENTION and talks.mean() >= _WHOLE_PASS:
            best, best_score = places, covered
    return best

"""What a trace adds to a start: it explains the log's silences, or stands in for the log."""

from collections.abc import Sequence

from vprof import thresholds
from vprof.catalog.log_lines import FUNCTIONS
from vprof.tables.log import YEAR_S
from vprof.tables.startup_trace import Busy, StartupTrace
from vprof.topics.startup.spans import Span, flatten

# In order of precedence. Module loads and file reads happen in every phase, and name none.
_PHASE_OF_ACTIVITY = {
    "compiler": "jit",
    "graph_capture": "graphs",
    "nccl_setup": "distributed",
    "copy_to_gpu": "weights",
}


def origin_near(trace: StartupTrace, start_s: float, end_s: float) -> float | None:
    """Where the capture begins on the log's clock, if it overlaps the start."""
    if trace.origin_s is None:
        return None
    origin_s = trace.origin_s + round((start_s - trace.origin_s) / YEAR_S) * YEAR_S
    return origin_s if origin_s < end_s and origin_s + trace.last_event_s > start_s else None


def shifted(trace: StartupTrace, origin_s: float) -> list[Busy]:
    return [item._replace(start_s=item.start_s + origin_s, end_s=item.end_s + origin_s) for item in trace.busy]


def activity_spans(busy: Sequence[Busy]) -> list[Span]:
    spans: list[Span] = []
    for activity, phase in _PHASE_OF_ACTIVITY.items():
        for item in sorted((item for item in busy if item.activity == activity), key=lambda item: item.start_s):
            pause_s = thresholds.ONE_STRETCH_S if phase in ("weights", "graphs") else 0
            if spans and spans[-1].phase == phase and item.start_s <= spans[-1].end_s + pause_s:
                spans[-1] = spans[-1]._replace(end_s=max(spans[-1].end_s, item.end_s))
            else:
                spans.append(Span(phase, item.start_s, item.end_s))
    return spans


def explain(silence: Span, busy: Sequence[Busy]) -> list[Span]:
    """The parts of a silence in which the trace shows work."""
    inside = [item for item in busy if item.start_s < silence.end_s and item.end_s > silence.start_s]
    # Once the weights are loaded, a copy is a forward pass's input.
    named = [span for span in activity_spans(inside) if span.phase != "weights" or silence.phase == "distributed"]
    others = [Span(silence.phase, item.start_s, item.end_s) for item in inside]
    return flatten([*named, *others], silence.start_s, silence.end_s)


def call_spans(trace: StartupTrace, origin_s: float, pid: int | None = None) -> list[Span]:
    """The plug-in's ranges, earliest first, so that the slowest rank sets the phase."""
    return [
        Span(
            FUNCTIONS[call.method],
            call.start_s + origin_s,
            (trace.last_event_s if call.end_s is None else call.end_s) + origin_s,
        )
        for call in sorted(trace.calls, key=lambda call: call.start_s)
        if call.method in FUNCTIONS and pid in (None, call.pid)
    ]


def spans_alone(trace: StartupTrace, origin_s: float, pid: int | None = None) -> list[Span]:
    """Phases from the trace only, in order of precedence."""
    calls = call_spans(trace, origin_s, pid)
    busy = [item for item in shifted(trace, origin_s) if pid in (None, item.pid)]
    spans = activity_spans(busy)
    if calls:
        return [*(span for span in spans if span.phase in ("jit", "graphs")), *calls]
    return spans


def seconds_of(activity: str, busy: Sequence[Busy], windows: Sequence[Span]) -> tuple[float, float]:
    """For how long any process was at an activity inside the windows, and the bytes that all of them moved."""
    items = [item for item in busy if item.activity == activity]
    seconds = moved = 0.0
    for window in windows:
        inside = [item for item in items if item.start_s < window.end_s and item.end_s > window.start_s]
        spans = [Span("", item.start_s, item.end_s) for item in inside]
        seconds += sum(span.seconds for span in flatten(spans, window.start_s, window.end_s))
        moved += sum(item.bytes for item in inside if item.start_s >= window.start_s)
    return seconds, moved

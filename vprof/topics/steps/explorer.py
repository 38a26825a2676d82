"""The report's timeline: every step in a list, and the most telling ones kernel by kernel."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vprof.catalog.roles import IDLE_ROWS
from vprof.errors import VprofError
from vprof.phrases import milliseconds, step_noun
from vprof.render.blocks import Text
from vprof.render.chart import MOST_LANES, thinned
from vprof.render.explorer import Explorer, Lane, Scene, StepList
from vprof.render.section import SectionPart
from vprof.run.loaded import LoadedRun
from vprof.topics.steps.analysis import steps_of
from vprof.topics.steps.charts import step_times_chart, timeline_charts
from vprof.topics.steps.spans import rank_spans
from vprof.topics.steps.typical import Stretch, clock_words, median_step, step_stretch, typical_step
from vprof.topics.steps.words import why_left_out
from vprof.trace.run_trace import RunTrace
from vprof.trace.stalls import NO_REQUESTS

MOST_LISTED = 50_000  # steps
MOST_IN_A_SCENE = 64_000  # kernels, of all ranks together
_MOST_KERNELS = 200_000  # in all the scenes, of which the page may hold fewer
_MOST_LANES_IN_ALL = 320
_MOST_STALLS = 3  # that are sure of a place


def steps_timeline(run: LoadedRun) -> Sequence[SectionPart]:
    try:
        return _timeline(run)
    except VprofError as error:  # as when only Dask's workers can read the traces
        why = f"The kernels are left out, as their events could not be read on this machine: {error}"
        return [step_times_chart(steps_of(run)), Text(why, "muted")]


def _timeline(run: LoadedRun) -> Sequence[SectionPart]:
    trace, typical = run.trace, typical_step(run)
    stills = [step_times_chart(steps_of(run)), *timeline_charts(typical)]
    if typical and typical.stretch.step is None:
        return [Explorer("ns", _scenes(run, [typical.stretch]), stills)]
    if trace.steps.empty:
        return stills
    shortcuts = _shortcuts(trace)
    stretches = [] if trace.host_only else _stretches(trace, list(shortcuts.values()))
    return [Explorer("ns", _scenes(run, stretches), stills, _step_list(run, shortcuts, stretches))]


def _shortcuts(trace: RunTrace) -> dict[str, int]:
    """The steps that a reader looks for, the main phase's first."""
    timed = [phase for phase in trace.phases.values() if phase and len(trace.steady_steps(phase.name))]
    timed.sort(key=lambda phase: phase is not trace.main_phase)
    by_phase = []
    for phase in timed:
        noun, steps = step_noun(phase.name), trace.steady_steps(phase.name)
        typical, slowest = median_step(trace, phase), int(steps["ms"].idxmax())
        both = {f"Typical {noun}": typical, f"Slowest {noun}": slowest}
        by_phase.append(both if len(steps) > 1 else {f"The {noun}": typical})
    stalls = trace.steps[trace.steps["stall"].notna() & (trace.steps["stall"] != NO_REQUESTS)]
    stalled = {f"Stall at step {step:,}": int(step) for step in stalls["ms"].nlargest(_MOST_STALLS).index}
    return {label: step for group in (*by_phase[:1], stalled, *by_phase[1:]) for label, step in group.items()}


def _stretches(trace: RunTrace, wanted: Sequence[int]) -> list[Stretch]:
    """Those wanted, and then the slowest of the others while there is room."""
    sizes = trace.by_rank.groupby("step")["kernels"].agg(["sum", "size"])
    lanes = sizes["size"].clip(upper=MOST_LANES)
    kernels = (sizes["sum"] * lanes / sizes["size"]).clip(upper=MOST_IN_A_SCENE)
    order = list(dict.fromkeys([*wanted, *trace.steps["ms"].nlargest(_MOST_LANES_IN_ALL).index]))
    has_room = (kernels[order].cumsum() <= _MOST_KERNELS) & (lanes[order].cumsum() <= _MOST_LANES_IN_ALL)
    return [step_stretch(trace, int(step)) for step in order if step in wanted or has_room[step]]


def _shown_ranks(trace: RunTrace, stretch: Stretch) -> list[int]:
    """Of more ranks than there are lanes, a late one is always among them."""
    late = {lateness.rank for lateness in trace.lateness.values() if lateness}
    return sorted(sorted(stretch.ranks, key=lambda index: trace.ranks[index].rank not in late)[:MOST_LANES])


def _scenes(run: LoadedRun, stretches: Sequence[Stretch]) -> list[Scene]:
    """Events are read once for each rank, and one rank at a time."""
    trace = run.trace
    shown = [_shown_ranks(trace, stretch) for stretch in stretches]
    most = MOST_IN_A_SCENE // max(map(len, shown), default=1)
    lanes: list[list[Lane]] = [[] for _ in stretches]
    fullest = [0] * len(stretches)
    for index in sorted({index for ranks in shown for index in ranks}):
        own = [place for place, ranks in enumerate(shown) if index in ranks]
        found = rank_spans(run, index, [stretches[place] for place in own], most)
        for place, (spans, kernels) in zip(own, found, strict=True):
            lanes[place].append(Lane(f"rank {trace.ranks[index].rank}", spans))
            fullest[place] = max(fullest[place], kernels)
    return [
        Scene(
            stretch.step,
            _title(trace, stretch),
            stretch.start_ns,
            stretch.end_ns,
            own,
            _note(trace, stretch, most, count),
        )
        for stretch, own, count in zip(stretches, lanes, fullest, strict=True)
    ]


def _title(trace: RunTrace, stretch: Stretch) -> str:
    if stretch.step is None:
        return "The capture in time"
    kind = "" if stretch.phase == "unknown" else f"{stretch.phase}, "
    return f"Step {stretch.step:,}: {kind}{milliseconds(trace.steps['ms'][stretch.step])}"


def _note(trace: RunTrace, stretch: Stretch, most: int, kernels: int) -> str:
    words = f"What each GPU was doing, from left to right.{clock_words(trace, stretch)}"
    if stretch.step is not None and len(stretch.ranks) > 1:
        words += " The view runs from the first rank's start of the step to the last one's end."
    if len(stretch.ranks) > MOST_LANES:
        words += f" {MOST_LANES} of its {len(stretch.ranks):,} ranks are shown."
    if kernels > most:
        words += f" Of a rank's {kernels:,} kernels only the {most:,} longest are drawn, so a blank is not idle time."
        words += " For all of a shorter stretch, pass --window." * (stretch.step is None)
    if stretch.step is not None and pd.notna(trace.steps["damage"][stretch.step]):
        words += " This step is damaged: a gap may be a kernel whose record was lost."
    return words


def _step_list(run: LoadedRun, shortcuts: dict[str, int], held: Sequence[Stretch]) -> StepList:
    steps = steps_of(run).steps
    listed = pd.DataFrame(
        {
            "step": steps["step"],
            "phase": steps["phase"].replace("unknown", ""),
            "start_s": (steps["start_ns"] / 1e9).round(4),
            "ms": steps["duration_ms"].round(6),
            "requests": steps["requests"],
            "idle_ms": steps[[f"{row}_ms" for row in IDLE_ROWS]].sum(axis=1, min_count=1).round(3),
            "wait_ms": steps["comm_wait_ms"].round(3) if steps["comm_wait_ms"].any() else np.nan,
            "note": why_left_out(steps),
        }
    )
    if len(listed) > MOST_LISTED:
        is_special = listed["step"].isin([*shortcuts.values(), *(stretch.step for stretch in held)])
        listed = listed[is_special | listed.index.isin(thinned(listed, "ms", MOST_LISTED).index)]
    return StepList(listed, len(steps), shortcuts)

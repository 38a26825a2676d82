"""Ways of looking at a run that the rules of several topics share."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from vprof import thresholds
from vprof.errors import VprofError
from vprof.finding import Finding
from vprof.log.starts import StartLog
from vprof.phrases import counted, figure, milliseconds
from vprof.run.loaded import LoadedRun
from vprof.tables.model import BadSize
from vprof.trace.phases import Phase

T = TypeVar("T")


class Seen(NamedTuple):
    """What the inputs show, in a finding's words and as its data."""

    text: str
    evidence: dict[str, object]


def answer_or_need(analyse: Callable[[LoadedRun], T], run: LoadedRun) -> T | str:
    """The result, or the sentence that asks for what it lacks. A config that is wrong stays an error."""
    try:
        return analyse(run)
    except BadSize:
        raise
    except VprofError as error:
        return str(error)


def in_main_phase(judge: Callable[[LoadedRun, Phase], Finding | None]) -> Callable[[LoadedRun], Finding | None]:
    """For a rule about the budget of the phase that the answer is about. Without such a budget it finds nothing."""

    @functools.wraps(judge)
    def rule(run: LoadedRun) -> Finding | None:
        phase = run.trace.main_phase
        if not phase or not phase.budget_ms or not (finding := judge(run, phase)):
            return None
        if phase.steady_steps >= thresholds.FEW_STEPS:
            return finding
        # The first steps under a profiler are its slowest.
        caution = f"That is from {counted(phase.steady_steps, 'step')} only: record more before you act."
        return replace(finding, text=f"{finding.text} {caution}")

    return rule


def in_server_log(judge: Callable[[LoadedRun, StartLog], Finding | None]) -> Callable[[LoadedRun], Finding | None]:
    """For a rule about what the log shows to slow the server. It finds nothing in a failed start, or another run's."""

    @functools.wraps(judge)
    def rule(run: LoadedRun) -> Finding | None:
        return judge(run, run.log.main) if run.log.main.lines and not run.log.main_failed else None

    return rule


def runs_without_graphs(run: LoadedRun, phase: Phase) -> bool:
    # Without the API's calls, a graph's kernels look like any others.
    launches_known = run.health.launches.launched and run.health.idle_is_real
    return bool(phase.budget_ms and launches_known and not phase.graph_launches_per_step)


def stalls_of(run: LoadedRun, cause: str, why: str) -> Seen | None:
    """What the trace's stalls of this cause cost; None if it has none."""
    if not run.has_trace:
        return None
    stalled = run.trace.steps[run.trace.steps["stall"] == cause]
    if stalled.empty:
        return None
    stalled_ms, first_s = stalled["ms"].sum(), stalled["start_ns"].min() / 1e9
    text = (
        f"{counted(len(stalled), 'step')} stalled for {milliseconds(stalled_ms)} {why}, first at {figure(first_s)} s."
        " The rates leave that out."
    )
    return Seen(text, {"cause": cause, "steps": stalled.index.tolist(), "stalled_ms": stalled_ms, "first_s": first_s})

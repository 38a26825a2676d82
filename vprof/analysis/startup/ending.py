"""How a start ended: ready, failed, crashed or unfinished, and the first specific error."""

import re
from dataclasses import dataclass
from typing import Literal

from vprof.analysis.startup.attempts import Attempt, is_frontend
from vprof.catalog.failures import ONLY_OF_A_START, SIDE_EFFECTS, WRAPPERS, known_failure
from vprof.catalog.log_lines import FUNCTIONS, MILESTONES, PHASES, Milestone, order
from vprof.tables.log import Line

Outcome = Literal["ready", "failed", "crashed", "unfinished"]

CAUSE_BEFORE_DEATH_S = 30  # while serving, an error older than this did not kill the engine

_QUOTED_CAUSE = re.compile(r"Worker failed with error '(.+?)(?:', please check|$)")
_SEQUENCE = ("launch", "distributed", "weights", "compile", "memory_profile", "kv_cache", "warmup", "graphs", "server")


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    ready: Line | None = None  # the line that ends the start
    death: Line | None = None  # the first sign of failure
    cause: Line | None = None
    stopped_in: str | None = None
    next_phase: str | None = None


def find_ending(attempt: Attempt) -> Ending:
    ready = _ready_line(attempt)
    served = ready is not None or bool(attempt.all("stats", "jit_stall", "generating"))
    trouble = _trouble_while_serving(attempt, ready) if served else _trouble_while_starting(attempt)
    if not trouble:
        return Ending("ready", ready) if served else Ending("unfinished", None, None, None, *_progress(attempt))
    cause = _cause(attempt, trouble)
    death = cause or trouble[0]
    in_traceback = None if served else _phase_in_traceback(attempt, cause)
    if served or (in_traceback == "serving" and not attempt.all("failed_to_start", "loaded", "engine")):
        return Ending("crashed", ready, death, cause, "serving")
    last, upcoming = _progress(attempt)
    shown = upcoming if last in ("weights", "kv_cache") and _furthest(attempt).then != last else last
    return Ending("failed", None, death, cause, in_traceback if in_traceback not in (None, "serving") else shown)


def _ready_line(attempt: Attempt) -> Line | None:
    if lines := attempt.all("ready"):
        return lines[0]
    steps = attempt.milestones
    if not steps or PHASES.index(_furthest(attempt).phase) < PHASES.index("kv_cache"):
        return None
    last = steps[-1]
    # Other services run uvicorn too, so its line counts only once the engine has nothing left to do.
    frontend = any(map(is_frontend, attempt.lines))
    for line in attempt.all("listening"):
        if is_frontend(line) == frontend and line.log == last.log and line.number > last.number:
            return line
    if attempt.all("stats", "jit_stall", "generating"):
        return [line for line in steps if line.stamped][-1] if any(line.stamped for line in steps) else last
    if frontend or attempt.all("banner", "headless"):
        return None
    if lines := attempt.all("engine_ready"):
        return lines[-1]
    oldest_engine = attempt.all("engine") and not attempt.value("engine", "generation")
    return attempt.all("captured")[-1] if oldest_engine and attempt.all("captured") else None


def _trouble_while_starting(attempt: Attempt) -> list[Line]:
    """Errors and deaths, less the errors that their process went on from."""
    progress = {(line.log, line.node, line.pid): line.number for line in attempt.milestones if line.stamped}
    return [
        line
        for line in attempt.all("error", "died", "failed_to_start")
        if line.kind != "error" or progress.get((line.log, line.node, line.pid), 0) <= line.number
    ]


def _trouble_while_serving(attempt: Attempt, ready: Line | None) -> list[Line]:
    """A request's error does not kill a server, and what follows a shutdown is noise."""
    lines = attempt.lines[attempt.lines.index(ready) :] if ready else attempt.lines
    lines = [line for line in lines if line.kind in ("error", "died", "shutdown", "stats")]
    last_stats = max((index for index, line in enumerate(lines) if line.kind == "stats"), default=-1)
    for index, line in enumerate(lines):
        failure = known_failure(line.text) if line.kind == "error" else None
        if line.kind == "shutdown" or (failure and failure.id == "interrupted"):
            break
        if failure and failure.id in ONLY_OF_A_START:
            continue
        in_engine = line.kind == "error" and not is_frontend(line) and index > last_stats
        if (
            line.kind == "died"
            or "EngineDeadError" in line.text
            or (in_engine and (failure or _phase_in_traceback(attempt, line) == "serving"))
        ):
            since_s = (line.time_s or 0) - CAUSE_BEFORE_DEATH_S
            return [
                other
                for other in lines
                if (other.time_s or 0) >= since_s
                and (other is line or other.kind == "died" or (other.kind == "error" and not is_frontend(other)))
            ]
    return []


def _cause(attempt: Attempt, trouble: list[Line]) -> Line | None:
    errors = [line for line in trouble if line.kind == "error" and not SIDE_EFFECTS.search(line.text)]
    specific = [line for line in errors if not WRAPPERS.search(line.text)]
    if specific:
        chain = _chain(attempt, specific)
        cause = next((line for line in chain if known_failure(line.text)), chain[0])
        # A library may raise the same message again under a more telling name.
        again = [line for line in chain if line.text.partition(": ")[2] == cause.text.partition(": ")[2]]
        return cause._replace(text=again[-1].text)
    for line in errors:
        if quoted := _QUOTED_CAUSE.search(line.text):
            return line._replace(text=quoted[1])
    return next((line for line in trouble if line.kind == "died" and known_failure(line.text)), None)


def _chain(attempt: Attempt, errors: list[Line]) -> list[Line]:
    """The first error, and those that its process raised in handling it."""
    chain = errors[:1]
    links = [line.number for line in attempt.all("chained") if _same_writer(line, chain[0])]
    for line in errors[1:]:
        if _same_writer(line, chain[0]):
            if not any(chain[-1].number < number < line.number for number in links):
                break
            chain.append(line)
    return chain


def _same_writer(one: Line, other: Line) -> bool:
    return (one.log, one.node, one.pid) == (other.log, other.node, other.pid)


def _phase_in_traceback(attempt: Attempt, error: Line | None) -> str | None:
    frames = attempt.all("frame")
    if error:
        frames = [line for line in frames if _same_writer(line, error)]
        # A crash in native code prints its stack afterwards.
        frames = [line for line in frames if line.number <= error.number] or frames
    phases = [FUNCTIONS.get(line.text) for line in frames]
    # Warm-up runs the same functions as serving, so a frame of the start outranks them.
    return next((phase for phase in reversed(phases) if phase != "serving"), "serving" if phases else None)


def _furthest(attempt: Attempt) -> Milestone:
    steps = [MILESTONES[line.kind] for line in attempt.milestones]
    return max(steps, key=order, default=MILESTONES["args"])


def _progress(attempt: Attempt) -> tuple[str | None, str | None]:
    """The last phase that the log shows, and the one that should follow it."""
    if not attempt.milestones:
        return None, None
    phase = _furthest(attempt).phase.replace("download", "weights")
    skipped = {"compile": not _compiles(attempt), "graphs": _is_eager(attempt)}
    return phase, next((later for later in _SEQUENCE[_SEQUENCE.index(phase) + 1 :] if not skipped.get(later)), None)


def _is_eager(attempt: Attempt) -> bool:
    return bool(attempt.all("eager")) or any("enforce_eager=True" in line.text for line in attempt.all("engine"))


def _compiles(attempt: Attempt) -> bool:
    old_engine = attempt.all("engine") and attempt.value("engine", "generation") != "V1"
    return not (old_engine or attempt.all("no_compile") or _is_eager(attempt))

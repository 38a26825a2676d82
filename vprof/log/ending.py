"""How a start ended: ready, failed, crashed or unfinished, and the first specific error."""

import re
from dataclasses import dataclass
from typing import Literal

from vprof import thresholds
from vprof.catalog.failures import ONLY_OF_A_START, SIDE_EFFECTS, WRAPPERS, known_failure
from vprof.catalog.log_lines import FUNCTIONS, MILESTONES, Milestone, order
from vprof.catalog.startup_phases import STARTUP_PHASES
from vprof.log.starts import StartLog, is_frontend
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import Line

Outcome = Literal["ready", "failed", "crashed", "unfinished"]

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


def find_ending(start_log: StartLog) -> Ending:
    ready = _ready_line(start_log)
    served = ready is not None or bool(start_log.lines_of(LineKind.STATS, LineKind.JIT_STALL, LineKind.GENERATING))
    trouble = _trouble_while_serving(start_log, ready) if served else _trouble_while_starting(start_log)
    if not trouble:
        return Ending("ready", ready) if served else Ending("unfinished", None, None, None, *_progress(start_log))
    cause = _cause(start_log, trouble)
    death = cause or trouble[0]
    in_traceback = None if served else _phase_in_traceback(start_log, cause)
    if served or (
        in_traceback == "serving" and not start_log.lines_of(LineKind.FAILED_TO_START, LineKind.LOADED, LineKind.ENGINE)
    ):
        return Ending("crashed", ready, death, cause, "serving")
    last, upcoming = _progress(start_log)
    shown = upcoming if last in ("weights", "kv_cache") and _furthest(start_log).then != last else last
    return Ending("failed", None, death, cause, in_traceback if in_traceback not in (None, "serving") else shown)


def _ready_line(start_log: StartLog) -> Line | None:
    if lines := start_log.lines_of(LineKind.READY):
        return lines[0]
    steps = start_log.milestones
    if not steps or STARTUP_PHASES.index(_furthest(start_log).phase) < STARTUP_PHASES.index("kv_cache"):
        return None
    last = steps[-1]
    # Other services run uvicorn too, so its line counts only once the engine has nothing left to do.
    frontend = any(map(is_frontend, start_log.lines))
    for line in start_log.lines_of(LineKind.LISTENING):
        if is_frontend(line) == frontend and line.log == last.log and line.number > last.number:
            return line
    if start_log.lines_of(LineKind.STATS, LineKind.JIT_STALL, LineKind.GENERATING):
        return [line for line in steps if line.stamped][-1] if any(line.stamped for line in steps) else last
    if frontend or start_log.lines_of(LineKind.BANNER, LineKind.HEADLESS):
        return None
    if lines := start_log.lines_of(LineKind.ENGINE_READY):
        return lines[-1]
    oldest_engine = start_log.lines_of(LineKind.ENGINE) and not start_log.value(LineKind.ENGINE, "generation")
    return (
        start_log.lines_of(LineKind.CAPTURED)[-1] if oldest_engine and start_log.lines_of(LineKind.CAPTURED) else None
    )


def _trouble_while_starting(start_log: StartLog) -> list[Line]:
    """Errors and deaths, less the errors that their process went on from."""
    progress = {(line.log, line.node, line.pid): line.number for line in start_log.milestones if line.stamped}
    return [
        line
        for line in start_log.lines_of(LineKind.ERROR, LineKind.DIED, LineKind.FAILED_TO_START)
        if line.kind != LineKind.ERROR or progress.get((line.log, line.node, line.pid), 0) <= line.number
    ]


def _trouble_while_serving(start_log: StartLog, ready: Line | None) -> list[Line]:
    """A request's error does not kill a server, and what follows a shutdown is noise."""
    lines = start_log.lines[start_log.lines.index(ready) :] if ready else start_log.lines
    lines = [line for line in lines if line.kind in (LineKind.ERROR, LineKind.DIED, LineKind.SHUTDOWN, LineKind.STATS)]
    last_stats = max((index for index, line in enumerate(lines) if line.kind == LineKind.STATS), default=-1)
    for index, line in enumerate(lines):
        failure = known_failure(line.text) if line.kind == LineKind.ERROR else None
        if line.kind == LineKind.SHUTDOWN or (failure and failure.id == "interrupted"):
            break
        if failure and failure.id in ONLY_OF_A_START:
            continue
        in_engine = line.kind == LineKind.ERROR and not is_frontend(line) and index > last_stats
        if (
            line.kind == LineKind.DIED
            or "EngineDeadError" in line.text
            or (in_engine and (failure or _phase_in_traceback(start_log, line) == "serving"))
        ):
            since_s = (line.time_s or 0) - thresholds.CAUSE_BEFORE_DEATH_S
            return [
                other
                for other in lines
                if (other.time_s or 0) >= since_s
                and (
                    other is line
                    or other.kind == LineKind.DIED
                    or (other.kind == LineKind.ERROR and not is_frontend(other))
                )
            ]
    return []


def _cause(start_log: StartLog, trouble: list[Line]) -> Line | None:
    errors = [line for line in trouble if line.kind == LineKind.ERROR and not SIDE_EFFECTS.search(line.text)]
    specific = [line for line in errors if not WRAPPERS.search(line.text)]
    if specific:
        chain = _chain(start_log, specific)
        cause = next((line for line in chain if known_failure(line.text)), chain[0])
        # A library may raise the same message again under a more telling name.
        again = [line for line in chain if line.text.partition(": ")[2] == cause.text.partition(": ")[2]]
        return cause._replace(text=again[-1].text)
    for line in errors:
        if quoted := _QUOTED_CAUSE.search(line.text):
            return line._replace(text=quoted[1])
    return next((line for line in trouble if line.kind == LineKind.DIED and known_failure(line.text)), None)


def _chain(start_log: StartLog, errors: list[Line]) -> list[Line]:
    """The first error, and those that its process raised in handling it."""
    chain = errors[:1]
    links = [line.number for line in start_log.lines_of(LineKind.CHAINED) if _same_writer(line, chain[0])]
    for line in errors[1:]:
        if _same_writer(line, chain[0]):
            if not any(chain[-1].number < number < line.number for number in links):
                break
            chain.append(line)
    return chain


def _same_writer(one: Line, other: Line) -> bool:
    return (one.log, one.node, one.pid) == (other.log, other.node, other.pid)


def _phase_in_traceback(start_log: StartLog, error: Line | None) -> str | None:
    frames = start_log.lines_of(LineKind.FRAME)
    if error:
        frames = [line for line in frames if _same_writer(line, error)]
        # A crash in native code prints its stack afterwards.
        frames = [line for line in frames if line.number <= error.number] or frames
    phases = [FUNCTIONS.get(line.text) for line in frames]
    # Warm-up runs the same functions as serving, so a frame of the start outranks them.
    return next((phase for phase in reversed(phases) if phase != "serving"), "serving" if phases else None)


def _furthest(start_log: StartLog) -> Milestone:
    steps = [MILESTONES[line.kind] for line in start_log.milestones]
    return max(steps, key=order, default=MILESTONES[LineKind.ARGS])


def _progress(start_log: StartLog) -> tuple[str | None, str | None]:
    """The last phase that the log shows, and the one that should follow it."""
    if not start_log.milestones:
        return None, None
    phase = _furthest(start_log).phase.replace("download", "weights")
    skipped = {"compile": not _compiles(start_log), "graphs": _is_eager(start_log)}
    return phase, next((later for later in _SEQUENCE[_SEQUENCE.index(phase) + 1 :] if not skipped.get(later)), None)


def _is_eager(start_log: StartLog) -> bool:
    return bool(start_log.lines_of(LineKind.EAGER)) or any(
        "enforce_eager=True" in line.text for line in start_log.lines_of(LineKind.ENGINE)
    )


def _compiles(start_log: StartLog) -> bool:
    old_engine = start_log.lines_of(LineKind.ENGINE) and start_log.value(LineKind.ENGINE, "generation") != "V1"
    return not (old_engine or start_log.lines_of(LineKind.NO_COMPILE) or _is_eager(start_log))

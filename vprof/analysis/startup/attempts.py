"""Which lines belong to which start. A file may hold several starts, and a start may lie in several files."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from vprof.catalog.log_lines import MILESTONES
from vprof.tables.log import DAY_S, Line, Log

PREAMBLE_GAP_S = 120  # lines further apart than this, before a start's banner, are not part of it
JOIN_SLACK_S = 120  # how far apart two nodes' parts of one start may lie
CLOCK_TOLERANCE_S = 2
TIME_ZONE_STEP_S = 900

_PREAMBLE = frozenset({"", "platform", "ray_begins", "architecture", "eager", "no_compile", "nsys_command"})
_NUMBERED_ENGINE = re.compile(r"(?:EngineCore\w*)?")


@dataclass(frozen=True)
class Part:
    """One start's lines in one file, or in one service of a file that holds several."""

    log: Log
    lines: list[Line]
    next_number: float  # where the following start begins

    @cached_property
    def times_s(self) -> list[float]:
        return [line.time_s for line in self.lines if line.stamped and line.time_s is not None]

    @cached_property
    def pids(self) -> set[int]:
        return {line.pid for line in self.lines if line.pid is not None}

    def first(self, kind: str) -> Line | None:
        return next((line for line in self.lines if line.kind == kind), None)

    @cached_property
    def leads(self) -> bool:
        return not self.first("headless") and any(map(self.first, ("banner", "args", "engine")))


class Attempt:
    """One start, and the serving that followed it."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        lines = [line for part in parts for line in part.lines]
        # In time order. A file with no stamps is a traceback or the like, which comes last.
        undated = {(part.log.label, part.lines[0].service) for part in parts if not part.times_s}
        self.lines = sorted(
            lines, key=lambda line: math.inf if (line.log, line.service) in undated else line.time_s or -math.inf
        )
        self._by_kind: dict[str, list[Line]] = defaultdict(list)
        for line in self.lines:
            self._by_kind[line.kind].append(line)

    def all(self, *kinds: str) -> list[Line]:
        if len(kinds) == 1:
            return self._by_kind.get(kinds[0], [])
        return [line for line in self.lines if line.kind in kinds]

    def value(self, kind: str, name: str) -> str | None:
        return next((line.values[name] for line in self.all(kind) if name in line.values), None)

    @cached_property
    def milestones(self) -> list[Line]:
        # The API server warms up its chat template, which is no part of the engine's warm-up.
        return [
            line
            for line in self.lines
            if line.kind in MILESTONES and not (MILESTONES[line.kind].phase == "warmup" and is_frontend(line))
        ]

    def stats(self) -> pd.DataFrame:
        part = next((part for part in self.parts if part.first("stats")), self.parts[0])
        stats, first = part.log.stats, part.lines[0]
        stats = stats.iloc[slice(*stats["number"].searchsorted([first.number, part.next_number]))]
        return stats if len(stats["service"].cat.categories) < 2 else stats[stats["service"] == first.service]


def is_frontend(line: Line) -> bool:
    return line.process.lower().startswith("apiserver")


def find_attempts(logs: Sequence[Log]) -> list[Attempt]:
    parts = [part for log in logs for part in _split(log)]
    if len({(id(part.log), part.lines[0].service) for part in parts}) < 2:
        return [Attempt([part]) for part in parts]
    groups: list[list[Part]] = []
    seen = set()
    # A report's own copy of a log may be given beside the log itself: the longer copy stands.
    for part in sorted((part for part in parts if part.leads), key=lambda part: -part.lines[-1].number):
        opener = part.first("engine") or part.first("args") or part.lines[0]
        key = (opener.service, opener.time_s, opener.pid, opener.text)
        if key not in seen:
            seen.add(key)
            groups.append([part])
    for part in parts:
        if not part.leads:
            _join(part, groups)
    groups.sort(key=lambda group: min(group[0].times_s, default=math.inf))
    return [Attempt(group) for group in groups]


def main_attempt(attempts: Sequence[Attempt]) -> Attempt | None:
    """The start that a run is about: the last that served, else the last that was ready, else the last."""
    for kinds in (("stats",), ("ready", "engine_ready"), ("engine", "args"), tuple(MILESTONES)):
        if found := next((attempt for attempt in reversed(attempts) if attempt.all(*kinds)), None):
            return found
    return attempts[-1] if attempts else None


def _split(log: Log) -> Iterator[Part]:
    services: dict[str, list[Line]] = defaultdict(list)
    for line in log.lines:
        services[line.service].append(line)
    for lines in services.values():
        current: list[Line] = []
        seen: set[str] = set()
        for line in lines:
            if _opens_another(line, seen):
                preamble = _take_preamble(current, line)
                if current:
                    yield Part(log, current, [*preamble, line][0].number)
                current, seen = preamble, set()
            elif line.kind in ("banner", "args") and not seen:
                current = [old for old in current if old.kind != "ray_begins" or _close(old, line)]
            current.append(line)
            seen |= _marks(line)
        yield Part(log, current, math.inf)


def _marks(line: Line) -> set[str]:
    if line.kind == "engine":
        return {"engine", f"engine {line.process}"}
    if line.kind in ("banner", "args", "headless"):
        return {line.kind}
    if line.kind in ("error", "failed_to_start", "died"):
        return {"error" if line.kind == "error" else "advanced"}
    past_set_up = line.kind in MILESTONES and MILESTONES[line.kind].phase not in ("launch", "distributed")
    return {"advanced"} if past_set_up or line.kind == "stats" else set()


def _opens_another(line: Line, seen: set[str]) -> bool:
    if line.kind in ("banner", "args", "headless"):
        return bool(seen & {line.kind, "engine", "advanced"}) or (line.kind == "banner" and "error" in seen)
    if line.kind == "engine":
        # Data-parallel engines start side by side, under different names or as Ray actors.
        again = f"engine {line.process}" in seen and _NUMBERED_ENGINE.fullmatch(line.process) is not None
        return again or "advanced" in seen
    return False


def _take_preamble(lines: list[Line], opener: Line) -> list[Line]:
    taken = [opener]
    while lines and lines[-1].kind in _PREAMBLE and lines[-1].pid in (None, opener.pid):
        if lines[-1].stamped and not _close(lines[-1], taken[-1]):
            break
        taken.append(lines.pop())
        if taken[-1].kind == "platform" and not (lines and lines[-1].kind in ("platform", "ray_begins")):
            break
    return taken[:0:-1]


def _close(earlier: Line, later: Line) -> bool:
    return earlier.time_s is None or later.time_s is None or 0 <= later.time_s - earlier.time_s <= PREAMBLE_GAP_S


def _join(part: Part, groups: list[list[Part]]) -> None:
    """Adds another node's part, or the same node's other stream, to the start that it belongs to."""
    stream = (part.log, part.lines[0].service)
    others = [group for group in groups if (group[0].log, group[0].lines[0].service) != stream]
    if not part.times_s:
        others = [group for group in others if group[0].pids & part.pids] or (others if len(others) == 1 else [])
        if others:
            max(others, key=lambda group: max(group[0].times_s, default=0)).append(part)
            return
    else:
        # Every rank leaves the rendezvous at the same moment, which shows how the clocks differ.
        for group in sorted(others, key=lambda group: _distance_s(group[0], part)):
            offset_s = _clock_offset_s(group[0], part)
            if _distance_s(group[0], part)[0] <= JOIN_SLACK_S or _is_time_zone(offset_s):
                group.append(_shifted(part, offset_s) if abs(offset_s) > CLOCK_TOLERANCE_S else part)
                return
    groups.append([part])


def _distance_s(head: Part, part: Part) -> tuple[float, float]:
    if not head.times_s:
        return math.inf, math.inf
    apart_s = max(min(head.times_s) - max(part.times_s), min(part.times_s) - max(head.times_s), 0)
    return apart_s, abs(min(head.times_s) - min(part.times_s))


def _clock_offset_s(head: Part, part: Part) -> float:
    ours, theirs = head.first("joined"), part.first("joined")
    if not (ours and theirs and ours.time_s and theirs.time_s) or ours.values["rank"] == theirs.values["rank"]:
        return 0
    return ours.time_s - theirs.time_s


def _is_time_zone(offset_s: float) -> bool:
    return TIME_ZONE_STEP_S / 2 < abs(offset_s) < DAY_S and abs(math.remainder(offset_s, TIME_ZONE_STEP_S)) <= 10


def _shifted(part: Part, offset_s: float) -> Part:
    lines = [line if line.time_s is None else line._replace(time_s=line.time_s + offset_s) for line in part.lines]
    return Part(part.log, lines, part.next_number)

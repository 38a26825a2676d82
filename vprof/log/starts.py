"""Which lines belong to which start. A file may hold several starts, and a start may lie in several files."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from vprof import thresholds
from vprof.catalog.log_lines import MILESTONES
from vprof.log.stories import cut_into_stories
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import DAY_S, Line, Log, names_the_frontend

TIME_ZONE_STEP_S = 900


@dataclass(frozen=True, eq=False)
class FilePart:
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

    def first(self, kind: LineKind) -> Line | None:
        return next((line for line in self.lines if line.kind == kind), None)

    def rows_of(self, table: pd.DataFrame) -> pd.DataFrame:
        """Its own, of a table of the whole file's lines."""
        first = self.lines[0]
        rows = table.iloc[slice(*table["number"].searchsorted([first.number, self.next_number]))]
        return rows[rows["service"] == first.service] if len(self._services) > 1 else rows

    @cached_property
    def _services(self) -> set[str]:
        return {*self.log.stats["service"].cat.categories, *self.log.iterations["service"].cat.categories}

    @cached_property
    def leads(self) -> bool:
        return not self.first(LineKind.HEADLESS) and any(
            map(self.first, (LineKind.BANNER, LineKind.ARGS, LineKind.ENGINE))
        )


class StartLog:
    """The lines of one start, from every node, and of the serving that followed it."""

    def __init__(self, parts: list[FilePart]) -> None:
        self.parts = parts
        lines = [line for part in parts for line in part.lines]
        # In time order. A file with no stamps is a traceback or the like, which comes last.
        undated = {(part.log.label, part.lines[0].service) for part in parts if not part.times_s}
        self.lines = sorted(
            lines, key=lambda line: math.inf if (line.log, line.service) in undated else line.time_s or -math.inf
        )
        self._by_kind: dict[LineKind, list[Line]] = {kind: [] for kind in LineKind}
        for line in self.lines:
            self._by_kind[line.kind].append(line)

    def lines_of(self, *kinds: LineKind) -> list[Line]:
        if len(kinds) == 1:
            return self._by_kind[kinds[0]]
        present = {kind for kind in kinds if self._by_kind[kind]}
        return [line for line in self.lines if line.kind in present] if present else []

    def value(self, kind: LineKind, name: str) -> str | None:
        return next((line.values[name] for line in self.lines_of(kind) if name in line.values), None)

    @cached_property
    def milestones(self) -> list[Line]:
        # The API server warms up its chat template, which is no part of the engine's warm-up.
        return [
            line
            for line in self.lines
            if line.kind in MILESTONES and not (MILESTONES[line.kind].phase == "warmup" and is_frontend(line))
        ]

    @cached_property
    def acceptance_length(self) -> float | None:
        """Output tokens per step under speculation, with each window weighed by the tokens drafted in it."""
        stats = self.stats()
        windows = stats.loc[stats["acceptance_length"] >= 1, ["acceptance_length", "drafted_tokens"]].astype(float)
        weights = windows["drafted_tokens"].fillna(1)
        if not weights.sum():
            return None
        return round(float((windows["acceptance_length"] * weights).sum() / weights.sum()), 3)

    def stats(self) -> pd.DataFrame:
        part = next((part for part in self.parts if part.first(LineKind.STATS)), self.parts[0])
        return part.rows_of(part.log.stats)

    def iterations(self) -> pd.DataFrame:
        return max((part.rows_of(part.log.iterations) for part in self.parts), key=len)


def is_frontend(line: Line) -> bool:
    return names_the_frontend(line.process)


def find_starts(logs: Sequence[Log]) -> list[StartLog]:
    parts = [part for log in logs for part in _split(log)]
    one_stream = len({(id(part.log), part.lines[0].service) for part in parts}) < 2
    if one_stream and not any(part.first(LineKind.HEADLESS) for part in parts):
        return [StartLog([part]) for part in parts]
    groups: list[list[FilePart]] = []
    seen = set()
    # A report's own copy of a log may be given beside the log itself: the longer copy stands.
    for part in sorted((part for part in parts if part.leads), key=lambda part: -part.lines[-1].number):
        opener = part.first(LineKind.ENGINE) or part.first(LineKind.ARGS) or part.lines[0]
        key = (opener.service, opener.time_s, opener.pid, opener.text)
        if key not in seen:
            seen.add(key)
            groups.append([part])
    for part in parts:
        if not part.leads:
            _join(part, groups)
    if one_stream:
        groups.sort(key=lambda group: group[0].lines[0].number)
    else:
        groups.sort(key=lambda group: min(group[0].times_s, default=math.inf))
    return [StartLog(group) for group in groups]


def main_start(starts: Sequence[StartLog]) -> StartLog | None:
    """The start that a run is about: the last that served, else the last that was ready, else the last."""
    served, ready = (LineKind.STATS,), (LineKind.READY, LineKind.ENGINE_READY)
    for kinds in (served, ready, (LineKind.ENGINE, LineKind.ARGS), tuple(MILESTONES)):
        if found := next((start_log for start_log in reversed(starts) if start_log.lines_of(*kinds)), None):
            return found
    return starts[-1] if starts else None


def _split(log: Log) -> Iterator[FilePart]:
    services: dict[str, list[Line]] = defaultdict(list)
    for line in log.lines:
        services[line.service].append(line)
    for lines in services.values():
        stories = cut_into_stories(lines)
        next_numbers = [*(story[0].number for story in stories[1:]), math.inf]
        yield from (FilePart(log, story, number) for story, number in zip(stories, next_numbers, strict=True))


def _join(part: FilePart, groups: list[list[FilePart]]) -> None:
    """Adds another node's part, or the same node's other stream, to the start that it belongs to."""
    stream = (part.log, part.lines[0].service)
    others = [group for group in groups if (group[0].log, group[0].lines[0].service) != stream]
    if part.first(LineKind.HEADLESS):  # a worker node's log may be pasted above or below the head's
        others += [group for group in groups if group not in others and group[0].leads]
    if not part.times_s:
        others = [group for group in others if group[0].pids & part.pids] or (others if len(others) == 1 else [])
        if others:
            max(others, key=lambda group: max(group[0].times_s, default=0)).append(part)
            return
    else:
        # Every rank leaves the rendezvous at the same moment, which shows how the clocks differ.
        for group in sorted(others, key=lambda group: _distance_s(group[0], part)):
            offset_s = _clock_offset_s(group[0], part)
            if _distance_s(group[0], part)[0] <= thresholds.NODES_APART_S or _is_time_zone(offset_s):
                group.append(_shifted(part, offset_s) if abs(offset_s) > thresholds.LOG_CLOCKS_AGREE_S else part)
                return
    groups.append([part])


def _distance_s(head: FilePart, part: FilePart) -> tuple[float, float]:
    if not head.times_s:
        return math.inf, math.inf
    apart_s = max(min(head.times_s) - max(part.times_s), min(part.times_s) - max(head.times_s), 0)
    return apart_s, abs(min(head.times_s) - min(part.times_s))


def _clock_offset_s(head: FilePart, part: FilePart) -> float:
    ours, theirs = head.first(LineKind.JOINED), part.first(LineKind.JOINED)
    if not (ours and theirs and ours.time_s and theirs.time_s) or ours.values["rank"] == theirs.values["rank"]:
        return 0
    return ours.time_s - theirs.time_s


def _is_time_zone(offset_s: float) -> bool:
    off_a_step_s = abs(math.remainder(offset_s, TIME_ZONE_STEP_S))
    return TIME_ZONE_STEP_S / 2 < abs(offset_s) < DAY_S and off_a_step_s <= thresholds.TIME_ZONE_WITHIN_S


def _shifted(part: FilePart, offset_s: float) -> FilePart:
    lines = [line if line.time_s is None else line._replace(time_s=line.time_s + offset_s) for line in part.lines]
    return FilePart(part.log, lines, part.next_number)

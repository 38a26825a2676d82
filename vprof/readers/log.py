"""A vLLM log, read as a stream. Only recognised lines, and those on either side of a silence, are kept."""

import io
import math
import re
import shlex
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import cast

from vprof.catalog.error_lines import CONTAINER_EXIT, OTHER_ENGINES
from vprof.catalog.log_lines import MILESTONES, NOT_ONLY_VLLM, VLLM_PROCESSES
from vprof.errors import VprofError
from vprof.phrases import shortened
from vprof.readers.log_access import Alike, Tallies
from vprof.readers.log_clock import Clock, Direction
from vprof.readers.log_errors import ErrorReader, with_reasons_as_errors
from vprof.readers.log_line import NO_VALUES, VLLM_STAMP, Parts, is_wording, recognise, take_apart
from vprof.readers.log_stats import StatsReader
from vprof.readers.log_text import is_json_record, plain_lines
from vprof.readers.source import Source
from vprof.redact import redact
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import Line, Log, names_the_frontend

LOOKED_FOR = (
    "vLLM's log lines (such as 'INFO 07-23 22:38:15 [core.py:114] ...'), a traceback through vLLM, "
    "or a known error of vLLM, CUDA, NCCL, Ray or nsys, in UTF-8 text"
)

MOST_CHARACTERS = 4 << 30
MOST_LINES = 50_000_000
MOST_KEPT_LINES = 1_000_000
_LONGEST_LINE = 1 << 15
_LONGEST_TEXT = 400
_LONGEST_SETTINGS = 8000
_KEPT_SILENCE_S = 3  # the lines around one this long are kept
_MOST_REPEATS = 20  # of one line by one process in one start
_RECENT_LINES = 50

_OPENERS = frozenset({LineKind.BANNER, LineKind.ARGS, LineKind.ENGINE, LineKind.HEADLESS})
_SERVING = frozenset({LineKind.READY, LineKind.STATS, LineKind.GENERATING, LineKind.SERVED})
_ONLY_VLLM_SAYS = frozenset({LineKind.ENGINE, LineKind.HEADLESS, LineKind.READY, LineKind.STATS})
_ONLY_VLLMS_PROCESSES = ("APIServer", "EngineCore")
_BARS = frozenset({LineKind.WEIGHTS_BAR, LineKind.GRAPHS_BAR, LineKind.DEEP_GEMM_BAR, LineKind.GENERATING})
_ONCE = frozenset(
    {
        LineKind.CHANNEL,
        LineKind.COMMUNICATOR,
        LineKind.NO_RDMA,
        LineKind.UNTUNED,
        LineKind.GPU,
        LineKind.MOE,
        LineKind.NO_SYMMETRIC_MEMORY,
        LineKind.MARLIN,
        LineKind.NCCL_DEBUG,
        LineKind.FLASHINFER,
        LineKind.SERVED,
    }
)
_OF_A_REQUEST = ("Received request ", "Added request ", "Aborted request ")
_OTHER_ENGINE = re.compile("|".join(f"({pattern})" for pattern in OTHER_ENGINES.values()))
_CRASH_TIME = re.compile(r"\*\*\* SIG\w+ received at time=(\d{10}) ")


class UnreadableLog(VprofError):
    """A log that would be misread: an error where the user named it, and a warning in a folder that holds more."""


def looks_like_log(head: str) -> bool:
    """Whether a line is a record of vLLM's JSON formatter, or has its stamp other than in a string or a quoted cell."""
    lines = head.splitlines()
    stamps = map(VLLM_STAMP.search, lines)
    return any(stamp and '"' not in stamp.string[: stamp.start()] for stamp in stamps) or any(
        map(is_json_record, lines)
    )


def read_log(source: Source) -> Log:
    with source.open_text() as file:
        cast(io.TextIOWrapper, file).reconfigure(newline="")
        reader = _read(_numbered(iter(partial(file.readline, _LONGEST_LINE), ""), source), source.label)
    log = reader.finish()
    if reader.other_engine:
        raise UnreadableLog(f"{source.label}: this is {reader.other_engine}'s log, and only vLLM's are read.")
    if log and reader.is_reversed:
        raise UnreadableLog(
            f"{source.label}: is reversed, with its newest line first. Save it oldest first, or turn it round: "
            f"tac {shlex.quote(source.label)} | vprof summarize -"
        )
    return log


def parse_log(lines: Iterable[str], label: str) -> Log:
    pieces = ((number, piece) for number, line in enumerate(lines, 1) for piece in line.split("\r"))
    return _read(((number, piece[:_LONGEST_LINE]) for number, piece in pieces), label).finish()


def _numbered(pieces: Iterable[str], source: Source) -> Iterator[tuple[int, str]]:
    number, size = 1, 0
    line_ends = "\n" if b"\n" in source.head() else "\r\n"  # beside newlines, a carriage return redraws a progress bar
    for count, piece in enumerate(pieces):
        size += len(piece)
        if size > MOST_CHARACTERS or count > MOST_LINES:
            raise source.error(
                f"is over the limit of {MOST_CHARACTERS >> 30} GB or {MOST_LINES:,} lines for a log. Give a part of it."
            )
        yield number, piece
        number += piece[-1] in line_ends


def _read(lines: Iterable[tuple[int, str]], label: str) -> "_Reader":
    reader = _Reader(label)
    count_request, clock = reader.requests.add_access_line, reader.clock
    for number, text in plain_lines(lines):
        if " HTTP/" not in text or not count_request(number, clock.now_s, text):
            reader.add(number, text)
    return reader


@lru_cache(maxsize=4096)
def _understood(message: str) -> tuple[LineKind, str, Mapping[str, str]]:
    """Kind, text and values. The cache also lets repeated lines share their memory."""
    text = redact(message[: 2 * _LONGEST_SETTINGS])[:_LONGEST_SETTINGS]
    kind, values = recognise(text)
    return kind, text if kind in _OPENERS else shortened(text, _LONGEST_TEXT), values


class _Reader:
    def __init__(self, label: str) -> None:
        self.label = label
        self.clock = Clock()
        self.from_vllm = False
        self.kept: list[Line] = []
        self.repeats: Counter[object] = Counter()
        self.serving = False
        self.recent: deque[Line] = deque(maxlen=_RECENT_LINES)  # while serving: what may begin the next start
        self.latest: dict[object, tuple[float, Line | None]] = {}  # by writer: when it last wrote, and what, if unkept
        self.bars: dict[LineKind, Line] = {}  # the latest redraw of each progress bar
        self.errors = ErrorReader(self._line, self._keep_rare)
        self.requests = Tallies(label)
        self.direction = Direction()
        self.surely_vllm = False
        self.vllm_services: set[str] = set()
        self.other_engine: str | None = None
        self.periodic = StatsReader()

    @property
    def is_reversed(self) -> bool:
        return self.direction.is_reversed(self.errors.upright_tracebacks, self.errors.upturned_tracebacks)

    def add(self, number: int, text: str) -> None:
        parts = take_apart(text)
        self._note_engine(text, parts)
        if parts.quoted:  # of no use to a timeline, but it may be the error that the writer asks about
            self.errors.add(number, parts)
        elif not self._is_another_containers_exit(parts):
            self._add_parts(number, self._timed(parts), text)

    def _note_engine(self, text: str, parts: Parts) -> None:
        if self.surely_vllm:
            return
        if parts.process.startswith(_ONLY_VLLMS_PROCESSES):
            self.surely_vllm, self.other_engine = True, None
        elif not self.other_engine and (other := _OTHER_ENGINE.search(text, 0, 1000)):
            self.other_engine = list(OTHER_ENGINES)[(other.lastindex or 1) - 1]

    def _is_another_containers_exit(self, parts: Parts) -> bool:
        if parts.level:
            self.vllm_services.add(parts.service)
            return False
        container = CONTAINER_EXIT.match(parts.message)
        return container is not None and container[1] not in self.vllm_services and "vllm" not in container[1]

    def _timed(self, parts: Parts) -> Parts:
        if parts.stamp:
            self.clock.set(parts)
            self.direction.see_time((parts.service, parts.node, parts.pid), self.clock.now_s or 0)
        elif (crash := _CRASH_TIME.match(parts.message)) and self.clock.set_from_epoch(int(crash[1])):
            return parts._replace(stamp=crash[1])
        return parts

    def _add_parts(self, number: int, parts: Parts, text: str) -> None:
        message = parts.message
        self.from_vllm |= bool(parts.level)
        if not parts.level and "NCCL INFO " in text:
            self._add_wording(self._line(number, parts, LineKind.NCCL_DEBUG, "NCCL INFO"))
        if self.periodic.add(number, parts, self.clock.now_s):
            line = self._line(number, parts, LineKind.STATS, message)
            self._note_vllm(line)
            if self.serving:
                self.recent.append(line)
            else:
                self._keep_unread(line)
                self.serving = True
            if ", Preemptions: " in message:
                self._keep_rare(line._replace(kind=LineKind.PREEMPTED, text="Preemptions"))
        elif message.startswith(_OF_A_REQUEST):  # the rest of such a line is somebody's prompt
            self._add_wording(self._line(number, parts, LineKind.SERVED, "a request"))
        elif self.errors.add(number, parts):
            pass
        elif is_wording(message):
            line = self._line(number, parts, *_understood(message))
            # A launcher, too, says that it is starting vLLM's server.
            if line.kind is not LineKind.READY or parts.level or VLLM_PROCESSES.match(parts.process) or "vllm." in text:
                self._add_wording(line)
        elif parts.level:
            self._add_neighbour(self._line(number, parts, LineKind.OTHER, message))

    def finish(self) -> Log:
        self._flush()
        if pasted := with_reasons_as_errors(self.kept):
            self.kept, self.from_vllm = pasted, True
        answered = any(line.kind is LineKind.REQUESTS and line.process for line in self.kept)
        from_vllm = (self.from_vllm or self.errors.from_vllm or answered) and not self.other_engine
        lines = tuple(sorted(self.kept, key=lambda line: line.number))
        return Log(self.label, lines, self.periodic.stats.frame(), from_vllm, self.periodic.iterations.frame())

    def _line(
        self, number: int, parts: Parts, kind: LineKind, text: str, values: Mapping[str, str] = NO_VALUES
    ) -> Line:
        service, node, process, pid, _, stamp, _, _ = parts
        return Line(self.label, number, self.clock.now_s, bool(stamp), service, node, process, pid, kind, text, values)

    def _note_vllm(self, line: Line) -> None:
        self.from_vllm |= line.kind not in NOT_ONLY_VLLM
        if line.kind in _ONLY_VLLM_SAYS:  # a file that holds both engines' runs is read for vLLM's
            self.surely_vllm, self.other_engine = True, None

    def _add_wording(self, line: Line) -> None:
        self._note_vllm(line)
        if line.kind in _OPENERS:
            self._flush()
            self.repeats.clear()
            self.serving = False
        elif line.kind in MILESTONES and line.stamped:
            self.errors.note_progress()
        elif line.kind is LineKind.DIED:  # requests that fail from now on fail because of that
            self._keep_requests()
        elif line.kind is LineKind.REQUEST_FAILED:
            by_the_frontend, route = names_the_frontend(line.process), line.values.get("stream", "")
            self.requests.add(line.number, line.time_s, Alike(line.service, by_the_frontend, "", route, ""))
        if line.kind in _BARS or line.kind is LineKind.PREEMPTED:  # the latest gives the count
            finished = self.bars.get(line.kind)
            if finished and finished.values.get("percent") == "100" and line.values.get("percent") != "100":
                self._keep(finished)
            self.bars[line.kind] = line
        elif line.kind in _ONCE:
            like = (line.kind, line.service, line.node, *line.values.values())
            self.repeats[like] += 1
            if self.repeats[like] == 1:
                self._keep(line)
        else:
            self._note_writer(line, None)
            self._keep_rare(line)
        self.serving |= line.kind in _SERVING

    def _add_neighbour(self, line: Line) -> None:
        if self.serving:
            self.recent.append(line)
        elif self._note_writer(line, line):
            self._note_writer(line, None)
            self._keep_unread(line)

    def _note_writer(self, line: Line, unkept: Line | None) -> bool:
        """Says whether the line is its writer's first or ends a silence, and keeps the line before that silence."""
        if not line.stamped or line.time_s is None:
            return False
        writer = (line.service, line.node, line.pid)
        then_s, before = self.latest.get(writer, (-math.inf, None))
        self.latest[writer] = line.time_s, unkept
        silent = abs(line.time_s - then_s) >= _KEPT_SILENCE_S
        if silent and before:
            self._keep_unread(before)
        return silent

    def _keep_requests(self) -> None:
        for line in self.requests.take():
            self._keep(line)

    def _flush(self) -> None:
        self.errors.flush(starting=not self.serving)
        self._keep_requests()
        for line in (*self.recent, *(line for _, line in self.latest.values() if line)):
            self._keep_unread(line)
        for line in self.bars.values():
            self._keep(line)
        for held in (self.recent, self.latest, self.bars):
            held.clear()

    def _keep_unread(self, line: Line) -> None:
        self._keep(line._replace(text=_understood(line.text)[1]))

    def _keep_rare(self, line: Line) -> None:
        key = (line.service, line.node, line.pid, line.text[:100])
        self.repeats[key] += 1
        if self.repeats[key] <= _MOST_REPEATS or line.kind in (LineKind.JIT_BEGINS, LineKind.JIT_ENDS):
            self._keep(line)

    def _keep(self, line: Line) -> None:
        self.kept.append(line)
        if len(self.kept) > MOST_KEPT_LINES:
            raise VprofError(
                f"{self.label}: is over the limit of {MOST_KEPT_LINES:,} lines about starts and errors. "
                "Give a part of it."
            )

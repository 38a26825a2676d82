"""A vLLM log, read as a stream. Only recognised lines, and those on either side of a silence, are kept."""

import io
import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import cast

import numpy as np
import pandas as pd

from vprof.catalog.failures import CLIENT_ERRORS, NATIVE_ERRORS, SIDE_EFFECTS, WRAPPERS, known_failure
from vprof.catalog.log_lines import FUNCTIONS, NOT_ONLY_VLLM, NUMBER, VLLM_PROCESSES
from vprof.errors import VprofError
from vprof.phrases import shortened
from vprof.readers.log_line import NO_VALUES, VLLM_STAMP, Clock, Parts, is_wording, recognise, take_apart
from vprof.readers.source import Source
from vprof.redact import redact
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import STATS, Line, Log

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
_SERVING = frozenset({LineKind.READY, LineKind.STATS, LineKind.GENERATING})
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
    }
)
_SAID_BELOW = ("Value error, ", "Assertion failed, ")  # pydantic, which checks vLLM's settings, gives its reason so
_VLLM_PROCESS = re.compile(VLLM_PROCESSES)
_FRAME = re.compile(r'File "(?P<path>[^"]{1,500})", line \d+,? in (?P<function>\w+)?')
_REMOTE_CALL = re.compile(r"""(?:collective_rpc\(|_run_workers\(|executing method )["'](\w+)|RPC call to (\w+)""")
_EXCEPTION = re.compile(
    r"(?:\w{1,60}\.){0,8}(?:(?:[A-Z]\w{0,60})?(?:Error|Exception)"
    r"|KeyboardInterrupt|BackendCompilerFailed|Unsupported|OutOfResources|(?:Read|Connect)Timeout)"
    r"(?:\(\w{1,60}\))?(?::|$)"
)
_STATS = re.compile(
    rf"(?:Engine (\d{{1,6}}): |\d+ Engines Aggregated: )?Avg prompt throughput: ({NUMBER}) tokens/s, "
    rf"Avg generation throughput: ({NUMBER}) tokens/s.{{0,80}}?Running: (\d{{1,9}}) reqs"
    rf"(?:.{{0,80}}?(?:Waiting|Pending): (\d{{1,9}}) reqs)?(?:.{{0,160}}?KV cache usage: ({NUMBER})%)?"
)
_SPECULATION = re.compile(rf"Mean acceptance length: ({NUMBER}),(?:.{{0,200}}?Drafted: (\d{{1,12}}) tokens)?")


def looks_like_log(head: str) -> bool:
    """Whether a line has vLLM's stamp, other than inside a JSON string or a quoted cell."""
    stamps = map(VLLM_STAMP.search, head.splitlines())
    return any(stamp and '"' not in stamp.string[: stamp.start()] for stamp in stamps)


def read_log(source: Source) -> Log:
    with source.open_text() as file:
        cast(io.TextIOWrapper, file).reconfigure(newline="")
        return _read(_numbered(iter(partial(file.readline, _LONGEST_LINE), ""), source), source.label)


def parse_log(lines: Iterable[str], label: str) -> Log:
    pieces = ((number, piece) for number, line in enumerate(lines, 1) for piece in line.split("\r"))
    return _read(((number, piece[:_LONGEST_LINE]) for number, piece in pieces), label)


def _numbered(pieces: Iterable[str], source: Source) -> Iterator[tuple[int, str]]:
    number, size = 1, 0
    for count, piece in enumerate(pieces):
        size += len(piece)
        if size > MOST_CHARACTERS or count > MOST_LINES:
            raise source.error(
                f"is over the limit of {MOST_CHARACTERS >> 30} GB or {MOST_LINES:,} lines for a log. Give a part of it."
            )
        yield number, piece
        number += piece[-1] == "\n"


def _read(lines: Iterable[tuple[int, str]], label: str) -> Log:
    reader = _Reader(label)
    for number, text in lines:
        # Most of a busy server's log is uvicorn's line for each request.
        if len(text) > 2 and not (" HTTP/1.1" in text and "INFO" in text and ".py:" not in text):
            reader.add(number, take_apart(text))
    return reader.finish()


@lru_cache(maxsize=4096)
def _understood(message: str) -> tuple[LineKind, str, Mapping[str, str]]:
    """Kind, text and values. The cache also lets repeated lines share their memory."""
    text = redact(message[:_LONGEST_SETTINGS])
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
        self.through_vllm: dict[object, bool] = {}  # by writer: whether its open traceback has a frame of vLLM's
        self.services: dict[str, int] = {}
        self.stats = {name: array("f" if dtype == "float32" else "d") for name, dtype in STATS.items()}

    def add(self, number: int, parts: Parts) -> None:
        message = parts.message
        self.from_vllm |= bool(parts.level)
        if parts.stamp:
            self.clock.set(parts.stamp)
        if self._add_stats(number, parts):
            line = self._line(number, parts, LineKind.STATS, message)
            self.from_vllm = True
            if self.serving:
                self.recent.append(line)
            else:
                self._keep_unread(line)
                self.serving = True
            if ", Preemptions: " in message:
                self._keep_rare(line._replace(kind=LineKind.PREEMPTED, text="Preemptions"))
        elif self._add_traceback(number, parts):
            pass
        elif is_wording(message):
            self._add_wording(self._line(number, parts, *_understood(message)))
        elif parts.level:
            self._add_neighbour(self._line(number, parts, LineKind.OTHER, message))

    def finish(self) -> Log:
        self._flush()
        columns = {name: np.asarray(column) for name, column in self.stats.items()}
        services = pd.Categorical.from_codes(columns["service"].astype("int32"), list(self.services))
        stats = pd.DataFrame(columns | {"service": services, "number": columns["number"].astype("int64")}, copy=False)
        return Log(self.label, tuple(sorted(self.kept, key=lambda line: line.number)), stats, self.from_vllm)

    def _line(
        self, number: int, parts: Parts, kind: LineKind, text: str, values: Mapping[str, str] = NO_VALUES
    ) -> Line:
        service, node, process, pid, _, stamp, _ = parts
        return Line(self.label, number, self.clock.now_s, bool(stamp), service, node, process, pid, kind, text, values)

    def _add_stats(self, number: int, parts: Parts) -> bool:
        figures: tuple[str | None, ...]
        if match := _STATS.match(parts.message):
            figures = (match[1] or "0", *match.groups()[1:], None, None)
        elif parts.message.startswith("SpecDecoding") and (match := _SPECULATION.search(parts.message, 0, 600)):
            figures = (*[None] * 6, *match.groups())
        else:
            return False
        service = self.services.setdefault(parts.service, len(self.services))
        row = (number, service, self.clock.now_s if parts.stamp else None, *figures)
        for column, value in zip(self.stats.values(), row, strict=True):
            column.append(math.nan if value is None else float(value))
        return True

    def _add_traceback(self, number: int, parts: Parts) -> bool:
        """Keeps exceptions, and the frames that tell a phase. Those logged as warnings were survived."""
        message, writer = parts.message, (parts.service, parts.pid)
        if parts.level in ("WARNING", "INFO", "DEBUG"):
            return False
        if frame := _FRAME.match(message):
            in_vllm = "/vllm/" in frame["path"]
            self.through_vllm[writer] = in_vllm or self.through_vllm.get(writer, False)
            if in_vllm:
                self._add_frame(number, parts, frame["function"])
            return True
        if call := _REMOTE_CALL.search(message, 0, 100):
            self._add_frame(number, parts, call[1] or call[2])
        if message.startswith("@") and message.endswith("GraphLaunch"):
            self._keep_rare(self._line(number, parts, LineKind.IN_GRAPH_LAUNCH, message.rpartition(" ")[2][:40]))
        if message.startswith(_SAID_BELOW) and self.kept and "validation error" in (above := self.kept[-1]).text:
            text = f"{above.text.partition(': ')[0]}: {message.partition(', ')[2].partition(' [type=')[0]}"
            self.kept[-1] = above._replace(text=_understood(text)[1])
        if not (_EXCEPTION.match(message) or NATIVE_ERRORS.match(message)):
            return False
        text = _understood(message)[1]
        through_vllm = self.through_vllm.pop(writer, None)
        if parts.level or through_vllm or _VLLM_PROCESS.match(parts.process):
            ours = not CLIENT_ERRORS.search(text)
            self.from_vllm |= ours
        else:  # with no sign of its writer: another service's, unless it is a known one pasted without its frames
            failure = known_failure(text)
            ours = through_vllm is None and bool(failure or WRAPPERS.search(text)) and not SIDE_EFFECTS.search(text)
            self.from_vllm |= ours and not (failure and failure.id in ("interrupted", "disk-full", "port-in-use"))
        if ours:
            self._keep_rare(self._line(number, parts, LineKind.ERROR, text))
        return True

    def _add_frame(self, number: int, parts: Parts, function: str | None) -> None:
        if function in FUNCTIONS:
            self._keep_rare(self._line(number, parts, LineKind.FRAME, function))

    def _add_wording(self, line: Line) -> None:
        self.from_vllm |= line.kind not in NOT_ONLY_VLLM
        if line.kind in _OPENERS:
            self._flush()
            self.repeats.clear()
            self.serving = False
        if line.kind in _BARS:
            finished = self.bars.get(line.kind)
            if finished and finished.values.get("percent") == "100" and line.values.get("percent") != "100":
                self._keep(finished)
            self.bars[line.kind] = line
        elif line.kind in _ONCE:
            key = (line.kind, line.service, line.node, *line.values.values())
            self.repeats[key] += 1
            if self.repeats[key] == 1:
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

    def _flush(self) -> None:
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

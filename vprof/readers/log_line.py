"""One line of a log, taken apart: who wrote it, when, and what it says."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

from vprof.catalog.log_lines import WORDINGS
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import DAY_S, YEAR_S, clock_s

_COLOUR = re.compile(r"(?:\x1b|\^\[|\x23033|\\u001b|\\x1b|\ufffd)\[[0-9;]{0,20}[A-Za-z]|\[[0-9;]{1,8}m")
_COLOUR_CODE = re.compile(r"\[[0-9;]{1,8}m")  # quick to look for, and left behind where a paste loses the escape
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\xa0", "''\"\" ", "\0\ufeff")
_TIME = r"(?:0[1-9]|1[0-2])-[0-3]\d \d\d:\d\d:\d\d"
VLLM_STAMP = re.compile(
    rf"(DEBUG|INFO|WARNING|ERROR|CRITICAL) (?:\d{{4}}-)?({_TIME})(?:[.,]\d+)? \[?[\w./-]{{1,200}}:\d+\] ?"
)
_OTHER_STAMP = re.compile(rf"-({_TIME})")
_PROCESS = re.compile(r"\(([A-Za-z][\w .=:-]{0,60}?) pid=(\d{1,9})(?:, ip=([\w.:]{1,45}))?\) ?")
_NCCL = re.compile(r"([\w.-]{1,64}):(\d{1,9}):\d+ \[\d+\] $")
_COLLECTOR = re.compile(
    r"(?:> ?){0,4}"  # a forum's quotation
    r"(?:\[pod/([\w.-]{1,253})/[\w.-]+\] "  # kubectl logs --prefix
    r"|([A-Za-z][\w.-]{0,100}) +\| "  # docker compose
    r"|(?:[A-Z][a-z]{2} [ \d]\d [\d:.]{8,15}|\d{4}-[\d-]{5}T\S{8,30}) ([\w.-]{1,64}) [\w.@-]{1,64}\[\d+\]: "  # journald
    r"| {0,3}\d{1,4}: )?"  # srun --label
    r"(?:\d{4}-[\d-]{5}T\S{8,30} (?:std(?:out|err) [FP] )?)?"  # docker logs -t, and Kubernetes' files
)
_TAG = re.compile(r"\[rank\d+\]: ?|\[[a-z_]{1,30}\] (?=Dynamo|Compil|Directly|Starting|torch\.|saved|Initial|Using)")
_LONGEST_PREFIX = 600

_UNNAMED = [re.sub(r"\(\?P<\w+>", "(?:", pattern) for _, pattern in WORDINGS]
# Only wordings that begin with fixed text can be looked for, quickly, behind a prefix of unknown form.
_OPEN_ENDED = re.compile(r"(?:\(\?:)?(?:[./]|\[[^A-Z]|\\[Sw])")
NO_VALUES: Mapping[str, str] = {}


# These three are slow to compile, and most commands need none or one of them.
@cache
def _each_wording() -> list[tuple[LineKind, re.Pattern[str]]]:
    return [(kind, re.compile(pattern)) for kind, pattern in WORDINGS]


@cache
def _any_wording() -> re.Pattern[str]:
    return re.compile("|".join(_UNNAMED))


@cache
def _wording_inside() -> re.Pattern[str]:
    return re.compile(f" (?={'|'.join(pattern for pattern in _UNNAMED if not _OPEN_ENDED.match(pattern))})")


class Parts(NamedTuple):
    service: str
    node: str
    process: str
    pid: int | None
    level: str  # "" unless the line has vLLM's own stamp
    stamp: str  # "MM-DD HH:MM:SS" or ""
    message: str


def take_apart(text: str) -> Parts:
    if text.startswith('{"log":'):  # Docker's own files
        with suppress(ValueError, RecursionError):
            text = str(json.loads(text)["log"]).rstrip().rpartition("\r")[2].encode(errors="replace").decode()
    if "\x1b" in text or _COLOUR_CODE.search(text):
        text = _COLOUR.sub("", text)
    if not text.isascii() or "\0" in text:
        text = text.translate(_TYPOGRAPHY)
    service = ""
    if (collector := _COLLECTOR.match(text)) and collector.end():
        service = collector[1] or collector[2] or collector[3] or ""
        text = text[collector.end() :]

    # Another process's unfinished line, such as a progress bar, may stand before the prefixes.
    if stamp := VLLM_STAMP.search(text):
        before = text[max(stamp.start() - _LONGEST_PREFIX, 0) : stamp.start()]
        return Parts(service, *_writer(before), stamp[1], stamp[2], _untagged(text[stamp.end() :]))
    if (stamp := _OTHER_STAMP.search(text, 0, _LONGEST_PREFIX)) and (
        wording := _wording_inside().search(text, stamp.end(), stamp.end() + _LONGEST_PREFIX)
    ):
        return Parts(service, *_writer(text[: stamp.start()]), "", stamp[1], text[wording.end() :].strip())
    before, nccl, message = text.partition("NCCL INFO ")
    if nccl and (writer := _NCCL.match(before[before.rfind(" ", 0, before.rfind(" [")) + 1 :])):
        node, process, pid = _writer(before[-_LONGEST_PREFIX:])
        return Parts(service, node, process, pid or int(writer[2]), "", "", f"{message.strip()} on {writer[1]}")
    text = text.lstrip()
    end = 0
    while prefix := _PROCESS.match(text, end):
        end = prefix.end()
    return Parts(service, *_writer(text[: min(end, _LONGEST_PREFIX)]), "", "", _untagged(text[end:]))


def _untagged(message: str) -> str:
    message = message.strip()
    tag = _TAG.match(message)
    return message[tag.end() :].lstrip() if tag else message


@lru_cache(maxsize=4096)
def _writer(prefixes: str) -> tuple[str, str, int | None]:
    """Ray's prefixes nest: the innermost names the process, and any of them the node."""
    found = _PROCESS.findall(prefixes)
    if not found:
        return "", "", None
    return next((node for _, _, node in found if node), ""), found[-1][0], int(found[-1][1])


def is_wording(message: str) -> bool:
    return _any_wording().match(message) is not None


def recognise(message: str) -> tuple[LineKind, Mapping[str, str]]:
    for kind, pattern in _each_wording():
        if match := pattern.match(message):
            return kind, {name: value for name, value in match.groupdict().items() if value is not None}
    return LineKind.OTHER, NO_VALUES


class Clock:
    """Turns stamps with no year into seconds that run on through New Year and 29 February."""

    def __init__(self) -> None:
        self.now_s: float | None = None
        self._stamp = ""
        self._leap = False

    def set(self, stamp: str) -> None:
        if stamp == self._stamp:
            return
        self._stamp = stamp
        month, day = int(stamp[:2]), int(stamp[3:5])
        self._leap |= (month, day) == (2, 29)
        time_s = clock_s(month, day, int(stamp[6:8]), int(stamp[9:11]), int(stamp[12:]))
        if self._leap and month > 2:
            time_s += DAY_S
        if self.now_s is not None:
            time_s += round((self.now_s - time_s) / YEAR_S) * YEAR_S
        self.now_s = float(time_s)

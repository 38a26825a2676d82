"""Which rank, on which node, wrote a line."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from vprof.log.starts import StartLog
from vprof.tables.line_kinds import LineKind
from vprof.tables.log import Line

NCCL_LINES = (LineKind.COMMUNICATOR, LineKind.CHANNEL, LineKind.NO_RDMA)
_RANK_IN_NAME = re.compile(r"[A-Za-z]+(?:[ _-](?:rank=|TP|PP))(\d{1,6})(?:_EP\d+)?")


class Writer(NamedTuple):
    process: str
    rank: int | None
    node: str | None
    pid: int | None

    def __str__(self) -> str:
        name = self.process if self.rank is None else f"rank {self.rank}"
        return f"{name} on {self.node}" if self.node else name


class Writers:
    def __init__(self, start_log: StartLog) -> None:
        # A worker renames itself as it starts, so its last name is the fullest.
        self._lines = {self._key(line): line for line in start_log.lines if line.process or line.pid is None}
        self._ranks = self._find_ranks(start_log)
        self._hosts = {_place(line): nccl_host(line) for line in start_log.lines_of(*NCCL_LINES)}
        places = {
            _place(line)
            for line in start_log.lines_of(LineKind.JOINING, LineKind.JOINED, LineKind.LOADED, LineKind.WEIGHTS_READ)
        }
        self._spread = len(places) > 1

    def of(self, line: Line) -> Writer:
        key = self._key(line)
        place = _place(line)
        fallback = line.node or line.service or (line.log if len({key[0] for key in self._lines}) > 1 else None)
        node = self._hosts.get(place) or fallback if self._spread else None
        return Writer(self._lines.get(key, line).process or "main process", self._ranks.get(key), node, line.pid)

    @staticmethod
    def _key(line: Line) -> tuple[str, str, str, int | None]:
        return (*_place(line), line.pid)

    def _find_ranks(self, start_log: StartLog) -> dict[Hashable, int]:
        named = {key: match for key, line in self._lines.items() if (match := _RANK_IN_NAME.fullmatch(line.process))}
        # Under data parallelism several workers share a name, which is then no rank.
        uses = Counter(match[1] for match in named.values())
        ranks: dict[Hashable, int] = {key: int(match[1]) for key, match in named.items() if uses[match[1]] == 1}
        for kind in (LineKind.JOINING, LineKind.JOINED):
            said: dict[Hashable, set[int]] = defaultdict(set)
            for line in start_log.lines_of(kind):
                said[self._key(line)].add(int(line.values["rank"]))
            claims = Counter(rank for found in said.values() for rank in found)
            ranks |= {key: min(found) for key, found in said.items() if len(found) == 1 and claims[min(found)] == 1}
        return ranks


def nccl_host(line: Line) -> str:
    """Each of `NCCL_LINES` ends with the host that wrote it."""
    return line.text.rpartition(" on ")[2]


def _place(line: Line) -> tuple[str, str, str]:
    return line.log, line.service, line.node

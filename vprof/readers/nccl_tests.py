"""The output of NVIDIA's nccl-tests, such as `all_reduce_perf`."""

import math
import re
from dataclasses import dataclass, field

import pandas as pd

from vprof.readers.source import Source
from vprof.tables.link_test import LINK_SIZES, LinkTest

_LIMIT_BYTES = 64 << 20
_OPERATIONS = {
    "all_reduce": "all_reduce",
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
}
_PROGRAM = re.compile(r"\b(\w{1,20})_perf(?:_mpi)?\b")
_DEVICE = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+0\s+)?Pid(?:\s+\d+\s+on\s+(\S+))?")
_LAUNCHER_PREFIX = re.compile(r"\[\d+,\d+\]<stdout>:|\s*\d+: ")  # mpirun --tag-output, srun --label


@dataclass
class _Test:
    operation: str = "unknown"
    ranks: set[str] = field(default_factory=set)
    columns: list[str] = field(default_factory=list)
    rows: list[tuple[int, float, float, float]] = field(default_factory=list)  # bytes, time, algbw, busbw
    reduces: bool = False


def looks_like_nccl_tests(head: str) -> bool:
    return any(_columns(line) for line in head.splitlines())


def read_nccl_tests(source: Source) -> LinkTest:
    tests, hosts = [_Test()], set()
    for whole_line in source.read_text(_LIMIT_BYTES, "nccl-tests output").splitlines():
        prefix = _LAUNCHER_PREFIX.match(whole_line)
        line = whole_line[prefix.end() if prefix else 0 :].strip()
        program = None if "NCCL INFO" in line or "concluded" in line else _PROGRAM.search(line)
        device, columns = _DEVICE.match(line), _columns(line)
        if (program or device or columns) and tests[-1].rows:
            tests.append(_Test())
        if program:
            tests[-1].operation = _OPERATIONS.get(program[1], "unknown")
        elif device:
            tests[-1].ranks.add(device[1])
            hosts.add(device[2])
        elif columns:
            tests[-1].columns = columns
        elif tests[-1].columns:
            _add_row(tests[-1], line.split())
    rows = [row for test in tests for row in _sizes(test)]
    if not rows:
        raise source.error("this nccl-tests run measured no size. Look in it for an error, and run it again.")
    sizes = pd.DataFrame(rows, columns=list(LINK_SIZES)).astype(LINK_SIZES)
    return LinkTest(source.label, sizes, len(hosts - {None}) or None)


def _columns(line: str) -> list[str]:
    if "busbw" not in line:
        return []
    words = line.partition("#")[2].replace("cputime", "time").split()
    return words if words[:2] == ["size", "count"] and {"time", "algbw", "busbw"} <= set(words) else []


def _add_row(test: _Test, cells: list[str]) -> None:
    """NCCL's own log lines fall between the rows, and break into some: those are passed over."""
    try:
        size = int(cells[0])
        time_us, algbw, busbw = (float(cells[test.columns.index(name)]) for name in ("time", "algbw", "busbw"))
    except (ValueError, IndexError):
        return
    if 0 < size < 1 << 60 and 0 < time_us < math.inf and len(cells) > test.columns.index("busbw") + 1:
        test.rows.append((size, time_us, algbw, busbw))
        test.reduces = "sum" in cells and ("root" not in test.columns or "-1" in cells)


def _sizes(test: _Test) -> list[tuple[str, int | None, int, float, float]]:
    if not test.rows:
        return []
    ranks = len(test.ranks) or None
    # Bandwidth is printed to two decimals, which is 0.00 for the small sizes that decoding sends. The bus factor is
    # the same at every size, so take it from the fastest.
    _, _, algbw, busbw = max(test.rows, key=lambda row: row[2])
    factor = busbw / algbw if algbw > 0 else math.nan
    operation = test.operation
    if ranks and ranks > 1:
        share = (ranks - 1) / ranks
        # Older versions do not print the test's name.
        if operation == "unknown" and test.reduces and not math.isnan(factor):
            operation = "all_reduce" if factor > 1.5 * share else "reduce_scatter"
        factors = {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share, "all_to_all": share}
        factor = factors.get(operation, factor)
    return [(operation, ranks, size, time_us, factor * size / time_us / 1000) for size, time_us, _, _ in test.rows]

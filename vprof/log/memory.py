"""What a log says of the GPU's memory."""

import re
from dataclasses import dataclass

from vprof.log.arguments import Arguments, count
from vprof.log.starts import StartLog
from vprof.tables.line_kinds import LineKind

_CACHE_GIB = re.compile(r"(?:Available KV cache memory: |kv_cache_size=|KV Cache is |reserved )(\d{1,5}\.?\d*) ?GiB")


@dataclass(frozen=True)
class LoggedMemory:
    cache_gib: float | None  # that vLLM gave the KV cache, on the rank that had least
    utilization: float | None  # --gpu-memory-utilization
    max_model_len: int | None


def logged_memory(start_log: StartLog) -> LoggedMemory:
    given = Arguments(start_log).given
    found = (_CACHE_GIB.search(line.text) for line in start_log.lines_of(LineKind.KV_MEMORY))
    utilization = given.get("gpu_memory_utilization", "")
    return LoggedMemory(
        min((float(match[1]) for match in found if match), default=None),
        float(utilization) if re.fullmatch(r"0\.\d+|1\.0", utilization) else None,
        count(given.get("max_seq_len")) or count(given.get("max_model_len")),
    )

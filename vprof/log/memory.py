"""What a log says of the GPU's memory."""

import re
from dataclasses import dataclass

from vprof.log.arguments import Arguments, count
from vprof.log.starts import StartLog
from vprof.tables.line_kinds import LineKind

_CACHE_GIB = re.compile(r"(?:Available KV cache memory: |kv_cache_size=|KV Cache is |reserved )(\d{1,5}\.?\d*) ?GiB")
# "KV cache size: N tokens" is not used: before about 0.20 it was several times too small for hybrid models.
_CONCURRENCY = re.compile(r"Maximum concurrency for [\d,]+ tokens per request: (\d{1,9}\.\d+)x")


@dataclass(frozen=True)
class LoggedMemory:
    cache_gib: float | None  # that vLLM gave the KV cache, on the rank that had least
    is_fixed: bool  # by --kv-cache-memory-bytes
    utilization: float | None  # --gpu-memory-utilization
    max_model_len: int | None
    longest_requests: float | None  # how many of that length the cache holds


def logged_memory(start_log: StartLog) -> LoggedMemory:
    arguments = Arguments(start_log)
    given = arguments.given
    utilization = given.get("gpu_memory_utilization", "")
    return LoggedMemory(
        _least(start_log, LineKind.KV_MEMORY, _CACHE_GIB),
        arguments.named("kv_cache_memory_bytes") is not None,
        float(utilization) if re.fullmatch(r"0\.\d+|1\.0", utilization) else None,
        count(given.get("max_seq_len")) or count(given.get("max_model_len")),
        _least(start_log, LineKind.KV_SIZED, _CONCURRENCY),
    )


def _least(start_log: StartLog, kind: LineKind, pattern: re.Pattern[str]) -> float | None:
    found = (pattern.search(line.text) for line in start_log.lines_of(kind))
    return min((float(match[1]) for match in found if match), default=0) or None

"""The JSON results of `vllm bench serve`, `throughput` and `latency`."""

from typing import Any

from vprof.readers.json_values import json_values
from vprof.readers.source import Source
from vprof.tables.bench import Bench

_LIMIT_BYTES = 256 << 20  # --save-detailed keeps every token's latency
_LARGEST_FIGURE = 1e15
_KEYS = {
    "serve": ("output_throughput", "completed"),
    "throughput": ("tokens_per_second", "elapsed_time", "num_requests"),
    "latency": ("avg_latency", "latencies"),
}


def looks_like_bench(head: str) -> bool:
    return head.lstrip().startswith(("{", "[")) and any(
        all(f'"{key}"' in head for key in keys) for keys in _KEYS.values()
    )


def read_bench(source: Source) -> Bench:
    values = json_values(source, source.read_text(_LIMIT_BYTES, "a benchmark result"))
    results = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if len(results) != 1:
        raise source.error(f"holds {len(results)} benchmark results. Save each to a file of its own.")
    result = results[0] if isinstance(results[0], dict) else {}

    def figure(key: str) -> float | None:
        return _figure(source, key, result.get(key))

    def needed(key: str) -> float:
        if (value := figure(key)) is None:
            raise source.error(f"the benchmark measured nothing: {key} is empty or 0. Check that its requests succeed.")
        return value

    if "output_throughput" in result:
        completed = needed("completed")
        concurrency, tpot_ms = figure("max_concurrency"), figure("median_tpot_ms") or figure("mean_tpot_ms")
        inputs, outputs = figure("total_input_tokens"), figure("total_output_tokens")
        return Bench(
            source.label,
            "serve",
            model=str(result["model_id"]) if result.get("model_id") else None,
            concurrency=int(concurrency) if concurrency else None,
            tokens_per_s=needed("output_throughput"),
            tokens_per_s_per_request=tpot_ms and 1000 / tpot_ms,
            total_tokens_per_s=figure("total_token_throughput"),
            input_tokens=inputs and inputs / completed,
            output_tokens=outputs and outputs / completed,
            median_itl_ms=figure("median_itl_ms"),
        )
    if "tokens_per_second" in result:
        return Bench(source.label, "throughput", total_tokens_per_s=needed("tokens_per_second"))
    if "avg_latency" in result:
        return Bench(source.label, "latency", latency_s=needed("avg_latency"))
    raise source.error("is not a result of vllm bench serve, throughput or latency.")


def _figure(source: Source, key: str, value: Any) -> float | None:
    """vLLM writes 0 for what it could not measure."""
    try:
        number = float(value or 0)
    except (TypeError, ValueError, OverflowError):
        number = -1
    if not 0 <= number <= _LARGEST_FIGURE:
        raise source.error(f"{key} should be a number from 0 up, not {value!r:.40}.")
    return number or None

"""A total rate that falls as requests are added, where it should rise or level off."""

from collections.abc import Iterator
from typing import NamedTuple

from vprof import thresholds
from vprof.finding import Finding
from vprof.loads.choice import are_of_several_servers, at_once, offered, sweeps_of
from vprof.loads.slow_windows import against_lighter_loads
from vprof.phrases import counted, figure
from vprof.run.loaded import LoadedRun
from vprof.tables.load import Load
from vprof.topics.requests.kv_cache import kv_cache_full


class _Fall(NamedTuple):
    where: str
    lighter_requests: int
    lighter_tokens_per_s: float
    requests: int
    tokens_per_s: float
    caution: str = ""


def throughput_collapse(run: LoadedRun) -> Finding | None:
    falls = [*_in_the_log(run), *_in_the_benchmarks(run)]
    if not (fall := min(falls, key=lambda fall: fall.tokens_per_s / fall.lighter_tokens_per_s, default=None)):
        return None
    before = f"{figure(fall.lighter_tokens_per_s)} tokens/s with {counted(fall.lighter_requests, 'request')}"
    after = f"{figure(fall.tokens_per_s)} with {fall.requests:,}"
    text = f"The total rate falls as requests are added: {fall.where}, from {before} to {after}.{fall.caution}"
    meanwhile = "Until then, this keeps the higher total, and makes the other requests wait:"
    evidence = {name: value for name, value in fall._asdict().items() if name not in ("where", "caution")}
    gain = 100 * (fall.lighter_tokens_per_s / fall.tokens_per_s - 1)
    fix = f"{_likely_cause(run, fall)}\n{meanwhile}\n  --max-num-seqs {fall.lighter_requests}"
    return Finding("throughput-collapse", "slow", text, fix, gain, evidence=evidence, gains_in_all=True)


def _in_the_log(run: LoadedRun) -> Iterator[_Fall]:
    if not (serving := run.log.serving) or not serving.steady_windows or run.log.main_failed:
        return
    windows = against_lighter_loads(serving.windows, thresholds.COLLAPSE_WINDOWS).query("steady")
    for requests, own in windows[windows["like_contexts"]].groupby("requests"):
        total, lighter = round(float(own["tokens_per_s"].median()), 2), own.iloc[0]
        is_usual = len(own) >= max(thresholds.COLLAPSE_WINDOWS, (windows["requests"] == requests).sum() / 2)
        if is_usual and 0 < total < thresholds.COLLAPSE * lighter["lighter_tokens_per_s"]:
            before = int(lighter["lighter_requests"]), round(float(lighter["lighter_tokens_per_s"]), 2)
            yield _Fall("in the log", *before, int(requests), total)


def _in_the_benchmarks(run: LoadedRun) -> Iterator[_Fall]:
    """Where the client set the rate of requests, or many failed, the total is not the server's doing."""
    loads = [
        load
        for load in run.measured
        if load.is_a_benchmark
        and offered(load)
        and not load.request_rate
        and (load.failed_share or 0) < thresholds.FAILING_SHARE
    ]
    for sweep in (sweep for sweep in sweeps_of(loads) if not are_of_several_servers(sweep)):
        for load in sweep:
            lighter = max((other for other in sweep if at_once(other) < at_once(load)), key=_total, default=None)
            if lighter and _has_fallen(lighter, load):
                caution = " That is if both files are of one server." * (lighter.label != load.label)
                where = f"in the benchmark ({load.name})" if load.name else "in the benchmark"
                yield _Fall(where, at_once(lighter), _total(lighter), at_once(load), _total(load), caution)


def _total(load: Load) -> float:
    return load.tokens_per_s or 0


def _has_fallen(lighter: Load, load: Load) -> bool:
    """llama-benchy's total counts the time in which the later prompts are read. Its best second does not."""
    if load.kind == "llama-benchy":
        best, lighter_best = load.peak_tokens_per_s, lighter.peak_tokens_per_s
        if not (best and lighter_best and best < thresholds.COLLAPSE * lighter_best):
            return False
    return _total(load) < thresholds.COLLAPSE * _total(lighter)


def _likely_cause(run: LoadedRun, fall: _Fall) -> str:
    deployment = run.deployment
    tokens_each = 1 + (deployment.draft_tokens or 0)
    largest_graph = max(deployment.capture_sizes or (0,))
    if deployment.quantization in ("gguf", "bitsandbytes"):
        return (
            f"The server runs with quantization={deployment.quantization}, which vLLM has not tuned for batches. "
            "Try the model in another format, such as FP8, AWQ or GPTQ."
        )
    if kv_cache_full(run):
        return "The KV cache is full, so requests are set aside and read again: see kv-cache-full."
    if fall.lighter_requests * tokens_each <= largest_graph < fall.requests * tokens_each:
        return (
            f"A step of {fall.requests * tokens_each:,} tokens is past the largest CUDA graph, of {largest_graph:,}. "
            "Add that size to cudagraph_capture_sizes in --compilation-config."
        )
    record = "record each load with vprof record, and find the kernel that grows with vprof diff."
    if deployment.may_draft:
        return f"Try it without speculation, which costs more in a larger batch. If that is not it, {record}"
    if run.log.serving:
        return f"The log does not show why, so {record}"
    return f"Add the server's log, which would show a full KV cache. If that is not it, {record}"

"""The headline: the rate that a streaming user got, from the input that gives it best."""

from dataclasses import dataclass, field

from vprof.result import NOT_IN_JSON
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.trace.unprofiled import Range

FROM_THE_FLAG, FROM_THE_TRACE = "--rate", "the trace"
FROM_A_BENCHMARK, FROM_THE_LOG = "the benchmark", "the log"


@dataclass(frozen=True)
class Rate:
    tokens_per_s_per_request: float | None
    tokens_per_s: float | None  # in all
    source: str
    # The trace's steps that it counts although they held prompts.
    prompt_steps: int = field(default=0, metadata=NOT_IN_JSON)


@once_per_run
def rate_of(run: LoadedRun) -> Rate | None:
    """The user's own figure, else the one that the budget explains, else a client's, else the server's."""
    return _from_the_flag(run) or _from_the_trace(run) or _from_a_benchmark(run) or _from_the_log(run)


def _from_the_flag(run: LoadedRun) -> Rate | None:
    if not (rate := run.given_rate):
        return None
    traced, deployment = _from_the_trace(run), run.deployment
    requests: float | None = deployment.batch and deployment.batch * (deployment.dp or 1)
    if traced and traced.tokens_per_s and traced.tokens_per_s_per_request:
        requests = traced.tokens_per_s / traced.tokens_per_s_per_request
    return Rate(rate, rate * requests if requests else None, FROM_THE_FLAG)


def _from_the_trace(run: LoadedRun) -> Rate | None:
    if not run.has_trace or not (streaming := run.trace.streaming):
        return None
    return Rate(streaming.tokens_per_s_per_request, streaming.tokens_per_s, FROM_THE_TRACE, streaming.prompt_steps)


def _from_a_benchmark(run: LoadedRun) -> Rate | None:
    """Of several loads, none is the headline."""
    benches = run.documents.benches
    if len(benches) != 1 or not (benches[0].tokens_per_s_per_request or benches[0].tokens_per_s):
        return None
    return Rate(benches[0].tokens_per_s_per_request, benches[0].tokens_per_s, FROM_A_BENCHMARK)


def _from_the_log(run: LoadedRun) -> Rate | None:
    """At the batch that it served longest. Each data-parallel engine logs its own tokens."""
    serving = run.log.serving
    if not serving or serving.by_batch.empty:
        return None
    usual = serving.by_batch.loc[serving.by_batch["windows"].idxmax()]
    generating = serving.windows.loc[serving.windows["tokens_per_s"] > 0, "engine"].value_counts(dropna=False)
    busy_engines = generating.sum() / generating.max()
    return Rate(float(usual["tokens_per_s_per_request"]), float(usual["tokens_per_s"] * busy_engines), FROM_THE_LOG)


def unprofiled_speedup(run: LoadedRun) -> Range | None:
    """How many times the traced rate the headline would be without the profiler."""
    phases = run.trace.headline_phases
    ranges = [(phase.unprofiled_step_ms, share) for phase, share in phases if phase.unprofiled_step_ms]
    if not ranges or len(ranges) < len(phases):
        return None
    least = sum(share * step.low / step.high for step, share in ranges)
    # Steps with prompts are launched piece by piece, so of them it is only known that they get no slower.
    likely = sum(share * (step.likely or step.high) / step.high for step, share in ranges)
    main = run.trace.main_phase
    has_likely = bool(main and main.unprofiled_step_ms and main.unprofiled_step_ms.likely)
    return Range(1.0, 1 / least, 1 / likely if has_likely else None)


def profilers_share(run: LoadedRun) -> float:
    """Of the traced time, where --rate shows how much faster the run is without it."""
    traced, speedup = _from_the_trace(run), unprofiled_speedup(run)
    if not (run.given_rate and speedup and traced and traced.tokens_per_s_per_request):
        return 0.0
    measured_speedup = run.given_rate / traced.tokens_per_s_per_request
    return 1 - 1 / min(max(measured_speedup, 1), speedup.high)

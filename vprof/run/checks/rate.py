"""Whether --rate is anywhere near what the other inputs measured."""

from collections.abc import Sequence

from vprof import thresholds
from vprof.loads.choice import batch_of
from vprof.log.run_log import RunLog
from vprof.phrases import figure
from vprof.run.checks.account import Account, Difference, Disagreement
from vprof.run.options import Options
from vprof.tables.load import Load
from vprof.trace.run_trace import RunTrace

_Measured = tuple[Account, float, float]  # the lowest and highest tokens/s per request that an input allows


def rate_disagreement(
    options: Options, trace: RunTrace, trace_label: str, log: RunLog, loads: Sequence[Load]
) -> Disagreement | None:
    if not (rate := options.rate):
        return None
    measured = [*_traced(trace, trace_label), *_logged(log, options.batch), *_of_loads(loads, options.batch)]
    if not measured or any(_allows(*each, rate) for each in measured):
        return None
    account, low, high = measured[0]
    span = " to ".join(dict.fromkeys((figure(low), figure(high))))
    difference = Difference("a request gets", f"{rate:g} tokens/s", span)
    return Disagreement(Account("flag", f"--rate {rate:g}"), account, (difference,))


def _allows(account: Account, low: float, high: float, rate: float) -> bool:
    """A trace's highest rate is that of its kernels alone, which no client can see much above."""
    leeway = thresholds.RATE_ABOVE_THE_KERNELS if account.kind == "trace" else thresholds.RATE_WITHIN
    return low / thresholds.RATE_WITHIN <= rate <= high * leeway


def _traced(trace: RunTrace, label: str) -> list[_Measured]:
    """Unprofiled, the host may keep up. Under speculation a step may give every token that it checks."""
    decode, deployment = trace.phases["decode"], trace.deployment
    if not decode or not decode.mean_step_ms or not decode.gpu_bound_step_ms or trace.pipelined:
        return []
    most_tokens = 1
    if decode.speculative or deployment.may_draft:
        most_tokens += deployment.draft_tokens or thresholds.MOST_DRAFT_TOKENS
    # The smallest batch is the quickest, and the client may have had that.
    fastest_ms = trace.steady_steps("decode").groupby("requests", dropna=False)["needed_ms"].mean().min()
    # Prompts between the decode steps slow what a request sees.
    timed = trace.steps[trace.steps["stall"].isna()]
    generating = timed["phase"].isin(["decode", "mixed"])
    slowest_ms = max(decode.mean_step_ms, timed["ms"][generating].mean())
    return [(Account("trace", label), 1000 / slowest_ms, 1000 * most_tokens / fastest_ms)]


def _logged(log: RunLog, batch: int | None) -> list[_Measured]:
    if not log.serving:
        return []
    loads = log.serving.by_batch
    rates = (loads[loads["requests"] == batch] if batch else loads)["tokens_per_s_per_request"]
    return [(Account("log", log.main.parts[0].log.label), rates.min(), rates.max())] if len(rates) else []


def _of_loads(loads: Sequence[Load], batch: int | None) -> list[_Measured]:
    return [
        (Account("benchmark" if load.is_a_benchmark else "metrics page", load.label), rate, rate)
        for load in loads
        if (rate := load.tokens_per_s_per_request) and batch in (None, batch_of(load))
    ]

"""A KV cache too small for the requests that run."""

from vprof import thresholds
from vprof.catalog.failures import advice
from vprof.finding import Finding
from vprof.log.quote import Quote
from vprof.log.remedy import situation_of
from vprof.phrases import counted
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.evidence import Seen

_PREEMPTED = "The KV cache ran out, and vLLM had to set running requests aside and start them again"


def kv_cache_full(run: LoadedRun) -> Finding | None:
    if not (seen := _in_the_log(run) or _in_the_metrics(run)):
        return None
    text, evidence = seen
    fix = f"{more_kv_cache(run)} A lower --max-num-seqs lets fewer requests share the cache."
    return Finding("kv-cache-full", "slow", text, fix, evidence=evidence)


def more_kv_cache(run: LoadedRun) -> str:
    return situation_of(run.log.main, run.deployment).advise((*advice.MORE_KV_CACHE, *advice.SMALLER_KV_TYPE))


def _in_the_log(run: LoadedRun) -> Seen | None:
    if not run.log.main.lines or run.log.main_failed:
        return None
    serving, preempted = run.log.serving, run.log.main.lines_of(LineKind.PREEMPTED)
    full = serving.full_cache_windows if serving else 0
    if serving and full >= max(thresholds.FULL_CACHE_WINDOWS, thresholds.FULL_CACHE_SHARE * serving.busy_windows):
        text = (
            f"The KV cache was at least {thresholds.FULL_CACHE_PERCENT}% full, with requests waiting, in {full:,} of "
            f"{counted(serving.busy_windows, 'busy window')}."
        )
        return Seen(text, {"full_windows": full, "busy_windows": serving.busy_windows})
    if not preempted:
        return None
    most = max(line.figure("count") or 0 for line in preempted)
    text = f"{_PREEMPTED}: at least {counted(most, 'preemption')}." if most else f"{_PREEMPTED}."
    return Seen(text, {"preemptions": most or None, "line": Quote.of(preempted[0])})


def _in_the_metrics(run: LoadedRun) -> Seen | None:
    """A server's totals may hold a few preemptions from one bad minute, long ago."""
    for load in run.measured:
        if (preemptions := load.preemptions or 0) > thresholds.FULL_CACHE_SHARE * load.sent:
            counts = f"{counted(preemptions, 'preemption')}, while {counted(load.sent, 'request')} finished"
            return Seen(f"{_PREEMPTED}: {counts}.", {"preemptions": preemptions, "requests": load.sent})
    return None

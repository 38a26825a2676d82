"""Loads from /metrics pages. Counters only grow, so two pages of one server give what happened between them.

The rate per request needs no clock: it is the tokens after each request's first, over the sum of the gaps before them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import pandas as pd

from vprof import thresholds
from vprof.loads import interference
from vprof.phrases import counted, listed
from vprof.result import known
from vprof.tables.latency import Bin, Latency, latency_of_buckets
from vprof.tables.load import EngineState, Interference, Load
from vprof.tables.metrics import MetricsPage

_KEY = ["name", "engine", "detail"]
_SINCE_ITS_START = "the server's totals since it started, over every load that it has had"
_GAPS, _FIRSTS = "inter_token_latency_seconds", "time_to_first_token_seconds"


class _Counts:
    """One model's series, each summed over the engines."""

    def __init__(self, values: "pd.Series[float]") -> None:
        self.values = values
        self._by_detail = values.groupby(["name", "detail"]).sum()
        self._sums = values.groupby("name").sum()

    def of(self, name: str) -> float | None:
        return float(self._sums[name]) if name in self._sums else None

    def by_detail(self, name: str) -> dict[str, float]:
        return self._by_detail[name].to_dict() if name in self._sums else {}

    def by_engine(self, name: str) -> "pd.Series[float]":
        return self.values[self.values.index.get_level_values("name") == name].groupby("engine").sum()

    def ratio(self, name: str, over: str, times: float = 1) -> float | None:
        above, below = self.of(name), self.of(over)
        return times * above / below if above is not None and below else None

    def mean(self, histogram: str, times: float = 1) -> float | None:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count", times)

    def latency(self, histogram: str) -> Latency:
        """Each bucket counts all that is up to its bound. Without the last, the page was cut short or filtered."""
        up_to = sorted((_number(bound), count) for bound, count in self.by_detail(f"{histogram}_bucket").items())
        if not up_to or up_to[-1][0] != math.inf or not up_to[0][0] >= 0:
            return Latency(self.mean(histogram, 1000))
        bins = [
            Bin(round(1000 * low, 6), known(round(1000 * high, 6)), count - fewer)
            for (low, fewer), (high, count) in zip([(0.0, 0.0), *up_to], up_to, strict=False)
        ]
        return latency_of_buckets(bins, self.mean(histogram, 1000))


def _number(text: str) -> float:
    try:
        return -1 if math.isnan(value := float(text)) else value
    except ValueError:
        return -1


def metrics_loads(pages: Sequence[MetricsPage]) -> list[Load]:
    servers = _by_server(pages)
    apart = " The pages are of different servers, or of one that restarted between them." * (len(servers) > 1)
    loads = [load for own in servers for load in _loads_of(own)]
    return [replace(load, note=f"{load.note}{apart * (pages[0].read_s is None)}") for load in loads]


def _by_server(pages: Sequence[MetricsPage]) -> list[list[MetricsPage]]:
    """Each server's in the order of time, which the counters show whatever the files are called."""
    servers: list[list[MetricsPage]] = []
    common = reduce(pd.Index.intersection, [page.counters.index for page in pages]) if pages else None
    for page in sorted(pages, key=lambda page: (page.counters[common].sum(), page.counters.sum(), page.read_s or 0)):
        if same := next((own for own in servers if _continues(own[-1], page)), None):
            same.append(page)
        else:
            servers.append([page])
    return servers


def _continues(earlier: MetricsPage, page: MetricsPage) -> bool:
    were_fetched = earlier.read_s is not None or page.read_s is not None
    return page.may_follow(earlier) and (earlier.label == page.label or not were_fetched)


def _loads_of(pages: list[MetricsPage]) -> Iterator[Load]:
    """A gateway's page may have several models, whose tokens are not to be added up."""
    models = [name for name in pages[-1].series["model"].unique() if name] or [""]
    for model in models:
        # The counts of HTTP replies name no model.
        names = [model, *[""] * (len(models) == 1)]
        counts = [_Counts(page.series[page.series["model"].isin(names)].groupby(_KEY)["value"].sum()) for page in pages]
        load = _of_one_model(pages, counts)
        yield replace(load, model=model or None, name=model if len(models) > 1 else None)


def _of_one_model(pages: list[MetricsPage], counts: list[_Counts]) -> Load:
    first, last, totals = pages[0], pages[-1], counts[-1]
    seconds = last.read_s - first.read_s if last.read_s and first.read_s else None
    states = [_states(own) for own in counts]
    in_flight = [sum(state.running + state.waiting for state in own) for own in states]
    load = Load(
        listed(dict.fromkeys([first.label, last.label])),
        "metrics",
        waiting=_mean([sum(state.waiting for state in own) for own in states if own]),
        kv_percent=_mean([state.kv_percent for own in states for state in own]),
        engines=max(len(totals.by_engine("generation_tokens")), 1),
        states=tuple(state for own in states for state in own),
    )
    between, is_whole = _between(counts[0], totals)
    is_idle = not (_generated(between) or _succeeded(between) or _failed(between)[0])
    if is_idle and (is_whole or between.of("generation_tokens") == 0):
        # What waits behind a server that makes no token is no sign of any limit.
        load = replace(load, states=()) if len(pages) > 1 else load
        return replace(
            _with_figures(load, totals, totals), note=_why_totals(len(pages), seconds, in_flight[-1], totals)
        )
    load = _with_figures(replace(load, seconds=seconds), between, totals)
    load = replace(load, note=_what_it_covers(load, is_whole))
    return replace(load, concurrency=round(_mean(in_flight) or 0)) if all(in_flight) else load


def _between(earlier: _Counts, later: _Counts) -> tuple[_Counts, bool]:
    """And whether both pages have all the figures. Those that one lacks are left out, as it may be cut short.

    Some series appear only with their first count, though: all of them on a new server, and a status at any time.
    """
    names_before, names_after = (set(own.values.index.get_level_values("name")) for own in (earlier, later))
    lacking = (names_before ^ names_after) - {"http_requests", "request_success"}
    if earlier.of("generation_tokens") == 0 and not earlier.of(f"{_FIRSTS}_count"):
        lacking -= names_after
    # A histogram's sum comes last, so without it the last buckets may be missing too.
    lacking |= {f"{name.removesuffix('_sum')}_bucket" for name in lacking if name.endswith("_sum")}
    differences = later.values.sub(earlier.values, fill_value=0).clip(lower=0)
    return _Counts(differences[~differences.index.get_level_values("name").isin(lacking)]), not lacking


def _what_it_covers(load: Load, is_whole: bool) -> str:
    span = "the time between the first page and the last"
    if load.seconds:
        span = f"the {load.seconds:.0f} s for which it was watched"
    text = f"The server's figures are for {span}" + (
        f", summed over {load.engines} engines." if load.engines > 1 else "."
    )
    if (load.waiting or 0) >= 1 and load.queue_ms.mean is not None:
        text += " The time in the queue is that of the requests that ended meanwhile, which may have come long before."
    return text if is_whole else f"{text} One page is cut short or filtered, so the figures that it lacks are left out."


def _why_totals(pages: int, seconds: float | None, in_flight: float, totals: _Counts) -> str:
    if not (_generated(totals) or totals.of(f"{_FIRSTS}_count") or in_flight):
        return "The server has made no token since it started. Send it some requests, and ask again."
    if pages == 1:
        return f"One page gives {_SINCE_ITS_START}. For one load, save a page before it and one after, and give both."
    when = f"in {seconds:.0f} s" if seconds else "between the pages"
    if in_flight:
        return (
            f"The server made no token {when}, with {counted(in_flight, 'request')} in flight: it was reading a long "
            f"prompt, or is stuck. So these are {_SINCE_ITS_START}."
        )
    return f"The server was idle {when.replace('in ', 'for ')}, so these are {_SINCE_ITS_START}."


def _mean(values: list[float]) -> float | None:
    return known(pd.Series(values, dtype=float).mean())


def _states(counts: _Counts) -> list[EngineState]:
    running, waiting = counts.by_engine("num_requests_running"), counts.by_engine("num_requests_waiting")
    reasons = counts.values[counts.values.index.get_level_values("detail") == "deferred"]
    deferred, kv = reasons.groupby("engine").sum(), counts.by_engine("kv_cache_usage_perc")
    return [
        EngineState(
            float(count), float(waiting.get(engine, 0) - deferred.get(engine, 0)), 100 * float(kv.get(engine, math.nan))
        )
        for engine, count in running.items()
    ]


def _with_figures(load: Load, counts: _Counts, totals: _Counts) -> Load:
    running, (failed, error), preemptions = _running(load, counts), _failed(counts), counts.of("num_preemptions")
    load = replace(
        _with_rates(load, counts),
        concurrency=round(running) if running else None,
        running=running,
        requests=_succeeded(counts),
        failed=failed,
        error=error,
        # Lengths are counted as requests end, which none may have done in a few seconds.
        input_tokens=counts.mean("request_prompt_tokens") or totals.mean("request_prompt_tokens"),
        output_tokens=counts.mean("request_generation_tokens") or totals.mean("request_generation_tokens"),
        ttft_ms=counts.latency(_FIRSTS),
        itl_ms=counts.latency(_GAPS),
        queue_ms=counts.latency("request_queue_time_seconds"),
        e2e_ms=counts.latency("e2e_request_latency_seconds"),
        preemptions=None if preemptions is None else round(preemptions),
    )
    return _with_speculation(replace(load, interference=_interference(load, counts)), counts)


def _with_rates(load: Load, counts: _Counts) -> Load:
    tokens, prompt_tokens, seconds = _generated(counts), counts.of("prompt_tokens"), load.seconds
    later_tokens, gaps_s = tokens - (counts.of(f"{_FIRSTS}_count") or 0), counts.of(f"{_GAPS}_sum")
    load = replace(load, prefix_cache_hit_percent=counts.ratio("prefix_cache_hits", "prefix_cache_queries", 100))
    computed = counts.of("request_prefill_kv_computed_tokens_sum")
    computed = computed or (counts.of("request_prompt_tokens_sum") or 0) * load.uncached_share
    prefill_s = counts.of("request_prefill_time_seconds_sum")
    return replace(
        load,
        tokens_per_s=tokens / seconds if tokens and seconds else None,
        tokens_per_s_per_request=later_tokens / gaps_s if later_tokens > 0 and gaps_s else None,
        prompt_tokens_per_s=prompt_tokens * load.uncached_share / seconds if prompt_tokens and seconds else None,
        prefill_tokens_per_s=computed / prefill_s if computed and prefill_s else None,
    )


def _generated(counts: _Counts) -> float:
    """People filter pages, and may keep only the count of the requests that ended."""
    tokens = counts.of("generation_tokens")
    return (counts.of("request_generation_tokens_sum") or 0) if tokens is None else tokens


def _succeeded(counts: _Counts) -> int | None:
    if by_reason := counts.by_detail("request_success"):
        return round(sum(count for reason, count in by_reason.items() if reason not in ("abort", "error")))
    ended = counts.of("e2e_request_latency_seconds_count")
    return None if ended is None else round(ended)


def _running(load: Load, counts: _Counts) -> float | None:
    """A step makes one gap for each request that is decoding in it.

    Data parallelism has several API servers, which each count the same step. There, and where a page has no steps,
    the requests that were running at every read stand in, or else the share of the time that the gaps add up to.
    """
    gaps_a_step = counts.ratio(f"{_GAPS}_count", "iteration_tokens_total_count")
    if gaps_a_step and load.engines == 1:
        return max(gaps_a_step, 1)
    if len(load.states) > load.engines and all(state.running for state in load.states):
        return load.engines * (_mean([state.running for state in load.states]) or 1)
    gaps_s = counts.of(f"{_GAPS}_sum")
    return max(gaps_s / load.seconds, 1) if gaps_s and load.seconds else None


def _failed(counts: _Counts) -> tuple[int | None, str | None]:
    """A request that its client gave up is none. One that the engine failed may have a status of 500 too."""
    finished, replies = counts.by_detail("request_success"), counts.by_detail("http_requests")
    if "error" not in finished and not replies:
        return None, None
    refused, broken = (sum(count for status, count in replies.items() if status.startswith(digit)) for digit in "45")
    broken = max(broken, finished.get("error", 0))
    reasons = [f"{refused:,.0f} refused with a status of 4xx"] * bool(refused) + [
        f"{broken:,.0f} by an error in the server"
    ] * bool(broken)
    return round(refused + broken), listed(reasons) or None


def _interference(load: Load, counts: _Counts) -> Interference | None:
    firsts, gaps_s = counts.of(f"{_FIRSTS}_count") or 0, counts.of(f"{_GAPS}_sum")
    # A request that is preempted has one long gap too.
    if not gaps_s or (load.preemptions or 0) > thresholds.FEW_PREEMPTIONS * firsts:
        return None
    if not (found := interference.of_gaps(load.itl_ms)):
        return None
    # The time to a first token is counted when it comes, and its two parts only when the request ends.
    unqueued_s = (counts.of(f"{_FIRSTS}_sum") or 0) - (counts.of("request_queue_time_seconds_sum") or 0)
    prompts_s = max(counts.of("request_prefill_time_seconds_sum") or 0, unqueued_s)
    engines_busy_s = gaps_s / max((load.running or 1) / load.engines, 1)
    prompt_tokens = (counts.of("prompt_tokens") or 0) * load.uncached_share
    found = interference.with_the_prompts(found, 1000 * engines_busy_s, 1000 * prompts_s, prompt_tokens)
    return replace(
        found,
        prompt_tokens_a_step=found.prompt_tokens_a_step
        and min(found.prompt_tokens_a_step, _most_tokens_a_step(counts)),
    )


def _most_tokens_a_step(counts: _Counts) -> float:
    """vLLM counts a whole prompt in the step that ends it, so no piece of one was larger."""
    up_to = counts.by_detail("iteration_tokens_total_bucket")
    holding_all = [_number(bound) for bound, steps in up_to.items() if steps and steps == up_to.get("+Inf")]
    return min(holding_all, default=math.inf)


def _with_speculation(load: Load, counts: _Counts) -> Load:
    # On a page without their count, each gap stands for one proposal.
    drafts = counts.of("spec_decode_num_drafts")
    if drafts is None and counts.of("spec_decode_num_accepted_tokens"):
        drafts = counts.of(f"{_GAPS}_count")
    if not drafts:
        return load
    by_position = counts.by_detail("spec_decode_num_accepted_tokens_per_pos")
    return replace(
        load,
        acceptance_length=1 + (counts.of("spec_decode_num_accepted_tokens") or 0) / drafts,
        acceptance_by_position=tuple(by_position[position] / drafts for position in sorted(by_position, key=_number)),
        drafts=drafts,
    )

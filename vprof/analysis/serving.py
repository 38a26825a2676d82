"""Serving, from the periodic lines of a log. Of several starts, this is about the last that served."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from vprof.analysis.result import NOT_IN_JSON, Result
from vprof.analysis.settings import acceptance_length
from vprof.analysis.startup.attempts import Attempt, find_attempts, main_attempt
from vprof.analysis.startup.result import Quote
from vprof.analysis.startup.writers import Writers
from vprof.tables.log import Line, Log

MOST_PROMPT_SHARE = 0.25  # of the generated tokens, for a window to count as decoding
LONGEST_WINDOW = 1.5  # times the usual; a longer one takes in idle time
FULL_CACHE_PERCENT = 95


@dataclass(frozen=True)
class JitStall:
    compiler: str
    kernel: str
    seconds: float | None  # only some compilers log their end
    line: Quote


@dataclass(frozen=True, eq=False)
class Serving(Result):
    by_batch: pd.DataFrame  # requests, tokens_per_s, tokens_per_s_per_request (medians), windows
    engines: int  # under data parallelism, every figure is one engine's
    busy_windows: int
    steady_windows: int
    mean_tokens_per_s: float | None  # over all busy windows, prefill included
    peak_kv_percent: float | None
    peak_waiting: int | None
    full_cache_windows: int  # in which the cache was full and requests waited
    acceptance_length: float | None
    jit_stalls: tuple[JitStall, ...]
    windows: pd.DataFrame = field(metadata=NOT_IN_JSON)  # one row for each stats line; `steady` marks those used


@dataclass(frozen=True, eq=False)
class ServingDiff(Result):
    # For the batch sizes that both runs hold: requests, before_tokens_per_s, after_tokens_per_s, change_percent.
    by_batch: pd.DataFrame
    change_percent: float | None  # of tokens/s, at the batch size with most windows; below 0 is slower


def analyse_serving(logs: Sequence[Log]) -> Serving | None:
    attempt = main_attempt(find_attempts(logs))
    if attempt is None:
        return None
    windows, stalls = _windows(attempt.stats()), _jit_stalls(attempt)
    busy = (windows["tokens_per_s"] > 0) | (windows["prompt_tokens_per_s"] > 0) | (windows["requests"] > 0)
    acceptance = acceptance_length(attempt)
    if not (busy.any() or stalls or acceptance):
        return None
    steady = windows.loc[windows["steady"], ["requests", "tokens_per_s"]]
    by_batch = steady.groupby("requests")["tokens_per_s"].agg(tokens_per_s="median", windows="size").reset_index()
    by_batch = by_batch.astype({"requests": int, "tokens_per_s": float}).round(2)
    by_batch.insert(2, "tokens_per_s_per_request", (by_batch["tokens_per_s"] / by_batch["requests"]).round(2))
    peak_waiting = _known(windows["waiting"].max())
    return Serving(
        by_batch=by_batch,
        engines=max(windows["engine"].nunique(), 1),
        busy_windows=int(busy.sum()),
        steady_windows=len(steady),
        mean_tokens_per_s=_known(windows.loc[busy, "tokens_per_s"].mean()),
        peak_kv_percent=_known(windows["kv_percent"].max()),
        peak_waiting=None if peak_waiting is None else int(peak_waiting),
        full_cache_windows=int(((windows["kv_percent"] >= FULL_CACHE_PERCENT) & (windows["waiting"] > 0)).sum()),
        acceptance_length=acceptance,
        jit_stalls=stalls,
        windows=windows,
    )


def diff_serving(before: Serving, after: Serving) -> ServingDiff:
    both = before.by_batch.merge(after.by_batch, on="requests", suffixes=("_before", "_after"))
    old, new = both["tokens_per_s_before"], both["tokens_per_s_after"]
    frame = both[["requests"]].assign(
        before_tokens_per_s=old, after_tokens_per_s=new, change_percent=100 * (new / old - 1)
    )
    evidence = both[["windows_before", "windows_after"]].min(axis=1)
    return ServingDiff(frame, float(frame["change_percent"][evidence.idxmax()]) if len(frame) else None)


def _known(value: float) -> float | None:
    return None if pd.isna(value) else round(float(value), 2)


def _windows(stats: pd.DataFrame) -> pd.DataFrame:
    """A line gives the tokens of a whole window but the requests at its end, so the count must have held throughout."""
    columns = ["time_s", "engine", "prompt_tokens_per_s", "tokens_per_s", "requests", "waiting", "kv_percent"]
    windows = stats.loc[stats["requests"].notna(), columns].reset_index(drop=True)
    engines = windows.groupby("engine")
    length_s = engines["time_s"].diff()
    windows["steady"] = (
        (windows["requests"] > 0)
        & (windows["requests"] == engines["requests"].shift())
        & (windows["tokens_per_s"] > 0)
        & (windows["prompt_tokens_per_s"] <= MOST_PROMPT_SHARE * windows["tokens_per_s"])
        & ~(length_s > LONGEST_WINDOW * length_s.dropna().quantile(0.25) + 1)
    )
    windows["time_s"] -= windows["time_s"].min()
    return windows


def _jit_stalls(attempt: Attempt) -> tuple[JitStall, ...]:
    """One for each kernel: every rank compiles the same ones."""
    since = next(iter(attempt.all("ready") or attempt.all("engine_ready")[-1:] or attempt.all("stats")), None)
    writers = Writers(attempt)
    stalls: dict[str, JitStall] = {}
    begun: dict[object, Line] = {}
    seconds: dict[str, dict[object, float]] = {}
    for line in attempt.all("jit_stall", "jit_begins", "jit_ends"):
        if line.kind != "jit_stall" and not (since and (line.time_s or 0) > (since.time_s or 0)):
            continue
        kernel, writer = line.values["kernel"], writers.of(line)
        if line.kind != "jit_ends":
            stalls.setdefault(kernel, JitStall(line.values.get("compiler", "FlashInfer"), kernel, None, Quote.of(line)))
        if line.kind == "jit_begins":
            begun[writer, kernel] = line
        elif line.kind == "jit_ends" and (opened := begun.pop((writer, kernel), None)):
            spent = seconds.setdefault(kernel, {})
            spent[writer] = spent.get(writer, 0) + (line.time_s or 0) - (opened.time_s or 0)
    return tuple(
        replace(stall, seconds=max(seconds[kernel].values())) if kernel in seconds else stall
        for kernel, stall in stalls.items()
    )

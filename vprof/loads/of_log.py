"""Loads from a log's stats and speculation lines: one each for 1 request running, 2, 3 to 4, 5 to 8 and so on."""

from dataclasses import replace

import numpy as np
import pandas as pd

from vprof import thresholds
from vprof.log.serving import Serving
from vprof.result import known
from vprof.tables.load import Load

_NOTE = "The log's figures are medians of its stats lines, which time no single request."


def log_loads(stats: pd.DataFrame, serving: Serving, label: str) -> list[Load]:
    is_window = stats["requests"].notna()
    # A speculation line follows the stats line of its window.
    bands = np.ceil(np.log2(stats["requests"].clip(lower=1))).ffill().fillna(0)
    windows = stats[is_window].assign(shows_a_rate=_shows_a_rate(serving.windows).to_numpy())
    windows = windows[windows[["tokens_per_s", "prompt_tokens_per_s", "requests"]].gt(0).any(axis=1)]
    drafting = stats[stats["acceptance_length"] >= 1]
    each = f" They are for each of {serving.engines} data-parallel engines." if serving.engines > 1 else ""
    loads = []
    for band in np.union1d(bands[windows.index], bands[drafting.index]):
        load = _of_windows(Load(label, "log", note=_NOTE + each), windows[bands[windows.index] == band])
        loads.append(_with_speculation(load, drafting[bands[drafting.index] == band]))
    return loads


def _shows_a_rate(windows: pd.DataFrame) -> pd.Series:
    """Steady decoding does. So does a window with prompts, if the server cannot have fallen idle within it."""
    running, before = windows["requests"], windows.groupby("engine")["requests"].shift()
    held = (running - before).abs() <= thresholds.LIKE_RUNNING * running
    # Of a few requests, the one whose long prompt is being read would count for too much.
    queued_to_decode = (windows["waiting"] > 0) & (windows["prompt_tokens_per_s"] <= windows["tokens_per_s"])
    never_idle = (running >= thresholds.NEVER_IDLE_REQUESTS) | (queued_to_decode & ~windows["reads_a_prompt"])
    return windows["steady"] | (held & never_idle & (running > 0) & (windows["tokens_per_s"] > 0))


def _of_windows(load: Load, windows: pd.DataFrame) -> Load:
    if windows.empty:
        return load
    rated = windows[windows["shows_a_rate"]]
    each = rated["tokens_per_s"] / rated["requests"]
    counts = (rated if len(rated) else windows)["requests"].clip(lower=1)
    running, waiting = float(counts.median()), _median(windows["waiting"])
    sizes = " to ".join(
        dict.fromkeys(f"{size:,.0f}" for size in (max(windows["requests"].min(), 1), max(windows["requests"].max(), 1)))
    )
    return replace(
        load,
        name=f"{sizes} running",
        concurrency=round(running + (waiting or 0)),
        running=running,
        waiting=waiting,
        windows=len(rated),
        rate_error=known(each.sem() / each.mean()) or 0,
        tokens_per_s=_median(rated["tokens_per_s"]),
        tokens_per_s_per_request=_median(each),
        prompt_tokens_per_s=round(float(windows["prompt_tokens_per_s"].mean()), 2),
        kv_percent=_median(windows["kv_percent"]),
        prefix_cache_hit_percent=_median(windows["prefix_cache_hit_percent"]),
        # Older versions never name them, so none named is not none.
        preemptions=int(windows["preemptions"].sum()) or None,
    )


def _median(values: pd.Series) -> float | None:
    logged = values.dropna()
    return round(float(logged.median()), 2) if len(logged) else None


def _with_speculation(load: Load, lines: pd.DataFrame) -> Load:
    """Each line counts by the tokens drafted in its window."""
    weights = lines["drafted_tokens"].astype(float).fillna(1)
    if not weights.sum():
        return load
    load = replace(load, acceptance_length=round(float(np.average(lines["acceptance_length"], weights=weights)), 3))
    by_rates = weights.groupby(lines["by_position"].astype(object).fillna("")).sum().drop("", errors="ignore")
    rates = pd.DataFrame([text.split(", ") for text in by_rates.index]).astype(float).fillna(0)
    if not by_rates.sum():
        return load
    by_position = np.average(rates, axis=0, weights=by_rates).round(4)
    return replace(
        load, acceptance_by_position=tuple(by_position.tolist()), drafts=known(by_rates.sum() / len(by_position))
    )

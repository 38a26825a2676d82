"""A log's windows beside what a lighter load gave, which more requests should never fall far below."""

import pandas as pd

from vprof import thresholds


def against_lighter_loads(windows: pd.DataFrame, fewest_windows: int) -> pd.DataFrame:
    """The windows that have a lighter load to be held against. That is the steady one with the highest total.

    Added: lighter_requests, lighter_tokens_per_s, like_contexts, and throughout: the fewest requests at either end.
    """
    before = windows.groupby("engine")["requests"].shift()
    windows = windows.assign(
        kv_each=windows["kv_percent"] / windows["requests"], throughout=windows["requests"].clip(upper=before.fillna(0))
    )
    by_count = windows[windows["steady"]].groupby("requests")
    usual = by_count[["tokens_per_s", "kv_each"]].median()[by_count.size() >= fewest_windows]
    best_so_far = usual[usual["tokens_per_s"] == usual["tokens_per_s"].cummax()].reset_index().add_prefix("lighter_")
    paired = pd.merge_asof(
        windows.astype({"throughout": float}).sort_values("throughout", kind="stable"),
        best_so_far.astype({"lighter_requests": float}),
        left_on="throughout",
        right_on="lighter_requests",
        allow_exact_matches=False,
    ).dropna(subset="lighter_requests")
    most_kv_each = thresholds.LIKE_KV_USE * paired["lighter_kv_each"] + thresholds.KV_ROUNDING_PERCENT
    return paired.assign(like_contexts=~(paired["kv_each"] > most_kv_each))

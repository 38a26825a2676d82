"""A log's windows in which more requests made fewer tokens in all than a lighter load did.

There are two causes, and the KV cache tells them apart. vLLM counts a prompt's tokens only once it is read to its end,
so until then a long prompt shows as one more request, few tokens, and a cache that fills faster than decoding fills it.
If the cache does not, the larger batch itself is slow.
"""

import pandas as pd

from vprof import thresholds


def against_lighter_loads(windows: pd.DataFrame) -> pd.DataFrame:
    """The steady windows that have a lighter load to be held against, which is the one with the highest total.

    Added: lighter_requests, lighter_tokens_per_s, reads_a_prompt, and like_contexts.
    """
    steady = windows.assign(
        kv_rise=windows.groupby("engine")["kv_percent"].diff(), kv_each=windows["kv_percent"] / windows["requests"]
    )[windows["steady"]]
    by_count = steady.groupby("requests")
    usual = by_count[["tokens_per_s", "kv_rise", "kv_each"]].median()[by_count.size() >= thresholds.COLLAPSE_WINDOWS]
    best_so_far = usual[usual["tokens_per_s"] == usual["tokens_per_s"].cummax()].reset_index().add_prefix("lighter_")
    paired = pd.merge_asof(
        steady.sort_values("requests", kind="stable"),
        best_so_far,
        left_on="requests",
        right_on="lighter_requests",
        allow_exact_matches=False,
    ).dropna(subset="lighter_requests")
    rounding = thresholds.KV_ROUNDING_PERCENT
    return paired.assign(
        reads_a_prompt=paired["kv_rise"] > paired["lighter_kv_rise"].clip(lower=0) + rounding,
        like_contexts=~(paired["kv_each"] > thresholds.LIKE_KV_USE * paired["lighter_kv_each"] + rounding),
    )

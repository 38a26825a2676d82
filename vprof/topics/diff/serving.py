"""Two logs' serving rates, side by side."""

from dataclasses import dataclass

import pandas as pd

from vprof.log.serving import Serving
from vprof.result import Result


@dataclass(frozen=True, eq=False)
class ServingDiff(Result):
    # For the batch sizes that both runs hold: requests, before_tokens_per_s, after_tokens_per_s, change_percent.
    by_batch: pd.DataFrame
    change_percent: float | None  # of tokens/s, at the batch size with most windows; below 0 is slower


def diff_serving(before: Serving, after: Serving) -> ServingDiff:
    both = before.by_batch.merge(after.by_batch, on="requests", suffixes=("_before", "_after"))
    old, new = both["tokens_per_s_before"], both["tokens_per_s_after"]
    frame = both[["requests"]].assign(
        before_tokens_per_s=old, after_tokens_per_s=new, change_percent=100 * (new / old - 1)
    )
    evidence = both[["windows_before", "windows_after"]].min(axis=1)
    return ServingDiff(frame, float(frame["change_percent"][evidence.idxmax()]) if len(frame) else None)

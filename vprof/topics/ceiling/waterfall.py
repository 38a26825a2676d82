"""From the ceiling down to the measured rate, by budget row."""

from collections.abc import Mapping

import pandas as pd

# Where weights are read when their own row took too little time: replays not traced by node, kernels that were
# not recognised, and experts that run in a dense GEMM kernel or the other way round.
_READING_ROWS = ("graph", "other", "gemm", "moe", "attention")


def waterfall(
    ceiling_ms: Mapping[str, float], budget_ms: Mapping[str, float], step_ms: float, tokens_per_s: float
) -> pd.DataFrame:
    """`beyond_ms` adds up to the step less the ceiling's. It is negative only if kernels beat the bandwidth."""
    measured = pd.Series({**dict.fromkeys((*ceiling_ms, *_READING_ROWS), 0.0), **budget_ms}, dtype=float)
    measured *= step_ms / measured.sum()
    wanted = pd.Series(ceiling_ms).reindex(measured.index, fill_value=0.0)
    floor = wanted.clip(upper=measured)
    for row in _READING_ROWS:
        floor[row] += max(min((wanted - floor).sum(), measured[row] - floor[row]), 0)
    floor[wanted.idxmax()] += (wanted - floor).sum()
    frame = pd.DataFrame({"measured_ms": measured, "ceiling_ms": floor, "beyond_ms": measured - floor})
    frame = frame[(measured > 0) | (floor > 1e-9)].sort_values("beyond_ms", ascending=False, kind="stable")
    frame["tokens_per_s_per_request"] = tokens_per_s * step_ms / (wanted.sum() + frame["beyond_ms"].cumsum())
    return frame.rename_axis("row").reset_index()

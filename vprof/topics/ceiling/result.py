"""What the ceiling says."""

from dataclasses import dataclass

import pandas as pd

from vprof.result import Result


@dataclass(frozen=True, eq=False)
class Ceiling(Result):
    parameters: int | None  # the text model, without draft layers; None from a log alone
    active_parameters: int | None  # for one token, with the output head and without the input embedding
    bytes_per_step: int  # read by one rank
    tokens_per_s_per_request: float
    tokens_per_s: float  # of the whole batch
    step_ms: float
    quantised_tokens_per_s_per_request: float | None  # the ceiling with all large matrices at 4 bits
    gpu: str | None
    bandwidth_gb_s: float
    tp: int | None
    batch: int
    context: int | None
    speculative: bool
    counts_steps: bool  # speculation of unknown yield: the ceiling is in steps/s
    has_draft_layers: bool | None
    is_moe: bool | None  # None: the log does not say, and the ceiling holds only if the model is dense
    parts: pd.DataFrame  # part, row (of the budget), dtype, bytes, share, ms; the largest first
    assumptions: list[str]
    measured_tokens_per_s_per_request: float | None
    measured_source: str | None
    share_of_ceiling: float | None
    mismatch: str | None  # evidence that an assumption is wrong, so that the share proves nothing
    # From the ceiling down to the measured rate, by budget row: row, measured_ms, ceiling_ms, beyond_ms, and
    # tokens_per_s_per_request once that row's and the earlier rows' beyond_ms are spent. None without a trace.
    waterfall: pd.DataFrame | None

    @property
    def unit(self) -> str:
        return "steps/s" if self.counts_steps else "tokens/s per request"

"""One reading of a vLLM server's /metrics page."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

_ONLY_GROWS = r"^(?:generation_tokens|prompt_tokens|request_success)$|_seconds_count$"
_SAME_START_S = 2

SERIES = {
    "name": "object",  # as current versions spell it, without "vllm:" and a counter's "_total"
    "model": "object",
    "engine": "object",
    "detail": "object",  # the label that divides the series further: a bucket's bound, a position, a reason, a status
    "value": "float64",
}


@dataclass(frozen=True, eq=False)
class MetricsPage:
    label: str
    series: pd.DataFrame  # SERIES
    started_s: float | None = None  # when the server's process did, since 1970
    kv_dtype: str | None = None
    # Only where vprof asked the server itself.
    read_s: float | None = None  # on any steady clock
    version: str | None = None
    model_path: str | None = None  # the series name the model as clients do, which may be another name

    @property
    def model(self) -> str | None:
        """None on a gateway's page that has several."""
        names = set(self.series["model"]) - {""}
        return (self.model_path or next(iter(names), None)) if len(names) < 2 else None

    @property
    def engines(self) -> int:
        return self.series.loc[self.series["name"] == "generation_tokens", "engine"].nunique()

    @property
    def draft_tokens(self) -> int:
        """0 also where the version or the page does not tell."""
        return self.series.loc[self.series["name"] == "spec_decode_num_accepted_tokens_per_pos", "detail"].nunique()

    @cached_property
    def counters(self) -> "pd.Series[float]":
        """By name, model, engine and detail: those that only a restart lowers."""
        values = self.series.set_index(["name", "model", "engine", "detail"])["value"]
        return values[self.series["name"].str.contains(_ONLY_GROWS).to_numpy(bool)]

    def may_follow(self, earlier: "MetricsPage") -> bool:
        """Whether it can be a later page of the same server, with no restart between."""
        # With several API servers a page has no start, and then no page of that server has.
        if abs((self.started_s or 0) - (earlier.started_s or 0)) > _SAME_START_S:
            return False
        before, after = earlier.counters, self.counters
        both = before.index.intersection(after.index)
        return (len(both) > 0 or before.empty) and bool((after[both] >= before[both]).all())

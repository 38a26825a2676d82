"""How often the router chose each expert."""

from dataclasses import dataclass

import pandas as pd

MOST_EXPERTS = 2048

EXPERT_COUNTS = {
    "layer": "int64",
    "expert": "int64",  # the logical id, from 0
    "count": "int64",  # tokens routed to it; a pair that is absent has none
}


@dataclass(frozen=True, eq=False)
class ExpertCounts:
    label: str
    counts: pd.DataFrame  # EXPERT_COUNTS, one row a pair. A dense layer has no tokens, or all of them at expert 0
    top_k: int | None = None  # experts chosen for each token, where the file tells

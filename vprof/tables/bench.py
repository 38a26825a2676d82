"""What benchmarks measured: `vllm bench` for the server, nccl-tests for the link."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd


@dataclass(frozen=True)
class Bench:
    """One result of `vllm bench`. What its kind of file cannot tell is None; none tells the TP size."""

    label: str
    kind: Literal["serve", "throughput", "latency"]
    model: str | None = None
    concurrency: int | None = None  # the client's limit on requests in flight
    tokens_per_s: float | None = None  # output tokens, all requests together
    tokens_per_s_per_request: float | None = None  # from the time per output token
    total_tokens_per_s: float | None = None  # input and output tokens together
    latency_s: float | None = None  # of one whole batch
    input_tokens: float | None = None  # mean of a request
    output_tokens: float | None = None  # mean of a request
    median_itl_ms: float | None = None  # the gap between streamed chunks, which is a step


LINK_SIZES = {
    "operation": "object",  # as in the kernel catalog: all_reduce, all_gather, ..., unknown
    "ranks": "Int64",  # missing where the list of devices was left out
    "bytes": "int64",  # the whole buffer, so for all_gather and reduce_scatter every rank's share together
    "time_us": "float64",  # out of place, as vLLM calls it
    "bus_gb_s": "float64",
}


@dataclass(frozen=True, eq=False)
class LinkTest:
    label: str
    sizes: pd.DataFrame  # LINK_SIZES, in the file's order
    hosts: int | None = None  # that its list of devices names

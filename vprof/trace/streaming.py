"""The rate that a streaming user got: output tokens over all the steps during which requests were decoding.

A step that also holds someone's prompt is long, and gives each decoding request no more than any other step. So nine
decode steps of 10 ms and one mixed step of 110 ms are 50 tokens/s, where pure decode is 100. Each step counts once for
every request that was decoding during it.
"""

from dataclasses import dataclass, field

import pandas as pd

from vprof import thresholds
from vprof.trace.concurrency import Concurrency
from vprof.trace.phases import Phase
from vprof.trace.stalls import NO_REQUESTS


@dataclass(frozen=True)
class Streaming:
    tokens_per_s_per_request: float | None  # None in a pipeline of which too little is known
    tokens_per_s: float  # in all
    prompt_steps: int  # that held prompts while others were decoding, on one replica
    time_shares: dict[str, float]  # of the decoding requests' time, by phase
    # Those that it counts: ms, decoding (requests), has_prompts, and prompt_tokens where known.
    steps: pd.DataFrame = field(compare=False, repr=False)


def find_streaming(
    steps: pd.DataFrame, decode: Phase | None, concurrency: Concurrency, engine: str | None, acceptance: float | None
) -> Streaming | None:
    """`acceptance` is the tokens that a request gets in a step, as far as is known without decode steps."""
    if steps.empty or (decode and decode.tokens_per_s is None):
        return None
    is_decode = steps["phase"] == "decode"
    decoding = steps["requests"].where(is_decode, _decoding_beside_prompts(steps, engine))
    usual_yield = steps.loc[is_decode & steps["steady"], "per_request"].mean() if decode else acceptance
    given = decoding * steps["per_request"].where(is_decode, usual_yield)
    # A step that holds only prompts gives those who wait for it nothing.
    given = given.mask(steps["phase"] == "prefill", 0)
    counted = steps["steady"] & (decoding > 0) & given.notna()
    if not given[counted].sum():
        return None
    tokens, ms = given[counted].sum(), steps["ms"][counted]
    waited_ms = decoding[counted] * ms
    turns = concurrency.steps_a_token
    with_prompts = steps[counted & ~is_decode].groupby(["replica", "stage"]).size()
    prompt_tokens = steps["tokens"] - decoding.where(steps["phase"] != "prefill", 0)
    return Streaming(
        tokens_per_s_per_request=float(1000 * tokens / waited_ms.sum() / turns) if turns else None,
        tokens_per_s=float(1000 * tokens / ms.sum() * concurrency.busy_replicas),
        prompt_steps=int(with_prompts.max()) if len(with_prompts) else 0,
        time_shares=(waited_ms.groupby(steps["phase"]).sum() / waited_ms.sum()).to_dict(),
        steps=pd.DataFrame({"ms": ms, "decoding": decoding, "has_prompts": ~is_decode, "prompt_tokens": prompt_tokens})
        .loc[ms.index]
        .astype({"decoding": float, "has_prompts": bool}),
    )


def _decoding_beside_prompts(steps: pd.DataFrame, engine: str | None) -> pd.Series:
    """For the steps that hold prompts. Where no marker says, the decode steps on either side do."""
    lane = [steps["replica"], steps["stage"]]
    is_decode = steps["phase"] == "decode"
    # A step that ends in a wait for requests leaves nobody decoding.
    batch = steps["requests"].where(is_decode)
    before = batch.mask(steps["stall"] == NO_REQUESTS, 0).groupby(lane).ffill()
    after = batch.groupby(lane).bfill()
    between_decodes = is_decode.groupby(lane).cumsum()
    prompts = steps["requests"].fillna(1).mask(is_decode, 0).groupby([*lane, between_decodes]).transform("sum")
    carried_over = _least(before, after - prompts)

    # At least one of a step's requests holds the prompt.
    others = steps["requests"] - 1
    beside = _least(steps["marked_decoding"].fillna(before), others).where(others.notna(), carried_over)
    may_hold_a_prompt = (steps["phase"] == "mixed") | (steps["tokens"] > thresholds.MOST_DRAFT_TOKENS)
    # vLLM schedules decoding requests first, so a step without them means that there are none. SGLang makes them wait.
    waiting = carried_over if engine == "SGLang" else 0
    return beside.where(may_hold_a_prompt).mask(steps["phase"] == "prefill", waiting)


def _least(one: pd.Series, other: pd.Series) -> pd.Series:
    """Unknown if either is."""
    return one.where(one.isna() | (one <= other), other)

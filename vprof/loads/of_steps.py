"""A load from the server's steps, as a trace or the log's iteration lines time them.

Each step is a gap between two tokens for every request that was decoding in it.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from vprof import thresholds
from vprof.loads.interference import middle_by_weight
from vprof.result import known
from vprof.tables.latency import latency_of_times
from vprof.tables.load import Interference, Load
from vprof.trace.run_trace import RunTrace


def trace_load(trace: RunTrace, label: str) -> Load | None:
    streaming, prefill, decode = trace.streaming, trace.phases["prefill"], trace.phases["decode"]
    prefill_rate = prefill.tokens_per_s if prefill else None
    if not streaming:
        return Load(label, "trace", prefill_tokens_per_s=prefill_rate) if prefill_rate else None
    load = Load(
        label,
        "trace",
        tokens_per_s=streaming.tokens_per_s,
        tokens_per_s_per_request=streaming.tokens_per_s_per_request,
        prefill_tokens_per_s=prefill_rate,
        note="A trace's times are those under the profiler.",
    )
    if not (turns := trace.concurrency.steps_a_token) or not streaming.tokens_per_s_per_request:
        return load
    steps = streaming.steps
    load = _with_gaps(load, steps.assign(ms=steps["ms"] * turns))
    running = streaming.tokens_per_s / streaming.tokens_per_s_per_request
    tokens_a_step = streaming.tokens_per_s_per_request * (load.itl_ms.mean or 0) / 1000
    acceptance = tokens_a_step if decode and decode.speculative else None
    return replace(load, concurrency=max(round(running), 1), running=running, acceptance_length=acceptance)


def iterations_load(iterations: pd.DataFrame, label: str, acceptance_length: float | None) -> Load | None:
    lines = iterations.astype(dict.fromkeys(("ms", "decoding", "decoding_tokens", "prompt_tokens"), float))
    lines = lines.assign(ms=lines["ms"] + _untimed_ms(lines), has_prompts=lines["prompt_tokens"] > 0)
    steps, with_prompts = lines[(lines["decoding"] > 0) & (lines["ms"] > 0)], lines[lines["has_prompts"]]
    if steps.empty:
        return None
    has_drafts = (steps["decoding_tokens"] > steps["decoding"]).any()
    tokens_a_step = acceptance_length if has_drafts else 1
    running = float(np.average(steps["decoding"], weights=steps["ms"]))
    load = _with_gaps(Load(label, "iterations", name="its steps", concurrency=round(running), running=running), steps)
    rate = tokens_a_step and 1000 * tokens_a_step / (load.itl_ms.mean or 1)
    prompt_tokens = with_prompts["prompt_tokens"].sum()
    return replace(
        load,
        seconds=float(lines["ms"].sum() / 1000),
        tokens_per_s=rate and rate * running,
        tokens_per_s_per_request=rate,
        prompt_tokens_per_s=float(1000 * prompt_tokens / lines["ms"].sum()),
        prefill_tokens_per_s=float(1000 * prompt_tokens / ms) if (ms := with_prompts["ms"].sum()) else None,
        acceptance_length=acceptance_length if has_drafts else None,
    )


def _untimed_ms(lines: pd.DataFrame) -> float:
    """What a step takes beyond the time in its line, which leaves out the scheduler's work, and at times more.

    A step in which requests decode follows the one before it at once, so over many the lines' stamps give their time.
    """
    since_last_s = lines.groupby("engine")["time_s"].diff()
    follows = (lines["decoding"] > 0) & (since_last_s >= 0)
    # A longer silence is a piece cut out of the log.
    follows &= since_last_s <= lines["ms"] / 1000 + thresholds.LONGEST_UNTIMED_S
    if since_last_s[follows].sum() < thresholds.SECONDS_FOR_STAMPS:
        return 0
    return max(float((1000 * since_last_s - lines["ms"])[follows].mean()), 0)


def _with_gaps(load: Load, steps: pd.DataFrame) -> Load:
    """`steps` has the columns ms, decoding, has_prompts and prompt_tokens."""
    return replace(load, itl_ms=latency_of_times(steps["ms"], steps["decoding"]), interference=_interference(steps))


def _interference(steps: pd.DataFrame) -> Interference | None:
    plain, mixed = steps[~steps["has_prompts"]], steps[steps["has_prompts"]].sort_values("ms")
    if plain.empty:
        return None
    usual_ms = float(np.average(plain["ms"], weights=plain["decoding"]))
    if len(mixed) < thresholds.FEW_STEPS:
        return Interference(0, usual_ms, "steps") if mixed.empty else None
    waited_ms, all_waited_ms = mixed["ms"] * mixed["decoding"], (steps["ms"] * steps["decoding"]).sum()
    typical = mixed.iloc[middle_by_weight(waited_ms.to_numpy())]
    return Interference(
        lost_share=max(float((waited_ms - usual_ms * mixed["decoding"]).sum() / all_waited_ms), 0),
        usual_gap_ms=usual_ms,
        basis="steps",
        long_gaps_share=float(mixed["decoding"].sum() / steps["decoding"].sum()),
        long_gaps_time_share=float(waited_ms.sum() / all_waited_ms),
        long_gap_ms=float(typical["ms"]),
        prompt_tokens_a_step=known(typical["prompt_tokens"]),
    )

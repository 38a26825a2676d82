"""Rates and budgets in words and bars, for the views that share them."""

import pandas as pd

from vprof.phrases import capitalised, counted, figure, listed, milliseconds, step_noun
from vprof.render.blocks import Block, Column, Table, row_bars
from vprof.trace.phases import Phase

HOST_WORTH_TELLING = 0.01  # of a step
_MOST_ACTIVITIES = 5
_SKEWED = 0.05
_BY_BATCH = (
    Column("requests", "batch", ","),
    Column("steps", "steps", ",", minor=True),
    Column("mean_step_ms", "ms a step", figure),
    Column("tokens_per_s", "tokens/s of the batch", figure),
    Column("tokens_per_s_per_request", "per request", figure),
)


def steps_words(phase: Phase) -> str:
    sizes = phase.by_batch["requests"]
    batch = f"{sizes.min()} to {sizes.max()}" if len(sizes) > 1 else phase.batch
    return counted(phase.steps, step_noun(phase.name)) + (
        f" at batch {batch}" if batch and phase.name == "decode" else ""
    )


def streaming_words(per_request: float | None, in_all: float | None) -> str:
    if per_request is None:
        return f"{figure(in_all or 0)} tokens/s in all"
    differs = in_all is not None and figure(in_all) != figure(per_request)
    return f"{figure(per_request)} tokens/s per request" + (f" ({figure(in_all or 0)} in all)" if differs else "")


def rate_words(phase: Phase) -> str:
    if phase.mean_step_ms is None and phase.damaged_steps:
        return "no rate, as too many steps are damaged"
    if phase.mean_step_ms is None:
        return "not timed, as the capture's last step and stalls stay out of rates"
    step = f"{milliseconds(phase.mean_step_ms)} a step"
    if phase.step_ms and abs(phase.mean_step_ms - phase.step_ms) > _SKEWED * phase.step_ms:
        step += f" on average (the median is {milliseconds(phase.step_ms)})"
    if phase.tokens_per_s is None:
        return f"{figure(phase.steps_per_s)} steps/s, {step}" if phase.steps_per_s else step
    if phase.tokens_per_s_per_request is not None:
        return f"{streaming_words(phase.tokens_per_s_per_request, phase.tokens_per_s)}, {step}"
    kind = {"prefill": "prompt ", "mixed": "prompt and output "}.get(phase.name, "")
    return f"{figure(phase.tokens_per_s)} {kind}tokens/s in all, {step}"


def verdict_words(phase: Phase) -> str:
    words = rate_words(phase)
    return f"{capitalised(words)}." + (
        "" if phase.busy_share is None else f" The GPU is busy {phase.busy_share:.0%} of the time."
    )


def host_words(activity: pd.DataFrame, idle_ms: float, idle_share: float) -> str | None:
    """None where the GPU hardly waits for the CPU."""
    if idle_share < HOST_WORTH_TELLING or activity.empty:
        return None
    doing = listed(f"{row.activity} ({milliseconds(row.ms)})" for row in activity.head(_MOST_ACTIVITIES).itertuples())
    return f"Of the {milliseconds(idle_ms)} for which the GPU waits for it, the CPU spends most on {doing}."


def why_left_out(steps: pd.DataFrame) -> pd.Series:
    """Of the rates, for each step. It is empty for a steady one."""
    return (
        ("stall: " + steps["stall"].dropna())
        .reindex(steps.index)
        .fillna("damaged: " + steps["damage"].dropna())
        .fillna("last or incomplete")
        .mask(steps["steady"], "")
    )


def budget_bars(phase: Phase) -> list[Block]:
    return [row_bars(phase.budget_ms)] if phase.budget_ms else []


def batch_table(phase: Phase) -> list[Block]:
    several_batches = phase.name == "decode" and len(phase.by_batch) > 1
    return [Table(phase.by_batch, _BY_BATCH, limit=8)] if several_batches else []

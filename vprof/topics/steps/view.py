"""Every phase's budget, and the steps themselves."""

from vprof.phrases import figure, milliseconds
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.steps.analysis import Steps
from vprof.topics.steps.words import (
    HOST_WORTH_TELLING,
    batch_table,
    budget_bars,
    host_words,
    steps_words,
    verdict_words,
    why_left_out,
)
from vprof.trace.phases import Phase

_STEPS = (
    Column("step", "step", "d"),
    Column("phase", "phase"),
    Column("start_ns", "starts at s", lambda ns: f"{ns / 1e9:,.3f}"),
    Column("duration_ms", "ms", figure),
    Column("requests", "requests", ","),
    Column("tokens", "tokens", ","),
    Column("idle_host_ms", "waiting for CPU, ms", figure),
    Column("note", "left out as"),
)


@shows(Phase)
def phase_view(phase: Phase) -> list[Block]:
    return [Text(verdict_words(phase), "strong"), *budget_bars(phase), *batch_table(phase)]


def phase_in_full(phase: Phase, in_the_overview: bool = False) -> list[Block]:
    """`in_the_overview`: the page has given its rate and its bars already."""
    blocks: list[Block] = [Heading(steps_words(phase) + (" of unknown phase" if phase.name == "unknown" else ""))]
    if not in_the_overview:
        blocks.append(Text(verdict_words(phase), "strong"))
    if phase.step_ms and phase.spread_ms is not None:
        median, spread = milliseconds(phase.step_ms), milliseconds(phase.spread_ms)
        blocks.append(Text(f"The median step is {median}, and steps vary by {spread}."))
    waits_for_host = phase.share("idle_host") >= HOST_WORTH_TELLING
    if waits_for_host and phase.gpu_bound_tokens_per_s:
        rate = figure(phase.gpu_bound_tokens_per_s)
        blocks.append(Text(f"If the host kept up: {rate} tokens/s in all. Tokens from {phase.tokens_source}."))
    if not in_the_overview:
        blocks += [*budget_bars(phase), *batch_table(phase)]
    if doing := host_words(phase.host_activity, phase.budget_ms.get("idle_host", 0), phase.share("idle_host")):
        blocks.append(Text(doing))
    return blocks


@shows(Steps)
def steps_view(steps: Steps) -> list[Block]:
    if steps.steps.empty:
        return [Text("No steps were found.", "strong")]
    frame = steps.steps.assign(note=why_left_out(steps.steps))
    listing: list[Block] = [Heading(f"Steps, from {steps.source}"), Table(frame, _STEPS, limit=40)]
    return [*(block for phase in steps.phases.values() if phase for block in phase_in_full(phase)), *listing]

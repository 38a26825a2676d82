"""Every phase's budget, and the steps themselves."""

from vprof.analysis.summary import Steps
from vprof.phrases import figure, listed, milliseconds
from vprof.render.blocks import Block, Column, Heading, Table, Text
from vprof.render.views.budget import budget_blocks, steps_words, verdict_words

_WORTH_TELLING = 0.01  # of a step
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


def phases_view(steps: Steps) -> list[Block]:
    blocks: list[Block] = []
    for phase in filter(None, steps.phases.values()):
        unknown = " of unknown phase" if phase.name == "unknown" else ""
        blocks += [Heading(steps_words(phase) + unknown), Text(verdict_words(phase), "strong")]
        if phase.step_ms and phase.spread_ms is not None:
            blocks.append(
                Text(
                    f"The median step is {milliseconds(phase.step_ms)}, and steps vary by"
                    f" {milliseconds(phase.spread_ms)}."
                )
            )
        if phase.gpu_bound_tokens_per_s and phase.share("idle_host") >= _WORTH_TELLING:
            blocks.append(
                Text(
                    f"If the host kept up: {figure(phase.gpu_bound_tokens_per_s)} tokens/s in all. Tokens from"
                    f" {phase.tokens_source}."
                )
            )
        blocks += budget_blocks(phase)
        if phase.share("idle_host") >= _WORTH_TELLING and len(phase.host_activity):
            doing = listed(f"{row.activity} ({row.share:.0%})" for row in phase.host_activity.head(3).itertuples())
            blocks.append(Text(f"While the GPU waited for it, the CPU was in {doing}."))
    return blocks


def steps_view(steps: Steps) -> list[Block]:
    if steps.steps.empty:
        return [Text("No steps were found.", "strong")]
    frame = steps.steps
    note = (
        ("stall: " + frame["stall"].dropna())
        .reindex(frame.index)
        .fillna("last or incomplete")
        .mask(frame["steady"], "")
    )
    listing: list[Block] = [Heading(f"Steps, from {steps.source}"), Table(frame.assign(note=note), _STEPS, limit=40)]
    return [*phases_view(steps), *listing]

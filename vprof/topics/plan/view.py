"""The ranked table of changes, and what to type for each."""

from dataclasses import asdict

import pandas as pd

from vprof.phrases import counted, figure, milliseconds
from vprof.render.blocks import UNKNOWN, Block, Code, Column, Heading, Table, Text
from vprof.render.display import shows
from vprof.topics.plan.changes import MOST_CHANGES
from vprof.topics.plan.result import Expected, Outcome, Plan
from vprof.topics.plan.words import assumed_words, expected_words, signed_percent, span


@shows(Plan)
def plan_view(plan: Plan) -> list[Block]:
    return [Heading("Plan"), *plan_opening(plan), *plan_details(plan)]


@shows(Expected)
def expected_brief(expected: Expected) -> list[Block]:
    return [Text(f"{expected_words(expected)} {assumed_words(expected)}".strip())]


def plan_opening(plan: Plan) -> list[Block]:
    now, baseline = plan.now, plan.baseline
    if now.fits is False:
        blocks: list[Block] = [Text(f"The model does not fit on {now.label}. {now.how}", "strong")]
    else:
        basis = f"measured, from {baseline.measured_source}" if baseline.measured_step_ms else "predicted"
        blocks = [Text(f"Now, on {now.label}: {_rate_words(now)} ({basis}).", "strong")]
    if plan.expected and plan.expected.verdict:
        blocks.append(Text(expected_words(plan.expected)))
    if not plan.outcomes:
        return [*blocks, Text("No change that vprof knows of would make it fit.")]
    if plan.calibrated_on:
        blocks.append(Text(f"The tokens/s below are predicted, and calibrated on {plan.calibrated_on}."))
    else:
        blocks.append(Text("The tokens/s below are predicted for a healthy deployment, from no measurement of yours."))
    if plan.calibrated_on and plan.expected and plan.expected.verdict == "well below":
        blocks.append(Text("They carry this run's slowness with them: first find its cause, below.", "warning"))
    return [*blocks, _table(plan)]


def plan_details(plan: Plan) -> list[Block]:
    blocks: list[Block] = []
    for number, outcome in enumerate(plan.outcomes, 1):
        sentences = [outcome.how]
        if outcome.fits is not False:
            sentences += [*outcome.assumptions, _break_even_words(outcome, plan.now)]
        if any(sentences) or outcome.flags:
            blocks.append(Text(f"{number}. {_capitalised(outcome.label)}. {' '.join(filter(None, sentences))}".strip()))
            blocks += [Code(f"vllm serve ... {outcome.flags}")] if outcome.flags else []
    return [
        *([Heading("What to do for each"), *blocks] if blocks else []),
        Heading("Assumptions"),
        *(Text(f"- {sentence}", "muted") for sentence in [*_memory_words(plan.now), *plan.assumptions]),
    ]


def _capitalised(words: str) -> str:
    return words[0].upper() + words[1:]


def _rate_words(now: Outcome) -> str:
    if not (now.tokens_per_s_per_request and now.tokens_per_s):
        return f"{milliseconds(now.step_ms or 0)} a step, with speculation of unknown yield"
    each = f"{figure(now.tokens_per_s_per_request)} tokens/s per request"
    if now.tokens_per_s == now.tokens_per_s_per_request:
        return each
    return f"{each} and {figure(now.tokens_per_s)} in all, with {counted(now.batch, 'request')} at once"


def _break_even_words(outcome: Outcome, now: Outcome) -> str:
    even = outcome.break_even_acceptance
    if even is None or (outcome.draft_tokens, outcome.acceptance) == (now.draft_tokens, now.acceptance):
        return ""
    if even >= 1 + outcome.draft_tokens:
        return "Speculation cannot break even: a step would take longer than all its tokens do now."
    return f"Speculation breaks even at {even:.1f} tokens a step."


def _memory_words(now: Outcome) -> list[str]:
    if not now.kv_cache_tokens or now.fits is False:
        return []
    cache = f"leaves the KV cache room for about {float(f'{now.kv_cache_tokens:.2g}'):,.0f} tokens"
    return [f"Each GPU holds {figure(now.weights_gib)} GiB of weights, which {cache}."]


def _table(plan: Plan) -> Table:
    has_rates = any(outcome.tokens_per_s for outcome in plan.outcomes)
    rows = [{"number": number, **_row(outcome)} for number, outcome in enumerate(plan.outcomes, 1)]
    rates = [
        Column("tokens_per_s_per_request", "per request", figure),
        Column("range", "range"),
        Column("gain_percent", "gain", signed_percent),
        Column("tokens_per_s", "in all", figure),
        Column("range_in_all", "range"),
    ]
    steps = [Column("step_ms", "ms a step", figure), Column("range_ms", "range"), rates[2]]
    opening = [Column("number", "", "d"), Column("label", "change"), Column("fit", "fits")]
    everyone_has_rates = has_rates and all(each.tokens_per_s or not each.step_ms for each in plan.outcomes)
    return Table(pd.DataFrame(rows), [*opening, *(rates if everyone_has_rates else steps)], MOST_CHANGES)


def _row(outcome: Outcome) -> dict[str, object]:
    """A setup that does not fit would not reach its figures, so it shows none."""
    figures = asdict(outcome)
    if outcome.fits is False:
        figures = dict.fromkeys(figures)

    def range_of(name: str) -> str | None:
        return span(figures[f"{name}_low"], figures[f"{name}_high"]) if figures[name] else None

    return figures | {
        "label": outcome.label,
        "fit": {True: "yes", False: "no", None: UNKNOWN}[outcome.fits],
        "range": range_of("tokens_per_s_per_request"),
        "range_in_all": range_of("tokens_per_s"),
        "range_ms": range_of("step_ms"),
    }

"""What two or more runs must offer to be set side by side, and how to compare like with like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.analysis.comm.lateness import Lateness
from vprof.analysis.phases import known
from vprof.analysis.steps import ROWS
from vprof.phrases import listed, step_noun
from vprof.tables.bench import Bench

_LIKE_LENGTHS = 1.25


@dataclass(frozen=True, eq=False)
class Comparable:
    label: str
    tp: int | None
    ranks: int
    gpu: str | None
    model: str | None
    context: float | None  # tokens in a decoding request, or in its prompt
    lateness: Mapping[str, Lateness | None]  # by phase
    stacks: bool
    simulated: bool
    steps: pd.DataFrame  # the steady ones
    kernels: pd.DataFrame  # phase, name, role, own_ms in a mean step and rank; phase "" is the whole capture
    bench: Bench | None


@dataclass(frozen=True)
class Pace:
    """One run's steps of one phase."""

    steps: int
    batch: int | None
    tokens: float | None  # scheduled in a mean step
    step_ms: float
    error_ms: float | None  # two standard errors of that mean
    tokens_per_s: float | None
    budget_ms: dict[str, float]


def paces(runs: Sequence[Comparable], phase: str) -> list[Pace]:
    """At the size that all the runs have most steps of; where they share none, each over all its steps."""
    size = "requests" if phase == "decode" else "tokens"
    steps = [run.steps[run.steps["phase"] == phase] for run in runs]
    shared = pd.concat([own[size].value_counts() for own in steps], axis=1).dropna()
    if len(shared):
        steps = [own[own[size] == shared.min(axis=1).sort_index().idxmax()] for own in steps]
    return [_pace(own) for own in steps]


def _pace(steps: pd.DataFrame) -> Pace:
    batch = steps["requests"].mode()
    return Pace(
        steps=len(steps),
        batch=int(batch.iloc[-1]) if len(batch) else None,
        tokens=known(steps["tokens"].mean()),
        step_ms=float(steps["ms"].mean()),
        error_ms=known(2 * steps["ms"].std() / np.sqrt(len(steps))),
        tokens_per_s=known(1000 * steps["counted"].sum(skipna=False) / steps["ms"].sum()),
        budget_ms=steps[list(ROWS)].mean().dropna().to_dict(),
    )


def shared_phases(runs: Sequence[Comparable]) -> list[str]:
    return [
        phase
        for phase in ("decode", "prefill", "mixed", "unknown")
        if all((run.steps["phase"] == phase).any() for run in runs)
    ]


def differences(runs: Sequence[Comparable]) -> list[str]:
    benches = [run.bench for run in runs if run.bench]
    aspects: dict[str, Sequence[object]] = {
        "GPUs": [run.gpu for run in runs],
        "models": [run.model for run in runs],
        "profiler settings": ["stacks on" if run.stacks else "stacks off" for run in runs if run.ranks],
        "graphs": [
            "traced whole" if run.steps["graph"].any() else "traced by node"
            for run in runs
            if run.steps["graphs"].any()
        ],
        "kinds of step": [
            "with draft tokens" if run.steps["speculative"].any() else "without draft tokens"
            for run in runs
            if (run.steps["phase"] == "decode").any()
        ],
        "origins": ["simulated" if run.simulated else "real" for run in runs],
        "loads": [f"{bench.concurrency} concurrent" for bench in benches if bench.concurrency],
        "benchmarks": [bench.kind for bench in benches],
    }
    warnings = [warning for what, values in aspects.items() for warning in differ(what, values)]
    lengths = {
        "input tokens": [bench.input_tokens for bench in benches],
        "output tokens": [bench.output_tokens for bench in benches],
        "tokens of context": [run.context for run in runs],
    }
    for unit, values in lengths.items():
        if (given := list(filter(None, values))) and max(given) > _LIKE_LENGTHS * min(given):
            warnings += differ("loads", [f"about {length:,.0f} {unit}" for length in given])
    return warnings


def load_differences(phase: str, measured: Sequence[Pace]) -> list[str]:
    if phase == "decode":
        return differ("loads", [pace.batch and f"batch {pace.batch}" for pace in measured])
    return differ("loads", [pace.tokens and f"{pace.tokens:,.0f} tokens a {step_noun(phase)}" for pace in measured])


def differ(what: str, values: Sequence[object]) -> list[str]:
    distinct = list(dict.fromkeys(value for value in values if value))
    return [f"The runs' {what} differ: {listed(distinct)}."] if len(distinct) > 1 else []


def likely_context(steps: pd.DataFrame) -> float | None:
    """The prompts' length, where the capture saw as many prompts as it saw requests decode."""
    prefill, decode = (steps[steps["phase"] == phase] for phase in ("prefill", "decode"))
    requests = prefill["requests"].sum()
    return known(prefill["tokens"].sum(skipna=False) / requests) if requests >= decode["requests"].max() > 0 else None

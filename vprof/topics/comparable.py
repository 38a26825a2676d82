"""What two or more runs must offer to be set side by side, and how to compare like with like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof import thresholds
from vprof.catalog.roles import ROWS
from vprof.errors import VprofError
from vprof.phrases import listed, step_noun
from vprof.result import known
from vprof.run.loaded import LoadedRun
from vprof.tables.bench import Bench
from vprof.topics.kernels.analysis import shares_of
from vprof.trace.comm.lateness import Lateness
from vprof.trace.rank.tables import marked_context
from vprof.trace.step_tables import kernels_by_phase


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
class StepTiming:
    """One run's steps of one phase."""

    steps: int
    batch: int | None
    tokens: float | None  # scheduled in a mean step
    step_ms: float
    error_ms: float | None  # two standard errors of that mean
    tokens_per_s: float | None
    budget_ms: dict[str, float]


def comparable(run: LoadedRun) -> Comparable:
    trace, benches = run.trace, run.documents.benches
    if len(benches) > 1:
        raise VprofError(f"{run.label}: holds {len(benches)} benchmark results, and a run is one. Name the files.")
    bench = benches[0] if benches else None
    model = run.deployment.model or (bench.model if bench else None)
    return Comparable(
        label=run.label,
        tp=run.deployment.tp,
        ranks=max(len(trace.ranks), trace.expected_ranks or 0) if trace.ranks else 0,
        gpu=run.deployment.gpu,
        model=model.rstrip("/").rpartition("/")[2] if model else None,
        context=marked_context(trace.tables) or likely_context(trace.steps),
        lateness=trace.lateness,
        stacks=run.has_trace and run.health.stacks,
        simulated=trace.simulated,
        steps=trace.steps[trace.steps["steady"]],
        kernels=_kernel_times(run),
        bench=bench,
    )


def _kernel_times(run: LoadedRun) -> pd.DataFrame:
    columns, tables = ["phase", "name", "role", "own_ms"], run.trace.tables
    if shares := shares_of(run):
        return shares.kernels.assign(phase="", own_ms=shares.kernels["total_ms"] / len(shares.tables))[columns]
    if not tables:
        return pd.DataFrame(columns=columns)
    whole_capture = pd.concat(table.totals for table in tables).assign(phase="")
    times = pd.concat([kernels_by_phase(run.trace), whole_capture]) if len(run.trace.steps) else whole_capture
    return times.assign(own_ms=times["own_ns"] / len(tables) / 1e6)[columns]


def step_timings(runs: Sequence[Comparable], phase: str) -> list[StepTiming]:
    """At the size that all the runs have most steps of; where they share none, each over all its steps."""
    size = "requests" if phase == "decode" else "tokens"
    steps = [run.steps[run.steps["phase"] == phase] for run in runs]
    shared = pd.concat([own[size].value_counts() for own in steps], axis=1).dropna()
    if len(shared):
        steps = [own[own[size] == shared.min(axis=1).sort_index().idxmax()] for own in steps]
    return [_timing(own) for own in steps]


def _timing(steps: pd.DataFrame) -> StepTiming:
    batch = steps["requests"].mode()
    return StepTiming(
        steps=len(steps),
        batch=int(batch.iloc[-1]) if len(batch) else None,
        tokens=known(steps["tokens"].mean()),
        step_ms=float(steps["ms"].mean()),
        error_ms=known(2 * steps["ms"].std() / np.sqrt(len(steps))),
        tokens_per_s=known(1000 * steps["counted"].sum(skipna=False) / steps["ms"].sum()),
        budget_ms=steps[list(ROWS)].mean().dropna().to_dict(),
    )


def bench_timings(runs: Sequence[Comparable]) -> list[StepTiming]:
    """A benchmark has no steps: the time for a token stands for one."""
    benches = [run.bench for run in runs if run.bench]
    for name in ("tokens_per_s", "total_tokens_per_s", "latency_s"):
        if all(values := [getattr(bench, name) for bench in benches]):
            times_ms = [1000 * value if name == "latency_s" else 1000 / value for value in values]
            return [
                StepTiming(0, bench.concurrency, None, ms, None, bench.tokens_per_s, {})
                for bench, ms in zip(benches, times_ms, strict=True)
            ]
    raise VprofError("The benchmarks share no figure: compare results of one kind, in which requests completed.")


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
        if (given := list(filter(None, values))) and max(given) > thresholds.LIKE_LENGTHS * min(given):
            warnings += differ("loads", [f"about {length:,.0f} {unit}" for length in given])
    return warnings


def load_differences(phase: str, measured: Sequence[StepTiming]) -> list[str]:
    if phase == "decode":
        return differ("loads", [timing.batch and f"batch {timing.batch}" for timing in measured])
    return differ(
        "loads", [timing.tokens and f"{timing.tokens:,.0f} tokens a {step_noun(phase)}" for timing in measured]
    )


def differ(what: str, values: Sequence[object]) -> list[str]:
    distinct = list(dict.fromkeys(value for value in values if value))
    return [f"The runs' {what} differ: {listed(distinct)}."] if len(distinct) > 1 else []


def likely_context(steps: pd.DataFrame) -> float | None:
    """The prompts' length, where the capture saw as many prompts as it saw requests decode."""
    prefill, decode = (steps[steps["phase"] == phase] for phase in ("prefill", "decode"))
    requests = prefill["requests"].sum()
    return known(prefill["tokens"].sum(skipna=False) / requests) if requests >= decode["requests"].max() > 0 else None

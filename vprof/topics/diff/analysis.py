"""What changed between two runs, beside how much steps vary anyway."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from vprof.catalog.kernel_names import short_name
from vprof.errors import VprofError
from vprof.result import Result
from vprof.run.loaded import LoadedRun
from vprof.topics.comparable import (
    Comparable,
    bench_timings,
    comparable,
    differ,
    differences,
    load_differences,
    shared_phases,
    step_timings,
)
from vprof.topics.diff.serving import ServingDiff, diff_serving
from vprof.topics.diff.starts import StartupDiff, diff_startup
from vprof.topics.startup.analysis import holds_a_start, startup_of

_PHASE_COLUMNS = [
    "phase",
    "before_ms",
    "after_ms",
    "change_percent",
    "noise_percent",
    "before_tokens_per_s",
    "after_tokens_per_s",
]


@dataclass(frozen=True, eq=False)
class Diff(Result):
    before: str
    after: str
    phases: pd.DataFrame  # of a mean step, or of a benchmark's token: _PHASE_COLUMNS. Above 0% is slower
    budget: pd.DataFrame  # phase, row, before_ms, after_ms, change_ms
    kernels: pd.DataFrame  # phase (missing for the whole capture), name, role, before_ms, after_ms, change_ms
    startup: StartupDiff | None
    serving: ServingDiff | None
    slower_percent: dict[str, float]  # for each thing that both runs timed, how much longer it takes now
    simulated: bool
    warnings: list[str]


def analyse_diff(before: LoadedRun, after: LoadedRun) -> Diff:
    startup = serving = None
    if holds_a_start(before) and holds_a_start(after):
        startup = diff_startup(startup_of(before), startup_of(after))
    if before.log.serving and after.log.serving:
        serving = diff_serving(before.log.serving, after.log.serving)
    return _diff(comparable(before), comparable(after), startup, serving if serving and len(serving.by_batch) else None)


def _diff(before: Comparable, after: Comparable, startup: StartupDiff | None, serving: ServingDiff | None) -> Diff:
    runs = [before, after]
    measured = {phase: step_timings(runs, phase) for phase in shared_phases(runs)}
    warnings = differences(runs) + differ("numbers of ranks", [run.ranks for run in runs])
    warnings += [warning for phase, pair in measured.items() for warning in load_differences(phase, pair)]
    kernels = _kernels(before, after, list(measured) or [""])
    if before.bench and after.bench:
        measured["benchmark"] = bench_timings(runs)
    rows, budget = [], []
    for phase, (old, new) in measured.items():
        noise = (
            np.nan
            if old.error_ms is None or new.error_ms is None
            else 100 * np.hypot(old.error_ms, new.error_ms) / old.step_ms
        )
        rows.append(
            (
                phase,
                old.step_ms,
                new.step_ms,
                100 * (new.step_ms / old.step_ms - 1),
                noise,
                old.tokens_per_s,
                new.tokens_per_s,
            )
        )
        budget += [
            (phase, row, ms, new.budget_ms[row], new.budget_ms[row] - ms)
            for row, ms in old.budget_ms.items()
            if new.budget_ms
        ]
    if not rows and kernels.empty and not serving and not (startup and len(startup.phases)):
        if before.kernels.empty != after.kernels.empty:
            empty = before if before.kernels.empty else after
            raise VprofError(
                f"The runs have nothing in common to compare: {empty.label} holds no GPU work. See vprof doctor for"
                " what it can tell."
            )
        raise VprofError(
            f"{before.label} and {after.label} have nothing in common to compare: give two traces, two logs or two"
            " benchmark results."
        )
    slower = {row[0]: row[3] for row in rows}
    if "decode" in measured and any(run.steps["speculative"].any() for run in runs):
        old, new = measured["decode"]
        # A step that checks draft tokens takes longer and gives more.
        if old.tokens_per_s and new.tokens_per_s:
            slower["decode"] = 100 * (old.tokens_per_s / new.tokens_per_s - 1)
        else:
            warnings.append("Under speculation a longer step may give more tokens. Put each run's log in its folder.")
    if startup and startup.change_percent is not None:
        slower["startup"] = startup.change_percent
    if serving and serving.change_percent is not None:
        slower["serving"] = 100 * (100 / (100 + serving.change_percent) - 1)
    if not rows and len(kernels):
        warnings.append(
            "The runs share no timed steps, so kernels are compared over the whole captures, which may differ in"
            " length."
        )
    return Diff(
        before.label,
        after.label,
        pd.DataFrame(rows, columns=_PHASE_COLUMNS).astype(dict.fromkeys(_PHASE_COLUMNS[1:], float)),
        pd.DataFrame(budget, columns=["phase", "row", "before_ms", "after_ms", "change_ms"]),
        kernels,
        startup,
        serving,
        slower,
        before.simulated or after.simulated,
        warnings,
    )


def _kernels(before: Comparable, after: Comparable, phases: list[str]) -> pd.DataFrame:
    if before.kernels.empty or after.kernels.empty:
        phases = []
    sides = {}
    for column, run in (("before_ms", before), ("after_ms", after)):
        # By short name, since a new build may change a kernel's template arguments alone.
        own = run.kernels[run.kernels["phase"].isin(phases)]
        sides[column] = own.assign(name=own["name"].map(short_name)).groupby(["phase", "name", "role"])["own_ms"].sum()
    table = pd.concat(sides, axis=1).astype(float).fillna(0).reset_index()
    table = table.assign(
        change_ms=table["after_ms"] - table["before_ms"], phase=table["phase"].mask(table["phase"] == "")
    )
    return table.sort_values("change_ms", key=abs, ascending=False, ignore_index=True, kind="stable")

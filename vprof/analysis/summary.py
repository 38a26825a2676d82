"""The whole answer for a run."""

import math
from dataclasses import dataclass, field

import pandas as pd

from vprof.analysis.ceiling import Ceiling
from vprof.analysis.comm.report import Comm
from vprof.analysis.findings.finding import Finding
from vprof.analysis.joined import Joined
from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.kernels import Kernels
from vprof.analysis.moe import Moe
from vprof.analysis.phases import Phase
from vprof.analysis.result import NOT_IN_JSON, Result
from vprof.analysis.serving import Serving
from vprof.analysis.startup.result import Start, Startup
from vprof.analysis.steps import ROWS
from vprof.tables.bench import Bench, LinkTest

SCHEMA = 1
_LONG_PRELUDE_S = 1


@dataclass(frozen=True, eq=False)
class Steps(Result):
    source: str | None  # how they were found
    phases: dict[str, Phase | None]
    steps: pd.DataFrame


@dataclass(frozen=True, eq=False)
class Summary(Result):
    schema: int
    simulated: bool
    engine: str | None
    ranks: pd.DataFrame
    span_ms: float | None  # from the first GPU operation to the last, on the mean rank
    roles_ms: dict[str, float]
    step_source: str | None
    output_tokens: int | None  # in all the steps, where the plug-in counted them
    phases: dict[str, Phase | None]
    stalls: pd.DataFrame
    comm: Comm | None
    moe: Moe | None
    ceiling: Ceiling | None
    starts: tuple[Start, ...]
    serving: Serving | None
    benchmarks: list[Bench]
    notes: list[str]  # what the figures do and do not cover
    findings: list[Finding]
    kernels: Kernels | KernelShares | None = field(metadata=NOT_IN_JSON)
    startup: Startup | None = field(metadata=NOT_IN_JSON)
    links: list[LinkTest] = field(metadata=NOT_IN_JSON)


def step_frame(joined: Joined) -> pd.DataFrame:
    steps = joined.steps.rename(
        columns={"ms": "duration_ms", "output": "output_tokens", **{row: f"{row}_ms" for row in ROWS}}
    )
    counts = {name: steps[name].round().astype("Int64") for name in ("requests", "tokens")}
    columns = [
        "phase",
        "start_ns",
        "duration_ms",
        "requests",
        "tokens",
        "output_tokens",
        "steady",
        "stall",
        *(f"{row}_ms" for row in ROWS),
    ]
    return steps.assign(**counts)[columns].reset_index()


def budget_frame(phases: dict[str, Phase | None]) -> pd.DataFrame:
    rows = [
        (name, row, ms, phase.share(row))
        for name, phase in phases.items()
        if phase
        for row, ms in phase.budget_ms.items()
    ]
    return pd.DataFrame(rows, columns=["phase", "row", "ms", "share"]).astype({"ms": float, "share": float})


def trace_notes(joined: Joined, windowed: bool) -> list[str]:
    settings, notes = joined.settings, []
    if not windowed and (first_s := joined.steps["start_ns"].min() / 1e9) >= _LONG_PRELUDE_S:
        notes.append(
            f"The first {first_s:,.1f} s, such as a server's start, hold no steps and are in no rate. To leave them out"
            f" of vprof kernels and vprof comm too, pass --window {math.floor(100 * first_s - 1) / 100}:"
        )
    if joined.pipelined and len(joined.steps):
        notes.append(
            "With pipeline parallelism a step is one stage's, and a request waits several for each token: see the log"
            " for its rate. A stage's wait for another counts as idle time."
        )
    apart = len(joined.pairing.teams) > 1 and not joined.matching.unsplit_reason
    unlike = (joined.by_rank.groupby("step")["requests"].nunique() > 1).mean() > 0.1
    if len(joined.steps) and ((settings.dp or 1) > 1 or ((apart or unlike) and not joined.pipelined)):
        notes.append("The ranks do not all serve the same requests: rates are those of one replica, not of them all.")
    if len(joined.steps) == 1 and joined.steps["is_last"].all():
        notes.append(
            "The capture holds one step, timed to its last GPU operation: the host's time between steps is missing."
        )
    return notes

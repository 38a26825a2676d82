"""The steps, and each rank's budget."""

from dataclasses import dataclass

import pandas as pd

from vprof.result import Result
from vprof.run.loaded import LoadedRun, once_per_run
from vprof.topics.kernels.analysis import shares_of
from vprof.topics.kernels.shares import KernelShares
from vprof.trace.phases import Phase
from vprof.trace.step_tables import step_frame


@dataclass(frozen=True, eq=False)
class Steps(Result):
    source: str | None  # how they were found
    phases: dict[str, Phase | None]
    steps: pd.DataFrame


@dataclass(frozen=True, eq=False)
class RankBudgets:
    phase: str | None  # None where no step was timed: then it is busy time in the whole capture
    ms: pd.DataFrame  # a row for each rank, and a column for each budget row


@once_per_run
def steps_of(run: LoadedRun) -> Steps:
    return Steps(run.trace.step_source, run.trace.phases, step_frame(run.trace))


def budgets_of(run: LoadedRun) -> RankBudgets | KernelShares | None:
    """The best account of the GPU's time that the inputs give."""
    trace, phase = run.trace, run.trace.main_phase
    if phase and phase.budget_ms:
        return RankBudgets(phase.name, trace.budget_by_rank(phase.name))
    if shares := shares_of(run):
        return shares
    own_ns = [table.totals.groupby("role")["own_ns"].sum() for table in trace.tables]
    return (
        RankBudgets(None, pd.DataFrame(own_ns, [rank.rank for rank in trace.ranks]) / 1e6) if trace.roles_ms else None
    )

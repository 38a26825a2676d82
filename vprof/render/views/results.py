"""The view of any result."""

from collections.abc import Callable
from typing import Any

from vprof.analysis.ceiling import Ceiling
from vprof.analysis.comm.report import Comm
from vprof.analysis.diff import Diff
from vprof.analysis.experts import ExpertLoad
from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.kernels import Kernels
from vprof.analysis.moe import Moe, MoeTime
from vprof.analysis.phases import Phase
from vprof.analysis.result import Result
from vprof.analysis.scaling import Scaling
from vprof.analysis.serving import Serving, ServingDiff
from vprof.analysis.startup import Startup, StartupDiff
from vprof.analysis.summary import Steps, Summary
from vprof.render.blocks import Block, Text
from vprof.render.views import (
    budget,
    ceiling,
    comm,
    diff,
    experts,
    kernel_tables,
    kernels,
    moe,
    scaling,
    serving,
    startup,
    steps,
    summary,
)

_VIEWS: dict[type[Result], Callable[[Any], list[Block]]] = {
    Ceiling: ceiling.ceiling_view,
    Comm: comm.comm_view,
    Diff: diff.diff_view,
    ExpertLoad: experts.experts_view,
    KernelShares: kernel_tables.kernel_tables_view,
    Kernels: kernels.kernels_view,
    Moe: moe.moe_view,
    MoeTime: moe.moe_time_view,
    Phase: lambda phase: [Text(budget.verdict_words(phase), "strong"), *budget.budget_blocks(phase)],
    Scaling: scaling.scaling_view,
    Serving: serving.serving_view,
    ServingDiff: serving.serving_diff_view,
    Startup: startup.startup_view,
    StartupDiff: startup.startup_diff_view,
    Steps: steps.steps_view,
    Summary: summary.summary_view,
}


def view_of(result: Result) -> list[Block]:
    return _VIEWS[type(result)](result)

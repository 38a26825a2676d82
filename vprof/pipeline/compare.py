"""Several runs side by side."""

from collections.abc import Sequence

import pandas as pd

from vprof.analysis.compare import Comparable, likely_context
from vprof.analysis.diff import Diff, analyse_diff
from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.scaling import Scaling, analyse_scaling
from vprof.analysis.serving import diff_serving
from vprof.analysis.startup.diff import diff_startup
from vprof.errors import VprofError
from vprof.pipeline.answers import Answers


def scale(runs: Sequence[Answers], tp_sizes: Sequence[int] | None) -> Scaling:
    return analyse_scaling([_comparable(run) for run in runs], tp_sizes)


def compare(before: Answers, after: Answers) -> Diff:
    startup = diff_startup(before.startup, after.startup) if before.startup and after.startup else None
    serving = diff_serving(before.serving, after.serving) if before.serving and after.serving else None
    return analyse_diff(
        _comparable(before), _comparable(after), startup, serving if serving and len(serving.by_batch) else None
    )


def _comparable(run: Answers) -> Comparable:
    joined, benches = run.joined, run.documents.benches
    if len(benches) > 1:
        raise VprofError(f"{run.label}: holds {len(benches)} benchmark results, and a run is one. Name the files.")
    bench = benches[0] if benches else None
    model = run.settings.model or (bench.model if bench else None)
    return Comparable(
        label=run.label,
        tp=run.settings.tp,
        ranks=max(len(joined.ranks), joined.expected_ranks or 0) if joined.ranks else 0,
        gpu=run.settings.gpu,
        model=model.rstrip("/").rpartition("/")[2] if model else None,
        context=joined.context or likely_context(joined.steps),
        lateness=joined.lateness,
        stacks=bool(run.evidence and run.evidence.health.stacks),
        simulated=joined.simulated,
        steps=joined.steps[joined.steps["steady"]],
        kernels=_kernel_times(run),
        bench=bench,
    )


def _kernel_times(run: Answers) -> pd.DataFrame:
    columns = ["phase", "name", "role", "own_ms"]
    if isinstance(run.kernels, KernelShares):
        return run.kernels.kernels.assign(phase="", own_ms=run.kernels.kernels["total_ms"] / len(run.kernels.tables))[
            columns
        ]
    tables = run.joined.tables
    if not tables:
        return pd.DataFrame(columns=columns)
    times = pd.concat(frame for table in tables for frame in (table.by_phase, table.totals.assign(phase="")))
    return times.assign(own_ms=times["own_ns"] / len(tables) / 1e6)[columns]

"""The report's figures, in matplotlib.

Each draws on `ax`, or on a new figure, and returns the Axes. VprofError says why the inputs cannot give a figure.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.transforms import ScaledTranslation

from vprof.api import Run, loaded_run
from vprof.errors import VprofError
from vprof.render.chart import Chart, NoChart
from vprof.run.loaded import LoadedRun
from vprof.topics.ceiling.analysis import ceiling_of
from vprof.topics.ceiling.charts import ceiling_chart
from vprof.topics.comm.analysis import comm_of
from vprof.topics.comm.charts import comm_chart, latency_chart
from vprof.topics.diff.analysis import Diff
from vprof.topics.diff.charts import main_change_chart
from vprof.topics.moe.analysis import moe_of
from vprof.topics.moe.charts import experts_chart
from vprof.topics.ops.analysis import ops_of
from vprof.topics.ops.charts import roofline_chart
from vprof.topics.plan.analysis import plan_for
from vprof.topics.plan.charts import plan_chart
from vprof.topics.requests.analysis import loads_of
from vprof.topics.requests.charts import concurrency_chart, distribution_chart
from vprof.topics.scaling.analysis import Scaling
from vprof.topics.scaling.charts import shortfall_chart, speedup_chart
from vprof.topics.serving.charts import serving_chart
from vprof.topics.startup.analysis import startup_of
from vprof.topics.startup.charts import startup_chart
from vprof.topics.steps.analysis import budgets_of, steps_of
from vprof.topics.steps.charts import budget_chart, step_times_chart, timeline_charts
from vprof.topics.steps.typical import typical_step

__all__ = [
    "budget",
    "ceiling",
    "comm",
    "concurrency",
    "diff",
    "experts",
    "first_tokens",
    "gaps",
    "latency",
    "plan",
    "roofline",
    "scaling",
    "serving",
    "shortfall",
    "startup",
    "step",
    "step_times",
]

_T = TypeVar("_T")
_WIDTH_IN = 9
_KEY_COLUMN_IN, _KEY_ROW_IN = 2.5, 0.22


def budget(run: Run, ax: Axes | None = None) -> Axes:
    """Each rank's mean step by budget row; without steps, its busy time by role."""
    return _of_run(lambda loaded: budget_chart(budgets_of(loaded)), run, ax)


def step_times(run: Run, ax: Axes | None = None) -> Axes:
    """Step time through the run, with stalls marked."""
    return _of_run(lambda loaded: step_times_chart(steps_of(loaded)), run, ax)


def step(run: Run, ax: Axes | None = None) -> Axes:
    """One typical step, all ranks on one clock. For a close-up, call `set_xlim` with milliseconds."""
    return _of_run(lambda loaded: timeline_charts(typical_step(loaded))[0], run, ax)


def comm(run: Run, ax: Axes | None = None) -> Axes:
    """Transfer and waiting by rank."""
    return _of_run(lambda loaded: comm_chart(comm_of(loaded), loaded.trace.main_phase), run, ax)


def latency(run: Run, ax: Axes | None = None) -> Axes:
    """Transfer time by message size, beside nccl-tests' if that is among the inputs."""
    return _of_run(lambda loaded: latency_chart(comm_of(loaded), loaded.documents.links), run, ax)


def experts(run: Run, ax: Axes | None = None) -> Axes:
    """Load by layer and expert."""
    return _of_run(lambda loaded: experts_chart(moe_of(loaded).experts), run, ax)


def ceiling(run: Run, ax: Axes | None = None) -> Axes:
    """The steps down from the ceiling to the measured rate."""
    return _of_run(lambda loaded: ceiling_chart(ceiling_of(loaded)), run, ax)


def plan(run: Run, ax: Axes | None = None, changes: Sequence[Mapping[str, object]] = ()) -> Axes:
    """The rate per request after each change, with its range. `changes` are as `run.plan()` takes them."""
    return _of_run(lambda loaded: plan_chart(plan_for(loaded, changes)), run, ax)


def roofline(run: Run, ax: Axes | None = None) -> Axes:
    """Each operation's TFLOP/s by its FLOPs for each byte, under what the GPU allows."""
    return _of_run(lambda loaded: roofline_chart(ops_of(loaded)), run, ax)


def serving(run: Run, ax: Axes | None = None) -> Axes:
    """Tokens/s through a log."""
    return _of_run(lambda loaded: serving_chart(loaded.log.serving), run, ax)


def first_tokens(run: Run, ax: Axes | None = None) -> Axes:
    """The time to the first token by percentile, for each load."""
    return _of_run(lambda loaded: distribution_chart(loads_of(loaded), "ttft_ms"), run, ax)


def gaps(run: Run, ax: Axes | None = None) -> Axes:
    """The gaps between tokens by percentile, for each load."""
    return _of_run(lambda loaded: distribution_chart(loads_of(loaded), "itl_ms"), run, ax)


def concurrency(run: Run, ax: Axes | None = None) -> Axes:
    """Tokens/s in all and per request, by the number of requests at once."""
    return _of_run(lambda loaded: concurrency_chart(loads_of(loaded)), run, ax)


def startup(run: Run, ax: Axes | None = None) -> Axes:
    """The timeline of the last start that got ready, else of the one that ran longest."""
    return _of_run(lambda loaded: startup_chart(startup_of(loaded)), run, ax)


def scaling(result: Scaling, ax: Axes | None = None) -> Axes:
    """Speed-up by tensor-parallel size, beside the ideal."""
    return _draw(speedup_chart(_checked(result, Scaling, "scaling")), result.simulated, ax)


def shortfall(result: Scaling, ax: Axes | None = None) -> Axes:
    """A step's budget at each tensor-parallel size, beside the ideal."""
    return _draw(shortfall_chart(_checked(result, Scaling, "scaling")), result.simulated, ax)


def diff(result: Diff, ax: Axes | None = None) -> Axes:
    """The change by budget row, in decode if both runs hold it; for two logs, by phase of the start."""
    return _draw(main_change_chart(_checked(result, Diff, "diff")), result.simulated, ax)


def _checked(given: object, wanted: type[_T], maker: str) -> _T:
    if isinstance(given, wanted):
        return given
    raise VprofError(f"This plot takes what vprof.{maker}() returns, not a {type(given).__name__}.")


def _of_run(make: Callable[[LoadedRun], Chart | NoChart], run: Run, ax: Axes | None) -> Axes:
    loaded = loaded_run(_checked(run, Run, "load"))
    if isinstance(chart := make(loaded), NoChart):
        raise VprofError(f"{loaded.label}: {chart.reason}")
    return _draw(chart, loaded.simulated, ax)


def _draw(chart: Chart | NoChart, simulated: bool, ax: Axes | None) -> Axes:
    if isinstance(chart, NoChart):
        raise VprofError(chart.reason)
    if ax is None:
        # Only here, since pyplot chooses a backend.
        from matplotlib import pyplot

        height_in = chart.height_in + 0.4 + _KEY_ROW_IN * math.ceil(len(chart.key) / 3)
        ax = pyplot.figure(figsize=(_WIDTH_IN, height_in), layout="constrained").add_subplot()
    chart.draw(ax)
    ax.set_title(chart.title + " (simulated)" * simulated, loc="left")
    if chart.key:
        ax.legend(
            handles=[Patch(color=colour, label=label) for label, colour in chart.key.items()],
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans),
            ncols=max(round(ax.bbox.width / ax.figure.dpi / _KEY_COLUMN_IN), 1),
            frameon=False,
        )
    return ax

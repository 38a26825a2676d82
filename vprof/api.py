"""The front door: load(), Run, scaling(), diff() and recipe()."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from vprof.errors import VprofError
from vprof.finding import Finding
from vprof.phrases import printable
from vprof.result import Result, json_keys, plain
from vprof.run import frames
from vprof.run.loaded import LoadedRun, load_run
from vprof.run.options import Options, parse_window
from vprof.topics import TOPICS, Listed
from vprof.topics.ceiling.result import Ceiling
from vprof.topics.comm.analysis import Comm
from vprof.topics.diff.analysis import Diff, analyse_diff
from vprof.topics.diff.gate import limit_from
from vprof.topics.moe.analysis import Moe
from vprof.topics.ops.result import Ops
from vprof.topics.plan.analysis import plan_for
from vprof.topics.plan.result import Plan
from vprof.topics.requests.analysis import Requests
from vprof.topics.scaling.analysis import Scaling, analyse_scaling
from vprof.topics.startup.result import Startup
from vprof.topics.steps.analysis import steps_of
from vprof.topics.summary.analysis import Summary, summary_of
from vprof.topics.summary.view import summary_view
from vprof.topics.together import findings_of
from vprof.topics.topic import Answer
from vprof.trace.step_tables import budget_frame

PathLike = str | os.PathLike[str]


class Run:
    """One run of a server. Make it with `load()`. Times are nanoseconds from its first GPU operation.

    It also has a method for each topic, such as `comm()` and `startup()`, which returns that topic's result.
    """

    def __init__(self, run: LoadedRun) -> None:
        self._run = run

    def __repr__(self) -> str:
        return f"<vprof.Run of {self._run.label}>"

    def _repr_html_(self) -> str:
        from vprof.render.html.markup import as_html

        return as_html(summary_view(self.summary()))

    if TYPE_CHECKING:
        # The topics' methods are added below, where type checkers cannot see them.
        def comm(self) -> Comm: ...
        def ops(self) -> Ops: ...
        def moe(self) -> Moe: ...
        def requests(self) -> Requests: ...
        def startup(self) -> Startup: ...
        def ceiling(self) -> Ceiling: ...

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row for each process and GPU that ran kernels or graphs."""
        return frames.whole_frame(self._run, "ranks")

    @cached_property
    def kernels(self) -> pd.DataFrame:
        """One row for each kernel, with its role, own time, step, layer and operation."""
        return frames.whole_frame(self._run, "kernels")

    @cached_property
    def graphs(self) -> pd.DataFrame:
        """One row for each CUDA graph replay whose kernels were not traced."""
        return frames.whole_frame(self._run, "graphs")

    @cached_property
    def memcpys(self) -> pd.DataFrame:
        """One row for each copy and set."""
        return frames.whole_frame(self._run, "memcpys")

    @cached_property
    def api_calls(self) -> pd.DataFrame:
        """One row for each CUDA call."""
        return frames.whole_frame(self._run, "api_calls")

    @cached_property
    def nvtx(self) -> pd.DataFrame:
        """One row for each NVTX range or mark, or each of PyTorch's annotations and operators."""
        return frames.whole_frame(self._run, "nvtx")

    @cached_property
    def collectives(self) -> pd.DataFrame:
        """One row for each collective and rank, split into transfer and waiting."""
        return frames.whole_frame(self._run, "collectives")

    def steps(self) -> pd.DataFrame:
        """One row for each step, with its phase, tokens and budget."""
        return steps_of(self._run).steps.copy()

    def budget(self) -> pd.DataFrame:
        """The mean steady step of each phase, by budget row."""
        return budget_frame(self._run.trace.phases)

    def findings(self) -> pd.DataFrame:
        """What is wrong and what to do, in the order to do it."""
        frame = pd.DataFrame(plain(findings_of(self._run)), columns=json_keys(Finding))
        return frame.astype({"gain_percent": float, "saves_s": float, "expected_gain_percent": float})

    def summary(self) -> Summary:
        """The whole answer."""
        return summary_of(self._run)

    def plan(self, *changes: Mapping[str, object]) -> Plan:
        """What each change, such as `{"tp": 2, "nodes": 2}`, would give. With none, the changes that make sense."""
        return plan_for(self._run, changes)

    def sql(self, query: str, parameters: Iterable[object] = ()) -> pd.DataFrame:
        """A SQLite query over tables named as the frames are, and `steps` and `budget`; `?` takes a parameter."""
        from vprof.topics.sql import query_run

        return query_run(self._run, query, parameters)

    def table(self, name: str) -> pd.DataFrame:
        """Any table of nsys's own export, as nsys wrote it."""
        return frames.nsys_table(self._run, name)


def _topic_method(listed: Listed, answer: Answer[Any]) -> Callable[[Run], Result]:
    def method(self: Run) -> Result:
        return answer.analyse(self._run)

    method.__name__, method.__qualname__, method.__doc__ = listed.name, f"Run.{listed.name}", listed.help
    return method


for _listed in TOPICS:
    # `steps` and `kernels` are frames on a Run, and `plan` takes arguments.
    if (_answer := _listed.topic.answer) and not hasattr(Run, _listed.name):
        setattr(Run, _listed.name, _topic_method(_listed, _answer))


def load(
    *inputs: PathLike,
    window: str | tuple[float | None, float | None] | None = None,
    step_range: str | None = None,
    batch: int | None = None,
    context: int | None = None,
    acceptance: float | None = None,
    gpu: str | None = None,
    bandwidth: float | None = None,
    tp: int | None = None,
    ep: int | None = None,
    weights: str | None = None,
    rate: float | None = None,
    pp: int | None = None,
    dp: int | None = None,
    nodes: int | None = None,
    link: str | None = None,
    kv_dtype: str | None = None,
    draft_tokens: int | None = None,
    nsys: PathLike | None = None,
    no_cache: bool = False,
    executor: Executor | None = None,
) -> Run:
    """Read reports, traces, logs, configs, routes, benchmarks, exports, folders or a server's URL as one run."""
    options = Options(
        None if window is None else parse_window(window),
        *(step_range, batch, context, acceptance, gpu, bandwidth, tp, ep, weights),
        *(rate, pp, dp, nodes, link, kv_dtype, draft_tokens),
        nsys=None if nsys is None else Path(nsys),
        no_cache=no_cache,
    )
    return Run(load_run([os.fspath(path) for path in inputs], options, executor))


def scaling(runs: Sequence[Run | PathLike], tp_sizes: Sequence[int] | None = None) -> Scaling:
    """Speed-up and efficiency by tensor-parallel size, and the shortfall by budget row."""
    return analyse_scaling([loaded_run(run) for run in runs], tp_sizes)


def diff(
    before: Run | PathLike,
    after: Run | PathLike,
    *,
    fail_above: float | None = None,
    judge: str | Iterable[str] | None = None,
) -> Diff:
    """What changed, by phase, budget row and kernel, or by phase of the start.

    With `fail_above`, a percentage, the result's `gate` says whether anything that `judge` names got slower by more.
    """
    limit = limit_from(fail_above, judge)
    return analyse_diff(loaded_run(before), loaded_run(after), limit)


def recipe(
    name: str,
    *inputs: PathLike,
    arguments: Sequence[str] = (),
    output: PathLike | None = None,
    nsys: PathLike | None = None,
    dask: str | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables of one of NVIDIA's `nsys recipe`s, by name. `output` is a new folder in which to keep its files."""
    from vprof.render.output import whole_output
    from vprof.run.recipes import recipe_tables

    paths = [os.fspath(path) for path in inputs]
    with nullcontext() if output is None else whole_output(Path(output), map(Path, paths), folder=True) as draft:
        return recipe_tables(name, paths, arguments, draft, None if nsys is None else Path(nsys), dask)


@contextmanager
def if_possible() -> Iterator[None]:
    """For a notebook's cell: where the inputs cannot give a plot or a result, it says what they lack and goes on."""
    try:
        yield
    except VprofError as error:
        print(f"Not shown. {printable(str(error))}")


def loaded_run(run: Run | PathLike) -> LoadedRun:
    return (run if isinstance(run, Run) else load(run))._run

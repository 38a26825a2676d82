"""The front door: load(), Run, scaling(), diff() and recipe()."""

import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import pandas as pd

from vprof.analysis.ceiling import Ceiling
from vprof.analysis.comm.report import Comm, no_comm
from vprof.analysis.diff import Diff
from vprof.analysis.findings.finding import Finding
from vprof.analysis.moe import Moe
from vprof.analysis.result import Result
from vprof.analysis.scaling import Scaling
from vprof.analysis.startup import Startup, analyse_startup
from vprof.analysis.summary import Summary, budget_frame
from vprof.options import Options, parse_window
from vprof.pipeline import compare, frames
from vprof.pipeline.answers import Answers
from vprof.render.terminal import as_text
from vprof.render.views.results import view_of

PathLike = str | os.PathLike[str]


class Run:
    """One run of a server. Make it with `load()`. Times are nanoseconds from its first GPU operation."""

    def __init__(self, answers: Answers) -> None:
        self._answers = answers

    def __repr__(self) -> str:
        return f"<vprof.Run of {self._answers.label}>"

    def _repr_html_(self) -> str:
        return _as_html(self.summary())

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row for each process and GPU that ran kernels or graphs."""
        return frames.whole_frame(self._answers, "ranks")

    @cached_property
    def kernels(self) -> pd.DataFrame:
        """One row for each kernel, with its role, own time and step."""
        return frames.whole_frame(self._answers, "kernels")

    @cached_property
    def graphs(self) -> pd.DataFrame:
        """One row for each CUDA graph replay whose kernels were not traced."""
        return frames.whole_frame(self._answers, "graphs")

    @cached_property
    def memcpys(self) -> pd.DataFrame:
        """One row for each copy and set."""
        return frames.whole_frame(self._answers, "memcpys")

    @cached_property
    def api_calls(self) -> pd.DataFrame:
        """One row for each CUDA call."""
        return frames.whole_frame(self._answers, "api_calls")

    @cached_property
    def nvtx(self) -> pd.DataFrame:
        """One row for each NVTX range or mark, or each of PyTorch's annotations and operators."""
        return frames.whole_frame(self._answers, "nvtx")

    @cached_property
    def collectives(self) -> pd.DataFrame:
        """One row for each collective and rank, split into transfer and waiting."""
        return frames.whole_frame(self._answers, "collectives")

    def steps(self) -> pd.DataFrame:
        """One row for each step, with its phase, tokens and budget."""
        return self._answers.steps.steps.copy()

    def budget(self) -> pd.DataFrame:
        """The mean steady step of each phase, by budget row."""
        return budget_frame(self._answers.joined.phases)

    def findings(self) -> pd.DataFrame:
        """What is wrong and what to do, in the order to do it."""
        frame = pd.DataFrame(map(vars, self._answers.findings), columns=list(Finding.__annotations__))
        return frame.astype({"gain_percent": float, "saves_s": float})

    def summary(self) -> Summary:
        """The whole answer."""
        return self._answers.summary

    def comm(self) -> Comm:
        """Transfer and waiting by rank, phase and size, and who is late."""
        return self._answers.comm or no_comm()

    def moe(self) -> Moe:
        """MoE time by layer and rank from a trace, and expert load from routes."""
        return self._answers.moe or Moe(None, None)

    def startup(self) -> Startup:
        """Each start's timeline and outcome."""
        return self._answers.startup or analyse_startup([])

    def ceiling(self) -> Ceiling:
        """The most tokens/s that memory bandwidth allows. Raises VprofError to ask for what is missing."""
        return self._answers.ceiling

    def sql(self, query: str, parameters: Iterable[object] = ()) -> pd.DataFrame:
        """A SQLite query over tables named as the frames are, and `steps` and `budget`; `?` takes a parameter."""
        from vprof.render.exports import tables

        named = [name for name in frames.FRAMES if re.search(rf"\b({name}|sqlite_\w+)\b", query, re.IGNORECASE)]
        pieces = (
            (name, frame.drop(columns="process", errors="ignore"))
            for name, frame in frames.pieces(self._answers, named)
        )
        return tables.query(pieces, query, parameters, frames.FRAMES)

    def table(self, name: str) -> pd.DataFrame:
        """Any table of nsys's own export, as nsys wrote it."""
        return frames.nsys_table(self._answers, name)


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
    nsys: PathLike | None = None,
    no_cache: bool = False,
    executor: Executor | None = None,
) -> Run:
    """Read reports, traces, logs, configs, routes, exports or folders of these as one run."""
    options = Options(
        None if window is None else parse_window(window),
        *(step_range, batch, context, acceptance, gpu, bandwidth, tp, ep, weights),
        nsys=None if nsys is None else Path(nsys),
        no_cache=no_cache,
    )
    return Run(Answers([os.fspath(path) for path in inputs], options, executor))


def scaling(runs: Sequence[Run | PathLike], tp_sizes: Sequence[int] | None = None) -> Scaling:
    """Speed-up and efficiency by tensor-parallel size, and the shortfall by budget row."""
    return compare.scale([answers_of(run) for run in runs], tp_sizes)


def diff(before: Run | PathLike, after: Run | PathLike) -> Diff:
    """What changed, by phase, budget row and kernel, or by phase of the start."""
    return compare.compare(answers_of(before), answers_of(after))


def recipe(
    name: str,
    *inputs: PathLike,
    arguments: Sequence[str] = (),
    output: PathLike | None = None,
    nsys: PathLike | None = None,
    dask: str | None = None,
) -> dict[str, pd.DataFrame]:
    """The tables of one of NVIDIA's `nsys recipe`s, by name. `output` is a new folder in which to keep its files."""
    from vprof.pipeline.recipes import recipe_tables
    from vprof.render.output import whole_output

    paths = [os.fspath(path) for path in inputs]
    with nullcontext() if output is None else whole_output(Path(output), map(Path, paths), folder=True) as draft:
        return recipe_tables(name, paths, arguments, draft, None if nsys is None else Path(nsys), dask)


def answers_of(run: Run | PathLike) -> Answers:
    return (run if isinstance(run, Run) else load(run))._answers


def _as_html(result: Result) -> str:
    from vprof.render.html.markup import as_html

    return as_html(view_of(result))


# Results know nothing of rendering, so it is here that they learn to show themselves.
_DISPLAY = {"__repr__": lambda result: as_text(view_of(result)), "_repr_html_": _as_html}
for _kind in Result.__subclasses__():  # each has a dataclass's own repr, which would hide one on Result
    for _name, _method in _DISPLAY.items():
        setattr(_kind, _name, _method)

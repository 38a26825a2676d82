"""What a page holds, and in what order."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import pandas as pd

from vprof import __version__
from vprof.analysis.diff import Diff
from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.result import Result
from vprof.analysis.scaling import Scaling
from vprof.errors import VprofError
from vprof.pipeline.answers import Answers
from vprof.render.blocks import Bars, Block, Code, Heading, Table, Text
from vprof.render.html.markup import TEMPLATES
from vprof.render.html.svg import WIDTHS_IN, svg
from vprof.render.plots import comm, compare, model, startup, steps
from vprof.render.plots.chart import Chart
from vprof.render.views.results import view_of
from vprof.render.views.steps import phases_view
from vprof.render.views.summary import findings_blocks

T = TypeVar("T")
Part = Block | Chart


def run_page(run: Answers) -> str:
    summary, moe = run.summary, run.moe
    faults = [finding for finding in summary.findings if finding.kind == "capture"]
    verdict = view_of(replace(summary, findings=faults))
    said = [block for block in verdict if isinstance(block, Text | Bars)]

    def unsaid(blocks: list[Block]) -> list[Block]:
        return [block for block in blocks if block not in said]

    main_first = dict(sorted(summary.phases.items(), key=lambda item: item[1] is not run.joined.main_phase))
    load_first = [*unsaid(_view(moe.experts)), *_view(moe.time)] if moe and moe.experts else _view(moe)
    sections: dict[str, Sequence[Part]] = {
        "Verdict": verdict,
        "Findings": findings_blocks([finding for finding in summary.findings if finding not in faults]),
        "Budget": [*_charts(run, steps.budget), *unsaid(phases_view(replace(run.steps, phases=main_first)))],
        "Timeline": _charts(run, steps.step_times, steps.timeline),
        "Communication": _with_charts(_view(run.comm), _charts(run, comm.comm, comm.latency)),
        "Experts": [*_charts(run, model.experts), *load_first],
        "Ceiling": _with_charts(_view(summary.ceiling), _charts(run, model.ceiling)),
        "Serving": _with_charts(unsaid(_view(run.serving)), _charts(run, steps.serving)),
        "Startup": _with_charts(_view(run.startup if summary.starts else None), _charts(run, startup.startup)),
        "Kernels": _kernels(run),
    }
    return _page("report", run.inputs.labels, sections, summary.simulated)


def scaling_page(scaling: Scaling) -> str:
    parts = _with_charts(view_of(scaling), _charts(scaling, compare.speedup, compare.shortfall))
    return _page("scaling", [], {"Scaling": parts}, scaling.simulated)


def diff_page(diff: Diff) -> str:
    """Each figure goes before the table of its changes."""
    charts, parts = compare.changes(diff), list[Part]()
    for block in view_of(diff):
        if isinstance(block, Table) and (chart := charts.pop(_subject(block.frame), None)):
            parts.append(chart)
        parts.append(block)
    return _page("diff", [], {"Diff": parts}, diff.simulated)


def _subject(changes: pd.DataFrame) -> str:
    if "change_s" in changes:
        return compare.START
    return changes["phase"].astype(object).fillna(compare.WHOLE_CAPTURE).iloc[0] if "change_ms" in changes else ""


def _view(result: Result | None) -> list[Block]:
    return view_of(result) if result else []


def _kernels(run: Answers) -> list[Block]:
    if not run.kernels or not run.kernels.roles_ms:
        return []
    blocks = view_of(run.kernels)
    if not isinstance(run.kernels, KernelShares):
        return blocks
    # The verdict has said all else that a kernel table tells.
    return [next(block for block in reversed(blocks) if isinstance(block, Table))]


def _charts(subject: T, *makers: Callable[[T], Chart | list[Chart]]) -> list[Chart]:
    """Those that the inputs can give."""
    charts = []
    for make in makers:
        try:
            made = make(subject)
        except VprofError:
            continue
        charts += made if isinstance(made, list) else [made]
    return charts


def _with_charts(blocks: Sequence[Block], charts: Sequence[Chart]) -> list[Part]:
    """The figures go after a view's opening words, and before its details."""
    # A view may open with its own title; any other heading begins the details.
    titled = len(blocks) > 1 and isinstance(blocks[0], Heading) and isinstance(blocks[1], Text)
    cut = titled + len(list(itertools.takewhile(lambda block: isinstance(block, Text | Code), blocks[titled:])))
    return [*blocks[:cut], *charts, *blocks[cut:]]


def _page(kind: str, inputs: Sequence[str], sections: Mapping[str, Sequence[Part]], simulated: bool) -> str:
    numbers = itertools.count()
    untitled = {title: [part for part in parts if part != Heading(title)] for title, parts in sections.items()}
    return TEMPLATES.get_template("page.html").render(
        kind=kind,
        inputs=inputs,
        sections={title: parts for title, parts in untitled.items() if parts},
        simulated=simulated,
        version=__version__,
        drawings=lambda chart: [svg(chart, width, next(numbers)) for width in WIDTHS_IN],
    )

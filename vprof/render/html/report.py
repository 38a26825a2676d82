"""What a page holds, and in what order."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from vprof import __version__
from vprof.analysis.diff import Diff
from vprof.analysis.kernel_tables import KernelShares
from vprof.analysis.scaling import Scaling
from vprof.analysis.summary import Summary
from vprof.errors import VprofError
from vprof.pipeline.answers import Answers
from vprof.render.blocks import Bars, Block, Heading, Table, Text
from vprof.render.colours import PHASE_COLOURS
from vprof.render.html.markup import TEMPLATES
from vprof.render.html.svg import WIDTHS_IN, svg
from vprof.render.plots import comm, compare, model, startup, steps
from vprof.render.plots.chart import Chart
from vprof.render.views.results import view_of
from vprof.render.views.steps import phases_view
from vprof.render.views.summary import findings_blocks

T = TypeVar("T")


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Block | Chart]
    whole_tables: bool = True  # beyond the rows that a terminal shows


def run_page(run: Answers) -> str:
    summary = run.summary
    advice = [finding for finding in summary.findings if finding.kind != "capture"]
    sections = [
        Section("Verdict", _verdict(summary), whole_tables=False),
        _section("Findings", findings_blocks(advice)),
        Section("Budget", [*_charts(run, steps.budget), *phases_view(run.steps)]),
        Section("Steps", _charts(run, steps.step_times, steps.timeline)),
        _section("Communication", view_of(run.comm) if run.comm else [], _charts(run, comm.comm, comm.latency)),
        _section("Experts", view_of(run.moe) if run.moe else [], _charts(run, model.experts)),
        _section("Ceiling", view_of(summary.ceiling) if summary.ceiling else [], _charts(run, model.ceiling)),
        _section("Serving", view_of(run.serving) if run.serving else [], _charts(run, steps.serving)),
        _section(
            "Startup", view_of(run.startup) if run.startup and summary.starts else [], _charts(run, startup.startup)
        ),
        Section("Kernels", _kernels(run)),
    ]
    return _page("report", run.inputs.labels, sections, summary.simulated)


def scaling_page(scaling: Scaling) -> str:
    verdict = _section("Verdict", view_of(scaling), _charts(scaling, compare.speedup, compare.shortfall))
    return _page("scaling", [], [verdict], scaling.simulated)


def diff_page(diff: Diff) -> str:
    return _page("diff", [], [_section("Verdict", view_of(diff), _charts(diff, compare.changes))], diff.simulated)


def _verdict(summary: Summary) -> list[Block]:
    """The summary, with no more above the findings than is needed."""
    faults = [finding for finding in summary.findings if finding.kind == "capture"]
    blocks = view_of(replace(summary, findings=faults))
    if not summary.roles_ms:
        return blocks
    return [
        block
        for block in blocks
        if not (isinstance(block, Bars) and any(bar.key in PHASE_COLOURS for bar in block.bars))
    ]


def _kernels(run: Answers) -> list[Block]:
    if not run.kernels or not run.kernels.roles_ms:
        return []
    blocks = view_of(run.kernels)
    # The verdict has said the rest of what a table tells.
    return (
        [block for block in blocks if isinstance(block, Table)][-1:]
        if isinstance(run.kernels, KernelShares)
        else blocks
    )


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


def _section(title: str, blocks: Iterable[Block], charts: Sequence[Chart] = ()) -> Section:
    """The figures go after a view's opening sentences, and before its details."""
    blocks = [block for block in blocks if block != Heading(title)]
    opening = list(itertools.takewhile(lambda block: isinstance(block, Text), blocks))
    if len(opening) == len(blocks) or isinstance(blocks[len(opening)], Heading | Table | Bars):
        return Section(title, [*opening, *charts, *blocks[len(opening) :]])
    # A quoted line stays with the words that lead up to it: the cause of a failure matters more than any figure.
    cut = next((index for index, block in enumerate(blocks) if isinstance(block, Bars)), len(blocks))
    return Section(title, [*blocks[:cut], *charts, *blocks[cut:]])


def _page(kind: str, inputs: Sequence[str], sections: Iterable[Section], simulated: bool) -> str:
    numbers = itertools.count()
    return TEMPLATES.get_template("page.html").render(
        kind=kind,
        inputs=inputs,
        sections=[section for section in sections if section.parts],
        simulated=simulated,
        version=__version__,
        drawings=lambda chart: [svg(chart, width, next(numbers)) for width in WIDTHS_IN],
    )

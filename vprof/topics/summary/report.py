"""What the report holds: the answer, the figures behind it, every other finding, and then each topic's sections."""

from collections.abc import Sequence

from vprof.render.blocks import SIMULATED, Action, Advice, Block, Heading, Text
from vprof.render.fitting import in_full
from vprof.render.section import ANSWER, Page, Section
from vprof.run.loaded import LoadedRun
from vprof.topics.diff.analysis import Diff
from vprof.topics.diff.view import diff_sections
from vprof.topics.scaling.analysis import Scaling
from vprof.topics.scaling.view import scaling_sections
from vprof.topics.summary.analysis import summary_of
from vprof.topics.summary.conclusion import conclusion_of
from vprof.topics.summary.next_step import NextStep, step_for_the_start
from vprof.topics.summary.overview import overview_parts
from vprof.topics.summary.view import capture_faults, next_step_part, other_findings, result_blocks, what_ran_part
from vprof.topics.summary.what_ran import run_title
from vprof.topics.together import topic_sections


def report_page(run: LoadedRun) -> Page:
    summary = summary_of(run)
    faults, others = capture_faults(summary), other_findings(summary)
    of_the_capture: list[Block] = [Heading("Faults of the capture"), Advice(faults)] if faults else []
    answer = [
        *result_blocks(summary.answer),
        *[Text(SIMULATED, "warning")] * summary.simulated,
        *in_full([next_step_part(summary.answer)]),
        *of_the_capture,
        *in_full([what_ran_part(summary)]),
    ]
    sections = [
        Section(ANSWER, answer),
        Section("Overview", in_full(overview_parts(summary)), whole_tables=False),
        Section("Other findings", [Advice(others)] if others else []),
        *topic_sections(run),
    ]
    return Page(run_title(run), run.inputs.labels, sections, summary.simulated)


def diff_page(diff: Diff, before: LoadedRun, after: LoadedRun) -> Page:
    is_of_starts = [change.subject for change in diff.changes][:1] == ["startup"]
    step = step_for_the_start(after) if is_of_starts else conclusion_of(after).next_step
    sections = diff_sections(diff, _what_next(step, "the second run"))
    return Page(f"Before and after: {run_title(after)}", [before.label, after.label], sections, diff.simulated)


def scaling_page(scaling: Scaling, runs: Sequence[LoadedRun]) -> Page:
    largest = scaling.runs.iloc[-1]
    run = next((run for run in runs if run.label == largest["run"]), runs[-1])
    sections = scaling_sections(scaling, _what_next(conclusion_of(run).next_step, f"the run at TP {largest['tp']}"))
    return Page(f"Scaling up to {run_title(run)}", [run.label for run in runs], sections, scaling.simulated)


def _what_next(step: NextStep | None, which: str) -> list[Block]:
    if not step:
        return []
    action = Action.of(step.source) if step.source else Action(step.text, step.gain, step.fix)
    return [Heading(f"What to do next, in {which}"), action]

"""What the report holds: the verdict, every finding, and then each topic's sections."""

from dataclasses import replace

from vprof.render.blocks import Advice
from vprof.render.section import Section
from vprof.run.loaded import LoadedRun
from vprof.topics.summary.analysis import summary_of
from vprof.topics.summary.view import summary_view
from vprof.topics.together import topic_sections


def report_sections(run: LoadedRun) -> list[Section]:
    summary = summary_of(run)
    faults = [finding for finding in summary.findings if finding.kind == "capture"]
    others = [finding for finding in summary.findings if finding.kind != "capture"]
    return [
        Section("Verdict", summary_view(replace(summary, findings=faults))),
        Section("Findings", [Advice(others)] if others else []),
        *topic_sections(run),
    ]

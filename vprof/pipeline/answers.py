"""A run's results. Each analysis is asked once, and only when its result is wanted."""

import dataclasses
from concurrent.futures import Executor
from functools import cached_property
from pathlib import Path

import pandas as pd

from vprof.analysis.ceiling import Ceiling, analyse_ceiling
from vprof.analysis.comm.report import Comm, analyse_comm
from vprof.analysis.experts import analyse_experts
from vprof.analysis.findings.ceiling import ceiling_findings
from vprof.analysis.findings.evidence import Evidence
from vprof.analysis.findings.experts import expert_findings
from vprof.analysis.findings.finding import Finding, ranked
from vprof.analysis.findings.serving import serving_findings
from vprof.analysis.findings.startup import startup_findings
from vprof.analysis.findings.trace import trace_findings
from vprof.analysis.health import check_health
from vprof.analysis.joined import Joined
from vprof.analysis.kernel_tables import KernelShares, analyse_kernel_tables
from vprof.analysis.kernels import Kernels, analyse_kernels
from vprof.analysis.moe import Moe, analyse_moe_time
from vprof.analysis.ranks import refuse_if_unlike
from vprof.analysis.serving import Serving, analyse_serving
from vprof.analysis.settings import Settings, read_settings
from vprof.analysis.startup.analyse import analyse_startup
from vprof.analysis.startup.result import Startup
from vprof.analysis.summary import SCHEMA, Steps, Summary, step_frame, trace_notes
from vprof.errors import VprofError
from vprof.options import Options
from vprof.pipeline.inputs import gather
from vprof.pipeline.setup import ceiling_setup, settle, token_hints
from vprof.pipeline.traces import read_traces
from vprof.tables.documents import Documents
from vprof.tables.model import BadSize, Model

_ADD_THE_MODEL = "To learn whether this is all that the hardware can do, add the model's folder or its config.json."


class Answers:
    def __init__(self, paths: list[str | Path], options: Options, executor: Executor | None = None) -> None:
        self.options = options
        self.inputs = gather(paths, options, local=executor is None)
        self.traced = read_traces(self.inputs.traces, options, executor)
        if self.inputs.traces and not options.no_cache:
            self.inputs.cache.trim()
        if len(self.traced.traces) > 1 and not self.joined.in_step:
            labels = [trace.source.label for trace in self.traced.traces]
            refuse_if_unlike(self.joined.captures, labels, self.joined.ranks)

    @property
    def label(self) -> str:
        return " ".join(self.inputs.labels)

    @cached_property
    def documents(self) -> Documents:
        """A log file, its copy in an export and the output inside a report are all one log."""
        embedded = [log for survey in self.traced.surveys for log in survey.logs if log]
        logs = self.inputs.documents.logs or [*self.inputs.exported_logs, *embedded]
        distinct = {tuple((line.number, line.time_s, line.text) for line in log.lines): log for log in reversed(logs)}
        return dataclasses.replace(self.inputs.documents, logs=list(distinct.values())[::-1])

    @property
    def model(self) -> Model | None:
        return next(iter(self.documents.models), None)

    @cached_property
    def settings(self) -> Settings:
        command = next((capture.command for capture in self.traced.captures if capture.command), "")
        return settle(read_settings(self.documents.logs, command), self.options, self.traced)

    @cached_property
    def joined(self) -> Joined:
        hints = token_hints(self.options, self.settings, self.serving)
        return Joined(self.traced.captures, self.traced.members, self.traced.tables, self.settings, hints)

    @cached_property
    def steps(self) -> Steps:
        source = next((table.step_source for table in self.joined.tables if len(table.steps)), None)
        return Steps(source, self.joined.phases, step_frame(self.joined))

    @cached_property
    def kernels(self) -> Kernels | KernelShares | None:
        if self.traced.traces:
            return analyse_kernels(self.joined.tables)
        return analyse_kernel_tables(self.documents.kernel_tables) if self.documents.kernel_tables else None

    @property
    def token_bytes(self) -> int | None:
        facts = next((member.process.plugin_facts for member in self.joined.ranks), {})
        if "hidden_size" in facts:
            return facts["hidden_size"] * facts.get("dtype_bytes", 2)
        return self.model.hidden_size * self.model.activation_bytes if self.model and self.model.hidden_size else None

    @cached_property
    def comm(self) -> Comm | None:
        return analyse_comm(self.joined, self.token_bytes, self.documents.links)

    @cached_property
    def moe(self) -> Moe | None:
        time, counts = analyse_moe_time(self.joined), self.documents.expert_counts
        experts = (
            analyse_experts(counts, self.settings.ep, self.model.experts if self.model else None) if counts else None
        )
        return Moe(time, experts) if time or experts else None

    @cached_property
    def startup(self) -> Startup | None:
        startup = analyse_startup(
            self.documents.logs, [survey.startup for survey in self.traced.surveys if survey.startup]
        )
        return startup if startup.starts or self.documents.logs else None

    @cached_property
    def serving(self) -> Serving | None:
        return analyse_serving(self.documents.logs)

    @cached_property
    def ceiling(self) -> Ceiling:
        """Raises VprofError, asking for what is missing."""
        return analyse_ceiling(
            self.model, *ceiling_setup(self.options, self.joined, self.serving, self.documents.benches, self.model)
        )

    @cached_property
    def ceiling_or_need(self) -> Ceiling | str:
        try:
            # From a log alone it holds only for a dense model, which is worth saying only beside a measured rate.
            if self.model or self.ceiling.measured_tokens_per_s_per_request:
                return self.ceiling
        except BadSize:
            raise
        except VprofError as error:
            return str(error)
        return _ADD_THE_MODEL

    @cached_property
    def evidence(self) -> Evidence | None:
        if not isinstance(self.kernels, Kernels):
            return None
        moe_time = self.moe.time if self.moe else None
        return Evidence(
            self.joined,
            check_health(self.joined),
            self.kernels,
            self.comm,
            moe_time,
            bool(self.options.window),
            bool(self.startup and self.startup.starts),
        )

    @cached_property
    def startup_findings(self) -> list[Finding]:
        return startup_findings(self.startup, self.documents.logs, self.settings) if self.startup else []

    @cached_property
    def findings(self) -> list[Finding]:
        logs, phase = self.documents.logs, self.joined.main_phase
        traced = trace_findings(self.evidence) if self.evidence else []
        others = list(self.startup_findings)
        if logs:
            others += serving_findings(self.serving, logs, self.settings)
        if self.moe and self.moe.experts:
            time = self.moe.time
            share = time.parts_ms["experts"] / phase.mean_step_ms if time and phase and phase.mean_step_ms else None
            others += expert_findings(self.moe.experts, share)
        about_the_rate = phase is not None
        if isinstance(ceiling := self.ceiling_or_need, Ceiling):
            others += ceiling_findings(ceiling)
            about_the_rate |= bool(self.model and ceiling.measured_tokens_per_s_per_request)
        # What a trace shows, it shows with a figure, where a log only hints at it.
        told = {finding.id for finding in traced}
        return ranked([*traced, *(finding for finding in others if finding.id not in told)], about_the_rate)

    @cached_property
    def summary(self) -> Summary:
        joined, steps, ceiling = self.joined, self.steps.steps, self.ceiling_or_need
        notes = trace_notes(joined, bool(self.options.window))
        decoded = joined.phases["decode"] or (self.serving and len(self.serving.by_batch))
        if isinstance(ceiling, str) and (self.model or (decoded and not joined.host_only)):
            notes.append(ceiling if self.model else _ADD_THE_MODEL)
        spans = [table.span_ns / 1e6 for table in joined.tables if table.span_ns]
        counted = joined.steps["accepted"]
        return Summary(
            schema=SCHEMA,
            simulated=joined.simulated,
            engine=joined.engine,
            ranks=joined.rank_frame,
            span_ms=float(pd.Series(spans).mean()) if spans else None,
            roles_ms=self.kernels.roles_ms if self.kernels else {},
            step_source=self.steps.source,
            output_tokens=int(counted.sum()) if len(counted) and counted.notna().all() else None,
            phases=joined.phases,
            stalls=steps.loc[steps["stall"].notna(), ["step", "phase", "start_ns", "duration_ms", "stall"]],
            comm=self.comm,
            moe=self.moe,
            ceiling=None if isinstance(ceiling, str) else ceiling,
            starts=self.startup.starts if self.startup else (),
            serving=self.serving,
            benchmarks=self.documents.benches,
            notes=notes,
            findings=self.findings,
            kernels=self.kernels,
            startup=self.startup,
            links=self.documents.links,
        )

"""Traces to small tables: first each file, to settle what the ranks must agree on, then each rank."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from vprof.analysis.rank.tables import RankPlan, RankTables, analyse_rank
from vprof.analysis.ranks import Member, is_host_only, number_ranks
from vprof.errors import VprofError
from vprof.options import Options
from vprof.pipeline.workers import run_all
from vprof.readers.kinds import Kind
from vprof.readers.traces import Survey, Trace
from vprof.tables.capture import Capture, Process
from vprof.tables.events import Events

_BYTES_PER_OPERATION = 300  # at the peak of a rank's analysis
_TORCH_BYTES_PER_FILE_BYTE = {True: 35, False: 2.2}  # gzipped or not


@dataclass(frozen=True)
class Traced:
    traces: list[Trace]
    surveys: list[Survey]
    members: list[Member]
    plans: list[RankPlan]  # for each member
    tables: list[RankTables]

    @property
    def captures(self) -> list[Capture]:
        return [survey.capture for survey in self.surveys]

    def events(self, member: Member) -> Events:
        return self.traces[member.capture].events(member.process)


def read_traces(traces: Sequence[Trace], options: Options, executor: Executor | None) -> Traced:
    heaviest = max((_bytes_to_read(trace) for trace in traces), default=0)
    surveys = run_all("Reading the traces", Trace.survey, [(trace,) for trace in traces], heaviest, executor)
    kept = _distinct(traces, surveys)
    traces, surveys = [traces[index] for index in kept], [surveys[index] for index in kept]
    captures = [survey.capture for survey in surveys]
    members = number_ranks(captures, [trace.source.label for trace in traces])
    plans = [_plan(member, options, is_host_only(captures)) for member in members]
    jobs = [(traces[member.capture], member.process, plan) for member, plan in zip(members, plans, strict=True)]
    largest = max((member.process.launched_ops for member in members), default=0)
    tables = run_all("Analysing the ranks", _rank_tables, jobs, largest * _BYTES_PER_OPERATION, executor)
    ranks = [table for member, table in zip(members, tables, strict=True) if member.rank is not None]
    if options.window and ranks and not any(len(table.totals) or len(table.steps) for table in ranks):
        last_s = (
            max((member.process.last_ns or 0) + member.shift_ns for member in members if member.rank is not None) / 1e9
        )
        raise VprofError(f"--window holds no GPU work. The work lies between 0 and {last_s:.3f} s.")
    if options.step_range is not None and ranks and not options.window and not any(len(table.steps) for table in ranks):
        raise VprofError(
            f"--step-range '{options.step_range}' matches no NVTX range or annotation that launched GPU work."
        )
    return Traced(traces, surveys, members, plans, tables)


def _rank_tables(trace: Trace, process: Process, plan: RankPlan) -> RankTables:
    key = trace.key("rank", process.pid, process.device, plan)
    return trace.cache.value(key, lambda: analyse_rank(trace.events(process), plan))


def _plan(member: Member, options: Options, host_only: bool) -> RankPlan:
    window = options.window and (options.window[0] * 1e9 - member.shift_ns, options.window[1] * 1e9 - member.shift_ns)
    return RankPlan(options.step_range, window, host_only)


def _bytes_to_read(trace: Trace) -> float:
    """Only JSON is held in memory whole."""
    path = trace.source.path
    return path.stat().st_size * _TORCH_BYTES_PER_FILE_BYTE[path.suffix == ".gz"] if trace.kind == Kind.TORCH else 0


def _distinct(traces: Sequence[Trace], surveys: Sequence[Survey]) -> list[int]:
    """A capture given twice counts once, in the form that has lost least."""
    seen: set[str] = set()
    kept = []
    for index in sorted(
        range(len(traces)), key=lambda index: (traces[index].kind.value, not surveys[index].capture.host)
    ):
        capture = surveys[index].capture
        workers = [process for process in capture.processes if process.launched_ops] or capture.processes
        prints = {process.fingerprint for process in workers} or {str(capture.utc_origin_ns)}
        if not prints <= seen:
            kept.append(index)
        seen |= prints
    return sorted(kept)

"""The answer on one screen."""

from vprof.phrases import byte_size, counted, figure, listed, milliseconds, step_noun
from vprof.render.blocks import SIMULATED, Advice, Block, Heading, Text, findings_blocks, row_bars
from vprof.render.display import shows
from vprof.tables.link_test import LinkTest
from vprof.tables.load import OFFLINE_KINDS
from vprof.topics.ceiling.view import ceiling_brief
from vprof.topics.clocks.view import clocks_brief
from vprof.topics.comm.view import comm_brief
from vprof.topics.kernels.analysis import Kernels
from vprof.topics.kernels.shares import KernelShares
from vprof.topics.kernels.shares_view import kernel_tables_view
from vprof.topics.kernels.view import kernel_table
from vprof.topics.moe.load_view import experts_brief
from vprof.topics.ops.view import ops_brief, table_brief
from vprof.topics.plan.view import expected_brief, plan_brief
from vprof.topics.rate import FROM_A_BENCHMARK, FROM_THE_FLAG
from vprof.topics.requests.view import requests_brief
from vprof.topics.serving.view import serving_brief
from vprof.topics.startup.view import startup_brief
from vprof.topics.steps.view import phase_view
from vprof.topics.steps.words import batch_table, budget_bars, rate_words, steps_words, streaming_words, verdict_words
from vprof.topics.summary.analysis import Benchmark, Summary
from vprof.trace.phases import Phase, main_phase

_MOST_FINDINGS = 4
_TOP_KERNELS = 5
_NOTHING_IN_THE_LOG = (
    "The log has lines of vLLM's, but no start, no failure and no throughput under load. Give it from its first line, "
    "stdout and stderr together, after the server has answered some requests."
)


@shows(Summary)
def summary_view(summary: Summary) -> list[Block]:
    faults = [finding for finding in summary.findings if finding.kind == "capture"]
    blocks: list[Block] = [Text(headline(summary), "muted")] if len(summary.ranks) else []
    if summary.simulated:
        blocks.append(Text(SIMULATED, "warning"))
    if faults:
        blocks += [Heading("Faults of the capture"), Advice(faults)]
    blocks += verdict_blocks(summary)
    blocks += [Text(note, "muted") for note in summary.notes]
    told = ["capture"]
    if _start_is_aside(summary):
        told.append("startup")
        start = summary.startup.main if summary.startup else None
        if start and start.whole and start.outcome == "ready" and start.total_s is not None:
            blocks.append(Text(f"The start took {start.total_s:,.0f} s: see vprof startup.", "muted"))
    return blocks + findings_blocks([item for item in summary.findings if item.kind not in told], _MOST_FINDINGS)


def _start_is_aside(summary: Summary) -> bool:
    ended_badly = any(start.outcome in ("failed", "crashed") for start in summary.starts)
    return main_phase(summary.phases) is not None and not ended_badly


def headline(summary: Summary) -> str:
    ranks, phase = summary.ranks, main_phase(summary.phases) or next(filter(None, summary.phases.values()), None)
    gpus = ranks["gpu"].fillna("GPU" if summary.roles_ms else "process").value_counts()
    machines = listed(f"{count} x {gpu}" for gpu, count in gpus.items())
    hosts = f" on {ranks['host'].nunique()} hosts" if ranks["host"].nunique() > 1 else ""
    return ", ".join(filter(None, [machines + hosts, summary.engine, steps_words(phase) if phase else None]))


def verdict_blocks(summary: Summary) -> list[Block]:
    loads, phase = requests_brief(summary.loads, summary.main_load), main_phase(summary.phases)
    # vprof's own client timed the requests without the profiler, which the log's averages cannot add to.
    client_leads = bool(summary.rate and summary.rate.source == FROM_A_BENCHMARK and phase)
    traced = f"With the profiler{', in the steps that only decode' * bool(phase and phase.name == 'decode')}:"
    blocks = [*loads, Text(traced, "muted")] if client_leads else _given_rate(summary)
    blocks += _trace(summary)
    if isinstance(summary.kernels, KernelShares):
        blocks += kernel_tables_view(
            summary.kernels, _TOP_KERNELS, table_brief(summary.table_ops) if summary.table_ops else []
        )
    if summary.startup and not _start_is_aside(summary):
        blocks += startup_brief(summary.startup)
    if not client_leads:
        blocks += [*(serving_brief(summary.serving) if summary.serving else []), *loads]
    blocks += [Text(_offline_words(bench), "strong") for bench in summary.benchmarks if bench.kind in OFFLINE_KINDS]
    if not summary.comm and not (
        summary.table_ops and summary.table_ops.all_reduces and summary.table_ops.all_reduces.link_us
    ):
        blocks += [Text(_link_words(link), "strong") for link in summary.links]
    if summary.moe and summary.moe.experts:
        blocks += experts_brief(summary.moe.experts)
    blocks += ceiling_brief(summary.ceiling) if summary.ceiling else []
    blocks += expected_brief(summary.expected) if summary.expected else []
    blocks += plan_brief(summary.plan) if summary.plan else []
    blocks += clocks_brief(summary.gpu_clocks)
    if summary.startup and not (blocks or summary.findings):
        return [Text(_NOTHING_IN_THE_LOG, "strong")]
    return blocks


def _trace(summary: Summary) -> list[Block]:
    phase = main_phase(summary.phases)
    if phase is None:
        return _whole_capture(summary)
    blocks = [*_rate_and_budget(summary, phase), *(ops_brief(summary.main_ops) if summary.main_ops else [])]
    for other in summary.phases.values():
        if other and other is not phase:
            unknown = " of unknown phase" if other.name == "unknown" else ""
            blocks.append(Text(f"Also {steps_words(other)}{unknown}: {rate_words(other)}."))
    if len(summary.stalls):
        causes = listed(summary.stalls["stall"].unique())
        blocks.append(Text(f"Left out of the rates: {counted(len(summary.stalls), 'stall')} ({causes})."))
    blocks += comm_brief(summary.comm, phase.name) if summary.comm else []
    tokens = f"; tokens from {phase.tokens_source}" if phase.tokens_source not in (None, summary.step_source) else ""
    both = " and tokens" if phase.tokens_source == summary.step_source else ""
    return [*blocks, Text(f"Steps{both} from {summary.step_source}{tokens}.", "muted")]


def _given_rate(summary: Summary) -> list[Block]:
    if not summary.rate or summary.rate.source != FROM_THE_FLAG:
        return []
    traced = " As traced:" if main_phase(summary.phases) else ""
    words = streaming_words(summary.rate.tokens_per_s_per_request, summary.rate.tokens_per_s)
    return [Text(f"{words}, from --rate.{traced}", "strong")]


def _rate_and_budget(summary: Summary, phase: Phase) -> list[Block]:
    """Pure decode is the headline only where no prompt got in its way."""
    rate = summary.rate
    if not rate or not rate.prompt_steps:
        return phase_view(phase)
    words = streaming_words(rate.tokens_per_s_per_request, rate.tokens_per_s)
    counting = f"counting {counted(rate.prompt_steps, 'step')} spent on other requests' prompts too"
    alone = "Pure decode" if phase.name == "decode" else f"{step_noun(phase.name).capitalize()}s"
    return [
        Text(f"{words}, {counting}.", "strong"),
        Text(f"{alone}: {verdict_words(phase)}"),
        *budget_bars(phase),
        *batch_table(phase),
    ]


def _whole_capture(summary: Summary) -> list[Block]:
    if not summary.roles_ms or not summary.span_ms or not isinstance(summary.kernels, Kernels):
        return []
    busy_ms = summary.ranks["busy_ns"].mean() / 1e6
    work = f"{counted(summary.ranks['kernels'].sum(), 'kernel')} in {milliseconds(summary.span_ms)}"
    blocks: list[Block] = [Text(f"{work}. The GPU is busy {busy_ms / summary.span_ms:.0%} of that time.", "strong")]
    if len(summary.ranks) > 1:
        blocks.append(Text("Time on the GPUs, all ranks together:"))
    blocks.append(row_bars(summary.roles_ms))
    if len(summary.kernels.kernels):
        blocks.append(kernel_table(summary.kernels, _TOP_KERNELS))
    return blocks + (comm_brief(summary.comm, None) if summary.comm else [])


def _offline_words(bench: Benchmark) -> str:
    figures = {"input and output tokens/s": bench.total_tokens_per_s, "s for a batch": bench.latency_s}
    rates = ", ".join(f"{figure(value)} {unit}" for unit, value in figures.items() if value)
    return f"{bench.label}: {rates}. Set runs side by side with vprof scaling or vprof diff."


def _link_words(link: LinkTest) -> str:
    sizes = link.sizes
    return (
        f"{link.label}: nccl-tests, {byte_size(sizes['bytes'].min())} to {byte_size(sizes['bytes'].max())}:"
        f" {figure(sizes['time_us'].min())} us at the least, and up to {figure(sizes['bus_gb_s'].max())} GB/s on the"
        " bus. Give it to vprof comm with a trace, to set the run's collectives beside it."
    )

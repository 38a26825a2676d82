"""What one input can and cannot answer."""

from dataclasses import dataclass

from vprof.deployment import is_on_cpu
from vprof.finding import Finding
from vprof.phrases import RECORD_COMMAND, counted, listed
from vprof.result import Result
from vprof.run.loaded import LoadedRun
from vprof.topics.advice import engine_of, for_engine
from vprof.topics.capture.findings import graphs_not_traced, kernels_lost
from vprof.topics.comm.analysis import Comm
from vprof.topics.inputs.findings import INPUTS_DISAGREE, ceiling_refusal
from vprof.topics.rate import FROM_THE_LOG, FROM_THE_METRICS, source_of
from vprof.topics.steps.findings import tokens_unknown
from vprof.topics.summary.analysis import summary_of
from vprof.trace.phases import main_phase


@dataclass(frozen=True)
class Question:
    question: str
    answerable: bool
    detail: str  # what answers it, or what would


@dataclass(frozen=True, eq=False)
class Examination(Result):
    input: str
    error: str | None  # why it cannot be read at all
    questions: list[Question]
    findings: list[Finding]  # the faults of the capture
    better_capture: str | None  # the command for one that answers more
    notes: list[str]  # on a config that was found, or changed as the server changed it


def unreadable(label: str, error: str) -> Examination:
    return Examination(label, error, [], [], None, [])


def examine(run: LoadedRun) -> Examination:
    summary = summary_of(run)
    phase, comm = main_phase(summary.phases), summary.comm
    faults = [finding for finding in summary.findings if finding.kind == "capture"]
    hidden = bool(graphs_not_traced(run) or kernels_lost(run))
    rates = []
    if phase and phase.tokens_per_s:
        rates.append(f"{phase.name} only" if phase.name != "decode" else f"from {counted(phase.steps, 'decode step')}")
    if summary.serving and len(summary.serving.by_batch):
        rates.append("from the log's stats lines")
    rates += ["from the benchmark"] * bool(summary.benchmarks)
    if summary.rate and summary.rate.source in (FROM_THE_METRICS, FROM_THE_LOG):
        rates.append(f"from {summary.rate.source}")
    rates += ["from --rate"] * bool(run.given_rate)
    split = bool(comm and comm.matched and not (phase and phase.name in comm.untraced))
    uncounted = tokens_unknown(run)
    has_batch = bool(run.deployment.batch or (phase and phase.batch))
    timed = [load for load in summary.loads if load.ttft_ms.mean]
    timed_starts = [start for start in summary.starts if start.total_s]
    traced = [
        _ask(
            "How many tokens/s?",
            rates[0] if rates else None,
            ("pass --acceptance N" if phase and phase.speculative and has_batch else "pass --batch N")
            if uncounted
            else "needs decode steps, or a log with stats lines",
        ),
        _ask(
            "Where does a step's time go?",
            f"steps from {summary.step_source}" if phase and phase.budget_ms and not hidden else None,
            "needs every kernel traced" if hidden else "needs a trace with steps on a GPU",
        ),
        _ask(
            "Transfer or waiting, and who is late?",
            f"{counted(comm.matched, 'collective')} matched" if comm and split else None,
            _why_unsplit(comm, hidden) if run.has_trace else "needs a trace of every rank",
        ),
    ]
    others = [
        _ask(
            "Is it the hardware's limit?",
            "the ceiling is known" if summary.ceiling and not ceiling_refusal(run) else None,
            _ceiling_needs(run),
        ),
        _ask(
            "What do requests wait for?",
            f"from {source_of(timed[0])}" if timed else None,
            "needs a benchmark's result, a /metrics page or the server's address",
        ),
        _ask(
            "Which experts are hot?",
            "from measured routes" if summary.moe and summary.moe.experts else None,
            _experts_need(run),
        ),
        _ask(
            "Where did the start go?",
            counted(len(timed_starts), "start") if timed_starts else None,
            "needs the log from launch, or vprof record --startup",
        ),
    ]
    # Recording again does not mend a wrong flag or file.
    badly_recorded = any(fault.id != INPUTS_DISAGREE for fault in faults)
    could_be_better = badly_recorded or not all(question.answerable for question in traced[:2])
    better = RECORD_COMMAND if could_be_better and engine_of(run) == "vLLM" and not is_on_cpu(run.deployment) else None
    return Examination(run.label, None, traced + others, faults, better, run.sifted.notes)


def _experts_need(run: LoadedRun) -> str:
    if run.deployment.is_moe is False:
        return "the model is dense"
    return for_engine(
        run,
        vllm="needs vprof record --experts, or routed_experts from --enable-return-routed-experts",
        other="needs the engine's own counts for each expert, as CSV",
    )


def _ceiling_needs(run: LoadedRun) -> str:
    """Only what no input shows."""
    if ceiling_refusal(run):
        return "needs inputs that belong together"
    if not run.model:
        return "needs the model's config.json"
    deployment = run.deployment
    known = {"--gpu": deployment.gpu or deployment.bandwidth_gb_s, "--tp": deployment.tp}
    missing = [flag for flag, value in known.items() if not value]
    return f"needs {listed(missing)}" if missing else "vprof ceiling says what it needs"


def _why_unsplit(comm: Comm | None, hidden: bool) -> str:
    if comm and comm.unsplit_reason:
        return "needs every rank of one run"
    if hidden:
        return "needs every kernel traced"
    return "its collectives need not end together, so cannot be split" if comm else "no collectives are in it"


def _ask(question: str, answer: str | None, need: str) -> Question:
    return Question(question, answer is not None, answer or need)

"""Faults of the capture, each with what to do next time."""

from vprof.analysis import thresholds
from vprof.analysis.findings.evidence import Evidence
from vprof.analysis.findings.finding import Finding
from vprof.phrases import RECORD_COMMAND, counted, figure, listed, shortened

RECORD = f"  {RECORD_COMMAND}"
_NSYS = (
    "  VLLM_WORKER_MULTIPROC_METHOD=spawn nsys profile -t {trace},nvtx --trace-fork-before-exec=true"
    " --cuda-graph-trace=node vllm serve MODEL"
)
_LONGEST_COMMAND = 80


def _record_again(trace: str = "cuda") -> str:
    return f"{RECORD}\nOr with nsys alone:\n{_NSYS.format(trace=trace)}"


def no_gpu_work(evidence: Evidence) -> Finding | None:
    health = evidence.health
    if health.kernels or health.untraced_graphs or health.launches.launched:
        return None
    text = "No kernel or graph was launched in this capture"
    if evidence.joined.ranks:
        text += ", so the steps are timed on the host from the plug-in's ranges, and have no budget."
        fix = "That is as it should be for vLLM on CPU. On a GPU, check that nsys traces CUDA: vprof doctor"
    elif health.profiler == "torch":
        text += ". vLLM's frontend writes a trace like this beside those of its workers."
        fix = "Give vprof the whole folder, or the workers' traces: they have 'rank' in their names."
    elif evidence.holds_server:
        text += ": the server ran on CPU, stopped before any GPU work, or has workers that nsys did not follow."
        fix = f"The log still tells of the start. For steps on a GPU, record while it serves:\n{_record_again()}"
    else:
        text += f" of `{shortened(health.command, _LONGEST_COMMAND)}`." if health.command else "."
        fix = (
            "Profile the server, not the client that sends it requests, and send requests while it"
            f" records:\n{_record_again()}"
        )
    return Finding("no-gpu-work", "capture", text, fix)


def kernels_lost(evidence: Evidence) -> Finding | None:
    health, launches = evidence.health, evidence.health.launches
    recorded = health.kernels + health.untraced_graphs
    lost = launches.unrecorded_kernels + (0 if recorded else launches.unrecorded_graphs)
    inside = lost - launches.unrecorded_at_end
    if evidence.windowed or not lost:
        return None
    if inside <= thresholds.KERNELS_LOST * (recorded + lost) and lost <= thresholds.KERNELS_LOST_AT_END * (
        recorded + lost
    ):
        return None
    effect = "so idle time is overstated" if recorded else "so nothing can be said of the GPU's time"
    text = f"{lost:,} of {counted(launches.launched, 'launch', 'launches')} left no record of a kernel, {effect}."
    if health.warnings:
        text += f" nsys says: {health.warnings[0].partition('. ')[0]}."
    if health.profiler == "torch":
        return Finding(
            "kernels-lost", "capture", text, "Record fewer steps, and let the profiler stop before the server does."
        )
    fix = (
        "Hardware tracing can drop kernels on GB10 and GB200, and so can killing the workers before nsys stops. "
        f"Use software tracing (-t cuda-sw, where this nsys has it), and stop nsys first:\n{_record_again('cuda-sw')}"
    )
    return Finding("kernels-lost", "capture", text, fix)


def graphs_not_traced(evidence: Evidence) -> Finding | None:
    health, roles_ms = evidence.health, evidence.kernels.roles_ms
    share = roles_ms.get("graph", 0) / (sum(roles_ms.values()) or 1)
    unseen = health.launches.unrecorded_graphs - health.launches.unrecorded_at_end
    phase = evidence.joined.main_phase
    # A long start or long prompts can dwarf the steps that the answer is about.
    if share < thresholds.GRAPHS_UNTRACED <= (in_steps := phase.share("graph") if phase else 0):
        text = f"{in_steps:.0%} of a step is in CUDA graphs whose kernels were not traced. Step times hold."
    elif share >= thresholds.GRAPHS_UNTRACED:
        text = (
            f"{share:.0%} of GPU time is in {counted(health.untraced_graphs, 'CUDA graph replay')} whose kernels were"
            " not traced. Step times hold, but not what is inside them."
        )
    elif health.kernels and unseen > thresholds.KERNELS_LOST * health.launches.launched and not evidence.windowed:
        text = (
            f"{counted(unseen, 'CUDA graph launch', 'CUDA graph launches')} left no record on the GPU, so their time"
            " counts as idle."
        )
    else:
        return None
    return Finding(
        "graphs-not-traced", "capture", text, f"Add --cuda-graph-trace=node to nsys profile, or use:\n{RECORD}"
    )


def missing_ranks(evidence: Evidence) -> Finding | None:
    joined = evidence.joined
    present, expected = len(joined.ranks), joined.expected_ranks
    if not present or not (joined.matching.unsplit_reason == "missing-ranks" or present < (expected or 0)):
        return None
    held = f"{present} of {expected} ranks" if expected and expected > present else "one rank, which has peers"
    text = (
        f"The capture holds {held}. A collective's time includes waiting for the slowest rank, so without them all it"
        " cannot be split into transfer and waiting."
    )
    fix = (
        "Give vprof every rank's file at once; each node writes its own. If there are no others, record on every node:"
    )
    return Finding("missing-ranks", "capture", text, f"{fix}\n{RECORD}")


def ranks_unmatched(evidence: Evidence) -> Finding | None:
    why = {
        "steps-unpaired": (
            "The ranks' steps could not be paired: the captures overlap too little, or are of different runs."
        ),
        "ends-disagree": (
            "The ranks' collectives do not end together: they are of different runs or groups, or many events were"
            " lost."
        ),
    }.get(evidence.joined.matching.unsplit_reason or "")
    if why is None:
        return None
    fix = (
        "Give the files of one run only. If it has several tensor-parallel groups (DP or PP), pass --tp N. "
        f"To number the steps on every node, record with:\n{RECORD}"
    )
    return Finding("ranks-unmatched", "capture", f"{why} Communication is not split into transfer and waiting.", fix)


def profiler_overhead(evidence: Evidence) -> Finding | None:
    phase = evidence.joined.main_phase
    if not phase or not evidence.health.stacks or not evidence.host_bound:
        return None
    rate = (
        f"{figure(phase.gpu_bound_tokens_per_s)} tokens/s"
        if phase.gpu_bound_tokens_per_s
        else f"{figure(phase.gpu_bound_step_ms or 0)} ms a step"
    )
    text = (
        f"Stacks were recorded, which slows the host, and the GPU waited for the host {phase.share('idle_host'):.0%} of"
        f" the time. Unprofiled, expect nearer {rate}."
    )
    if evidence.health.profiler == "nsys":
        fix = "Record again without --cudabacktrace and --python-backtrace."
    elif evidence.joined.engine == "SGLang":
        fix = 'Record again with "with_stack": false in the body of /start_profile.'
    else:
        fix = f'Record again with "torch_profiler_with_stack": false in --profiler-config, or with:\n{RECORD}'
    return Finding("profiler-overhead", "capture", text, fix)


def no_steps(evidence: Evidence) -> Finding | None:
    if not evidence.kernels.roles_ms or len(evidence.joined.steps):
        return None
    text = "No decode or prefill steps were found, so there is no tokens/s: the figures are of the whole capture."
    if evidence.windowed:
        return Finding("no-steps", "note", text, "Widen --window to hold whole steps.")
    fix = (
        "If an NVTX range marks each step, name it with --step-range REGEX. For vLLM, record while it serves"
        f" requests:\n{RECORD}"
    )
    return Finding("no-steps", "note", text, fix)


def no_timed_steps(evidence: Evidence) -> Finding | None:
    joined = evidence.joined
    decode = joined.phases["decode"]
    if not len(joined.steps) or (joined.main_phase and (not decode or decode.mean_step_ms)):
        return None
    text = (
        f"No {'decode ' * bool(decode)}step could be timed: each is a stall, ends in a wait, or is the capture's last."
    )
    return Finding("no-steps", "note", text, f"Record for longer, with requests for 100 tokens or more:\n{RECORD}")


def tokens_unknown(evidence: Evidence) -> Finding | None:
    phase = evidence.joined.main_phase
    if phase and phase.name == "unknown" and phase.tokens_per_s is None and phase.share("attention"):
        text = "The capture does not show which steps decode and which hold prompts, so the rate is in steps."
        fix = f"Pass --batch N, the requests that ran at once, or have the steps marked:\n{RECORD}"
        return Finding("tokens-unknown", "note", text, fix)
    if not phase or phase.name != "decode" or phase.tokens_per_s is not None:
        return None
    if phase.speculative and phase.batch is not None:
        text = (
            "Speculation is on, and a trace does not show how many draft tokens were accepted, so the rate is in steps."
        )
        return Finding(
            "tokens-unknown",
            "note",
            text,
            "Add the server's log to the inputs, or pass its mean acceptance length as --acceptance N.",
        )
    text = (
        "The capture does not show how many requests were running, so the rate is in steps. Without speculation each"
        " request gets one token a step."
    )
    return Finding("tokens-unknown", "note", text, "Pass --batch N, and under speculation --acceptance N.")


def unrecognised_kernels(evidence: Evidence) -> Finding | None:
    kernels = evidence.kernels.kernels[evidence.kernels.kernels["role"] == "other"]
    if kernels["share"].sum() < thresholds.UNRECOGNISED or "attention" not in evidence.kernels.roles_ms:
        return None
    if (phase := evidence.joined.main_phase) and phase.share("other") < thresholds.UNRECOGNISED / 2:
        return None  # they ran outside the steps, as when weights are repacked
    text = (
        f"{kernels['share'].sum():.0%} of GPU time is in kernels that vprof does not know, chiefly"
        f" {listed(kernels['short_name'].head(2))}."
    )
    return Finding("unrecognised-kernels", "note", text, "See them with:\n  vprof kernels INPUT...")


RULES = (
    no_gpu_work,
    kernels_lost,
    graphs_not_traced,
    missing_ranks,
    ranks_unmatched,
    profiler_overhead,
    no_steps,
    no_timed_steps,
    tokens_unknown,
    unrecognised_kernels,
)

"""Faults of the capture, each with what to do next time."""

from vprof import thresholds
from vprof.finding import Finding
from vprof.phrases import RECORD_COMMAND, counted, figure, shortened
from vprof.run.loaded import LoadedRun
from vprof.topics.startup.analysis import startup_of

_NSYS = (
    "  VLLM_WORKER_MULTIPROC_METHOD=spawn nsys profile -t {trace},nvtx --trace-fork-before-exec=true"
    " --cuda-graph-trace=node vllm serve MODEL"
)
_LONGEST_COMMAND = 80


def _record_again(trace: str = "cuda") -> str:
    return f"  {RECORD_COMMAND}\nOr with nsys alone:\n{_NSYS.format(trace=trace)}"


def no_gpu_work(run: LoadedRun) -> Finding | None:
    if not run.has_trace:
        return None
    health = run.health
    if health.kernels or health.untraced_graphs or health.launches.launched:
        return None
    text = "No kernel or graph was launched in this capture"
    if run.trace.ranks:
        text += ", so the steps are timed on the host from the plug-in's ranges, and have no budget."
        fix = "That is as it should be for vLLM on CPU. On a GPU, check that nsys traces CUDA: vprof doctor"
    elif health.profiler == "torch":
        text += ". vLLM's frontend writes a trace like this beside those of its workers."
        fix = "Give vprof the whole folder, or the workers' traces: they have 'rank' in their names."
    elif startup_of(run).starts:
        text += ": the server ran on CPU, stopped before any GPU work, or has workers that nsys did not follow."
        fix = f"The log still tells of the start. For steps on a GPU, record while it serves:\n{_record_again()}"
    else:
        text += f" of `{shortened(health.command, _LONGEST_COMMAND)}`." if health.command else "."
        fix = (
            "Profile the server, not the client that sends it requests, and send requests while it"
            f" records:\n{_record_again()}"
        )
    return Finding("no-gpu-work", "capture", text, fix)


def kernels_lost(run: LoadedRun) -> Finding | None:
    if not run.has_trace:
        return None
    health, launches = run.health, run.health.launches
    recorded = health.kernels + health.untraced_graphs
    lost = launches.unrecorded_kernels + (0 if recorded else launches.unrecorded_graphs)
    inside = lost - launches.unrecorded_at_end
    if run.options.window or not lost:
        return None
    in_all = recorded + lost
    if inside <= thresholds.KERNELS_LOST * in_all and lost <= thresholds.KERNELS_LOST_AT_END * in_all:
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


def graphs_not_traced(run: LoadedRun) -> Finding | None:
    if not run.has_trace:
        return None
    health, roles_ms = run.health, run.trace.roles_ms
    share = roles_ms.get("graph", 0) / (sum(roles_ms.values()) or 1)
    unseen = health.launches.unrecorded_graphs - health.launches.unrecorded_at_end
    phase = run.trace.main_phase
    # A long start or long prompts can dwarf the steps that the answer is about.
    if share < thresholds.GRAPHS_UNTRACED <= (in_steps := phase.share("graph") if phase else 0):
        text = f"{in_steps:.0%} of a step is in CUDA graphs whose kernels were not traced. Step times hold."
    elif share >= thresholds.GRAPHS_UNTRACED:
        text = (
            f"{share:.0%} of GPU time is in {counted(health.untraced_graphs, 'CUDA graph replay')} whose kernels were"
            " not traced. Step times hold, but not what is inside them."
        )
    elif health.kernels and unseen > thresholds.KERNELS_LOST * health.launches.launched and not run.options.window:
        text = (
            f"{counted(unseen, 'CUDA graph launch', 'CUDA graph launches')} left no record on the GPU, so their time"
            " counts as idle."
        )
    else:
        return None
    return Finding(
        "graphs-not-traced",
        "capture",
        text,
        f"Add --cuda-graph-trace=node to nsys profile, or use:\n  {RECORD_COMMAND}",
    )


def missing_ranks(run: LoadedRun) -> Finding | None:
    trace = run.trace
    present, expected = len(trace.ranks), trace.expected_ranks
    if not present or not (trace.matching.unsplit_reason == "missing-ranks" or present < (expected or 0)):
        return None
    held = f"{present} of {expected} ranks" if expected and expected > present else "one rank, which has peers"
    text = (
        f"The capture holds {held}. A collective's time includes waiting for the slowest rank, so without them all it"
        " cannot be split into transfer and waiting."
    )
    fix = (
        "Give vprof every rank's file at once; each node writes its own. If there are no others, record on every node:"
    )
    return Finding("missing-ranks", "capture", text, f"{fix}\n  {RECORD_COMMAND}")


def ranks_unmatched(run: LoadedRun) -> Finding | None:
    why = {
        "steps-unpaired": (
            "The ranks' steps could not be paired: the captures overlap too little, or are of different runs."
        ),
        "ends-disagree": (
            "The ranks' collectives do not end together: they are of different runs or groups, or many events were"
            " lost."
        ),
    }.get(run.trace.matching.unsplit_reason or "")
    if why is None:
        return None
    fix = (
        "Give the files of one run only. If it has several tensor-parallel groups (DP or PP), pass --tp N. "
        f"To number the steps on every node, record with:\n  {RECORD_COMMAND}"
    )
    return Finding("ranks-unmatched", "capture", f"{why} Communication is not split into transfer and waiting.", fix)


def profiler_overhead(run: LoadedRun) -> Finding | None:
    phase = run.trace.main_phase
    if not phase or not run.health.stacks or not run.health.host_bound:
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
    if run.health.profiler == "nsys":
        fix = "Record again without --cudabacktrace and --python-backtrace."
    elif run.deployment.engine == "SGLang":
        fix = 'Record again with "with_stack": false in the body of /start_profile.'
    else:
        fix = f'Record again with "torch_profiler_with_stack": false in --profiler-config, or with:\n  {RECORD_COMMAND}'
    return Finding("profiler-overhead", "capture", text, fix)


# Faults that bear on every answer from a trace.
GPU_WORK_RULES = (no_gpu_work, kernels_lost, graphs_not_traced)

"""Why the host holds the steps up, and why a trace gives no rate."""

from collections.abc import Iterator

from vprof import thresholds
from vprof.catalog.roles import COMPUTE_ROWS
from vprof.finding import Finding
from vprof.log.starts import StartLog
from vprof.phrases import RECORD_COMMAND, listed, milliseconds, step_noun
from vprof.run.loaded import LoadedRun
from vprof.topics.evidence import in_main_phase, in_server_log, stall_words, step_gain
from vprof.trace.phases import Phase
from vprof.trace.run_trace import RunTrace

_REMOVE_THE_FLAG = "Remove --enforce-eager (or enforce_eager=True), unless the model needs it."
# By cause: why, and what to do. A stall for a compile is the serving topic's `jit-stall`.
_STALLS = {
    "graph capture": (
        "while a CUDA graph was captured",
        "That belongs to the start. Record later, or leave it out with --window.",
    ),
    "unknown": (
        "for a reason that the capture does not show",
        "Look at the server's log at that time. Garbage collection and a busy CPU both do this.",
    ),
}


def _host_gain(run: LoadedRun, phase: Phase) -> float | None:
    """With a host that keeps up, a step still takes the slowest rank's kernels and the transfers."""
    floor_ms = run.trace.budget_by_rank(phase.name)[[*COMPUTE_ROWS, "comm_transfer"]].sum(axis=1).max()
    return step_gain(phase, (phase.mean_step_ms or 0) - floor_ms)


def eager_mode(run: LoadedRun) -> Finding | None:
    return _eager_in_the_trace(run) or _eager_in_the_log(run)


@in_server_log
def _eager_in_the_log(run: LoadedRun, _: StartLog) -> Finding | None:
    if not run.deployment.eager:
        return None
    text = (
        "The server runs in eager mode, without CUDA graphs or torch.compile, so the host launches every kernel "
        "itself. That slows small batches most."
    )
    return Finding("eager-mode", "slow", text, _REMOVE_THE_FLAG)


@in_main_phase
def _eager_in_the_trace(run: LoadedRun, phase: Phase) -> Finding | None:
    # Without the API's calls, a graph's kernels look like any others.
    launches_known = run.health.launches.launched and run.health.idle_is_real
    if phase.name != "decode" or phase.graph_launches_per_step or not launches_known:
        return None
    gain = _host_gain(run, phase)
    text = (
        f"Decode runs without CUDA graphs: {phase.kernels_per_step:,.0f} kernels a step are launched one by one, "
        f"and the GPU is idle {1 - (phase.busy_share or 0):.0%} of the time."
    )
    if gain is not None and gain < thresholds.NEAR_ENOUGH_PERCENT:
        return Finding(
            "eager-mode", "note", text, "The host keeps up, so removing --enforce-eager would gain little here.", gain
        )
    unsure = "Remove --enforce-eager. If it is not set, the batch may be larger than --max-cudagraph-capture-size."
    return Finding("eager-mode", "slow", text, _REMOVE_THE_FLAG if run.deployment.eager else unsure, gain)


@in_main_phase
def host_bound(run: LoadedRun, phase: Phase) -> Finding | None:
    if not run.health.host_bound:
        return None
    text = (
        f"The GPU waits for the CPU {milliseconds(phase.budget_ms['idle_host'])} of each {step_noun(phase.name)}"
        f" ({phase.share('idle_host'):.0%})."
    )
    if len(top := phase.host_activity.head(2)):
        text += (
            " Meanwhile the host is mostly in"
            f" {listed(f'{row.activity} ({row.share:.0%})' for row in top.itertuples())}."
        )
    if run.health.stacks:
        fix = "Record again without stacks before you act on this: they may be the whole cause."
    elif phase.name == "decode" and not phase.graph_launches_per_step:
        fix = "Turn CUDA graphs on first: remove --enforce-eager."
    elif phase.name == "decode" and run.deployment.engine == "vLLM":
        fix = (
            "Give the engine a CPU core to itself, and let it prepare the next step while this one runs. Recent vLLM "
            "does that by default, and its log says when it cannot, as under ngram speculation. An older one needs:\n"
            "  vllm serve ... --async-scheduling"
        )
    else:
        fix = (
            "Launch less and larger work (larger batches, CUDA graphs), and check that no other process takes the CPU."
        )
    return Finding("host-bound", "slow", text, fix, _host_gain(run, phase))


def no_steps(run: LoadedRun) -> Finding | None:
    return _no_step_timed(run.trace) if len(run.trace.steps) else _no_step_found(run)


def _no_step_found(run: LoadedRun) -> Finding | None:
    if not run.trace.roles_ms:
        return None
    text = "No decode or prefill steps were found, so there is no tokens/s: the figures are of the whole capture."
    if run.options.window:
        return Finding("no-steps", "note", text, "Widen --window to hold whole steps.")
    fix = (
        "If an NVTX range marks each step, name it with --step-range REGEX. For vLLM, record while it serves"
        f" requests:\n  {RECORD_COMMAND}"
    )
    return Finding("no-steps", "note", text, fix)


def _no_step_timed(trace: RunTrace) -> Finding | None:
    decode = trace.phases["decode"]
    if trace.main_phase and (not decode or decode.mean_step_ms):
        return None
    text = (
        f"No {'decode ' * bool(decode)}step could be timed: each is a stall, ends in a wait, or is the capture's last."
    )
    return Finding(
        "no-steps", "note", text, f"Record for longer, with requests for 100 tokens or more:\n  {RECORD_COMMAND}"
    )


def tokens_unknown(run: LoadedRun) -> Finding | None:
    phase = run.trace.main_phase
    if phase and phase.name == "unknown" and phase.tokens_per_s is None and phase.share("attention"):
        text = "The capture does not show which steps decode and which hold prompts, so the rate is in steps."
        fix = f"Pass --batch N, the requests that ran at once, or have the steps marked:\n  {RECORD_COMMAND}"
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


def stalls(run: LoadedRun) -> Iterator[Finding]:
    for cause, (why, fix) in _STALLS.items():
        if text := stall_words(run, cause, why):
            yield Finding("stall", "note", text, fix)


RULES = (no_steps, tokens_unknown, eager_mode, host_bound, stalls)

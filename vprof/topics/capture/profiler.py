"""What the profiler may have cost the run."""

from collections.abc import Sequence
from dataclasses import asdict

from vprof import thresholds
from vprof.finding import Finding
from vprof.phrases import RECORD_COMMAND, counted, figure, listed, milliseconds
from vprof.run.loaded import LoadedRun
from vprof.topics.advice import for_engine, is_older
from vprof.topics.rate import costly_profiler, profilers_share, unprofiled_speedup
from vprof.trace.profiler_cost import ProfilerCost

_PROFILER_CONFIG_SINCE = (0, 13)
_MOST_COSTS = 4
_GIVE_THE_RATE = (
    "Measure the rate per request under the same load without the profiler, and pass it as --rate:\n"
    "  vprof summarize INPUT... --rate N\n"
)


def slows_the_host(run: LoadedRun) -> bool:
    """PyTorch's profiler does, with stacks or without. nsys alone costs little, unless the capture measured more."""
    return run.health.stacks or run.health.profiler == "torch" or bool(costly_profiler(run))


def profiler_overhead(run: LoadedRun) -> Finding | None:
    if costly_profiler(run):
        return _measured_overhead(run)
    phase = run.trace.main_phase
    if not phase or not run.health.host_bound or not slows_the_host(run):
        return None
    cause = "Stacks were recorded, which slows the host" if run.health.stacks else "PyTorch's profiler slows the host"
    text = (
        f"{cause}, and the GPU waited for the host {phase.share('idle_host'):.0%} of the time. {unprofiled_words(run)}"
    )
    evidence = {
        "stacks": run.health.stacks,
        "idle_host_share": phase.share("idle_host"),
        "times_as_fast_unprofiled": unprofiled_speedup(run),
    }
    return Finding("profiler-overhead", "capture", text.strip(), _lighter_capture(run), evidence=evidence)


def _measured_overhead(run: LoadedRun) -> Finding:
    fix = "Go by the step's time without it. The trace still shows which work is large, but overstates the host's part."
    evidence = {"profiler_cost": [asdict(cost) for cost in run.trace.profiler_costs]}
    return Finding("profiler-overhead", "capture", _cost_words(run.trace.profiler_costs), fix, evidence=evidence)


def _cost_words(costs: Sequence[ProfilerCost]) -> str:
    each = [
        f"{milliseconds(cost.profiled_step_ms)} against {figure(cost.unprofiled_step_ms)} with "
        f"{counted(cost.requests, 'request')} ({round(cost.cost_percent):+}%)"
        for cost in costs[:_MOST_COSTS]
    ]
    return f"The profiler's cost, by {costs[0].source}: a step with it took {listed(each)}."


def unprofiled_note(run: LoadedRun) -> list[str]:
    """Where its cost is worth knowing, but is no fault of the capture."""
    if run.has_trace and run.trace.profiler_costs:
        return [] if costly_profiler(run) else [_cost_words(run.trace.profiler_costs)]
    speedup = unprofiled_speedup(run) if run.has_trace and run.health.idle_is_real else None
    if not speedup or speedup.high < thresholds.UNPROFILED_WORTH_TELLING or profiler_overhead(run):
        return []
    return [unprofiled_words(run)]


def unprofiled_words(run: LoadedRun) -> str:
    speedup, phase, streaming = unprofiled_speedup(run), run.trace.main_phase, run.trace.streaming
    if speedup is None or phase is None:
        return ""
    if profilers_share(run):
        return f"By --rate, {profilers_share(run):.0%} of the traced time is the profiler's doing."
    if streaming and streaming.tokens_per_s_per_request:
        traced, unit = streaming.tokens_per_s_per_request, "tokens/s per request"
    elif phase.tokens_per_s:
        traced, unit = phase.tokens_per_s, f"{'prompt ' * (phase.name == 'prefill')}tokens/s in all"
    else:
        traced, unit = phase.steps_per_s or 0, "steps/s"
    span = f"Without the profiler, the rate lies between {figure(traced)} and {figure(traced * speedup.high)} {unit}"
    if speedup.likely:
        return f"{span}, and is likely near {figure(traced * speedup.likely)}, as each step is a graph's replay."
    return f"{span}; the trace cannot show where."


def _lighter_capture(run: LoadedRun) -> str:
    if run.health.profiler == "nsys":
        return "Record again without --cudabacktrace and --python-backtrace."
    measure = "" if run.given_rate else _GIVE_THE_RATE
    if not run.health.stacks:
        lighter = "Nsight Systems slows the host less"
        return measure + for_engine(run, vllm=f"{lighter}:\n  {RECORD_COMMAND}", other=f"{lighter}.")
    return measure + for_engine(
        run,
        vllm=f'Record again with "torch_profiler_with_stack": false in --profiler-config, or with:\n  {RECORD_COMMAND}'
        if not is_older(run.deployment.version, _PROFILER_CONFIG_SINCE)
        else f"Record again with VLLM_TORCH_PROFILER_WITH_STACK=0, or with:\n  {RECORD_COMMAND}",
        sglang='Record again with "with_stack": false in the body of /start_profile.',
        other="Record again without stacks: with_stack=False in torch.profiler.",
    )

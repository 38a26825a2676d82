"""`summarize`, and the commands that give one analysis in full."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from vprof.cli.shared import Csv, Inputs, Json, Shared, with_shared_options
from vprof.errors import VprofError
from vprof.phrases import RECORD_COMMAND

if TYPE_CHECKING:
    from vprof.analysis.result import Result
    from vprof.pipeline.answers import Answers

_OF_ANY_TRACE = ("no-gpu-work", "kernels-lost", "graphs-not-traced")


@with_shared_options
def summarize(shared: Shared, inputs: Inputs, json: Json = False) -> None:
    """The answer, on one screen: tokens/s, where the time goes, and what to change first."""
    from vprof.cli.printing import print_result

    print_result(shared.load(*inputs).summary, json)


@with_shared_options
def steps(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """Each phase's rate and budget, and every step."""
    run = _traced(shared.load(*inputs), "steps")
    about = (
        *_OF_ANY_TRACE,
        "profiler-overhead",
        "no-steps",
        "tokens-unknown",
        "eager-mode",
        "host-bound",
        "jit-stall",
        "stall",
    )
    _print(run, run.steps, run.steps.steps, about, json, csv)


@with_shared_options
def kernels(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """Time by role and by kernel."""
    run = shared.load(*inputs)
    if run.kernels is None:
        raise VprofError(f"{run.label}: holds no kernels. Give an nsys report, a PyTorch trace or a kernel table.")
    _print(run, run.kernels, run.kernels.kernels, _OF_ANY_TRACE, json, csv)


@with_shared_options
def comm(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """All-reduce and other collectives: transfer or waiting, and who is late."""
    from vprof.analysis.comm.report import no_comm
    from vprof.pipeline.frames import whole_frame

    run = _traced(shared.load(*inputs), "collectives")
    about = (
        *_OF_ANY_TRACE,
        "missing-ranks",
        "ranks-unmatched",
        "late-rank",
        "socket-transport",
        "slow-transfer",
        "slower-than-link",
        "expert-imbalance",
    )
    _print(run, run.comm or no_comm(), whole_frame(run, "collectives") if csv else None, about, json, csv)


@with_shared_options
def moe(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """MoE time by layer and rank, and load by expert."""
    from vprof.analysis.moe import Moe

    run = shared.load(*inputs)
    if not run.moe and not run.traced.traces:
        raise VprofError(
            f"{run.label}: holds nothing of experts. Give a trace, vLLM's routed_experts, or counts as CSV."
        )
    result = run.moe or Moe(None, None)
    _print(run, result, result.main_table(), (*_OF_ANY_TRACE, "expert-imbalance"), json, csv)


@with_shared_options
def startup(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """Where a start's time went, or why it failed."""
    run = shared.load(*inputs)
    if run.startup is None:
        raise VprofError(
            f"{run.label}: holds no start of vLLM. Give the server's log, or record one: vprof record --startup -- vllm"
            " serve MODEL"
        )
    about = [finding.id for finding in run.startup_findings]
    _print(run, run.startup, run.startup.timeline, about, json, csv)


@with_shared_options
def ceiling(shared: Shared, inputs: Inputs, json: Json = False, csv: Csv = False) -> None:
    """The most tokens/s that memory bandwidth allows, and the steps down from it."""
    run = shared.load(*inputs)
    _print(run, run.ceiling, run.ceiling.parts, ("near-ceiling", "below-ceiling", "ceiling-mismatch"), json, csv)


def _traced(run: "Answers", wanted: str) -> "Answers":
    if not run.traced.traces:
        raise VprofError(f"{run.label}: only a trace holds {wanted}. Record one: {RECORD_COMMAND}")
    return run


def _print(run: "Answers", result: "Result", table: Any, about: Collection[str], json: bool, csv: bool) -> None:
    from vprof.cli.printing import print_result

    print_result(
        result, json, csv, table, [finding for finding in run.findings if finding.id in about], run.joined.simulated
    )

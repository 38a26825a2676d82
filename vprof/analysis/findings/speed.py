"""Why the steps in a trace are slow, each reason with a bound on what mending it would gain."""

from vprof.analysis import thresholds
from vprof.analysis.findings.evidence import Evidence
from vprof.analysis.findings.finding import Finding, gain_percent
from vprof.analysis.phases import Phase
from vprof.analysis.steps import COMPUTE_ROWS
from vprof.phrases import RECORD_COMMAND, byte_size, counted, figure, listed, milliseconds, step_noun

_RDMA = (
    "Give each container the RDMA devices, then look for 'via NET/IB' in the log with NCCL_DEBUG=INFO:\n"
    "  docker run --device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1 -e NCCL_DEBUG=INFO ..."
)
_LATE_FIXES = {
    "slower kernels": (
        "Check that GPU's clock and temperature under load, and that nothing else uses it. A Spark stuck near 700 MHz "
        "needs its power unplugged:\n  nvidia-smi --query-gpu=clocks.sm,temperature.gpu,power.draw --format=csv -l 1"
    ),
    "more work": (
        "See which kernels differ between the ranks. If they are the experts', try --enable-eplb, which needs "
        "--enable-expert-parallel:\n  vprof moe INPUT..."
    ),
    "late launches": (
        "Give that worker a CPU core of its own: look for other busy processes, and for a CPU limit on its container."
    ),
    "unknown": f"Record more steps, with graphs traced by node, to see why:\n  {RECORD_COMMAND}",
}


def _gain(phase: Phase, saved_ms: float) -> float | None:
    return gain_percent(phase.mean_step_ms or 0, saved_ms)


def _host_gain(evidence: Evidence, phase: Phase) -> float | None:
    """With a host that keeps up, a step still takes the slowest rank's kernels and the transfers."""
    floor_ms = evidence.joined.budget_by_rank(phase.name)[[*COMPUTE_ROWS, "comm_transfer"]].sum(axis=1).max()
    return _gain(phase, (phase.mean_step_ms or 0) - floor_ms)


def eager_mode(evidence: Evidence, phase: Phase) -> Finding | None:
    # Without the API's calls, a graph's kernels look like any others.
    launches_known = evidence.health.launches.launched and evidence.idle_is_real
    if phase.name != "decode" or phase.graph_launches_per_step or not launches_known:
        return None
    gain = _host_gain(evidence, phase)
    text = (
        f"Decode runs without CUDA graphs: {phase.kernels_per_step:,.0f} kernels a step are launched one by one, "
        f"and the GPU is idle {1 - (phase.busy_share or 0):.0%} of the time."
    )
    if gain is not None and gain < thresholds.NEAR_ENOUGH_PERCENT:
        return Finding(
            "eager-mode", "note", text, "The host keeps up, so removing --enforce-eager would gain little here.", gain
        )
    fix = "Remove --enforce-eager. If it is not set, the batch may be larger than --max-cudagraph-capture-size."
    return Finding("eager-mode", "slow", text, fix, gain)


def host_bound(evidence: Evidence, phase: Phase) -> Finding | None:
    if not evidence.host_bound:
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
    if evidence.health.stacks:
        fix = "Record again without stacks before you act on this: they may be the whole cause."
    elif phase.name == "decode" and not phase.graph_launches_per_step:
        fix = "Turn CUDA graphs on first: remove --enforce-eager."
    elif phase.name == "decode" and evidence.joined.engine == "vLLM":
        fix = (
            "Give the engine a CPU core to itself, and let it prepare the next step while this one runs. Recent vLLM "
            "does that by default, and its log says when it cannot, as under ngram speculation. An older one needs:\n"
            "  vllm serve ... --async-scheduling"
        )
    else:
        fix = (
            "Launch less and larger work (larger batches, CUDA graphs), and check that no other process takes the CPU."
        )
    return Finding("host-bound", "slow", text, fix, _host_gain(evidence, phase))


def late_rank(evidence: Evidence, phase: Phase) -> Finding | None:
    late = evidence.joined.lateness[phase.name]
    if late is None:
        return None
    why = {
        "slower kernels": f"It runs the same kernels {milliseconds(late.extra_compute_ms or 0)} slower.",
        "more work": f"It has {milliseconds(late.extra_compute_ms or 0)} more work.",
        "late launches": f"Its host launches late: its GPU is idle {milliseconds(late.extra_idle_ms or 0)} longer.",
        "unknown": "The capture does not show why.",
    }[late.cause]
    text = (
        f"The other ranks wait {milliseconds(late.others_wait_ms)} of each {step_noun(phase.name)} for rank "
        f"{late.rank}. {why} A faster link would not shorten that."
    )
    return Finding("late-rank", "slow", text, _LATE_FIXES[late.cause], _gain(phase, late.others_wait_ms))


def socket_transport(evidence: Evidence, phase: Phase) -> Finding | None:
    if evidence.joined.settings.transport != "NET/Socket" or not evidence.comm:
        return None
    saved_ms = phase.budget_ms["comm_transfer"] + phase.budget_ms["comm"]
    spent = "transfers" if phase.budget_ms["comm_transfer"] else "collectives, with their waiting,"
    text = (
        f"NCCL runs over TCP sockets, not RDMA, and {spent} take {milliseconds(saved_ms)} of each"
        f" {step_noun(phase.name)}.{_commonest_size(evidence)}"
    )
    return Finding("socket-transport", "slow", text, _RDMA, _gain(phase, saved_ms))


def slow_transfer(evidence: Evidence, phase: Phase) -> Finding | None:
    joined, comm = evidence.joined, evidence.comm
    if not comm or phase.share("comm_transfer") < thresholds.COMM_HEAVY or joined.settings.transport == "NET/Socket":
        return None
    transfer_ms = phase.budget_ms["comm_transfer"]
    text = (
        f"Transfer between the ranks, apart from any waiting, takes {milliseconds(transfer_ms)} of each"
        f" {step_noun(phase.name)} ({phase.share('comm_transfer'):.0%}).{_commonest_size(evidence)}"
    )
    if comm.fused:
        text += " That includes the norms fused into the all-reduces."
    if joined.settings.all_reduce_backend == "PYNCCL":
        text += " The log shows that vLLM has only NCCL's all-reduce here, and none of its own for small messages."
    hosts = {joined.captures[member.capture].host for member in joined.ranks}
    if len(hosts) > 1 and joined.settings.transport is None:
        fix = f"NCCL may have fallen back to TCP, which it does silently. {_RDMA}"
    else:
        fix = (
            "Fewer ranks, or larger batches, spend less of a step on this. To see what the link can do, add the output"
            " of nccl-tests' all_reduce_perf to:\n  vprof comm INPUT..."
        )
    return Finding("slow-transfer", "slow", text, fix, _gain(phase, transfer_ms))


def slower_than_link(evidence: Evidence, phase: Phase) -> Finding | None:
    sizes = evidence.comm.sizes.dropna(subset=["link_us"]) if evidence.comm else None
    if sizes is None or sizes.empty:
        return None
    worst = sizes.loc[(sizes["calls"] * (sizes["latency_us"] - sizes["link_us"])).idxmax()]
    if worst["times_link"] < thresholds.SLOWER_THAN_LINK or evidence.joined.settings.transport == "NET/Socket":
        return None
    text = (
        f"One {worst['operation']} of {byte_size(worst['bytes'])} takes {figure(worst['latency_us'])} us here, and"
        f" {figure(worst['link_us'])} us in nccl-tests."
    )
    fix = (
        "Run nccl-tests inside the server's container, and compare the NCCL_ variables and the 'via NET/' lines of the"
        " two (NCCL_DEBUG=INFO)."
    )
    return Finding("slower-than-link", "slow", text, fix, _gain(phase, phase.budget_ms["comm_transfer"]))


def expert_imbalance(evidence: Evidence, phase: Phase) -> Finding | None:
    moe, late, ep = evidence.moe, evidence.joined.lateness[phase.name], evidence.joined.settings.ep
    # Without expert parallelism every rank holds a slice of every expert, so routing delays them all alike.
    if not moe or moe.lost_ms is None or ep == 1:
        return None
    lost_ms = (moe.uneven_ms or 0) if late and late.cause == "slower kernels" else moe.lost_ms
    if lost_ms < thresholds.EXPERT_SKEW * (phase.mean_step_ms or 0):
        return None
    text = (
        f"In each MoE layer the ranks wait for the one whose experts take longest, {milliseconds(lost_ms)} a step in"
        " all."
    )
    text += "" if ep else " Under expert parallelism that points to uneven routing."
    fix = (
        "At small batches a few tokens cannot spread evenly: remove --enable-expert-parallel, so that each rank holds a"
        " slice of every expert. At large ones, let vLLM move and copy the busy experts:\n  vllm serve ..."
        " --enable-expert-parallel --enable-eplb"
    )
    return Finding(
        "expert-imbalance",
        "slow",
        text,
        fix,
        _gain(phase, max(lost_ms, phase.budget_ms["comm_wait"]) if not late else lost_ms),
    )


def stalls(evidence: Evidence) -> list[Finding]:
    fixes = {
        "JIT": (
            "jit-stall",
            "while a kernel was compiled or loaded",
            "Send requests of every size once before real traffic, and keep ~/.cache and ~/.triton between starts.",
        ),
        "graph capture": (
            "stall",
            "while a CUDA graph was captured",
            "That belongs to the start. Record later, or leave it out with --window.",
        ),
        "unknown": (
            "stall",
            "for a reason that the capture does not show",
            "Look at the server's log at that time. Garbage collection and a busy CPU both do this.",
        ),
    }
    steps, findings = evidence.joined.steps, []
    for cause, (name, why, fix) in fixes.items():
        if len(stalled := steps[steps["stall"] == cause]):
            text = (
                f"{counted(len(stalled), 'step')} stalled for {milliseconds(stalled['ms'].sum())} {why}, first at"
                f" {figure(stalled['start_ns'].min() / 1e9)} s. The rates leave that out."
            )
            findings.append(Finding(name, "slow" if cause == "JIT" else "note", text, fix))
    return findings


def _commonest_size(evidence: Evidence) -> str:
    if not evidence.comm or evidence.comm.sizes.empty:
        return ""
    usual = evidence.comm.sizes.loc[evidence.comm.sizes["calls"].idxmax()]
    operations = evidence.comm.operations
    if usual["operation"] != operations.loc[operations["calls"].idxmax(), "operation"]:
        return ""  # the commonest has no known size
    return f" The commonest, of {byte_size(usual['bytes'])}, takes {figure(usual['latency_us'])} us."


# Of two with the same gain, the more specific is told first.
RULES = (eager_mode, socket_transport, slower_than_link, slow_transfer, expert_imbalance, late_rank, host_bound)

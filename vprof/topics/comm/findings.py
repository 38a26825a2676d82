"""Why communication is slow: the link, the backend, or a late rank."""

from vprof import thresholds
from vprof.finding import Finding
from vprof.log.starts import StartLog
from vprof.phrases import RECORD_COMMAND, byte_size, figure, milliseconds, step_noun
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.comm.analysis import Comm, comm_of
from vprof.topics.evidence import in_main_phase, in_server_log, step_gain
from vprof.trace.phases import Phase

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
_NO_CUSTOM_ALL_REDUCE = {
    LineKind.PCIE_ONLY: (
        "it needs NVLink between more than two GPUs",
        "Without NVLink, a smaller --tensor-parallel-size with --pipeline-parallel-size or --data-parallel-size often "
        "serves more. Measure both.",
    ),
    LineKind.NO_P2P: (
        "the GPUs cannot reach each other's memory (peer-to-peer)",
        "On cards that support it, ACS or the IOMMU is what usually blocks it. Check with:\n  nvidia-smi topo -p2p r",
    ),
    LineKind.ODD_WORLD_SIZE: (
        "it does not support this number of GPUs",
        "Use a --tensor-parallel-size of 2, 4, 6 or 8.",
    ),
}


def socket_transport(run: LoadedRun) -> Finding | None:
    """Only the log shows the transport. A trace adds what it costs."""
    return _sockets_in_the_trace(run) or _sockets_in_the_log(run)


@in_server_log
def _sockets_in_the_log(run: LoadedRun, start_log: StartLog) -> Finding | None:
    if run.deployment.transport != "NET/Socket" or not (_spans_nodes(run) or run.deployment.nodes is None):
        return None
    why = " It found no RDMA device or library." if start_log.lines_of(LineKind.NO_RDMA) else ""
    return Finding(
        "socket-transport",
        "slow",
        f"NCCL sends its data over TCP sockets, not RDMA, which makes every collective slower.{why}",
        "If the nodes have an InfiniBand or RoCE link, as two DGX Sparks do, give the containers access to it, and "
        "check that NCCL_IB_DISABLE is not 1:\n"
        "  docker run --device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1 ...",
    )


@in_main_phase
def _sockets_in_the_trace(run: LoadedRun, phase: Phase) -> Finding | None:
    if run.deployment.transport != "NET/Socket" or not (comm := comm_of(run)):
        return None
    saved_ms = phase.budget_ms["comm_transfer"] + phase.budget_ms["comm"]
    spent = "transfers" if phase.budget_ms["comm_transfer"] else "collectives, with their waiting,"
    text = (
        f"NCCL runs over TCP sockets, not RDMA, and {spent} take {milliseconds(saved_ms)} of each"
        f" {step_noun(phase.name)}.{_commonest_size(comm)}"
    )
    return Finding("socket-transport", "slow", text, _RDMA, step_gain(phase, saved_ms))


@in_main_phase
def slower_than_link(run: LoadedRun, phase: Phase) -> Finding | None:
    comm = comm_of(run)
    sizes = comm.sizes.dropna(subset=["link_us"]) if comm else None
    if sizes is None or sizes.empty:
        return None
    worst = sizes.loc[(sizes["calls"] * (sizes["latency_us"] - sizes["link_us"])).idxmax()]
    if worst["times_link"] < thresholds.SLOWER_THAN_LINK or run.deployment.transport == "NET/Socket":
        return None
    text = (
        f"One {worst['operation']} of {byte_size(worst['bytes'])} takes {figure(worst['latency_us'])} us here, and"
        f" {figure(worst['link_us'])} us in nccl-tests."
    )
    fix = (
        "Run nccl-tests inside the server's container, and compare the NCCL_ variables and the 'via NET/' lines of the"
        " two (NCCL_DEBUG=INFO)."
    )
    return Finding("slower-than-link", "slow", text, fix, step_gain(phase, phase.budget_ms["comm_transfer"]))


@in_main_phase
def slow_transfer(run: LoadedRun, phase: Phase) -> Finding | None:
    trace, comm = run.trace, comm_of(run)
    if not comm or phase.share("comm_transfer") < thresholds.COMM_HEAVY or run.deployment.transport == "NET/Socket":
        return None
    transfer_ms = phase.budget_ms["comm_transfer"]
    text = (
        f"Transfer between the ranks, apart from any waiting, takes {milliseconds(transfer_ms)} of each"
        f" {step_noun(phase.name)} ({phase.share('comm_transfer'):.0%}).{_commonest_size(comm)}"
    )
    if comm.fused:
        text += " That includes the norms fused into the all-reduces."
    if run.deployment.all_reduce_backend == "PYNCCL":
        text += " The log shows that vLLM has only NCCL's all-reduce here, and none of its own for small messages."
    hosts = {trace.captures[process.capture].host for process in trace.ranks}
    if len(hosts) > 1 and run.deployment.transport is None:
        fix = f"NCCL may have fallen back to TCP, which it does silently. {_RDMA}"
    else:
        fix = (
            "Fewer ranks, or larger batches, spend less of a step on this. To see what the link can do, add the output"
            " of nccl-tests' all_reduce_perf to:\n  vprof comm INPUT..."
        )
    return Finding("slow-transfer", "slow", text, fix, step_gain(phase, transfer_ms))


@in_main_phase
def late_rank(run: LoadedRun, phase: Phase) -> Finding | None:
    late = run.trace.lateness[phase.name]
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
    return Finding("late-rank", "slow", text, _LATE_FIXES[late.cause], step_gain(phase, late.others_wait_ms))


@in_server_log
def transport_unknown(run: LoadedRun, _: StartLog) -> Finding | None:
    if run.deployment.transport is not None or not _spans_nodes(run):
        return None
    return Finding(
        "transport-unknown",
        "note",
        "The run spans nodes, but the log does not show whether NCCL uses RDMA or has fallen back to TCP.",
        "Start it once with this on every node:\n  NCCL_DEBUG=INFO",
    )


@in_server_log
def slow_all_reduce(_: LoadedRun, start_log: StartLog) -> Finding | None:
    # Between nodes, and on GPUs without symmetric memory, NCCL is simply what there is: those notices are no fault.
    for kind, (why, fix) in _NO_CUSTOM_ALL_REDUCE.items():
        if start_log.lines_of(kind):
            text = f"vLLM's fast all-reduce is off, because {why}. NCCL takes longer over decoding's small messages."
            return Finding("slow-all-reduce", "slow", text, fix)
    return None


def _spans_nodes(run: LoadedRun) -> bool:
    return (run.deployment.nodes or 0) > 1 or bool(run.log.main.lines_of(LineKind.MULTI_NODE))


def _commonest_size(comm: Comm) -> str:
    if comm.sizes.empty:
        return ""
    usual = comm.sizes.loc[comm.sizes["calls"].idxmax()]
    if usual["operation"] != comm.operations.loc[comm.operations["calls"].idxmax(), "operation"]:
        return ""  # the commonest has no known size
    return f" The commonest, of {byte_size(usual['bytes'])}, takes {figure(usual['latency_us'])} us."


# Of two with the same gain, the more specific is told first.
RULES = (socket_transport, slower_than_link, slow_transfer, late_rank, slow_all_reduce, transport_unknown)

"""What a log shows to be slowing the server."""

from collections.abc import Iterator, Sequence

from vprof.analysis import thresholds
from vprof.analysis.findings.finding import Finding, ranked
from vprof.analysis.serving import FULL_CACHE_PERCENT, Serving
from vprof.analysis.settings import Settings
from vprof.analysis.startup.attempts import Attempt, find_attempts, main_attempt
from vprof.analysis.startup.ending import find_ending
from vprof.analysis.startup.words import duration, place
from vprof.phrases import counted, listed
from vprof.tables.log import Log

MOST_KERNELS_NAMED = 3

_NO_CUSTOM_ALL_REDUCE = {
    "pcie_only": (
        "it needs NVLink between more than two GPUs",
        "Without NVLink, a smaller --tensor-parallel-size with --pipeline-parallel-size or --data-parallel-size often "
        "serves more. Measure both.",
    ),
    "no_p2p": (
        "the GPUs cannot reach each other's memory (peer-to-peer)",
        "On cards that support it, ACS or the IOMMU is what usually blocks it. Check with:\n  nvidia-smi topo -p2p r",
    ),
    "odd_world_size": ("it does not support this number of GPUs", "Use a --tensor-parallel-size of 2, 4, 6 or 8."),
}


def serving_findings(serving: Serving | None, logs: Sequence[Log], settings: Settings) -> list[Finding]:
    """Most of these show in the start's lines, so they need no stats lines."""
    attempt = main_attempt(find_attempts(logs)) or Attempt([])
    if find_ending(attempt).outcome == "failed":
        return []
    found = [*_eager(settings), *_transport(attempt, settings), *_all_reduce(attempt), *_kernels(attempt)]
    if serving:
        found += [*_jit_stalls(serving), *_full_cache(serving, attempt), *_speculation(serving)]
    return ranked(found)


def _eager(settings: Settings) -> Iterator[Finding]:
    if settings.eager:
        yield Finding(
            "eager-mode",
            "slow",
            "The server runs in eager mode, without CUDA graphs or torch.compile, so the host launches every kernel "
            "itself. That slows small batches most.",
            "Remove --enforce-eager (or enforce_eager=True), unless the model needs it.",
        )


def _transport(attempt: Attempt, settings: Settings) -> Iterator[Finding]:
    spans_nodes = (settings.nodes or 0) > 1 or bool(attempt.all("multi_node"))
    if settings.transport == "NET/Socket" and (spans_nodes or settings.nodes is None):
        why = " It found no RDMA device or library." if attempt.all("no_rdma") else ""
        yield Finding(
            "socket-transport",
            "slow",
            f"NCCL sends its data over TCP sockets, not RDMA, which makes every collective slower.{why}",
            "If the nodes have an InfiniBand or RoCE link, as two DGX Sparks do, give the containers access to it, and "
            "check that NCCL_IB_DISABLE is not 1:\n"
            "  docker run --device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1 ...",
        )
    elif settings.transport is None and spans_nodes:
        yield Finding(
            "transport-unknown",
            "note",
            "The run spans nodes, but the log does not show whether NCCL uses RDMA or has fallen back to TCP.",
            "Start it once with this on every node:\n  NCCL_DEBUG=INFO",
        )


def _all_reduce(attempt: Attempt) -> Iterator[Finding]:
    # Between nodes, and on GPUs without symmetric memory, NCCL is simply what there is: those notices are no fault.
    for kind, (why, fix) in _NO_CUSTOM_ALL_REDUCE.items():
        if attempt.all(kind):
            text = f"vLLM's fast all-reduce is off, because {why}. NCCL takes longer over decoding's small messages."
            yield Finding("slow-all-reduce", "slow", text, fix)
            return


def _kernels(attempt: Attempt) -> Iterator[Finding]:
    if layers := sorted({line.values["layer"].removesuffix(" kernel") for line in attempt.all("untuned")}):
        scripts = ("benchmark_moe.py --tune" if name == "MoE" else "benchmark_w8a8_block_fp8.py" for name in layers)
        yield Finding(
            "untuned-kernels",
            "slow",
            f"vLLM has no tuned settings for this model's {listed(layers)} kernels on this GPU, and uses defaults.",
            f"Tune them with {listed(scripts)}, in benchmarks/kernels of vLLM's source. For MoE, name the result's "
            "folder in VLLM_TUNED_CONFIG_FOLDER.",
        )
    if number_format := attempt.value("marlin", "format"):
        yield Finding(
            "marlin-fallback",
            "slow",
            f"Some {number_format} weights run through Marlin, not native {number_format} kernels. That keeps the "
            "memory saving, and mainly slows prefill and large batches.",
            f"If this GPU has {number_format} hardware, use a vLLM build with kernels for it. Otherwise there is "
            "nothing to change.",
        )
    if lines := attempt.all("no_deep_gemm"):
        text = f"DeepGEMM is off, so FP8 layers use other kernels, which may be slower. vLLM says: {lines[0].text}"
        yield Finding("deepgemm-disabled", "slow", text, "Mend what that line names, and compare the speed.")


def _jit_stalls(serving: Serving) -> Iterator[Finding]:
    if not (stalls := serving.jit_stalls):
        return
    names = [stall.kernel for stall in sorted(stalls, key=lambda stall: -(stall.seconds or 0))]
    if len(names) > MOST_KERNELS_NAMED:
        names[MOST_KERNELS_NAMED:] = [f"{len(names) - MOST_KERNELS_NAMED} more"]
    seconds = sum(stall.seconds or 0 for stall in stalls)
    yield Finding(
        "jit-stall",
        "slow" if seconds else "note",
        f"Requests waited{f' at least {duration(seconds)}' if seconds else ''} while vLLM compiled "
        f"{counted(len(stalls), 'kernel')} during serving: {listed(names)}. The first is at "
        f"{place(stalls[0].line)}. This happens once for each new shape, and does not lower the steady rate.",
        "After each start, send a few requests of the lengths and batch sizes that you serve. Keep ~/.cache, ~/.triton "
        "and ~/.tilelang between starts.",
    )


def _full_cache(serving: Serving, attempt: Attempt) -> Iterator[Finding]:
    full = serving.full_cache_windows
    if full >= max(thresholds.FULL_CACHE_WINDOWS, thresholds.FULL_CACHE_SHARE * serving.busy_windows):
        text = (
            f"The KV cache was at least {FULL_CACHE_PERCENT}% full, with requests waiting, in {full:,} of "
            f"{counted(serving.busy_windows, 'busy window')}."
        )
    elif attempt.all("preempted"):
        text = "The KV cache ran out, and vLLM had to set running requests aside and start them again."
    else:
        return
    fix = "Make it larger with a higher --gpu-memory-utilization or --kv-cache-dtype fp8, or lower --max-num-seqs."
    yield Finding("kv-cache-full", "slow", text, fix)


def _speculation(serving: Serving) -> Iterator[Finding]:
    if serving.acceptance_length is not None and serving.acceptance_length < thresholds.POOR_ACCEPTANCE:
        yield Finding(
            "poor-speculation",
            "slow",
            f"Speculative decoding yields only {serving.acceptance_length:.2f} tokens a step, where 1 is no gain, so "
            "the drafting may cost more than it brings.",
            "Compare a run without --speculative-config, or use a drafter made for this model.",
        )

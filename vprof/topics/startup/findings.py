"""What would shorten a start."""

from collections.abc import Iterator

from vprof import thresholds
from vprof.deployment import Deployment
from vprof.finding import Finding
from vprof.log.quote import place
from vprof.log.starts import StartLog
from vprof.phrases import counted, duration, figure
from vprof.run.loaded import LoadedRun
from vprof.tables.line_kinds import LineKind
from vprof.topics.startup.analysis import startup_of
from vprof.topics.startup.failures import logged_starts
from vprof.topics.startup.result import Start
from vprof.topics.startup.timeline import bar_seconds
from vprof.topics.startup.words import during

_NETWORK_FILESYSTEMS = ("NFS", "LUSTRE", "9P", "FUSE", "CIFS", "SMB", "CEPH", "GPFS", "BEEGFS")
_FAST_LOADERS = ("'fastsafetensors'", "'runai_streamer'", "'safetensors_load_strategy': 'eager'")
_KEEP_JIT_CACHES = "Keep ~/.cache, ~/.triton and ~/.tilelang between starts (in Docker, as volumes)."
_PRECOMPILED = (
    "For FlashInfer's precompiled kernels run `vllm download-kernels`, or, if your vLLM lacks that, install "
    "flashinfer-jit-cache as FlashInfer's manual says."
)
_SLOW_IMPORTS = "Keep the Python environment or container image on a local disk: every worker imports it anew."
_SILENT_COMPILE = ("a kernel compile that is not logged", f"{_KEEP_JIT_CACHES} {_PRECOMPILED}")
_SILENT_WORK = {
    "unexplained": ("a sign that lines are missing", "Give the whole log, unfiltered."),
    "launch": ("Python's imports in a new process", _SLOW_IMPORTS),
    "distributed": (
        "a wait for another rank, or work that the platform does not log",
        "Set NCCL_DEBUG=INFO to see NCCL's set-up. If there are several nodes, start them together.",
    ),
    "server": ("loading the tokenizer or processor", "If the model is downloaded, set HF_HUB_OFFLINE=1."),
}


def slow_phases(run: LoadedRun) -> Iterator[Finding]:
    """Of the last start that got ready, else of the one that ran longest."""
    if (start := startup_of(run).main) is None:
        return
    start_log = next((lines for other, lines in logged_starts(run) if other is start), StartLog([]))
    yield from _download(start)
    yield from _weights(start, start_log, run.deployment)
    yield from _compile(start)
    if start.outcome == "failed":  # someone who cannot start at all needs only what shortens the next try
        return
    yield from _jit(start, start_log)
    yield from _warm_up(start, start_log)
    yield from _graphs(start, run.deployment)
    yield from _launch(start)
    yield from _distributed(start)
    yield from _silence(start)


def _large(start: Start, *phases: str) -> float | None:
    seconds = sum(start.phases_s[phase] for phase in phases)
    rest_s = (start.total_s or 0) - start.phases_s["download"]
    return seconds if seconds >= max(thresholds.LARGE_S, thresholds.LARGE_SHARE * rest_s) else None


def _took(start: Start, seconds: float) -> str:
    return f"took {duration(seconds)}, {seconds / (start.total_s or seconds):.0%} of the start"


def _download(start: Start) -> Iterator[Finding]:
    if seconds := _large(start, "download"):
        yield Finding(
            "slow-download",
            "startup",
            f"Downloading the model {_took(start, seconds)}.",
            "It happens once if the cache is kept. In Docker, add:\n  -v ~/.cache/huggingface:/root/.cache/huggingface",
            saves_s=seconds,
        )


def _weights(start: Start, start_log: StartLog, deployment: Deployment) -> Iterator[Finding]:
    seconds, per_gpu, read_s = _large(start, "weights"), start.weights_gb_per_s, start.logged_s["weights"]
    # A node's ranks read their shares from one drive at the same time.
    nodes = deployment.nodes or (None if start_log.lines_of(LineKind.MULTI_NODE) else 1)
    readers = max((deployment.tp or 1) * (deployment.pp or 1) // nodes, 1) if nodes else 1
    rate = per_gpu and per_gpu * readers
    if not seconds or (rate and rate >= thresholds.FAST_DISK_GB_PER_S):
        return
    text = f"Loading weights {_took(start, seconds)}."
    if rate and read_s:
        text += f" Reading them took {duration(read_s)}, at {figure(rate)} GB/s "
        text += f"for a node's {readers} GPUs together" if readers > 1 else "per GPU"
        text += f"; a local NVMe drive gives about {thresholds.FAST_DISK_GB_PER_S}."
        seconds = min(seconds, read_s * (1 - rate / thresholds.FAST_DISK_GB_PER_S))
    if slowest := next((p for p in start.processes if p.rank is not None and p.rank == start.slowest_rank), None):
        text += f" The others waited for {slowest.name}."
    filesystem = start_log.value(LineKind.CHECKPOINT, "filesystem")
    shared = filesystem is not None and filesystem.upper().startswith(_NETWORK_FILESYSTEMS)
    if shared:
        text += f" They lie on a network or shared file system ({filesystem})."
    fix = "Keep the model on a local NVMe drive. " if shared or filesystem is None else ""
    if any(loader in line.text for line in start_log.lines_of(LineKind.ARGS) for loader in _FAST_LOADERS):
        fix += "The loader is a fast one already, so what is left is a faster drive or a smaller checkpoint."
    else:
        fix += (
            "Memory-mapped reads are slow over a network and on a DGX Spark. Try one of:\n"
            "  --safetensors-load-strategy eager\n  --load-format fastsafetensors"
        )
    yield Finding("slow-weights", "startup", text, fix, saves_s=round(seconds, 1))


def _compile(start: Start) -> Iterator[Finding]:
    if not (seconds := _large(start, "compile")):
        return
    if start.compile_cache == "warm":
        yield Finding(
            "slow-cached-compile",
            "startup",
            f"torch.compile {_took(start, seconds)}, though its cache was warm: the model is traced again each time.",
            "Newer versions of vLLM cache that too. While developing, --enforce-eager skips it but slows serving.",
            saves_s=seconds,
        )
    elif start.compile_cache == "cold":
        yield Finding(
            "cold-compile",
            "startup",
            f"torch.compile {_took(start, seconds)}, with nothing in its cache.",
            "The next start with the same model, flags and version reuses ~/.cache/vllm, if that is kept. In Docker, "
            "add:\n  -v ~/.cache/vllm:/root/.cache/vllm",
            saves_s=seconds,
        )


def _jit(start: Start, start_log: StartLog) -> Iterator[Finding]:
    missing = start_log.lines_of(LineKind.NO_FLASHINFER_CACHE)
    if seconds := _large(start, "jit"):
        tilelang = start_log.value(LineKind.JIT_BEGINS, "compiler") and not missing
        fix = _KEEP_JIT_CACHES if tilelang else f"{_KEEP_JIT_CACHES} {_PRECOMPILED}"
        text = f"Compiling kernels on first use {_took(start, seconds)}."
        yield Finding("startup-jit", "startup", text, fix, saves_s=seconds)
    elif missing:
        text = "FlashInfer has no precompiled kernels here, so it compiles each on first use."
        yield Finding("startup-jit", "startup", text, f"{_PRECOMPILED} {_KEEP_JIT_CACHES}")


def _warm_up(start: Start, start_log: StartLog) -> Iterator[Finding]:
    if not (seconds := _large(start, "memory_profile", "warmup")):
        return
    fix = f"The first forward passes compile and tune kernels. {_KEEP_JIT_CACHES}"
    skips = []
    if sum(map(bar_seconds, start_log.lines_of(LineKind.DEEP_GEMM_BAR))) >= thresholds.LARGE_S:
        skips.append("  VLLM_DEEP_GEMM_WARMUP=skip")
    begun, ended = start_log.lines_of(LineKind.AUTOTUNE_BEGINS), start_log.lines_of(LineKind.AUTOTUNE_ENDS)
    if begun and ended and (ended[-1].time_s or 0) - (begun[0].time_s or 0) >= thresholds.LARGE_S:
        skips.append("  --no-enable-flashinfer-autotune")
    if skips:
        fix = "\n".join([f"{fix} You can skip some of it, at the risk of stalls or slower kernels in serving:", *skips])
    text = f"Memory profiling and warm-up {_took(start, seconds)}."
    yield Finding("slow-warmup", "startup", text, fix, saves_s=seconds)


def _graphs(start: Start, deployment: Deployment) -> Iterator[Finding]:
    seconds, sizes = _large(start, "graphs"), deployment.capture_sizes
    if not seconds or (sizes and len(sizes) <= thresholds.FEW_GRAPH_SIZES):
        return
    text = f"Capturing CUDA graphs {_took(start, seconds)}"
    kept = [1, 2, 4, 8, 16, thresholds.SMALLER_LARGEST_GRAPH]
    if sizes:
        text += f", for {counted(len(sizes), 'batch size')} up to {sizes[-1]}"
        seconds *= 1 - len(kept) / len(sizes)
    yield Finding(
        "slow-graph-capture",
        "startup",
        f"{text}. No cache holds them.",
        f"Capture only the batch sizes that you serve; larger batches then run without graphs. For up to {kept[-1]} "
        f"""tokens a step:\n  --compilation-config '{{"cudagraph_capture_sizes": {kept}}}'""",
        saves_s=round(seconds, 1),
    )


def _launch(start: Start) -> Iterator[Finding]:
    if (seconds := _large(start, "launch")) and seconds > thresholds.USUAL_LAUNCH_S:
        text = f"Launching the processes and reading the model's config {_took(start, seconds)}."
        fix = f"{_SLOW_IMPORTS} If the model is downloaded, HF_HUB_OFFLINE=1 saves the calls to Hugging Face."
        yield Finding("slow-launch", "startup", text, fix, saves_s=seconds)


def _distributed(start: Start) -> Iterator[Finding]:
    if (seconds := _large(start, "distributed")) and seconds > thresholds.USUAL_LAUNCH_S:
        text = f"Setting up the GPUs and connecting the ranks {_took(start, seconds)}."
        yield Finding("slow-rendezvous", "startup", text, _SILENT_WORK["distributed"][1], saves_s=seconds)


def _silence(start: Start) -> Iterator[Finding]:
    seconds = _large(start, "unexplained")
    gap = max(start.gaps, key=lambda gap: gap.unexplained_s, default=None)
    if not (seconds and gap):
        return
    usual, fix = _SILENT_WORK.get(gap.during, _SILENT_COMPILE)
    if not start.traced:
        fix += " To see what it is, record the start:\n  vprof record --startup -- vllm serve ..."
    yield Finding(
        "silent-gap",
        "startup",
        f"The log does not explain {duration(seconds)} of the start. The longest silence is {duration(gap.seconds)}"
        f"{during(gap.during)}, after {place(gap.before)}. Silence there is often {usual}.",
        fix,
        saves_s=seconds,
    )

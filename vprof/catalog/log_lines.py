"""How vLLM, and the programs around it, word their log lines.

A pattern is matched at the start of the message, after all prefixes, and the first match wins.
Its named groups become the line's values. `#` stands for a number.
"""

from typing import NamedTuple

NUMBER = r"-?\d{1,12}(?:\.\d{1,12})?"
_BAR = r"[^\[]{0,200}\[(?P<elapsed>\d{1,3}(?::\d\d){1,2})<"

# The first part of a start, and the milestones that follow it.
_STARTUP = (
    ("platform", r"Automatically detected platform (?P<platform>\w+)"),
    ("platform", r"(?:No|Available) plugins for group vllm\.platform_plugins"),
    ("banner", r"vLLM (?:API )?server version (?P<version>[\w.+]+)"),
    ("banner", r"[^\w\s][^\w]{5,60}version (?P<version>\d[\w.+]+)"),
    ("args", r"non-default args: |args: Namespace\("),
    ("architecture", r"Resolved architecture: (?P<architecture>\w+)"),
    ("headless", r"Launching (?:vLLM \(v(?P<version>[\w.+]+)\) headless|\d+ data parallel engine\(s\) in headless)"),
    ("engine", r"Initializing an? (?:(?P<generation>V\d) )?LLM engine \(v(?P<version>[\w.+]+)\)"),
    ("joining", r"world_size=(?P<world>\d{1,6}) rank=(?P<rank>\d{1,6}) local_rank="),
    ("nccl", r"vLLM is using nccl=="),
    ("joined", r"rank (?P<rank>\d{1,6}) in world size (?P<world>\d{1,6}) is assigned"),
    ("load_begins", r"Starting to load model|Loading model from scratch"),
    ("hub_lookup", r"Using model weights format"),
    ("downloaded", r"Time spent downloading weights for \S+ (?P<seconds>#) seconds"),
    ("checkpoint", r"Filesystem type for checkpoints: (?P<filesystem>\w+)\. Checkpoint size: (?P<gib>#) GiB"),
    ("weights_bar", r"Loading (?:safetensors|pt|np_cache) [\w ]{1,40}: +(?P<percent>\d{1,3})%" + _BAR),
    ("weights_read", r"Loading weights took (?P<seconds>#) seconds"),
    ("loaded", r"Model loading took (?P<gib>#) Gi?B(?: memory)? and (?P<seconds>#) seconds"),
    ("loaded", r"Loading model weights took (?P<gib>#) GB"),
    ("compiling", r"Starting torch\.compile|Using cache directory: |Cache the graph (?:of|for) "),
    ("compiling", r"Warming up model for the compilation"),
    ("compile_saved", r"saved AOT compiled function"),
    ("traced", r"Dynamo bytecode transform time: (?P<seconds>#) s"),
    ("graph_compiled", r"Compiling a graph for .{1,80}? takes (?P<seconds>#) s"),
    ("compile_cached", r"Directly load (?:the compiled graph|AOT compilation)(?:.{1,120}? took (?P<seconds>#) s)?"),
    ("compiled", r"torch\.compile (?:takes|took) (?P<seconds>#) s in total"),
    ("compiled", r"torch\.compile and initial profiling/warmup run together took (?P<seconds>#) s"),
    ("profiled", r"Initial profiling/warmup run took (?P<seconds>#) s"),
    ("graph_memory_begins", r"Profiling CUDA graph memory"),
    ("graph_memory_ends", r"Estimated CUDA graph memory"),
    ("kv_memory", r"Available KV cache memory|Memory profiling (?:results|takes)|Initial free memory # GiB, reserved"),
    ("kv_sized", r"(?:[GCX]PU )?KV cache size: |\x23 (?:GPU|CPU|cuda) blocks: "),
    ("warmed", r"[\w -]{0,60}(?:warmup|prewarm)[\w =]{0,30} (?:finished|completed?) in (?P<seconds>#) ?s"),
    ("warming", r"Warming up (?!\d|done)|Pre-warming |JIT kernel warmup starting|Compile and warming up model"),
    ("warming", r"Running FlashInfer autotune"),
    ("autotune_begins", r"\[Autotuner\]: Autotuning process starts"),
    ("autotune_ends", r"\[Autotuner\]: Autotuning process ends"),
    ("deep_gemm_bar", r"DeepG(?:emm|EMM)[\w ()=,.\[\]]{0,80}: +(?P<percent>\d{1,3})%" + _BAR),
    ("jit_begins", r"(?P<compiler>TileLang) begins to compile kernel `?(?P<kernel>\w+)"),
    ("jit_ends", r"(?P<compiler>TileLang) completes to compile kernel `?(?P<kernel>\w+)"),
    ("jit_begins", r"Loading JIT ops: (?P<kernel>\w+)"),
    ("jit_ends", r"Finished loading JIT ops: (?P<kernel>\w+)"),
    ("capturing", r"Capturing (?:the model for CUDA graphs|cudagraphs for decoding)"),
    ("graphs_bar", r"Capturing CUDA graph[^:]{0,60}: +(?P<percent>\d{1,3})%" + _BAR),
    ("captured", r"Graph capturing finished in (?P<seconds>#) secs"),
    ("engine_ready", r"init engine \(profile, create kv cache, warmup model\) took (?P<seconds>#) s"),
    ("ready", r"Starting vLLM (?:API )?server|Available routes are"),
    ("listening", r"INFO: +Application startup complete"),
)

_SERVING = (
    ("stats", r"(?:Engine \d+: |\d+ Engines Aggregated: )?Avg prompt throughput: "),
    ("speculation", r"SpecDecoding metrics: "),
    ("generating", r"Processed prompts: "),
    ("jit_stall", r"(?P<compiler>\w+)(?: kernel)? JIT compilation during inference: (?P<kernel>\w+)"),
    ("preempted", r"Sequence group \S+ is preempted by"),
    ("shutdown", r"Shutting down FastAPI|Shutdown initiated|\[shutdown\] |INFO: +Shutting down"),
    ("exiting", r"Parent process exited|WorkerProc shutting down|Worker exiting|Shutdown complete"),
    ("exiting", r"Terminating local vLLM worker|EngineCore (?:exiting|interrupted)|Shutting down Ray"),
)

# What the run is set to, and signs that it is slower than it could be.
_SIGNALS = (
    ("eager", r"Enforce eager set|Cudagraph is disabled under eager mode"),
    ("no_compile", r"Inductor compilation was disabled"),
    ("all_reduce", r"Using \[(?P<backends>[^\]]{1,200})\] all-reduce backends \(in dispatch order\) for group .tp"),
    ("expert_parallel", r"\[EP Rank \d+/(?P<size>\d{1,6})\] Expert parallelism is enabled"),
    ("moe", r"Using [\w' ]{1,60} MoE backend|Using MoEPrepareAndFinalize"),
    ("gpu", r"Using configuration from \S{1,400}device_name=(?P<gpu>[\w-]+)\S{0,200} for (?P<layer>MoE|W8A8)"),
    ("untuned", r"Using default (?P<layer>MoE|W8A8 Block FP8 kernel) config(?:.{0,400}?device_name=(?P<gpu>[\w-]+))?"),
    ("pcie_only", r"Custom allreduce is disabled because it.s not supported on more than two PCIe-only GPUs"),
    ("no_p2p", r"Custom allreduce is disabled because your platform lacks GPU P2P"),
    ("odd_world_size", r"Custom allreduce is disabled due to an unsupported world size"),
    ("multi_node", r"Custom (?:allreduce is|collectives are) disabled because this (?:process group spans|multi-node)"),
    ("no_symmetric_memory", r"SymmMemCommunicator: Device capability (?P<capability>#) not supported"),
    ("marlin", r"Your GPU does not have native support for (?P<format>FP\d) computation"),
    ("no_deep_gemm", r".{0,120}?DeepGEMM kernels are disabled"),
    ("no_flashinfer_cache", r"FlashInfer.s precompiled kernels are missing"),
    ("shm_wait", r"No available shared memory broadcast block found"),
)

# Lines that say that something died, but not why.
_DEATHS = (
    ("failed_to_start", r"EngineCore failed to start|WorkerProc (?:failed to start|initialization failed)"),
    ("died", r"EngineCore encountered a fatal error|WorkerProc hit an exception|AsyncLLM output_handler failed"),
    ("died", r"(?:Worker proc|Engine core proc) \S+ died unexpectedly(?: \(exit code: (?P<code>-?\d+))?"),
    ("died", r"RayWorkerProc rank=.{1,80} died unexpectedly"),
    ("died", r"Worker \S+ pid \d+ died, exit code: (?P<code>-?\d+)"),
    ("died", r"Engine background task failed|MQLLMEngine is already dead|Error executing method"),
    ("chained", r"The above exception was the direct cause|During handling of the above exception"),
)

_NEIGHBOURS = (
    ("ray_begins", r"Usage stats collection is (?:en|dis)abled|Local node IP: "),
    ("channel", r"Channel \S+ : \S+ -> \S+ (?:\[\w+\] )?via (?P<transport>NET/\w+(?=/)|P2P|SHM)"),
    ("communicator", r"comm \w+ rank (?P<rank>\d{1,6}) nRanks \d+ nNodes (?P<nodes>\d{1,6})"),
    ("no_rdma", r"NET/IB : No device found|Failed to open libibverbs"),
    ("nsys_command", r"(?:\S{0,80}[$\x23+] )?(?P<command>(?:\w+=\S* ){0,20}\S{0,200}?nsys (?:profile|launch) .*)"),
    ("nsys_output", r"Generating .\S{1,400}\.qdstrm"),
    ("nsys_exists", r"Failed to create .(?P<path>.{1,400}\.(?:nsys-rep|qdrep)).: File exists"),
    ("nsys_wrote", r"(?P<path>/\S{1,400}\.(?:nsys-rep|qdrep))$"),
    ("nsys_no_importer", r"(?:Importer error status: )?The importer binary and its dependencies were not found"),
    ("nsys_event_order", r".{0,80}?Wrong event order has been detected"),
    (
        "nsys_too_old",
        r".{0,80}?Report was created in Nsight Systems version \((?P<needed>[\w.-]+)\), "
        r"newer than your current version \((?P<installed>[\w.-]+)\)",
    ),
)

WORDINGS = tuple(
    (kind, pattern.replace("#", NUMBER)) for kind, pattern in (*_STARTUP, *_SERVING, *_SIGNALS, *_DEATHS, *_NEIGHBOURS)
)

# Other programs print these too, so they do not show that a log is vLLM's.
NOT_ONLY_VLLM = frozenset(
    {"listening", "shutdown", "chained", "banner", "args", "warming", "warmed", "weights_bar", "compiling", "exiting"}
    | {"ray_begins", "channel", "communicator", "no_rdma", "nsys_command", "nsys_output", "nsys_wrote", "nsys_exists"}
    | {"jit_begins", "jit_ends", "autotune_begins", "autotune_ends", "kv_sized", "kv_memory", "load_begins"}
)
VLLM_PROCESSES = r"(?i:APIServer)|(?:DP\w*)?EngineCore|Worker(?:_|$)|VllmWorker|RayWorker(?:Wrapper|Proc)"

PHASES = (
    "launch",
    "distributed",
    "download",
    "weights",
    "compile",
    "jit",
    "memory_profile",
    "kv_cache",
    "warmup",
    "graphs",
    "server",
    "unexplained",
)


class Milestone(NamedTuple):
    phase: str  # that the line belongs to
    then: str  # that the start is in after it


MILESTONES = {
    kind: Milestone(phase, then)
    for phase, then, kinds in (
        ("launch", "launch", "platform banner args architecture headless engine"),
        ("distributed", "distributed", "joining nccl joined"),
        ("weights", "weights", "load_begins hub_lookup checkpoint weights_bar weights_read"),
        ("download", "weights", "downloaded"),
        ("weights", "memory_profile", "loaded"),
        ("compile", "compile", "compiling traced graph_compiled compile_cached"),
        ("compile", "memory_profile", "compiled compile_saved"),
        ("memory_profile", "memory_profile", "profiled graph_memory_begins graph_memory_ends"),
        ("memory_profile", "kv_cache", "kv_memory"),
        ("kv_cache", "warmup", "kv_sized"),
        ("warmup", "warmup", "warming warmed deep_gemm_bar"),
        ("graphs", "graphs", "capturing graphs_bar"),
        ("graphs", "warmup", "captured"),
        ("server", "server", "engine_ready ready"),
    )
    for kind in kinds.split()
}


def order(milestone: Milestone) -> tuple[int, bool]:
    return PHASES.index(milestone.phase), milestone.then != milestone.phase


# The phase that a function belongs to, for tracebacks and for the plug-in's ranges.
FUNCTIONS = {
    "create_engine_config": "launch",
    "init_device": "distributed",
    "load_model": "weights",
    "download_weights_from_hf": "download",
    "determine_available_memory": "memory_profile",
    "determine_num_available_blocks": "memory_profile",
    "get_kv_cache_configs": "kv_cache",
    "check_enough_kv_cache_memory": "kv_cache",
    "initialize_from_config": "kv_cache",
    "initialize_cache": "kv_cache",
    "compile_or_warm_up_model": "warmup",
    "capture_model": "graphs",
    "init_app_state": "server",
    "execute_model": "serving",
    "sample_tokens": "serving",
    "run_busy_loop": "serving",
}

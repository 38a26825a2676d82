"""The kinds of log line that vprof tells apart. `catalog/log_lines.py` has the wording of each."""

from enum import Enum


class LineKind(Enum):
    """The values are stored in exports, so they never change."""

    # Told by their form or their place, not by a wording
    OTHER = ""  # kept only because it stands before or after a silence
    ERROR = "error"  # an exception
    FRAME = "frame"  # of a traceback, in a function that shows the phase
    REASON = "reason"  # what NCCL, Ray, a compiler or a kernel printed outside any traceback
    REQUESTS = "requests"  # the count of those with one route and status
    NCCL_DEBUG = "nccl_debug"  # shows that NCCL_DEBUG is set
    IN_GRAPH_LAUNCH = "in_graph_launch"  # a native stack frame, inside the replay of a CUDA graph
    IN_REPORT = "in_report"  # closes a log that was read out of an nsys report

    # The course of a start
    PLATFORM = "platform"
    BANNER = "banner"
    ARGS = "args"
    ARCHITECTURE = "architecture"
    HEADLESS = "headless"
    ENGINE = "engine"
    JOINING = "joining"
    NCCL = "nccl"
    JOINED = "joined"
    LOAD_BEGINS = "load_begins"
    HUB_LOOKUP = "hub_lookup"
    DOWNLOADED = "downloaded"
    CHECKPOINT = "checkpoint"
    WEIGHTS_BAR = "weights_bar"
    WEIGHTS_READ = "weights_read"
    LOADED = "loaded"
    COMPILING = "compiling"
    COMPILE_SAVED = "compile_saved"
    TRACED = "traced"
    GRAPH_COMPILED = "graph_compiled"
    COMPILE_CACHED = "compile_cached"
    COMPILED = "compiled"
    PROFILED = "profiled"
    GRAPH_MEMORY_BEGINS = "graph_memory_begins"
    GRAPH_MEMORY_ENDS = "graph_memory_ends"
    KV_MEMORY = "kv_memory"
    KV_SIZED = "kv_sized"
    WARMED = "warmed"
    WARMING = "warming"
    AUTOTUNE_BEGINS = "autotune_begins"
    AUTOTUNE_ENDS = "autotune_ends"
    DEEP_GEMM_BAR = "deep_gemm_bar"
    JIT_BEGINS = "jit_begins"
    JIT_ENDS = "jit_ends"
    JIT_WAITS = "jit_waits"
    CAPTURING = "capturing"
    GRAPHS_BAR = "graphs_bar"
    CAPTURED = "captured"
    WORKER_READY = "worker_ready"
    ENGINE_READY = "engine_ready"
    READY = "ready"
    LISTENING = "listening"

    # Serving
    STATS = "stats"
    SPECULATION = "speculation"
    GENERATING = "generating"
    SERVED = "served"
    REQUEST_FAILED = "request_failed"
    JIT_STALL = "jit_stall"
    PREEMPTED = "preempted"
    SHUTDOWN = "shutdown"
    EXITING = "exiting"

    # Settings, and signs of a slow path
    EAGER = "eager"
    NO_COMPILE = "no_compile"
    ALL_REDUCE = "all_reduce"
    EXPERT_PARALLEL = "expert_parallel"
    MOE = "moe"
    GPU = "gpu"
    DEVICE = "device"
    SCHEDULER = "scheduler"
    UNTUNED = "untuned"
    PCIE_ONLY = "pcie_only"
    NO_P2P = "no_p2p"
    ODD_WORLD_SIZE = "odd_world_size"
    MULTI_NODE = "multi_node"
    NO_SYMMETRIC_MEMORY = "no_symmetric_memory"
    MARLIN = "marlin"
    FLASHINFER = "flashinfer"
    NO_DEEP_GEMM = "no_deep_gemm"
    NO_FLASHINFER_CACHE = "no_flashinfer_cache"
    SHM_WAIT = "shm_wait"

    # Deaths
    FAILED_TO_START = "failed_to_start"
    CANNOT_LISTEN = "cannot_listen"
    DIED = "died"
    CHAINED = "chained"

    # Other programs' lines: Ray, NCCL, nsys and vLLM's benchmark
    BENCHMARK = "benchmark"
    RAY_BEGINS = "ray_begins"
    CHANNEL = "channel"
    COMMUNICATOR = "communicator"
    NO_RDMA = "no_rdma"
    NSYS_COMMAND = "nsys_command"
    NSYS_OUTPUT = "nsys_output"
    NSYS_EXISTS = "nsys_exists"
    NSYS_WROTE = "nsys_wrote"
    NSYS_NO_IMPORTER = "nsys_no_importer"
    NSYS_EVENT_ORDER = "nsys_event_order"
    NSYS_TOO_OLD = "nsys_too_old"

    SIMULATED = "simulated"  # a sample says that it was made up

    # Enum's own hash is written in Python, and a long log looks up millions of kinds.
    __hash__ = object.__hash__

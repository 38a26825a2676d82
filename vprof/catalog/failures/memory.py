"""Too little memory: on the GPU, on the host, in /dev/shm or on disk."""

from vprof.catalog.failures import advice
from vprof.catalog.failures.entry import Fact, Failure, since, unless, when

_SHARED_ON_A_SPARK = when(
    Fact.SPARK,
    "On a DGX Spark the host's memory is the GPU's, so other programs and the page cache count too. Empty that with:",
    advice.DROP_PAGE_CACHE,
)

COMPILER_KILLED = Failure(
    "compiler-killed",
    r"(?:cicc|cc1plus|ptxas|nvcc).{0,60}(?:signal 9|Killed)|Killed signal terminated|FAILED: \[code=137\]"
    r"|Ninja build failed.{0,1200}Killed",
    (
        "A compiler was killed, as happens when the host runs out of memory.",
        *when(Fact.SPARK, "On a DGX Spark the weights fill the same memory."),
        "Run one compiler at a time, and keep ~/.cache so that it is needed only once:",
        advice.FEWER_COMPILERS,
    ),
)

FAILURES = (
    Failure(
        "memory-in-use",
        r"Free memory on device .{0,80} is less than",
        (
            "Something else holds GPU memory, often an earlier server. Stop it, on every node. To see who it is:",
            "  nvidia-smi",
            *_SHARED_ON_A_SPARK,
            "Or lower --gpu-memory-utilization to the share that is free, if the model fits in that.",
            "Only $free GiB are, so a rank's weights must take well under that.",
            "  --gpu-memory-utilization $free_share",
        ),
        details=(r"\((?P<free>\d{1,6}\.?\d{0,6})/(?P<total>\d{1,6}\.?\d{0,6}) GiB\)",),
        quotes=False,
    ),
    Failure(
        "memory-changed",
        r"Error in memory profiling",
        (
            "Another process took or freed GPU memory while vLLM was measuring it. Start servers that share a GPU one "
            "after the other.",
            *since((0, 10, 2), "Or give --kv-cache-memory-bytes, which skips the measuring."),
        ),
        quotes=False,
    ),
    Failure(
        "no-room-for-kv-cache",
        r"No available memory for the cache blocks",
        (
            "The weights and working memory leave nothing for the KV cache.",
            *advice.MORE_KV_CACHE,
            "To need less, lower --max-num-batched-tokens and --max-num-seqs, or use more GPUs or a quantised model.",
            *_SHARED_ON_A_SPARK,
        ),
        quotes=False,
    ),
    Failure(
        "context-too-long",
        r"larger than the (?:available KV cache memory|maximum number of tokens that can be stored)"
        r"|Cannot auto-fit max_model_len",
        (
            "One request of full length does not fit in the KV cache. Lower --max-model-len to what does.",
            "  --max-model-len $usable_length",
            "That is only $too_few tokens: the weights leave almost no room, so use more GPUs or a smaller model.",
            *advice.MORE_KV_CACHE,
            *advice.SMALLER_KV_TYPE,
        ),
        details=(r"(?:estimated maximum model length is |stored in KV cache \()(?P<length>\d{1,9})\b",),
        quotes=False,
    ),
    Failure(
        "too-few-mamba-blocks",
        r"exceeds available Mamba cache blocks",
        (
            "Each request needs a block of recurrent state. Lower --max-num-seqs to the number of blocks.",
            "  --max-num-seqs $blocks",
            *advice.MORE_KV_CACHE,
        ),
        details=(r"Mamba cache blocks \((?P<blocks>\d{1,9})\)",),
        quotes=False,
    ),
    Failure(
        "sampler-out-of-memory",
        r"out of memory occurred when warming up (?:sampler|pooler)",
        ("Too many requests at once for the memory that is left. Lower --max-num-seqs, or --gpu-memory-utilization.",),
        quotes=False,
    ),
    Failure(
        "gpu-out-of-memory",
        r"(?:CUDA|HIP|XPU)(?: (?:driver )?[Ee]rror:|\]:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED"
        r"|CUDA_ERROR_OUT_OF_MEMORY|not enough GPU memory|NV_ERR_NO_MEMORY",
        (
            *when(
                Fact.LOADING,
                "The weights do not fit in the memory that is free, and --gpu-memory-utilization does not change that. "
                "If nvidia-smi shows nothing else on the GPU, use more GPUs (--tensor-parallel-size) or a smaller or "
                "quantised model.",
                *advice.WITHOUT_FASTSAFETENSORS,
            ),
            *unless(
                Fact.LOADING,
                *unless(
                    Fact.LOADED,
                    "Check with nvidia-smi that nothing else holds the GPU. If the weights were loading, they do not "
                    "fit: use more GPUs or a quantised model. If it came later, the rest applies.",
                ),
                "Leave more room beside the KV cache: lower --gpu-memory-utilization, --max-num-batched-tokens or "
                "--max-num-seqs.",
                *when(Fact.CAPTURING, "CUDA graphs need room too, and --enforce-eager does without them."),
            ),
            *_SHARED_ON_A_SPARK,
        ),
        quotes=False,
    ),
    Failure(
        "allocation-failed",
        r"torch_call_dispatcher\( ?.aten::(?:new_)?(?:empty|zeros)|aoti_torch_empty_strided\(.{0,300}API call failed",
        (
            "A kernel's library could not allocate a tensor, which most often means that the GPU is out of memory. "
            "Lower --gpu-memory-utilization or --max-num-batched-tokens.",
        ),
    ),
    Failure(
        "ray-memory-monitor",
        r"running low on memory|killed due to memory pressure",
        (
            "Ray's memory monitor killed the worker, as the node's memory was over 95% full. The kernel did not, so "
            "its log shows nothing.",
            *unless(Fact.SPARK, "Give the node or its container more memory, or run less beside vLLM."),
            *unless(
                Fact.OTHER_GPU,
                "On a DGX Spark the GPU's memory counts as the node's: lower --gpu-memory-utilization, or do without "
                "Ray (--distributed-executor-backend mp).",
            ),
            "You can turn the monitor off, before `ray start` on every node. The risk is that a node which does run "
            "out then freezes, or the kernel kills any process:",
            "  export RAY_memory_monitor_refresh_ms=0",
        ),
        quotes=False,
    ),
    COMPILER_KILLED,
    Failure(
        "shared-memory-small",
        r"Insufficient space in /dev/shm|(?:creating|attaching to) shared memory segment|failed to extend /dev/shm"
        r"|No space left on device.{0,40}/dev/shm|SIGBUS received|Bus error",
        (
            "/dev/shm is most likely full: a container has only 64 MB of it unless told otherwise. In Kubernetes mount "
            "an emptyDir with medium Memory there; in Docker add:",
            "  --ipc=host",
        ),
    ),
    Failure(
        "host-out-of-memory",
        r"^MemoryError(?!: Not enough space in the data)"
        r"|Cannot allocate memory(?<!failed with error Cannot allocate memory)|std::bad_alloc|DefaultCPUAllocator: "
        r"|Too large swap space|Detected \d+ oom.kill event",
        (
            "The host's memory ran out, or the job's or container's limit on it. Raise that (Slurm's --mem, Docker's "
            "--memory), and lower any --swap-space or --cpu-offload-gb.",
            *advice.WITHOUT_FASTSAFETENSORS,
            *_SHARED_ON_A_SPARK,
        ),
        of_any_program=True,
    ),
    Failure(
        "disk-full",
        r"\[Errno (?:28|122)\]|No space left on device|Disk quota exceeded",
        (
            "Free some disk space, or move HF_HOME and VLLM_CACHE_ROOT to a larger disk. If /dev/shm is what is full, "
            "start the container with --ipc=host. To see which:",
            "  df -h ~/.cache /tmp /dev/shm",
        ),
        of_any_program=True,
    ),
)

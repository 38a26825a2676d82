"""Errors that vLLM's users meet, and what to do about each. A remedy's indented lines are commands or flags."""

import re
from typing import NamedTuple


class Failure(NamedTuple):
    id: str
    pattern: str  # searched for in the error's line; the first match wins
    remedy: str


FAILURES = (
    Failure(
        "memory-in-use",
        r"Free memory on device .{0,80} is less than desired",
        "Something else holds GPU memory, often an earlier server or, on a DGX Spark, the page cache. Stop it on "
        "every node, or lower --gpu-memory-utilization to the share that is free. To see who holds it:\n"
        "  nvidia-smi; free -g",
    ),
    Failure(
        "no-room-for-kv-cache",
        r"No available memory for the cache blocks",
        "The weights and working memory leave nothing for the KV cache. Raise --gpu-memory-utilization, lower "
        "--max-num-batched-tokens, or use more GPUs or a quantised model.",
    ),
    Failure(
        "context-too-long",
        r"larger than the (?:available KV cache memory|maximum number of tokens that can be stored)",
        "One request of full length does not fit in the KV cache. Lower --max-model-len, raise "
        "--gpu-memory-utilization, or add --kv-cache-dtype fp8.",
    ),
    Failure(
        "context-beyond-model",
        r"User-specified max_model_len \S+ is greater than",
        "Lower --max-model-len to the model's own limit, or leave it out.",
    ),
    Failure(
        "too-few-mamba-blocks",
        r"exceeds available Mamba cache blocks",
        "Each request needs a block of recurrent state. Lower --max-num-seqs to the number of blocks, or raise "
        "--gpu-memory-utilization.",
    ),
    Failure(
        "gpu-out-of-memory",
        r"(?:CUDA|HIP)(?: error:)? out of memory",
        "If the weights were loading, the model does not fit: use more GPUs or a quantised model. Later on, leave "
        "more room beside the KV cache: lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs.",
    ),
    Failure(
        "ray-no-gpu",
        r"Current node has no GPU available",
        "Ray has given this node's GPUs to another placement group, such as Ray Serve's or a dead server's. "
        "See who holds them with `ray status`, or do without Ray:\n  --distributed-executor-backend mp",
    ),
    Failure(
        "ray-too-few-gpus",
        r"Cannot provide a placement group|number of required \w+ exceeds the total",
        "Ray has fewer free GPUs than TP x PP. Check that every node has joined:\n  ray status",
    ),
    Failure(
        "rpc-timeout",
        r"RPC call to \w+ timed out",
        "A worker did not answer in time. If it happens again, see where each worker stands, on every node, "
        "before the timeout:\n  py-spy dump --native --pid WORKER_PID\n"
        "A longer VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS helps only if a worker is busy, not stuck.",
    ),
    Failure(
        "illegal-access",
        r"an illegal (?:memory access|instruction) was encountered|device-side assert triggered",
        "A GPU kernel faulted, perhaps earlier than the traceback shows. Find which, then try another backend or "
        "vLLM version for it:\n  CUDA_LAUNCH_BLOCKING=1 vllm serve ... --enforce-eager\n"
        "On ROCm, set AMD_SERIALIZE_KERNEL=3 instead.",
    ),
    Failure(
        "no-kernel-for-gpu",
        r"cutlass_gemm_caller|no kernel image is available",
        "This build's kernel does not run on this GPU, as happens with CUTLASS FP8 on a DGX Spark (SM 12.1). Use an "
        "image built for the GPU, or a checkpoint in another format.",
    ),
    Failure(
        "triton-assembler",
        r"triton/backends/nvidia/bin/ptxas|PTXAS error: ",
        "Triton's own ptxas failed. If the lines below say that the GPU's name is not defined, as on a DGX Spark, it "
        "is older than the GPU. Use the CUDA toolkit's:\n  TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas",
    ),
    Failure(
        "no-compiler",
        r"Failed to find C compiler|Could not find nvcc|CalledProcessError: .{0,200}/cuda_utils\.c",
        "Kernels are compiled on first use, and a compiler or its headers are missing. Install gcc and Python's "
        "headers for Triton, or the CUDA toolkit for nvcc, or use vLLM's own image.",
    ),
    Failure(
        "mismatched-build",
        r"ImportError: .{0,300}undefined symbol|ImportError: libcudart\.so",
        "That library was built for another version of PyTorch or CUDA. Install vLLM in a new environment, with the "
        "PyTorch that it asks for.",
    ),
    Failure(
        "driver-too-old",
        r"driver on your system is too old|driver version is insufficient|compiled with an unsupported toolchain",
        "The NVIDIA driver is older than this build's CUDA. Update it, or use a build for the CUDA version shown by:\n"
        "  nvidia-smi",
    ),
    Failure(
        "no-gpu",
        r"No CUDA GPUs are available|Failed to infer device type|Found no NVIDIA driver",
        "The process sees no GPU. Start the container with --gpus all, and check CUDA_VISIBLE_DEVICES.",
    ),
    Failure(
        "cuda-after-fork",
        r"Cannot re-initialize CUDA in forked subprocess",
        'Put the script\'s work under `if __name__ == "__main__":`, and set:\n  VLLM_WORKER_MULTIPROC_METHOD=spawn',
    ),
    Failure(
        "no-main-guard",
        r"An attempt has been made to start a new process before",
        'Put the script\'s work under `if __name__ == "__main__":`.',
    ),
    Failure(
        "nccl-timeout",
        r"Watchdog caught collective operation timeout",
        "A rank never reached this collective. Read the other nodes' logs at that time, and run again with:\n"
        "  NCCL_DEBUG=INFO",
    ),
    Failure(
        "nccl-error",
        r"NCCL error",
        "Check that NCCL_SOCKET_IFNAME names the link between the nodes and that containers have --ipc=host. "
        "NCCL gives its reason with:\n  NCCL_DEBUG=INFO",
    ),
    Failure(
        "ranks-did-not-meet",
        r"Timed out after \d+ seconds waiting for clients|client socket has timed out|connectFullMesh failed",
        "Not every rank reached the head node. Start all nodes with the same --master-addr and --master-port, and set "
        "VLLM_HOST_IP and GLOO_SOCKET_IFNAME to the link between them.",
    ),
    Failure(
        "tp-does-not-divide",
        r"must be divisible by tensor parallel size",
        "Choose a --tensor-parallel-size that divides the number of attention heads, or use --pipeline-parallel-size.",
    ),
    Failure(
        "unknown-model",
        r"Transformers does not recognize this architecture|Model architectures .{0,200} are not supported",
        "The model is newer than this vLLM or transformers. Upgrade them.",
    ),
    Failure(
        "remote-code",
        r"contains custom code which must be executed|consider setting .trust_remote_code",
        "The model brings Python code of its own. If you trust its authors, add:\n  --trust-remote-code",
    ),
    Failure(
        "bad-flag",
        r"^vllm[\w ]{0,20}: error: ",
        "Flags change between versions. See which this one has:\n  vllm serve --help=all",
    ),
    Failure(
        "hub-access",
        r"GatedRepoError|RepositoryNotFoundError|Cannot access gated repo|40[13] Client Error.{0,80}huggingface",
        "Check the model's name, accept its licence on Hugging Face, and set HF_TOKEN.",
    ),
    Failure(
        "hub-unreachable",
        r"(?:5\d\d Server|429 Client) Error.{0,80}huggingface|LocalEntryNotFoundError",
        "Hugging Face did not answer. Try again, or, once the model is downloaded, start with:\n  HF_HUB_OFFLINE=1",
    ),
    Failure(
        "harmony-vocabulary",
        r"HarmonyError: .{0,80}vocab",
        "gpt-oss's vocabulary file is missing or damaged. Download o200k_base.tiktoken again, and name its folder in "
        "TIKTOKEN_ENCODINGS_BASE.",
    ),
    Failure(
        "weights-do-not-match",
        r"KeyError: .[\w.]{0,200}(?:layers|experts)\.\w|weights were not initialized from checkpoint",
        "The checkpoint's tensors are not those that the model's code expects. Use a version of vLLM (and of any "
        "plug-in) that supports this model and its quantisation.",
    ),
    Failure(
        "port-in-use",
        r"OSError: \[Errno 98\]|EADDRINUSE",
        "Another process has the port. Stop it, or choose another --port.",
    ),
    Failure(
        "disk-full",
        r"\[Errno 28\]",
        "Free some disk space. If /dev/shm is what is full, start the container with --ipc=host.",
    ),
    Failure(
        "killed",
        r"died, exit code: -9|died unexpectedly \(exit code: -9|Detected \d+ oom.kill event|running low on memory",
        "The process was killed, most often because the host ran out of memory. Check with:\n"
        "  sudo dmesg -T | grep -i 'killed process'",
    ),
    Failure(
        "segfault",
        r"SIGSEGV received|Segmentation fault|Segfault encountered",
        "Native code crashed. Run with --enforce-eager to see whether CUDA graphs are involved, and report the stack "
        "to vLLM.",
    ),
    Failure(
        "interrupted",
        r"^KeyboardInterrupt|\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED",
        "It was stopped from outside: by Ctrl-C, a job's time limit, or a health check that gave up. If by a health "
        "check, allow the start more time.",
    ),
)

# Errors that Python's tracebacks do not carry. They are matched at the start of the message.
NATIVE_ERRORS = re.compile(
    r"\*\*\* SIG(?:SEGV|ABRT|BUS|ILL) received|Fatal Python error: |!+ Segfault encountered|Segmentation fault"
    r"|.{0,160}?Watchdog caught collective operation timeout|.{0,60}?error: Detected \d+ oom.kill event"
    r"|.{0,60}?\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED|An attempt has been made to start a new process before"
    r"|vllm[\w ]{0,20}: error: "
)

# These only pass on another process's error.
WRAPPERS = re.compile(
    r"Engine core initialization failed|WorkerProc initialization failed|Engine process failed to start"
    r"|RayTaskError|RayActorError|ActorDiedError|EngineDeadError|EngineGenerateError|Worker failed with error"
    r"|RuntimeError: (?:cancelled|Executor failed|Server process failed)|ChildFailedError"
    r"|Engine core process \S+ died"
)
# These follow from another process's death.
SIDE_EFFECTS = re.compile(
    r"ZMQError: Operation not supported|Connection (?:closed|reset) by peer|BrokenPipeError|EOFError|CancelledError"
    r"|remote process exited|Failed to recv, got 0 bytes"
)
# vLLM's benchmark client, which often shares the server's log.
CLIENT_ERRORS = re.compile(r"Initial test run failed|ClientConnectorError|Connect call failed")
# A running engine cannot meet these, so after the start they are a client's or another program's.
ONLY_OF_A_START = frozenset(
    {"bad-flag", "remote-code", "hub-access", "hub-unreachable", "unknown-model", "context-beyond-model", "port-in-use"}
)

_COMPILED = [(re.compile(failure.pattern), failure) for failure in FAILURES]


def known_failure(text: str) -> Failure | None:
    return next((failure for pattern, failure in _COMPILED if pattern.search(text)), None)

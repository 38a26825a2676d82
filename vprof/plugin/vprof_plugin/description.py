"""What a worker knows of the deployment. Only the settings named here are taken, so that no secret can come along."""

import contextlib
import importlib
import math
import time
from collections.abc import Callable
from operator import attrgetter
from typing import Any

# By the name in the capture. A version of vLLM that lacks one leaves it out.
_SETTINGS = {
    "model": "model_config.model",
    "dtype": "model_config.dtype",
    "quantization": "model_config.quantization",
    "max_model_len": "model_config.max_model_len",
    "enforce_eager": "model_config.enforce_eager",
    "nodes": "parallel_config.nnodes",
    "kv_cache_dtype": "cache_config.cache_dtype",
    "enable_prefix_caching": "cache_config.enable_prefix_caching",
    "gpu_memory_utilization": "cache_config.gpu_memory_utilization",
    "max_num_seqs": "scheduler_config.max_num_seqs",
    "max_num_batched_tokens": "scheduler_config.max_num_batched_tokens",
    "async_scheduling": "scheduler_config.async_scheduling",
    "cudagraph_mode": "compilation_config.cudagraph_mode.name",
    "cudagraph_capture_sizes": "compilation_config.cudagraph_capture_sizes",
    "speculative_method": "speculative_config.method",
    "draft_tokens": "speculative_config.num_speculative_tokens",
}
_NEARLY_ALL = 0.95  # of a GPU's memory
_TIMED_BYTES = 512 << 20  # more than a CPU's caches hold
_TIMED_READS = 3


def engine_number(config: Any) -> int:
    """Which of the data-parallel engines this is."""
    parallel = config.parallel_config
    return int(getattr(parallel, "data_parallel_index", parallel.data_parallel_rank))


def placement(worker: Any) -> dict[str, int]:
    parallel = worker.vllm_config.parallel_config
    tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    context_parallel = getattr(parallel, "prefill_context_parallel_size", 1)
    engine = engine_number(worker.vllm_config)
    # Each replica of a dense model believes that it is the only one.
    dp = max(parallel.data_parallel_size, engine + 1)
    per_engine = tp * pp * context_parallel
    ep = tp * context_parallel * parallel.data_parallel_size if parallel.enable_expert_parallel else 1
    rank = engine * per_engine + worker.rank % per_engine
    return {"rank": rank, "world": per_engine * dp, "tp": tp, "pp": pp, "dp": dp, "ep": ep}


def describe(worker: Any) -> dict[str, Any]:
    """Whatever can be had. The steps are worth recording even where vLLM has moved one of these."""
    config = worker.vllm_config
    parts: dict[str, Callable[[], Any]] = {
        "version": lambda: importlib.import_module("vllm").__version__,
        "settings": lambda: _settings(config),
        "config": lambda: config.model_config.hf_config.to_dict(),
        "weights": lambda: _weights(worker.get_model()),
        "device": lambda: _device(worker.device),
    }
    described: dict[str, Any] = placement(worker)
    for name, read in parts.items():
        with contextlib.suppress(Exception):
            described[name] = read()
    return described


def returns_routes(config: Any) -> bool:
    homes = (getattr(config, name, None) for name in ("model_config", "aux_output_config"))
    return any(getattr(home, "enable_return_routed_experts", False) for home in homes)


def fills_memory(config: Any) -> bool:
    """From vLLM 0.34, the KV cache grows after warm-up into nearly all the memory that is left."""
    cache: Any = getattr(config, "cache_config", None)
    extends = getattr(cache, "enable_extensible_kv_cache", False)
    return bool(extends) and (cache.gpu_memory_utilization or 1) > _NEARLY_ALL


def _settings(config: Any) -> dict[str, Any]:
    found = {}
    for name, path in _SETTINGS.items():
        with contextlib.suppress(AttributeError):
            found[name] = attrgetter(path)(config)
    with contextlib.suppress(AttributeError):  # from 0.34 the setting itself is None by default
        found["gpu_memory_utilization"] = config.cache_config.resolved_gpu_memory_utilization
    if "dtype" in found:
        found["dtype"] = str(found["dtype"]).removeprefix("torch.")
    if config.speculative_config is None:
        found["draft_tokens"] = 0
    return found


def _weights(model: Any) -> list[dict[str, Any]]:
    """As this rank holds them: its share, fused and repacked."""
    listed = []
    for name, weight in model.named_parameters():
        shape = list(weight.shape)
        if name.endswith(".weight") and not weight.numel():
            # The CPU's kernels take a matrix over, and leave an empty one of its type.
            layer = model.get_submodule(name.removesuffix(".weight"))
            shape = _shape_of_the_layer(layer) or shape
        size = math.prod(shape) * weight.element_size()
        listed.append({"name": name, "shape": shape, "dtype": str(weight.dtype).removeprefix("torch."), "bytes": size})
    return listed


def _shape_of_the_layer(layer: Any) -> list[int] | None:
    for sizes in (
        ("output_size_per_partition", "input_size_per_partition"),
        ("num_embeddings_per_partition", "embedding_dim"),
        ("output_size", "input_size"),  # a layer that every rank holds whole, such as a router
    ):
        if all(hasattr(layer, size) for size in sizes):
            return [getattr(layer, size) for size in sizes]
    return None


def _device(device: Any) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    if device.type == "cpu":
        return {"read_gb_s": _read_bandwidth(torch)}
    gpu = torch.cuda.get_device_properties(device)
    return {"gpu": gpu.name, "uuid": str(getattr(gpu, "uuid", "")) or None}


def _read_bandwidth(torch: Any) -> float:
    """No catalog gives a CPU's, so it is timed, with the threads that the worker has."""
    block = torch.ones(_TIMED_BYTES // 4, dtype=torch.float32, device="cpu")
    seconds = []
    for _ in range(_TIMED_READS):
        began = time.perf_counter()
        block.sum()
        seconds.append(time.perf_counter() - began)
    return round(_TIMED_BYTES / min(seconds) / 1e9, 1)

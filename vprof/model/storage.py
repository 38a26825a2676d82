"""How many bytes each matrix takes: by --weights, as loaded, by --quantization, the safetensors or the config."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vprof import thresholds
from vprof.catalog.dtypes import BF16, FP32, Dtype, chosen_dtype, converts_only_experts, find_dtype, online_dtype
from vprof.deployment import Deployment, Origin
from vprof.errors import VprofError
from vprof.model.layout import Layout, Part, Weight
from vprof.model.quantisation import is_quantised, matrix_dtypes, plain_dtype
from vprof.phrases import listed
from vprof.tables.model import LAYER_NUMBER, Model

_NOT_DECODING = re.compile(r"vision|visual|audio|multi_?modal|mm_projector|talker|(^|\.)mtp|nextn|\.g_idx$|tid2eid")
_MATRIX = re.compile(r"weight(_packed)?$")
# The first match decides. What is left, in a layer, goes with the MLP.
_TENSOR_GROUPS = (
    (re.compile(r"(^|\.)(lm_head|head|output|embed_out)\.[a-z_0-9]*$"), Part.HEAD),
    (re.compile(r"embed_tokens|embeddings?\.|(^|\.)(embed|embed_in|wte|wpe)\."), Part.EMBEDDING),
    (re.compile(r"\.experts\..*(shared_expert|gate\.)"), Part.MLP),  # vLLM may keep these inside its experts' module
    (re.compile(r"(^|\.)experts\.|moe\.(gate_up|gate|up|down)_proj|moe\.(input|output)_linear"), Part.EXPERTS),
    (re.compile(r"att(n|ention)\.|mamba\.|mixer\.([qkvo]_proj|in_proj|out_proj|conv1d)"), Part.ATTENTION),
)


@dataclass(frozen=True)
class Storage:
    sizes: list[float]  # bytes, for each matrix of the layout
    dtypes: list[str]
    assumptions: list[str]
    # Where only a type is known and not the checkpoint, the output head may be of that type too.
    smallest_head: Dtype | None = None
    guessed: bool = False  # kernels' names gave the type, and more matrices may be counted in it than are


@dataclass(frozen=True)
class _Choice:
    """A type that outranks the config's."""

    dtype: Dtype
    name: str
    by: str  # in words
    online: bool = False  # the server converted the weights, so it is known which
    from_kernels: bool = False


def storage_of(model: Model, layout: Layout, deployment: Deployment) -> Storage:
    choice = _choice(model, deployment)
    if (choice is None or choice.online or choice.from_kernels) and (loaded := _loaded_bytes(model, layout)):
        return _as_totalled(model, layout, loaded, choice, "The weights' sizes are those that vLLM loaded.")
    if choice:
        return _as_chosen(model, layout, choice)
    if exact := _header_bytes(model, layout):
        return _as_totalled(model, layout, exact, None, "The weights' sizes come from the safetensors headers.")
    if deployment.quantization and not is_quantised(model.config):
        raise model.config.error(
            f"the server ran with the quantisation {deployment.quantization!r:.60}, of which this config says "
            "nothing. Give the config of the checkpoint that was served, or pass --weights DTYPE."
        )
    dtypes = matrix_dtypes(model, None)
    words = [f"The weights are {_kinds(dtypes)}, as the config says; if they are not, pass --weights."]
    words[0] += _about_the_head(layout, dtypes)
    if model.unread_shards or len(model.tensors):
        words.append(f"The safetensors files were not used: {model.unread_shards or 'their names are new to vprof.'}")
    if model.loaded:
        words.append("The sizes of the loaded weights were not used, as the capture does not list them all.")
    return Storage(_sizes(layout, dtypes), [dtype.name for dtype in dtypes], words)


def _choice(model: Model, deployment: Deployment) -> _Choice | None:
    weights, method = deployment.weights, deployment.quantization
    origin = deployment.sources.get("weights") or Origin.FLAG
    if weights and origin is Origin.FLAG:
        return _Choice(chosen_dtype(weights), weights, f"--weights {weights}")
    if method and (dtype := online_dtype(method)) and not is_quantised(model.config):
        return _Choice(dtype, method, f"the server's --quantization {method}", online=True)
    if not weights or origin is Origin.ASSUMED:
        return None
    dtype = chosen_dtype(weights)
    if origin is Origin.TRACE:
        return _Choice(dtype, weights, f"the trace's {dtype.name} kernels", from_kernels=True)
    return _Choice(dtype, weights, f"the {origin.value}")


def _as_chosen(model: Model, layout: Layout, choice: _Choice) -> Storage:
    dtypes = matrix_dtypes(model, choice.dtype)
    only_experts = converts_only_experts(choice.name)
    if only_experts:
        plain = plain_dtype(model.config)
        dtypes = [choice.dtype if weight.part == Part.EXPERTS else plain for weight in layout.weights]
    words = f"The weights are {_kinds(dtypes)}, from {choice.by}."
    if only_experts:
        words += " That method converts only routed experts."
    elif choice.from_kernels:
        words += (
            " Kernels do not say which matrices are quantised, so all but the output head and any routers are "
            "taken to be. The config of the checkpoint that was served would say."
        )
    else:
        words += _about_the_head(layout, dtypes)
    head_is_known = choice.online or only_experts or layout.tied
    names = [dtype.name for dtype in dtypes]
    return Storage(_sizes(layout, dtypes), names, [words], None if head_is_known else choice.dtype, choice.from_kernels)


def _as_totalled(model: Model, layout: Layout, exact: dict[Part, float], choice: _Choice | None, words: str) -> Storage:
    """Each group's total is known, and the config says how that divides among its matrices."""
    try:
        dtypes = matrix_dtypes(model, choice.dtype if choice else None)
    except VprofError:
        dtypes = [Dtype("as stored", BF16.bits)] * len(layout.weights)
    sizes = _sizes(layout, dtypes)
    estimate: defaultdict[Part, float] = defaultdict(float)
    for weight, size in zip(layout.weights, sizes, strict=True):
        estimate[_group(weight)] += size
    scales = [exact[group] / estimate[group] for group in map(_group, layout.weights)]
    names = [
        dtype.name if abs(scale - 1) < thresholds.SIZE_AS_CONFIGURED else "as stored"
        for dtype, scale in zip(dtypes, scales, strict=True)
    ]
    sizes = [size * scale for size, scale in zip(sizes, scales, strict=True)]
    return Storage(sizes, names, [words])


def _sizes(layout: Layout, dtypes: list[Dtype]) -> list[float]:
    return [weight.parameters * dtype.bits / 8 for weight, dtype in zip(layout.weights, dtypes, strict=True)]


def _kinds(dtypes: list[Dtype]) -> str:
    return listed(
        f"{dtype.name} ({dtype.bits:.3g} bits with scales)" if dtype.bits % 1 else dtype.name
        for dtype in sorted(set(dtypes), key=lambda dtype: (dtype.bits, dtype.name))
    )


def _about_the_head(layout: Layout, dtypes: list[Dtype]) -> str:
    head = next(dtype for weight, dtype in zip(layout.weights, dtypes, strict=True) if weight.part == Part.HEAD)
    stands_out = min(dtype.bits for dtype in dtypes) < BF16.bits <= head.bits
    return " The output head and any routers are not quantised." if stands_out else ""


def _group(weight: Weight) -> Part:
    return Part.MLP if weight.part in (Part.SHARED, Part.ROUTER) else weight.part


def _header_bytes(model: Model, layout: Layout) -> dict[Part, float]:
    cast_to_16_bits = find_dtype(model.config.get("dtype", "torch_dtype") or "float32") == FP32
    tensors = model.tensors.itertuples(index=False)
    sizes = [(name, size / 2 if cast_to_16_bits and dtype == "F32" else size) for name, dtype, size in tensors]
    tied_head = (model.vocab_size or 0) * (model.hidden_size or 0) * model.activation_bytes
    return _by_group(model, layout, sizes, tied_head)


def _loaded_bytes(model: Model, layout: Layout) -> dict[Part, float]:
    """A rank's bytes for each parameter of a group, times the whole group's parameters. Empty if any are missing."""
    if not (loaded := model.loaded):
        return {}
    layers = {int(match[1]) for name in loaded.sizes if (match := LAYER_NUMBER.search(name))}
    was_emptied = any(not size and _MATRIX.search(name) for name, size in loaded.sizes.items())
    if was_emptied or not layers >= set(range(model.layers or 0)):
        return {}
    whole: defaultdict[Part, float] = defaultdict(float)
    held: defaultdict[Part, float] = defaultdict(float)
    for weight in layout.weights:
        whole[_group(weight)] += weight.parameters
        held[_group(weight)] += weight.parameters / weight.ways(loaded.tp, loaded.expert_ways)
    sizes = _by_group(model, layout, _read_in_decoding(loaded.sizes))
    for group, size in sizes.items():
        # Routers are often kept in 32 bits. Elsewhere, more than the model's own width is a second copy of a matrix.
        widest = FP32.bits if group == Part.MLP else loaded.widest_bits
        if not thresholds.FEWEST_LOADED_BITS <= 8 * size / held[group] <= thresholds.LOADED_PADDING * widest:
            return {}
    return {group: size * whole[group] / held[group] for group, size in sizes.items()}


def _read_in_decoding(sizes: Mapping[str, int]) -> list[tuple[str, int]]:
    """MLA keeps kv_b_proj for prompts, and decodes with copies of its two halves."""
    unread = ("kv_b_proj.", "W_UK_T_") if any(name.endswith(".W_UK_T") for name in sizes) else ()
    return [(name, size) for name, size in sizes.items() if not any(part in name for part in unread)]


def _by_group(
    model: Model, layout: Layout, tensors: Iterable[tuple[str, float]], tied_head: float | None = None
) -> dict[Part, float]:
    """Empty unless the tensors fall into the same groups as the config's matrices."""
    sizes: defaultdict[Part, float] = defaultdict(float)
    for name, size in tensors:
        layer = LAYER_NUMBER.search(name)
        # Draft layers are numbered on from the model's own.
        if size and not _NOT_DECODING.search(name) and not (layer and int(layer[1]) >= (model.layers or 0)):
            sizes[next((part for pattern, part in _TENSOR_GROUPS if pattern.search(name)), Part.MLP)] += size
    if Part.HEAD not in sizes and Part.EMBEDDING in sizes:
        sizes[Part.HEAD] = sizes[Part.EMBEDDING] if tied_head is None else tied_head
    return dict(sizes) if {part for part in sizes if sizes[part]} == set(map(_group, layout.weights)) else {}

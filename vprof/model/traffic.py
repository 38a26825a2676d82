"""The bytes that one rank reads in a decode step."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import pandas as pd

from vprof import thresholds
from vprof.catalog.dtypes import FP32, NVFP4, Dtype, chosen_dtype, find_dtype
from vprof.deployment import Deployment, Origin
from vprof.errors import VprofError
from vprof.model.architecture import lay_out
from vprof.model.layout import Layout, Part, Weight
from vprof.model.quantisation import kv_dtype, plain_dtype, stored_dtypes
from vprof.phrases import byte_size, counted, figure, listed
from vprof.tables.model import LAYER_NUMBER, Model

KV_CACHE = "KV cache"
STATE = "recurrent state"

_NOT_DECODING = re.compile(r"vision|visual|audio|multi_?modal|mm_projector|talker|(^|\.)mtp|nextn|\.g_idx$|tid2eid")
# The first match decides. What is left, in a layer, goes with the MLP.
_TENSOR_GROUPS = (
    (re.compile(r"(^|\.)(lm_head|head|output|embed_out)\.[a-z_0-9]*$"), Part.HEAD),
    (re.compile(r"embed_tokens|embeddings?\.|(^|\.)(embed|embed_in|wte|wpe)\."), Part.EMBEDDING),
    (re.compile(r"(^|\.)experts\.|moe\.(gate_up|gate|up|down)_proj|moe\.(input|output)_linear"), Part.EXPERTS),
    (re.compile(r"att(n|ention)\.|mamba\.|mixer\.([qkvo]_proj|in_proj|out_proj|conv1d)"), Part.ATTENTION),
)


@dataclass(frozen=True, eq=False)
class Traffic:
    parts: pd.DataFrame  # part, row, dtype, bytes
    assumptions: list[str]
    layout: Layout | None = None
    held_bytes: float | None = None  # the weights in one rank's memory
    quantised_bytes: float | None = None  # a step's, were the large matrices at 4 bits


def model_traffic(model: Model, deployment: Deployment, tp: int) -> Traffic:
    layout = lay_out(model)
    pp, expert_ways = deployment.pp or 1, max(tp, deployment.ep or 1)
    # Pipeline stages work on different requests.
    requests = math.ceil((deployment.batch or 1) / pp)
    # A step checks at least as many tokens as it accepts.
    per_request = math.ceil(deployment.acceptance_length or 1)
    # Experts spread wider than TP serve the tokens of every data-parallel engine.
    tokens = round(requests * per_request * expert_ways / tp)
    touched = 1 - (1 - layout.experts_per_token / layout.experts) ** tokens

    sizes, names, storage = _stored(model, layout, deployment)
    read: defaultdict[str, float] = defaultdict(float)
    dtypes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    held = saved = 0.0
    for weight, size, name in zip(layout.weights, sizes, names, strict=True):
        ways = pp * (expert_ways if weight.part == Part.EXPERTS else min(tp, weight.most_ways))
        held += 0 if layout.tied and weight.part == Part.HEAD else size / ways
        if weight.part != Part.EMBEDDING:
            share = (touched if weight.part == Part.EXPERTS else 1) / ways
            read[weight.part.value] += size * share
            dtypes[weight.part.value][name] += weight.parameters
            if weight.quantisable:
                saved += max(size - weight.parameters * NVFP4.bits / 8, 0) * share
    kv = find_dtype(deployment.kv_dtype) or kv_dtype(model.config)
    for cache in layout.caches:
        entries = 1 if cache.recurrent else min((deployment.context or 0) // cache.stride, cache.limit or math.inf)
        if entries:
            part, dtype = STATE if cache.recurrent else KV_CACHE, cache.dtype or kv
            read[part] += requests * entries * cache.numbers * dtype.bits / 8 / min(tp, cache.most_ways) / pp
            dtypes[part][dtype.name] += cache.numbers

    rows = {Part.EXPERTS.value: "moe", KV_CACHE: "attention", STATE: "attention"}
    parts = pd.DataFrame(
        [
            (part, rows.get(part, "gemm"), ", ".join(name for name, _ in dtypes[part].most_common()), round(size))
            for part, size in read.items()
        ],
        columns=["part", "row", "dtype", "bytes"],
    )
    assumptions = [
        *storage,
        *_split_words(layout, deployment, tp, tokens, touched),
        *_cache_words(layout, deployment, kv),
    ]
    return Traffic(parts, assumptions, layout, held, sum(read.values()) - saved)


def _stored(model: Model, layout: Layout, deployment: Deployment) -> tuple[list[float], list[str], list[str]]:
    """Each matrix's bytes and data type, and where those come from."""
    chosen = chosen_dtype(deployment.weights) if deployment.weights else None
    exact = {} if chosen else _header_bytes(model, layout)
    try:
        dtypes = stored_dtypes(model.config, layout.weights, chosen)
        names = [dtype.name for dtype in dtypes]
    except VprofError:
        if not exact:
            raise
        dtypes, names = [plain_dtype(model.config)] * len(layout.weights), ["as stored"] * len(layout.weights)
    sizes = [weight.parameters * dtype.bits / 8 for weight, dtype in zip(layout.weights, dtypes, strict=True)]
    if exact:
        # The headers give each group's total; the config says how it divides among ranks.
        estimate: defaultdict[Part, float] = defaultdict(float)
        for weight, size in zip(layout.weights, sizes, strict=True):
            estimate[_group(weight)] += size
        scales = [exact[group] / estimate[group] for group in map(_group, layout.weights)]
        as_configured = [abs(scale - 1) < thresholds.SIZE_AS_CONFIGURED for scale in scales]
        names = [name if same else "as stored" for name, same in zip(names, as_configured, strict=True)]
        sizes = [size * scale for size, scale in zip(sizes, scales, strict=True)]
        return sizes, names, ["The weights' sizes come from the safetensors headers."]
    by_the_server = deployment.sources.get("weights") in (Origin.LOG, Origin.TRACE)
    chosen_by = "the server's --quantization" if by_the_server else "--weights"
    kinds = sorted(set(dtypes), key=lambda dtype: dtype.bits)
    words = [
        f"The weights are {listed(map(_described, kinds))}, "
        + (
            f"from {chosen_by} {deployment.weights}."
            if chosen
            else "as the config says; if they are not, pass --weights."
        )
    ]
    unquantised = {weight.part for weight, dtype in zip(layout.weights, dtypes, strict=True) if dtype.bits >= 16}
    if kinds[0].bits < 16 and Part.HEAD in unquantised:
        words[0] += " The output head and any routers are not quantised."
    if not chosen and (model.unread_shards or len(model.tensors)):
        words.append(f"The safetensors files were not used: {model.unread_shards or 'their names are new to vprof.'}")
    return sizes, names, words


def _described(dtype: Dtype) -> str:
    return f"{dtype.name} ({dtype.bits:.3g} bits with scales)" if dtype.bits % 1 else dtype.name


def _group(weight: Weight) -> Part:
    return Part.MLP if weight.part in (Part.SHARED, Part.ROUTER) else weight.part


def _header_bytes(model: Model, layout: Layout) -> dict[Part, float]:
    """Empty unless the tensors fall into the same groups as the config's matrices."""
    cast_to_16_bits = find_dtype(model.config.get("dtype", "torch_dtype") or "float32") == FP32
    sizes: defaultdict[Part, float] = defaultdict(float)
    for name, dtype, size in model.tensors.itertuples(index=False):
        layer = LAYER_NUMBER.search(name)
        # Draft layers are numbered on from the model's own.
        if not _NOT_DECODING.search(name) and not (layer and int(layer[1]) >= (model.layers or 0)):
            group = next((part for pattern, part in _TENSOR_GROUPS if pattern.search(name)), Part.MLP)
            sizes[group] += size / 2 if cast_to_16_bits and dtype == "F32" else size
    if Part.HEAD not in sizes and Part.EMBEDDING in sizes:
        sizes[Part.HEAD] = (model.vocab_size or 0) * (model.hidden_size or 0) * model.activation_bytes
    return dict(sizes) if {part for part in sizes if sizes[part]} == set(map(_group, layout.weights)) else {}


def _split_words(layout: Layout, deployment: Deployment, tp: int, tokens: int, touched: float) -> list[str]:
    words = []
    if layout.experts > 1:
        words.append(
            f"A step of {counted(tokens, 'token')} reads {figure(touched * layout.experts).removesuffix('.00')} "
            f"of each layer's {layout.experts} experts"
            + (", as if routing were even. Skewed routing reads fewer." if tokens > 1 else ".")
        )
        if (deployment.ep or 1) > 1:
            words.append(
                f"At EP {deployment.ep} each rank gets an equal share of those. A real step waits for the busiest."
            )
    if tp > 1:
        copied = any(weight.most_ways < tp for weight in layout.weights)
        but = ", but ranks keep their own copy of any router, low-rank input projection or shared KV head"
        words.append(f"TP {tp} splits the weights evenly{but if copied else ''}.")
    return words


def _cache_words(layout: Layout, deployment: Deployment, kv: Dtype) -> list[str]:
    if deployment.context is None:
        words = ["The context is short, so the KV cache is left out. For long prompts pass --context TOKENS."]
    else:
        limited = any(cache.limit or cache.stride > 1 for cache in layout.caches)
        words = [
            f"Each request has {counted(deployment.context, 'token')} of context of its own, cached in {kv.name}"
            + (". Sliding and sparse layers read only their part of it." if limited else ".")
        ]
    if any(cache.recurrent for cache in layout.caches):
        words.append("Linear-attention and Mamba layers read each request's state once. Writing it back is left out.")
    return words


def logged_traffic(deployment: Deployment) -> Traffic:
    """Without a config: a dense model reads all the weights that the log says a rank loaded."""
    ask = "Add the model's folder or its config.json to the inputs."
    if not deployment.weights_gib_per_rank:
        raise VprofError(f"The ceiling needs the model's size. {ask}")
    # Names such as 30B-A3B, 8x7B and 17B-16E count active parameters or experts.
    named_moe = re.search(r"(?i)-a\d[\d.]{0,4}b|\dx\d{1,3}b|b-\d{1,3}e\b|moe", (deployment.model or "").split("/")[-1])
    if deployment.is_moe or (deployment.is_moe is None and (named_moe or (deployment.ep or 1) > 1)):
        raise VprofError(
            f"An MoE model reads only part of its weights in a step, and the log does not say how much. {ask}"
        )
    size = round(deployment.weights_gib_per_rank * 2**30)
    doubt = "" if deployment.is_moe is False else ", which the log does not show"
    words = [
        f"The model is dense{doubt}, so a step reads all "
        f"{byte_size(size)} that a rank loaded. An MoE model could go many times faster.",
        "That size includes the input embedding and any vision or draft layers, and leaves out the KV cache. "
        "The model's config.json gives a closer figure.",
    ]
    return Traffic(pd.DataFrame([{"part": "all weights", "row": "gemm", "dtype": None, "bytes": size}]), words)

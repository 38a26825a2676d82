"""A config's fields, restated layer by layer. The architecture's name is never consulted."""

import re
from dataclasses import replace
from functools import lru_cache

from vprof.model.attention import HEADS, RECURRENT_FIELD, attention, recurrence
from vprof.model.layout import Layout, Part, Weight, spellings
from vprof.phrases import listed
from vprof.tables.model import EXPERTS, HIDDEN_SIZE, LAYERS, VOCAB_SIZE, Config, Model

_EXPERTS_PER_TOKEN = (
    "num_experts_per_tok",
    "experts_per_token",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
)
_MLP_WIDTH = ("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim")
_SHARED_WIDTH = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_SHARED_COUNT = ("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "activation")
_SHOW_A_GATED_GELU = ("rms_norm_eps", "hidden_activation")
# Each changes what a step reads in a way that is not worked out here.
_NOT_COVERED = ("is_encoder_decoder", "zero_expert_num", "block_auto_adjust_ff_dim", "block_configs")
_MLP_BLOCKS = "mlp ffn feed_forward block_sparse_moe mixer"
_KINDS = {
    "full": ("full_attention", "attention", "global", "*", "deepseek_sparse_attention", "indexed_attention"),
    "sliding": ("sliding_attention", "chunked_attention", "local"),
    "recurrent": ("linear_attention", "mamba", "M"),
    "mlp": ("mlp", "-"),
    "moe": ("moe", "E"),
}
_COUNTS_EXPERTS = re.compile("experts|^moe_")


@lru_cache(maxsize=32)
def lay_out(model: Model) -> Layout:
    """Callers share the result, so none may change it."""
    config = model.config
    _check_basics(model)
    hidden, layers = config.need(*HIDDEN_SIZE), model.layers or 0
    vocabulary = config.need(*VOCAB_SIZE)
    # transformers leaves the field out of a saved config when it is true.
    layout = Layout(tied=config.get("tie_word_embeddings") is not False)
    layout.weights += [
        Weight(Part.EMBEDDING, "embed_tokens", vocabulary, hidden, quantisable=False),
        Weight(Part.HEAD, "lm_head", vocabulary, hidden, ("lm_head",)),
    ]
    if model.experts:
        layout.experts, layout.experts_per_token = model.experts, config.need(*_EXPERTS_PER_TOKEN)
        if layout.experts_per_token > layout.experts:
            raise config.error(f"a token cannot use {layout.experts_per_token} experts of {layout.experts}.")
    kinds = [_kind(config.at(layer)) for layer in range(layers)]
    _check_understood(config, kinds)
    # Where some layers are only an MLP, the others are only attention.
    one_block_each = "mlp" in kinds or "moe" in kinds
    for layer, kind in enumerate(kinds):
        here = config.at(layer)
        weights: list[Weight] = []
        if kind not in ("mlp", "moe"):
            weights, caches = recurrence(here) if kind == "recurrent" else attention(here, kind == "sliding")
            layout.caches += [replace(cache, layer=layer) for cache in caches]
        if kind == "moe" or (not one_block_each and model.experts and _is_sparse(here)):
            weights += _mixture(here)
        elif kind == "mlp" or not one_block_each:
            weights += _mlp(here, Part.MLP, hidden, _dense_width(here))
        layout.weights += [replace(weight, layer=layer) for weight in [*weights, *_extras(here)]]
    return layout


def _check_basics(model: Model) -> None:
    """Names every missing size at once: a multimodal config often leaves several to its class's defaults."""
    sizes = {
        HIDDEN_SIZE[0]: model.hidden_size,
        LAYERS[0]: model.layers,
        VOCAB_SIZE[0]: model.vocab_size,
        HEADS[0]: model.config.size(*HEADS),
    }
    if missing := [name for name, size in sizes.items() if not size]:
        if HEADS[0] in missing:
            missing += [name for name in ("num_key_value_heads", "head_dim") if not model.config.get(name)]
        raise model.config.missing(listed(missing))


def _check_understood(config: Config, kinds: list[str]) -> None:
    """A model of a new kind must not pass for a plain dense one."""
    if name := next(filter(config.get, _NOT_COVERED), None):
        raise config.error(f"vprof cannot yet work out what a model with {name} reads in a step.")
    # Setting the number of experts to 0 makes an MoE family dense, and leaves its other sizes in the config.
    has_no_experts = config.get(*EXPERTS) == 0 and not any(map(config.get, EXPERTS))
    for name, value in config.fields.items():
        if type(value) is int and value > 1:
            if not (config.size(*EXPERTS) or has_no_experts) and _COUNTS_EXPERTS.search(name):
                raise config.missing(f"{EXPERTS[0]} (as {name:.60} shows an MoE model)")
            if "recurrent" not in kinds and RECURRENT_FIELD.match(name):
                raise config.missing(f"layer_types (as {name:.60} shows that some layers are recurrent)")


def _kind(config: Config) -> str:
    pattern = config.get("hybrid_override_pattern")
    if isinstance(pattern, str):
        config = replace(config, fields={"hybrid_override_pattern": list(pattern[: config.layer + 1])})
    if name := config.of_layer("hybrid_override_pattern", "layers_block_type", "layer_types"):
        if config.size("o_lora_rank"):
            return "full"
        if kind := next((kind for kind, names in _KINDS.items() if name in names), None):
            return kind
        raise config.error(f"vprof cannot yet work out what a layer of type {name!r:.60} reads.")
    count = config.layer + 1
    interval = config.size("full_attention_interval")
    if (interval and count % interval) or config.within("linear_attn_config").lists_layer("kda_layers", first=1):
        return "recurrent"
    if config.items("attn_layer_indices"):
        return "full" if config.lists_layer("attn_layer_indices") else "recurrent"
    return "sliding" if _slides(config) else "full"


def _slides(config: Config) -> bool:
    """For configs older than `layer_types`."""
    count = config.layer + 1
    if config.items("hybrid_layer_pattern"):
        return bool(config.size("hybrid_layer_pattern"))
    if config.size("attention_chunk_size"):
        return count % 4 != 0
    if not config.size("sliding_window") or config.get("use_sliding_window") is False:
        return False
    if isinstance(pattern := config.get("sliding_window_pattern"), str) and pattern:
        return pattern[config.layer % len(pattern)] == "L"
    period = config.size("sliding_window_pattern") or (2 if config.get("cache_implementation") == "hybrid" else None)
    return count % period != 0 if period else count > (config.size("max_window_layers") or 0)


def _is_sparse(config: Config) -> bool:
    layer = config.layer
    if config.items("mlp_layer_types"):
        return config.of_layer("mlp_layer_types") != "dense"
    if config.items("moe_layer_freq"):
        return bool(config.size("moe_layer_freq"))
    if name := next(filter(config.get, ("moe_layers_enum", "moe_layers")), None):
        return config.lists_layer(name)
    return (
        layer >= (config.size("first_k_dense_replace", "moe_layer_start_index", "num_dense_layers") or 0)
        and not config.lists_layer("mlp_only_layers")
        and layer % (config.size("moe_layer_freq") or 1) == 0
        and (layer + 1) % (config.size("decoder_sparse_step", "interleave_moe_layer_step") or 1) == 0
    )


def _dense_width(config: Config) -> int:
    if width := config.size("intermediate_size_mlp", "dense_intermediate_size", *_MLP_WIDTH):
        return width
    # In configs of GPT-2's style, a null n_inner means four times the hidden size.
    return 4 * config.need("n_embd") if config.get("n_embd") else config.need(*_MLP_WIDTH)


def _mixture(config: Config) -> list[Weight]:
    hidden, experts = config.need(*HIDDEN_SIZE), config.need(*EXPERTS)
    width = config.need("moe_intermediate_size", "expert_intermediate_size", *_MLP_WIDTH)
    # Configs with intermediate_size_mlp have one shared expert, and do not say so.
    count = config.size(*_SHARED_COUNT) or (1 if config.get("intermediate_size_mlp") else 0)
    latent = config.size("moe_latent_size")
    weights = [
        _unsplit("router", experts, hidden),
        *(replace(weight, copies=experts) for weight in _mlp(config, Part.EXPERTS, latent or hidden, width)),
        *_mlp(config, Part.SHARED, hidden, config.size(*_SHARED_WIDTH) or count * width),
    ]
    if config.size("shared_expert_intermediate_size"):
        weights.append(_unsplit("shared_expert_gate", 1, hidden))
    if latent:
        names = spellings("mixer", "fc1_latent_proj")
        weights += [
            Weight(Part.ROUTER, "fc1_latent_proj", latent, hidden, names, most_ways=1),
            Weight(Part.ROUTER, "fc2_latent_proj", hidden, latent, names, most_ways=1),
        ]
    if config.get("enable_moe_block"):
        # The experts are an addition to the layer's dense MLP.
        weights += _mlp(config, Part.MLP, hidden, _dense_width(config))
    return weights


def _unsplit(matrix: str, outputs: int, inputs: int, quantisable: bool = False) -> Weight:
    return Weight(Part.ROUTER, matrix, outputs, inputs, most_ways=1, quantisable=quantisable)


def _mlp(config: Config, part: Part, hidden: int, width: int) -> list[Weight]:
    activation = str(config.get(*_ACTIVATION)).strip().lower()
    # A GELU is gated in the families that came after RMS norms, and plain in the older ones.
    gated = config.get(*_SHOW_A_GATED_GELU) if "gelu" in activation else not activation.startswith(("relu", "xielu"))
    prefix = {Part.EXPERTS: "experts.", Part.SHARED: "shared_experts."}.get(part, "")

    def matrix(name: str, leaves: str, op: str, outputs: int, inputs: int) -> Weight:
        names = spellings(_modules(config, part), f"{name} {leaves}")
        fused_as = "experts" if part == Part.EXPERTS else prefix + op
        return Weight(part, prefix + name, outputs, inputs, names, fused_as, splits_inputs=name == "down_proj")

    weights = [
        matrix("up_proj", "gate_up_proj w3", "gate_up_proj" if gated else "up_proj", width, hidden),
        matrix("down_proj", "w2", "down_proj", hidden, width),
    ]
    if gated:
        weights.append(matrix("gate_proj", "gate_up_proj w1", "gate_up_proj", width, hidden))
    return weights if width else []


def _modules(config: Config, part: Part) -> str:
    """What checkpoints call the module that holds this part's matrices."""
    if part == Part.SHARED:
        return " ".join([*spellings(_MLP_BLOCKS, "shared_expert shared_experts"), "share_expert shared_mlp"])
    if part != Part.EXPERTS:
        return _MLP_BLOCKS
    outside_the_mlp = "experts.0 moe.experts.0"
    if config.get("enable_moe_block"):
        # Here `mlp` is the dense MLP beside the experts, so what the settings say of it does not apply to them.
        return outside_the_mlp
    # Some checkpoints stack all the experts in one tensor, with no number in its name.
    stacked = "moe" if config.get("moe_num_experts") else ""
    return " ".join([*spellings(_MLP_BLOCKS, "experts.0"), outside_the_mlp, stacked])


def _extras(config: Config) -> list[Weight]:
    hidden = config.need(*HIDDEN_SIZE)
    weights = []
    if streams := config.size("hc_mult"):
        # Hyper-connections mix several residual streams, before attention and again before the MLP.
        weights += [_unsplit(name, (2 + streams) * streams, streams * hidden) for name in ("hc_attn", "hc_ffn")]
    if width := config.size("hidden_size_per_layer_input"):
        vocabulary = config.need("vocab_size_per_layer_input")
        weights += [
            Weight(Part.EMBEDDING, "embed_tokens_per_layer", vocabulary, width, quantisable=False),
            _unsplit("per_layer_input_gate", width, hidden, quantisable=True),
            _unsplit("per_layer_projection", hidden, width, quantisable=True),
        ]
        if config.layer == 0:  # it gives every layer's input at once
            weights.append(
                _unsplit("per_layer_model_projection", config.need(*LAYERS) * width, hidden, quantisable=True)
            )
    return weights

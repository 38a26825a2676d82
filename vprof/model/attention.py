"""A layer's attention, or the recurrence that stands in for it: its matrices, and what it reads for a request."""

import re
from dataclasses import replace

from vprof.catalog.dtypes import BF16, FP8, find_dtype
from vprof.model.layout import ANY_NUMBER, Cache, Part, Weight, spellings
from vprof.tables.model import HIDDEN_SIZE, Config

Mixer = tuple[list[Weight], list[Cache]]

HEADS = ("num_attention_heads", "n_head", "n_heads")
RECURRENT_FIELD = re.compile("^(mamba_|ssm_|linear_(num|attn)|state_size|lru_)")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups")
_WINDOW = ("sliding_window", "sliding_window_size", "attention_chunk_size")
# Compressed attention: layers of this ratio overlap their windows, and choose entries with an indexer.
_INDEXED_RATIO = 4


def attention(config: Config, sliding: bool) -> Mixer:
    if config.size("o_lora_rank"):
        return _compressed(config)
    if config.size("kv_lora_rank"):
        return _latent(config)
    return _grouped(config, sliding)


def recurrence(config: Config) -> Mixer:
    hidden = config.need(*HIDDEN_SIZE)
    delta = config.within("linear_attn_config")
    blocks, into, out_of = "linear_attn mixer mamba", "in_proj in_proj_qkv in_proj_qkvz", "out_proj"

    def projection(matrix: str, outputs: int, fused_as: str = "", leaves: str = "") -> Weight:
        return Weight(Part.ATTENTION, matrix, outputs, hidden, spellings(blocks, leaves or into), fused_as)

    if heads := delta.size("num_heads") or config.size("linear_num_heads"):
        state = delta.size("head_dim") or config.need("linear_head_dim")
        inner = heads * state
        # Checkpoints name this kind's matrices as they do those of full attention.
        blocks, into, out_of = f"{blocks} self_attn", f"{into} q_proj qkv_proj", f"o_proj {out_of}"
        weights = [projection(matrix, inner, "qkv_proj") for matrix in ("q_proj", "k_proj", "v_proj")]
    elif heads := config.size("linear_num_value_heads"):
        inner, state = heads * config.need("linear_value_head_dim"), config.need("linear_key_head_dim")
        weights = [
            projection("in_proj_qkv", inner + 2 * config.need("linear_num_key_heads") * state, "in_proj_qkvz"),
            projection("in_proj_z", inner, "in_proj_qkvz"),
            *(projection(gate, heads, "in_proj_ba", f"{gate} in_proj_ba") for gate in ("in_proj_b", "in_proj_a")),
        ]
    else:
        heads = config.need("mamba_num_heads", "mamba_n_heads")
        inner = heads * config.need("mamba_head_dim", "mamba_d_head")
        state = config.need("ssm_state_size", "mamba_d_state")
        weights = [projection("in_proj", 2 * inner + 2 * config.need("n_groups", "mamba_n_groups") * state + heads)]
    output = Weight(Part.ATTENTION, out_of.split()[0], hidden, inner, spellings(blocks, out_of), splits_inputs=True)
    dtype = find_dtype(config.get("mamba_ssm_dtype", "mamba_ssm_cache_dtype")) or BF16
    # A token multiplies with the state twice: to update it, and to read from it.
    return [*weights, output], [Cache(inner * state, 2 * inner * state, ANY_NUMBER, dtype=dtype, recurrent=True)]


def _matrix(
    matrix: str, outputs: int, inputs: int, fused_as: str = "", most_ways: int = ANY_NUMBER, leaves: str = ""
) -> Weight:
    names = spellings("self_attn attn mixer", leaves or f"{matrix} {fused_as}")
    return Weight(Part.ATTENTION, matrix, outputs, inputs, names, fused_as, most_ways)


def _output(matrix: str, hidden: int, inputs: int) -> Weight:
    return replace(_matrix(matrix, hidden, inputs), splits_inputs=True)


def _grouped(config: Config, sliding: bool) -> Mixer:
    """Multi-head, grouped-query and multi-query attention."""

    def own(*names: str) -> tuple[str, ...]:
        usual = names[0]
        special = [f"swa_{usual}"] if sliding else [f"global_{usual}", usual.replace("num_", "num_global_")]
        return (*(name for name in special if config.get(name)), *names)

    hidden = config.need(*HIDDEN_SIZE)
    heads = config.size("num_attention_heads_per_layer") or config.need(*own(*HEADS))
    kv_heads = 1 if config.get("multi_query") else config.size(*own(*_KV_HEADS)) or heads
    key = config.size(*own("head_dim", "kv_channels")) or hidden // heads
    value = config.size(*own("v_head_dim")) or key
    # Hybrids with gated linear attention gate their full attention too, and older configs leave that unsaid.
    gated = config.fields.get("attn_output_gate", "linear_num_value_heads" in config.fields)
    weights = [
        _matrix("q_proj", heads * key * (2 if gated else 1), hidden, "qkv_proj"),
        _matrix("k_proj", kv_heads * key, hidden, "qkv_proj", kv_heads),
        _output("o_proj", hidden, heads * value),
    ]
    if sliding or not config.get("attention_k_eq_v"):
        weights.append(_matrix("v_proj", kv_heads * value, hidden, "qkv_proj", kv_heads))
    sparse = config.within("sparse_attention_config")
    limit = (sparse.size("sparse_topk_blocks") or 0) * (sparse.size("sparse_block_size") or 0) or None
    limit = config.need(*_WINDOW) if sliding else limit
    return weights, [Cache(kv_heads * (key + value), heads * (key + value), kv_heads, limit, slides=sliding)]


def _latent(config: Config) -> Mixer:
    """MLA. All heads share one latent, so each rank keeps the whole cache and the projections into it."""
    hidden, heads, latent = config.need(*HIDDEN_SIZE), config.need(*HEADS), config.need("kv_lora_rank")
    plain, value = config.need("qk_nope_head_dim"), config.need("v_head_dim")
    rotary, query_rank = config.size("qk_rope_head_dim") or 0, config.size("q_lora_rank")
    into_latents = "fused_qkv_a_proj" if query_rank else ""
    weights = [
        _matrix("q_b_proj" if query_rank else "q_proj", heads * (plain + rotary), query_rank or hidden),
        _matrix("kv_a_proj_with_mqa", latent + rotary, hidden, into_latents, 1, leaves="kv_a_proj_with_mqa"),
        # Decoding applies one half to the queries before attention, and the other to its result.
        _matrix("kv_b_keys", heads * plain, latent, "kv_b_proj"),
        _matrix("kv_b_values", heads * value, latent, "kv_b_proj"),
        _output("o_proj", hidden, heads * value),
    ]
    if query_rank:
        weights.append(_matrix("q_a_proj", query_rank, hidden, into_latents, 1, leaves="q_a_proj"))
    caches = [Cache(latent + rotary, heads * (2 * latent + rotary), limit=config.size("index_topk"))]
    if config.size("index_topk") and config.of_layer("indexer_types") != "shared":
        index_weights, index_caches = _indexer(config, stride=1)
        query, by_head = index_weights
        key = _matrix("indexer.wk", config.need("index_head_dim"), hidden, most_ways=1)
        fused = [replace(weight, fused_as="indexer.wk_weights_proj") for weight in (key, by_head)]
        return [*weights, query, *fused], [*caches, *index_caches]
    return weights, caches


def _compressed(config: Config) -> Mixer:
    """One shared key-value head over a short window and a pooled history, with a low-rank output."""
    hidden, heads, width = config.need(*HIDDEN_SIZE), config.need(*HEADS), config.need("head_dim")
    query_rank, output_rank = config.need("q_lora_rank"), config.need("o_lora_rank")
    groups, into_latents = config.need("o_groups"), "wq_a wkv fused_wqa_wkv"
    weights = [
        _matrix("wq_a", query_rank, hidden, "fused_wqa_wkv", 1, into_latents),
        _matrix("wkv", width, hidden, "fused_wqa_wkv", 1, into_latents),
        _matrix("wq_b", heads * width, query_rank),
        _matrix("wo_a", groups * output_rank, heads * width // groups),
        _output("wo_b", hidden, groups * output_rank),
    ]
    products = 2 * heads * width
    caches = [Cache(width, products, limit=config.need(*_WINDOW), slides=True)]

    def compressor(matrix: str, outputs: int) -> Weight:
        return replace(_matrix(matrix, outputs, hidden, most_ways=1), quantisable=False)

    ratio = config.size("compress_ratios") or config.within("compress_rates").size(str(config.of_layer("layer_types")))
    if ratio == _INDEXED_RATIO:
        index_weights, index_caches = _indexer(config, ratio)
        index_weights.append(compressor("indexer.compressor", 4 * config.need("index_head_dim")))
        weights += [*index_weights, compressor("compressor", 4 * width)]
        caches += [*index_caches, Cache(width, products, limit=config.need("index_topk"), stride=ratio)]
    elif ratio:
        weights.append(compressor("compressor", 2 * width))
        caches.append(Cache(width, products, stride=ratio))
    return weights, caches


def _indexer(config: Config, stride: int) -> Mixer:
    """Sparse attention scans a small key for every entry, to choose those that it reads in full."""
    heads, width = config.need("index_n_heads"), config.need("index_head_dim")
    query = _matrix("indexer.wq_b", heads * width, config.need("q_lora_rank"), most_ways=1)
    by_head = _matrix("indexer.weights_proj", heads, config.need(*HIDDEN_SIZE), most_ways=1)
    cache = Cache(width, heads * width, stride=stride, dtype=FP8, is_index=True)
    return [query, replace(by_head, quantisable=False)], [cache]

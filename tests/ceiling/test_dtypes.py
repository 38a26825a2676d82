import pytest

from tests.ceiling.models import ATTENTION, DENSE, HEAD, MLP, MOE, ONE_EXPERT, bytes_of, ceiling_of, traced, words_of
from vprof.catalog.dtypes import chosen_dtype, chosen_kv_dtype, online_dtype
from vprof.deployment import Origin
from vprof.errors import VprofError

REAL_NAMES = {
    "BF16": "bf16 BFloat16 torch.bfloat16",
    "FP16": "fp16 float16 half",
    "FP32": "fp32 float32",
    "FP8": "fp8 FP8-dynamic fp8_e4m3 fp8e5m2 torch.float8_e4m3fnuz fbgemm_fp8 fp8_per_block deepseek_v4_fp8 "
    "W8A8-FP8 FP8_PB_WO FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8": "mxfp8 modelopt_mxfp8",
    "NVFP4": "nvfp4 fp4 modelopt_fp4 W4A16_NVFP4 NVFP4A16 fp4_e2m1 petit_nvfp4",
    "MXFP4": "mxfp4 gpt_oss_mxfp4 W4A8_MXFP4_FP8 fp8+mxfp4",
    "INT8": "int8 w8a8 W8A16 GPTQ-Int8 gptq-8bit experts_int8",
    "INT4": "int4 awq awq_marlin auto_gptq gptq_marlin_24 W4A16-G128 w4afp8 int4_awq int4-AutoRound AWQ-4bit uint4b8",
}


@pytest.mark.parametrize(("dtype", "names"), REAL_NAMES.items())
def test_real_names_of_weight_types(dtype, names):
    assert {name: chosen_dtype(name).name for name in names.split()} == dict.fromkeys(names.split(), dtype)


@pytest.mark.parametrize("name", ["fp88", "xfp8", "fp8_e9m9", "not-fp8", "int44", "behalf", "marlin", "auto", " "])
def test_nonsense_is_no_weight_type(name):
    with pytest.raises(VprofError, match="--weights takes bf16"):
        chosen_dtype(name)


@pytest.mark.parametrize(
    ("bits", "names"),
    [
        (16, "bf16 float16 bfloat16"),
        (8, "fp8 FP8_E5M2 fp8_e4m3 fp8_inc fp8_per_token_head int8_per_token_head"),
        (9.11, "fp8_ds_mla"),
        (6, "turboquant_k8v4"),
        (4.89, "nvfp4_ds_mla"),
        (4.5, "nvfp4 nvfp4_4over6 fp4_e2m1"),
        (4.25, "ultraquant_4bit"),
        (4, "int4_per_token_head turboquant_4bit_nc"),
        (3.5, "turboquant_k3v4_nc"),
        (3, "turboquant_3bit_nc"),
    ],
)
def test_bits_of_kv_types(bits, names):
    assert {round(chosen_kv_dtype(name).bits, 2) for name in names.split()} == {bits}


@pytest.mark.parametrize("name", ["fp88", "awq", "w4a16", "turboquant", "automatic"])
def test_nonsense_is_no_kv_type(name):
    with pytest.raises(VprofError, match="--kv-dtype takes auto"):
        chosen_kv_dtype(name)


def kv_cache(config=DENSE, **setup):
    parts = ceiling_of(config, context=1000, **setup).parts.set_index("part")
    return parts.loc["KV cache", ["dtype", "likely_bytes", "fewest_bytes"]].tolist()


def test_an_unknown_kv_type_keeps_its_name_and_bounds_nothing():
    assert kv_cache(kv_dtype="novel_2bit") == ["novel_2bit", 80_000, 0]
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "NOVEL"}
    assert kv_cache({**DENSE, "quantization_config": settings}) == ["NOVEL", 80_000, 0]
    assert "new to vprof" in words_of(ceiling_of(DENSE, context=1000, kv_dtype="novel_2bit"))


def test_a_kv_type_that_no_input_names_is_called_assumed():
    assert chosen_kv_dtype("auto") is None
    assert kv_cache(kv_dtype="auto") == ["BF16", 160_000, 160_000]
    assert kv_cache() == ["BF16 (assumed)", 160_000, 80_000]
    assert kv_cache(kv_dtype="auto", sources={"kv_dtype": Origin.ASSUMED}) == kv_cache()


def test_a_checkpoints_4_bit_kv_cache():
    settings = {"quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 4, "type": "float"}}
    assert kv_cache({**DENSE, "quantization_config": settings}) == ["NVFP4", 45_000, 45_000]


def bits_of(config, **setup):
    """Of attention, a token's two experts, and the head."""
    parts = bytes_of(config, **setup)
    sizes = {"attention weights": ATTENTION, "routed experts": 2 * ONE_EXPERT, "output head": HEAD}
    return tuple(8 * parts[part] / parameters for part, parameters in sizes.items())


@pytest.mark.parametrize(
    ("method", "bits"),
    [
        ("fp8", (8, 8, 16)),
        ("fp8_per_tensor", (8, 8, 16)),
        ("fp8_per_block", (8, 8, 16)),
        ("fp8_per_channel", (8, 8, 16)),
        ("mxfp8", (8.25, 8.25, 16)),
        ("mxfp4", (4.25, 4.25, 16)),
        ("experts_int8", (16, 8, 16)),
        ("int8_per_channel_weight_only", (16, 8, 16)),
        ("nvfp4_per_token", (16, 4.5, 16)),
    ],
)
def test_online_quantisation_converts_its_own_matrices(method, bits):
    assert online_dtype(method).bits == bits[1]
    assert bits_of(MOE, quantization=method) == bits
    assert bits_of(MOE, quantization=method, weights="fp8", sources={"weights": Origin.TRACE}) == bits
    assert bits_of(MOE, quantization=method, weights="bf16") == (16, 16, 16)


def test_a_quantised_checkpoint_is_not_converted_again():
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn"]}
    assert bits_of({**MOE, "quantization_config": settings}, quantization="mxfp4") == (16, 4.25, 16)


@pytest.mark.parametrize("method", ["modelopt_fp4", "compressed-tensors", "online"])
def test_a_method_that_the_config_does_not_explain_is_asked_about(method):
    assert online_dtype(method) is None
    with pytest.raises(VprofError, match=f"{method}.*--weights"):
        ceiling_of(DENSE, quantization=method)


def test_a_type_from_kernels_is_an_assumption():
    setup = {"weights": "nvfp4", "sources": {"weights": Origin.TRACE}}
    ceiling = traced(setup=setup, gemm=30)
    assert ceiling.parts.set_index("part")["bytes"]["dense MLP"] == MLP * 4.5 / 8
    assert "Kernels do not say which matrices" in words_of(ceiling)


DELTA = {"linear_attn_config": {"num_heads": 2, "head_dim": 10, "kda_layers": [1, 2]}}


@pytest.mark.parametrize(
    ("fields", "settings", "quantised"),
    [
        ({"enable_moe_block": True}, {"ignore": ["layers.*.mlp*", "*self_attn*"]}, {"routed experts"}),
        ({"enable_moe_block": True}, {"ignore": ["re:.*experts.*", "self_attn"]}, {"dense MLP"}),
        ({"enable_moe_block": True}, {"quantized_layers": {"experts": {"quant_algo": "FP8"}}}, {"routed experts"}),
        ({"share_expert_dim": 50}, {"ignore": ["layers.*.share_expert*", "self_attn"]}, {"routed experts"}),
        ({"moe_num_experts": 8}, {"ignore": ["moe.gate_proj", "moe.up_proj", "moe.down_proj"]}, {"attention weights"}),
        (DELTA, {"ignore": ["re:.*self_attn.*"]}, {"routed experts"}),
    ],
)
def test_a_pattern_reaches_only_the_module_of_that_name(fields, settings, quantised):
    parts = ceiling_of({**MOE, **fields, "quantization_config": {"quant_algo": "FP8", **settings}}).parts
    assert set(parts.loc[parts["dtype"].str.contains("FP8"), "part"]) == quantised


def test_a_quantised_moe_checkpoint_never_passes_for_all_bf16():
    with pytest.raises(VprofError, match="name no module"):
        ceiling_of({**MOE, "quantization_config": {"quant_algo": "FP8", "ignore": ["mlp", "self_attn"]}})


def test_another_type_leaves_the_head_and_cache_that_only_this_checkpoint_quantises():
    layers = {name: {"quant_algo": "NVFP4"} for name in ("lm_head", "mlp")}
    config = DENSE | {"quantization_config": {"quantized_layers": layers, "kv_cache_quant_algo": "FP8"}}

    def types(weights):
        dtypes = ceiling_of(config, weights=weights, context=10, kv_dtype="auto").parts.set_index("part")["dtype"]
        return dtypes[["output head", "dense MLP", "KV cache"]].tolist()

    assert types(None) == types("nvfp4") == ["NVFP4", "NVFP4", "FP8"]
    assert (types("fp8"), types("bf16")) == (["BF16", "FP8", "FP8"], ["BF16"] * 3)

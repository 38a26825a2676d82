import gzip
import json

import pytest

from tests.ceiling.models import DENSE, MOE, bytes_of, ceiling_of
from vprof.errors import VprofError
from vprof.readers.model import looks_like_model_config, read_model
from vprof.readers.source import HEAD_BYTES, Source

SHARDS = {
    "model-00001-of-00002.safetensors": {
        "model.embed_tokens.weight": 200_000,
        "model.layers.0.self_attn.q_proj.qweight": 5000,
        "model.layers.0.self_attn.q_proj.scales": 100,
        "model.layers.0.mlp.gate.weight": 1600,
        **{f"model.layers.0.mlp.experts.{expert}.up_proj.qweight": 1000 for expert in range(8)},
    },
    "model-00002-of-00002.safetensors": {
        "model.layers.1.mlp.experts.gate_up_proj": 8000,
        "model.layers.2.mlp.experts.gate_up_proj": 8000,  # a draft layer
        "visual.blocks.0.attn.qkv.weight": 7777,
        "lm_head.weight": 100_000,
    },
}


def write_header(path, sizes):
    entries = {name: {"dtype": "U8", "shape": [size], "data_offsets": [8, 8 + size]} for name, size in sizes.items()}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)


def read(folder, config):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    return read_model(Source.at(folder / "config.json"))


@pytest.fixture
def checkpoint(tmp_path):
    for name, sizes in SHARDS.items():
        write_header(tmp_path / name, sizes)
    write_header(tmp_path / "consolidated.safetensors", {"output.weight": 9})
    return tmp_path


@pytest.mark.parametrize("indexed", [False, True])
def test_headers_give_exact_bytes_even_for_an_unknown_quantisation(checkpoint, indexed):
    if indexed:
        files = {tensor: name for name, sizes in SHARDS.items() for tensor in sizes}
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    model = read(checkpoint, {**MOE, "quantization_config": {"quant_method": "novel"}})
    expected = {"output head": 100_000, "attention weights": 5100, "routed experts": 4000, "routers and the like": 1600}
    assert bytes_of(model) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "1 shards of 2"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "cut short"),
        (b"\xff" * 20, "does not start with"),
        (b"\x02\0\0\0\0\0\0\0{}", "2 layers"),
    ],
)
def test_part_of_a_checkpoint_is_not_used(checkpoint, content, cause):
    shard = checkpoint / "model-00002-of-00002.safetensors"
    shard.unlink() if content is None else shard.write_bytes(content)
    ceiling = ceiling_of(read(checkpoint, MOE))
    assert ceiling.bytes_per_step == ceiling_of(MOE).bytes_per_step
    assert cause in " ".join(ceiling.assumptions)


def test_modelopt_settings_beside_the_config(tmp_path):
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    parts = ceiling_of(read(tmp_path, DENSE), context=10).parts.set_index("part")["dtype"]
    assert parts[["dense MLP", "attention weights", "KV cache"]].tolist() == ["FP8", "BF16", "FP8"]


def test_a_config_as_people_save_it(tmp_path):
    text = "\ufeff" + json.dumps({**MOE, "time_step_limit": [0, float("inf")]}, indent=2).replace("\n", "\r\n")
    model = read(tmp_path, gzip.compress(text.encode()))
    assert looks_like_model_config(text)
    assert (model.hidden_size, model.layers, model.vocab_size, model.experts) == (100, 2, 1000, 8)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b'{"architectures": ["XForCausalLM"], "hid', "not valid JSON"),
        (b'{"a":' * 100_000, "not valid JSON"),
        ({**DENSE, "num_hidden_layers": 10**6}, "over the limit"),
        ({**DENSE, "hidden_size": 10**30}, "hidden_size must be"),
        ({**DENSE, "vocab_size": -5}, "vocab_size must be"),
    ],
    ids=range(5),
)
def test_a_bad_config_is_named(tmp_path, config, cause):
    with pytest.raises(VprofError, match=rf"config\.json: .*{cause}"):
        read(tmp_path, config)


def test_a_config_longer_than_the_head_is_recognised():
    config = {"architectures": ["XForCausalLM"], "quantization_config": {"ignore": ["lm_head"] * 10_000}, **DENSE}
    assert looks_like_model_config(json.dumps(config)[:HEAD_BYTES])


@pytest.mark.parametrize(
    "head",
    [
        "",
        '{"model_max_length": 8192, "tokenizer_class": "GPT2Tokenizer", "vocab_size": 1000}',
        '{"_from_model_config": true, "eos_token_id": 2, "transformers_version": "5.0.0"}',
        '{"architectures": ["ViTModel"], "hidden_size": 8, "num_hidden_layers": 2}',
        '{"hidden_size": 0, "num_hidden_layers": 1, "vocab_size": 2, "architectures": 3, "LlamaForCausalLM": 4, "a',
        json.dumps({"results": [], "config": DENSE}),
        f"INFO loading {json.dumps(DENSE)}",
    ],
)
def test_other_files_are_not_configs(head):
    assert not looks_like_model_config(head)

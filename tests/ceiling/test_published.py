import pytest

from tests.ceiling.models import ceiling_of
from vprof.readers.model import read_model
from vprof.readers.source import Source
from vprof.topics.ceiling.findings import ceiling_finding
from vprof.topics.ceiling.measured import Measured


def model(folder):
    return read_model(Source.at(folder / "config.json"))


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("Qwen3-30B-A3B", 30.5, 3.3),
        ("Qwen3-30B-A3B-FP8", 30.5, 3.3),
        ("Meta-Llama-3.1-8B", 8.03, 8.03),
        ("gpt-oss-120b", 116.8, 5.1),
        ("DeepSeek-R1", 671, 37),
        ("DeepSeek-V4-Flash", 284, 13),
        ("gemma-4-26B-A4B", 25.2, 3.8),
    ],
)
def test_parameters_match_the_published_ones(corpus, name, total, active):
    ceiling = ceiling_of(model(corpus / "models" / name))
    assert ceiling.parameters / 1e9 == pytest.approx(total, rel=0.03)
    assert ceiling.active_parameters / 1e9 == pytest.approx(active, rel=0.1)


def test_deepseek_v4_flash_on_two_sparks(corpus):
    flash = model(corpus / "models/DeepSeek-V4-Flash")
    ceiling = ceiling_of(flash, Measured(27.5, "the log"), tp=2, batch=1, weights_gib_per_rank=82.14)
    assert 42 <= ceiling.tokens_per_s_per_request <= 55
    assert ceiling_finding(ceiling).id == "below-ceiling"


@pytest.mark.parametrize(("weights", "expected"), [("nvfp4", "near-ceiling"), (None, "ceiling-mismatch")])
def test_qwen_27b_on_one_spark(corpus, weights, expected):
    ceiling = ceiling_of(model(corpus / "models/Qwen3.5-27B"), Measured(12.9, "the trace"), batch=4, weights=weights)
    assert ceiling_finding(ceiling).id == expected


def test_the_simulated_model_fits_two_sparks(samples):
    ceiling = ceiling_of(model(samples / "simulated-moe"), tp=2)
    assert 128e9 < 2 * ceiling.parameters < 2 * 110e9
    assert ceiling.bytes_per_step == 10_250_878_976

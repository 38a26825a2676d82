"""Two simulated DGX Sparks at TP 2 and batch 1: five ways to get about 13 tokens/s, each with its fix."""

from dataclasses import dataclass, replace
from typing import Any

from .program import VOCABULARY
from .scenario import GB10, ROCE, TCP, Late, Scenario, decode

# An invented model in BF16, as its config.json would have it.
CONFIG: dict[str, Any] = {
    "model_type": "simulated_moe",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}
LARGE_CONFIG = CONFIG | {"moe_intermediate_size": 2816}


def on_two_sparks(config: dict[str, Any], bytes_per_weight: float = 2) -> Scenario:
    """A healthy run whose kernels read this model's active weights, half on each rank."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    attention = 2 * hidden * config["head_dim"] * (config["num_attention_heads"] + config["num_key_value_heads"])
    experts = 3 * hidden * config["moe_intermediate_size"] * config["num_experts_per_tok"]
    active = layers * (attention + experts) + hidden * config["vocab_size"]
    return Scenario(
        schedule=decode(16),
        ranks=2,
        hosts=2,
        host_name="spark",
        gpu=GB10,
        layers=layers,
        hidden_size=hidden,
        experts=config["num_experts"],
        experts_per_token=config["num_experts_per_tok"],
        expert_share=layers * experts / active,
        weight_bytes_per_rank=active * bytes_per_weight / 2,
        bandwidth_share=0.8,
        attention_us=40,
        link=ROCE,
        log=True,
        clock_offsets_s=(0, 3.2),
        utc_errors_ms=(0, 4),
    )


@dataclass(frozen=True)
class Case:
    slow: Scenario
    fixed: Scenario
    config: dict[str, Any]  # the slow run's model


HEALTHY = on_two_sparks(CONFIG)
# A host this slow is harmless once graphs spare it the launches. Synchronous steps keep the two hosts
# from drifting apart, which would make one of them late as well.
_SLOW_HOST = replace(HEALTHY, python_us=105, run_ahead=0)
_EXPERT_PARALLEL = replace(HEALTHY, expert_parallel=True)

CASES = {
    "bandwidth": Case(on_two_sparks(LARGE_CONFIG), on_two_sparks(LARGE_CONFIG, bytes_per_weight=1), LARGE_CONFIG),
    "eager": Case(replace(_SLOW_HOST, graphs="none"), _SLOW_HOST, CONFIG),
    "tcp": Case(replace(HEALTHY, link=TCP), HEALTHY, CONFIG),
    "slow_rank": Case(replace(HEALTHY, late=Late(1, "slow_kernels", 0.58)), HEALTHY, CONFIG),
    "skewed_experts": Case(replace(_EXPERT_PARALLEL, expert_skew=0.8), _EXPERT_PARALLEL, CONFIG),
}

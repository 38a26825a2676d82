"""The time of a decode step, by part.

A step reads its weights and each request's cache at some share of the memory's bandwidth. Every kernel adds a fixed
time, which is most of a step on a fast GPU and does not shrink with more of them. Each attention block and each MLP
ends in an all-reduce. Under pipeline parallelism, "a step" is a token's way through all the stages.
"""

import math

from vprof.catalog.step_costs import ATTENTION_KERNELS, EXPERT_KERNELS, StepCosts
from vprof.predict.demand import Demand, Matrices, demand_of
from vprof.predict.links import TestedLink, all_gather_us, all_reduce_us
from vprof.predict.setup import Setup

Budget = dict[str, float]  # ms by part: gemm, lm_head, moe, attention, comm, other, drafting and idle_host

# Without graphs a step takes the longer of the host's time and the GPU's, and a little more where they are close.
_OVERLAP_POWER = 4


def step_budget(setup: Setup, costs: StepCosts, tested: TestedLink | None = None) -> Budget:
    return budget_for(setup, demand_of(setup.holding, setup.hardware, setup.context), costs, tested)


def budget_for(setup: Setup, demand: Demand, costs: StepCosts, tested: TestedLink | None = None) -> Budget:
    # Stages work on different requests, and each doubling of the stages leaves a batch the same share of them.
    requests = max(setup.batch * min(costs.stage_share, 1) ** math.log2(setup.pp), 1)
    tokens = requests * (1 + setup.draft_tokens)
    kernel_ms = costs.kernel_us / 1e3

    def matrices_ms(matrices: Matrices, kernels_each: int = 1, share_read: float = 1) -> float:
        """Reading and multiplying overlap, but not wholly where they take about as long."""
        read_ms = share_read * matrices.read_ms / costs.weight_read_share
        multiply_ms = tokens * matrices.multiply_ms / costs.arithmetic_share
        return math.hypot(read_ms, multiply_ms) + kernels_each * matrices.count * kernel_ms

    touched = experts_touched(demand.chosen_share, tokens * demand.expert_load, costs.routing_evenness)
    # A recurrent state is written after every token, so that the step can go back to the last draft accepted.
    moving_ms = (requests * demand.cache_ms + tokens * demand.state_ms) / costs.cache_read_share
    cache_ms = math.hypot(moving_ms, tokens * demand.attend_ms / costs.arithmetic_share)
    comm_us = (
        demand.all_reduces * all_reduce_us(setup, tokens * demand.token_bytes, costs, tested)
        + all_gather_us(setup, tokens * demand.logit_bytes, costs, tested)
        + (setup.pp - 1) * costs.stage_us
    )
    budget = {
        "gemm": matrices_ms(demand.dense),
        "lm_head": matrices_ms(demand.head),
        "moe": matrices_ms(demand.experts, EXPERT_KERNELS, touched),
        "attention": cache_ms + ATTENTION_KERNELS * demand.attention_calls * kernel_ms,
        "comm": comm_us / 1e3,
        "other": demand.quantised_matrices * kernel_ms + (tokens * costs.token_us + costs.step_us) / 1e3,
    }
    layer_ms = (sum(budget.values()) - budget["lm_head"]) / demand.layers
    budget["drafting"] = setup.draft_tokens * (layer_ms + budget["lm_head"] + costs.draft_us / 1e3)
    budget["idle_host"] = _waiting_for_the_host_ms(setup, demand, costs, sum(budget.values())) if setup.eager else 0.0
    return budget


def experts_touched(chosen_share: float, tokens: float, evenness: float) -> float:
    """The share of a layer's experts that a step's tokens choose.

    Some experts are far more popular than others, so tokens meet in the same ones. Each expert's chance of being
    chosen is drawn from a beta distribution whose mean is `chosen_share`. Sixteen tokens that each choose 8 of 128
    experts touch 65 at an evenness of 1, where even routing would touch 82.
    """
    if chosen_share >= 1:
        return 1.0
    passed_over = evenness * (1 - chosen_share) / chosen_share  # the distribution's other parameter
    both = evenness + passed_over
    log_untouched = (
        math.lgamma(passed_over + tokens) - math.lgamma(passed_over) - math.lgamma(both + tokens) + math.lgamma(both)
    )
    return 1 - math.exp(log_untouched)


def _waiting_for_the_host_ms(setup: Setup, demand: Demand, costs: StepCosts, gpu_ms: float) -> float:
    launches = demand.kernels + (demand.all_reduces if setup.tp > 1 else 0)
    host_ms = launches * (1 + setup.draft_tokens / demand.layers) * costs.launch_us / 1e3
    return float((gpu_ms**_OVERLAP_POWER + host_ms**_OVERLAP_POWER) ** (1 / _OVERLAP_POWER) - gpu_ms)

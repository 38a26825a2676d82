"""What the pieces of a decode step cost in a healthy vLLM deployment. `docs/prediction.md` gives the method.

`python -m benchmarks.prediction` fits `STEP_COSTS` to published measurements, and prints the values for this file.
None belongs to a model, a GPU or a source.
"""

from dataclasses import dataclass

# Kernels that a layer launches besides its matrices. A matrix is one kernel, or two if it is quantised.
ATTENTION_KERNELS = 3  # position encoding, the write to the cache, and attention itself
EXPERT_KERNELS = 8  # choosing, sorting and gathering tokens, two matrices, the activation, and summing the results


@dataclass(frozen=True)
class StepCosts:
    weight_read_share: float  # of the nominal memory bandwidth, that matrix kernels reach
    cache_read_share: float  # the same for attention, reading the KV cache or a recurrent state
    arithmetic_share: float  # of the rated FLOP/s, that matrix kernels reach at the batch sizes of decoding
    kernel_us: float  # that a kernel adds however little it does, with the norms and activations around it
    token_us: float  # for each token of a step: sampling, and the scheduler's work
    step_us: float  # once in a step
    # How evenly tokens choose experts. At 1 their popularity varies by as much as its mean; higher is more even.
    routing_evenness: float
    stage_share: float  # of the requests, in the larger of two pipeline stages' batches; an even split would be 0.5
    stage_us: float  # to hand a batch to the next pipeline stage
    draft_us: float  # for each draft token, besides one layer and the output head
    launch_us: float  # that the host takes for each kernel without CUDA graphs
    # For each link: the time of the smallest all-reduce between two GPUs, and the bus bandwidth of larger ones.
    nvlink_us: float
    nvlink_gb_s: float
    pcie_us: float
    pcie_gb_s: float
    roce_us: float
    roce_gb_s: float
    tcp_us: float
    tcp_gb_s: float

    def link(self, name: str) -> tuple[float, float]:
        """Its latency in us, and its GB/s."""
        return getattr(self, f"{name}_us"), getattr(self, f"{name}_gb_s")


STEP_COSTS = StepCosts(
    weight_read_share=0.779,
    cache_read_share=0.826,
    arithmetic_share=0.559,
    kernel_us=4.99,
    token_us=10.5,
    step_us=137,
    routing_evenness=1.37,
    stage_share=0.771,
    stage_us=1200,
    draft_us=448,
    launch_us=102,
    nvlink_us=6.42,
    nvlink_gb_s=177,
    pcie_us=15.5,
    pcie_gb_s=9.78,
    roce_us=40.7,
    roce_gb_s=9.58,
    tcp_us=260,
    tcp_gb_s=1.76,
)

# How far one healthy deployment's figure lies from the catalog's: a standard deviation of the logarithm, so that 0.1
# is about 10% and 0.7 is a factor of two. They set the ranges, and what a measurement is taken to show. They are
# chosen, not fitted; the benchmark checks how many measurements the ranges hold.
COST_SPREADS = {
    "weight_read_share": 0.06,
    "cache_read_share": 0.15,
    "arithmetic_share": 0.4,
    "kernel_us": 0.2,
    "token_us": 0.7,
    "step_us": 1.0,
    "routing_evenness": 1.0,
    "stage_share": 0.2,
    "launch_us": 0.6,
}
# The same for one part of the step alone, whose kernels may be better or worse than the others.
PART_SPREADS = {
    "gemm": 0.05,
    "lm_head": 0.1,
    "moe": 0.25,
    "attention": 0.15,
    "comm": 0.3,
    "drafting": 0.4,
    "other": 0.2,
}
WHOLE_STEP_SPREAD = 0.03
UNKNOWN_CONTEXT_SPREAD = 0.8  # in place of that of cache_read_share, where the context is assumed
FORMULA_SPREAD = 0.05  # for what the formula leaves out, and no measurement can correct
MEASUREMENT_SPREAD = 0.02  # between two measurements of one deployment
# The share of what a measurement shows that still holds on another GPU, or with other weights: the kernels differ.
CARRIED_TO_OTHER_KERNELS = 0.5

# Acceptance is never predicted. Where none is given, a plan states its rate at this chance that a draft is accepted,
# once those before it were. Published runs with a model's own draft layer had 0.6 to 0.8.
DRAFT_CHANCE_WITH_DRAFT_LAYER = 0.65
DRAFT_CHANCE_OTHERWISE = 0.4

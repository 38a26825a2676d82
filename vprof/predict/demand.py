"""What a step asks of one GPU, summed from the model's operations. No fitted constant is used here."""

from dataclasses import dataclass
from functools import lru_cache

from vprof.catalog.dtypes import BF16
from vprof.catalog.step_costs import ATTENTION_KERNELS, EXPERT_KERNELS
from vprof.model.hardware import Hardware
from vprof.model.layout import Part
from vprof.model.operations import KV_CACHE, STATE, Operation, Work, operations
from vprof.predict.setup import Holding

_ENDS_IN_AN_ALL_REDUCE = {Part.ATTENTION: "attention", Part.MLP: "mlp", Part.EXPERTS: "mlp"}


@dataclass(frozen=True)
class Matrices:
    """Some of the model's matrices, timed at the GPU's nominal rates."""

    count: int
    read_ms: float  # to read them all once
    multiply_ms: float  # for one token


@dataclass(frozen=True)
class Demand:
    """Of all layers, as if there were one pipeline stage."""

    dense: Matrices
    head: Matrices
    experts: Matrices  # one for each MoE layer
    chosen_share: float  # of a layer's experts, that one token chooses
    expert_load: float  # tokens that the experts serve for each of this replica's own
    quantised_matrices: int  # among the dense ones
    attention_calls: int
    cache_ms: float  # to read one request's KV cache and recurrent state
    state_ms: float  # to write that state once
    attend_ms: float  # for one token's arithmetic with the cache
    layers: int
    all_reduces: int
    token_bytes: int  # that a token adds to an all-reduce
    logit_bytes: int  # of one token, which the ranks gather after the output head

    @property
    def kernels(self) -> int:
        matrices = self.dense.count + self.quantised_matrices + self.head.count
        return matrices + ATTENTION_KERNELS * self.attention_calls + EXPERT_KERNELS * self.experts.count


@lru_cache(maxsize=1024)
def demand_of(holding: Holding, hardware: Hardware, context: int) -> Demand:
    model, shard = holding.model, holding.shard
    layout, expert_load = shard.layout, shard.expert_ways / shard.tp
    ops = operations(shard, Work(requests=1, tokens=1, sampled=1, touched=1, context=context))
    caches = [op for op in ops if op.part in (KV_CACHE, STATE)]
    dense = [op for op in ops if op.part not in (KV_CACHE, STATE, Part.HEAD, Part.EXPERTS)]
    blocks = {
        (weight.layer, _ENDS_IN_AN_ALL_REDUCE[weight.part])
        for weight in layout.weights
        if weight.part in _ENDS_IN_AN_ALL_REDUCE
    }
    return Demand(
        dense=_matrices(dense, hardware),
        head=_matrices([op for op in ops if op.part == Part.HEAD], hardware),
        experts=_matrices([op for op in ops if op.part == Part.EXPERTS], hardware),
        chosen_share=layout.experts_per_token / layout.experts,
        expert_load=expert_load,
        quantised_matrices=sum(op.bits < BF16.bits for op in dense),
        attention_calls=len(caches),
        cache_ms=_read_ms(caches, hardware),
        state_ms=_read_ms([op for op in caches if op.part == STATE], hardware),
        attend_ms=_multiply_ms(caches, hardware),
        layers=model.layers or 1,
        all_reduces=len(blocks) + 1,  # the input embedding has one too
        token_bytes=(model.hidden_size or 0) * model.activation_bytes,
        logit_bytes=(model.vocab_size or 0) * model.activation_bytes,
    )


def _matrices(ops: list[Operation], hardware: Hardware) -> Matrices:
    return Matrices(len(ops), _read_ms(ops, hardware), _multiply_ms(ops, hardware))


def _read_ms(ops: list[Operation], hardware: Hardware) -> float:
    return sum(op.bytes for op in ops) / hardware.gb_per_s / 1e6


def _multiply_ms(ops: list[Operation], hardware: Hardware) -> float:
    if not (rates := hardware.arithmetic):
        return 0.0
    # At the batch sizes of decoding, 4-bit kernels are no faster than FP8 ones.
    narrow_tflops = rates.fp8 or rates.bits_16
    return sum(op.flops / (narrow_tflops if op.bits < BF16.bits else rates.bits_16) for op in ops) / 1e9

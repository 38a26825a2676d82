"""Whether vLLM would run a setup, and the flags without which it would not."""

import math
from dataclasses import dataclass, field

from vprof.model.attention import HEADS
from vprof.model.layout import Part
from vprof.model.quantisation import quantisation_block
from vprof.phrases import counted, figure
from vprof.predict.memory import GIB, HIGHEST_UTILIZATION, MemoryCheck
from vprof.predict.setup import Setup


@dataclass(frozen=True)
class Fit:
    fits: bool | None  # None where the GPU's memory is unknown
    why_not: str = ""
    can_start: bool = True  # a server whose cache is too small for the batch starts, and makes requests wait
    flags: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def fit_of(setup: Setup, check: MemoryCheck | None) -> Fit:
    if refusal := _cannot_be_split(setup):
        return Fit(False, refusal, can_start=False)
    if check and not check.weights_fit:
        weights, room = figure(check.weights_bytes / GIB), figure(check.room.most / GIB)
        return Fit(False, f"Each GPU would hold {weights} GiB of weights, and has room for {room}.", can_start=False)
    if check and not check.fits:
        length = counted(setup.context, "token")
        if not check.most_requests:
            return Fit(False, f"The KV cache has no room for a request of {length}.")
        return Fit(
            False,
            f"The KV cache has room for {counted(check.most_requests, 'request')} of {length}: the rest would wait.",
        )
    needs = [*_expert_parallelism(setup), *(_memory(setup, check) if check else [])]
    return Fit(True if check else None, flags=[flag for flag, _ in needs if flag], notes=[note for _, note in needs])


def _cannot_be_split(setup: Setup) -> str:
    model = setup.holding.model
    if not setup.holding.has_valid_tp:
        heads = model.config.need(*HEADS)
        return f"vLLM cannot split {heads} attention heads and their KV heads evenly among {setup.tp} GPUs."
    return f"The model has fewer layers than {setup.pp} stages." if setup.pp > (model.layers or 1) else ""


def _expert_parallelism(setup: Setup) -> list[tuple[str, str]]:
    """TP cuts each expert into slices, and a slice must hold whole blocks of a quantised checkpoint."""
    holding = setup.holding
    block = None if holding.weights or holding.ep > 1 else quantisation_block(holding.model.config)
    widths = {
        weight.inputs for weight in holding.shard.layout.weights if weight.part == Part.EXPERTS and weight.splits_inputs
    }
    if not block or all(width % (block * holding.shard.expert_ways) == 0 for width in widths) or setup.tp == 1:
        return []
    note = (
        f"At TP {setup.tp} the experts do not divide into this checkpoint's blocks of {block}, so vLLM needs expert "
        "parallelism. Its effect is not predicted."
    )
    return [("--enable-expert-parallel", note)]


def _memory(setup: Setup, check: MemoryCheck) -> list[tuple[str, str]]:
    """Each flag, with its reason."""
    needs = []
    if check.needs_more_room and check.room.is_fixed:
        flag = f"--kv-cache-memory-bytes {math.ceil(check.cache_bytes / GIB) * GIB}"
        needs.append((flag, "It needs a larger KV cache than the server was given."))
    elif check.needs_more_room:
        needs.append((f"--gpu-memory-utilization {HIGHEST_UTILIZATION}", "It needs nearly all the GPU's memory."))
    if check.shorter_length:
        length = counted(check.shorter_length, "token")
        note = f"The KV cache cannot hold the longest request allowed, so that limit must be cut to {length}."
        needs.append((f"--max-model-len {check.shorter_length}", note))
    elif check.allowed_length and setup.context > check.allowed_length:
        limit = counted(check.allowed_length, "token")
        note = f"The limit on a request is now {limit}. Check that the model supports more."
        needs.append((f"--max-model-len {setup.context}", note))
    elif setup.batch * setup.context > check.kv_cache_tokens and not check.needs_more_room:
        needs.append(("", "vLLM's own count of the cache is lower, as it has all requests read their prompts at once."))
    return needs

"""Whether the weights and the KV cache fit in one GPU's memory."""

import math
from dataclasses import dataclass

from vprof import thresholds
from vprof.predict.setup import Setup

GIB = 2**30
USUAL_UTILIZATION = 0.9  # vLLM's default for --gpu-memory-utilization
HIGHEST_UTILIZATION = 0.95
# Of the GPU's memory, for activations, graphs and NCCL. vLLM's limits grow with the GPU, and logs show 1% to 7%.
_WORKING_SHARE = 0.04
_COMPRESSOR_STATE_BYTES = 4
_LENGTH_MARGIN = 0.9


@dataclass(frozen=True)
class Room:
    """What one GPU has for weights and cache together, in bytes."""

    granted: float  # at the server's --gpu-memory-utilization
    most: float  # at the highest that is safe
    is_fixed: bool = False  # the server was given the cache's size in bytes, and ignores its utilization


@dataclass(frozen=True)
class CacheRules:
    """How the server keeps its cache, as far as that is known."""

    longest_request: int | None = None  # its --max-model-len
    tokens_in_a_step: int | None = None  # its --max-num-batched-tokens
    padding: float = 1  # the bytes that it takes for each that the config shows


def room_on(memory_gib: float, utilization: float = USUAL_UTILIZATION) -> Room:
    granted, most = (memory_gib * GIB * (share - _WORKING_SHARE) for share in (utilization, HIGHEST_UTILIZATION))
    return Room(granted, max(granted, most))


@dataclass(frozen=True)
class MemoryCheck:
    weights_bytes: float
    cache_bytes: float  # that the batch needs
    room: Room
    kv_cache_tokens: int  # that the room left holds, in requests of the greatest length
    most_requests: int  # of the setup's context, with the most room
    allowed_length: int | None  # of a request: by the server, or else by the model
    shorter_length: int | None  # a --max-model-len that fits, where vLLM would refuse to start with the present one

    @property
    def weights_fit(self) -> bool:
        return self.weights_bytes < self.room.most

    @property
    def fits(self) -> bool:
        return self.weights_bytes + self.cache_bytes <= self.room.most

    @property
    def needs_more_room(self) -> bool:
        return self.fits and self.weights_bytes + self.cache_bytes > self.room.granted


def weights_bytes(setup: Setup) -> float:
    """On one GPU. A drafter is counted as one more layer."""
    held = setup.holding.shard.held_bytes
    drafter = held / (setup.holding.model.layers or 1) if setup.draft_tokens else 0
    return held / setup.pp + drafter


def check_memory(setup: Setup, weights: float, room: Room, rules: CacheRules) -> MemoryCheck:
    # Only one request at a time takes up all of a step's tokens.
    first = request_bytes(setup, setup.context, rules)
    further = rules.padding * _cache_bytes(setup, setup.context, in_flight=0)
    cache = first + (setup.batch - 1) * further
    most_requests = max(1 + math.floor((room.most - weights - first) / further), 0)
    left = max((room.granted if weights + cache <= room.granted else room.most) - weights, 0)

    allowed = rules.longest_request or setup.holding.model.config.size("max_position_embeddings")
    longest = max(allowed or 0, setup.context)
    requests = left / request_bytes(setup, longest, rules)
    shorter = None
    if requests < 1:
        lengths = (2**power for power in range(int(math.log2(longest)), 0, -1))
        fitting = (length for length in lengths if request_bytes(setup, length, rules) <= _LENGTH_MARGIN * left)
        shorter = max(next(fitting, 0), setup.context)
    return MemoryCheck(weights, cache, room, round(requests * longest), most_requests, allowed, shorter)


def request_bytes(setup: Setup, length: int, rules: CacheRules) -> float:
    """The most that a request of this length takes on one GPU."""
    return rules.padding * _cache_bytes(setup, length, rules.tokens_in_a_step or thresholds.PROMPT_TOKENS_IN_A_STEP)


def _cache_bytes(setup: Setup, length: int, in_flight: int) -> float:
    """A layer with a sliding window keeps that window, and the tokens that a step is working on."""
    shard, total = setup.holding.shard, 0.0
    for cache in shard.layout.caches:
        if cache.recurrent:
            entries = 1.0
        elif cache.slides:
            entries = min(length, (cache.limit or 0) + in_flight)
        else:
            entries = length / cache.stride
        total += entries * cache.numbers / min(shard.tp, cache.most_ways) * (cache.dtype or shard.kv.likely).bits / 8
    # Compressed attention keeps its compressor's outputs until it has pooled them.
    unpooled = sum(weight.outputs for weight in shard.layout.weights if weight.matrix.endswith("compressor"))
    return (total + min(length, in_flight) * unpooled * _COMPRESSOR_STATE_BYTES) / setup.pp

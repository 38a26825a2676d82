"""The share of a model that one rank holds, and the types in which it holds it."""

from dataclasses import dataclass
from functools import cached_property

from vprof.catalog.dtypes import BF16, FP8, Dtype, chosen_dtype, find_kv_dtype, is_auto
from vprof.deployment import Deployment, Origin
from vprof.model.architecture import lay_out
from vprof.model.layout import Layout, Part, Weight
from vprof.model.quantisation import configured_kv_name, plain_dtype
from vprof.model.storage import Storage, storage_of
from vprof.tables.model import Model


@dataclass(frozen=True)
class KvType:
    likely: Dtype
    fewest_bits: float
    fewer_if: str = ""
    doubt: str = ""  # a sentence


@dataclass(frozen=True, eq=False)
class Shard:
    """Of every layer, as if there were one pipeline stage."""

    layout: Layout
    storage: Storage
    kv: KvType
    tp: int
    replicas: int
    expert_ways: int  # ranks that a layer's experts are split among

    def ways(self, weight: Weight) -> int:
        return weight.ways(self.tp, self.expert_ways)

    @cached_property
    def held_bytes(self) -> float:
        weights = zip(self.layout.weights, self.storage.sizes, strict=True)
        is_tied = self.layout.tied
        return sum(size / self.ways(weight) for weight, size in weights if not (is_tied and weight.part == Part.HEAD))

    @cached_property
    def active_bytes(self) -> float:
        """Of the weights that one token uses."""
        shares = {Part.EMBEDDING: 0, Part.EXPERTS: self.layout.experts_per_token / self.layout.experts}
        weights = zip(self.layout.weights, self.storage.sizes, strict=True)
        return sum(shares.get(weight.part, 1) * size / self.ways(weight) for weight, size in weights)

    def expert_tokens(self, tokens: float) -> int:
        """Those that a layer's experts serve, when each replica's step has so many."""
        return round(tokens * self.expert_ways / self.tp)

    def experts_touched(self, tokens: float) -> float:
        """The share of a layer's experts that a step's tokens choose, if each chooses at random."""
        return 1 - (1 - self.layout.experts_per_token / self.layout.experts) ** self.expert_tokens(tokens)


def shard_of(model: Model, deployment: Deployment, tp: int) -> Shard:
    layout, ep = lay_out(model), deployment.ep or 1
    # Experts that are spread wider than TP show data parallelism, whether or not an input names it.
    replicas = max(deployment.dp or 1, ep // tp if layout.experts > 1 else 1)
    # vLLM splits the experts over all its replicas, with expert parallelism or without.
    expert_ways = max(ep, tp * (replicas if deployment.engine in (None, "vLLM") else 1))
    return Shard(layout, storage_of(model, layout, deployment), _kv_type(model, deployment), tp, replicas, expert_ways)


def _kv_type(model: Model, deployment: Deployment) -> KvType:
    given = None if deployment.is_from(Origin.ASSUMED, "kv_dtype") else deployment.kv_dtype
    # With 16-bit weights, a quantised checkpoint's config gives only the shapes.
    is_unquantised = deployment.weights and chosen_dtype(deployment.weights).bits >= BF16.bits
    configured = None if is_unquantised else configured_kv_name(model.config)
    name = given if given and not is_auto(given) else configured
    plain = plain_dtype(model.config)
    if name and (dtype := find_kv_dtype(name)):
        return KvType(dtype, dtype.bits)
    if name:
        doubt = "That type is new to vprof, and is counted as 8 bits. To correct that, pass --kv-dtype."
        return KvType(Dtype(name[:40], FP8.bits), 0, "the KV cache's type takes next to no space", doubt)
    if given:
        return KvType(plain, plain.bits)
    doubt = "No input names the cache's type, so that is the default; for another, pass --kv-dtype."
    return KvType(Dtype(f"{plain.name} (assumed)", plain.bits), FP8.bits, "the KV cache is FP8", doubt)

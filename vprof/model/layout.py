"""The vocabulary in which a config is restated: matrices, and what each layer keeps for a request."""

from dataclasses import dataclass, field
from enum import Enum

from vprof.catalog.dtypes import Dtype
from vprof.tables.model import LARGEST_SIZE

ANY_NUMBER = LARGEST_SIZE


class Part(str, Enum):
    EMBEDDING = "input embedding"
    HEAD = "output head"
    ATTENTION = "attention weights"
    MLP = "dense MLP"
    EXPERTS = "routed experts"
    SHARED = "shared experts"
    ROUTER = "routers and the like"


@dataclass(frozen=True)
class Weight:
    part: Part
    matrix: str  # its name in `order.LAYER`
    outputs: int
    inputs: int
    names: tuple[str, ...] = ()  # what checkpoints call it within its layer, to look up in quantisation settings
    fused_as: str = ""  # vLLM's module, where that holds several matrices
    most_ways: int = ANY_NUMBER  # how many ranks can split it; 1 if each keeps it whole
    splits_inputs: bool = False  # ranks take a share of its inputs, and not of its outputs
    copies: int = 1  # one for each expert
    quantisable: bool = True
    layer: int | None = None

    @property
    def parameters(self) -> int:
        return self.copies * self.outputs * self.inputs

    @property
    def op(self) -> str:
        return self.fused_as or self.matrix

    def ways(self, tp: int, expert_ways: int) -> int:
        """The ranks that it is split among."""
        return expert_ways if self.part == Part.EXPERTS else min(tp, self.most_ways)


@dataclass(frozen=True)
class Cache:
    """Entries that attention reads for each request: one for every `stride` tokens, and at most `limit`."""

    numbers: int  # in one entry
    products: int  # multiplications of one token with one entry, over all heads
    most_ways: int = 1
    limit: int | None = None
    slides: bool = False  # entries beyond the limit are dropped; sparse attention keeps them, and chooses among them
    stride: int = 1
    dtype: Dtype | None = None  # where the KV cache's data type does not apply
    recurrent: bool = False  # one state, whatever the context
    is_index: bool = False  # an indexer scans it, to choose the entries that attention reads
    layer: int | None = None


@dataclass
class Layout:
    weights: list[Weight] = field(default_factory=list)
    caches: list[Cache] = field(default_factory=list)
    experts: int = 1
    experts_per_token: int = 1
    tied: bool = False  # the output head is the input embedding

    @property
    def parameters(self) -> int:
        return self._count(set(Part) - ({Part.HEAD} if self.tied else set()))

    @property
    def active_parameters(self) -> int:
        routed = self._count({Part.EXPERTS}) * self.experts_per_token // self.experts
        return self._count(set(Part) - {Part.EMBEDDING, Part.EXPERTS}) + routed

    def _count(self, parts: set[Part]) -> int:
        return sum(weight.parameters for weight in self.weights if weight.part in parts)


def spellings(blocks: str, leaves: str) -> tuple[str, ...]:
    return tuple(f"{block}.{leaf}" for block in blocks.split() for leaf in leaves.split())

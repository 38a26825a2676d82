"""A deployment and its load, with nothing left unknown: all that a prediction starts from."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from vprof.catalog.machines import GPUS_IN_A_SERVER, is_alone_in_its_machine, usual_link_in_a_machine
from vprof.deployment import Deployment, Origin
from vprof.model.architecture import lay_out
from vprof.model.attention import HEADS
from vprof.model.hardware import Hardware
from vprof.model.layout import ANY_NUMBER
from vprof.model.shard import Shard, shard_of
from vprof.model.traffic import verified_tokens
from vprof.phrases import counted
from vprof.tables.model import Model

ASSUMED_CONTEXT = 1024  # tokens
NETWORKS = ("roce", "tcp")


@dataclass(frozen=True)
class Holding:
    """What settles the share of the model that one GPU holds. Each field is as `Deployment` has it."""

    model: Model
    tp: int = 1
    dp: int = 1
    ep: int = 1
    weights: str | None = None
    weights_from: Origin | None = None
    quantization: str | None = None
    kv_dtype: str | None = None
    engine: str | None = None

    @property
    def shard(self) -> Shard:
        return _shard(self)

    @property
    def has_valid_tp(self) -> bool:
        """Whether vLLM can deal the attention heads evenly among the ranks, and deal or copy the KV heads."""
        kv_heads = {weight.most_ways for weight in lay_out(self.model).weights} - {ANY_NUMBER}
        deals_kv_heads = all(heads % self.tp == 0 or self.tp % heads == 0 for heads in kv_heads)
        return deals_kv_heads and self.model.config.need(*HEADS) % self.tp == 0


@lru_cache(maxsize=64)
def _shard(holding: Holding) -> Shard:
    names = ("dp", "ep", "weights", "quantization", "kv_dtype", "engine")
    deployment = Deployment(
        **{name: getattr(holding, name) for name in names}, sources={"weights": holding.weights_from}
    )
    return shard_of(holding.model, deployment, holding.tp)


@dataclass(frozen=True)
class Setup:
    holding: Holding
    hardware: Hardware
    pp: int = 1
    nodes: int = 1
    link: str | None = None  # the slowest between its GPUs; None for one GPU
    batch: int = 1
    context: int = ASSUMED_CONTEXT
    draft_tokens: int = 0
    acceptance: float | None = 1.0  # tokens that a step gives a request; None under speculation of unknown yield
    eager: bool = False

    @property
    def tp(self) -> int:
        return self.holding.tp

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.holding.dp

    @property
    def all_reduce_link(self) -> str | None:
        """Stages and replicas may lie on several machines while each one's TP ranks share a machine."""
        if self.tp == 1:
            return None
        if self.link in NETWORKS and self.nodes > 1 and self.tp <= self.gpus // self.nodes:
            return usual_link_in_a_machine(self.hardware.name)
        return self.link

    @property
    def why_impossible(self) -> str | None:
        """What is wrong with the way that its GPUs are placed."""
        gpu, gpus, nodes = self.hardware.name, counted(self.gpus, "GPU"), counted(self.nodes, "node")
        if self.nodes > self.gpus:
            return f"{gpus} cannot be on {nodes}"
        if is_alone_in_its_machine(gpu) and self.nodes < self.gpus:
            return f"{gpus} cannot be on {nodes}, as a machine has one {gpu}"
        if is_alone_in_its_machine(gpu) and self.link and self.link not in NETWORKS:
            return f"a machine has one {gpu}, so the link between them is roce or tcp"
        return None

    def holding_with(self, **fields: object) -> "Setup":
        return replace(self, holding=replace(self.holding, **fields))  # type: ignore[arg-type]

    def placed(self, nodes: int | None, link: str | None) -> "Setup":
        """On these nodes and this link. What is not given is what such GPUs usually have."""
        if self.gpus == 1:
            return replace(self, nodes=1, link=None)
        if nodes is None:
            in_a_machine = 1 if is_alone_in_its_machine(self.hardware.name) else GPUS_IN_A_SERVER
            nodes = max(math.ceil(self.gpus / in_a_machine), 2 if link in NETWORKS else 1)
        usual_link = "roce" if nodes > 1 else usual_link_in_a_machine(self.hardware.name)
        return replace(self, nodes=nodes, link=link or usual_link)


def setup_of(model: Model, deployment: Deployment, hardware: Hardware) -> Setup:
    """What the deployment leaves unknown is taken to be vLLM's default."""
    holding = Holding(
        model,
        tp=deployment.tp or 1,
        dp=deployment.dp or 1,
        ep=deployment.ep or 1,
        weights=deployment.weights,
        weights_from=deployment.sources.get("weights"),
        quantization=deployment.quantization,
        kv_dtype=deployment.kv_dtype,
        engine=deployment.engine,
    )
    drafts = deployment.may_draft
    setup = Setup(
        replace(holding, dp=holding.shard.replicas),
        hardware,
        pp=deployment.pp or 1,
        batch=int(deployment.batch or 1),
        context=int(deployment.context or ASSUMED_CONTEXT),
        draft_tokens=max(int(verified_tokens(deployment)) - 1, 1) if drafts else 0,
        acceptance=deployment.acceptance_length if drafts else 1.0,
        eager=bool(deployment.eager),
    )
    return setup.placed(deployment.nodes, deployment.link)

"""What was deployed. `run/settle.py` settles it once, from whichever input says so."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

LINKS = ("nvlink", "pcie", "roce", "tcp")


class Origin(str, Enum):
    """Where a field of the deployment comes from."""

    FLAG = "flag"  # one of vprof's own options
    PLUGIN = "plug-in"
    TRACE = "trace"  # its events, or the command line that it recorded
    CONFIG = "config"
    LOG = "log"
    METRICS = "metrics"  # a /metrics page, or the running server
    BENCHMARK = "benchmark"
    ASSUMED = "assumed"  # vLLM's default, where no input describes a run


@dataclass(frozen=True)
class Deployment:
    """What no input shows is None."""

    engine: str | None = None
    version: str | None = None
    model: str | None = None  # its name or path
    is_moe: bool | None = None

    gpu: str | None = None
    bandwidth_gb_s: float | None = None  # of one GPU's memory, where it was given, or timed on a CPU
    nodes: int | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None  # ranks that the experts are dealt among; 1 without expert parallelism
    link: str | None = None  # between the GPUs, one of LINKS; the slowest where there are several
    transport: str | None = None  # the slowest that NCCL's channels use: "NET/Socket", "NET/IB", "SHM" or "P2P"
    all_reduce_backend: str | None = None  # the first in vLLM's order of choice, such as "CUSTOM" or "PYNCCL"

    quantization: str | None = None  # vLLM's name for the method
    weights: str | None = None  # a data type that outranks the config's: given, or named by the kernels
    weights_gib_per_rank: float | None = None  # loaded by the rank that holds most
    kv_dtype: str | None = None
    eager: bool | None = None
    capture_sizes: tuple[int, ...] | None = None  # the numbers of tokens that have a CUDA graph
    speculative: bool | None = None
    draft_tokens: int | None = None  # proposed for each request in a step; 0 without speculation
    acceptance_length: float | None = None  # output tokens per request and step under speculation
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None

    batch: int | None = None  # requests decoded together, where a flag or the log gives one number
    context: int | None = None  # tokens already in each request

    sources: Mapping[str, Origin | None] = field(default_factory=dict)  # for each field above

    def is_from(self, origin: Origin, name: str) -> bool:
        """Whether the named field is known, and from there."""
        return getattr(self, name) is not None and self.sources.get(name) is origin

    def is_shown(self, name: str) -> bool:
        """Whether an input or a flag gave the named field, which is then neither unknown nor assumed."""
        return self.sources.get(name) not in (None, Origin.ASSUMED)

    @property
    def may_draft(self) -> bool:
        """Speculation is known to be on, or an acceptance length implies it."""
        return bool(self.speculative or self.draft_tokens or (self.acceptance_length or 1) > 1)


def is_on_cpu(deployment: Deployment) -> bool:
    """Only there does the plug-in time the memory."""
    return deployment.is_from(Origin.PLUGIN, "bandwidth_gb_s")

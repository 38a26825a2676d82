"""What to simulate."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args, get_origin, get_type_hints

H100 = "NVIDIA H100 80GB HBM3"
GB10 = "NVIDIA GB10"


class Gpu(NamedTuple):
    bytes_per_s: float
    reported_bytes_per_s: int
    memory_bytes: int
    sm_count: int
    chip: str
    compute: tuple[int, int]


GPUS = {
    H100: Gpu(3350e9, 3_352_320_000_000, 80 << 30, 132, "GH100", (9, 0)),
    GB10: Gpu(273e9, 546_112_000_000, 120 << 30, 48, "GB20B", (12, 1)),  # nsys reports twice what the chip has
}


@dataclass(frozen=True)
class Step:
    """What the scheduler hands out. Each generation request is one token, plus any draft tokens."""

    context_requests: int = 0
    context_tokens: int = 0
    generation_requests: int = 0

    @property
    def requests(self) -> int:
        return self.context_requests + self.generation_requests

    @property
    def phase(self) -> str:
        if not self.context_requests:
            return "decode"
        return "mixed" if self.generation_requests else "prefill"


def decode(steps: int, batch: int = 1) -> tuple[Step, ...]:
    return (Step(generation_requests=batch),) * steps


def prefill(tokens: int, requests: int = 1) -> tuple[Step, ...]:
    return (Step(requests, tokens),)


def mixed(tokens: int, batch: int, requests: int = 1) -> tuple[Step, ...]:
    return (Step(requests, tokens, batch),)


@dataclass(frozen=True)
class Link:
    """A call takes the latency plus its bus bytes over the bus bandwidth."""

    transport: Literal["nvlink", "roce", "tcp"]
    latency_us: float
    bus_gb_per_s: float


NVLINK = Link("nvlink", 6, 300)
ROCE = Link("roce", 28, 13.9)
TCP = Link("tcp", 300, 2.1)


@dataclass(frozen=True)
class Late:
    """One rank loses `amount` times its compute time in every step.

    A late host waits for its GPU and then dawdles before the forward pass, so running ahead does not hide it.
    """

    rank: int
    cause: Literal["slow_kernels", "more_work", "late_host"]
    amount: float = 0.3


@dataclass(frozen=True)
class Stall:
    """Every host stops: inside the step to compile or capture, or after it for want of requests."""

    step: int
    cause: Literal["jit", "graph_capture", "no_requests"]
    ms: float = 800


@dataclass(frozen=True)
class Scenario:
    schedule: tuple[Step, ...] = decode(20, batch=4)
    seed: int = 0
    repeat: int = 1  # copies of the whole capture, end to end

    # Machines. All ranks are one tensor-parallel group, in equal blocks by host.
    ranks: int = 1
    hosts: int = 1
    host_name: str = "node"
    gpu: str = H100  # a name that GPUS lacks behaves as an H100

    # Model
    layers: int = 8
    hidden_size: int = 4096
    experts: int = 0  # 0 is dense
    experts_per_token: int = 8
    expert_share: float = 0.75  # of the weights read at batch 1
    expert_parallel: bool = False
    expert_skew: float = 0  # in each layer one rank has 1 + this times the mean expert work, the others less
    draft_tokens: int = 0  # also the number of drafter passes
    acceptance: float = 0.7  # the chance that a draft token is kept, if the one before it was

    # Kernels
    weight_bytes_per_rank: float | None = None  # read in a step at batch 1; else 24 x layers x hidden^2, split by TP
    bandwidth_share: float = 0.8  # of the GPU's nominal bandwidth, reached by kernels that read weights
    unsplit_share: float = 0  # of attention and of derived weights: the part that does not shrink with TP
    attention_us: float = 20  # one layer, one request, TP 1
    overlap: float = 0  # a kernel starts this share of its forerunner early, and spins
    jitter: float = 0.03  # each duration varies by up to this share
    step_jitter: float = 0.02  # and each step's kernels, on all ranks alike

    # Host
    graphs: Literal["full_and_piecewise", "full_decode_only", "piecewise", "none"] = "full_and_piecewise"
    run_ahead: int = 1  # steps; 0 is synchronous
    schedule_us: float = 300  # from a step's output to the workers' next step
    launch_us: float = 5
    graph_launch_us: float = 40
    python_us: float = 5  # before each launch call
    stalls: tuple[Stall, ...] = ()

    # Communication
    all_reduce: Literal["nccl", "custom", "flashinfer"] = "nccl"
    link: Link = NVLINK
    second_communicator: bool = False  # an NCCL all-gather in each layer, on a stream of its own
    hidden_collective: bool = False  # attention's all-reduce runs on a second stream, beside the MLP
    late: Late | None = None

    # Capture. Tuples go by host; hosts past their end get 0.
    markers: Literal["none", "vllm", "plugin"] = "none"
    anchors: bool = True
    graph_trace: Literal["node", "graph"] = "node"
    log: bool = False
    clock_offsets_s: tuple[float, ...] = ()  # added to the host's stamps, and taken off its UTC origin
    utc_errors_ms: tuple[float, ...] = ()  # added to its UTC origin
    first_steps: tuple[int, ...] = ()  # where its capture begins
    lose_every: int = 0  # one rank's record of one kernel is lost in one step of this many
    lose: Literal["collective", "compute"] = "collective"

    def __post_init__(self) -> None:
        # A mistyped scenario would plant nothing, and a test against it could pass for no reason.
        for part in filter(None, (self, self.link, self.late, *self.stalls)):
            for name, kind in get_type_hints(type(part)).items():
                if get_origin(kind) is Literal and getattr(part, name) not in get_args(kind):
                    raise ValueError(f"{name} must be one of {get_args(kind)}")
        steps = range(len(self.schedule))
        rules = {
            "the schedule needs a step": bool(steps),
            "ranks must divide evenly among hosts": self.ranks > 0 and self.ranks % self.hosts == 0,
            "the late rank must be one of several": not self.late or 0 <= self.late.rank < self.ranks > 1,
            "stalls must be in the schedule": all(stall.step in steps for stall in self.stalls),
            "first_steps must be in the schedule": all(step in steps for step in self.first_steps),
            "first_steps cannot be repeated": self.repeat == 1 or not any(self.first_steps),
            "expert_skew needs experts in parallel, and is under ranks - 1": not self.expert_skew
            or (self.experts and self.expert_parallel and self.expert_skew < self.ranks - 1),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def hardware(self) -> Gpu:
        return GPUS.get(self.gpu, GPUS[H100])

    @property
    def model_name(self) -> str:
        return "simulated-moe" if self.experts else "simulated-dense"

    def generation_tokens(self, step: Step) -> int:
        return step.generation_requests * (1 + self.draft_tokens)

    def tokens(self, step: Step) -> int:
        return step.context_tokens + self.generation_tokens(step)


def of_host(values: tuple[float, ...], host: int) -> float:
    return values[host] if host < len(values) else 0

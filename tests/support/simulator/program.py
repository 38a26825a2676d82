"""The GPU operations of one step, in order, and which of them go into graphs."""

import random
from itertools import groupby
from typing import NamedTuple

from . import kernels as k
from .scenario import Scenario, Step

MAIN_STREAM, OVERLAP_STREAM, SECOND_STREAM = 7, 19, 23
TP_COMMUNICATOR, SECOND_COMMUNICATOR = 0xD1CE_0000_0000_0001, 0x51DE_0000_0000_0002  # the first overflows int64
LARGEST_GRAPH_TOKENS = 512
VOCABULARY = 151_936
HEAD_SHARE = 0.05  # of the weights
RIDGE_TOKENS = 250  # where a GEMM's arithmetic takes as long as reading its weights


class Op(NamedTuple):
    kernel: k.Kernel
    ns: float  # for a collective, the transfer alone
    grid: tuple[int, int] = (1, 1)
    size_bytes: int = 0
    stream: int = MAIN_STREAM
    only_rank: int | None = None
    hot_rank: int | None = None
    breaks_graph: bool = False


class Launch(NamedTuple):
    """Operations launched one by one, or as the graph with this id."""

    ops: list[Op]
    graph: int | None = None


class Program(NamedTuple):
    prepare: list[Launch]
    forward: list[Launch]
    sample: list[Launch]
    draft: list[Launch]


def padded(tokens: int) -> int:
    """The graph size that vLLM replays for this many tokens."""
    if tokens <= 4:
        return 4 if tokens == 3 else tokens
    multiple = 8 if tokens <= 256 else 16
    return -(-tokens // multiple) * multiple


class Model:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = s = scenario
        split = s.unsplit_share + (1 - s.unsplit_share) / s.ranks
        weight_bytes = s.weight_bytes_per_rank or 24 * s.layers * s.hidden_size**2 * split
        self.weights_ns = weight_bytes / (s.hardware.bytes_per_s * s.bandwidth_share) * 1e9
        self.attention_ns = s.attention_us * 1e3 * split
        # Each rank is the hot one equally often, so that skew makes none of them late overall.
        self.hot_ranks = [layer % s.ranks for layer in range(s.layers)]
        random.Random(s.seed).shuffle(self.hot_ranks)
        self.graph_ids: dict[tuple[object, ...], int] = {}

    def program(self, step: Step) -> Program:
        s = self.scenario
        mode = self._graph_mode(step.phase, s.tokens(step))
        forward = self._forward(step, s.tokens(step), s.layers, mode)
        return Program([Launch(self._prepare(step))], forward, [Launch(self._sample(step))], self._draft(step))

    def _graph_mode(self, phase: str, tokens: int) -> str:
        graphs = self.scenario.graphs
        if tokens > LARGEST_GRAPH_TOKENS:
            return "eager"
        if phase == "decode" and "full" in graphs:
            return "full"
        return "piecewise" if "piecewise" in graphs else "eager"

    def _prepare(self, step: Step) -> list[Op]:
        n = step.requests
        ops = [Op(k.COPY_IN, 1200, size_bytes=4 * n)]
        if not self.scenario.anchors:
            return [*ops, Op(k.FILL, 1500)]
        if step.context_requests:
            ops.append(Op(k.PREFILL_INPUTS, 2500, (n, 1)))
        return [
            *ops,
            Op(k.POSITIONS, 2000, (n + 1, 1)),
            Op(k.COMBINE_TOKENS, 2000, (n, 1)),
            Op(k.SLOT_MAPPINGS, 3000, (1, n + 1)),
        ]

    def _forward(self, step: Step, tokens: int, layers: int, mode: str) -> list[Launch]:
        rows = tokens if mode == "eager" else padded(tokens)
        ops = [self._small(k.EMBEDDING, rows), *self._reduce_and_norm(rows)]
        for layer in range(layers):
            ops += self._layer(step, rows, layer)
        if mode == "eager":
            return [Launch(ops)]
        launches = []
        for piece, (eager, group) in enumerate(groupby(ops, lambda op: mode == "piecewise" and op.breaks_graph)):
            graph = None if eager else self.graph_ids.setdefault((mode, layers, rows, piece), len(self.graph_ids) + 1)
            launches.append(Launch(list(group), graph))
        return launches

    def _layer(self, step: Step, rows: int, layer: int) -> list[Op]:
        s = self.scenario
        mlp_share = s.expert_share if s.experts else 0.65
        attention_share = 1 - HEAD_SHARE - mlp_share
        attention_ns = self.attention_ns * (1 + (step.requests - 1) / 8 + step.context_tokens / 64)
        attention = k.PREFILL_ATTENTION if step.context_requests else k.DECODE_ATTENTION
        ops = [
            self._gemm(k.QKV, attention_share * 0.6 / s.layers, rows),
            self._small(k.ROTARY, rows),
            self._small(k.KV_WRITE, rows)._replace(breaks_graph=True),
            Op(attention, attention_ns, (step.requests, 8), breaks_graph=True),
        ]
        if s.second_communicator:
            ops += self._collective(k.ALL_GATHER, rows * 1024, SECOND_STREAM)
        ops.append(self._gemm(k.PROJECTION, attention_share * 0.4 / s.layers, rows))
        ops += self._reduce_and_norm(rows, OVERLAP_STREAM if s.hidden_collective else MAIN_STREAM)
        if s.experts:
            ops += self._experts(mlp_share / s.layers, rows, layer)
        else:
            ops += [
                self._gemm(k.GATE_UP, mlp_share * 2 / 3 / s.layers, rows),
                self._small(k.ACTIVATION, rows),
                self._gemm(k.PROJECTION, mlp_share / 3 / s.layers, rows),
            ]
        if s.late and s.late.cause == "more_work":
            ops.append(
                Op(k.EXTRA_WORK, compute_ns(ops) * s.late.amount, (s.hardware.sm_count, 1), only_rank=s.late.rank)
            )
        return ops + self._reduce_and_norm(rows)

    def _experts(self, share: float, rows: int, layer: int) -> list[Op]:
        s = self.scenario
        chosen = s.experts_per_token
        touched = s.experts * (1 - (1 - chosen / s.experts) ** rows)
        ns = self.weights_ns * share * (touched / chosen + (rows - 1) / RIDGE_TOKENS)
        hot_rank = self.hot_ranks[layer] if s.expert_skew else None
        return [
            self._small(k.ROUTING, -(-rows // 4)),
            Op(k.EXPERTS, ns * 2 / 3, (rows * chosen * 24, 1), hot_rank=hot_rank),
            self._small(k.ACTIVATION, rows * chosen),
            Op(k.EXPERTS, ns / 3, (rows * chosen * 32, 1), hot_rank=hot_rank),
            self._small(k.EXPERT_SUM, rows),
        ]

    def _sample(self, step: Step) -> list[Op]:
        s, n = self.scenario, step.requests
        rows = step.context_requests + s.generation_tokens(step)
        ops = self._logits(rows)
        if s.anchors:
            ops.append(Op(k.GUMBEL, 8000, (rows, 149)))
        ops.append(Op(k.ARGMAX, 6000, (rows, 1)))
        if s.draft_tokens and step.generation_requests:
            ops.append(Op(k.REJECTION if s.anchors else k.V1_REJECTION, 4000, (n, 1)))
        if s.anchors:
            ops += [Op(k.COUNT_SAMPLED, 1500, (n, 1)), Op(k.POST_UPDATE, 2000, (n, 1))]
        return [*ops, Op(k.COPY_OUT, 1500, size_bytes=8 * rows)]

    def _draft(self, step: Step) -> list[Launch]:
        """A drafter of one layer, run once for each draft token."""
        s, n = self.scenario, step.requests
        launches = []
        for _ in range(s.draft_tokens):
            if s.anchors:
                launches.append(Launch([Op(k.SLOT_MAPPINGS, 3000, (1, n + 1))]))
            launches += self._forward(Step(generation_requests=n), n, 1, self._graph_mode("decode", n))
            launches.append(Launch([*self._logits(n), Op(k.ARGMAX, 6000, (n, 1))]))
        return launches

    def _logits(self, rows: int) -> list[Op]:
        share_bytes = rows * VOCABULARY // self.scenario.ranks * 2
        return [self._gemm(k.HEAD, HEAD_SHARE, rows), *self._collective(k.ALL_GATHER, share_bytes)]

    def _gemm(self, kernel: k.Kernel, share: float, rows: int) -> Op:
        ns = self.weights_ns * share * (1 + (rows - 1) / RIDGE_TOKENS)
        return Op(kernel, ns, (self.scenario.hardware.sm_count, 1))

    @staticmethod
    def _small(kernel: k.Kernel, rows: int) -> Op:
        return Op(kernel, 2500 + 10 * rows, (rows, 1))

    def _reduce_and_norm(self, rows: int, stream: int = MAIN_STREAM) -> list[Op]:
        s = self.scenario
        reduce = self._collective(k.ALL_REDUCE[s.all_reduce], rows * s.hidden_size * 2, stream)
        norm_is_fused = reduce and s.all_reduce == "flashinfer"
        return reduce if norm_is_fused else [*reduce, self._small(k.NORM, rows)]

    def _collective(self, kernel: k.Kernel, size_bytes: int, stream: int = MAIN_STREAM) -> list[Op]:
        n, link = self.scenario.ranks, self.scenario.link
        if n == 1:
            return []
        # An all-gather's size is one rank's share.
        bus_bytes = size_bytes * (n - 1) * (1 if kernel is k.ALL_GATHER else 2 / n)
        return [Op(kernel, link.latency_us * 1e3 + bus_bytes / link.bus_gb_per_s, (2, 1), size_bytes, stream)]


def compute_ns(ops: list[Op]) -> float:
    return sum(op.ns for op in ops if op.kernel.row != "comm")

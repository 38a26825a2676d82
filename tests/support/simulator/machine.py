"""The engine and its workers, advanced together one operation at a time."""

import random

from .program import Launch, Model, Op, Program, compute_ns
from .rank import Range, Rank
from .scenario import Scenario, Step

START_NS = 50_000_000
STALL_CALLS = {
    "jit": {"cuModuleLoadData": 1.0},
    "graph_capture": {
        "cudaStreamBeginCapture_v10000": 0.01,
        "cudaStreamEndCapture_v10000": 0.09,
        "cudaGraphInstantiateWithFlags_v11040": 0.9,
    },
}


class Machine:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.random = random.Random(scenario.seed)
        self.ranks = [Rank(number, scenario.overlap, START_NS) for number in range(scenario.ranks)]
        self.stalls = {stall.step: stall for stall in scenario.stalls}
        self.output_tokens: list[int] = []
        self.outputs: list[Range] = []  # the engine's range for each step
        self.lost: dict[int, int] = {}  # step: rank
        self.period_ns = 0
        self._pace = 1.0

    def run(self) -> None:
        model = Model(self.scenario)
        programs = {step: model.program(step) for step in dict.fromkeys(self.scenario.schedule)}
        for index, step in enumerate(self.scenario.schedule):
            self._pace = 1 + self.scenario.step_jitter * self.random.uniform(-1, 1)
            self._schedule(index)
            self._step(index, step, programs[step])
            self._output(step)
        for rank in self.ranks:
            rank.wait_until("cudaEventSynchronize_v3020", rank.booked)
        self.period_ns = max(rank.host for rank in self.ranks) - START_NS
        self._lose_events()

    def _vary(self, ns: float) -> int:
        return int(ns * (1 + self.scenario.jitter * (2 * self.random.random() - 1))) + 1

    def _schedule(self, index: int) -> None:
        """Hold the workers until the engine has the output that it needs to schedule this step."""
        stall = self.stalls.get(index - 1)
        pause_ns = int(stall.ms * 1e6) if stall and stall.cause == "no_requests" else 0
        needed = index - 1 - (0 if pause_ns else self.scenario.run_ahead)
        scheduled = self.ranks[0].records[needed].output_ready if needed >= 0 else START_NS
        scheduled += pause_ns + self._vary(self.scenario.schedule_us * 1e3)
        for rank in self.ranks:
            if needed >= 0:
                rank.wait_until("cudaEventSynchronize_v3020", rank.records[needed].output_ready)
            rank.host = max(rank.host, scheduled) + self._vary(20_000)
            rank.begin_step()

    def _step(self, index: int, step: Step, program: Program) -> None:
        began = [rank.host for rank in self.ranks]
        self._launch(program.prepare)
        self._hold_hosts(index, program)
        self._launch(program.forward)
        # As in vLLM, the marker covers execute_model: sampling and drafting come after it.
        marker = self._marker(step)
        for rank, start in zip(self.ranks, began, strict=True):
            rank.host += 1000
            if marker:
                rank.record.ranges.append(Range(start, rank.host, marker))
        self._launch(program.sample + program.draft)

    def _marker(self, step: Step) -> str | None:
        tokens = self.scenario.generation_tokens(step)
        return {
            "vllm": f"execute_context_{step.context_requests}({step.context_tokens})"
            f"_generation_{step.generation_requests}({tokens})",
            "plugin": f"vprof/1 step n={{n}} context_requests={step.context_requests} "
            f"context_tokens={step.context_tokens} generation_requests={step.generation_requests} "
            f"generation_tokens={tokens}",
        }.get(self.scenario.markers)

    def _hold_hosts(self, index: int, program: Program) -> None:
        stall, late = self.stalls.get(index), self.scenario.late
        if stall and stall.cause in STALL_CALLS:
            for rank in self.ranks:
                rank.wait_until("cudaDeviceSynchronize_v3020", rank.booked)
                for name, share in STALL_CALLS[stall.cause].items():
                    rank.call(name, int(stall.ms * 1e6 * share))
        if late and late.cause == "late_host":
            rank = self.ranks[late.rank]
            rank.wait_until("cudaStreamSynchronize_v3020", rank.booked)
            rank.host += self._vary(late.amount * sum(compute_ns(launch.ops) for launch in program.forward))

    def _launch(self, launches: list[Launch]) -> None:
        s = self.scenario
        for ops, graph in launches:
            if graph:
                for rank in self.ranks:
                    rank.host += self._python_ns()
                    rank.begin_graph(graph, self._vary(s.graph_launch_us * 1e3), s.graph_trace == "graph")
            for op in ops:
                ranks = self.ranks if op.only_rank is None else [self.ranks[op.only_rank]]
                if not graph:
                    for rank in ranks:
                        rank.host += self._python_ns()
                        rank.launch(op, self._vary(s.launch_us * 1e3))
                if op.kernel.row == "comm":
                    self._collective(op)
                else:
                    for rank in ranks:
                        rank.compute(op, self._vary(op.ns * self._pace * self._slowness(op, rank.number)))
            if graph:
                for rank in self.ranks:
                    rank.end_graph()

    def _python_ns(self) -> int:
        return 500 + self._vary(self.scenario.python_us * 1e3)

    def _slowness(self, op: Op, rank: int) -> float:
        s = self.scenario
        factor = 1 + s.late.amount if s.late and s.late.rank == rank and s.late.cause == "slow_kernels" else 1
        if op.hot_rank is None:
            return factor
        return factor * (1 + s.expert_skew if rank == op.hot_rank else 1 - s.expert_skew / (s.ranks - 1))

    def _collective(self, op: Op) -> None:
        arrivals = [rank.arrive(op) for rank in self.ranks]
        all_ready = max(ready for _, ready in arrivals)
        end = all_ready + self._vary(op.ns)
        for rank, (start, ready) in zip(self.ranks, arrivals, strict=True):
            rank.exchange(op, start, ready, all_ready, end)

    def _output(self, step: Step) -> None:
        tokens = step.requests
        for _ in range(step.generation_requests):
            for _ in range(self.scenario.draft_tokens):
                if self.random.random() >= self.scenario.acceptance:
                    break
                tokens += 1
        self.output_tokens.append(tokens)
        start = self.ranks[0].record.output_ready + 20_000
        self.outputs.append(Range(start, start + 2000, f"vprof/1 output n={{n}} tokens={tokens}"))

    def _lose_events(self) -> None:
        s = self.scenario
        if not s.lose_every:
            return
        for index in range(s.lose_every // 2, len(s.schedule), s.lose_every):
            rank = self.random.choice(self.ranks)
            kernels = rank.records[index].kernels
            candidates = [row for row in kernels if (row[3].kernel.row == "comm") == (s.lose == "collective")]
            kernels.remove(self.random.choice(candidates or kernels))
            self.lost[index] = rank.number

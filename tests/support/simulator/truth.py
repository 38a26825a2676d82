"""What really happened, added up from the ranks' ledgers.

A lost record takes nothing from these times. A graph traced whole is one `graph` row, and the collectives in it
are not counted.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from .machine import Machine
from .scenario import of_host

ROWS = (
    *("attention", "gemm", "moe", "norm_act", "sampling", "memory"),
    *("comm_transfer", "comm_wait", "comm", "graph", "other", "idle_host", "idle_gpu"),
)


@dataclass(frozen=True)
class StepTruth:
    number: int  # from 0; the plug-in's n
    phase: str
    requests: int
    tokens: int  # scheduled, with draft tokens and without padding
    output_tokens: int
    duration_ms: float  # mean over ranks
    stall: str | None
    captured: bool  # by every host
    steady: bool  # captured, not stalled, and not the last unless it is the only one
    lost_on_rank: int | None
    budget_ms: dict[str, float]  # every row, mean over ranks
    collectives: int  # on each rank
    transfer_ms: float  # the same on each rank; this and wait_ms include what compute hid
    wait_ms: tuple[float, ...]
    busy_ms: tuple[float, ...]


@dataclass(frozen=True)
class PhaseTruth:
    """All but `steps` is over the steady steps, and times are means per step unless named otherwise."""

    steps: int  # captured by every host
    steady_steps: int
    step_ms: float  # median
    mean_step_ms: float
    tokens_per_s: float  # output tokens in decode, else scheduled ones
    tokens_per_s_per_request: float
    gpu_bound_tokens_per_s: float
    budget_ms: dict[str, float]
    transfer_ms: float
    wait_ms: tuple[float, ...]


@dataclass(frozen=True)
class Truth:
    files: tuple[Path, ...]  # by host
    steps: tuple[StepTruth, ...]
    phases: dict[str, PhaseTruth]  # those with a steady step
    kernels: tuple[int, ...]  # records written, by rank
    kernel_ns: tuple[int, ...]  # their summed durations
    collectives: int  # these three are sums over the captured steps
    transfer_ms: float
    wait_ms: tuple[float, ...]
    late_rank: int | None
    late_cause: str | None
    acceptance_length: float | None


def tell_truth(machine: Machine, files: tuple[Path, ...]) -> Truth:
    s = machine.scenario
    steps = tuple(_step(machine, number) for number in range(len(s.schedule) * s.repeat))
    captured = [step for step in steps if step.captured]
    durations = [
        [
            end - start
            for record in rank.records[int(of_host(s.first_steps, rank.number * s.hosts // s.ranks)) :]
            for start, end, *_ in record.kernels
        ]
        for rank in machine.ranks
    ]
    return Truth(
        files=files,
        steps=steps,
        phases={
            phase: _phase([step for step in captured if step.phase == phase])
            for phase in dict.fromkeys(step.phase for step in steps if step.steady)
        },
        kernels=tuple(len(of_rank) * s.repeat for of_rank in durations),
        kernel_ns=tuple(sum(of_rank) * s.repeat for of_rank in durations),
        collectives=sum(step.collectives for step in captured),
        transfer_ms=sum(step.transfer_ms for step in captured),
        wait_ms=_sum_by_rank([step.wait_ms for step in captured]),
        late_rank=s.late.rank if s.late else None,
        late_cause=s.late.cause if s.late else None,
        acceptance_length=acceptance_length(machine),
    )


def acceptance_length(machine: Machine) -> float | None:
    s = machine.scenario
    drafts = sum(step.generation_requests for step in s.schedule)
    if not (s.draft_tokens and drafts):
        return None
    return (sum(machine.output_tokens) - sum(step.context_requests for step in s.schedule)) / drafts


def _step(machine: Machine, number: int) -> StepTruth:
    s = machine.scenario
    index = number % len(s.schedule)
    step, stall = s.schedule[index], machine.stalls.get(index)
    is_last = number == len(s.schedule) * s.repeat - 1
    records = [rank.records[index] for rank in machine.ranks]
    ledgers = [record.ledger for record in records]
    if index == len(s.schedule) - 1 and not is_last:
        ledgers = [rank.record.ledger + rank.gap_to_next_copy(machine.period_ns) for rank in machine.ranks]
    total = sum(ledgers, Counter())
    first_captured = max(s.first_steps, default=0)
    return StepTruth(
        number=number,
        phase=step.phase,
        requests=step.requests,
        tokens=s.tokens(step),
        output_tokens=machine.output_tokens[index],
        duration_ms=total.total() / s.ranks / 1e6,
        stall=stall.cause if stall else None,
        captured=number >= first_captured,
        steady=number >= first_captured and not stall and (not is_last or number == first_captured),
        lost_on_rank=machine.lost.get(index),
        budget_ms={row: total[row] / s.ranks / 1e6 for row in ROWS},
        collectives=records[0].collectives,
        transfer_ms=records[0].transfer_ns / 1e6,
        wait_ms=tuple(record.wait_ns / 1e6 for record in records),
        busy_ms=tuple((ledger.total() - ledger["idle_host"] - ledger["idle_gpu"]) / 1e6 for ledger in ledgers),
    )


def _phase(steps: list[StepTruth]) -> PhaseTruth:
    steady = [step for step in steps if step.steady]
    tokens = sum(step.output_tokens if step.phase == "decode" else step.tokens for step in steady)
    return PhaseTruth(
        steps=len(steps),
        steady_steps=len(steady),
        step_ms=median(step.duration_ms for step in steady),
        mean_step_ms=fmean(step.duration_ms for step in steady),
        tokens_per_s=1e3 * tokens / sum(step.duration_ms for step in steady),
        tokens_per_s_per_request=1e3 * tokens / sum(step.duration_ms * step.requests for step in steady),
        gpu_bound_tokens_per_s=1e3 * tokens / min(_sum_by_rank([step.busy_ms for step in steady])),
        budget_ms={row: fmean(step.budget_ms[row] for step in steady) for row in ROWS},
        transfer_ms=fmean(step.transfer_ms for step in steady),
        wait_ms=tuple(ms / len(steady) for ms in _sum_by_rank([step.wait_ms for step in steady])),
    )


def _sum_by_rank(steps: list[tuple[float, ...]]) -> tuple[float, ...]:
    return tuple(map(sum, zip(*steps, strict=True)))

"""One worker: its host thread, its GPU, what the profiler records, and a ledger of where the time went.

Times are nanoseconds on one true clock. The ledger is written as operations are placed: `booked` is the
instant up to which all time has an owner.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from . import kernels as k
from .program import OVERLAP_STREAM, SECOND_COMMUNICATOR, SECOND_STREAM, TP_COMMUNICATOR, Op

LAUNCH_LATENCY_NS = 1500  # from a launch call's return to the start on a free GPU
GAP_NS = 800  # between operations that are already queued
NODE_GAP_NS = 300  # and between the nodes of a graph


class Call(NamedTuple):
    start: int
    end: int
    name: str
    correlation: int


class Range(NamedTuple):
    start: int
    end: int
    text: str  # "{n}" stands for the step's number
    payload: str | None = None  # NCCL's ranges have one


@dataclass
class Record:
    """One rank's step."""

    calls: list[Call] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    # start, end, correlation, operation, graph id, place in the graph
    kernels: list[tuple[int, int, int, Op, int | None, int]] = field(default_factory=list)
    copies: list[tuple[int, int, int, Op]] = field(default_factory=list)
    graphs: list[tuple[int, int, int, int]] = field(default_factory=list)

    first_start: int | None = None
    first_launched: int = 0
    output_ready: int = 0
    ledger: Counter[str] = field(default_factory=Counter)
    collectives: int = 0
    transfer_ns: int = 0  # these two include what compute hid
    wait_ns: int = 0


class Rank:
    def __init__(self, number: int, overlap: float, start: int) -> None:
        self.number = number
        self.overlap = overlap
        self.records: list[Record] = []
        self.record = Record()
        self.host = start
        self.correlation = 1000
        self.launched = start  # when the latest launch call returned
        self.booked = start
        self.early: int | None = None  # when a dependent kernel may start, if the last operation allows one
        self.beside = (0, 0)  # the collective on the overlap stream: when its transfer begins, and its end
        self.graph: int | None = None
        self.node = 0
        self.unseen = False  # inside a graph that is traced whole
        self.graph_start = 0

    def begin_step(self) -> None:
        self.record = Record()
        self.records.append(self.record)
        self.early = None

    def call(self, name: str, ns: int) -> None:
        self.correlation += 1
        self.record.calls.append(Call(self.host, self.host + ns, name, self.correlation))
        self.host += ns

    def wait_until(self, name: str, time: int) -> None:
        self.call(name, max(time - self.host, 0) + 2000)

    def launch(self, op: Op, ns: int) -> None:
        if name := k.NCCL_RANGES.get(op.kernel):
            communicator = SECOND_COMMUNICATOR if op.stream == SECOND_STREAM else TP_COMMUNICATOR
            payload: dict[str, object] = {"NCCL communicator ID": communicator, "Message size [bytes]": op.size_bytes}
            if op.kernel is not k.ALL_GATHER:
                payload["Reduction operation"] = "Sum"
            text = json.dumps(payload, separators=(",", ":"))
            self.record.ranges.append(Range(self.host - 200, self.host + ns + 200, name, text))
        self.call(op.kernel.api, ns)
        self.launched = self.host

    def begin_graph(self, graph: int, ns: int, traced_whole: bool) -> None:
        self.call("cudaGraphLaunch_v10000", ns)
        self.launched = self.host
        self.graph, self.node, self.early = graph, 0, None
        if traced_whole:
            self.graph_start = self._free_at()
            self._book_gap(self.graph_start)
            self.unseen = True

    def end_graph(self) -> None:
        if self.unseen and self.graph:
            self.record.graphs.append((self.graph_start, self.booked, self.correlation, self.graph))
            self.record.ledger["graph"] += self.booked - self.graph_start
        self.graph, self.unseen, self.early = None, False, None

    def compute(self, op: Op, ns: int) -> None:
        is_copy = op.kernel.row == "memory"
        start, work = self._place(may_start_early=not is_copy)
        end = work + ns
        self._book(op.kernel.row, end)
        if is_copy:
            self.record.copies.append((start, end, self.correlation, op))
            self.record.output_ready = end
            self.early = None
        else:
            self._record_kernel(op, start, work, end)

    def arrive(self, op: Op) -> tuple[int, int]:
        """Start a collective: its recorded start, and when it is ready to exchange data."""
        if self.beside[1] > self.booked:
            self._book_collective(*self.beside)
            self.early = None
        return self._place(may_start_early=op.kernel is k.ALL_REDUCE["flashinfer"] and op.stream != OVERLAP_STREAM)

    def exchange(self, op: Op, start: int, ready: int, all_ready: int, end: int) -> None:
        if not self.unseen:
            self.record.collectives += 1
            self.record.wait_ns += all_ready - ready
            self.record.transfer_ns += end - all_ready
        self._record_kernel(op, start, all_ready, end)
        if op.stream == OVERLAP_STREAM:
            self.beside = (all_ready, end)
        else:
            self._book_collective(all_ready, end)
        if op.stream in (OVERLAP_STREAM, SECOND_STREAM):
            self.early = None

    def _free_at(self) -> int:
        return max(self.launched + LAUNCH_LATENCY_NS, self.booked + (NODE_GAP_NS if self.graph else GAP_NS))

    def _place(self, may_start_early: bool) -> tuple[int, int]:
        """The next operation's recorded start, and when its own work begins."""
        if may_start_early and self.early is not None:
            start = max(self.early, self.launched + LAUNCH_LATENCY_NS)
            if start < self.booked:
                return start, self.booked
        start = self._free_at()
        self._book_gap(start)
        return start, start

    def _record_kernel(self, op: Op, start: int, work: int, end: int) -> None:
        if not self.unseen:
            self.record.kernels.append((start, end, self.correlation, op, self.graph, self.node))
        self.node += 1
        self.early = end - int((end - work) * self.overlap) if self.overlap else None

    def _book(self, row: str, until: int, record: Record | None = None) -> None:
        if until > self.booked:
            if not self.unseen:
                (record or self.record).ledger[row] += until - self.booked
            self.booked = until

    def _book_collective(self, all_ready: int, until: int) -> None:
        self._book("comm_wait", min(all_ready, until))
        self._book("comm_transfer", until)

    def _book_gap(self, until: int) -> None:
        owner = self.record
        if owner.first_start is None:
            # The gap before a step's first operation is the end of the step before.
            owner.first_start, owner.first_launched = until, self.launched
            owner = self.records[-2] if len(self.records) > 1 else Record()
        if self.beside[1] > self.booked:
            self._book_collective(self.beside[0], min(self.beside[1], until))
        self._book("idle_host", self.launched, owner)
        self._book("idle_gpu", until, owner)

    def gap_to_next_copy(self, period_ns: int) -> Counter[str]:
        """The idle time between this capture's end and the first operation of a copy that follows it."""
        first = self.records[0]
        assert first.first_start is not None
        launched = first.first_launched + period_ns
        return Counter(idle_host=launched - self.booked, idle_gpu=first.first_start + period_ns - launched)

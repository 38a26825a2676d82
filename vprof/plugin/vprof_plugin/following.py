"""A worker's part in a recording: it describes itself, says whether it has work, and follows the scheduler's windows.

The scheduler attaches a note to the last step before a window, and to each step inside it. On a node with no scheduler,
the first of these notes starts nsys, and the first step without one stops it. So every node records the same steps, and
only the head needs to be told which.
"""

import os
from typing import Any

from .description import describe, fills_memory
from .hooks import Args
from .signals import Order, Signals, first_order


class RecordedWorker:
    def __init__(self, worker: Any, signals: Signals) -> None:
        self.worker, self.signals = worker, signals
        config = worker.vllm_config
        self.is_on_another_node = getattr(config.parallel_config, "node_rank_within_dp", 0) > 0
        first = first_order()
        self.window = 1 if first and first["steps"] == 0 else None  # that of --startup is open from the launch
        self.announced: Order | None = None
        self.has_work = self.worked_lately = self.said_busy = False
        if fills_memory(config):
            signals.tell("fills-memory")
        self.is_asked_for_labels = signals.heard("labels")
        signals.poll(self._listen)

    @property
    def wants_labels(self) -> bool:
        """Another data-parallel engine may open the window, so this engine's own notes are not enough."""
        return self.window is not None or self.is_asked_for_labels

    def after_phase(self, phase: str) -> None:
        if phase != "compile_or_warm_up_model":  # the last that every worker runs
            return
        self.signals.tell(f"worker-{os.getpid()}", describe(self.worker))
        if self.is_on_another_node:
            self.signals.tell("headless")
            self.signals.tell("ready")
            # With --skip 0, no step comes before the window to announce it.
            if (first := first_order()) and first["skip"] == 0:
                self.signals.tell("open-1", first)

    def before_step(self, scheduled: Any) -> bool:
        """Whether this is a window's first step. On another node, it first waits for nsys to start or stop."""
        # vLLM sends an empty step once the last request has finished.
        self.has_work = scheduled.total_num_scheduled_tokens > 0
        self.worked_lately |= self.has_work
        order, is_inside = getattr(scheduled, "vprof_window", (None, False))
        self.announced = None if is_inside else order
        window = order["number"] if order and is_inside else None
        if window == self.window:
            return False
        if self.is_on_another_node and self.window:
            self.signals.stop_nsys(self.window)
        if self.is_on_another_node and order and window:
            self.signals.start_nsys(order)
            self.signals.tell(f"stepping-{window}", order)
        self.window = window
        return window is not None

    def after_step(self, _: Args, __: Any) -> None:
        # Asking now, while the head pauses, keeps the start of this node's nsys out of the first recorded step.
        if self.announced and self.is_on_another_node:
            self.signals.tell(f"open-{self.announced['number']}", self.announced)

    def _listen(self) -> None:
        """On the polling thread."""
        self.is_asked_for_labels = self.signals.heard("labels")
        is_busy, self.worked_lately = self.has_work or self.worked_lately, False
        if is_busy != self.said_busy:
            (self.signals.tell if is_busy else self.signals.withdraw)(f"busy-{os.getpid()}")
            self.said_busy = is_busy

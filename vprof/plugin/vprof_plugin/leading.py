"""The scheduler's part in a recording: it counts a window's steps, and holds the engine at each edge.

A step's output proves that its GPU work is done. So at an edge nothing more is scheduled until every output is in, and
nsys starts or stops while all ranks are idle. Other nodes have no scheduler. They learn of the window from a note that
travels with each step: see `following.py`.
"""

import math
import os
import time
from collections import deque
from typing import Any

from .description import returns_routes
from .experts import ExpertTally
from .hooks import attach, guarded
from .signals import Order, Signals, first_order

OTHER_NODES_S = 3  # for their nsys to start
MOST_TIMED_STEPS = 1000


class Window:
    """An order, with its edges as counts of the engine's steps."""

    def __init__(self, order: Order, opens_at: int) -> None:
        self.order, self.number = order, order["number"]
        self.opens_at = opens_at
        self.closes_at = opens_at + (math.inf if order["steps"] is None else order["steps"])
        self.deadline = math.inf
        self.opened = self.stepping = False
        self.cancelled = False  # the recorder has closed it, by its own choice or for another engine
        self.skipped: deque[tuple[int, int, float]] = deque(maxlen=MOST_TIMED_STEPS)  # requests, context, ms
        self.decoded_at: float | None = None  # when the last output came, if that step only decoded

    def is_full(self, steps: int) -> bool:
        return steps >= self.closes_at or time.monotonic() > self.deadline


class RecordedScheduler:
    def __init__(self, scheduler: Any, signals: Signals) -> None:
        self.scheduler, self.signals = scheduler, signals
        self.scheduled = self.finished = 0
        parallel = scheduler.vllm_config.parallel_config
        self.has_other_nodes = getattr(parallel, "nnodes", 1) > 1
        self.window: Window | None = None
        self.waiting: Order | None = first_order()
        self.latest = 1 if self.waiting else 0  # of the orders' numbers
        self.experts = ExpertTally(signals) if os.environ.get("VPROF_EXPERTS") == "1" else None
        has_requests = scheduler.has_requests
        scheduler.has_requests = lambda *args, **kwargs: not guarded(self._draining) and has_requests(*args, **kwargs)
        facts = {
            "ray": parallel.distributed_executor_backend == "ray",
            "nodes": self.has_other_nodes,
            "no-routes": self.experts and not returns_routes(scheduler.vllm_config),
            "scheduler": True,
            "ready": True,
        }
        for name in filter(facts.get, facts):
            signals.tell(name)
        self.is_asked_for_labels = signals.heard("labels")
        signals.poll(self._listen)

    @property
    def wants_labels(self) -> bool:
        return self.window is not None or self.is_asked_for_labels

    def _listen(self) -> None:
        """On the polling thread."""
        self.is_asked_for_labels = self.signals.heard("labels")
        if (window := self.window) and (self.signals.heard(f"closed-{window.number}") or self.signals.is_deleted):
            window.cancelled = True
        if (order := self.signals.latest_order()) and order["number"] > self.latest:
            self.latest, self.waiting = order["number"], order
        if self.waiting and self.signals.heard(f"closed-{self.latest}"):
            self.waiting = None

    def _draining(self) -> bool:
        window, steps = self.window, self.scheduled
        if window is None or self.finished == steps:
            return False
        return window.is_full(steps) if window.opened else steps >= window.opens_at

    def after_schedule(self, scheduled: Any) -> None:
        if self.window and self.window.cancelled:
            self.window = None
        if self.waiting:
            self._take_up_the_order()
        self._close_if_full()
        window, is_busy = self.window, scheduled.total_num_scheduled_tokens > 0
        if window and is_busy and not window.stepping and self.scheduled >= window.opens_at:
            self._begin_stepping(window)
        self.scheduled += is_busy
        if window and (window.opened or self.scheduled >= window.opens_at):
            attach(scheduled, "vprof_window", (window.order, window.opened))

    def after_output(self, scheduled: Any, outputs: dict[int, Any]) -> None:
        """Of a busy step."""
        self.finished += 1
        if self.experts:
            self.experts.add(outputs)
            if not self.scheduler.has_unfinished_requests():  # a script may end as soon as it has these outputs
                self.experts.report()
        if (window := self.window) and not window.opened:
            self._time_a_skipped_step(window, scheduled)
            if self.finished == self.scheduled >= window.opens_at:
                self._open(window)
        self._close_if_full()

    def _take_up_the_order(self) -> None:
        order, self.waiting = self.waiting, None
        if order is None:
            return
        # One skipped step lets the steps in flight finish, and warns the other nodes.
        needs_a_step = self.finished < self.scheduled or (self.has_other_nodes and order["number"] > 1)
        self.window = Window(order, self.scheduled + max(order["skip"], needs_a_step))

    def _time_a_skipped_step(self, window: Window, scheduled: Any) -> None:
        """From output to output. Only between two steps that decode is there no wait for a request in that time."""
        now, requests = time.monotonic(), len(scheduled.num_scheduled_tokens)
        drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        decodes = scheduled.total_num_scheduled_tokens == requests + drafts and not scheduled.scheduled_new_reqs
        if decodes and window.decoded_at is not None:
            context = sum(getattr(scheduled.scheduled_cached_reqs, "num_computed_tokens", ())) // requests
            window.skipped.append((requests, context, round(1000 * (now - window.decoded_at), 3)))
        window.decoded_at = now if decodes else None

    def _open(self, window: Window) -> None:
        window.opened = True
        self.signals.tell(f"skipped-{window.number}-{os.getpid()}", list(window.skipped))
        self.signals.start_nsys(window.order)
        time.sleep(OTHER_NODES_S * self.has_other_nodes)

    def _begin_stepping(self, window: Window) -> None:
        if not window.opened:
            self._open(window)
        window.stepping = True
        window.deadline = time.monotonic() + (window.order["seconds"] or math.inf)
        self.signals.tell(f"stepping-{window.number}")

    def _close_if_full(self) -> None:
        if (window := self.window) and self.finished == self.scheduled and window.is_full(self.scheduled):
            self.window = None
            self.signals.stop_nsys(window.number)

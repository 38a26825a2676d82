"""Counts the tokens routed to each expert, from the routes that vLLM's scheduler hands out with each output."""

import os
import threading
from collections import deque
from typing import Any

from .signals import Signals

_TOKENS_AT_ONCE = 4096  # a long prompt's routes are widened piece by piece
_MOST_EXPERTS = 2048
_REPORT_EVERY_S = 1


class ExpertTally:
    """The counts only ever grow. The recorder subtracts those from before a window."""

    def __init__(self, signals: Signals) -> None:
        self.signals = signals
        self.routes: deque[Any] = deque()  # arrays by token, layer and choice
        self.counts: Any = 0  # by layer and expert, once there are any
        self.lock = threading.Lock()
        signals.poll(self.report, _REPORT_EVERY_S)

    def add(self, outputs: dict[int, Any]) -> None:
        """Inside a step, so it only puts the routes aside."""
        for client in outputs.values():
            for request in client.outputs:
                if (routes := getattr(request, "routed_experts", None)) is not None and len(routes):
                    self.routes.append(routes)

    def report(self) -> None:
        with self.lock:
            if self.routes:
                self._count([self.routes.popleft() for _ in range(len(self.routes))])

    def _count(self, arrays: list[Any]) -> None:
        import numpy as np  # only here, as nothing else in the plug-in needs it

        routes = np.concatenate(arrays)
        _, layers, top_k = routes.shape
        first_cell = np.arange(layers)[:, None] * _MOST_EXPERTS
        for start in range(0, len(routes), _TOKENS_AT_ONCE):
            piece = routes[start : start + _TOKENS_AT_ONCE].astype(np.int64)
            is_chosen = (piece >= 0) & (piece < _MOST_EXPERTS)
            if top_k > 1:  # no token picks an expert twice, so zeros alone are a dense layer
                is_chosen &= piece.any(axis=2, keepdims=True)
            cells = (piece + first_cell)[is_chosen]
            self.counts = self.counts + np.bincount(cells, minlength=layers * _MOST_EXPERTS).reshape(layers, -1)
        used = np.flatnonzero(self.counts.any(axis=0)).max(initial=0) + 1
        self.signals.tell(f"experts-{os.getpid()}", {"top_k": top_k, "counts": self.counts[:, :used].tolist()})

"""Each GPU's clock, power and throttle reasons while a window is recorded."""

import contextlib
import threading
from typing import Any

from vprof.nsys.probe import query_gpus

EVERY_S = 0.5
MOST_SAMPLES = 600
_FIGURES = {
    "mhz": "clocks.sm",
    "max_mhz": "clocks.max.sm",
    "watts": "power.draw",
    "busy_percent": "utilization.gpu",
    "celsius": "temperature.gpu",
}
_REASONS = ("clocks_throttle_reasons.active", "clocks_event_reasons.active")  # newer drivers renamed it


class GpuClocks:
    def __init__(self) -> None:
        self._gpus: dict[str, dict[str, Any]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    @property
    def gpus(self) -> list[dict[str, Any]]:
        """Empty where there is no nvidia-smi."""
        return [gpu | {"samples": list(gpu["samples"])} for gpu in list(self._gpus.values())]

    def _watch(self) -> None:
        reasons = next(filter(self._sample, _REASONS), None)
        for _ in range(MOST_SAMPLES - 1 if reasons else 0):
            if self._stopped.wait(EVERY_S):
                return
            self._sample(reasons or "")

    def _sample(self, reasons: str) -> bool:
        fields = ("index", "uuid", "name", *_FIGURES.values(), reasons)
        rows = [row for row in query_gpus(*fields) or [] if len(row) == len(fields) and row[0].isdigit()]
        # An answer that comes after the window may be of an idle GPU.
        for index, uuid, name, *figures, mask in () if self._stopped.is_set() else rows:
            gpu = self._gpus.setdefault(index, {"index": int(index), "uuid": uuid, "name": name, "samples": []})
            gpu["samples"].append(dict(zip(_FIGURES, map(_whole, figures), strict=True)) | {"reasons": _mask(mask)})
        return bool(rows)


def _whole(text: str) -> int | None:
    """What a GPU cannot report reads "[N/A]"."""
    with contextlib.suppress(ValueError, OverflowError):
        return round(float(text))
    return None


def _mask(text: str) -> int | None:
    with contextlib.suppress(ValueError):
        return int(text, 16)
    return None

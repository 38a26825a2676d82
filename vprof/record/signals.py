"""The recorder's side of a hidden folder of small files, which it shares with the plug-in and with `--again`.

Windows are numbered from 1. A file holds JSON, or nothing.

    from the plug-in   ready, scheduler, headless, nodes, ray   what kind of engine this node runs
                       broken, fills-memory, no-routes          what to warn of
                       open-N, stepping-N, close-N              a window's edges; it waits for the answer
                       ending                                   vLLM is about to kill its workers
                       busy-PID                                 there while a worker has requests
                       worker-PID, skipped-N-PID, experts-PID   for the capture's description
    to the plug-in     order                                    the next window to record
                       opened-N, closed-N, ended                the answers
                       labels, recording                        there while a window is wanted; while nsys records
    with --again       kept, again-ID, cancel-ID, reply-ID      see again.py
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any


class Signals:
    def __init__(self, folder: Path) -> None:
        # Held open, so that it is still found if the user moves the capture while the server runs.
        self.folder = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")
        self._workers: list[Any] = []
        self._heard: dict[str, float] = {}  # and when each first came

    def tell(self, name: str, content: object = None) -> None:
        self._heard.setdefault(name, time.monotonic())
        draft = self.folder / f".{name}"
        with contextlib.suppress(OSError):  # the plug-in gives up waiting by itself
            draft.write_text(json.dumps(content))
            draft.replace(self.folder / name)

    def withdraw(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def heard(self, name: str) -> bool:
        if name not in self._heard and (self.folder / name).exists():
            self._heard[name] = time.monotonic()
        return name in self._heard

    def since(self, name: str) -> float:
        return time.monotonic() - self._heard[name] if self.heard(name) else 0

    def names(self, prefix: str) -> list[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir() if path.name.startswith(prefix))
        except OSError:
            return []

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_text())
        except (OSError, ValueError):
            return None

    def read_all(self, prefix: str) -> list[Any]:
        return list(filter(None, map(self.read, self.names(prefix))))

    def workers(self) -> list[Any]:
        """Their descriptions, which are kept in case the folder is deleted."""
        self._workers = self.read_all("worker-") or self._workers
        return self._workers

    @property
    def is_deleted(self) -> bool:
        return self.folder.readlink().name.endswith(" (deleted)")

    def newest_to_open(self) -> int:
        """A number is left out where a window failed before it was ordered."""
        return max((int(name.removeprefix("open-")) for name in self.names("open-")), default=0)

    @property
    def is_busy(self) -> bool:
        return bool(self.names("busy-"))

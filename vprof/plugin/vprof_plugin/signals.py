"""The plug-in's side of a folder of small files that it shares with `vprof record`. `record/signals.py` lists them."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import hooks

PATIENCE_S = 120  # under the 300 s after which vLLM gives up on a worker
POLL_S = 0.1

Order = dict[str, Any]  # a window to record: number, skip, steps, seconds, and what the other nodes need to know


class Signals:
    def __init__(self, folder: Path) -> None:
        # Held open, so that it is still found if the user moves the capture while the server runs.
        self.folder = Path(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}")

    @property
    def is_deleted(self) -> bool:
        return self.folder.readlink().name.endswith(" (deleted)")

    @classmethod
    def of_the_recorder(cls) -> "Signals | None":
        folder = os.environ.get("VPROF_SIGNALS")
        return cls(Path(folder)) if folder and Path(folder).is_dir() else None

    def tell(self, name: str, content: object = None) -> None:
        """The user may delete the folder while the server runs, and that is no fault."""
        draft = self.folder / f".{name}-{os.getpid()}-{threading.get_ident()}"
        with contextlib.suppress(OSError):
            draft.write_text(json.dumps(content, default=str))
            draft.replace(self.folder / name)

    def withdraw(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def heard(self, name: str) -> bool:
        return os.access(self.folder / name, os.F_OK)

    def latest_order(self) -> Order | None:
        try:
            return json.loads((self.folder / "order").read_text())
        except OSError:
            return None

    def start_nsys(self, order: Order) -> None:
        number = order["number"]
        self.tell(f"open-{number}", order)
        self.wait_until(lambda: self.heard(f"opened-{number}") or self.heard(f"closed-{number}"))

    def stop_nsys(self, number: int) -> None:
        self.tell(f"close-{number}")
        self.wait_until(lambda: self.heard(f"closed-{number}"))

    def wait_until(self, done: Callable[[], bool]) -> None:
        give_up = time.monotonic() + PATIENCE_S
        while not done() and not self.is_deleted and not self.heard("ended") and time.monotonic() < give_up:
            time.sleep(0.005)

    def poll(self, task: Callable[[], None], every_s: float = POLL_S) -> None:
        """Repeat a task on a thread, so that no step waits for a file, and an idle engine still listens."""

        def repeat() -> None:
            while not hooks.broken:
                hooks.guarded(task)
                time.sleep(every_s)

        threading.Thread(target=repeat, name="vprof", daemon=True).start()


def first_order() -> Order | None:
    """The window that the command was started with. Later ones come as files."""
    if "VPROF_SKIP" not in os.environ:
        return None
    steps, seconds = os.environ.get("VPROF_STEPS"), os.environ.get("VPROF_SECONDS")
    return {
        "number": 1,
        "skip": int(os.environ["VPROF_SKIP"]),
        "steps": int(steps) if steps else None,
        "seconds": float(seconds) if seconds else None,
        "keep": os.environ.get("VPROF_KEEP") == "1",
    }

"""--again: asks the recorder that keeps a server for another window. Both ends of that exchange are here.

They meet in the first capture's hidden folder, so one may be inside a container and the other outside. The recorder
holds a lock on `kept` for as long as it lives. The asker makes the new folder, writes `again-ID`, and reads `reply-ID`.
To that the recorder adds a line of JSON for each thing that it says, and one for the outcome. `cancel-ID` ends the
window early.
"""

import contextlib
import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from vprof.errors import VprofError
from vprof.record.files import CaptureFiles, make_new_folder, next_folder
from vprof.record.signals import Signals
from vprof.record.terminal import POLL_S, Terminal, say
from vprof.record.window import Window

_UNANSWERED_S = 1


@contextlib.contextmanager
def keeping(signals: Signals) -> Iterator[None]:
    """Inside it, --again finds this recorder."""
    with (signals.folder / "kept").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class Request:
    """As the recorder receives it."""

    signals: Signals
    id: str
    folder: Path
    window: Window

    @classmethod
    def next(cls, signals: Signals) -> "Request | None":
        for name in signals.names("again-"):
            asked, asker = signals.read(name), name.removeprefix("again-")
            signals.withdraw(name)
            if asked and _is_locked(signals.folder / f"reply-{asker}"):
                folder = Path(os.path.normpath(signals.folder.resolve() / asked["folder"]))
                return cls(signals, asker, folder, Window(**asked["window"]))
        return None

    @property
    def is_cancelled(self) -> bool:
        """So too if the asker has been killed, and nobody waits for the window."""
        return self.signals.heard(f"cancel-{self.id}") or not _is_locked(self.signals.folder / f"reply-{self.id}")

    def say(self, text: str) -> None:
        self._reply({"said": text})

    def finish(self, failure: str | None) -> None:
        self._reply({"failure": failure})
        for name in (f"reply-{self.id}", f"cancel-{self.id}"):
            self.signals.withdraw(name)

    def _reply(self, line: dict[str, str | None]) -> None:
        with contextlib.suppress(OSError), (self.signals.folder / f"reply-{self.id}").open("a") as replies:
            replies.write(json.dumps(line) + "\n")


def record_again(first: Path, window: Window, output: Path | None) -> tuple[CaptureFiles, str | None]:
    """The new capture, which has a report unless something failed, and what failed."""
    if window.startup:
        raise VprofError("--again records a server that is running, so it takes no --startup.")
    first = first.resolve()
    signals, host = _kept_server(first)
    files = CaptureFiles((output or next_folder(first)).absolute(), host)
    if first in files.folder.resolve().parents:
        raise VprofError(f"{output} lies inside {first}, which would then hold two runs. Name a folder beside it.")
    is_new, terminal, asker = not files.folder.exists(), Terminal(), uuid.uuid4().hex
    make_new_folder(files.folder)
    with terminal.catching_interrupts(), (signals.folder / f"reply-{asker}").open("w+") as replies:
        fcntl.flock(replies, fcntl.LOCK_EX)
        # A relative path holds on both sides of a container's mount.
        place = os.path.relpath(files.folder.resolve(), signals.folder.resolve())
        signals.tell(f"again-{asker}", {"folder": place, "window": asdict(window)})
        failure = _outcome(signals, asker, replies, terminal)
    if is_new and not any(files.folder.iterdir()):
        files.folder.rmdir()
    return files, failure


def _kept_server(first: Path) -> tuple[Signals, str]:
    alive = [lock.parent for lock in first.glob(".*-signals/kept") if _is_locked(lock)]
    if not alive:
        raise VprofError(
            f"No server is being kept for {first}. Name the first folder of a `vprof record --keep` that is still "
            "running, on the same machine."
        )
    heads = [folder for folder in alive if not (folder / "headless").exists()]
    if not heads:
        raise VprofError("This node follows the head's windows. Run --again on the head, and this node records too.")
    if not os.access(heads[0], os.W_OK):
        raise VprofError(
            f"{first} belongs to the user who runs the server. Run --again as that user; in a container, with "
            "`docker exec -it CONTAINER /vprof/record.sh --again FOLDER`."
        )
    return Signals(heads[0]), heads[0].name.removeprefix(".").removesuffix("-signals")


def _outcome(signals: Signals, asker: str, replies: IO[str], terminal: Terminal) -> str | None:
    """Passes on what the recorder says, until it says how the window ended."""
    pending = ""
    while True:
        is_alive = _is_locked(signals.folder / "kept")
        *lines, pending = (pending + replies.read()).split("\n")
        for line in map(json.loads, lines):
            if "failure" in line:
                return line["failure"]
            say(line["said"])
        if not is_alive:
            return "The server was stopped, or its first folder deleted, before this window was over."
        is_waiting = f"again-{asker}" in signals.names("again-")
        if terminal.interrupts and (is_waiting or terminal.interrupts > 1):
            signals.withdraw(f"again-{asker}")
            return "It was interrupted. The server goes on."
        if terminal.interrupts and not signals.heard(f"cancel-{asker}"):
            signals.tell(f"cancel-{asker}")
        if is_waiting and signals.since(f"again-{asker}") > _UNANSWERED_S:
            terminal.remind("Waiting for the window before this one, and its summary.")
        time.sleep(5 * POLL_S)


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

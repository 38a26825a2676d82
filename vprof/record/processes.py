"""The recorded command's output and processes."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from vprof.errors import VprofError
from vprof.record.output import Output
from vprof.record.terminal import POLL_S

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_LINE = 1 << 16


class Job:
    """A command whose output is passed through and logged, and all of whose descendants can be ended."""

    def __init__(self, arguments: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.output = Output(log)
        self._strangers = _descendants(set())
        # Orphans, such as nsys's agent and a dead engine's workers, then become our children and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # In a session of its own, the command does not get the terminal's Ctrl-C before nsys has stopped.
        try:
            self.process = subprocess.Popen(
                arguments,
                env={**os.environ, **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            raise VprofError(f"Cannot start {arguments[0]}: {error}") from error
        self._pumps = [
            threading.Thread(target=self._pump, args=pair, daemon=True)
            for pair in ((self.process.stdout, 1), (self.process.stderr, 2))
        ]
        for pump in self._pumps:
            pump.start()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def status(self) -> int | None:
        """None while it runs. Once it has ended, its last lines are in the log."""
        for pump in () if self.running else self._pumps:
            pump.join(1)
        return self.process.poll()

    def wait_for_all(self, seconds: float) -> bool:
        """Whether every process has ended within that time."""
        deadline = time.monotonic() + seconds
        while (left := self._left()) and time.monotonic() < deadline:
            time.sleep(5 * POLL_S)
        return not left

    def end_all(self, patience_s: float) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in self._left():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            if self.wait_for_all(patience_s):
                break
        for pump in self._pumps:
            pump.join(1)
        self.output.end_log()

    def _left(self) -> set[int]:
        self.process.poll()
        for pid in _descendants(self._strangers) - {self.process.pid}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return _descendants(self._strangers)

    def _pump(self, pipe: IO[bytes], descriptor: int) -> None:
        pending = b""
        with pipe:
            while chunk := pipe.read(_LONGEST_LINE):
                # A closed terminal must not block or break the command.
                with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as terminal:
                    terminal.write(chunk)
                pending += chunk
                # Whole lines only, or the two streams would cut into each other.
                end = len(pending) if len(pending) > _LONGEST_LINE else pending.rfind(b"\n") + 1
                self.output.add(pending[:end])
                pending = pending[end:]
        self.output.add(pending)


def _descendants(strangers: set[int]) -> set[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            children[int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])].append(int(stat.name))
    found = [os.getpid()]
    for pid in found:
        found += [child for child in children[pid] if child not in strangers]
    return set(found[1:])

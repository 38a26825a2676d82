"""Says on stderr what is taking time. Quick work says nothing."""

import atexit
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vprof.phrases import printable

if TYPE_CHECKING:
    from rich.live import Live

_TERMINAL_QUIET_S = 1.5
_LOG_QUIET_S = 10.0
_TERMINAL_TICK_S = 0.5
_LOG_TICK_S = 30.0


@dataclass(eq=False)
class Task:
    message: str
    detail: str = ""
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        elapsed = f"{time.monotonic() - self.began:.0f} s"
        return printable(" ".join(filter(None, [self.message, "...", self.detail, elapsed])))


class _StatusLine:
    """The one line of a terminal that all tasks share. It is erased when they end."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: Live | None = None

    def show(self, text: str) -> None:
        # Only here, as most commands end before there is anything to show.
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        with self._lock:
            if self._live is None:
                self._live = Live(
                    console=Console(stderr=True, force_jupyter=False),
                    transient=True,
                    auto_refresh=False,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def erase(self) -> None:
        with self._lock:
            if self._live is not None:
                self._live.stop()
                self._live = None

    def replace_with(self, text: str) -> None:
        """Under one lock, or a task could show itself again in between, and the text would run on from it."""
        with self._lock:
            self.erase()
            print(text, file=sys.stderr)


_tasks: list[Task] = []
_status = _StatusLine()


def warn(message: str) -> None:
    _status.replace_with(f"vprof: {printable(message)}")


@contextmanager
def working(message: str) -> Iterator[Task]:
    task, done = Task(message), threading.Event()
    _tasks.append(task)
    reporter = threading.Thread(target=_report, args=(task, done), daemon=True)
    reporter.start()
    try:
        yield task
    finally:
        done.set()
        reporter.join()
        _tasks.remove(task)


def _report(task: Task, done: threading.Event) -> None:
    terminal, shown = sys.stderr.isatty(), False
    pause = _TERMINAL_QUIET_S if terminal else _LOG_QUIET_S
    while not done.wait(pause):
        if _tasks[-1:] != [task]:  # only the innermost speaks
            continue
        if terminal:
            _status.show(str(task))
        else:
            print(task, file=sys.stderr, flush=True)
        pause, shown = _TERMINAL_TICK_S if terminal else _LOG_TICK_S, True
    if shown:
        _status.erase()


@atexit.register
def _restore_the_cursor() -> None:
    """After Ctrl-C, a thread that is still reading never ends its task."""
    _tasks.append(Task("Stopping"))  # so that no other task is the innermost, and shows itself again
    _status.erase()

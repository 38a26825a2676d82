"""Says on stderr what is taking time. Quick work says nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vprof.phrases import printable

_TERMINAL_QUIET_S = 1.5
_LOG_QUIET_S = 10.0
_TERMINAL_TICK_S = 0.5
_LOG_TICK_S = 30.0
_ERASE_LINE = "\r\x1b[K"
_USUAL_COLUMNS = 80


@dataclass(eq=False)
class Task:
    message: str
    detail: str = ""


_tasks: list[Task] = []


def warn(message: str) -> None:
    print(f"{_ERASE_LINE if sys.stderr.isatty() else ''}vprof: {printable(message)}", file=sys.stderr)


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
    terminal = sys.stderr.isatty()
    began, pause, shown = time.monotonic(), _TERMINAL_QUIET_S if terminal else _LOG_QUIET_S, False
    while not done.wait(pause):
        if _tasks[-1] is not task:
            continue
        line = printable(f"{task.message} ... {task.detail} {time.monotonic() - began:.0f} s".replace("  ", " "))
        print(_ERASE_LINE + _fitted(line) if terminal else line + "\n", end="", file=sys.stderr, flush=True)
        pause, shown = _TERMINAL_TICK_S if terminal else _LOG_TICK_S, True
    if shown and terminal:
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


def _fitted(line: str) -> str:
    """A line that wrapped could not be erased."""
    return line[2 - (os.get_terminal_size(sys.stderr.fileno()).columns or _USUAL_COLUMNS) :]

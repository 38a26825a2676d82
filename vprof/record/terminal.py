"""What the recorder says, and how it hears Ctrl-C."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator

from vprof.phrases import printable

POLL_S = 0.02


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"vprof: {printable(text)}", file=sys.stderr, flush=True)


class Terminal:
    """Ctrl-C is counted and not raised, as nsys must stop before anything else does."""

    def __init__(self) -> None:
        self.interrupts = 0
        self.listener: Callable[[str], None] | None = None  # a second terminal, which hears all that is said
        self._said: dict[str, float] = {}

    @contextlib.contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        def count(*_: object) -> None:
            self.interrupts += 1

        # Under nohup, a hang-up stays ignored.
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        previous = {number: signal.signal(number, count) for number in (signal.SIGINT, signal.SIGTERM, *hang_up)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def say(self, text: str) -> None:
        say(text)
        if self.listener:
            self.listener(text)

    def remind(self, text: str, every_s: float = math.inf) -> None:
        if text not in self._said or time.monotonic() - self._said[text] > every_s:
            self._said[text] = time.monotonic()
            self.say(text)

    def forget(self) -> None:
        self._said.clear()

    def wait(self, seconds: float, done: Callable[[], bool]) -> None:
        """Until `done`, that time, or one more Ctrl-C."""
        deadline, interrupts = time.monotonic() + seconds, self.interrupts
        while not done() and time.monotonic() < deadline and self.interrupts == interrupts:
            time.sleep(POLL_S)

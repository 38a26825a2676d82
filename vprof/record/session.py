"""One recording: start and stop nsys when the plug-in asks, and end the command only after that."""

import contextlib
import math
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from vprof.errors import VprofError
from vprof.nsys.importer import import_stream
from vprof.record.plan import RAY_REFUSAL, Plan, prepare
from vprof.record.processes import POLL_S, Job

SETTLE_S = 0.3  # the other ranks end a step a little after the one that returns its output
IDLE_S = 5  # past --seconds, for a step in flight to end the window itself
HEAD_STARTUP_S = 30  # a node with no API server cannot see when the head's is ready
REPLY_S = 3  # for the last step's tokens to reach the client, and for a script to end by itself
OTHER_NODES_S = 15  # for them to stop their nsys before they lose their head
SHUTDOWN_S = 30
REMINDER_S = 60
INTERRUPTS_TO_GIVE_UP = 3
_LOG_TAIL_BYTES = 1 << 16


def record(plan: Plan) -> str | None:
    """Leave a report or raise. If the command crashed inside the window, the result says how."""
    prepare(plan)
    session = _Session(plan)
    try:
        with session.catching_interrupts():
            session.run()
    finally:
        shutil.rmtree(plan.signals, ignore_errors=True)
    stream = plan.report.with_suffix(".qdstrm")
    if stream.exists() and not plan.report.exists():
        import_stream(stream, str(stream), plan.report, plan.nsys)
        stream.unlink()
    failure = _failure(plan, session.status)
    if not plan.report.exists():
        raise VprofError(f"Nothing was recorded. {failure or session.why_empty()}")
    if failure and (session.complete or plan.window.startup):
        say(failure)
        failure = None
    elif session.opened and not session.complete and not plan.window.startup:
        say(f"The recording ended early, so the report holds less than the {plan.window.length} asked for.")
    return failure


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"vprof: {text}", file=sys.stderr, flush=True)


def _failure(plan: Plan, status: int | None) -> str | None:
    if not status:
        return None
    text = f"The command ended with exit status {status}"
    with contextlib.suppress(ValueError):
        text += f" ({signal.Signals(status - 128).name})"
    with plan.log.open("rb") as log:
        log.seek(max(plan.log.stat().st_size - _LOG_TAIL_BYTES, 0))
        unguarded = b"finished its bootstrapping phase" in log.read()
    if unguarded:
        text += '. Workers are spawned under nsys, so the script needs an `if __name__ == "__main__":` guard'
    return f"{text}. Its log is {plan.log}; look for the cause with: vprof startup {shlex.quote(str(plan.log))}"


class _Session:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.interrupts = 0
        self.status: int | None = None  # None when it was vprof that ended the command
        self.complete = False
        self._heard: dict[str, float] = {}  # each signal of the plug-in, and when it came
        self._said: dict[str, float] = {}
        self._nsys_said = ""

    @property
    def opened(self) -> bool:
        return "opened" in self._heard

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

    def run(self) -> None:
        startup = self.plan.window.startup
        what = "Recording startup" if startup else "Once vLLM is ready and has load, steps will be recorded"
        say(f"{what} in {self.plan.folder}")
        if startup:
            self._answer("opened")
        try:
            job = Job(self.plan.arguments(), self.plan.variables(), self.plan.log)
        except OSError as error:
            raise VprofError(f"Cannot start {self.plan.nsys}: {error}") from error
        try:
            self._watch(job)
            if job.running:
                self._stop_recording(job)
            self.status = job.process.poll()
        finally:
            self._answer("closed")
            if job.running:
                say("Stopping the command.")
                job.end_log()  # what vLLM says as it is killed would read as a crash
                if self._nsys("shutdown", "--kill=sigterm"):
                    self._wait(SHUTDOWN_S, lambda: job.wait_for_all(0.1))
            job.end_all(patience_s=5)

    def why_empty(self) -> str:
        if self.opened:
            return f"nsys wrote no report. {self._nsys_said} See {self.plan.log}."
        ended = "It was interrupted" if self.interrupts else "The command ended"
        if "ready" not in self._heard or "broken" in self._heard:
            return f"{ended} before vprof's plug-in saw a vLLM engine become ready. See {self.plan.log}."
        first = self.plan.window.skipped + 1
        return (
            f"{ended} before step {first}, where recording begins. Send more load{', or lower --skip' * (first > 1)}."
        )

    def _watch(self, job: Job) -> None:
        """Return when the window is over, for whatever reason."""
        while job.running and not self.interrupts:
            self._listen()
            if "ray" in self._heard:
                raise VprofError(RAY_REFUSAL)
            self.complete = self._window_is_full(job)
            if self.complete or "ending" in self._heard:
                return
            if "open" in self._heard and not self.opened:
                if not self._nsys("start") and job.running and not self.interrupts:
                    raise VprofError(f"nsys could not start recording. {self._nsys_said}")
                self._answer("opened")
            if not self.plan.window.startup:
                self._report_progress(job)
            time.sleep(POLL_S)

    def _window_is_full(self, job: Job) -> bool:
        window = self.plan.window
        seconds = window.seconds or math.inf
        if "close" in self._heard:
            return True
        if window.startup:
            return job.server_ready or self._since("headless") > HEAD_STARTUP_S or self._since("opened") > seconds
        return self._since("stepping") > seconds + IDLE_S

    def _report_progress(self, job: Job) -> None:
        window = self.plan.window
        if "broken" in self._heard or (job.server_ready and "ready" not in self._listen()):
            self._say_every(
                math.inf,
                "The plug-in is not at work in this vLLM, so steps cannot be counted. Under load, run "
                f"`{shlex.join(self.plan.control('start'))}`, wait a few seconds, and press Ctrl-C here.",
            )
        elif "stepping" in self._heard:
            self._say_every(REMINDER_S, f"Recording {window.length}. Keep the load up; Ctrl-C ends it early.")
        elif "ready" in self._heard:
            self._say_every(
                REMINDER_S,
                f"Waiting for load: recording begins at step {window.skipped + 1}. "
                "Send requests once the server is up.",
            )

    def _stop_recording(self, job: Job) -> None:
        if self.opened:
            say("Writing the report.")
            time.sleep(SETTLE_S)
        stopped = self._nsys("stop")  # also when it was the user who started nsys
        self._answer("closed")
        ending = "ending" in self._heard or (not stopped and self.opened)
        linger_s = SHUTDOWN_S if ending else OTHER_NODES_S if "nodes" in self._heard else REPLY_S
        if not self.interrupts:
            self._wait(linger_s, lambda: not job.running)

    def _nsys(self, verb: str, *options: str) -> bool:
        """Whether it worked. Writing a large report takes minutes, so only the user can tell a hang."""
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [*self.plan.control(verb), *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            while process.poll() is None:
                if self.interrupts >= INTERRUPTS_TO_GIVE_UP:
                    process.kill()
                elif self.interrupts == INTERRUPTS_TO_GIVE_UP - 1:
                    self._say_every(
                        math.inf, "nsys is still at work. One more Ctrl-C gives up, and may lose the report."
                    )
                time.sleep(POLL_S)
            if process.returncode and verb != "shutdown":
                output.seek(0)
                self._nsys_said = " ".join(output.read().decode(errors="replace").split())[-300:]
        return process.returncode == 0

    def _wait(self, seconds: float, done: Callable[[], bool]) -> None:
        """Until `done`, that time, or one more Ctrl-C."""
        deadline, interrupts = time.monotonic() + seconds, self.interrupts
        while not done() and time.monotonic() < deadline and self.interrupts == interrupts:
            time.sleep(POLL_S)

    def _listen(self) -> set[str]:
        for path in self.plan.signals.glob("*"):
            self._heard.setdefault(path.name, time.monotonic())
        return set(self._heard)

    def _answer(self, name: str) -> None:
        self._heard.setdefault(name, time.monotonic())
        with contextlib.suppress(OSError):  # the plug-in gives up waiting by itself
            (self.plan.signals / name).touch()

    def _since(self, name: str) -> float:
        return time.monotonic() - self._heard[name] if name in self._heard else 0

    def _say_every(self, seconds: float, text: str) -> None:
        if text not in self._said or time.monotonic() - self._said[text] > seconds:
            self._said[text] = time.monotonic()
            say(text)

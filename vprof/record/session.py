"""A command's life under nsys: its first window, any more while it is kept, and its end."""

import math
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from vprof.errors import VprofError
from vprof.record.again import Request, keeping
from vprof.record.capture import Capture, Running
from vprof.record.command import is_headless
from vprof.record.control import NsysControl
from vprof.record.endings import failure_of
from vprof.record.files import CaptureFiles, next_folder
from vprof.record.plan import Plan, prepare
from vprof.record.processes import Job
from vprof.record.signals import Signals
from vprof.record.terminal import POLL_S, Terminal
from vprof.record.window import Window

QUIET_S = 3  # with no request for this long, the clients are done; a script has as long to end by itself
IN_FLIGHT_S = 60  # the most that they are waited for
HEAD_FIRST_S = 3  # another node waits this much longer for both, as the head's requests need its workers
OTHER_NODES_S = 15  # for them to stop their nsys before they lose their head
SHUTDOWN_S = 30


@dataclass(frozen=True)
class Outcome:
    unsummarized: CaptureFiles | None  # a capture with a report, of which nothing has been shown
    failure: str | None
    crash_log: Path | None = None  # of a command that failed, and of which no summary will tell


def record(plan: Plan, summarize: Sequence[str] = ()) -> Outcome:
    """`summarize` is a command that takes a folder and a host. It is run for each window while the server is kept."""
    prepare(plan)
    plan.files.signals.mkdir()
    signals, terminal = Signals(plan.files.signals), Terminal()
    terminal.say(f"{_opening_words(plan.window)} in {plan.folder}")
    try:
        with terminal.catching_interrupts():
            job = Job(plan.arguments(), plan.variables(), plan.files.log)
            return _Session(Running(plan, job, signals, terminal, NsysControl(plan, terminal)), summarize).run()
    finally:
        shutil.rmtree(signals.folder.resolve(), ignore_errors=True)


def _opening_words(window: Window) -> str:
    if window.startup:
        return "Recording startup"
    if window.load:
        return "Once vLLM is ready, vprof will send it load, and record that"
    return "Once vLLM is ready and has load, steps will be recorded"


class _Session:
    def __init__(self, running: Running, summarize: Sequence[str]) -> None:
        self.running, self.summarize = running, summarize
        self.plan, self.job, self.signals, self.terminal = running.plan, running.job, running.signals, running.terminal
        self.capture = Capture(running, 1, self.plan.files, self.plan.window)
        self.summaries: list[subprocess.Popen[bytes]] = []
        self.ended_in_a_window = False  # so that window's log shows how

    def run(self) -> Outcome:
        try:
            with keeping(self.signals) if self.plan.keep or is_headless(self.plan.command) else nullcontext():
                self.capture.record()
                if self._is_kept():
                    return self._keep()
                self._let_requests_finish()
                status = self._status_once_ended()
        finally:
            self._end_the_command()
        files, failure = self.capture.files, self._finish(self.capture, status)
        if files.report.exists():
            return Outcome(files, failure)
        return Outcome(None, failure, files.log if status is not None else None)

    @property
    def _goes_on(self) -> bool:
        return self.job.running and not self.terminal.interrupts and not self.signals.heard("ending")

    def _is_kept(self) -> bool:
        """Another node is kept whenever its head may still need it, as the head's server would die with its workers.

        The head says so with its window. A data-parallel engine has a window of its own, and so is never told.
        """
        serves_a_head = is_headless(self.plan.command) and self.signals.heard("scheduler")
        return self._goes_on and (self.plan.keep or serves_a_head or bool(self.capture.heads_order.get("keep")))

    def _keep(self) -> Outcome:
        first_failure = self._finish_and_go_on(self.capture, None)
        has_recorded = self.plan.files.report.exists()
        while self._goes_on:
            self.summaries = [summary for summary in self.summaries if summary.poll() is None]
            if not self.summaries:
                self.terminal.remind(self._how_to_go_on())
            if self.signals.is_busy:
                self.job.output.end_the_start()
            number = self.signals.newest_to_open() if self.capture.follows else 0
            if number > self.capture.number and (order := self.signals.read(f"open-{number}")):
                has_recorded |= self._record_another(self._folder_for(order), Window(), None)
            elif not self.summaries and (request := Request.next(self.signals)):
                has_recorded |= self._record_another(request.folder, request.window, request)
            time.sleep(5 * POLL_S)
        if not self.terminal.interrupts:  # a script may have ended by itself, just after its window
            self.terminal.wait(math.inf, lambda: all(summary.poll() is not None for summary in self.summaries))
        return self._crash_while_kept() or Outcome(None, None if has_recorded else first_failure)

    def _how_to_go_on(self) -> str:
        if self.signals.is_deleted:
            return f"{self.plan.folder} was deleted, so no other window can be recorded. Ctrl-C stops the server."
        if self.capture.follows:
            return "This node keeps serving, and records whenever the head does. Ctrl-C stops it."
        again = f"{self.plan.program} --again {shlex.quote(str(self.signals.folder.resolve().parent))}"
        return f"The server keeps running; Ctrl-C stops it. To record another window, run in another terminal: {again}"

    def _folder_for(self, order: dict[str, str]) -> Path:
        """Named as the head's is. On a disk that both nodes share, it may be the head's."""
        folder = self.plan.folder.with_name(Path(order.get("name", self.plan.folder.name)).name)
        if CaptureFiles(folder, self.plan.files.host).log.exists() or folder.is_file():
            folder = next_folder(self.plan.folder)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _record_another(self, folder: Path, window: Window, request: Request | None) -> bool:
        """Whether it gave a report."""
        files = CaptureFiles(folder, self.plan.files.host)
        if request and not (folder.is_dir() and not any(folder.iterdir())):
            request.finish(f"The server cannot see that folder, as {folder}. In a container, name one that is mounted.")
            return False
        self.terminal.forget()
        self.terminal.listener = request.say if request else None
        self.terminal.say(f"Recording another window in {folder}")
        self.job.output.begin_log(files.log)
        cancelled = (lambda: request.is_cancelled) if request else bool
        self.capture = Capture(self.running, self.capture.number + 1, files, window, cancelled)
        self.capture.record()
        self._finish_and_go_on(self.capture, request)
        return files.report.exists()

    def _finish_and_go_on(self, capture: Capture, request: Request | None) -> str | None:
        """A summary has a process of its own, which gives its memory back and keeps no window waiting."""
        if self.plan.experts and capture.opened:
            self._wait_for_quiet("Counting experts until the requests in flight have finished")
        failure = self._finish(capture, self._status_once_ended())
        self.job.output.end_log()
        self.ended_in_a_window = not self.job.running
        self.terminal.listener = None
        has_a_report = capture.files.report.exists()
        if request and not has_a_report and self.job.running:
            capture.files.log.unlink(missing_ok=True)
        if failure:
            self.terminal.say(failure)
        if request:
            request.finish(failure)
        elif has_a_report and self.summarize and not self.terminal.interrupts:
            command = [*self.summarize, str(capture.files.folder), capture.files.host]
            self.summaries.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True))
        elif has_a_report:
            self.terminal.say(recorded_words(capture.files))
        return failure

    def _crash_while_kept(self) -> Outcome | None:
        """Between windows no log is written, so one is made of the last lines, if they show a crash."""
        status = self._status_once_ended()
        if status is None or not (status or self.job.output.shows_a_crash):
            return None
        files = self.capture.files
        if not self.ended_in_a_window:
            files = CaptureFiles(next_folder(self.plan.folder), files.host)
            files.folder.mkdir(parents=True)
            self.job.output.begin_log(files.log, with_recent=True)
        return Outcome(None, failure_of(files.log, status, self.plan.experts), files.log)

    def _finish(self, capture: Capture, status: int | None) -> str | None:
        """Writes its files. The result is what makes the recording a failure."""
        try:
            capture.write_files()
        except (VprofError, OSError) as error:
            return f"The recording in {capture.files.folder} could not be finished. {error}"
        failure = failure_of(capture.files.log, status, self.plan.experts)
        if not capture.files.report.exists():
            return f"Nothing was recorded. {failure or capture.why_empty()}"
        if failure and (capture.complete or capture.window.startup):
            self.terminal.say(failure)
            return None
        if capture.opened and not capture.complete and not capture.window.startup:
            self.terminal.say(
                "The recording ended before the head closed its window, so the report may hold fewer steps."
                if capture.follows
                else f"The recording ended early, so the report holds less than the {capture.window.length} asked for."
            )
        if self.plan.experts and not (capture.follows or capture.window.startup or capture.counted_experts):
            self.terminal.say("vLLM returned no routes, so no experts were counted. A dense model has none.")
        return failure or capture.error

    def _let_requests_finish(self) -> None:
        began = time.monotonic()
        self._wait_for_quiet("Letting the requests in flight finish")
        if self.signals.heard("nodes") and self._goes_on:
            self.terminal.wait(OTHER_NODES_S - (time.monotonic() - began), lambda: not self.job.running)

    def _wait_for_quiet(self, reason: str) -> None:
        extra_s = HEAD_FIRST_S * self.capture.follows
        began = busy_at = time.monotonic()
        while self._goes_on and time.monotonic() < min(busy_at + QUIET_S, began + IN_FLIGHT_S) + extra_s:
            if self.capture.is_cancelled():
                return
            if self.signals.is_busy:
                busy_at = time.monotonic()
            if busy_at > began + 1:
                self.terminal.remind(f"{reason}, for {IN_FLIGHT_S} s at most. Ctrl-C cuts that short.")
            time.sleep(POLL_S)

    def _status_once_ended(self) -> int | None:
        """None while the command lives. One that is on its way out gets the time to say why."""
        lost_nsys = self.capture.opened and not self.capture.stopped
        is_ending = self.signals.heard("ending") or lost_nsys or self.job.output.shows_a_crash
        if is_ending and not self.terminal.interrupts:
            self.terminal.wait(SHUTDOWN_S, lambda: not self.job.running)
        return self.job.status()

    def _end_the_command(self) -> None:
        self.signals.tell("ended")
        self.signals.withdraw("recording")
        for summary in self.summaries:
            summary.terminate()
        if self.job.running:
            self.terminal.say("Stopping the command.")
            self.job.output.end_log()  # what vLLM says as it is killed would read as a crash
            if self.running.nsys.run("shutdown", "--kill=sigterm"):
                self.terminal.wait(SHUTDOWN_S, lambda: self.job.wait_for_all(0.1))
        self.job.end_all(patience_s=5)


def recorded_words(files: CaptureFiles) -> str:
    return f"Recorded {files.folder}. Where vprof is installed, run `vprof summarize` on that folder."

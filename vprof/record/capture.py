"""One window of a running command: nsys starts and stops when the plug-in asks, and the capture's files are written."""

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vprof.errors import VprofError
from vprof.nsys.importer import import_stream
from vprof.record.client import Client
from vprof.record.command import RAY_REFUSAL, ROUTES_FLAG, option_value
from vprof.record.control import NsysControl
from vprof.record.description import expert_counts, write_description
from vprof.record.files import CaptureFiles
from vprof.record.gpu_clocks import GpuClocks
from vprof.record.load import Load
from vprof.record.plan import Plan
from vprof.record.processes import Job
from vprof.record.signals import Signals
from vprof.record.terminal import POLL_S, Terminal
from vprof.record.window import Window

SETTLE_S = 0.3  # the other ranks end a step a little after the one that returns its output
HEARD_S = 0.3  # a few of the plug-in's polls
IDLE_S = 5  # past --seconds, for a step in flight to end the window itself
HEAD_STARTUP_S = 30  # a node with no API server cannot see when the head's is ready
OTHER_NODES_S = 120  # for them to write their reports
NO_ADDRESS_S = 180  # after the engine is ready; an API server may warm up too
UVICORN_S = 3  # from the address to its "startup complete", which a quiet uvicorn never says
REMINDER_S = 60

_NO_ADDRESS = "--load needs a server, and this command's log names no address. If it is one, give it a --port."
_FILLS_MEMORY = (
    "This vLLM is about to fill the memory with its KV cache, to within about 1 GiB. On a DGX Spark that is the host's "
    "memory too, and nsys needs some of it, so the machine may freeze. Press Ctrl-C, and add "
    "--gpu-memory-utilization 0.85 to the command."
)
_NO_ROUTES = (
    f"--experts counts nothing here, as vLLM was started without {ROUTES_FLAG}. Add that inside your script, or pass "
    "enable_return_routed_experts=True to LLM(). vLLM has it from 0.14."
)


@dataclass(frozen=True)
class Running:
    """The command under nsys, and all that its windows share."""

    plan: Plan
    job: Job
    signals: Signals
    terminal: Terminal
    nsys: NsysControl


class Capture:
    def __init__(
        self, running: Running, number: int, files: CaptureFiles, window: Window, cancelled: Callable[[], bool] = bool
    ) -> None:
        self.running, self.signals, self.terminal = running, running.signals, running.terminal
        self.number, self.files, self.window = number, files, window
        self.is_cancelled = cancelled
        self.opened = self.complete = self.stopped = False
        self.counted_experts = False
        self.error: str | None = None  # of this window alone: the command may be well
        self._load: Load | None = None
        self._clocks = GpuClocks()
        self._experts_before = expert_counts(self.signals)

    def record(self) -> None:
        """Return when the window is over, for whatever reason."""
        if not self.window.load:
            self.signals.tell("labels")
        if self.window.startup:
            self._say_opened()
        elif self.number > 1 and not self.window.load and not self.follows:
            self._order()
        try:
            self._watch()
        finally:
            self._clocks.stop()
            if self._load and not self._load.is_done:
                self._load.client.cancel()
        self._stop()

    def write_files(self) -> None:
        report, stream = self.files.report, self.files.report.with_suffix(".qdstrm")
        if stream.exists() and not report.exists():
            import_stream(stream, str(stream), report, self.running.plan.nsys)
            stream.unlink()
        if not report.exists() or not self.signals.workers():
            return
        skipped = self.signals.read_all(f"skipped-{self.number}-")
        measured = {
            "gpus": self._clocks.gpus,
            "skipped_steps": [step for engine in skipped for step in engine],
            "client": self._load and self._load.results,
            "experts": expert_counts(self.signals, self._experts_before),
        }
        self.counted_experts = bool(measured["experts"])
        write_description(self.files.description, self.signals, measured)

    @property
    def follows(self) -> bool:
        """Whether it is another node's scheduler that sets the window."""
        return self.signals.heard("headless")

    @property
    def heads_order(self) -> dict[str, Any]:
        return (self.signals.read(f"stepping-{self.number}") if self.follows else None) or {}

    def why_empty(self) -> str:
        if self.error:
            return self.error
        if self.opened:
            return f"nsys wrote no report. {self.running.nsys.complaint} See {self.files.log}."
        interrupted = self.terminal.interrupts or self.is_cancelled()
        ended = "It was interrupted" if interrupted else "The command ended"
        if not self.signals.heard("ready") or self.signals.heard("broken"):
            return f"{ended} before vprof's plug-in saw a vLLM engine become ready. See {self.files.log}."
        if self.follows:
            return f"{ended} before the head began to record. It must run under `vprof record` too."
        if self.window.load:
            return f"{ended} before the recorded part of the load."
        first = self.window.skipped + 1
        return (
            f"{ended} before step {first}, where recording begins. Send more load{', or lower --skip' * (first > 1)}."
        )

    def _heard(self, signal: str) -> bool:
        return self.signals.heard(f"{signal}-{self.number}")

    def _order(self) -> None:
        about = {"number": self.number, "keep": self.running.plan.keep, "name": self.files.folder.name}
        self.signals.tell("labels")
        self.signals.tell("order", self.window.edges() | about)
        time.sleep(HEARD_S)

    def _say_opened(self) -> None:
        self.opened = True
        self.signals.tell("recording")
        self.signals.tell(f"opened-{self.number}")

    def _watch(self) -> None:
        job, nsys = self.running.job, self.running.nsys
        while job.running and not self.terminal.interrupts and not self.is_cancelled():
            if self.signals.heard("ray"):
                raise VprofError(RAY_REFUSAL)
            self._warn()
            if self.signals.is_busy:
                job.output.end_the_start()
            if self.follows and not self.opened:  # the head may have given up a window before it opened
                self.number = max(self.number, self.signals.newest_to_open())
            self.error = self._drive_the_load()
            self.complete = not self.error and self._is_full()
            if self.complete or self.error or self.signals.heard("ending"):
                return
            if self._heard("open") and not self.opened:
                if not nsys.run("start", *nsys.start_options(self.files)) and job.running:
                    self.error = f"nsys could not start recording. {nsys.complaint}"
                    return
                self._say_opened()
            if self._heard("stepping"):
                self._clocks.start()
            if not self.window.startup and not self.window.load:
                self._report_progress()
            time.sleep(POLL_S)

    def _warn(self) -> None:
        plan = self.running.plan
        if self.files == plan.files and self.signals.heard("fills-memory") and plan.is_on_a_spark:
            self.terminal.remind(_FILLS_MEMORY)
        if self.signals.heard("no-routes"):
            self.terminal.remind(_NO_ROUTES)

    def _drive_the_load(self) -> str | None:
        """Starts it once the server is up. The result is what went wrong with it."""
        output, command = self.running.job.output, self.running.plan.command
        if self._load:
            return self._load.error
        if not self.window.load or self.follows:
            return None
        if self._lacks_the_plugin():
            return "The plug-in is not at work in this vLLM, so --load cannot mark its steps."
        if not self.signals.heard("ready"):
            return None
        port, host = option_value(command, "--port"), option_value(command, "--host") or "127.0.0.1"
        address = output.address or (port and f"http://{f'[{host}]' if ':' in host else host}:{port}")
        if not address:
            is_overdue = output.server_ready or self.signals.is_busy or self.signals.since("ready") > NO_ADDRESS_S
            return _NO_ADDRESS if is_overdue else None
        self._load = Load(self.window, Client(address, command), self.terminal.say)
        self._load.start(self._order, lambda: self.opened)
        return None

    def _lacks_the_plugin(self) -> bool:
        is_up = self.running.job.output.server_ready
        return self.signals.heard("broken") or (is_up and not self.signals.heard("ready"))

    def _is_full(self) -> bool:
        if self._heard("close") or (self.follows and self.signals.newest_to_open() > self.number):
            return True
        if self._load:
            return self._load.is_done and not self._load.error
        seconds = (self.heads_order.get("seconds") if self.follows else self.window.seconds) or math.inf
        if self.window.startup:
            output = self.running.job.output
            is_up = output.server_ready or output.since_the_address() > UVICORN_S
            is_up = is_up or self.signals.since("headless") > HEAD_STARTUP_S
            return is_up or self.signals.since("opened-1") > (self.window.seconds or math.inf)
        return self.signals.since(f"stepping-{self.number}") > seconds + IDLE_S

    def _report_progress(self) -> None:
        if self._lacks_the_plugin():
            start = [*self.running.plan.control("start"), *self.running.nsys.start_options(self.files)]
            self.terminal.remind(
                "The plug-in is not at work in this vLLM, so steps cannot be counted. Under load, run "
                f"`{shlex.join(start)}`, wait a few seconds, and press Ctrl-C here."
            )
        elif self.follows:
            self.terminal.remind("Recording with the head." if self.opened else "Waiting for the head to record.")
        elif self._heard("stepping"):
            self.terminal.remind(f"Recording {self.window.length}. Keep the load up; Ctrl-C ends it early.", REMINDER_S)
        elif self.signals.heard("ready"):
            self.terminal.remind(
                f"Waiting for load: recording begins at step {self.window.skipped + 1}. "
                "Send requests once the server is up, or record with --load 1.",
                REMINDER_S,
            )

    def _stop(self) -> None:
        if self.running.job.running:
            if self.opened:
                self.terminal.say("Writing the report.")
                time.sleep(SETTLE_S)
            self.stopped = self.running.nsys.stop(self.files)  # also when it was the user who started nsys
        self.signals.tell(f"closed-{self.number}")
        self.signals.withdraw("recording")
        self.signals.withdraw("labels")
        if self._load and self.complete and self.signals.heard("nodes") and not self.terminal.interrupts:
            time.sleep(HEARD_S)
            load = self._load
            load.nudge()
            self.terminal.wait(OTHER_NODES_S, lambda: load.is_done)

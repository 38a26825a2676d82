"""Starts and stops the nsys that the command runs under."""

import contextlib
import shutil
import subprocess
import tempfile
import time

from vprof.record.files import CaptureFiles
from vprof.record.plan import NO_SAMPLING, Plan
from vprof.record.terminal import POLL_S, Terminal

INTERRUPTS_TO_GIVE_UP = 3


class NsysControl:
    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self.plan, self.terminal = plan, terminal
        self.complaint = ""  # its words if it failed last time
        self._has_stopped = False

    def start_options(self, files: CaptureFiles) -> list[str]:
        """After a session's first report, nsys goes back to its defaults for these."""
        return [*NO_SAMPLING, files.nsys_output]

    def stop(self, files: CaptureFiles) -> bool:
        """Whether it was recording. Its first report goes where the launch said, even if that window never opened."""
        if not self.run("stop"):
            return False
        is_misplaced, self._has_stopped = not self._has_stopped and files != self.plan.files, True
        for suffix in (".nsys-rep", ".qdstrm") if is_misplaced else ():
            with contextlib.suppress(FileNotFoundError):
                shutil.move(self.plan.files.report.with_suffix(suffix), files.report.with_suffix(suffix))
        return True

    def run(self, verb: str, *options: str) -> bool:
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
                if self.terminal.interrupts >= INTERRUPTS_TO_GIVE_UP:
                    process.kill()
                elif self.terminal.interrupts == INTERRUPTS_TO_GIVE_UP - 1:
                    self.terminal.remind("nsys is still at work. One more Ctrl-C gives up, and may lose the report.")
                time.sleep(POLL_S)
            if verb != "shutdown":
                output.seek(0)
                said = " ".join(output.read().decode(errors="replace").split())
                self.complaint = said[-300:] if process.returncode else ""
        return process.returncode == 0

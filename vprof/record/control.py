"""Starts and stops the nsys that the command runs under."""

import subprocess
import tempfile
import time

from vprof.record.plan import Plan
from vprof.record.terminal import POLL_S, Terminal

INTERRUPTS_TO_GIVE_UP = 3


class NsysControl:
    def __init__(self, plan: Plan, terminal: Terminal) -> None:
        self.plan, self.terminal = plan, terminal
        self.complaint = ""  # its words when it last failed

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
            if process.returncode and verb != "shutdown":
                output.seek(0)
                self.complaint = " ".join(output.read().decode(errors="replace").split())[-300:]
        return process.returncode == 0

import contextlib
import os
import sqlite3
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

VPROF = [sys.executable, "-c", "from vprof.cli.main import main; main()"]
STANDIN = [sys.executable, str(Path(__file__).with_name("standin.py"))]
PATIENCE_S = 120


class Recorder:
    """A running `vprof record` or record.sh, with a bare environment, in a folder of its own."""

    def __init__(self, command, folder, nsys):
        self.folder, self.nsys = folder, nsys
        folder.mkdir(exist_ok=True)
        self.said = folder / "terminal.txt"
        variables = {"PATH": os.defpath, "VPROF_NSYS": str(nsys), "VPROF_PYTHON": sys.executable, "COLUMNS": "500"}
        variables |= {"HOME": str(folder), "VPROF_CACHE": os.environ["VPROF_CACHE"]}
        with self.said.open("w") as terminal:
            self.process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=terminal, stderr=terminal, start_new_session=True
            )

    def wait_for(self, text):
        deadline = time.monotonic() + PATIENCE_S
        while text not in self.said.read_text():
            assert self.process.poll() is None and time.monotonic() < deadline, self.said.read_text()
            time.sleep(0.05)

    def finish(self, status=0):
        """What it printed, once it has ended with that status and left no process behind."""
        assert self.process.wait(PATIENCE_S) == status, self.said.read_text()
        assert not self.processes()
        return self.said.read_text()

    def processes(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"HOME={self.folder}".encode() in (process / "environ").read_bytes().split(b"\0"):
                    found.append(int(process.name))
        return found

    def ranges(self, output="out"):
        """Each process's finished ranges in the report, in order."""
        (report,) = (self.folder / output).glob("*.nsys-rep")
        export = self.folder / "check.sqlite"
        subprocess.run([self.nsys, "export", "-t", "sqlite", "-q", "true", "-o", export, report], check=True)
        found = defaultdict(list)
        with contextlib.closing(sqlite3.connect(export)) as database:
            for process, name in database.execute(
                "select globalTid >> 24, coalesce(text, value) from NVTX_EVENTS left join StringIds on id = textId "
                "where end is not null order by start"
            ):
                found[process].append(name)
        return list(found.values())


def numbers(processes, prefix):
    """The numbers after `prefix`, for each process that has any."""
    found = [
        [int(name.removeprefix(prefix).split()[0]) for name in names if name.startswith(prefix)] for names in processes
    ]
    return [each for each in found if each]

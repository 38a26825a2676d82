import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

VPROF = [sys.executable, "-c", "from vprof.cli.main import main; main()"]
STANDIN = [sys.executable, str(Path(__file__).with_name("standin.py"))]
PATIENCE_S = 240
STEP, SAMPLE, OUTPUT, RANK = (f"vprof/1 {kind}" for kind in ("step n=", "sample n=", "output n=", "rank rank="))


class Recorder:
    """A running `vprof record` or record.sh, with a bare environment, in a folder of its own."""

    def __init__(self, command, folder, nsys, inherited=None):
        self.folder, self.nsys, self.mark = folder, nsys, uuid.uuid4().hex
        folder.mkdir(exist_ok=True)
        self.said = folder / f"terminal-{self.mark}.txt"
        variables = {
            "PATH": f"{folder}/bin:{os.defpath}",
            "VPROF_NSYS": str(nsys),
            "VPROF_PYTHON": sys.executable,
            "COLUMNS": "500",
        }
        variables |= {"HOME": str(folder), "RECORDER": self.mark, "VPROF_CACHE": os.environ["VPROF_CACHE"]}
        variables |= inherited or {}
        with self.said.open("w") as terminal:
            self.process = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=terminal, stderr=terminal, start_new_session=True
            )

    def wait_for(self, text, times=1):
        deadline = time.monotonic() + PATIENCE_S
        while self.said.read_text().count(text) < times:
            assert self.process.poll() is None and time.monotonic() < deadline, self.said.read_text()
            time.sleep(0.05)

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def ask(self, tokens):
        """The tokens that the stand-in server gives for one request."""
        self.wait_for("Starting vLLM server")
        port = re.search(r"server on http://0.0.0.0:(\d+)", self.said.read_text())[1]
        body = json.dumps({"max_tokens": tokens}).encode()
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/v1/completions", body, PATIENCE_S) as reply:
            return reply.read().count(b'"text"')

    def description(self, output="out"):
        (path,) = (self.folder / output).glob("*.json")
        return json.loads(path.read_text())

    def finish(self, status=0):
        """What it printed, once it has ended with that status and left no process behind."""
        assert self.process.wait(PATIENCE_S) == status, self.said.read_text()
        assert not self.processes()
        said = self.said.read_text()
        # vLLM renames its processes, which can hide their environment, so those that it has logged are looked for too.
        assert not [pid for pid in set(re.findall(r" pid=(\d+)\)", said)) if is_running(pid)]
        return said

    def processes(self):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"RECORDER={self.mark}".encode() in (process / "environ").read_bytes().split(b"\0"):
                    found.append(int(process.name))
        return found

    def ranges(self, output="out"):
        """Each process's finished ranges in the report, in order."""
        (report,) = (self.folder / output).glob("*.nsys-rep")
        export = self.folder / f"check-{uuid.uuid4().hex}.sqlite"
        subprocess.run([self.nsys, "export", "-t", "sqlite", "-q", "true", "-o", export, report], check=True)
        found = defaultdict(list)
        with contextlib.closing(sqlite3.connect(export)) as database:
            for process, name in database.execute(
                "select globalTid >> 24, coalesce(text, value) from NVTX_EVENTS left join StringIds on id = textId "
                "where end is not null order by start"
            ):
                found[process].append(name)
        return list(found.values())


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError:
        return False


def numbers(processes, prefix):
    """The numbers after `prefix`, for each process that has any."""
    found = [
        [int(name.removeprefix(prefix).split()[0]) for name in names if name.startswith(prefix)] for names in processes
    ]
    return [each for each in found if each]


def assert_holds(processes, steps, ranks):
    for prefix in (STEP, SAMPLE, "kernel "):
        assert numbers(processes, prefix) == [list(steps)] * ranks


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path

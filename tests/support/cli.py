"""The command, run in this process or as its own."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

from vprof.cli.main import main

COMMAND = [sys.executable, "-m", "vprof"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        """stdout without its line breaks, which depend on the width."""
        return " ".join(self.out.split())


def vprof(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["vprof", *map(str, arguments)]),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())


def vprof_json(*arguments):
    outcome = vprof(*arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def vprof_process(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def finding_ids(summary):
    return [finding["id"] for finding in summary["findings"]]

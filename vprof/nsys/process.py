"""Runs one of NVIDIA's programs to its end, showing progress, and ends it if it hangs or vprof is stopped."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vprof.errors import VprofError
from vprof.progress import working

_PATIENCE_S = 120.0
_PATIENCE_S_PER_MB = 1.0  # nsys loads a report in silence before it writes anything
_POLL_S = 0.25
_PERCENT = re.compile(rb"(\d{1,3})%")
_running: set["subprocess.Popen[bytes]"] = set()


def run_watched(
    command: Sequence[str], message: str, report: Path, folder: Path, environment: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """The exit status and all that it printed. It runs in `folder`, and has hung if that stops growing in silence."""
    patience_s = _patience_s(report)
    with tempfile.TemporaryFile() as output, working(message) as task:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise VprofError(f"{command[0]} cannot be run: {error.strerror}.") from None
        _running.add(process)
        try:
            written, changed = (0, 0), time.monotonic()
            while (status := _wait(process)) is None:
                said = os.fstat(output.fileno()).st_size
                if percents := _PERCENT.findall(os.pread(output.fileno(), 200, max(said - 200, 0))):
                    task.detail = f"{int(percents[-1])}%"
                if (now_written := (said, _bytes_in(folder))) != written:
                    written, changed = now_written, time.monotonic()
                elif time.monotonic() - changed > patience_s:
                    raise VprofError(
                        f"{message}: nsys did nothing for {patience_s:.0f} s, so it was stopped. "
                        "Try another nsys with --nsys, or wait longer by setting VPROF_NSYS_TIMEOUT to more seconds."
                    )
        finally:
            _running.discard(process)
            _kill(process)
            process.wait()
        output.seek(0)
        return status, output.read().decode(errors="replace")


def stop_all() -> None:
    """Ctrl-C reaches only the main thread, and exports run on others."""
    for process in list(_running):
        _kill(process)


def _patience_s(report: Path) -> float:
    try:
        return float(
            os.environ.get("VPROF_NSYS_TIMEOUT") or _PATIENCE_S + _PATIENCE_S_PER_MB * report.stat().st_size / 1e6
        )
    except ValueError:
        raise VprofError("VPROF_NSYS_TIMEOUT must be a number of seconds.") from None


def _wait(process: "subprocess.Popen[bytes]") -> int | None:
    try:
        return process.wait(_POLL_S)
    except subprocess.TimeoutExpired:
        return None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total

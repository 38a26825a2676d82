"""`nsys export`: a report to SQLite."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.find import INSTALL_HINT
from vprof.nsys.process import run_watched

REPORT_MAGIC = b"NVIDIA Tegra Profiler Report "
STREAM_MAGIC = b"U3w[END]NVIDIA Nsight Systems Stream"
_TRAILER = b"U3w[END]"
_NEARLY_FULL_BYTES = 1 << 20
_TOO_NEW = re.compile(r"newer than your current|missing required fields|ProtobufParseException")
_UNKNOWN_OPTION = re.compile(r"unrecogni[sz]ed option", re.IGNORECASE)


def export_command(label: str) -> str:
    return f"nsys export --type sqlite --include-json true {shlex.quote(label)}"


def check_report(report: Path, label: str) -> None:
    """Refuse a report whose end is wrong, which nsys only calls a magic number mismatch."""
    with report.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 64, 0))
        tail = file.read()
    if extra := len(tail) - len(tail.rstrip()) if tail.rstrip().endswith(_TRAILER) else 0:
        raise VprofError(
            f"{label}: a newline was added after the end of the report, as an editor or a text upload does, so nsys "
            f"cannot read it. Remove it:\n  head -c {size - extra} {shlex.quote(label)} > fixed.nsys-rep"
        )


def export_sqlite(report: Path, label: str, output: Path, nsys: Path | None, tables: Sequence[str] = ()) -> None:
    """Write `output`, with only `tables` if any are named. After an error it may be partial: discard it."""
    check_report(report, label)
    if nsys is None:
        raise VprofError(
            f"{label}: only nsys can read a report, and none was found. {INSTALL_HINT} "
            f"Or run this on the capturing machine and give vprof the .sqlite file: {export_command(label)}"
        )
    command = [str(nsys), "export", "--type", "sqlite", "--force-overwrite", "true", "--output", str(output)]
    only = ["--tables", ",".join(f"^{table}$" for table in tables)] if tables else []
    # Without --include-json NCCL's message sizes are dropped, but older versions lack it, or both options.
    for optional in (["--include-json", "true", *only], only, []):
        status, said = run_watched(
            [*command, *optional, str(report)], f"Exporting {label} with nsys", report, output.parent
        )
        if status == 0 or not _UNKNOWN_OPTION.search(said):
            break
    if status != 0 or not output.exists():
        raise VprofError(f"{label}: {explain_failure(status, said, label, output.parent)}")


def explain_failure(status: int, said: str, label: str, folder: Path) -> str:
    if shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES or "disk is full" in said:
        return (
            f"the disk that holds {folder} filled up during the export. "
            "Make room, or set VPROF_CACHE and TMPDIR to folders on another disk."
        )
    if _TOO_NEW.search(said):
        return (
            f"the report is from a newer nsys than the one installed here. {INSTALL_HINT} "
            f"Or run this on the capturing machine: {export_command(label)}"
        )
    if "magic number mismatch" in said or "Cannot read from stream" in said:
        return "the report is cut short. Copy it again, or let nsys finish writing it before it is stopped."
    last_words = next((line for line in reversed(said.splitlines()) if re.search("[a-z]{3}", line)), "no message")
    last_words = last_words.rpartition("Exportation error: ")[2][:300]
    if "decompression failed" in said:
        return f"the report is damaged (nsys: {last_words}). Copy or record it again."
    return f"nsys could not export the report (exit status {status}: {last_words}). It may be damaged."

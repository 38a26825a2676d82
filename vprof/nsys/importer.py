"""A .qdstrm, which nsys leaves when it finds no importer, into a report."""

import re
import subprocess
from pathlib import Path

from vprof.errors import VprofError
from vprof.nsys.find import find_nsys
from vprof.nsys.probe import nsys_version, release
from vprof.scratch import Scratch

_HEADER = re.compile(rb"U3w\[END\]NVIDIA Nsight Systems Stream (\d+(?:\.\d+)+)")
_BESIDE_NSYS = ("host-linux-*/QdstrmImporter", "linux-desktop-*/QdstrmImporter")
_USUAL_PLACES = (
    "opt/nvidia/nsight-systems*/*/host-linux-*/QdstrmImporter",
    "usr/local/cuda*/nsight-systems*/host-linux-*/QdstrmImporter",
    "usr/lib/nsight-systems/host-linux-*/QdstrmImporter",
    "opt/nvidia/nsight-compute/*/host/linux-desktop-*/QdstrmImporter",
)
_TIMEOUT_S = 3600


def import_stream(qdstrm: Path, label: str, output: Path, nsys: Path | None) -> None:
    """Write the report to `output`, whole or not at all. Only an importer of the stream's own release can."""
    with qdstrm.open("rb") as file:
        header = _HEADER.match(file.read(100))
    if not header:
        raise VprofError(f"{label}: this .qdstrm does not say which nsys wrote it, so it is damaged. Record again.")
    version = header[1].decode()
    importer = find_importer(version, find_nsys(nsys))
    if not importer:
        raise VprofError(
            f"{label}: only the QdstrmImporter of Nsight Systems {version} converts this .qdstrm, and none was found. "
            "Install that version in full (not the CLI alone) and name its nsys with --nsys PATH."
        )
    with Scratch(output.parent, hidden=True) as folder:
        # The importer goes by extensions, and leaves a report behind even when it fails.
        stream, report = folder / "stream.qdstrm", folder / "report.nsys-rep"
        stream.symlink_to(qdstrm.absolute())
        try:
            done = subprocess.run(
                [importer, "-i", stream, "-o", report],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise VprofError(f"{label}: {importer} could not convert it: {error}") from error
        if done.returncode or not report.exists():
            said = " ".join((done.stderr or done.stdout).replace(str(stream), label).split())[-300:]
            raise VprofError(
                f"{label}: {importer} could not convert it ({said or f'exit status {done.returncode}'}). "
                "A stream is cut short when nsys is killed: record again with `vprof record`."
            )
        report.replace(output)


def find_importer(version: str, nsys: Path | None) -> Path | None:
    """An importer of that release, else one whose release cannot be told."""
    found = [path for pattern in _BESIDE_NSYS for path in nsys.resolve().parent.parent.glob(pattern)] if nsys else []
    found += [path for pattern in _USUAL_PLACES for path in Path("/").glob(pattern)]
    unknown = None
    for importer in found:
        # The importer's own --version is a build number, so ask the nsys that it was installed with.
        own = next(filter(None, map(nsys_version, importer.parent.parent.glob("target-linux-*/nsys"))), None)
        if own is None:
            unknown = unknown or importer
        elif release(own) == release(version):
            return importer
    return unknown

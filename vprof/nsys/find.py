"""Where nsys is."""

import os
import re
import shutil
from pathlib import Path

from vprof.errors import VprofError

INSTALL_HINT = (
    "Install Nsight Systems from https://developer.nvidia.com/nsight-systems (it needs no GPU), "
    "or name it with --nsys PATH or VPROF_NSYS."
)
_USUAL_PLACES = (
    "opt/nvidia/nsight-systems/*/bin/nsys",
    "opt/nvidia/nsight-systems-cli/*/bin/nsys",
    "usr/local/cuda*/bin/nsys",
    "opt/nvidia/nsight-compute/*/host/target-linux-*/nsys",
)
_IN_CONDA = "nsight-compute*/host/target-linux-*/nsys"


def find_nsys(chosen: Path | None = None) -> Path | None:
    """The nsys that the user chose, else the one on PATH, else the newest in the usual folders."""
    if named := chosen or os.environ.get("VPROF_NSYS"):
        if program := shutil.which(named):
            return Path(program).absolute()
        raise VprofError(f"{named} (from {'--nsys' if chosen else 'VPROF_NSYS'}) is not a program that can be run.")
    if program := shutil.which("nsys"):
        return Path(program).absolute()
    found = [path for pattern in _USUAL_PLACES for path in Path("/").glob(pattern)]
    if conda := os.environ.get("CONDA_PREFIX"):
        found += Path(conda).glob(_IN_CONDA)
    return max(found, key=_version_in_path, default=None)


def _version_in_path(path: Path) -> list[int]:
    version = re.search(r"20\d\d(\.\d+)+", str(path))
    return [int(part) for part in version.group().split(".")] if version else []

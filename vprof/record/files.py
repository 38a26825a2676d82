"""The files of one capture, and the folders that hold them."""

import itertools
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from vprof.errors import VprofError


@dataclass(frozen=True)
class CaptureFiles:
    folder: Path
    host: str  # their name, so that several nodes' files can share a folder

    @property
    def report(self) -> Path:
        return self.folder / f"{self.host}.nsys-rep"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.host}.log"

    @property
    def description(self) -> Path:
        return self.folder / f"{self.host}.json"

    @property
    def export(self) -> Path:
        return self.folder / f"{self.host}.sqlite"

    @property
    def signals(self) -> Path:
        return self.folder / f".{self.host}-signals"

    @property
    def nsys_output(self) -> str:
        return f"--output={str(self.report).replace('%', '%%')}"


def host_name() -> str:
    return re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0]) or "host"


def make_new_folder(folder: Path) -> None:
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise VprofError(f"{folder} exists already, and vprof never writes over it. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VprofError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise VprofError(f"Cannot write in the folder {folder}.")


def next_folder(first: Path) -> Path:
    """NAME-2, NAME-3 and so on: the first that is free."""
    numbered = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
    return next(folder for folder in numbered if not os.path.lexists(folder))

"""A temporary folder that does not outlast a killed vprof: the next one made in the same place clears it away.

Its maker holds a lock on it, and the system drops that lock however the maker ends. So a folder with one of these
names and no lock has been abandoned.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "vprof-scratch-"


class Scratch:
    """It is removed at the end of its `with`, or else with this object."""

    def __init__(self, parent: Path | None = None, hidden: bool = False) -> None:
        parent, prefix = parent or Path(tempfile.gettempdir()), "." * hidden + _PREFIX
        for folder in parent.glob(f"{prefix}*"):
            with contextlib.suppress(OSError), _opened(folder) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
        self.path, descriptor = _locked_folder(parent, prefix)
        self._remove = weakref.finalize(self, _remove, self.path, descriptor)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _locked_folder(parent: Path, prefix: str) -> tuple[Path, int]:
    """Another vprof may clear a new folder away before it is locked, and then it is made again."""
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with contextlib.suppress(FileNotFoundError), _opened(folder) as descriptor:
            # NFS cannot lock a folder for one holder. Nobody else can then either, so nobody clears it.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                return folder, os.dup(descriptor)


def _remove(folder: Path, descriptor: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)

"""An output file or folder, written whole or not at all, and never over an input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vprof.errors import VprofError
from vprof.scratch import Scratch


@contextmanager
def whole_output(path: Path, inputs: Iterable[Path], folder: bool = False) -> Iterator[Path]:
    """Yields where to write. A file replaces an older one; a folder must be new or empty."""
    try:
        if path.exists():
            if any(source.exists() and path.samefile(source) for source in inputs):
                raise VprofError(f"{path}: is an input, and is never written over. Choose another output.")
            if not (path.is_dir() and not any(path.iterdir()) if folder else path.is_file()):
                wanted = "an empty folder" if folder else "a file"
                raise VprofError(f"{path}: is there already, and is not {wanted}. Choose another output.")
        target = path.resolve()
        with Scratch(target.parent, hidden=True) as beside:
            draft = beside / target.name
            if folder:
                draft.mkdir()
            yield draft
            draft.replace(target)
    except OSError as error:
        raise VprofError(f"{path}: cannot be written: {error.strerror or error}.") from None

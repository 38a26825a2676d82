"""One input file, gzipped or not, opened read-only."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from vprof.errors import VprofError

HEAD_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class Source:
    path: Path
    label: str  # the name that the user gave, for messages

    @classmethod
    def at(cls, path: str | Path) -> "Source":
        return cls(Path(path).absolute(), str(path))

    def error(self, cause: str) -> VprofError:
        return VprofError(f"{self.label}: {cause}")

    @contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                gzipped = file.peek(2)[:2] == _GZIP_MAGIC
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file) if gzipped else file)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self.error(f"the gzip file is cut short or damaged ({error}). Copy it again.") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from None

    @contextmanager
    def open_text(self) -> Iterator[TextIO]:
        """Universal newlines, so CRLF and a progress bar's carriage returns end lines too."""
        with self.open_bytes() as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace")

    def head(self) -> bytes:
        """The first bytes, by which a file's kind is told."""
        with self.open_bytes() as file:
            return file.read(HEAD_BYTES)

    def read_bytes(self, limit: int, what: str) -> bytes:
        with self.open_bytes() as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise self.error(f"is over the limit of {limit >> 20:,} MB for {what}.")
        return data

    def read_text(self, limit: int, what: str) -> str:
        return self.read_bytes(limit, what).decode("utf-8-sig", errors="replace")

"""vprof's own exports: a SQLite file, or a folder of Parquet files, with the same tables."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from vprof.intervals import Array
from vprof.readers.source import Source
from vprof.readers.sqlite import Database, open_database, quoted
from vprof.readers.store import StoreWriter
from vprof.tables.capture import Capture
from vprof.tables.documents import DOCUMENT_TABLES, Documents
from vprof.tables.events import TABLES, OpKind
from vprof.tables.startup_trace import StartupTrace

FORMAT_VERSION = 1
HEADER_TABLE = "vprof_export"
PARQUET_MAGIC = b"PAR1"
_EVENT_TABLES = {"kernels": "ops", "graphs": "ops", "memcpys": "ops", "api_calls": "calls", "nvtx": "ranges"}
_TEXTS = ("name", "payload")


class Export:
    """`source` is the SQLite file, or the folder's vprof_export.parquet."""

    def __init__(self, source: Source, database: Database | None) -> None:
        self._source, self._database = source, database
        header = self._small(HEADER_TABLE).iloc[0]
        if header["format_version"] > FORMAT_VERSION:
            raise source.error(f"was exported by a newer vprof, in format {header['format_version']}. Upgrade vprof.")
        self._tables = json.loads(header["tables"])
        if missing := [name for name in self._tables if not self._has(name)]:
            raise source.error(f"the export has lost its table '{missing[0]}'. Copy or export it again.")
        self._captures = self._small("captures") if "captures" in self._tables else pd.DataFrame()

    @property
    def capture_count(self) -> int:
        return len(self._captures)

    def documents(self) -> Documents:
        return Documents.from_frames({name: self._small(name) for name in DOCUMENT_TABLES if name in self._tables})

    def startup_trace(self, index: int) -> StartupTrace | None:
        return msgspec.json.decode(self._captures["startup_trace"].iloc[index], type=StartupTrace | None)

    def read_capture(self, index: int, store: StoreWriter) -> Capture:
        about = self._captures.iloc[index]
        processes = self._small("processes").astype({"process": int}).set_index("process")
        processes = processes[processes["capture"] == index]
        for name in _EVENT_TABLES if len(processes) else ():
            for piece in self._pieces(name, processes.index):
                self._append(name, piece, processes, int(about["shift_ns"]), store)
        known = {(row["pid"], row["device"]): row for row in _records(processes)}
        described = ("gpu", "name", "claimed_rank", "claimed_world")
        return Capture(
            str(about["profiler"]),
            str(about["host"]),
            int(about["utc_origin_ns"]) or None,
            str(about["command"]),
            bool(about["stacks"]),
            bool(about["simulated"]),
            tuple(json.loads(about["warnings"])),
            tuple(
                dataclasses.replace(
                    process,
                    **{
                        key: value
                        for key, value in known.get((process.pid, process.device), {}).items()
                        if key in described
                    },
                )
                for process in store.processes()
            ),
        )

    def _append(self, name: str, piece: pa.Table, processes: pd.DataFrame, shift_ns: int, store: StoreWriter) -> None:
        table = _EVENT_TABLES[name]
        columns: dict[str, Any] = {key: piece[key].to_numpy() for key in piece.column_names if key not in _TEXTS}
        columns |= {key: columns[key] - shift_ns for key in ("start_ns", "end_ns")}
        columns |= {key: _codes(piece[key], store, key == "payload") for key in _TEXTS if key in piece.column_names}
        columns["kind"] = OpKind.GRAPH if name == "graphs" else OpKind.KERNEL
        if name == "memcpys":
            columns["kind"] = np.where(columns["name"] == store.codes(["Memset"]), OpKind.SET, OpKind.COPY)
        row = processes.index.get_indexer(columns["process"])
        store.append(
            table,
            processes["pid"].to_numpy(int)[row],
            processes["device"].to_numpy(int)[row] if table == "ops" else None,
            columns,
        )

    def _pieces(self, name: str, processes: Sequence[int]) -> Iterator[pa.Table]:
        wanted = ["process", *TABLES[_EVENT_TABLES[name]]]
        if self._database:
            present = [key for key in wanted if key in self._database.columns(name)]
            casts = {
                key: f"IFNULL({quoted(key)}, '')" if key in _TEXTS else f"IFNULL(CAST({quoted(key)} AS INTEGER), 0)"
                for key in present
            }
            yield from self._database.pieces(name, casts, f"process IN ({', '.join(map(str, processes))})")
            return
        from pyarrow import compute, parquet

        with parquet.ParquetFile(
            self._source.path.with_name(f"{name}.parquet"), page_checksum_verification=True
        ) as file:
            for batch in file.iter_batches(200_000, columns=[key for key in wanted if key in file.schema_arrow.names]):
                if len(
                    rows := batch.filter(compute.is_in(batch["process"], pa.array(processes, batch["process"].type)))
                ):
                    yield pa.Table.from_batches([rows])

    def _has(self, name: str) -> bool:
        return (
            name in self._database.tables if self._database else self._source.path.with_name(f"{name}.parquet").exists()
        )

    def _small(self, name: str) -> pd.DataFrame:
        if self._database:
            return pd.read_sql(f"SELECT * FROM {quoted(name)}", self._database.connection)
        return pd.read_parquet(self._source.path.with_name(f"{name}.parquet"), page_checksum_verification=True)


@contextmanager
def open_export(source: Source) -> Iterator[Export]:
    with ExitStack() as stack:
        database = (
            None
            if source.head().startswith(PARQUET_MAGIC)
            else stack.enter_context(open_database(source.path, source.label))
        )
        try:
            yield Export(source, database)
        except (LookupError, ValueError, TypeError, pa.ArrowException, pd.errors.DatabaseError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # the disk's own fault, and not the file's
                raise
            raise source.error(
                f"the export is damaged or was edited ({error!s:.200}). Copy or export it again."
            ) from None


def _codes(texts: pa.ChunkedArray, store: StoreWriter, optional: bool) -> Array:
    encoded = texts.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
    distinct = encoded.dictionary.to_pylist()
    return np.where([optional and not text for text in distinct], -1, store.codes(distinct))[encoded.indices.to_numpy()]


def _records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    frame = frame.astype({"claimed_rank": "Int64", "claimed_world": "Int64"}).astype(object)
    return frame.where(frame.notna(), None).to_dict("records")

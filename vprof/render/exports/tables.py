"""A run's tables as SQLite or Parquet, and SQL over them."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pandas as pd
import pyarrow as pa
import sqlite_utils

from vprof import __version__
from vprof.errors import VprofError
from vprof.pipeline.frames import Piece
from vprof.readers.export import FORMAT_VERSION, HEADER_TABLE
from vprof.readers.sqlite import quoted

_INDEXED = (("rank", "start_ns"), ("name",), ("step",))
_BATCH_ROWS = 100_000


def write_sqlite(pieces: Iterable[Piece], path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as connection:
            # The file takes its name only once it is whole, so it needs no journal.
            connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            database = _fill(connection, _with_header(pieces))
            for table in database.tables:
                for columns in _INDEXED:
                    if {"start_ns", *columns} <= set(table.columns_dict):
                        table.create_index(columns)
    except sqlite3.OperationalError as error:
        raise OSError(None, str(error)) from None


def write_parquet(pieces: Iterable[Piece], folder: Path) -> None:
    from pyarrow import parquet

    with ExitStack() as stack:
        writers: dict[str, parquet.ParquetWriter] = {}
        for name, frame in _with_header(pieces):
            table = _arrow(frame)
            if name not in writers:
                writer = parquet.ParquetWriter(
                    folder / f"{name}.parquet", table.schema, compression="zstd", write_page_checksum=True
                )
                writers[name] = stack.enter_context(writer)
            writers[name].write_table(table.cast(writers[name].schema))


def query(pieces: Iterable[Piece], sql: str, parameters: Iterable[object], tables: Iterable[str]) -> pd.DataFrame:
    with closing(sqlite3.connect(":memory:")) as connection:
        _fill(connection, pieces)
        connection.execute("PRAGMA query_only = ON")
        try:
            cursor = connection.execute(sql, list(parameters))
            return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description or ()])
        except (sqlite3.Error, sqlite3.Warning) as error:
            raise VprofError(f"the query failed: {error}. The tables are {', '.join(tables)}.") from None


def _with_header(pieces: Iterable[Piece]) -> Iterator[Piece]:
    names = set()
    for name, frame in pieces:
        names.add(name)
        yield name, frame
    header = {"format_version": FORMAT_VERSION, "vprof_version": __version__, "tables": json.dumps(sorted(names))}
    yield HEADER_TABLE, pd.DataFrame([header])


def _fill(connection: sqlite3.Connection, pieces: Iterable[Piece]) -> sqlite_utils.Database:
    database = sqlite_utils.Database(connection)
    for name, frame in pieces:
        table = _arrow(frame)
        types = {
            field.name: float if pa.types.is_floating(field.type) else str if field.type == pa.string() else int
            for field in table.schema
        }
        database.create_table(name, types, if_not_exists=True)
        # Straight to the driver: sqlite-utils takes a dict for each row, which is many times slower.
        insert = f"INSERT INTO {quoted(name)} VALUES ({', '.join('?' * len(types))})"
        with connection:
            connection.execute("SAVEPOINT piece")
            for batch in table.to_batches(_BATCH_ROWS):
                connection.executemany(insert, zip(*map(_values, batch.columns), strict=True))
            connection.execute("RELEASE piece")
    return database


def _values(column: pa.Array) -> list[object]:
    return column.to_pylist() if column.null_count else column.to_numpy(zero_copy_only=False).tolist()


def _arrow(frame: pd.DataFrame) -> pa.Table:
    """With every kind of text as plain strings, so that all the pieces of a table agree."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    fields = [
        (field.name, field.type if any(test(field.type) for test in numeric) else pa.string()) for field in table.schema
    ]
    return table.cast(pa.schema(fields))

"""A run's tables as SQLite or Parquet, and SQL over them."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import sqlite_utils
from pyarrow import compute

from vprof import __version__
from vprof.errors import VprofError
from vprof.readers.sqlite import quoted
from vprof.tables.export_format import FORMAT_VERSION, HEADER_TABLE, SCHEMAS, UNKNOWN, Piece, rows_frame

# None on names: it would hold each long name once more, and double the file.
_INDEXED = (("rank", "start_ns"), ("step",), ("input", "line"))
_BATCH_ROWS = 100_000

Batch = tuple[str, pa.Table]


def write_sqlite(pieces: Iterable[Piece], path: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as connection:
            # The file takes its name only once it is whole, so it needs no journal.
            connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            for table in _fill(connection, _in_format(pieces)).tables:
                for columns in _INDEXED:
                    if set(columns) <= set(table.columns_dict):
                        table.create_index(columns)
    except sqlite3.OperationalError as error:
        raise OSError(None, str(error)) from None


def write_parquet(pieces: Iterable[Piece], folder: Path) -> None:
    from pyarrow import parquet

    with ExitStack() as stack:
        writers: dict[str, parquet.ParquetWriter] = {}
        for name, table in _in_format(pieces):
            if name not in writers:
                writer = parquet.ParquetWriter(
                    folder / f"{name}.parquet", table.schema, compression="zstd", write_page_checksum=True
                )
                writers[name] = stack.enter_context(writer)
            if len(table):
                writers[name].write_table(table)


def query(
    pieces: Iterable[Piece], sql: str, parameters: Iterable[object], tables: Iterable[str]
) -> tuple[list[str], list[Any]]:
    """The names of the columns, and the rows."""
    with closing(sqlite3.connect(":memory:")) as connection:
        _fill(connection, (batch for name, frame in pieces for batch in _batches(name, frame)))
        connection.execute("PRAGMA query_only = ON")
        # A query must open no file, and both ATTACH and VACUUM INTO ask to attach one.
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action == sqlite3.SQLITE_ATTACH))
        try:
            cursor = connection.execute(sql, list(parameters))
            return [column[0] for column in cursor.description or ()], cursor.fetchall()
        except (sqlite3.Error, sqlite3.Warning) as error:
            raise VprofError(f"the query failed: {error}. The tables are {', '.join(tables)}.") from None


def _in_format(pieces: Iterable[Piece]) -> Iterator[Batch]:
    """The format's columns and no others, then the header. A topic's table that the format does not name is whole."""
    row_counts: Counter[str] = Counter()
    for name, frame in pieces:
        row_counts[name] += len(frame)
        yield from _batches(name, frame[SCHEMAS[name].names] if name in SCHEMAS else frame)
    header = [(FORMAT_VERSION, __version__, name, count) for name, count in row_counts.items()]
    yield from _batches(HEADER_TABLE, rows_frame(HEADER_TABLE, header))


def _batches(name: str, frame: pd.DataFrame) -> Iterator[Batch]:
    """One at least. They are small because each row spells out a name that the frame holds once."""
    known = SCHEMAS.get(name, pa.schema([]))
    for low in range(0, max(len(frame), 1), _BATCH_ROWS):
        columns = {}
        for key, values in frame.iloc[low : low + _BATCH_ROWS].items():
            column = pa.array(values, from_pandas=True)
            column = column.cast(known.field(key).type if key in known.names else _stored_type(values))
            if (unknown := "" if column.type == pa.string() else UNKNOWN.get(key)) is not None:
                column = compute.if_else(compute.equal(column, unknown), None, column)
            columns[key] = column
        yield name, pa.table(columns)


def _stored_type(values: pd.Series) -> pa.DataType:
    """The one of an export's four types that holds these values."""
    if pd.api.types.is_bool_dtype(values):
        return pa.bool_()
    if pd.api.types.is_integer_dtype(values):
        return pa.int64()
    return pa.float64() if pd.api.types.is_float_dtype(values) else pa.string()


def _fill(connection: sqlite3.Connection, batches: Iterable[Batch]) -> sqlite_utils.Database:
    database = sqlite_utils.Database(connection)
    for name, table in batches:
        types = {field.name: {pa.float64(): float, pa.string(): str}.get(field.type, int) for field in table.schema}
        database.create_table(name, types, if_not_exists=True)
        # Straight to the driver: sqlite-utils takes a dict for each row, which is many times slower.
        insert = f"INSERT INTO {quoted(name)} VALUES ({', '.join('?' * len(types))})"
        with connection:
            connection.executemany(insert, zip(*map(_values, table.columns), strict=True))
    return database


def _values(column: pa.ChunkedArray) -> list[object]:
    return column.to_pandas(integer_object_nulls=True).to_numpy(object, na_value=None).tolist()

"""Tables longer than the SQLite driver's first batch, from which it types the columns."""

import sqlite3
from contextlib import closing

import pytest

import vprof
from tests.support.cli import vprof as command

ROWS = 230_000


@pytest.mark.parametrize("exported", [False, True])
def test_values_that_first_appear_late_are_read(tmp_path, exported):
    with closing(sqlite3.connect(path := tmp_path / "nsys.sqlite")) as database, database:
        database.execute("CREATE TABLE NVTX_EVENTS (start, end, text, globalTid)")
        rows = [(row, None, None, 1) if row % 50_000 < 49_999 else (row, row + 7, "läte", 1) for row in range(ROWS)]
        database.executemany("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?)", rows)
    if exported:
        source, path = path, tmp_path / "vprof.sqlite"
        assert command("export", source, "-o", path, "--format", "sqlite").status == 0
    ranges = vprof.load(path).nvtx
    lengths = (ranges["end_ns"] - ranges["start_ns"]).groupby(ranges["name"], observed=True)
    assert lengths.agg(["size", "sum"]).T.to_dict("list") == {"": [ROWS - 4, 0], "läte": [4, 28]}

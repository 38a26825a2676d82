"""The two exports beside this file are never made again: every release must open them as they are."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.exports.inputs import export
from tests.support.cli import vprof, vprof_json
from vprof.api import loaded_run
from vprof.catalog.log_lines import WORDINGS
from vprof.tables.events import OPS
from vprof.tables.export_format import HEADER_TABLE, REQUIRED_COLUMNS, SCHEMAS

HERE = Path(__file__).parent
SQLITE, PARQUET = HERE / "format-1.sqlite", HERE / "format-1.parquet"


def sql(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


def columns(path):
    return set(sql(path, "SELECT t.name, c.name, c.type FROM sqlite_master t, pragma_table_info(t.name) c"))


def test_format_1_opens_with_its_figures(form):
    path = HERE / f"format-1.{form}"
    summary = vprof_json("summarize", path)
    decode = summary["phases"]["decode"]
    assert summary["simulated"]
    assert [(rank["host"], rank["kernels"], rank["kernel_ns"]) for rank in summary["ranks"]] == [
        ("node-0", 68, 341_906),
        ("node-1", 68, 401_503),
    ]
    # As the simulator planted them.
    assert (decode["steps"], decode["tokens_per_s"]) == (6, pytest.approx(5393.73, abs=0.01))
    assert decode["budget_ms"]["comm_wait"] == pytest.approx(0.0015155)
    assert decode["budget_ms"]["graph"] == pytest.approx(0.2937823)
    logged, traced = sorted(summary["starts"], key=lambda start: -start["total_s"])
    assert (logged["total_s"], logged["logged_s"]["weights"], traced["phases_s"]["weights"]) == (52, 30, 15)
    assert summary["serving"]["by_batch"][0]["tokens_per_s_per_request"] == pytest.approx(12.9)
    assert summary["moe"]["experts"]["max_over_mean"] == pytest.approx(8 / 4.5)
    assert summary["benchmarks"][0]["tokens_per_s_per_request"] == 40
    documents = loaded_run(path).documents
    assert documents.models[0].tensors["bytes"].sum() == 3 * 64
    assert documents.kernel_tables[0].kernels["total_ns"].tolist() == [1_500_000, 500_000]
    assert documents.links[0].sizes["time_us"].tolist() == [20]


def test_it_holds_rows_in_every_table_and_no_path():
    counts = dict(sql(SQLITE, f"SELECT table_name, row_count FROM {HEADER_TABLE}"))
    assert len(counts) == 24 and all(counts.values())
    assert {file.stem for file in PARQUET.iterdir()} == {*counts, HEADER_TABLE}
    parquet_text = "".join(pd.read_parquet(file).to_csv() for file in PARQUET.iterdir())
    for text in (SQLITE.read_bytes().decode("latin-1"), parquet_text):
        assert not re.search(r"/(tmp|home|root|work|opt|usr)/", text)


def test_a_new_export_has_every_column_of_format_1_with_its_type(tmp_path):
    again = export(tmp_path / "again.sqlite", PARQUET)
    assert columns(SQLITE) <= columns(again)
    query = f"SELECT {', '.join(REQUIRED_COLUMNS['kernels'])} FROM kernels"
    assert sql(again, query) == sql(SQLITE, "SELECT * FROM kernels")
    assert ("idx_kernels_rank_start_ns",) in sql(again, "SELECT name FROM sqlite_master WHERE type = 'index'")


def test_only_the_columns_of_format_1_are_required():
    required = {(table, name) for table, names in REQUIRED_COLUMNS.items() for name in names}
    assert required == {(table, name) for table, name, _ in columns(SQLITE)}, "a new column belongs in _ADDED"


def test_it_opens_alike_once_every_table_has_another_column(form, monkeypatch):
    path = HERE / f"format-1.{form}"
    expected = vprof_json("summarize", path)
    for table, schema in SCHEMAS.items():
        monkeypatch.setitem(SCHEMAS, table, pa.schema([*schema, ("later", pa.int64()), ("later_text", pa.string())]))
    monkeypatch.setitem(SCHEMAS, "later_table", pa.schema([("later", pa.int64())]))
    monkeypatch.setitem(OPS, "later", "int32")  # as a column of the kernels that is read back
    assert vprof_json("summarize", path, "--no-cache") == expected


def test_a_kind_of_log_line_from_a_later_release_is_passed_over(tmp_path):
    path = Path(shutil.copy(SQLITE, tmp_path))
    sql(path, "UPDATE log_lines SET kind = 'later' WHERE kind = 'weights_read'")
    assert {start["logged_s"]["weights"] for start in vprof_json("startup", path)["starts"]} == {None}


def test_the_catalog_keeps_the_kinds_and_fields_that_exported_log_lines_name():
    known = {(kind.value, field) for kind, pattern in WORDINGS for field in ("", *re.compile(pattern).groupindex)}
    rows = map(str.split, (HERE / "format-1-log-kinds.txt").read_text().splitlines())
    assert {(kind, field) for kind, *fields in rows for field in ("", *fields)} <= known


def test_the_manual_names_every_table_and_column():
    manual = (HERE.parents[1] / "docs" / "exports.md").read_text()
    assert [
        name for table, schema in SCHEMAS.items() for name in (table, *schema.names) if f"`{name}`" not in manual
    ] == []


def refusal(path):
    outcome = vprof("summarize", path)
    assert outcome.status == 2 and path.name in outcome.err
    return outcome.err


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("UPDATE vprof_export SET format_version = 2", "format 2, and this vprof reads up to format 1. Upgrade"),
        ("UPDATE vprof_export SET format_version = 'one'", "damaged or was edited"),
        ("DELETE FROM vprof_export", "damaged or was edited"),
        ("DELETE FROM vprof_export WHERE table_name = 'logs'", "does not list the table logs"),
        ("DROP TABLE nvtx", "the table nvtx is missing"),
        ("ALTER TABLE kernels DROP COLUMN stream", "the table kernels has no column stream"),
        ("DELETE FROM kernels WHERE rowid = 5", "events are not those that were written"),
        ("UPDATE graphs SET end_ns = end_ns + 1 WHERE rowid = 1", "events are not those that were written"),
        ("UPDATE api_calls SET start_ns = 'soon' WHERE rowid = 3", "events are not those that were written"),
        ("DELETE FROM processes WHERE rank = 1", "the table processes has 3 rows, and had 4"),
        ("DELETE FROM log_lines WHERE line = 4", "the table log_lines has"),
        ("UPDATE captures SET shift_ns = NULL", "damaged or was edited"),
        ("UPDATE expert_counts SET count = 'many'", "damaged or was edited"),
        ("UPDATE model SET config = '[]'", "not a JSON object"),
        ("UPDATE startup_activity SET activity = 'napping'", "damaged or was edited"),
    ],
)
def test_an_edited_export_is_refused(tmp_path, edit, cause):
    path = Path(shutil.copy(SQLITE, tmp_path))
    sql(path, edit)
    assert cause in refusal(path)


def test_host_names_may_be_changed_and_tables_and_columns_added(tmp_path):
    path = Path(shutil.copy(SQLITE, tmp_path))
    for edit in ("UPDATE captures SET host = 'box' || capture", "CREATE TABLE notes (a)", "ALTER TABLE kernels ADD b"):
        sql(path, edit)
    assert vprof_json("summarize", path)["phases"] == vprof_json("summarize", SQLITE)["phases"]


def test_a_cut_database_is_refused(tmp_path):
    path = tmp_path / "cut.sqlite"
    path.write_bytes(SQLITE.read_bytes()[:60_000])
    assert "cut short" in refusal(path)


@pytest.mark.parametrize("table", ["kernels", "captures", HEADER_TABLE])
@pytest.mark.parametrize("cut", [True, False])
def test_a_cut_or_damaged_parquet_file_is_refused(tmp_path, table, cut):
    folder = Path(shutil.copytree(PARQUET, tmp_path / "run"))
    file = folder / f"{table}.parquet"
    data, column = bytearray(file.read_bytes()), parquet.read_metadata(file).row_group(0).column(2)
    data[column.data_page_offset - 1] ^= 1  # the last byte of its dictionary
    file.write_bytes(data[:-100] if cut else data)
    assert "damaged" in refusal(folder)


def test_a_folder_that_lost_a_file_is_refused(tmp_path):
    folder = Path(shutil.copytree(PARQUET, tmp_path / "run"))
    (folder / "steps.parquet").unlink()
    assert "the table steps is missing" in refusal(folder)

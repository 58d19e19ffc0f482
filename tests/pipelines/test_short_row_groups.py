"""Rows of over 32 KB load in flat memory. Here the limit on a vector is small, so that the rows can be."""

import os
import subprocess
import sys

import duckdb
import pytest

import sql_source
from sql_source.destinations.duck import short_row_groups
from sql_source.sources.sql.dialects import base
from sql_source.workspace import large_values, stage
from tests.pipelines.copies import pipeline, query

ROWS = 40
LONGEST_GROUP = """
    SELECT max(rows) FROM (
        SELECT sum(count) AS rows FROM pragma_storage_info('data.t')
        WHERE column_name = 'id' AND segment_type != 'VALIDITY' GROUP BY row_group_id
    )
"""
needs_duckdb_2 = pytest.mark.skipif(duckdb.__version__ < "2", reason="1.x may go on in the last row group")


@pytest.fixture
def source(sqlite, monkeypatch):
    monkeypatch.setattr(large_values, "VECTOR_BYTES", 100_000)
    monkeypatch.setattr(stage, "_SMALL_BYTES", 0)
    monkeypatch.setattr(base, "CHUNK_BYTES", 30_000)
    sqlite.run("CREATE TABLE t (id integer PRIMARY KEY, at date, v text, b blob)")
    sqlite.insert("t", [(n, "2020-01-01", f"{n:05}" * 1000, bytes([n]) * 5000) for n in range(ROWS)])
    sqlite.insert("t", [(ROWS, "2021-01-01", None, None)])
    return sqlite


def load(source, load_columns=False, **hints):
    table = sql_source.sql_table(source.url, "t", incremental=sql_source.incremental("at"), **hints)
    info = pipeline(load_columns=load_columns).run(table).tables["t"]
    assert query("SELECT comment FROM duckdb_tables() WHERE table_name = 't'") == [
        (short_row_groups.COMMENT,)
    ]
    return info


def assert_equal(source, where="true"):
    rows = "SELECT id, v, b FROM {} ORDER BY id"
    assert query(rows.format(f"data.t WHERE {where}")) == [
        tuple(row) for row in source.rows(rows.format("t"))
    ]


@pytest.mark.parametrize("disposition", [None, {"disposition": "merge", "strategy": "scd2"}])
@pytest.mark.parametrize(("changed", "rows"), [("false", 0), ("id IN (3, 31)", 2), ("id % 4 > 0", 30)])
def test_the_audit_finds_just_the_rows_that_differ(source, disposition, changed, rows):
    load(source, write_disposition=disposition, on_delete="remove")
    source.run(f"UPDATE t SET v = v || 'x' WHERE {changed}", "DELETE FROM t WHERE id = 8")
    info = load(source, write_disposition=disposition, on_delete="remove")
    assert (info.rows_loaded, info.rows_deleted) == (rows, 1)
    assert_equal(source, "_dlt_valid_to IS NULL" if disposition else "true")


def test_an_append_adds_missed_rows_and_counts_those_that_differ(source):
    load(source, write_disposition="append")
    source.run(
        "INSERT INTO t SELECT id + 100, at, v, b FROM t WHERE id < 3", "UPDATE t SET b = x'00' WHERE id = 9"
    )
    info = load(source, write_disposition="append")
    assert info.rows_loaded == 3
    assert "1 row" in " ".join(info.warnings + info.notes)
    assert query("SELECT count(*) FROM data.t") == [(ROWS + 4,)]


@needs_duckdb_2
def test_row_groups_stay_short_through_a_large_change_and_other_loads(source):
    load(source, load_columns=True)
    source.run("ALTER TABLE t ADD more text DEFAULT 'new'")
    assert load(source, load_columns=True).rows_loaded == ROWS + 1
    pipeline(dataset_name="other").run([{"a": 1}], table_name="small")
    assert_equal(source, "more = 'new' AND _loaded_at IS NOT NULL")
    assert query(LONGEST_GROUP)[0][0] <= 20


def test_what_a_user_added_stays_through_a_large_change(source):
    load(source)
    with duckdb.connect("copy.duckdb") as db:
        db.execute("CREATE INDEX mine ON data.t (id)")
    source.run("UPDATE t SET v = v || 'x'")
    load(source)
    assert_equal(source)
    assert query("SELECT index_name FROM duckdb_indexes()") == [("mine",)]


def test_other_tables_are_compacted_while_the_vacuum_is_off(source, monkeypatch):
    monkeypatch.setattr(short_row_groups, "_SPARE_ROW_GROUPS", 2)
    load(source)
    for n in range(4):
        pipeline().run([{"n": n}], table_name="small", write_disposition="append")
    assert query("FROM data.small") == [(n,) for n in range(4)]
    assert query("SELECT count(DISTINCT row_group_id) FROM pragma_storage_info('data.small')")[0][0] <= 2


@needs_duckdb_2
def test_more_values_than_duckdb_may_hold(sqlite, monkeypatch):
    """DuckDB takes Slurm's limit as it takes a container's. Of 1 GB, we leave it about 420 MB."""
    sqlite.run(
        "CREATE TABLE t (id integer PRIMARY KEY, v text)",
        "WITH r(i) AS (SELECT 1 UNION SELECT i + 1 FROM r WHERE i < 450) "
        "INSERT INTO t SELECT i, i || hex(zeroblob(500000)) FROM r",
    )
    script = (
        "import sql_source as s;"
        f"s.pipeline('copy', dataset_name='data').run(s.sql_table({sqlite.url!r}, 't'));"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    limited = {**os.environ, "SLURM_MEM_PER_NODE": "1024"}
    peak = subprocess.run([sys.executable, "-c", script], env=limited, capture_output=True, check=True).stdout
    assert int(peak) < 2**20  # kilobytes
    assert query("SELECT count(*) FROM data.t") == [(450,)]

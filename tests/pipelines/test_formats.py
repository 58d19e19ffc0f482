"""A dataset in each stored format must open whole, and go on from where it stopped.

A file in `formats/` is never changed. For a new format, add one:
`python -m tests.pipelines.test_formats FILE`.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

import sql_source
from sql_source.core import duck
from sql_source.pipelines import history
from tests.pipelines.copies import copied, ids, pipeline, query

FORMATS = sorted((Path(__file__).parent / "formats").glob("*.sql"))
SOURCE = """
    CREATE TABLE t (id INTEGER PRIMARY KEY, "changedAt" DATETIME, v INTEGER);
    INSERT INTO t VALUES (1, '2024-01-01', 'unfit'), (2, '2024-06-01', -1), (3, '2024-06-01', 2.5);
    CREATE TABLE log (id INTEGER);
    INSERT INTO log VALUES (1), (900000), (900000);
"""


def source(script):
    with closing(sqlite3.connect("source.db")) as db:
        db.executescript(script)

    def count(chunk, state):
        state["rows"] = state.get("rows", 0) + len(chunk)
        return state["rows"] in (3, 4)

    tables = sql_source.sql_database("sqlite:///source.db")
    tables.log.apply_hints(incremental=sql_source.incremental("id"))
    tables.t.apply_hints(incremental=sql_source.incremental("changedAt")).add_check(count)
    tables.t.expect_column_values_to_be_between("v", 0, on_fail="quarantine")
    return tables


@pytest.mark.parametrize("dump", FORMATS, ids=lambda file: file.stem)
def test_a_stored_dataset_continues(dump):
    with duckdb.connect("copy.duckdb") as db:
        db.execute(dump.read_text())
    info = pipeline().run(source(SOURCE + "INSERT INTO t VALUES (4, '2024-06-02', 4);"))
    assert [(t.rows_loaded, len(t.warnings)) for t in info.tables.values()] == [(0, 0), (1, 1)]
    assert "1 unfit value of v" in info.tables["t"].warnings[0]
    assert info.tables["t"].rows_read == 3
    # Before format 3, a check let an unfit value through.
    loaded, quarantined = ([1, 3, 4], [2]) if int(dump.stem) < 3 else ([3, 4], [1, 2])
    assert (ids(), ids("t__quarantine"), ids("log")) == (loaded, quarantined, [1, 900_000, 900_000])
    assert copied("value", "_sql_source_unfit") == [("unfit",)]
    assert query("SELECT count(DISTINCT load_id) FROM _sql_source_checks") == [(2,)]


@pytest.mark.parametrize("dump", FORMATS, ids=lambda file: file.stem)
def test_a_stored_dataset_has_its_history_and_can_be_repaired(dump):
    with duckdb.connect("copy.duckdb") as db:
        db.execute(dump.read_text())
    with pipeline().open() as store:
        assert history.last_success(history.runs(store, "copy")).tables == 2
    pipeline().reconcile(source(SOURCE + "INSERT INTO log VALUES (2);").log, repair=True)
    assert ids("log") == [1, 2, 900_000, 900_000]


@pytest.mark.parametrize("dump", FORMATS, ids=lambda file: file.stem)
def test_a_stored_unfit_value_stands_if_the_copy_still_has_null_for_it(dump):
    def standing():
        return [(a.rows, a.since) for a in pipeline().status().tables["t"].alerts if a.kind == "unfit_values"]

    with duckdb.connect("copy.duckdb") as db:
        db.execute(dump.read_text())
        db.execute("""INSERT INTO data._sql_source_unfit VALUES ('x', 't', '{"id":3}', 'v', 'mended')""")
    ((values, _),) = before = standing()
    tables = source(SOURCE)
    tables.t.apply_hints(audit_rows=0)
    pipeline().run(tables)
    assert (values, standing()) == (1, before)


def dump_as_sql():
    yield "CREATE SCHEMA data;"
    for table, create in query("SELECT table_name, sql FROM duckdb_tables() ORDER BY 1"):
        yield create
        for row in copied("COLUMNS(*)::VARCHAR", table):
            yield f"INSERT INTO data.{table} VALUES ({', '.join(map(duck.literal, row))});"


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        pipeline().run(source(SOURCE))
        target.write_text("\n".join(dump_as_sql()) + "\n")

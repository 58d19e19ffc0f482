"""A whole project that an earlier release wrote, with a dataset and pending packages, must go on.

A folder in `formats/` is never changed. For a new format, add one:
`python -m tests.pipelines.test_stored_project FOLDER`.
"""

import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

import sql_source
from tests.pipelines.copies import copied, ids, pipeline, query
from tests.pipelines.test_formats import dump_as_sql

PROJECTS = sorted(folder.parent for folder in (Path(__file__).parent / "formats").glob("*/dataset.sql"))
URL = "sqlite:///source.db"
LOADED = """
    CREATE TABLE t (id INTEGER PRIMARY KEY, at DATETIME, email TEXT, note TEXT, v INTEGER);
    INSERT INTO t VALUES (1, '2024-01-01', 'a@x', 'n', 1), (2, '2024-06-01', 'b@x', 'n', -1),
        (3, '2024-06-01', 'c@x', 'n', 3), (9, '2024-06-01', 'z@x', 'n', 9);
"""
EXTRACTED = "UPDATE t SET at = '2024-07-01', v = 30 WHERE id = 3;"
LATER = "INSERT INTO t VALUES (4, '2024-08-01', 'd@x', 'n', 4);"


def change_source(script):
    with closing(sqlite3.connect("source.db")) as db:
        db.executescript(script)


def resources():
    def table(name, cursor=None, **options):
        incremental = sql_source.incremental("at", **(cursor or {}))
        return sql_source.sql_table(URL, "t", incremental=incremental, **options).with_name(name)

    masked = table("masked", excluded_columns=["note"])
    masked.add_filter(lambda row: row["id"] != 9).add_map(lambda row: row | {"email": row["email"][0]})
    return {
        "masked": masked.expect_column_values_to_be_between("v", 0, on_fail="quarantine"),
        "queried": table("queried", query="SELECT id, at, v FROM t WHERE id < 9", primary_key="id"),
        "adapted": table("adapted", query_adapter_callback=lambda select, t: select.where(t.c.id < 9)),
        "history": table("history", write_disposition={"disposition": "merge", "strategy": "scd2"}),
        "log": table("log", {"row_order": "desc"}, write_disposition="append", included_columns=["id", "at"]),
        "whole": sql_source.sql_table(URL, "t").with_name("whole"),
    }


@pytest.fixture(params=PROJECTS, ids=lambda folder: folder.name)
def stored(request):
    with duckdb.connect("copy.duckdb") as db:
        db.execute((request.param / "dataset.sql").read_text())
    shutil.copytree(request.param / "packages", ".dlt/pipelines/copy/data/packages")
    change_source(LOADED + EXTRACTED)


def test_its_packages_load(stored):
    names = list(resources())
    Path("source.db").unlink()
    info = pipeline().load()
    assert {name: table.rows_loaded for name, table in info.tables.items()} == {
        **dict.fromkeys(names, 1),
        "whole": 4,
    }
    assert copied("id, email, v", "masked") == [(1, "a", 1), (3, "c", 30)]
    assert copied("id, v", "queried") == copied("id, v", "adapted") == [(1, 1), (2, -1), (3, 30)]
    assert query("SELECT v FROM history WHERE _dlt_valid_to NOTNULL") == [(3,)]
    assert (ids("log"), ids("masked__quarantine")) == ([1, 2, 3, 3, 9], [2])


@pytest.mark.parametrize("with_packages", [False, True])
def test_its_marks_hold(stored, with_packages, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__AUDIT_ROWS", "0")
    if not with_packages:
        pipeline().drop_pending_packages()
    change_source(LATER)
    tables = pipeline().run(resources().values()).tables
    read = {name: table.rows_read for name, table in tables.items()}
    # The row of January is behind every mark.
    behind = {"masked": 4, "queried": 3, "adapted": 3, "history": 4, "log": 4}
    assert read == {**(dict.fromkeys(behind, 2) if with_packages else behind), "whole": 5}
    assert [table.warnings for table in tables.values()] == [[]] * 6
    assert (ids("masked"), ids("log")) == ([1, 3, 4], [1, 2, 3, 3, 4, 9])


def test_a_repair_still_knows_the_maps_and_the_query(stored):
    pipeline().drop_pending_packages()
    bare = sql_source.sql_table(URL, "t", incremental=sql_source.incremental("at"))
    with pytest.raises(sql_source.ConfigError, match="the filter <lambda>"):
        pipeline().reconcile(bare.with_name("masked"), repair=True)
    with pytest.raises(sql_source.ConfigError, match="another query"):
        pipeline().reconcile(bare.with_name("adapted"), repair=True)
    found = pipeline().reconcile(resources().values(), repair=True)
    assert [table.changed for table in found.tables.values()] == [1, 1, 1, 1, 1, 1]


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        change_source(LOADED)
        pipeline().run(resources().values())
        change_source(EXTRACTED)
        pipeline().extract(resources().values())
        shutil.copytree(".dlt/pipelines/copy/data/packages", target / "packages")
        (target / "dataset.sql").write_text("\n".join(dump_as_sql()) + "\n")

"""The workspace and its stages."""

import threading
from contextlib import closing

import duckdb
import pyarrow as pa
import pytest

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.chunk import Chunk
from sql_source.core.schema import Column
from sql_source.workspace.stage import Stage
from sql_source.workspace.workspace import Workspace


@pytest.fixture
def workspace(project):
    with closing(Workspace(dlt.pipeline("p").config)) as opened:
        yield opened
    assert not opened.folder.exists()


def chunk(values, type_="BIGINT"):
    return Chunk(pa.table({"n": values}), (Column("n", type_),), len(values))


def test_small_chunks_are_staged_in_order_without_a_thread(workspace):
    threads = set(threading.enumerate())
    with closing(Stage(workspace)) as stage:
        for n in range(3):
            stage.add(chunk([n]))
        assert set(threading.enumerate()) <= threads
        stage.finish()
        assert duck.rows(stage.db, f"FROM {stage.name}") == [(0,), (1,), (2,)]


@pytest.mark.parametrize(("last", "type_"), [([2.5], "DOUBLE"), (list(range(600_000)), "BIGINT")])
def test_a_large_or_different_chunk_comes_after_the_small_ones(workspace, last, type_):
    with closing(Stage(workspace)) as stage:
        for each in (chunk([7]), chunk([8]), chunk(last, type_)):
            stage.add(each)
        stage.finish()
        assert [n for (n,) in duck.rows(stage.db, f"FROM {stage.name}")] == [7, 8, *last]


@pytest.mark.parametrize("version", [None, "v1.0.0", "v1.2.0", "v1.3.0", "latest"])
def test_a_large_load_of_text_suits_the_files_storage_version(sqlite, version):
    options = f"(STORAGE_VERSION '{version}')" if version else ""
    with duck.connect() as db:
        db.execute(f"ATTACH 'out.duckdb' {options}")
    sqlite.run(
        "CREATE TABLE t AS WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 300000) "
        "SELECT hex(randomblob(16)) AS varied, 'kind ' || (i % 3) AS kind FROM n"
    )
    dlt.pipeline("p", dlt.destinations.duckdb("out.duckdb"), "d").run(dlt.sql_table(sqlite.url, table="t"))
    with duckdb.connect("out.duckdb") as db:
        assert duck.rows(db, "SELECT count(DISTINCT varied), count(DISTINCT kind) FROM d.t") == [(300_000, 3)]
        if version == "v1.0.0":
            used = duck.rows(db, "SELECT DISTINCT compression FROM pragma_storage_info('d.t')")
            assert {("FSST",), ("Dictionary",)} <= set(used)

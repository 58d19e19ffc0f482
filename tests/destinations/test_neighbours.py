"""A load shares its destination with hooks, threads and other pipelines."""

from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

import sql_source as dlt
from tests.destinations.targets import only

ROWS = 300_000


@pytest.fixture
def large(sqlite):
    sqlite.run(
        f"""CREATE TABLE orders AS
        WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < {ROWS})
        SELECT n + 0 AS id, printf('%100d', n) AS note FROM r"""
    )
    return lambda hook: dlt.sql_table(sqlite.url, table="orders", backend="pyarrow").add_map(
        lambda chunk: (hook(), chunk)[1]
    )


@only("duckdb", "sqlite")
def test_a_hook_may_use_the_destination_during_a_large_load(target, large):
    seen = []

    def hook():
        if len(seen) < 4:
            target.sql("SELECT 1")
            target.pipeline("audit").run([{"n": len(seen)}], table_name="other", write_disposition="append")
            seen.append(len(target.rows("FROM other")))

    target.run(large(hook))
    assert seen == [1, 2, 3, 4][: max(len(seen), 3)]
    assert target.rows("SELECT count(DISTINCT id) FROM orders") == [(ROWS,)]


def test_threads_may_load_through_one_connection(large):
    dlt.pipeline("out").run([{"n": 1}], table_name="first")
    with duckdb.connect("out.duckdb") as db, ThreadPoolExecutor(3) as pool:

        def run(name):
            pipeline = dlt.pipeline(name, dlt.destinations.duckdb(db.cursor()), "d", progress=None)
            for n in range(1 if name == "a" else 4):
                pipeline.run(large(int) if name == "a" else [{"n": n}], table_name=name)

        list(pool.map(run, "abc"))
        counts = [db.sql(f"SELECT count(*) FROM d.{name}").fetchall()[0] for name in "abc"]
    assert counts == [(ROWS,), (4,), (4,)]


def test_a_table_is_never_loaded_over_itself(db):
    db.run("CREATE TABLE t (id integer PRIMARY KEY)", "INSERT INTO t VALUES (1), (2)")
    dataset = db.engine.url.database if db.kind == "mysql" else "public"
    pipeline = dlt.pipeline("over", dlt.destinations.sqlalchemy(db.url), dataset)
    some = dlt.sql_table(db.url, "t", write_disposition="replace").add_filter(lambda row: row["id"] > 1)
    with pytest.raises(dlt.ConfigError, match="would overwrite the source"):
        pipeline.run(some)
    pipeline.run(some.with_name("beside"))
    assert (db.rows("SELECT count(*) FROM t"), db.rows("SELECT id FROM beside")) == ([(2,)], [(2,)])


def test_a_sqlite_file_is_not_taken_for_duckdbs(sqlite, monkeypatch):
    sqlite.run("CREATE TABLE t (id integer)")
    path, connect = sqlite.engine.url.database, duckdb.connect

    def connect_elsewhere(database=":memory:", **options):
        assert str(database) != path  # DuckDB would download an extension
        return connect(database, **options)

    monkeypatch.setattr(duckdb, "connect", connect_elsewhere)
    for destination in (dlt.destinations.duckdb(path), dlt.destinations.duckdb("out.db", publish=path)):
        with pytest.raises(dlt.ConfigError, match="is not a DuckDB file"):
            dlt.pipeline("out", destination).run(dlt.sql_table(sqlite.url, "t"))
    with pytest.raises(dlt.ConfigError, match="is not a DuckDB file"):
        dlt.sql_database(f"duckdb:///{path}")
    assert dlt.pipeline("out", dlt.destinations.duckdb("out.db")).run(dlt.sql_table(sqlite.url, "t")).success


def test_a_users_table_with_the_quarantines_name_is_not_emptied():
    with duckdb.connect("out.duckdb") as db:
        db.execute("CREATE SCHEMA data; CREATE TABLE data.t__quarantine AS SELECT 1 AS mine")
    pipeline = dlt.pipeline("out", dataset_name="data")
    with pytest.raises(dlt.ConfigError, match="another table has that name"):
        pipeline.run([{"n": 1}], table_name="t", write_disposition="replace")
    assert pipeline.dataset()("FROM t__quarantine").fetchall() == [(1,)]

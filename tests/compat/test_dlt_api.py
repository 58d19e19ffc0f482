"""dlt's spellings where we differ from it, refuse, or have no oracle."""

import collections
import dataclasses
import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
import sqlalchemy as sa

import sql_source as dlt
from sql_source import ConfigError, sql_database, sql_table

SCD2 = {"disposition": "merge", "strategy": "scd2"}


@pytest.fixture
def shop(sqlite, monkeypatch):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, n TEXT)", "INSERT INTO t VALUES (1, '1.50'), (2, NULL)")
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", sqlite.url)
    return sqlite


def rows(table="t", columns="*"):
    return dlt.pipeline().dataset()(f"SELECT {columns} FROM {table} ORDER BY ALL").fetchall()


def test_every_module_imports_in_a_new_process_and_leaves_its_function_callable():
    script = """if True:
        import importlib, sys
        import sql_source as dlt
        assert not {"pyarrow", "sqlalchemy", "duckdb"} & sys.modules.keys()
        from sql_source.compat.dlt.modules import MODULES
        for name, names in MODULES.items():
            module = importlib.import_module(f"sql_source.{name}".rstrip("."))
            assert all(getattr(module, each) for each in names if each and "airflow" not in name)
        from sql_source.common import pendulum
        from sql_source.sources import sql_database
        assert pendulum.datetime(2024, 1, 2).day == 2 and sql_database.clone
        assert dlt.pipeline("p", progress=dlt.progress.log(5)) is dlt.current.pipeline()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("from sql_source.sources.sql_database import TableLoader", "TableLoader.*query_adapter_callback"),
        ("from sql_source.sources.rest_api import rest_api_source", "rest_api.*@dlt.resource"),
        ("from sql_source.sources.filesystem import filesystem", "file asset"),
        ("from sql_source.destinations import snowflake", "snowflake.*sqlalchemy"),
        ("from sql_source.common.schema import Schema", "common.schema.*from-dlt.md"),
        ("dlt.current.resource_state()", "resource_state.*incremental"),
        ("from sql_source.destinations.adapters import postgres_adapter", "adapters.*Remove"),
        ("from sql_source.common.runtime.slack import send_slack_message", "runtime.*slack_webhook"),
        ("dlt.pipeline('p').run().first_run", "first_run.*before the run"),
        ("dlt.transformer", "transformer.*add_yield_map"),
        ("dlt.pipeline('p', destination='bigquery')", "bigquery.*filesystem"),
        ("dlt.pipeline('p', staging='filesystem')", "staging.*Leave it out"),
        ("dlt.pipeline('p', dev_mod=True)", "Did you mean 'dev_mode'"),
        ("dlt.pipeline('p').drop()", "drop_all"),
        ("dlt.pipeline('p').drop(source=sql_database())", "drop_all"),
        ("dlt.pipeline('p').dataset().ibis()", "ibis.*in SQL"),
        ("dlt.pipeline('p').dataset().t.join('u')", "join.*in SQL"),
        ("dlt.pipeline('p').dataset().t.df(chunk_size=5)", "chunk_size.*limit"),
        ("dlt.pipeline('p').sql_client().truncate_tables('t')", "truncate_tables.*refresh"),
        ("from sql_source.sources.helpers import requests", "requests.*@dlt.resource"),
        ("dlt.pipeline('p').run().load_packages", "load_packages.*info.tables"),
        ("dlt.config['p.sources.sql_database.schema'] = 'x'; dlt.pipeline('p')", r"p\.sources"),
        ("dlt.run(sql_table(table='t'), table_format='iceberg')", "iceberg.*Delta Lake"),
        ("dlt.run([], destination=dlt.destinations.filesystem('x'), loader_file_format='csv')", "Parquet"),
        ("dlt.run([{'a': 1}], table_name=len)", "table_name as a function"),
        ("dlt.destinations.filesystem('x', layout='{table_name}')", "layout"),
        ("sql_table(None, 't', None, None, None, 10, 'pyarrow')", "Give backend"),
        ("sql_table(table='t', table_loader_class=object)", "table_loader_class"),
        ("sql_table(table='t', backend_kwargs={'index_col': 'id'})", "index_col"),
        ("sql_table(table='t', write_disposition=SCD2 | {'boundary_timestamp': 1})", "boundary_timestamp"),
        ("sql_table(table='t').apply_hints(schema_contract={'columns': 'discard_row'})", "quarantine"),
        ("sql_table(table='t').apply_hints(columns={'n': {'data_type': 'txt'}})", "Did you mean 'text'"),
        ("sql_table(table='t').apply_hints('a', 'b')", "by name"),
        ("sql_table(table='t').add_limit(max_time=5)", "max_time"),
        ("sql_database().max_table_nesting = 2", "max_table_nesting"),
        ("sql_database(engine_adapter_callback=print)", "must return the Engine"),
        ("dlt.source(lambda: [{'a': 1}])()", "must return or yield resources"),
    ],
)
def test_a_refusal_names_what_to_do(shop, code, message):
    with pytest.raises(ConfigError, match=message):
        exec(code, dict(globals()))


def test_dev_mode_loads_a_new_dataset_and_follows_no_log(shop):
    for _ in range(2):
        trial = dlt.pipeline("p", dataset_name="d", dev_mode=True)
        assert trial.first_run
        info = trial.run(sql_database(changes="log"), table_format="delta")  # SQLite has no log
        assert (info.row_counts, info.dataset_name[:4]) == ({"t": 2}, "d_20")
    assert dlt.attach("p").dataset_name == trial.dataset_name
    assert trial.last_trace.finished_at > trial.last_trace.started_at


def test_the_three_steps_and_a_failure_that_does_not_raise(shop):
    pipeline = dlt.pipeline("p", refresh="drop_data")
    pipeline.extract(sql_database(), workers=3, write_disposition="append")
    assert (pipeline.normalize().row_counts, pipeline.has_pending_data) == ({"t": 2}, True)
    with pytest.raises(ConfigError, match="loads where it was extracted for"):
        pipeline.load(dataset_name="elsewhere")
    assert len(pipeline.load().loads_ids) == 1
    pipeline.run(sql_database(), write_disposition="append")
    assert len(rows()) == 2
    assert "data_type: bigint" in pipeline.default_schema.to_pretty_yaml()

    answers = iter([True, False])
    pipeline.extract(sql_table(table="t").add_check(lambda chunk, state: next(answers)))
    info = pipeline.load(raise_on_failed_jobs=False)
    assert info.has_failed_jobs
    with pytest.raises(dlt.SqlSourceError, match="t: 1 check failed"):
        info.raise_on_failed_jobs()


@pytest.mark.parametrize("destination", ["duckdb", "sqlite"])
def test_the_destination_is_read_as_in_dlt(shop, destination):
    pipeline = dlt.Pipeline("p", getattr(dlt.destinations, destination)(f"copy.{destination}"))
    assert pipeline.run(sql_database()) is pipeline.normalize()
    data = pipeline.dataset()
    assert (data.t.columns, data.t["id"].max().fetchscalar()) == (["id", "n"], 2)
    assert data.table("t").order_by("id", "desc").fetchone() == (2, None)
    assert data.t.where("id", "not_in", (2, 3)).where("n", "ne", None).fetchall() == [(1, "1.50")]
    assert data.t.filter("n", "eq", "' OR ''='").fetchall() == []
    assert data.row_counts(table_names=["t"]).fetchall() == data.query("SELECT 't', 2").fetchall()
    query = f"SELECT id, '%s' AS n FROM t WHERE id > {'%s' if destination == 'duckdb' else '?'}"
    with pipeline.sql_client() as client, client.execute_query(query, 1) as cursor:
        assert cursor.df().to_dict("records") == [{"id": 2, "n": "%s"}]


def test_assignments_and_an_engine_adapter_take_effect(shop):
    shop.run("CREATE TABLE other (id INT)")
    statements = []

    def watched(engine):
        sa.event.listen(engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
        return engine

    source = sql_database(engine_adapter_callback=watched).clone()
    source.other.selected, source.t.table_name = False, "renamed"
    source.t.add_map(lambda row: row | {"id": row["id"] + 1}).add_filter(
        lambda row: row["id"] == 1, insert_at=1
    )
    assert dlt.pipeline("p").run(source).row_counts == {"renamed": 1}
    assert (rows("renamed"), bool(statements)) == ([(2, "1.50")], True)
    assert source.t.compute_table_schema()["columns"]["id"] == {
        "name": "id",
        "data_type": "bigint",
        "primary_key": True,
    }


def test_a_type_hint_converts_exactly_or_fails(shop):
    def table(**hints):
        return sql_table(table="t", incremental=dlt.incremental("id")).apply_hints(columns=hints)

    exact = table(n={"data_type": "decimal", "precision": 5, "scale": 2}, id={"data_type": "double"})
    assert [dlt.pipeline("p").run(exact).is_empty for _ in range(2)] == [False, True]
    assert repr(rows()) == repr([(1.0, Decimal("1.50")), (2.0, None)])
    with pytest.raises(ConfigError, match="as text 9 would come after 10"):
        dlt.pipeline("q").run(table(id={"data_type": "text"}))
    with pytest.raises(dlt.CheckFailed, match="values of n do not fit BIGINT"):
        dlt.pipeline("q").run(table(n={"data_type": "bigint"}))
    with pytest.raises(dlt.CheckFailed, match="1 check failed"):
        dlt.pipeline("q").run(table(n={"nullable": False}))


def test_the_audit_deletes_no_row_whose_key_a_hint_converts(sqlite):
    sqlite.run("CREATE TABLE t (id TEXT PRIMARY KEY, at INT)")
    sqlite.insert("t", [(f"{n:03}", n * 10_000) for n in range(6)])
    table = sql_table(sqlite.url, "t", incremental=dlt.incremental("at"), audit_rows=4)
    for _ in range(4):
        dlt.pipeline("p").run(table.apply_hints(columns={"id": {"data_type": "bigint"}}))
    assert rows(columns="id") == [(n,) for n in range(6)]
    assert [alert.kind for alert in dlt.pipeline().status().tables["t"].alerts] == ["too_large_to_map"]


def test_a_repair_leaves_the_rows_that_a_function_yielded_before():
    for n in (1, 2):
        dlt.pipeline("p").run(today := dlt.resource([{"n": n}], "t"))
    with pytest.raises(ConfigError, match="may yield only the newest rows"):
        dlt.pipeline().reconcile(today, repair=True)
    assert rows() == [(1,), (2,)]


def test_a_function_may_yield_nothing_ragged_rows_or_tables():
    items = []

    @dlt.resource(name="t", primary_key="id", write_disposition="merge")
    def produce():
        yield from items

    pipeline = dlt.pipeline("p")
    assert pipeline.run(produce).is_empty
    items[:] = [{"id": 1, "a": "x"}, pa.table({"id": [2], "b": [0.5]}), pd.DataFrame({"id": [3]}), None]
    pipeline.run(produce)
    assert rows() == [(1, "x", None), (2, None, 0.5), (3, None, None)]
    items[:] = [{"id": 1}]
    assert pipeline.run(produce()).tables["t"].warnings == []
    items.clear()
    pipeline.run(produce)
    assert (rows()[0], len(rows())) == ((1, None, None), 3)
    pipeline.run(produce, write_disposition="replace")
    assert rows() == []


def test_rows_in_batches_and_a_limit_that_counts_them():
    def pages():
        yield from ([{"n": n}, {"n": n}] for n in range(10**9))

    pipeline = dlt.pipeline("p")
    pipeline.run(dlt.resource(pages).add_limit(2))
    pipeline.run(dlt.resource(pages)().add_limit(3, count_rows=True))
    pipeline.run(iter(pa.table({"n": [7, 8]}).to_batches(1)), table_name="pages")
    assert [n for (n,) in rows("pages")] == [0, 0, 0, 0, 1, 1, 1, 7, 8]
    pipeline.run([], table_name="pages", write_disposition="replace")
    assert rows("pages") == []


def test_a_cursor_with_a_lag_adds_each_yielded_row_once():
    days, starts = [1, 5, 5], []

    @dlt.resource
    def t(day=dlt.incremental("day", dt.date(2024, 1, 2), lag=2)):  # noqa: B008
        starts.append(day.last_value.day)
        yield [{"day": dt.date(2024, 1, n)} for n in days]

    dlt.pipeline("p").run(t)
    days += [2, 4, 5, 9]
    dlt.pipeline().run(t)
    dlt.pipeline().run(t(dlt.incremental("day", dt.date(2024, 1, 1), end_value=dt.date(2024, 1, 2))))
    dlt.pipeline().run(t)
    assert (starts, [day.day for (day,) in rows()]) == ([2, 3, 1, 7], [1, 4, 5, 5, 5, 9])


def test_yielded_rows_go_through_a_map_and_a_package_also_when_none_is_new():
    items = [{"id": 1, "at": 5, "n": "a"}]

    @dlt.resource(primary_key="id", write_disposition="merge")
    def t(at=dlt.incremental("at")):  # noqa: B008
        yield items

    pipeline = dlt.pipeline("p")
    pipeline.run(t.add_map(dict))
    items[0]["n"] = "b"
    pipeline.extract(t)
    assert pipeline.load().tables["t"].warnings == []
    items[0] = {"id": 2, "at": 1, "n": "old"}
    assert (pipeline.run(t).is_empty, rows()) == (True, [(1, 5, "b")])


def test_scd2_with_a_merge_key_closes_only_the_rows_that_it_is_given():
    for batch in ([{"id": 1, "n": "a"}, {"id": 2, "n": "a"}], [{"id": 1, "n": "b"}]):
        dlt.pipeline("p").run(dlt.resource(batch, "t", write_disposition=SCD2, merge_key="id"))
    assert rows(columns="id, n, _dlt_valid_to IS NULL") == [(1, "a", False), (1, "b", True), (2, "a", True)]


def test_a_resource_around_a_table_keeps_its_maps_and_no_cursor_is_lost(shop):
    def table():
        return sql_table(table="t", incremental=dlt.incremental("id"))

    @dlt.resource
    def iterated():
        yield from table()

    @dlt.resource
    def broken():
        yield {"id": 1}
        raise OSError("token=s3cret")

    masked = dlt.resource(table).add_map(lambda row: row | {"n": "*"})
    with pytest.raises(dlt.SourceError, match=r"broken raised OSError at .*test_dlt_api") as caught:
        dlt.pipeline("p").run([masked, iterated, broken])
    assert "whose cursor would then start anew" in caught.value.info.tables["iterated"].error
    assert "s3cret" not in str(caught.value)
    assert rows() == [(1, "*"), (2, "*")]


def test_the_fields_of_an_object_are_its_columns(sqlite):
    record = dataclasses.make_dataclass("Record", ["id", "v"])
    pair = collections.namedtuple("Pair", "id v")
    with sqlite.engine.connect() as connection:
        found = connection.execute(sa.text("SELECT 3 AS id, 'c' AS v")).one()
    dlt.pipeline("p").run([record(1, "a"), pair(2, "b"), found], table_name="t")
    assert rows(columns="id, v") == [(1, "a"), (2, "b"), (3, "c")]


def test_a_resource_does_not_skip_rows_by_the_cursor_of_another():
    def shop(name, at):
        return dlt.resource([{"at": at}], name=name, table_name="t", incremental=dlt.incremental("at"))

    dlt.pipeline("p").run(shop("eu", 5))
    with pytest.raises(ConfigError, match="cursor belongs to the resource eu"):
        dlt.pipeline("p").run(shop("us", 2))
    dlt.pipeline("p").run(shop("eu", 6))
    assert rows() == [(5,), (6,)]


def test_a_hint_makes_integers_of_whole_floats_only():
    options = {"table_name": "t", "columns": {"v": {"data_type": "bigint"}}}
    dlt.pipeline("p").run([{"v": 1.0}, {"v": 2.0**60}], **options)
    with pytest.raises(dlt.CheckFailed, match="do not fit BIGINT"):
        dlt.pipeline("p").run([{"v": 1.5}], **options)
    assert rows() == [(1,), (2**60,)]

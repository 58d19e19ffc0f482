"""What only the SQL destinations do."""

from __future__ import annotations

import datetime as dt
import os
import subprocess
import sys
import time
from decimal import Decimal
from itertools import cycle, islice

import pyarrow as pa
import pytest
import sqlalchemy as sa

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import storage_types
from sql_source.destinations.sql import postgres_formats
from sql_source.destinations.sql.postgres import PostgresStore
from sql_source.destinations.storage_types import StoredColumn
from sql_source.destinations.store import Guard, RowSet, Write
from sql_source.sources.sql.reader import Reader
from tests.destinations.targets import TOTALS, only, orders
from tests.destinations.test_contract import EXTREME, ORDINARY
from tests.servers import IS_MARIADB, PASSWORD

ours = only("postgres", "mysql", "sqlite")


def indexed(target):
    with target.pipeline().open() as store:
        found = sa.inspect(store.server.engine).get_indexes("orders", store.schema)
    return [index["column_names"] for index in found]


@pytest.fixture
def reads(monkeypatch):
    """For each read of a user's table in the destination: its name, the columns and the rows."""
    seen, chunks_on = [], Reader.chunks_on

    def spy(reader, connection, selection, **options):
        found, table = list(chunks_on(reader, connection, selection, **options)), selection.schema
        is_probe = (len(table.names), selection.limit) == (1, 1)  # of whether the table is empty
        if reader.database.role == "Destination" and not (table.name.startswith("_sql_source_") or is_probe):
            seen.append((table.name, table.names, sum(len(chunk.data) for chunk in found)))
        yield from found

    monkeypatch.setattr(Reader, "chunks_on", spy)
    return seen


ONE_ROW = ("orders", ["id", "total", "at"], 1)


@ours
def test_a_small_merge_reads_few_rows_through_an_index(target, source, reads):
    source.run("UPDATE orders SET at = '2020-01-01 00:00:00' WHERE id = 1")
    table = orders(source, audit_rows=0)  # the audit would compare all of so small a table
    target.run(table.expect_column_values_to_be_between("total", 0).expect_column_to_exist("at"))
    source.run("UPDATE orders SET total = 21 WHERE id = 2")
    target.run(table)
    assert reads == [ONE_ROW]
    assert indexed(target) == [["id"]]


@only("sqlite")
def test_the_audit_of_a_large_table_reads_back_its_key_and_a_slice(target, source, reads):
    source.run(*(f"INSERT INTO orders VALUES ({n}, 0, '2020-01-01 00:00:00')" for n in range(3, 21)))
    target.run(orders(source))
    target.run(orders(source, audit_rows=5))
    assert reads == [("orders", ["id"], 20), ("orders", ["id", "total", "at"], 5)]


@only("sqlite")
def test_checks_read_back_only_their_columns_and_nothing_for_a_result_that_still_holds(target, source, reads):
    source.run("UPDATE orders SET at = '2020-01-01 00:00:00' WHERE id = 1")
    target.run(orders(source))
    for _ in range(2):
        target.run(orders(source, audit_rows=0).expect_column_sum_to_be_between("total", 30, 30))
    assert reads == [ONE_ROW, ("orders", ["id", "total"], 2), ONE_ROW]
    reads.clear()
    source.run("CREATE TABLE other AS SELECT 20 AS n")
    target.run(
        dlt.sql_table(source.url, table="other").expect_column_values_to_exist_in("n", "orders", "TOTAL")
    )
    assert reads == [("orders", ["total"], 2)]


@only("sqlite", "postgres", "mysql", "stranger")
def test_a_count_and_a_head_do_not_fetch_the_table(target, source, reads):
    target.run(orders(source))
    dataset = target.pipeline().dataset()
    assert dataset.row_counts().fetchall() == [("orders", 2)]
    assert dataset.orders.fetchone() == (1, 10, dt.datetime(2024, 1, 1, 10))
    assert reads == [ONE_ROW]


@only("sqlite")
def test_a_keyless_table_is_indexed_on_its_cursor_and_a_replaced_one_not_at_all(target, source):
    target.run(orders(source, None))
    assert indexed(target) == []
    source.run("ALTER TABLE orders RENAME TO keyed", "CREATE TABLE orders AS SELECT * FROM keyed")
    target.run(orders(source, "id"), refresh="drop_data")
    assert indexed(target) == [["id"]]


@ours
def test_a_table_of_someone_elses_is_merged_into_but_not_replaced_or_rounded(target, source):
    target.sql(
        "CREATE TABLE {orders} (ID BIGINT PRIMARY KEY, total BIGINT, note VARCHAR(3))",
        "INSERT INTO {orders} VALUES (1, 0, 'old'), (9, 90, 'old')",
    )
    with pytest.raises(dlt.ConfigError, match="did not create"):
        target.run(orders(source, None))
    target.run(orders(source))
    assert target.rows(TOTALS) == [(1, 10), (2, 20), (9, 90)]
    for row, message in [({"note": "new  "}, "over 3 characters"), ({"total": 0.5}, "must be widened")]:
        with pytest.raises(dlt.DestinationError, match=message):
            target.run([{"id": 5, **row}], table_name="orders", write_disposition="append")


@ours
def test_a_merge_into_a_column_that_ignores_case_deletes_only_its_own_key(target):
    collation = {"postgres": "loose", "mysql": "utf8mb4_general_ci", "sqlite": "NOCASE"}[target.kind]
    if target.kind == "postgres":
        target.sql(
            "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
        )
    target.sql(
        f"CREATE TABLE {{orders}} (id VARCHAR(9) COLLATE {collation}, n BIGINT, total BIGINT)",
        "INSERT INTO {orders} VALUES ('a', 1, 1), ('A', 1, 2), ('b', 1, 3), ('B', 1, 4)",
    )
    for id_, key in (("a", ["id"]), ("b", ["id", "n"])):
        row = {"id": id_, "n": 1, "total": 0}
        target.run([row], table_name="orders", write_disposition="merge", primary_key=key)
    assert target.rows(TOTALS) == [("A", 2), ("B", 4), ("a", 0), ("b", 0)]


@only("postgres", "mysql", "sqlite", "stranger")
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_a_foreign_key_cannot_take_other_rows_along_with_a_merged_one(target, source, action):
    options = {}
    if target.kind == "sqlite":
        engine = sa.create_engine("sqlite:///out.sqlite", poolclass=sa.NullPool)
        sa.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA foreign_keys = ON"))
        options = {"destination": dlt.destinations.sqlite(engine)}
    target.sql(
        "CREATE TABLE {orders} (id BIGINT PRIMARY KEY, total BIGINT)",
        f"CREATE TABLE {{other}} (n BIGINT, FOREIGN KEY (n) REFERENCES {{orders}} (id) ON DELETE {action})",
    )
    merged = orders(source, None, write_disposition="merge", excluded_columns=["at"])
    target.pipeline(**options).run(merged)
    target.sql("INSERT INTO {other} VALUES (2)")
    source.run("UPDATE orders SET total = 21 WHERE id = 2")
    with pytest.raises(dlt.DestinationError, match="ON DELETE"):
        target.pipeline(**options).run(merged)
    assert target.rows("SELECT n, total FROM other JOIN orders ON n = id") == [(2, 20)]


@only("postgres", "mysql")
def test_a_column_that_would_round_a_time_is_refused(target, source):
    moment = "DATETIME" if target.kind == "mysql" else "TIMESTAMP(0)"
    target.sql(f"CREATE TABLE {{orders}} (id BIGINT, total BIGINT, at {moment})")
    with pytest.raises(dlt.DestinationError, match=r"orders\.at has the type .* may change the values"):
        target.run(orders(source))


@only("postgres", "mysql", "stranger")
def test_a_long_name_is_refused_before_any_row_is_read(target, source):
    seen = []
    with pytest.raises(dlt.ConfigError, match="cannot hold the name 'xxx"):
        target.run(orders(source).with_name("x" * 70).add_map(seen.append))
    assert seen == []


@only("postgres")
def test_a_replace_keeps_the_views_on_a_table(target, source):
    target.run(orders(source, None))
    target.sql("CREATE VIEW {other} AS SELECT sum(total) FROM {orders}")
    source.run("ALTER TABLE orders ADD COLUMN note TEXT", "DELETE FROM orders WHERE id = 1")
    target.run(orders(source, None))
    assert target.sql("SELECT * FROM other") == [(20,)]


@only("postgres")
def test_a_table_that_several_streams_fill_is_whole_or_absent(target):
    rows = pa.table({"n": range(250_000), "j": ["x" * 40] * 250_000})
    bad = pa.concat_tables([rows[:200_000], pa.table({"n": [-1], "j": ["\0"]}), rows[200_000:]])
    with pytest.raises(dlt.DestinationError, match=r"NUL in text, which t\.j has in 1 of"):
        target.run(bad, table_name="t")
    assert target.database.rows("SELECT 1 FROM pg_tables WHERE tablename ~ '^t$|_stage_'") == []
    target.run(rows, table_name="t")
    assert target.sql("SELECT count(*), count(DISTINCT n) FROM t") == [(250_000, 250_000)]


@only("postgres")
@pytest.mark.parametrize("has_nulls", [False, True])
def test_the_binary_format_holds_what_csv_does(target, has_nulls):
    values = {
        type_: spelled
        for type_, spelled in ORDINARY.items()
        if not (type_.endswith("]") or type_.startswith(("DECIMAL", "UBIGINT", "INTERVAL")))
    }
    for type_, value, refusing in EXTREME:
        values[type_] = values[type_] + [value] * ("postgres" not in refusing)
    for type_ in ("DATE", "TIMESTAMP", "TIMESTAMP WITH TIME ZONE"):
        values[type_] = [*values[type_], "infinity", "-infinity"]
    for scale in range(19):
        nines, least = f"{'9' * (18 - scale)}.{'9' * scale}", f"{Decimal(1).scaleb(-scale):f}"
        values[f"DECIMAL(18,{scale})"] = [nines, f"-{nines}", "0", least, f"-{least}"]
    values |= {"DECIMAL(4,1)": ["0"], "DECIMAL(9,2)": ["655.35", "-100", "0.5"]}
    columns = [Column(f"c{place}", type_) for place, type_ in enumerate(values)]
    stored = [
        StoredColumn(c.name, c.type, storage_types.choose(c.type, PostgresStore.capabilities.declared))
        for c in columns
    ]
    assert postgres_formats.choose(stored, "UTF8") is postgres_formats.BINARY
    rows = zip(*(islice(cycle(v + [None] * has_nulls), 12) for v in values.values()), strict=True)
    table, sent = TableSchema("t", tuple(columns)), duck.values(columns, rows)
    with target.pipeline().open(write=True) as store, store.cursor() as db:
        store.commit([Write(table, RowSet(sent, table.names))], Guard("shop", {}))
        spelled = "SELECT COLUMNS(*)::VARCHAR FROM {} ORDER BY ALL".format
        assert duck.rows(db, spelled(store.relation("t"))) == duck.rows(db, spelled(sent))
        for type_ in ("DATE", "TIMESTAMP"):
            early = TableSchema("early", (Column("v", type_),))
            first = "5877642-06-25 (BC)" if type_ == "DATE" else "290309-12-22 (BC)"
            with pytest.raises(dlt.DestinationError, match="out of range"):
                store.commit(
                    [Write(early, RowSet(duck.values(early.columns, [[first]]), ["v"]))], Guard("", {})
                )


def test_an_engine_in_another_encoding_changes_no_text(postgres):
    url = postgres.url.replace("postgresql", "postgresql+psycopg2")
    engine = sa.create_engine(url, client_encoding="latin1")
    dlt.pipeline("p", dlt.destinations.postgres(engine), "d").run([{"v": "é€"}], table_name="t")
    engine.dispose()
    assert postgres.rows("SELECT v FROM d.t") == [("é€",)]


def test_an_engine_that_commits_every_statement_still_loads_all_or_nothing(postgres):
    engine = sa.create_engine(
        postgres.url.replace("postgresql", "postgresql+psycopg"), isolation_level="AUTOCOMMIT"
    )
    pipeline = dlt.pipeline("p", dlt.destinations.postgres(engine), "d", progress=None)
    pipeline.run([{"v": "a"}], table_name="t", write_disposition="replace")
    with pytest.raises(dlt.DestinationError, match="NUL"):
        pipeline.run([{"v": "\0"}], table_name="t", write_disposition="replace")
    engine.dispose()
    assert postgres.rows("SELECT v FROM d.t") == [("a",)]


@only("mysql")
def test_mysql_finishes_a_swap_whose_client_was_killed(target, source):
    target.run(orders(source))
    source.run("ALTER TABLE orders ADD COLUMN note TEXT", "INSERT INTO orders VALUES (3, 30, NULL, 'x')")
    script = (
        f"import sql_source as dlt; dlt.pipeline('shop', dataset_name='{target.dataset}').run("
        f"dlt.sql_table('{source.url}', table='orders', incremental=dlt.sources.incremental('at')))"
    )
    waiting = "SELECT id FROM information_schema.processlist WHERE info LIKE 'RENAME TABLE%'"
    with target.database.engine.connect() as reader:  # its open transaction holds the swap up
        assert len(reader.exec_driver_sql(f"SELECT * FROM {target.dataset}.orders").all()) == 2
        with subprocess.Popen([sys.executable, "-c", script], env=os.environ) as child:
            while not (found := target.database.rows(waiting)):
                assert child.poll() is None
                time.sleep(0.02)
            target.database.run(f"KILL {found[0][0]}")
            child.kill()
    assert target.database.rows(f"SELECT count(*) FROM {target.dataset}.orders") == [(2,)]
    assert target.run(orders(source)).tables["orders"].rows_loaded == 0
    assert target.rows("SELECT id, note FROM orders ORDER BY id") == [(1, None), (2, None), (3, "x")]
    assert target.database.rows(f"SHOW TABLES FROM {target.dataset} LIKE '%stage%'") == []


@only("mysql")
def test_mysql_refuses_to_lose_a_trigger_or_to_write_without_transactions(target, source):
    target.run(orders(source, None))
    target.sql("ALTER TABLE {orders} ENGINE = MyISAM")
    with pytest.raises(dlt.DestinationError, match="ENGINE = InnoDB"):
        target.run(orders(source, None))
    target.sql("CREATE TRIGGER t BEFORE INSERT ON {orders} FOR EACH ROW SET @x = 1")
    source.run("ALTER TABLE orders DROP COLUMN total")
    with pytest.raises(dlt.DestinationError, match="triggers"):
        target.run(orders(source, None))


@only("mysql")
def test_a_name_that_mysql_cannot_swap_in_holds_up_no_other_table(target, source):
    target.run(orders(source))
    target.sql("CREATE VIEW {other} AS SELECT 1 AS n")
    with pytest.raises(dlt.DestinationError, match="has a view named other"):
        target.run([{"n": 2}], table_name="other")
    with pytest.raises(dlt.DestinationError, match="too long for the table's file"):
        target.run([{"n": 2}], table_name="表" * 51)
    target.run([{"n": 2}], table_name="表" * 50)
    assert target.rows(TOTALS) == [(1, 10), (2, 20)]


@only("mysql")
@pytest.mark.skipif(not IS_MARIADB, reason="MySQL has no such feature")
def test_a_system_versioned_table_is_loaded_and_keeps_its_history(target, source):
    target.run(orders(source))
    target.sql("ALTER TABLE {orders} ADD SYSTEM VERSIONING")
    source.run("UPDATE orders SET total = 11 WHERE id = 1")
    target.run(orders(source))
    source.run("ALTER TABLE orders ADD note TEXT")
    with pytest.raises(dlt.DestinationError, match="would lose its history"):
        target.run(orders(source))
    assert target.rows(TOTALS) == [(1, 11), (2, 20)]
    assert target.sql("SELECT count(*) FROM {orders} FOR SYSTEM_TIME ALL") == [(3,)]


def test_a_dialect_that_commits_on_ddl_is_refused_before_any_read(mysql, source):
    destination = dlt.destinations.sqlalchemy(mysql.url.replace("mysql+pymysql", "hasty"))
    with pytest.raises(dlt.DestinationError, match="cannot roll back CREATE TABLE"):
        dlt.pipeline("p", destination, mysql.url.rpartition("/")[2]).run(orders(source))


def test_a_sqlite_file_holds_one_dataset(source, project):
    dlt.pipeline("p", "sqlite", "first").run(orders(source))
    with pytest.raises(dlt.ConfigError, match="holds the dataset first"):
        dlt.pipeline("p", dlt.destinations.sqlite(project / "first.sqlite"), "second").run(orders(source))


def test_credentials_that_are_missing_or_wrong(postgres, source):
    with pytest.raises(dlt.ConfigError, match="DESTINATION__POSTGRES__CREDENTIALS"):
        dlt.pipeline("p", "postgres").run(orders(source))
    with pytest.raises(dlt.ConfigError, match="credentials are for postgresql"):
        dlt.pipeline("p", dlt.destinations.mysql(postgres.url)).run(orders(source))
    destination = dlt.destinations.postgres(postgres.url.replace(PASSWORD, "wr0ng-s3cret"))
    with pytest.raises(dlt.DestinationError, match=r"^Destination .* Check the user name") as caught:
        dlt.pipeline("p", destination).run(orders(source))
    assert "wr0ng" not in f"{caught.value} {destination!r}"


def test_credentials_as_dlt_lays_them_out(postgres, source, project):
    url = sa.make_url(postgres.url)
    parts = {name: getattr(url, name) for name in ("username", "password", "host", "port", "database")}
    lines = "\n".join(f"{name} = {value!r}" for name, value in parts.items())
    (project / ".dlt/secrets.toml").write_text(f"[destination.postgres.credentials]\n{lines}")
    dlt.pipeline("p", "postgres", "d").run(orders(source))
    assert postgres.rows("SELECT sum(total) FROM d.orders") == [(30,)]

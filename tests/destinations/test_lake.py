"""The filesystem destination: Delta Lake tables that other tools read, and may write to."""

from __future__ import annotations

import datetime as dt
import logging
import os
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import polars
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations.lake import buckets, catalog, delta, table_files
from sql_source.destinations.lake.delta import DeltaLog
from sql_source.destinations.store import Guard, RowSet, Write
from tests.destinations import lake
from tests.destinations.lake import has_text, listed, outside
from tests.destinations.targets import TOTALS, only, orders

both = only("disk", "s3")


def merge(target, *keys, total=0):
    rows = [{"id": key, "total": total} for key in keys]
    return target.run(rows, table_name="orders", write_disposition="merge", primary_key="id")


@pytest.fixture
def folder(project):
    return project / "lake" / "shop_data"


@pytest.fixture
def unjoined(monkeypatch):
    """Keep a file for each load, as a larger table would."""
    monkeypatch.setattr(table_files, "_TINY_BYTES", 0)


# Other readers


@both
def test_other_readers_follow_updates_deletes_and_new_columns(target, source, unjoined):
    source.run("INSERT INTO orders VALUES (3, 30, '2024-01-01 10:06:00')")
    target.run(orders(source))
    for changes in [
        ("ALTER TABLE orders ADD note TEXT", "INSERT INTO orders VALUES (4, 4, '2024-01-02 00:00:00', 'x')"),
        ("UPDATE orders SET total = 2.5 WHERE id = 2", "DELETE FROM orders WHERE id = 3"),
    ]:
        source.run(*changes)
        target.run(orders(source))
        wanted = source.rows("SELECT id, total, note FROM orders ORDER BY id")
        assert outside(target, "orders", "id total note") == wanted
        frame = lake.by_polars(target, "orders").select("id", "total", "note")
        assert frame.sort("id").collect().rows() == wanted
        assert frame.filter(polars.col("id") >= 4).collect().rows() == wanted[-1:]
    assert outside(target, "orders__deleted") == [(3, 30)]
    assert outside(target, "_sql_source_loads", "status") == [("loaded",)] * 3


ID = str(uuid.UUID(int=2**127 + 10))
MOMENT = dt.datetime(2024, 10, 27, 0, 30, 0, 1)
# Each type, a value as DuckDB reads it, and what other readers get.
FORMS = [
    ("BOOLEAN", "true", True),
    ("TINYINT", "-128", -128),
    ("UTINYINT", "255", 255),
    ("UINTEGER", "4294967295", 2**32 - 1),
    ("UBIGINT", "18446744073709551615", Decimal(2**64 - 1)),
    ("HUGEINT", str(2**127 - 1), str(2**127 - 1)),
    ("DECIMAL(9,2)", "-1.5", Decimal("-1.5")),
    ("DECIMAL(38,10)", "9" * 28 + "." + "9" * 10, Decimal("9" * 28 + "." + "9" * 10)),
    ("FLOAT", "0.5", 0.5),
    ("DOUBLE", "5e-324", 5e-324),
    ("VARCHAR", "😀 \0", "😀 \0"),
    ("BLOB", r"\x00\xFF", b"\x00\xff"),
    ("DATE", "0001-01-01", dt.date.min),
    ("TIMESTAMP", "9999-12-31 23:59:59.999999", dt.datetime.max),
    ("TIMESTAMP WITH TIME ZONE", "2024-10-27 02:30:00.000001+02", MOMENT.replace(tzinfo=dt.timezone.utc)),
    ("TIMESTAMP_NS", "2024-01-01 00:00:00.123456789", "2024-01-01 00:00:00.123456789"),
    ("TIME", "23:59:59.999999", "23:59:59.999999"),
    ("INTERVAL", "1 month 00:00:00.000001", "1 month 00:00:00.000001"),
    ("UUID", ID, ID),
    ("JSON", '{"b": 1.10}', '{"b": 1.10}'),
    ("BIGINT[][]", "[[1, NULL], []]", [[1, None], []]),
    ("TIMESTAMP[]", f"['{MOMENT}']", [MOMENT]),
    ("UUID[]", f"[{ID}]", [ID]),
]


@both
def test_other_readers_get_exact_values_and_the_logs_alone_give_the_types_back(target, folder):
    columns = tuple(Column(f"c{place}", type_) for place, (type_, _, _) in enumerate(FORMS))
    table = TableSchema("forms", columns, tuple(column.name for column in columns))
    rows = duck.values(columns, [[text for _, text, _ in FORMS], [None] * len(FORMS)])
    with target.pipeline().open(write=True) as store:
        plain = TableSchema(table.name, columns[:1])  # the table gains Delta's feature for naive times later
        store.commit([Write(plain)], Guard("shop", {}))
        store.commit([Write(table, RowSet(rows, table.names))], Guard("shop", {}))
        store._bucket.delete(catalog.NAME)
    wanted = [tuple(value for _, _, value in FORMS), (None,) * len(FORMS)]
    assert [tuple(row.values()) for row in lake.by_deltalake(target, "forms").to_pylist()] == wanted
    assert lake.by_polars(target, "forms").collect().rows() == wanted
    assert lake.by_polars(target, "forms").filter(polars.col("c1").is_null()).collect().rows() == wanted[1:]
    with target.pipeline().open() as store, store.cursor() as db:
        assert store.tables()["forms"].columns == columns
        assert not duck.rows(db, f"FROM {rows} EXCEPT FROM {store.relation('forms')}")


@only("disk")
@pytest.mark.parametrize("rows", [1000, 600_000], ids=["table", "parquet"])
def test_the_two_zeros_stay_apart_where_values_repeat(target, rows):
    target.run(pa.table({"v": [0.0, -0.0] * (rows // 2)}), table_name="t")
    assert target.rows("SELECT count_if(signbit(v)) FROM t") == [(rows // 2,)]
    assert lake.by_polars(target, "t").filter(1 / polars.col("v") < 0).collect().height == rows // 2


def test_a_path_that_an_old_deltalake_misreads_is_refused_before_the_commit(source, monkeypatch):
    pipeline = dlt.pipeline("p", dlt.destinations.filesystem("a%20lake"), "d")
    monkeypatch.setattr(delta, "_MISREADS_PERCENT", True)
    with pytest.raises(dlt.DestinationError, match=r"has a %\. Use Python 3\.11"):
        pipeline.run(orders(source))
    assert [file for file in Path("a%20lake").rglob("*") if file.suffix in (".parquet", ".json")] == []


# Commits


@only("disk")
def test_a_kill_between_two_tables_logs_loses_and_repeats_nothing(target, source, project, unjoined):
    def load():
        tables = dlt.sql_database(source.url)
        for table in (tables.orders, tables.log):
            table.apply_hints(incremental=dlt.sources.incremental("at"))
        tables.orders.expect_column_values_to_be_between("total", 0, on_fail="quarantine")
        target.run(tables, atomic=True)

    def seen_outside():
        return [outside(target, name) for name in names]

    names = ["orders__deleted", "orders__quarantine", "orders", "log"]
    source.run("CREATE TABLE log AS SELECT id, total, '2024-01-01' AS day, id AS at FROM orders")
    load()
    source.run(
        "DELETE FROM orders WHERE id = 1",
        "INSERT INTO orders VALUES (3, -1, '2024-01-02 00:00:00'), (4, 40, '2024-01-02 00:00:00')",
        "ALTER TABLE log ADD note TEXT",
        "INSERT INTO log VALUES (5, 50, '', 5, 'x')",
    )
    old = seen_outside()
    with lake.moments(project / "lake") as copies:
        load()
    new = seen_outside()
    assert new == [[(1, 10)], [(3, -1)], [(2, 20), (4, 40)], [(1, 10), (2, 20), (5, 50)]]
    assert len(copies) > 8
    for copy in copies:
        lake.restore(project / "lake", copy)
        seen = seen_outside()
        assert all(rows in pair for rows, *pair in zip(seen, old, new, strict=True))
        assert seen[2] == old[2] or seen[:2] == new[:2]
        assert seen == new or len(outside(target, "_sql_source_loads", "load_id")) == 2
        ours = target.rows("SELECT (SELECT max(id) FROM orders), count(*) FROM log")
        assert ours == ([(2, 2)] if copy == copies[0] else [(4, 3)])
        is_reported = "do not see all of it" in str(target.pipeline().status().problems)
        assert is_reported or seen == new or copy == copies[0]
        load()
        assert seen_outside() == new


@only("disk")
def test_a_log_that_cannot_be_written_fails_the_run_and_repeats_no_row(target, monkeypatch):
    def append(n):
        target.run([{"id": n, "total": 0}], table_name="orders", write_disposition="append")

    def refuse(*_, **__):
        raise OSError("No space left on device")

    append(1)
    with monkeypatch.context() as patch, pytest.raises(dlt.DestinationError, match=r"is committed.*No space"):
        patch.setattr(DeltaTable, "create_write_transaction", refuse)
        append(2)
    assert target.pipeline().status().state == "failed"
    append(3)
    assert outside(target, "orders") == [(1, 0), (2, 0), (3, 0)]


def before_the_next(monkeypatch, owner, method, action):
    original = getattr(owner, method)

    def preceded(*arguments, **options):
        monkeypatch.setattr(owner, method, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, preceded)


@both
@pytest.mark.parametrize("step", ["commit", "publish"])
def test_a_run_that_overtakes_ours_is_kept(target, source, monkeypatch, step):
    """Before our commit it makes us try again. After it, it publishes our commit for us."""
    where = (catalog.LakeCatalog, "swap_in") if step == "commit" else (DeltaLog, "create")
    before_the_next(monkeypatch, *where, lambda: target.pipeline("rival").run([{"n": 1}], table_name="other"))
    target.run(orders(source))
    assert target.rows("SELECT sum(total), sum(n) FROM orders, other") == [(30, 2)]
    assert outside(target, "_sql_source_loads", "table_name") == [("orders",), ("other",)]
    assert lake.delta(target, "orders").version() == 0


@only("disk")
def test_a_slow_run_does_not_publish_its_commit_over_a_later_one(target, monkeypatch):
    merge(target, 1)
    before_the_next(monkeypatch, DeltaTable, "create_write_transaction", lambda: merge(target, 1, total=2))
    merge(target, 1, total=1)
    assert outside(target, "orders") == target.rows(TOTALS) == [(1, 2)]


@only("s3")
def test_a_store_that_ignores_conditions_is_refused(target, source, monkeypatch):
    from botocore import handlers

    def drop_conditions(params, **_):
        params.pop("IfMatch", None)
        params.pop("IfNoneMatch", None)

    hook = ("before-parameter-build.s3.PutObject", drop_conditions)
    monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, hook])
    with pytest.raises(dlt.DestinationError, match="conditional writes"):
        target.run(orders(source))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10's deltalake takes no % in a prefix.")
def test_keys_from_the_settings_are_never_sent_with_the_token_of_others(s3, source, monkeypatch):
    from werkzeug.serving import WSGIRequestHandler

    tokens, serve = set(), WSGIRequestHandler.run_wsgi
    monkeypatch.setattr(
        WSGIRequestHandler, "run_wsgi", lambda it: tokens.add(it.headers["x-amz-security-token"]) or serve(it)
    )
    keys = {"aws_access_key_id": "ours", "aws_secret_access_key": "s3cret"}
    pipeline = dlt.pipeline("p", dlt.destinations.filesystem(f"{s3}/a b%20", keys), "d")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "another")
    for _ in range(2):  # `deltalake` first goes to the bucket to add to a log
        pipeline.run(orders(source))
    assert pipeline.dataset()(TOTALS).fetchall() == [(1, 10), (2, 20)]
    assert tokens == {None, ""}


@only("s3")
def test_an_unchanged_table_costs_one_request_and_a_changed_one_few(target, source, caplog):
    def requests():
        caplog.clear()
        with caplog.at_level(logging.INFO, "werkzeug"):
            target.run(orders(source))
        return sum("/orders/" in message for message in caplog.messages)

    first, idle = requests(), requests()
    source.run("UPDATE orders SET total = 21 WHERE id = 2")
    assert (first, idle, requests() <= 9) == (3, 1, True)


# Other writers


@only("disk")
def test_what_another_tool_writes_is_read_from_the_log(target, folder, unjoined):
    merge(target, 1)
    write_deltalake(folder / "orders", pa.table({"id": [2], "total": [5]}), mode="append")
    DeltaTable(folder / "orders").optimize.compact()
    write_deltalake(folder / "theirs", pa.table({"n": [[7]]}))
    assert target.rows("SELECT id, total, n FROM orders, theirs ORDER BY id") == [(1, 0, [7]), (2, 5, [7])]
    merge(target, 2, 3)
    assert outside(target, "orders") == target.rows(TOTALS) == [(1, 0), (2, 0), (3, 0)]


@only("disk")
@pytest.mark.parametrize("change", ["append", "compact"])
def test_another_tool_that_writes_during_our_commit_doubles_no_row(
    target, folder, monkeypatch, unjoined, change
):
    def interfere():
        if change == "append":
            write_deltalake(folder / "orders", pa.table({"id": [9], "total": [9]}), mode="append")
        else:
            DeltaTable(folder / "orders").optimize.compact()

    merge(target, 1)
    merge(target, 2)
    before_the_next(monkeypatch, DeltaTable, "create_write_transaction", interfere)
    merge(target, 1, total=1)
    wanted = [(1, 1), (2, 0), (9, 9)][: 3 if change == "append" else 2]
    assert outside(target, "orders") == target.rows(TOTALS) == wanted


@only("disk")
@pytest.mark.parametrize("tool", ["compact and vacuum", "vacuum with no entry in the log"])
def test_a_killed_load_whose_files_were_vacuumed_is_neither_published_nor_forgotten(
    target, source, project, folder, unjoined, tool
):
    target.run(orders(source))
    source.run("INSERT INTO orders VALUES (3, 30, '2024-01-02 00:00:00')")
    target.run(orders(source))
    source.run("UPDATE orders SET total = 31 WHERE id = 3")
    with lake.moments(project / "lake") as copies:
        target.run(orders(source))
    lake.restore(project / "lake", copies[1])
    if tool == "compact and vacuum":
        DeltaTable(folder / "orders").optimize.compact()
    for file in set(folder.glob("orders/*.parquet")) - listed(folder / "orders"):
        file.unlink()
    with pytest.raises(dlt.DestinationError, match="move the table's folder away"):
        target.run(orders(source))
    assert target.pipeline().status().state == "failed"
    assert outside(target, "orders") == [(1, 10), (2, 20), (3, 30)]
    (folder / "orders").rename(project / "aside")
    target.run(orders(source))
    assert outside(target, "orders") == [(1, 10), (2, 20), (3, 31)]


@only("disk")
def test_a_table_that_we_would_break_is_refused_and_left_whole(target, folder, monkeypatch):
    monkeypatch.setenv("DESTINATION__FILESYSTEM__KEEP_SECONDS", "0")
    merge(target, 1)
    DeltaTable(folder / "orders").alter.add_constraint({"small": "total < 5"})
    write_deltalake(folder / "parted", pa.table({"id": [1], "total": [2]}), partition_by="id")
    with pytest.raises(dlt.DestinationError, match=r"orders in .* has constraints"):
        merge(target, 2, total=9)
    with pytest.raises(dlt.DestinationError, match="has partitions"):
        target.run([{"id": 2}], table_name="parted")
    target.run([{"id": 2}], table_name="other", refresh="drop_data")
    assert (outside(target, "orders"), outside(target, "parted")) == ([(1, 0)], [(1, 2)])


# Files


@only("disk")
def test_old_files_go_when_readers_have_had_their_time(target, source, folder, monkeypatch):
    target.run(orders(source, None))
    (first,) = listed(folder / "orders")
    stale, young, foreign = (
        folder / "orders" / f"sql-source-{n}.parquet" for n in ("a" * 32, "b" * 32, "mine")
    )
    for file in (stale, young, foreign):
        file.touch()
    for file in (stale, foreign):
        os.utime(file, (0, 0))
    target.run(orders(source, None))
    assert first.exists()
    monkeypatch.setenv("DESTINATION__FILESYSTEM__KEEP_SECONDS", "0")
    target.run(orders(source, None))
    assert set(folder.glob("orders/*.parquet")) == {*listed(folder / "orders"), young, foreign}


@only("disk")
def test_a_masked_key_leaves_the_log_and_the_files_of_killed_runs(target, sqlite, folder):
    sqlite.run(
        "CREATE TABLE orders (id TEXT PRIMARY KEY, at INTEGER)", "INSERT INTO orders VALUES ('a@clear', 1)"
    )
    target.run(orders(sqlite))
    DeltaTable(folder / "orders").create_checkpoint()
    (file,) = listed(folder / "orders")
    file.with_name(f"sql-source-{'a' * 32}.parquet").write_bytes(file.read_bytes())
    assert has_text(folder / "orders" / "_delta_log", "@clear")
    target.run(orders(sqlite).add_map(lambda row: row | {"id": "#"}), refresh="drop_data")
    assert not has_text(folder, "@clear")
    assert lake.by_polars(target, "orders").collect().rows() == [("#", 1)]


@only("disk")
def test_a_commit_whose_files_a_refresh_has_swept_writes_them_again(target, monkeypatch):
    def refresh():
        target.pipeline("rival").run([{"n": 1}], table_name="other", refresh="drop_data")

    before_the_next(monkeypatch, catalog.LakeCatalog, "swap_in", refresh)
    merge(target, 1)
    assert outside(target, "orders") == [(1, 0)]


@only("disk")
def test_a_merge_opens_only_the_files_near_its_keys_and_small_files_are_joined(
    target, folder, monkeypatch, unjoined
):
    monkeypatch.setattr(table_files, "_MOST_SMALL_FILES", 3)
    merge(target, 1)
    (first,) = listed(folder / "orders")
    opened = []
    monkeypatch.setattr(buckets.Disk, "get", lambda _, name, __: opened.append(folder / name) or opened[-1])
    merge(target, 2)
    merge(target, 2, 3, total=1)
    merge(target, 4)
    assert first not in opened
    assert first in listed(folder / "orders")
    assert len(listed(folder / "orders")) == 3
    merge(target, 5)
    assert len(listed(folder / "orders")) == 1
    assert outside(target, "orders") == [(1, 0), (2, 1), (3, 1), (4, 0), (5, 0)]


def test_bad_places(s3, source, project):
    (project / "file").touch()
    for name in (catalog.NAME, "manifest.json"):
        (project / name / "d").mkdir(parents=True)
        (project / name / "d" / name).write_text("{}")
    for place, message in [
        (f"{s3}-gone", "Check the bucket"),
        (f"{s3}/a//b", "no //"),
        ("gs://x", "s3://bucket"),
        ("file/x", "Choose a"),
        (catalog.NAME, "is damaged"),
        ("manifest.json", "is damaged"),
    ]:
        with pytest.raises(dlt.SqlSourceError, match=message):
            dlt.pipeline("p", dlt.destinations.filesystem(place), "d").run(orders(source))


def test_a_folder_whose_name_looks_like_a_pattern(source):
    pipeline = dlt.pipeline("p", dlt.destinations.filesystem("it's [a]/id=7"))
    pipeline.run(orders(source))
    assert pipeline.dataset()(TOTALS).fetchall() == [(1, 10), (2, 20)]

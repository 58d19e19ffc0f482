"""An unfit value is a problem for as long as the source has it."""

import pytest
import sqlalchemy as sa

import sql_source
from sql_source import incremental, sql_table
from tests.pipelines.copies import copied, ids, load, pipeline

SCD2 = {"disposition": "merge", "strategy": "scd2"}
FAR = 900_000  # the cursor does not read again what lies this far behind


def fill(db, key="PRIMARY KEY"):
    db.run(
        f"CREATE TABLE t (id INTEGER {key}, n INTEGER, v INTEGER)",
        f"INSERT INTO t VALUES (1, 1, 'secret'), (2, 2, 'secret'), (3, 3, 3), (4, {FAR}, 'odd')",
    )


def table(db, **hints):
    return sql_table(db.url, "t", **{"incremental": incremental("n"), **hints})


def standing(copy=None):
    alerts = (copy or pipeline()).status().tables["t"].alerts
    return next((alert for alert in alerts if alert.kind == "unfit_values"), None)


@pytest.mark.parametrize(
    ("key", "hints"),
    [
        ("PRIMARY KEY", {}),
        ("PRIMARY KEY", {"audit_rows": 3}),
        ("PRIMARY KEY", {"write_disposition": "merge", "incremental": incremental("n", 1)}),
        ("PRIMARY KEY", {"write_disposition": "append"}),
        ("PRIMARY KEY", {"write_disposition": SCD2}),
        ("", {}),
        ("", {"incremental": None}),
    ],
    ids=["merge", "slices", "bounded", "append", "scd2", "keyless", "replace"],
)
def test_it_stands_until_the_row_is_corrected_or_deleted(sqlite, key, hints):
    def counted():
        for _ in range(2 if "audit_rows" in hints else 1):
            info = load(table(sqlite, **hints))
        found = standing()
        assert ("unfit" in str(info.warnings)) == bool(found)
        return found and (found.rows, found.since)

    fill(sqlite, key)
    _, since = counted()
    sqlite.run("UPDATE t SET v = 1 WHERE id = 1")
    assert counted() == (2, since)
    sqlite.run("DELETE FROM t WHERE id = 2", "UPDATE t SET v = NULL WHERE id = 4")
    assert counted() is None


def test_rows_with_no_key_are_counted_once_and_a_repair_ends_it(sqlite):
    fill(sqlite, "")
    load(table(sqlite, audit_rows=1))
    sqlite.run(f"INSERT INTO t VALUES (5, {FAR}, 'odd')")
    assert [load(table(sqlite, audit_rows=1)).unfit_values for _ in range(2)] == [1, 0]
    assert standing().rows == 4
    sqlite.run("UPDATE t SET v = 0")
    pipeline().reconcile(table(sqlite), repair=True)
    assert pipeline().status().state == "ok"


def test_a_run_says_nothing_of_the_rows_that_only_a_backfill_reads(sqlite):
    fill(sqlite, "")
    load(table(sqlite, incremental=incremental("n", 0, end_value=3)))
    for _ in range(2):
        load(table(sqlite, incremental=incremental("n", 3)))
    assert standing().rows == 3


def test_the_next_step_keeps_a_zero_date(mysql):
    mysql.run(
        "SET sql_mode = ''",
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, v DATE)",
        f"INSERT INTO t VALUES (1, 1, '0000-00-00'), (2, {FAR}, '2024-01-01'), (3, {FAR}, NULL)",
    )
    load(table(mysql, audit_rows=1))
    assert "type_adapter_callback" in standing().next_step
    as_text = lambda type_: sa.Text if isinstance(type_, sa.Date) else type_  # noqa: E731
    load(table(mysql, audit_rows=1, type_adapter_callback=as_text))
    assert (copied("id, v")[0], pipeline().status().state) == ((1, "0000-00-00"), "ok")


def test_a_new_mask_takes_the_texts_away(sqlite):
    fill(sqlite)
    load(table(sqlite))
    sqlite.run("UPDATE t SET v = 1 WHERE id = 1")
    load(table(sqlite))
    load(table(sqlite).add_map(lambda row: {**row, "v": row["v"] and 0}))
    assert (copied("value", "_sql_source_unfit"), standing().rows) == ([(None,)] * 3, 2)


@pytest.mark.parametrize(
    ("backend", "rename"),
    [
        ("sqlalchemy", lambda row: {"id": row["id"], "n": row["n"], "amount": row["v"]}),
        ("pyarrow", lambda rows: rows.rename_columns(["id", "n", "amount"])),
    ],
)
def test_a_map_that_renames_the_column_does_not_hide_it(sqlite, backend, rename):
    fill(sqlite)
    load(table(sqlite, backend=backend).add_map(rename))
    assert "3 unfit values of amount" in standing().summary


@pytest.mark.parametrize(
    ("hints", "needs_repair"),
    [({}, False), ({"incremental": incremental("n", 1)}, False), ({"audit_rows": 2}, True)],
    ids=["whole", "bounded", "slices"],
)
def test_a_corrected_key_leaves_the_quarantine(sqlite, hints, needs_repair):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, n INT)")
    sqlite.insert("t", [(1, 1), ("two", 2), (3, FAR)])
    load(table(sqlite, **hints))
    sqlite.run("UPDATE t SET id = 2 WHERE n = 2")
    for _ in range(2):
        load(table(sqlite, **hints))
    if needs_repair:
        pipeline().reconcile(table(sqlite, **hints), repair=True)
    assert (ids(), pipeline().status().state) == ([1, 2, 3], "ok")


def test_a_comparison_of_every_key_clears_only_the_corrected_one(sqlite, monkeypatch):
    monkeypatch.setattr("sql_source.sources.sql.audit.ROWS_A_RUN", 2)
    sqlite.run("CREATE TABLE t (id INT, part INT, n INT, PRIMARY KEY (id, part))")
    sqlite.insert("t", [(1, "one", 1), (2, "two", 2), (3, 3, FAR)])
    load(table(sqlite))
    sqlite.run("UPDATE t SET part = 2 WHERE id = 2")
    load(table(sqlite))
    assert (ids(), ids("t__quarantine")) == ([2, 3], [1])


def test_an_unfit_key_beyond_the_bounds_stays_in_quarantine(sqlite):
    sqlite.run("CREATE TABLE t (id INT PRIMARY KEY, n INT)", "INSERT INTO t VALUES ('one', 1), (2, 9)")
    load(table(sqlite, incremental=incremental("n", 5)))
    load(table(sqlite, incremental=incremental("n", 0, end_value=5)))
    pipeline().reconcile(table(sqlite, incremental=incremental("n", 5)), repair=True)
    assert copied("n", "t__quarantine") == [(1,)]


@pytest.mark.parametrize("kind", ["postgres", "mysql", "sqlite", "filesystem"])
def test_every_destination_ends_an_entry(sqlite, kind, request):
    place = {"sqlite": "out.db", "filesystem": "lake"}.get(kind) or request.getfixturevalue(kind).url
    dataset = place.rpartition("/")[2].partition(".")[0]
    copy = pipeline(destination=getattr(sql_source.destinations, kind)(place), dataset_name=dataset)
    fill(sqlite)
    copy.run(table(sqlite))
    sqlite.run("UPDATE t SET v = 1 WHERE id = 1")
    copy.run(table(sqlite))
    with copy.open() as store, store.cursor() as db:
        entries = f"SELECT count(*), count(ended_at) FROM {store.relation('_sql_source_unfit')}"
        assert (db.execute(entries).fetchall(), standing(copy).rows) == ([(3, 1)], 2)

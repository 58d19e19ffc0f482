"""`load_columns=True`: every written row says which run wrote it, and nothing else notices."""

import pyarrow as pa
import pytest

import sql_source as dlt
from sql_source.sources.memory import MemorySource
from tests.destinations.targets import only, orders

SCD2 = {"disposition": "merge", "strategy": "scd2"}


def run(target, data, **options):
    return target.pipeline(load_columns=True).run(data, **options)


def loads(target):
    """Each row's load, as a model that joins `_dlt_loads` sees it."""
    joined = "orders JOIN _dlt_loads ON load_id = _dlt_load_id AND status = 0"
    return target.rows(f"SELECT id, _dlt_load_id FROM {joined} ORDER BY ALL")


def written_last(target):
    latest = "_loaded_at = (SELECT max(_loaded_at) FROM orders)"
    return [row for (row,) in target.rows(f"SELECT id FROM orders WHERE {latest} ORDER BY id")]


def test_only_the_rows_that_a_run_writes_are_stamped(target, source):
    first = run(target, orders(source))
    source.run("INSERT INTO orders VALUES (3, 30, '2020-01-01')", "UPDATE orders SET total = 0 WHERE id = 1")
    second = run(target, orders(source))
    idle = run(target, orders(source)).tables["orders"]

    assert loads(target) == [(1, second.dlt_load_id), (2, first.dlt_load_id), (3, second.dlt_load_id)]
    assert written_last(target) == [1, 3]
    assert (idle.rows_loaded, idle.warnings, second.tables["orders"].warnings) == (0, [], [])
    assert target.rows("SELECT count(*) FROM _dlt_loads") == [(2,)]
    assert float(first.dlt_load_id) == pytest.approx(first.started_at.timestamp(), abs=1e-3)


@only("duckdb")
def test_a_replay_and_a_repair_stamp_rows_without_the_option(target, source):
    def checked(least):
        resource = orders(source, audit_rows=0)
        resource.expect_column_values_to_be_between("total", least, on_fail="quarantine")
        resource.expect_table_columns_to_match_ordered_list(["id", "total", "at"])
        return resource

    run(target, checked(15))
    assert written_last(target) == [2]
    target.pipeline().replay_quarantine(checked(0))
    assert written_last(target) == [1]
    assert target.pipeline().reconcile(checked(0)).in_sync

    source.run("INSERT INTO orders VALUES (3, 30, '2020-01-01')")
    repair = target.pipeline().reconcile(checked(0), repair=True).repair
    assert written_last(target) == [3]
    assert loads(target)[-1] == (3, repair.dlt_load_id)


@only("duckdb", "postgres")
def test_scd2_opens_no_version_for_them_and_stamps_the_one_that_it_closes(target, source):
    first = run(target, orders(source, None, write_disposition=SCD2))
    source.run("UPDATE orders SET total = 0 WHERE id = 1")
    second = run(target, orders(source, None, write_disposition=SCD2))
    assert loads(target) == [(1, first.dlt_load_id), (1, second.dlt_load_id), (2, first.dlt_load_id)]
    assert written_last(target) == [1, 1]


@only("duckdb")
def test_rows_with_no_key_are_recognised_after_the_option_is_turned_on(target, source, monkeypatch):
    target.run(orders(source, primary_key=()))
    source.run("INSERT INTO orders VALUES (3, 30, '2024-01-01 10:05:00')")
    monkeypatch.setenv("LOAD_COLUMNS", "true")
    for _ in range(2):
        assert (
            not target.run(orders(source, primary_key=()), schema_contract="freeze").tables["orders"].warnings
        )
    assert target.rows("SELECT id, _loaded_at NOTNULL FROM orders ORDER BY id") == [
        (1, False),
        (2, False),
        (3, True),
    ]


@only("duckdb", "sqlite")
def test_a_large_replace_with_a_quarantine(target):

    rows = pa.table({"id": range(2000), "text": ["x" * 10_000] * 2000})
    for _ in range(2):
        resource = dlt.Resource("orders", MemorySource("orders", rows.to_reader(500)))
        resource.expect_column_values_to_be_between("id", 1, on_fail="quarantine")
        info = run(target, resource, write_disposition="replace")
        counts = "SELECT _dlt_load_id, count(_loaded_at) FROM orders GROUP BY ALL"
        assert target.rows(counts) == [(info.dlt_load_id, 1999)]
    assert target.pipeline().dataset().orders__quarantine.arrow().column_names[2:] == ["_load_id", "_failed"]


@only("duckdb")
def test_a_column_of_the_source_keeps_its_name_unless_it_comes_later(target, source):
    source.run("ALTER TABLE orders ADD _loaded_at TEXT DEFAULT 'theirs'")
    notes = run(target, orders(source)).tables["orders"].notes
    source.run("ALTER TABLE orders ADD _dlt_load_id TEXT DEFAULT 'later'")
    info = run(target, orders(source))
    assert "_loaded_at is the source's own column" in notes[0]
    assert target.rows("SELECT DISTINCT _loaded_at, _dlt_load_id, _dlt_load_id_2 FROM orders") == [
        ("theirs", info.dlt_load_id, "later")
    ]


@only("duckdb")
def test_another_pipeline_on_the_table_fills_them_too(target, source):
    run(target, orders(source, write_disposition="merge"))
    source.run("INSERT INTO orders VALUES (3, 30, '2024-01-02')")
    other = target.pipeline("other").run(orders(source, write_disposition="merge"))
    assert loads(target)[-1] == (3, other.dlt_load_id)
    assert not other.tables["orders"].warnings

import re

import duckdb
import pytest
import sqlalchemy as sa

from sql_source import ConfigError, SourceError, incremental, sql_table
from tests.pipelines.copies import copied, ids, load, pipeline, table


def fill(db):
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, n INTEGER, v INTEGER)")
    db.insert("t", [(1, 1, 1), (2, 2, 2), (3, 900_000, 3)])


def drift(db):
    db.run("DELETE FROM t WHERE id = 1", "UPDATE t SET v = 20 WHERE id = 2", "INSERT INTO t VALUES (4, 4, 4)")


def counts(resource, **options):
    (found,) = pipeline().reconcile(resource, **options).tables.values()
    return found.missing, found.extra, found.changed


@pytest.mark.parametrize("disposition", ["merge", "append", "replace"])
def test_it_finds_and_mends_what_no_cursor_sees(db, disposition):
    fill(db)
    resource = table(db, "n").apply_hints(write_disposition=disposition)
    load(resource)
    drift(db)
    found = pipeline().reconcile(resource).tables["t"]
    assert (found.missing_keys, found.extra_keys, found.changed_keys) == (
        [{"id": 4}],
        [{"id": 1}],
        [{"id": 2}],
    )
    assert ids() == [1, 2, 3]
    assert counts(resource, repair=True) == (1, 1, 1)
    assert copied() == db.rows("SELECT * FROM t ORDER BY id")
    assert pipeline().reconcile(resource).in_sync
    assert pipeline().state["tables"]["t"]["mark"] == 900_000
    assert re.search(
        rf"t +loaded .* {disposition} +n = 900000", str(pipeline().reconcile(resource, True).repair)
    )


def test_keys_alone_find_missing_and_extra_rows(sqlite):
    fill(sqlite)
    load(table(sqlite, "n"))
    drift(sqlite)
    statements = []
    sa.event.listen(sqlite.engine, "connect", lambda driver, _: driver.set_trace_callback(statements.append))
    assert counts(sql_table(sqlite.engine, "t", incremental=incremental("n")), keys_only=True) == (1, 1, 0)
    assert [s for s in statements if "t.id" in s] and not [s for s in statements if "t.v" in s]


def test_rows_without_a_key_are_counted(sqlite):
    sqlite.run("CREATE TABLE t (n INTEGER)", "INSERT INTO t VALUES (1), (1), (1), (900000)")
    load(table(sqlite, "n"))
    sqlite.run("DELETE FROM t WHERE rowid = 1", "INSERT INTO t VALUES (2), (2)")
    (repair,) = pipeline().reconcile(table(sqlite, "n"), repair=True).tables.values()
    assert (repair.missing, repair.extra) == (2, 1)
    assert copied() == [(1,), (1,), (2,), (2,), (900_000,)]


def test_its_verdict_names_the_rows_that_did_not_arrive_as_they_are(sqlite):
    fill(sqlite)
    resource = table(sqlite, "n").expect_column_values_to_be_between("id", 0, 9, on_fail="quarantine")
    load(resource)
    assert str(pipeline().reconcile(resource)).startswith("The copy equals the source.")
    sqlite.run("INSERT INTO t VALUES (8, 8, 'plenty'), (10, 10, 1), (11, 11, 1)")
    load(resource)
    found = pipeline().reconcile(resource)
    assert (found.in_sync, found.tables["t"].quarantined, found.tables["t"].unfit) == (True, 2, 1)
    assert "apart from" in str(found)
    assert "t: the quarantine holds 2 rows." in str(found)


def test_it_respects_the_range_the_filters_the_maps_and_the_quarantine(sqlite):
    fill(sqlite)
    sqlite.insert("t", [(0, 0, 0), (5, 5, -1), (6, 6, 6)])

    def resource(**options):
        kept = table(sqlite, "n", **options).add_filter(lambda row: row["id"] != 6)
        masked = kept.add_map(lambda row: row | {"id": f"#{row['id']}"})
        return masked.expect_column_values_to_be_between("v", 0, on_fail="quarantine")

    load(resource(initial_value=2))
    load(resource(initial_value=1, end_value=2))
    assert counts(resource(initial_value=2)) == (0, 0, 0)
    sqlite.run("UPDATE t SET v = -2 WHERE id = 2", "DELETE FROM t WHERE id = 5")
    assert counts(resource(initial_value=2), repair=True) == (0, 0, 1)
    assert (ids(), ids("t__quarantine")) == (["#1", "#2", "#3"], ["#2"])


def test_a_repair_closes_scd2_rows(sqlite):
    fill(sqlite)
    resource = table(sqlite, "n").apply_hints(write_disposition={"disposition": "merge", "strategy": "scd2"})
    load(resource)
    drift(sqlite)
    pipeline().reconcile(resource, repair=True)
    assert copied("v, _dlt_valid_to IS NULL") == [(1, False), (2, False), (3, True), (4, True), (20, True)]


def test_an_empty_or_unreachable_source_wipes_nothing_unasked(sqlite):
    fill(sqlite)
    resource = table(sqlite, "n")
    load(resource)
    sqlite.run("DELETE FROM t")
    with pytest.raises(SourceError, match="allow_empty"):
        pipeline().reconcile(resource, repair=True)
    assert ids() == [1, 2, 3]
    pipeline().reconcile(resource, repair=True, allow_empty=True)
    assert ids() == []


HIDING = {
    "the map <lambda>": lambda db: table(db).add_map(lambda row: row | {"v": 0}),
    "the filter <lambda>": lambda db: table(db).add_filter(lambda row: row["id"] > 1),
    "the exclusion of v": lambda db: sql_table(db.url, "t", excluded_columns=["v"]),
    "the check expect_": lambda db: table(db).expect_column_values_to_not_be_null("v"),
    "another query": lambda db: sql_table(db.url, "t", query="SELECT id, n, 0 AS v FROM t"),
    "without the column v": lambda db: sql_table(
        db.url, "t", table_adapter_callback=lambda t: t._columns.remove(t.c.v)
    ),
}


@pytest.mark.parametrize("in_package", [False, True])
@pytest.mark.parametrize("hider", HIDING)
def test_a_repair_needs_all_that_the_table_was_loaded_through(sqlite, hider, in_package):
    fill(sqlite)
    if in_package:
        pipeline().extract(HIDING[hider](sqlite))
        pipeline().load()
    else:
        load(HIDING[hider](sqlite))
    before = copied()
    drift(sqlite)
    with pytest.raises(ConfigError, match=hider):
        pipeline().reconcile(table(sqlite), repair=True)
    assert copied() == before
    assert counts(HIDING[hider](sqlite), repair=True)[0] == 1


@pytest.mark.parametrize("on_delete", ["keep", "archive"])
def test_rows_that_a_repair_leaves_are_reported(sqlite, on_delete):
    fill(sqlite)
    resource = table(sqlite, "n").apply_hints(on_delete=on_delete)
    load(resource)
    pipeline().run([{"mine": 1}], table_name="t__deleted")
    sqlite.run("DELETE FROM t WHERE id = 1")
    for repair in (False, True):
        found = pipeline().reconcile(resource, repair)
        assert (found.in_sync, found.tables["t"].kept) == (on_delete == "keep", 1)
        assert re.search("apart from the rows(?s:.*)keeps 1 row that the source lacks", str(found))


@pytest.mark.parametrize("repair", [False, True], ids=["audit", "repair"])
def test_a_second_row_for_a_key_is_found_and_removed(sqlite, repair):
    fill(sqlite)
    load(resource := table(sqlite, "n"))
    with duckdb.connect("copy.duckdb") as copy:
        copy.execute(f"INSERT INTO {pipeline().dataset_name}.t VALUES (1, 1, 1), (2, 5, 5)")
    assert counts(resource, repair=repair) == (0, 0, 2)
    if not repair:
        load(resource)
    assert copied() == sqlite.rows("SELECT * FROM t ORDER BY id")

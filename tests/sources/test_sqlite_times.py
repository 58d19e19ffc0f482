"""Numbers in SQLite's time columns, which have one unit for each column."""

from __future__ import annotations

import datetime as dt

import pytest

from sql_source import incremental, sql_table
from sql_source.sources.sql import catalog
from sql_source.sources.sql.cursor import Cursor
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import render
from tests.sources.copies import load, texts

MS_1972, MS_1990, S_2024 = 63_072_000_000, 631_152_000_000, 1_704_067_200


def fill(sqlite, *values, declared="DATETIME"):
    sqlite.run(
        f"CREATE TABLE IF NOT EXISTS t (id INTEGER PRIMARY KEY, at {declared})",
        "CREATE VIEW IF NOT EXISTS v AS SELECT * FROM t",
        *(f"INSERT INTO t VALUES (NULL, {value!r})" for value in values),
    )


def times(name):
    return [at and at.removesuffix(" 00:00:00") for _, at in texts(name)]


@pytest.mark.parametrize("name", ["t", "v"])
@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("DATETIME", {MS_1972: "1972-01-01", MS_1990: "1990-01-01", -86_400_000: "1969-12-31"}),
        ("DATE", {2_678_400_000: "1970-02-01", MS_1990: "1990-01-01", 0: "1970-01-01"}),
        ("DATETIME", {MS_1972 * 1000: "1972-01-01", MS_1990 * 1000: "1990-01-01"}),
        ("DATETIME", {S_2024 * 10**9 + 1: "2024-01-01 00:00:00.000000001"}),
        ("DATETIME", {S_2024: "2024-01-01", 253_402_214_400: "9999-12-31", 2_592_000: "1970-01-31"}),
        ("DATE", {2460310.5: "2024-01-01", 5373483.5: "9999-12-31", 19723: None}),
        ("DATE", {19723: None, "2024-01-01": "2024-01-01"}),
        ("DATETIME", {253_402_300_799: None}),
        ("DATETIME", {MS_1972: None, 2024: None}),
        ("DATETIME", {S_2024: None, S_2024 * 1000: "2024-01-01", 2460310.5: None}),
    ],
)
def test_a_columns_numbers_share_one_unit_or_are_unfit(sqlite, reader, name, declared, expected):
    fill(sqlite, *expected, declared=declared)
    info = load(sql_table(sqlite.url, name))
    assert times(name) == list(expected.values())
    assert info.tables[name].unfit_values == list(expected.values()).count(None)


@pytest.mark.parametrize("name", ["t", "v"])
def test_the_unit_is_kept_between_runs(sqlite, name):
    fill(sqlite, MS_1990)
    load(sql_table(sqlite.url, name, incremental=incremental("id")))
    sqlite.run("DELETE FROM t", "INSERT INTO t VALUES (2, 2678400000)")  # alone, it would be 2054 in seconds
    load(sql_table(sqlite.url, name, incremental=incremental("id")))
    assert times(name)[-1] == "1970-02-01"


@pytest.mark.parametrize("name", ["t", "v"])
@pytest.mark.parametrize(("start", "expected"), [("1971-01-01", ["1972-01-01"]), ("1980-01-01", [])])
def test_a_cursor_compares_in_the_columns_unit(sqlite, name, start, expected):
    def run():
        load(sql_table(sqlite.url, name, primary_key="id", incremental=incremental("at", start)))

    fill(sqlite, MS_1972, MS_1990)
    run()
    assert times(name) == [*expected, "1990-01-01"]
    fill(sqlite, S_2024 * 1000, S_2024, 20240101)  # the last two are unfit, and their rows still arrive
    run()
    assert times(name) == [*expected, "1990-01-01", "2024-01-01", None, None]


@pytest.mark.parametrize("cursor", ["in_seconds", "in_millis", "as_text"])
def test_each_time_column_of_a_table_has_its_own_unit(sqlite, cursor):
    sqlite.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, in_seconds DATETIME, in_millis DATETIME, as_text DATETIME)",
        f"INSERT INTO t VALUES (1, {MS_1972 // 1000}, {MS_1972}, '1972-01-01')",
        f"INSERT INTO t VALUES (2, {MS_1990 // 1000}, {MS_1990}, '1990-01-01')",
    )
    load(sql_table(sqlite.url, "t", incremental=incremental(cursor, "1980-01-01")))
    assert [tuple(row) for row in texts("t")] == [("2", *["1990-01-01 00:00:00"] * 3)]


def test_a_backfill_of_the_early_seventies(sqlite):
    fill(sqlite, MS_1972, MS_1990)
    load(sql_table(sqlite.url, "t", incremental=incremental("at", "1971-01-01", end_value="1973-01-01")))
    assert times("t") == ["1972-01-01"]


@pytest.mark.parametrize("value", [MS_1990, "1990-01-01"])
def test_an_increment_goes_through_the_index(sqlite, value):
    fill(sqlite, value)
    sqlite.run("ALTER TABLE t ADD note TEXT", "CREATE INDEX by_time ON t (at)")
    database = Database.of(sqlite.url)
    table = catalog.select_table(database, catalog.reflect(database, None, ["t"])["t"])
    rows = Cursor(incremental("at", dt.datetime(2024, 1, 1)), database, table, {}).narrow()
    with database.connect() as connection:
        query, parameters = render(connection, rows.select(rows.column("note")))
        plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", tuple(parameters)).all()
    assert "by_time" in str(plan)
    assert "SCAN" not in str(plan)

"""Every awkward value arrives exactly, or is recorded as unfit."""

from __future__ import annotations

import itertools
import json
import sqlite3
from collections import Counter

import pytest
import sqlalchemy as sa

import sql_source
from tests.databases import Database
from tests.servers import IS_MARIADB
from tests.sources import cases
from tests.sources.cases import Case, Unfit
from tests.sources.copies import ask, column_types, copied, load, texts

# Settings that change how the server prints values.
ODD_POSTGRES = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": -5,
    "bytea_output": "escape",
    "TimeZone": "Europe/Amsterdam",
}


def prepare(db: Database) -> tuple[dict[str, Case], list[str]]:
    """The cases by name, and the statements that must come before them."""
    if db.kind == "postgres":
        name = sa.make_url(db.url).database
        listed, statements = cases.POSTGRES, [*cases.POSTGRES_TYPES]
        statements += [f"ALTER DATABASE {name} SET {key} = '{value}'" for key, value in ODD_POSTGRES.items()]
    elif db.kind == "mysql":
        listed = cases.MYSQL + (cases.MARIADB if IS_MARIADB else cases.ORACLE_MYSQL)
        statements = ["SET sql_mode = 'ALLOW_INVALID_DATES,NO_BACKSLASH_ESCAPES'"]
    else:
        listed, statements = cases.SQLITE, ["PRAGMA synchronous = off"]
    return {f"t{number}": case for number, case in enumerate(listed)}, statements


def fill_tables(db: Database) -> dict[str, Case]:
    """A table for each case, so that no odd value sends its neighbours down a slower path."""
    tables, statements = prepare(db)
    for name, case in tables.items():
        values = ", ".join(f"({row}, {sql})" for row, sql in enumerate(case.values))
        statements.append(f"CREATE TABLE {name} (id int PRIMARY KEY, v {case.declared})")
        statements.append(f"INSERT INTO {name} VALUES {values}")
    db.run(*statements)
    return tables


def fill_wide_table(db: Database) -> int:
    """One table, with a column for each case. Returns its rows."""
    columns, statements = prepare(db)
    declared = ", ".join(f"{name} {case.declared}" for name, case in columns.items())
    rows = list(itertools.zip_longest(*(case.values for case in columns.values()), fillvalue="NULL"))
    inserts = (f"INSERT INTO t VALUES ({id_}, {', '.join(row)})" for id_, row in enumerate(rows))
    db.run(*statements, f"CREATE TABLE t (id int, {declared})", *inserts)
    return len(rows)


def differences(tables: dict[str, Case]) -> list[str]:
    notes, *contents = ask(
        "SELECT table_name, row_key, value FROM _sql_source_unfit",
        *(f"SELECT id, typeof(v), v::VARCHAR FROM {name} ORDER BY id" for name in tables),
    )
    unfit = {(name, json.loads(key)["id"]): Unfit(text) for name, key, text in notes}
    found = []
    for (name, case), rows in zip(tables.items(), contents, strict=True):
        arrived = [(type_, unfit.get((name, id_)) if v is None else v) for id_, type_, v in rows]
        for (sql, expected), got in zip(case.values.items(), arrived, strict=True):
            found += [f"{case.declared} {sql}: {got}"] if got != (case.type, expected) else []
    return found


def test_values_arrive_exactly(db, reader):
    tables = fill_tables(db)
    load(sql_source.sql_database(db.url))
    assert not (wrong := differences(tables)), "\n".join(wrong)


@pytest.mark.parametrize("key", ["id", None], ids=["keyed", "keyless"])
def test_odd_values_are_recognised_when_read_again(db, key, monkeypatch):
    rows = fill_wide_table(db)
    table = sql_source.sql_table(db.url, "t", incremental=sql_source.incremental("id"), primary_key=key)
    assert load(table).tables["t"].rows_loaded == rows
    monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", "false")
    again = load(table).tables["t"]
    assert (again.rows_held, again.rows_loaded, again.unfit_values) == (rows, 0, 0)


def test_a_query_gives_the_values_of_its_table(db):
    fill_wide_table(db)
    load([sql_source.sql_table(db.url, "t"), sql_source.sql_table(db.url, "q", query="SELECT * FROM t")])
    # A result tells less of an array's items than a table does.
    ours, theirs = column_types("q"), column_types("t")
    names = [name for name in ours if ours[name] == theirs[name] or "[" not in ours[name]]
    same = ", ".join(f"bool_and(q.{name} IS NOT DISTINCT FROM t.{name})" for name in names)
    ((verdicts,),) = ask(f"SELECT {same} FROM q JOIN t USING (id)")
    assert dict(zip(names, verdicts, strict=True)) == dict.fromkeys(names, True)


@pytest.mark.parametrize(
    ("kind", "driver", "options"),
    [
        ("postgres", "postgresql+psycopg", {}),
        ("postgres", "postgresql+pg8000", {}),
        ("postgres", "postgresql+psycopg2", {"client_encoding": "latin1", "isolation_level": "AUTOCOMMIT"}),
        ("mysql", "mysql+pymysql", {"connect_args": {"charset": "latin1"}, "isolation_level": "AUTOCOMMIT"}),
        ("sqlite", "sqlite", {"connect_args": {"detect_types": sqlite3.PARSE_DECLTYPES}}),
    ],
)
def test_a_users_engine_gives_the_same_values(request, reader, kind, driver, options):
    db = request.getfixturevalue(kind)
    fill_wide_table(db)
    engine = sa.create_engine(sa.make_url(db.url).set(drivername=driver), poolclass=sa.NullPool, **options)
    load([sql_source.sql_table(db.url, "t"), sql_source.sql_table(engine, "t").with_name("theirs")])
    assert column_types("theirs") == column_types("t")
    assert texts("theirs") == texts("t")


def test_a_map_that_changes_nothing_changes_no_value(db):
    fill_wide_table(db)
    mapped = sql_source.sql_table(db.url, "t").with_name("mapped").add_map(dict)
    load([sql_source.sql_table(db.url, "t"), mapped])
    assert (column_types("mapped"), texts("mapped")) == (column_types("t"), texts("t"))


def test_odd_values_pass_through_a_package(db):
    fill_wide_table(db)
    pipeline = sql_source.pipeline("copy", dataset_name="data")
    pipeline.extract(sql_source.sql_table(db.url, "t").with_name("packed"))
    pipeline.load()
    load(sql_source.sql_table(db.url, "t"))
    assert (column_types("packed"), texts("packed")) == (column_types("t"), texts("t"))


def test_a_table_of_one_nullable_column(db, reader):
    values = [(None,), ("",), (None,), ("\\.",), (None,)]
    db.run("CREATE TABLE t (v text)")
    db.insert("t", values)
    assert Counter(copied(db.url)) == Counter(values)


def test_an_empty_table_has_its_types(db, reader):
    db.run("CREATE TABLE t (a bigint, b decimal(7, 2), c date, d text)")
    assert copied(db.url) == []
    assert column_types("t") == {"a": "BIGINT", "b": "DECIMAL(7,2)", "c": "DATE", "d": "VARCHAR"}


def test_a_zero_date_in_a_not_null_column(mysql):
    mysql.run("SET sql_mode = ''", "CREATE TABLE t (v date NOT NULL)", "INSERT INTO t VALUES ('0000-00-00')")
    assert load(sql_source.sql_table(mysql.url, "t")).tables["t"].unfit_values == 1
    assert texts("t") == [(None,)]


def test_bad_bytes_in_a_sql_ascii_database_are_unfit(shared_postgres, reader):
    shared_postgres.admin.run(f"CREATE DATABASE {reader} ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    db = shared_postgres.open(reader)
    db.run("CREATE TABLE t (v text, n int)", r"INSERT INTO t VALUES (E'\xc3\xa9', 1), (E'\xe9', 2)")
    assert copied(db.url) == [("é", 1), (None, 2)]
    assert ask("SELECT value FROM _sql_source_unfit") == [[(r"\xe9",)]]


def test_mysql_values_keep_the_servers_spelling_under_a_type_adapter(mysql, reader):
    mysql.run(
        "CREATE TABLE t (a int(4) zerofill, b datetime(2), c double, `d?` date)",
        "INSERT INTO t VALUES (7, '2024-01-31 01:02:03.5', 1e20, '2024-01-31')",
    )
    found = copied(mysql.url, type_adapter_callback=lambda _: sa.Text)
    assert found == [("0007", "2024-01-31 01:02:03.50", "1e20", "2024-01-31")]


def test_mysql_values_are_their_text_when_taken_as_bytes(mysql):
    mysql.run(
        "CREATE TABLE t (a TIME, b YEAR, c BIT(9), d DATETIME, e INTEGER, f TEXT)",
        "INSERT INTO t VALUES ('01:00:00', 2020, 3, '2020-01-01', 7, 'é')",
    )
    found = copied(mysql.url, type_adapter_callback=lambda _: sa.LargeBinary)
    assert found == [(b"01:00:00", b"2020", b"\0\3", b"2020-01-01 00:00:00", b"7", "é".encode())]


def test_sqlite_columns_may_be_named_true_and_false(sqlite, reader):
    sqlite.run('CREATE TABLE t ("true" INTEGER, "False" TEXT)', "INSERT INTO t VALUES (5, 'x')")
    assert copied(sqlite.url) == [(5, "x")]

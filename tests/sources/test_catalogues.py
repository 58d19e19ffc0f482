"""Tables that we did not write: the servers' own catalogues, compared with what the driver reads."""

from __future__ import annotations

import datetime as dt
from collections import Counter
from typing import Any

import pytest

import sql_source
from sql_source.core import duck
from tests.databases import Database
from tests.servers import IS_MARIADB
from tests.sources.copies import column_types, load


def comparable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(comparable, value))
    if isinstance(value, dt.datetime) and not value.tzinfo:
        return value.replace(tzinfo=dt.timezone.utc)
    return bytes(value) if isinstance(value, memoryview) else value


def differing(db: Database, schema: str | None, names: list[str]) -> dict[str, tuple[Any, Any]]:
    """Load the tables. For each that differs, give a row that only the source has, and one only we have."""
    source = sql_source.sql_database(db.url, schema, table_names=names)
    found = {}
    for name in names:
        load(source[name].with_name("t"), refresh="drop_sources")
        theirs, ours = (Counter(map(comparable, map(list, rows))) for rows in both_sides(db, schema, name))
        if theirs != ours:
            found[name] = next(iter(theirs - ours), None), next(iter(ours - theirs), None)
    return found


def both_sides(db: Database, schema: str | None, name: str) -> tuple[Any, Any]:
    quote = db.engine.dialect.identifier_preparer.quote
    table = ".".join(map(quote, filter(None, (schema, name))))
    with db.engine.connect() as connection:
        names = list(connection.exec_driver_sql(f"SELECT * FROM {table} WHERE 1 = 0").keys())
    theirs, ours = [], []
    for source_name, (column, type_) in zip(map(quote, names), column_types("t").items(), strict=True):
        # The driver knows few of PostgreSQL's types, and rounds its floats.
        casts = {"VARCHAR": "text", "JSON": "text", "FLOAT": "float8"} if db.kind == "postgres" else {}
        cast = "text[]" if type_.endswith("]") else casts.get(type_)
        theirs.append(f"{source_name}::{cast}" if cast else source_name)
        ours.append(duck.quote(column) + ("::VARCHAR[]" if type_.endswith("]") else ""))
    with duck.connect() as copy:
        copy.execute("ATTACH 'copy.duckdb' (READ_ONLY)")
        arrived = duck.to_arrow(copy, f"SELECT {', '.join(ours)} FROM copy.data.t")
    query = f"SELECT {', '.join(theirs)} FROM {table}"
    with db.engine.connect().execution_options(no_parameters=True) as connection:
        if db.kind == "mysql":
            connection.exec_driver_sql("SET time_zone = '+00:00'")
        original = connection.exec_driver_sql(query).all()
    return original, zip(*(column.to_pylist() for column in arrived.columns), strict=True)


@pytest.mark.parametrize(
    ("kind", "schema", "names"),
    [
        ("postgres", "pg_catalog", ["pg_proc", "pg_type", "pg_index", "pg_rewrite", "pg_roles"]),
        ("postgres", "information_schema", ["columns", "sql_features"]),
        ("mysql", "mysql", ["user", "proc" if IS_MARIADB else "global_grants", "help_topic"]),
        ("mysql", "information_schema", ["COLLATIONS", "PLUGINS"]),
        ("sqlite", None, ["sqlite_master", "sqlite_sequence"]),
    ],
)
def test_a_catalogue_arrives_equal(request, kind, schema, names):
    db = request.getfixturevalue(kind)
    if kind == "sqlite":
        db.run(
            "CREATE TABLE a (id INTEGER PRIMARY KEY AUTOINCREMENT, b UNIQUE)", "INSERT INTO a VALUES (1, 2)"
        )
    assert differing(db, schema, names) == {}

"""Open DuckDB, run queries, and quote names and values safely for its SQL."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column

Connection = duckdb.DuckDBPyConnection


def connect(**settings: Any) -> Connection:
    """An in-memory DuckDB that works in UTC and never downloads an extension."""
    db = duckdb.connect(config={"autoinstall_known_extensions": False, **settings})
    db.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return db


def quote(*parts: str) -> str:
    """A name, or a dotted path of names."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def names(columns: Iterable[str]) -> str:
    return ", ".join(map(quote, columns))


def literal(value: Any) -> str:
    """A Python value as a constant. Unlike a bound parameter, it fits in a view or a stored query."""
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).upper()
        case int():
            return f"({int(value)})"
        case float():
            return f"'{float(value)!r}'::DOUBLE"
        case decimal.Decimal():
            return f"({value:f})" if value.is_finite() else literal(float(value))
        case str():
            pieces = ["'" + piece.replace("'", "''") + "'" for piece in value.split("\0")]
            return pieces[0] if len(pieces) == 1 else f"({' || chr(0) || '.join(pieces)})"
        case bytes():
            return f"from_hex('{value.hex()}')"
        case dt.datetime():
            return f"{'TIMESTAMPTZ' if value.tzinfo else 'TIMESTAMP'} '{value.isoformat()}'"
        case dt.date():
            return f"DATE '{value.isoformat()}'"
        case dt.time():
            return f"TIME '{value.isoformat()}'"
        case dt.timedelta():
            return f"to_microseconds({value // dt.timedelta(microseconds=1)})"
        case uuid.UUID():
            return f"'{value}'::UUID"
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
    raise TypeError(f"a {type(value).__name__} cannot be written as a SQL value")


def typed(relation: str, columns: Iterable[Column]) -> str:
    """A relation with these columns in these types. Arrow chunks need it: they hold UUID and JSON as text."""
    casts = ", ".join(f"CAST({quote(c.name)} AS {c.type}) AS {quote(c.name)}" for c in columns)
    return f"(SELECT {casts} FROM {relation})"


def converted(column: Column, type_: str) -> str:
    """A column's values in a wider type."""
    if type_ == "BLOB" != column.type:  # a plain cast would read backslashes as escapes
        return f"encode(CAST({quote(column.name)} AS VARCHAR))"
    return f"CAST({quote(column.name)} AS {type_})"


def definition(columns: Iterable[Column]) -> str:
    return "(" + ", ".join(f"{quote(column.name)} {column.type}" for column in columns) + ")"


def alterations(table: str, before: Iterable[Column], after: Iterable[Column]) -> Iterator[str]:
    """The statements that add and widen a table's columns."""
    existing = {column.name.lower(): column for column in before}
    for column in after:
        old = existing.get(column.name.lower())
        if old is None:
            yield f"ALTER TABLE {table} ADD COLUMN {quote(column.name)} {column.type}"
        elif old.type != column.type:
            change = f"TYPE {column.type} USING {converted(old, column.type)}"
            yield f"ALTER TABLE {table} ALTER {quote(old.name)} {change}"


def values(columns: Sequence[Column], rows: Iterable[Sequence[Any]]) -> str:
    """A relation of one or more rows of Python values."""
    listed = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
    return typed(f"(VALUES {listed}) v({names(column.name for column in columns)})", columns)


def same(columns: Iterable[str], left: str, right: str) -> str:
    """A join condition on which NULL matches NULL."""
    return " AND ".join(f"{quote(left, c)} IS NOT DISTINCT FROM {quote(right, c)}" for c in columns)


def scalar(db: Connection, query: str) -> Any:
    return db.execute(query).fetchall()[0][0]


def rows(db: Connection, query: str) -> list[Any]:
    return db.execute(query).fetchall()


def count(db: Connection, relation: str) -> int:
    return int(scalar(db, f"SELECT count(*) FROM {relation}"))


def stream(db: Connection, query: str) -> pa.RecordBatchReader:
    """A query's rows in Arrow batches. `db` takes no other work until they are all read."""
    return pa.RecordBatchReader.from_stream(db.sql(query))


def to_arrow(db: Connection, query: str) -> pa.Table:
    return stream(db, query).read_all()


def compute(select: str, **arrays: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Evaluate a select list over arrays, on the calling thread, with their order kept."""
    with calculator() as db, registered(db, pa.table(arrays)) as name:
        return to_arrow(db, f"SELECT {select} FROM {name}")


def calculator() -> Connection:
    """A connection that works on the calling thread alone, for queries on one chunk."""
    return _single_threaded().cursor()


@functools.cache
def _single_threaded() -> Connection:
    return connect(threads=1)


@contextmanager
def registered(db: Connection, data: Any) -> Iterator[str]:
    """Register Arrow data as a DuckDB view, and yield the view's name."""
    name = f"arrow_{uuid.uuid4().hex}"
    db.register(name, data)
    try:
        yield name
    finally:
        db.unregister(name)


def refuse_other_file(path: Path) -> None:
    """DuckDB would download an extension to open a SQLite file. A file named as DuckDB's is taken for one."""
    if path.suffix == ".duckdb" or not path.is_file():
        return
    import subprocess

    # Another process looks, since closing a handle here would release this process's lock on the file.
    look = "import sys; head = open(sys.argv[1], 'rb').read(12); print(bool(head) and head[8:] != b'DUCK')"
    if (
        subprocess.run([sys.executable, "-IS", "-c", look, path], capture_output=True).stdout.strip()
        == b"True"
    ):
        raise ConfigError(
            f"{path} is not a DuckDB file. Name another, or give a SQLite file as sqlite:///PATH."
        )

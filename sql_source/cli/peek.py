"""Count a loaded table's rows, and show a few, without fetching the table."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from sql_source.cli import terminal
from sql_source.core import duck
from sql_source.core.errors import DestinationError
from sql_source.load.store import Store
from sql_source.stores.sql_store import SqlStore

Row = dict[str, str | None]

_WIDEST = 40  # characters in a cell


def row_counts(store: Store, db: duck.Connection, tables: Iterable[str]) -> dict[str, int]:
    """Of those that exist."""
    present = store.tables()
    return {table: _row_count(store, db, table) for table in tables if table.lower() in present}


def first_rows(store: Store, db: duck.Connection, table: str, rows: int) -> list[Row]:
    if isinstance(store, SqlStore):
        with suppress(DestinationError):  # not every database has LIMIT
            found = store.query(f"SELECT * FROM {store.label(table)} LIMIT {rows}")
            names = [column[0] for column in found.description or ()]
            return [dict(zip(names, map(_text, row), strict=True)) for row in found.fetchall()]
    return as_text(db, store.relation(table), rows)


def as_text(db: duck.Connection, relation: str, rows: int) -> list[Row]:
    """DuckDB spells the values, since Python has no `infinity` date."""
    found = db.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {relation} LIMIT {rows}")
    names = [column[0] for column in found.description]
    return [dict(zip(names, row, strict=True)) for row in found.fetchall()]


def as_table(rows: list[Row]) -> str:
    return terminal.table(list(rows[0]), ([*map(_shortened, row.values())] for row in rows))


def _row_count(store: Store, db: duck.Connection, table: str) -> int:
    if isinstance(store, SqlStore):  # whose `relation` copies every row here
        return int(store.query(f"SELECT count(*) FROM {store.label(table)}").fetchall()[0][0])
    return duck.count(db, store.relation(table))


def _text(value: object) -> str | None:
    return None if value is None else str(bytes(value) if isinstance(value, memoryview) else value)


def _shortened(value: str | None) -> str:
    return "NULL" if value is None else value if len(value) <= _WIDEST else value[: _WIDEST - 3] + "..."

"""Count a loaded table's rows, and show a few, without fetching the table."""

from __future__ import annotations

from collections.abc import Iterable

from sql_source.cli import terminal
from sql_source.core import duck
from sql_source.destinations.store import Store
from sql_source.staging.deletes import archive_of

Row = dict[str, str | None]

_WIDEST = 40  # characters in a cell


def row_counts(store: Store, db: duck.Connection, tables: Iterable[str]) -> dict[str, int]:
    """Count the rows of those tables that exist."""
    return store.counts(db, [table for table in tables if table.lower() in store.tables()])


def archived_rows(store: Store, db: duck.Connection, tables: Iterable[str]) -> dict[str, int]:
    """Count the rows in the archives of those tables that have one."""
    archives = {archive.name: table for table in tables if (archive := archive_of(store, table))}
    return {archives[name]: rows for name, rows in store.counts(db, list(archives)).items()}


def first_rows(store: Store, db: duck.Connection, table: str, rows: int) -> list[Row]:
    return as_text(db, store.head(table, rows), rows)


def as_text(db: duck.Connection, relation: str, rows: int) -> list[Row]:
    """The first rows as text. DuckDB formats the values, since Python has no `infinity` date."""
    found = db.execute(f"SELECT COLUMNS(*)::VARCHAR FROM {relation} LIMIT {rows}")
    names = [column[0] for column in found.description]
    return [dict(zip(names, row, strict=True)) for row in found.fetchall()]


def as_table(rows: list[Row]) -> str:
    return terminal.table(list(rows[0]), ([*map(_shortened, row.values())] for row in rows))


def _shortened(value: str | None) -> str:
    return "NULL" if value is None else value if len(value) <= _WIDEST else value[: _WIDEST - 3] + "..."

"""What a SQL dataset holds. The database says which tables exist, and our notes give their exact types."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import DestinationError
from sql_source.core.quiet import ignoring_warnings
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import storage_types
from sql_source.destinations.storage_types import StoredColumn
from sql_source.sources.sql.dialects.base import UNSIZED, Dialect
from sql_source.workspace.workspace import STAGE_PREFIX

OURS = "_sql_source_"  # the prefix of the tables and indexes that a pipeline creates for itself
NAME = f"{OURS}catalog"
HEADER = "#dataset"  # the note about the dataset itself
_NOTES_AT_ONCE = 500  # SQL Server takes 2,100 parameters


@dataclass(frozen=True)
class StoredTable:
    name: str
    columns: tuple[StoredColumn, ...]

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(c.name, c.type) for c in self.columns))

    @property
    def is_foreign(self) -> bool:
        """Whether someone else created the table. A load may have added columns since."""
        return any(column.foreign_type is not None and not column.is_adopted for column in self.columns[:1])

    def adopted(self) -> StoredTable:
        return StoredTable(self.name, tuple(replace(column, is_adopted=True) for column in self.columns))

    def pick(self, names: Iterable[str]) -> list[StoredColumn]:
        by_name = {column.name.lower(): column for column in self.columns}
        return [by_name[name.lower()] for name in names]


class Catalog:
    def __init__(self, dialect: Dialect, schema: str | None, narrows: Callable[[str], bool] | None) -> None:
        """`narrows` judges a reflected type. With it, a column whose type was changed by hand is noticed."""
        self._dialect, self._schema, self._narrows = dialect, schema, narrows
        self._table = sa.Table(
            NAME,
            sa.MetaData(schema=schema),
            sa.Column("name", sa.Unicode(255), primary_key=True),
            sa.Column("note", sa.UnicodeText().with_variant(sa.Text(2**24), "mysql", "mariadb")),
            sa.Column("commits", sa.BigInteger),
            mysql_engine="InnoDB",
            mysql_charset="utf8mb4",
            mysql_collate="utf8mb4_bin",
        )

    def create(self, connection: sa.Connection) -> None:
        """Create the catalog table, and the dataset's schema if it is missing."""
        self.create_schema(connection)
        self._table.create(connection)

    def create_schema(self, connection: sa.Connection) -> bool:
        """Returns whether it was missing."""
        if is_missing := not self._has_schema(connection):
            connection.execute(sa.schema.CreateSchema(str(self._schema)))
        return is_missing

    def commits(self, connection: sa.Connection) -> int:
        query = sa.select(self._table.c.commits).where(self._table.c.name == HEADER)
        return (connection.scalar(query) or 0) if NAME in self.names(connection) else 0

    def count_commit(self, connection: sa.Connection) -> None:
        """Increment the commit counter. Its row lock keeps other commits out until this transaction ends."""
        columns = self._table.c
        connection.execute(
            self._table.update().where(columns.name == HEADER).values(commits=columns.commits + 1)
        )

    def names(self, connection: sa.Connection) -> list[str]:
        """The names of all tables, including stages and the catalog itself."""
        return sa.inspect(connection).get_table_names(self._schema) if self._has_schema(connection) else []

    def notes(self, connection: sa.Connection) -> dict[str, Any]:
        return self._notes(connection) if NAME in self.names(connection) else {}

    def add(self, connection: sa.Connection, name: str, note: Any) -> None:
        connection.execute(self._table.insert(), _row(name, note))

    def remove(self, connection: sa.Connection, name: str) -> None:
        connection.execute(self._table.delete().where(self._table.c.name == name))

    def record(self, connection: sa.Connection, tables: Sequence[StoredTable]) -> None:
        """Replace these tables' notes."""
        for start in range(0, len(tables), _NOTES_AT_ONCE):
            notes = {self.fold(table.name): _note(table) for table in tables[start : start + _NOTES_AT_ONCE]}
            connection.execute(self._table.delete().where(self._table.c.name.in_(notes)))
            if rows := [_row(name, note) for name, note in notes.items() if note]:
                connection.execute(self._table.insert(), rows)

    def describe(
        self, connection: sa.Connection, only: Collection[str] | None = None
    ) -> dict[str, StoredTable]:
        """Tables by their names in lower case: all, or `only` those."""
        names = self.names(connection)
        notes = self._notes(connection) if NAME in names else {}
        names = [n for n in names if n != NAME and not n.startswith(STAGE_PREFIX)]
        names = [n for n in names if only is None or n.lower() in only]
        if len({name.lower() for name in names}) < len(names):
            raise DestinationError(
                f"{self._schema} has tables whose names differ only in letter case. Choose another dataset."
            )
        metadata = sa.MetaData(schema=self._schema)
        with ignoring_warnings():  # of types that SQLAlchemy does not know
            if names:
                self._dialect.reflect(connection, metadata, names)
        computed = self.computed_columns(connection, metadata)
        found = {}
        for table in metadata.tables.values():
            note = notes.get(self.fold(table.name), {})
            columns = (c for c in table.columns if (table.name, c.name) not in computed)
            found[table.name.lower()] = StoredTable(
                str(table.name), tuple(self._column(connection, column, note) for column in columns)
            )
        return found

    def fold(self, table: str) -> str:
        """A table's name as the database lists it."""
        return table

    def computed_columns(self, connection: sa.Connection, metadata: sa.MetaData) -> set[tuple[str, str]]:
        """The generated columns, as (table, column). A load neither reads nor writes them."""
        return {
            (table.name, c.name) for table in metadata.tables.values() for c in table.columns if c.computed
        }

    def _notes(self, connection: sa.Connection) -> dict[str, Any]:
        return {name: json.loads(note) for name, note, _ in connection.execute(self._table.select())}

    def _has_schema(self, connection: sa.Connection) -> bool:
        if self._schema is None:
            return True
        found = sa.inspect(connection).get_schema_names()  # some dialects put the database's name first
        return any(name == self._schema or name.endswith(f".{self._schema}") for name in found)

    def _column(
        self, connection: sa.Connection, column: sa.Column[Any], note: dict[str, Any]
    ) -> StoredColumn:
        found = self._dialect.describe(connection.dialect, column)
        is_array = found.type.startswith(UNSIZED) and found.source_type.endswith("]")
        actual = f"{found.type.removeprefix(UNSIZED)}[]" if is_array else found.type
        if found.name in note:
            type_, storage_type = note[found.name]
            has_any_scale = found.source_type == "NUMERIC" and storage_types.family(storage_type) == "DECIMAL"
            if storage_type == actual or has_any_scale or not self._narrows:
                # A length or a precision that was set by hand leaves the storage type as it was.
                is_scalar = storage_type != "JSON" and not storage_type.endswith("]")
                is_narrowed = is_scalar and self._narrows and self._narrows(found.source_type)
                narrowed = found.source_type if is_narrowed else ""
                return StoredColumn(
                    found.name, type_, storage_type, has_any_scale=has_any_scale, narrowed_type=narrowed
                )
        type_ = "VARCHAR" if found.type.startswith(UNSIZED) else found.type
        return StoredColumn(found.name, type_, type_, found.source_type)


def _note(table: StoredTable) -> dict[str, list[str]]:
    return {c.name: [c.type, c.storage_type] for c in table.columns if c.foreign_type is None}


def _row(name: str, note: Any) -> dict[str, Any]:
    return {"name": name, "note": json.dumps(note), "commits": 0}

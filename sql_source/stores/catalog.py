"""What a SQL dataset holds. The database says which tables exist, and our notes give their exact types."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.dialects.base import UNSIZED, Dialect
from sql_source.load.store import STAGE_PREFIX
from sql_source.stores.carriers import Carried

OURS = "_sql_source_"  # how the names of our own tables start
NAME = f"{OURS}catalog"
HEADER = "#dataset"  # the note about the dataset itself


@dataclass(frozen=True)
class StoredTable:
    name: str
    columns: tuple[Carried, ...]

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(c.name, c.type) for c in self.columns))

    @property
    def is_foreign(self) -> bool:
        """Someone else created it, though we may have added columns since."""
        return any(column.foreign_type is not None for column in self.columns[:1])

    def pick(self, names: Iterable[str]) -> list[Carried]:
        by_name = {column.name.lower(): column for column in self.columns}
        return [by_name[name.lower()] for name in names]


class Catalog:
    def __init__(self, dialect: Dialect, schema: str | None, checks_types: bool) -> None:
        """With `checks_types`, a column whose type was changed by hand no longer counts as ours."""
        self._dialect, self._schema, self._checks_types = dialect, schema, checks_types
        self._table = sa.Table(
            NAME,
            sa.MetaData(schema=schema),
            sa.Column("name", sa.Unicode(255), nullable=False),
            sa.Column("note", sa.UnicodeText().with_variant(sa.Text(2**24), "mysql", "mariadb")),
            sa.Column("commits", sa.BigInteger),
            mysql_engine="InnoDB",
            mysql_charset="utf8mb4",
            mysql_collate="utf8mb4_bin",
        )

    def create(self, connection: sa.Connection) -> None:
        """And the dataset's schema, if need be."""
        if not self._has_schema(connection):
            connection.execute(sa.schema.CreateSchema(str(self._schema)))
        self._table.create(connection)

    def commits(self, connection: sa.Connection) -> int:
        query = sa.select(self._table.c.commits).where(self._table.c.name == HEADER)
        return (connection.scalar(query) or 0) if NAME in self.names(connection) else 0

    def count_commit(self, connection: sa.Connection) -> None:
        """Until this transaction ends, no other can do the same."""
        columns = self._table.c
        connection.execute(
            self._table.update().where(columns.name == HEADER).values(commits=columns.commits + 1)
        )

    def names(self, connection: sa.Connection) -> list[str]:
        """Of all tables, stages and the catalog itself included."""
        return sa.inspect(connection).get_table_names(self._schema) if self._has_schema(connection) else []

    def notes(self, connection: sa.Connection) -> dict[str, Any]:
        rows = connection.execute(self._table.select()) if NAME in self.names(connection) else ()
        return {name: json.loads(note) for name, note, _ in rows}

    def add(self, connection: sa.Connection, name: str, note: Any) -> None:
        connection.execute(self._table.insert().values(name=name, note=json.dumps(note), commits=0))

    def remove(self, connection: sa.Connection, name: str) -> None:
        connection.execute(self._table.delete().where(self._table.c.name == name))

    def record(self, connection: sa.Connection, table: StoredTable) -> None:
        self.remove(connection, table.name)
        if ours := {c.name: [c.type, c.carrier] for c in table.columns if c.foreign_type is None}:
            self.add(connection, table.name, ours)

    def describe(
        self, connection: sa.Connection, only: Collection[str] | None = None
    ) -> dict[str, StoredTable]:
        """Tables by their names in lower case: all, or `only` those."""
        notes = self.notes(connection)
        names = [n for n in self.names(connection) if n != NAME and not n.startswith(STAGE_PREFIX)]
        names = [n for n in names if only is None or n.lower() in only]
        if len({name.lower() for name in names}) < len(names):
            raise DestinationError(
                f"{self._schema} has tables whose names differ only in letter case. Choose another dataset."
            )
        metadata = sa.MetaData(schema=self._schema)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of types that SQLAlchemy does not know
            if names:
                self._dialect.reflect(connection, metadata, names)
        return {
            table.name.lower(): StoredTable(
                str(table.name),
                tuple(self._column(connection, c, notes.get(table.name, {})) for c in table.columns),
            )
            for table in metadata.tables.values()
        }

    def _has_schema(self, connection: sa.Connection) -> bool:
        if self._schema is None:
            return True
        found = sa.inspect(connection).get_schema_names()  # some dialects put the database's name first
        return any(name == self._schema or name.endswith(f".{self._schema}") for name in found)

    def _column(self, connection: sa.Connection, column: sa.Column[Any], note: dict[str, Any]) -> Carried:
        found = self._dialect.describe(connection.dialect, column)
        is_array = found.type.startswith(UNSIZED) and found.source_type.endswith("]")
        actual = f"{found.type.removeprefix(UNSIZED)}[]" if is_array else found.type
        if found.name in note and (note[found.name][1] == actual or not self._checks_types):
            return Carried(found.name, *note[found.name])
        type_ = "VARCHAR" if found.type.startswith(UNSIZED) else found.type
        return Carried(found.name, type_, type_, found.source_type)

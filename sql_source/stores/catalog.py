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

NAME = "_sql_source_catalog"
HEADER = "#dataset"  # the note about the dataset itself


@dataclass(frozen=True)
class StoredTable:
    name: str
    columns: tuple[Carried, ...]
    indexes: tuple[tuple[str, ...], ...] = ()

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(c.name, c.type) for c in self.columns))

    @property
    def is_foreign(self) -> bool:
        return all(column.foreign_type is not None for column in self.columns)

    def pick(self, names: Iterable[str]) -> list[Carried]:
        by_name = {column.name.lower(): column for column in self.columns}
        return [by_name[name.lower()] for name in names]


class Catalog:
    def __init__(self, dialect: Dialect, schema: str | None, text: Any, checks_types: bool) -> None:
        """With `checks_types`, a column whose type was changed by hand no longer counts as ours."""
        self._dialect, self._schema, self._checks_types = dialect, schema, checks_types
        self.table = sa.Table(
            NAME,
            sa.MetaData(schema=schema),
            sa.Column("name", sa.Unicode(255), nullable=False),
            sa.Column("note", text),
            mysql_engine="InnoDB",
            mysql_charset="utf8mb4",
            mysql_collate="utf8mb4_bin",
        )

    def names(self, connection: sa.Connection) -> list[str]:
        """Of all tables, stages and the catalog itself included."""
        inspector = sa.inspect(connection)
        if self._schema and self._schema not in inspector.get_schema_names() and self._checks_types:
            return []
        return inspector.get_table_names(self._schema)

    def notes(self, connection: sa.Connection) -> dict[str, Any]:
        return {name: json.loads(note) for name, note in connection.execute(self.table.select())}

    def note(self, connection: sa.Connection, name: str, note: Any) -> None:
        """Set a note, or remove it with None."""
        connection.execute(self.table.delete().where(self.table.c.name == name))
        if note is not None:
            connection.execute(self.table.insert().values(name=name, note=json.dumps(note)))

    def record(self, connection: sa.Connection, table: StoredTable) -> None:
        ours = {c.name: [c.type, c.carrier] for c in table.columns if c.foreign_type is None}
        self.note(connection, table.name, ours or None)

    def describe(
        self, connection: sa.Connection, only: Collection[str] | None = None
    ) -> dict[str, StoredTable]:
        """Tables by their names in lower case: all, or `only` those."""
        present = self.names(connection)
        notes = self.notes(connection) if NAME in present else {}
        names = [n for n in present if n != NAME and not n.startswith(STAGE_PREFIX)]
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
                tuple(tuple(c.name for c in index.columns) for index in (table.primary_key, *table.indexes)),
            )
            for table in metadata.tables.values()
        }

    def _column(self, connection: sa.Connection, column: sa.Column[Any], note: dict[str, Any]) -> Carried:
        found = self._dialect.describe(connection.dialect, column)
        is_array = found.type.startswith(UNSIZED) and found.source_type.endswith("]")
        actual = f"{found.type.removeprefix(UNSIZED)}[]" if is_array else found.type
        if found.name in note and (note[found.name][1] == actual or not self._checks_types):
            return Carried(found.name, *note[found.name])
        type_ = "VARCHAR" if found.type.startswith(UNSIZED) else found.type
        return Carried(found.name, type_, type_, found.source_type)

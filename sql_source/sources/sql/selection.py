"""Which rows and columns to read. Cursors, splitters, samplers and pieces each return a narrower copy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.schema import TableSchema

Expression = sa.ColumnElement[Any]


@dataclass(frozen=True, eq=False)
class Selection:
    source: sa.FromClause  # a table, or the user's query
    schema: TableSchema  # in the source's own names; its key is one that the source enforces
    unsized: frozenset[str] = frozenset()  # columns whose declared type does not say what holds their values
    filters: tuple[Expression, ...] = ()
    order: tuple[Expression, ...] = ()
    limit: int | None = None
    must_be_complete: bool = False  # whether a read fails if row-level security would hide some rows
    definition: Any = None  # the dialect's record of the columns, which a read compares to notice a change

    @property
    def is_table(self) -> bool:
        """Whether the rows come from a reflected table, partitioned or not, rather than a view or a query."""
        return bool(self._table_info.get("is_table"))

    @property
    def unique_keys(self) -> list[tuple[str, ...]]:
        """The columns of each unique index that covers every row, and in which no value can be NULL."""
        required = {column.name for column in self.schema.columns if not column.nullable}
        return [key for key in self._table_info.get("unique_keys", ()) if key and required.issuperset(key)]

    @property
    def bytes_on_disk(self) -> int:
        """About how large the table is, if it can be read by page. Otherwise 0."""
        return int(self._table_info.get("bytes", 0))

    @property
    def identity(self) -> str | None:
        """A digest that changes when the table is replaced, or its values change without a write to its rows.

        It is None for a view or a query, and outside PostgreSQL, MySQL, MariaDB and SQLite. It may also
        change needlessly: with a new enum label, any ALTER TABLE on MariaDB, or VACUUM on SQLite.
        """
        return self._table_info.get("identity")

    @property
    def has_row_versions(self) -> bool:
        """Whether `Dialect.changed_since` can filter these rows."""
        return bool(self._table_info.get("has_row_versions"))

    @property
    def _table_info(self) -> Mapping[str, Any]:
        return self.source.info if isinstance(self.source, sa.Table) else {}

    def column(self, name: str) -> Expression:
        return comparable(self.plain_column(name))

    def plain_column(self, name: str) -> Expression:
        """A column that is only to be read. A cast would need the right to use its type's schema."""
        found = self.source.c.get(name)  # by its key, which a user's own Table may set apart from its name
        if found is not None and found.name == name:
            return found
        return next(column for column in self.source.c if column.name == name)

    def where(self, *conditions: Expression) -> Selection:
        return replace(self, filters=(*self.filters, *conditions))

    def ordered(self, *order: Expression) -> Selection:
        return replace(self, order=order)

    def first(self, rows: int) -> Selection:
        return replace(self, limit=rows if self.limit is None else min(rows, self.limit))

    def only(self, names: Iterable[str]) -> Selection:
        wanted = set(names)
        columns = tuple(column for column in self.schema.columns if column.name in wanted)
        key = self.schema.key if wanted.issuperset(self.schema.key) else ()
        return replace(
            self, schema=TableSchema(self.schema.name, columns, key), unsized=self.unsized & wanted
        )

    def retyped(self, types: Mapping[str, str]) -> Selection:
        columns = tuple(replace(c, type=types[c.name]) if c.name in types else c for c in self.schema.columns)
        return replace(self, schema=replace(self.schema, columns=columns))

    def select(self, *expressions: Expression) -> sa.Select[Any]:
        query = sa.select(*expressions).select_from(self.source)
        return query.where(*self.filters).order_by(*self.order).limit(self.limit)

    def count(self) -> sa.Select[Any]:
        return sa.select(sa.func.count()).select_from(
            self.select(sa.literal_column("1").label("one")).subquery()
        )


class NeedsCast:
    """Marks the type of a column that can be compared only after a cast to that type."""


def comparable(expression: Expression) -> Expression:
    return sa.cast(expression, expression.type) if isinstance(expression.type, NeedsCast) else expression


class _Untyped(sa.types.UserDefinedType[Any]):
    """Keeps SQLAlchemy from converting a value on its way to or from the driver."""

    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Any:
        """Write a value as a literal, for a query that is shown to the user."""

        def write(value: Any) -> Any:
            if isinstance(value, float) and math.isinf(value):  # SQL has no word for it
                return "9e999" if value > 0 else "-9e999"
            type_: Any = sa.literal(value).type.dialect_impl(dialect)
            return type_.literal_processor(dialect)(value)

        return write


def raw(expression: Expression) -> Expression:
    """Select a value as the driver returns it, with no conversion by SQLAlchemy."""
    return sa.type_coerce(expression, _Untyped())


def bound(value: Any) -> Expression:
    """A parameter that the driver sends as it is."""
    return sa.literal(value, _Untyped())

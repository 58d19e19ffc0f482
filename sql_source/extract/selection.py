"""Which rows and columns to read. Cursors, splitters, samplers and pieces each return a narrower copy."""

from __future__ import annotations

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

    def column(self, name: str) -> Expression:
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


class _Untyped(sa.types.UserDefinedType[Any]):
    """Keeps SQLAlchemy from converting a value on its way to or from the driver."""

    cache_ok = True

    def literal_processor(self, dialect: sa.Dialect) -> Any:
        """For a query that is shown to the user, with its values."""

        def write(value: Any) -> Any:
            type_: Any = sa.literal(value).type.dialect_impl(dialect)
            return type_.literal_processor(dialect)(value)

        return write


def raw(expression: Expression) -> Expression:
    """The value as the driver returns it."""
    return sa.type_coerce(expression, _Untyped())


def bound(value: Any) -> Expression:
    """A parameter that the driver sends as it is."""
    return sa.literal(value, _Untyped())

"""Cut a selection into pieces, each short enough for one statement or one worker.

A piece holds the rows after one boundary, up to and including the next. So each row is in exactly one.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core.schema import Column
from sql_source.sources.sql.database import Cancelled, Database
from sql_source.sources.sql.dialects.base import Comparison, Dialect
from sql_source.sources.sql.selection import Expression, Selection, bound, raw

Boundary = Sequence[Any] | None  # None is an open end


@dataclass(frozen=True)
class Partitioner(ABC):
    dialect: Dialect
    rows: Selection
    needs_snapshot: ClassVar[bool] = False  # whether the pieces add up only if they are read in one

    @abstractmethod
    def boundary(self, connection: sa.Connection, after: Boundary, size: int) -> Boundary:
        """Find where the next piece ends, if it is to have about `size` rows."""

    @abstractmethod
    def piece(self, after: Boundary, last: Boundary) -> Selection: ...

    @abstractmethod
    def count(self, database: Database, at_most: int) -> int:
        """About how many rows the pieces will cover, or `at_most` if there are more."""


@dataclass(frozen=True)
class ByKey(Partitioner):
    """Cuts after every so many rows in key order, so that pieces are even however skewed the key is."""

    key: Sequence[Column]

    def boundary(self, connection: sa.Connection, after: Boundary, size: int) -> Boundary:
        rest = self.piece(after, None).where(~self._has_null).ordered(*self._columns)
        found = rest.select(*self._columns).offset(size - 1).limit(1).subquery()
        last = connection.execute(sa.select(*map(self.dialect.boundary, found.c, self.key))).first()
        # A value that does not survive the trip here and back would make us cut the same piece for ever.
        return None if last is None or list(last) == after else list(last)

    def piece(self, after: Boundary, last: Boundary) -> Selection:
        """Rows with a NULL in their key belong to the first piece."""
        up_to = [] if last is None else [self._compare(operator.le, last)]
        if after is not None:
            return self.rows.where(self._compare(operator.gt, after), *up_to, ~self._has_null)
        return self.rows.where(up_to[0] | self._has_null) if up_to else self.rows

    def count(self, database: Database, at_most: int) -> int:
        with suppress(Cancelled), database.connect(f"read {self.rows.schema.name}") as connection:
            return int(connection.scalar(self.rows.ordered().first(at_most).count()) or 0)
        return at_most

    @property
    def _columns(self) -> list[Expression]:
        return [self.dialect.sortable(self.rows.column(column.name)) for column in self.key]

    @property
    def _has_null(self) -> Expression:
        nullable = (self.rows.column(column.name) for column in self.key if column.nullable)
        return sa.or_(sa.false(), *(column.is_(None) for column in nullable))

    def _compare(self, compare: Comparison, boundary: Sequence[Any]) -> Expression:
        columns, values = list(map(raw, self._columns)), list(map(self.dialect.parameter, boundary))
        if self.dialect.indexes_row_comparisons:
            columns, values = [sa.tuple_(*columns)], [sa.tuple_(*values)]
        # Written out, (a, b) > (x, y) is a >= x AND (a > x OR b > y).
        beyond, reaches = (operator.gt, operator.ge) if compare is operator.gt else (operator.lt, operator.le)
        condition: Expression = compare(columns.pop(), values.pop())
        for column, value in zip(reversed(columns), reversed(values), strict=True):
            condition = reaches(column, value) & (beyond(column, value) | condition)
        return condition


@dataclass(frozen=True)
class ByPage(Partitioner):
    """Cuts a PostgreSQL table with no key by its pages on disk.

    An update moves a row to another page, so all pieces must be read in one snapshot.
    """

    estimated_rows: int  # of the whole table, since every page is visited whatever the filters
    needs_snapshot: ClassVar[bool] = True

    @classmethod
    def of(cls, database: Database, rows: Selection) -> ByPage | None:
        """None if the rows cannot be read by page. Reflection's size is only that of the last ANALYZE."""
        if database.max_connections == 1:  # one holds the snapshot
            return None
        with database.connect(f"read {rows.schema.name}") as connection:
            size = database.dialect.pages(connection, rows)
        return cls(database.dialect, rows, int(size[0] * size[1])) if size else None

    def boundary(self, connection: sa.Connection, after: Boundary, size: int) -> Boundary:
        """Asking each time also keeps the server from ending the snapshot's session as idle."""
        pages, rows_in_each = self.dialect.pages(connection, self.rows) or (0, 1)
        end = (after[0] if after else 0) + max(1, int(size / rows_in_each))
        return [end] if end < pages else None

    def piece(self, after: Boundary, last: Boundary) -> Selection:
        place: Expression = sa.literal_column("ctid")
        ends = ((operator.ge, after), (operator.lt, last))
        return self.rows.where(*(compare(place, bound(f"({end[0]},0)")) for compare, end in ends if end))

    def count(self, database: Database, at_most: int) -> int:
        return min(self.estimated_rows, at_most)

"""Cut a selection into ranges of its key, each short enough for one statement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from sql_source.extract.database import Database
from sql_source.extract.selection import Expression, Selection, raw

Boundary = Sequence[Any] | None  # a value for each column of the key; None is an open end


def next_boundary(
    database: Database, selection: Selection, key: Sequence[str], after: Boundary, rows: int
) -> Boundary:
    """The key that lies `rows` rows on. Counting rows, and not key values, keeps pieces even on skewed keys."""
    columns = [selection.column(name) for name in key]
    rest = piece(database, selection, key, after, None).where(*(column.is_not(None) for column in columns))
    query = rest.ordered(*columns).select(*map(raw, columns)).offset(rows - 1).limit(1)
    with database.connect(f"read {selection.schema.name}") as connection:
        found = connection.execute(query).first()
    return None if found is None else [bytes(v) if isinstance(v, memoryview) else v for v in found]


def piece(
    database: Database, selection: Selection, key: Sequence[str], after: Boundary, last: Boundary
) -> Selection:
    """The rows with `after < key <= last`. Those with a NULL in the key belong to the first piece."""
    columns = [raw(selection.column(name)) for name in key]
    nullable = [
        column for column, name in zip(columns, key, strict=True) if selection.schema.column(name).nullable
    ]
    has_null = sa.or_(sa.false(), *(column.is_(None) for column in nullable))
    bounds = [] if last is None else [_up_to(database, columns, last)]
    if after is not None:
        return selection.where(_after(database, columns, after), *bounds, ~has_null)
    return selection.where(bounds[0] | has_null) if bounds else selection


def _after(database: Database, columns: list[Expression], values: Sequence[Any]) -> Expression:
    """Spelled out with a range on the first column, since not every database uses an index for `(a, b) > ...`."""
    value = database.dialect.parameter(values[0])
    if len(columns) == 1:
        return columns[0] > value
    return (columns[0] >= value) & ((columns[0] > value) | _after(database, columns[1:], values[1:]))


def _up_to(database: Database, columns: list[Expression], values: Sequence[Any]) -> Expression:
    value = database.dialect.parameter(values[0])
    if len(columns) == 1:
        return columns[0] <= value
    return (columns[0] <= value) & ((columns[0] < value) | _up_to(database, columns[1:], values[1:]))

"""SQLite's fast reader: walk a table in the order of its storage, a block of rows at a time."""

from __future__ import annotations

import sqlite3
import uuid
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck
from sql_source.core.chunk import CHUNK_BYTES, ROW_GROUP
from sql_source.extract.dialects.base import OURS, Blocks, Dialect, render, select
from sql_source.extract.dialects.sqlite_joining import MOST_COLUMNS, Joiner
from sql_source.extract.selection import Expression, Selection, bound, raw

_ROWID: Expression = sa.literal_column("_rowid_")
_RESERVED = ("true", "false")  # names that SQLite changes in a subquery
_NO_ROOM = ("disk", "unable to open", "readonly")
_FIRST_ROWS, _FIRST_VALUES = 4096, 200_000  # at most, in a block that may be read twice
_BLOCK_BYTES = 2 * CHUNK_BYTES  # a block costs more to start here than in the other readers
# The columns that matter to the key, if the table is a stored one.
_COLUMNS = """
    SELECT c.name, c.pk, upper(t.sql) AS definition
    FROM sqlite_master t, pragma_table_xinfo(t.name) c
    WHERE t.type = 'table' AND t.name = ? AND t.rootpage
        AND (c.pk OR c.cid = 0 OR lower(c.name) = '_rowid_')
    ORDER BY c.pk
"""


def read(connection: sa.Connection, selection: Selection, dialect: Dialect) -> Blocks:
    suits, is_in_order = _suits(connection, selection), selection.order or selection.limit is not None
    if suits and not is_in_order and (key := _storage_key(connection, selection)):
        yield from _walk(connection, selection, dialect, key)
    elif suits and (copy := _copy(connection, selection)):
        yield from _walk(connection, copy, dialect, [_ROWID])
    else:
        yield from dialect.read_rows(connection, selection)


def _walk(connection: sa.Connection, selection: Selection, dialect: Dialect, key: list[Expression]) -> Blocks:
    joiner = Joiner(connection, selection, dialect)
    step = first = min(_FIRST_ROWS, _FIRST_VALUES // len(selection.schema.columns))
    # One statement serves a small table, and lets an increment use the cursor's index.
    most = ROW_GROUP if selection.filters else first
    block, rows, size = joiner.read(selection.first(most), at_one_try=True)
    if block and rows < most:
        yield from [block] if rows else []
        return
    keys = sa.select(*key).select_from(selection.source).order_by(*key)
    end = connection.execute(keys.order_by(None).order_by(*map(sa.desc, key)).limit(1)).one()
    after: list[Expression] = []
    last: Any = None
    is_dense, total = False, 0
    while last is None or tuple(last) != tuple(end):
        if is_dense:  # then there is no need to walk the rows to find where the block ends
            last = [min(last[0] + step, end[0])]
        else:
            last = connection.execute(keys.where(*after).offset(step - 1).limit(1)).first() or end
        edge = sa.tuple_(*map(bound, last))
        part = selection.where(*after, sa.tuple_(*key) <= edge)
        block, rows, size = joiner.read(part)
        yield from dialect.read_rows(connection, part) if block is None else [block] if rows else []
        after, is_dense = [sa.tuple_(*key) > edge], key[0] is _ROWID and rows > step // 2
        total += rows if is_dense else 0
        step = max(1, min(ROW_GROUP - total % ROW_GROUP, _BLOCK_BYTES * rows // size)) if rows else first


def _suits(connection: sa.Connection, selection: Selection) -> bool:
    columns = selection.schema.columns
    if len(columns) > MOST_COLUMNS or any(c.type == "BLOB" or c.name.lower() in _RESERVED for c in columns):
        return False
    if "encoding" not in connection.info:
        connection.info["encoding"] = connection.exec_driver_sql("PRAGMA encoding").scalar()
    return bool(connection.info["encoding"] == "UTF-8")


def _copy(connection: sa.Connection, selection: Selection) -> Selection | None:
    """Put rows that cannot be walked, such as a view's, in a temporary table. It ends with the session."""
    name, names = f"sql_source_{uuid.uuid4().hex}", selection.schema.names
    if not connection.get_execution_options().get(OURS) or "_rowid_" in map(str.lower, names):
        return None
    driver: Any = connection.connection.driver_connection
    query, parameters = render(connection, select(selection, lambda value, _: raw(value)))
    try:
        driver.execute(f"CREATE TEMP TABLE {name} ({duck.names(names)})")  # no types, so no value changes
        driver.execute(f"INSERT INTO {name} {query}", parameters)
    except sqlite3.OperationalError as error:
        if any(words in str(error) for words in _NO_ROOM):
            return None
        raise
    return Selection(sa.table(name, *map(sa.column, names)), selection.schema, unsized=frozenset(names))


def _storage_key(connection: sa.Connection, selection: Selection) -> list[Expression]:
    """What the rows are stored in order of. A view, a query and a virtual table have no such thing."""
    table = selection.source
    if not isinstance(table, sa.Table) or table.schema:
        return []
    columns = connection.exec_driver_sql(_COLUMNS, (table.name,)).all()
    if not columns:
        return []
    if "WITHOUT" in columns[0].definition.rpartition(")")[2]:
        return [raw(sa.column(column.name)) for column in columns if column.pk]
    return [] if any(column.name.lower() == "_rowid_" for column in columns) else [_ROWID]

"""SQLite's fast reader: walk a table in the order of its storage, a block of rows at a time."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from sql_source.core.chunk import CHUNK_BYTES
from sql_source.extract.dialects.base import Blocks, Dialect
from sql_source.extract.dialects.sqlite_joining import MOST_COLUMNS, Joiner
from sql_source.extract.selection import Expression, Selection, bound, raw

_ROWID: Expression = sa.literal_column("_rowid_")
_FIRST_ROWS, _FIRST_VALUES = 4096, 200_000  # at most, in a block that may be read twice
_MOST_ROWS = 122_880  # DuckDB's row group. Blocks that end where one does are written without a copy
_BLOCK_BYTES = 2 * CHUNK_BYTES  # a block costs more to start here than in the other readers
# The columns that matter to the key, if the table is a stored one and the file is in UTF-8.
_COLUMNS = """
    SELECT c.name, c.pk, upper(t.sql) AS definition
    FROM sqlite_master t, pragma_table_xinfo(t.name) c
    WHERE t.type = 'table' AND t.name = ? AND t.rootpage AND CAST('a' AS BLOB) = x'61'
        AND (c.pk OR c.cid = 0 OR lower(c.name) = '_rowid_')
    ORDER BY c.pk
"""


def read(connection: sa.Connection, selection: Selection, dialect: Dialect) -> Blocks:
    # In a view even a text column may hold floats, of which SQLite prints too few digits.
    if not (_suits(selection) and (key := _storage_key(connection, selection))):
        yield from dialect.read_rows(connection, selection)
        return
    joiner = Joiner(connection, selection, dialect)
    step = first = min(_FIRST_ROWS, _FIRST_VALUES // len(selection.schema.columns))
    # One statement serves a small table, and lets an increment use the cursor's index.
    most = _MOST_ROWS if selection.filters else first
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
        step = max(1, min(_MOST_ROWS - total % _MOST_ROWS, _BLOCK_BYTES * rows // size)) if rows else first


def _suits(selection: Selection) -> bool:
    columns = selection.schema.columns
    holds_anything = any(c.type == "VARCHAR" and c.name in selection.unsized for c in columns)
    is_plain = not (selection.order or selection.limit is not None or len(columns) > MOST_COLUMNS)
    is_renamed = any(c.name.lower() in ("true", "false") for c in columns)  # by SQLite, in a subquery
    return is_plain and not (holds_anything or is_renamed or any(c.type == "BLOB" for c in columns))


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

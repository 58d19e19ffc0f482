"""SQLite's fast reader: have SQLite join each column of a range of rows into one text, and let Arrow cut it.

One statement a block runs without Python's lock, where fetching rows would make an object of every value.
"""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.schema import Column
from sql_source.extract import buffers, fit
from sql_source.extract.dialects.base import Block, Blocks, Dialect, render
from sql_source.extract.selection import Expression, Selection, bound, raw

# A block whose values hold these is noticed by counting them, and read by rows instead.
_TEXT_SEPARATOR, _NULL = "\x1f", "\x1e"
_ROWID: Expression = sa.literal_column("_rowid_")
_FIRST_ROWS = 4096
_MOST_ROWS = 122_880
_BLOCK_BYTES = 2 * CHUNK_BYTES  # a block costs more to start here than in the other readers
_MOST_COLUMNS = 999  # a statement may have 2,000 aggregates
_EXACT_DIGITS = 15  # a double tells apart all decimals of this length
_ROUND = "+ 6755399441055744.0 - 6755399441055744.0"  # a double of this size has no fraction


class _Read(NamedTuple):
    block: Block | None = None  # None if these rows cannot be read this way
    rows: int = 0
    size: int = 0


def read(connection: sa.Connection, selection: Selection, dialect: Dialect) -> Blocks:
    # In a view even a text column may hold floats, of which SQLite prints too few digits.
    if not (_suits(connection, selection) and (key := _storage_key(connection, selection))):
        yield from dialect.read_rows(connection, selection)
        return
    # One statement serves a small table, and lets an increment use the cursor's index.
    most = _MOST_ROWS if selection.filters else _FIRST_ROWS
    # Columns are counted from the start in a read that may take only this one statement.
    counted = {column for column in selection.schema.columns if column.nullable}
    block, rows, size = _read_block(connection, selection.first(most), dialect, counted)
    if block and rows < most:
        yield from [block] if rows else []
        return
    keys = sa.select(*key).select_from(selection.source).order_by(*key)
    end = connection.execute(keys.order_by(None).order_by(*map(sa.desc, key)).limit(1)).one()
    after: list[Expression] = []
    counted = set()
    last: Any = None
    is_dense = False
    while last is None or tuple(last) != tuple(end):
        step = max(1, min(_MOST_ROWS, _BLOCK_BYTES * rows // size)) if rows else _FIRST_ROWS
        if is_dense:  # then there is no need to walk the rows to find where the block ends
            last = [min(last[0] + step, end[0])]
        else:
            last = connection.execute(keys.where(*after).offset(step - 1).limit(1)).first() or end
        edge = sa.tuple_(*map(bound, last))
        part = selection.where(*after, sa.tuple_(*key) <= edge)
        block, rows, size = _read_block(connection, part, dialect, counted)
        yield from dialect.read_rows(connection, part) if block is None else [block] if rows else []
        after, is_dense = [sa.tuple_(*key) > edge], key[0] is _ROWID and rows > step // 2


def _suits(connection: sa.Connection, selection: Selection) -> bool:
    columns = selection.schema.columns
    holds_anything = any(c.type == "VARCHAR" and c.name in selection.unsized for c in columns)
    return (
        not (selection.order or selection.limit is not None or len(columns) > _MOST_COLUMNS)
        and not (holds_anything or any(column.type == "BLOB" for column in columns))
        and connection.exec_driver_sql("PRAGMA encoding").scalar() == "UTF-8"
    )


def _storage_key(connection: sa.Connection, selection: Selection) -> list[Expression]:
    """What the rows are stored in order of. A view, a query and a virtual table have no such thing."""
    table = selection.source
    if not isinstance(table, sa.Table) or table.schema:
        return []
    query = "SELECT upper(sql) FROM sqlite_master WHERE type = 'table' AND name = ?"
    definition = connection.exec_driver_sql(query, (table.name,)).scalar()
    if not definition or definition.startswith("CREATE VIRTUAL"):
        return []
    columns = connection.exec_driver_sql("SELECT name, pk FROM pragma_table_xinfo(?)", (table.name,)).all()
    if "WITHOUT" in definition.rpartition(")")[2]:
        return [raw(sa.column(name)) for name, place in sorted(columns, key=lambda c: c.pk) if place]
    return [] if any(name.lower() == "_rowid_" for name, _ in columns) else [_ROWID]


def _read_block(
    connection: sa.Connection, selection: Selection, dialect: Dialect, counted: set[Column]
) -> _Read:
    """`counted` are the columns known to hold NULLs. Counting those tells them from text like our mark."""
    driver: Any = connection.connection.driver_connection
    columns = {f"c{place}": column for place, column in enumerate(selection.schema.columns)}
    labelled = (selection.column(column.name).label(name) for name, column in columns.items())
    inner, parameters = render(connection, selection.select(*labelled))
    # SQLite prints too few digits of a float, so those come to Python, by a call that stays in C.
    kept: dict[str, list[Any]] = {name: [] for name, column in columns.items() if _is_kept(column)}
    for name, values in kept.items():
        driver.create_function(f"sql_source_keep_{name}", 1, values.append)
    driver.create_function("sql_source_exact", 1, _exact)
    aggregates = [
        f"count(sql_source_keep_{name}({name})), NULL"
        if name in kept
        else f"{_joined(name, column)}, {f'count({name})' if column in counted else 'NULL'}"
        for name, column in columns.items()
    ]
    try:
        with _length_limit(driver):
            query = f"SELECT count(*), {', '.join(aggregates)} FROM ({inner})"
            rows, *found = driver.execute(query, parameters).fetchall()[0]
    except sqlite3.DataError:  # the values are large
        return _Read()
    texts = dict(zip(columns.values(), found[::2], strict=True))
    marked = {c for c, text in texts.items() if isinstance(text, bytes) and _NULL.encode() in text}
    if not marked <= counted:
        counted |= marked
        return _read_block(connection, selection, dialect, counted)
    decoders: list[Callable[[], pa.Array]] = []
    size = 32 * rows * len(kept) + 1
    for (name, column), text, filled in zip(columns.items(), found[::2], found[1::2], strict=True):
        if name in kept:
            decoders.append(functools.partial(dialect.to_array, kept[name], column))
        elif rows and not _cuts_cleanly(text or b"", column, rows, filled):
            return _Read()
        else:
            decoders.append(functools.partial(_decode, text or b"", column))
            size += len(text or b"")
    return _Read(lambda: [decode() for decode in decoders], rows, size)


@contextmanager
def _length_limit(driver: Any) -> Iterator[None]:
    """Bound a block's memory. Before Python 3.11 only SQLite's own limit of 1 GB does."""
    set_limit = getattr(driver, "setlimit", lambda _category, limit: limit)
    before = set_limit(0, 4 * CHUNK_BYTES)  # SQLITE_LIMIT_LENGTH
    try:
        yield
    finally:
        set_limit(0, before)


def _decimal(column: Column) -> tuple[int, int] | None:
    return types.digits(column.type) if column.type.startswith("DECIMAL") else None


def _is_kept(column: Column) -> bool:
    return column.type == "DOUBLE" or (_decimal(column) or (0, 0))[1] > _EXACT_DIGITS


def _separator(column: Column) -> str:
    """The comma is group_concat's own, and the quickest."""
    return _TEXT_SEPARATOR if column.type in ("VARCHAR", "JSON") else ","


def _joined(name: str, column: Column) -> str:
    null = f"'{_NULL}'"
    value = f"ifnull({name}, {null})" if column.nullable else name
    unusual = f"WHEN {name} ISNULL THEN {null} ELSE '=' || sql_source_exact({name})"
    if size := _decimal(column):  # as a whole number of its smallest unit, if it is one
        units = f"({name} * 1e{size[1]} {_ROUND})"
        is_short = f" AND abs({units}) < 1e{_EXACT_DIGITS}" if sum(size) > _EXACT_DIGITS else ""
        value = f"CASE WHEN {units} / 1e{size[1]} = {name}{is_short} THEN CAST({units} AS INT) {unusual} END"
    elif column.type.startswith("TIMESTAMP") or column.type == "JSON":
        value = f"CASE WHEN typeof({name}) = 'real' THEN sql_source_exact({name}) ELSE {value} END"
    if _separator(column) == ",":
        return f"CAST(group_concat({value}) AS BLOB)"
    return f"CAST(group_concat({value}, '{_TEXT_SEPARATOR}') AS BLOB)"


def _exact(value: Any) -> Any:
    return repr(value) if isinstance(value, float) else value


def _cuts_cleanly(text: bytes, column: Column, rows: int, filled: int | None) -> bool:
    view, separator, null = np.frombuffer(text, np.uint8), _separator(column).encode(), _NULL.encode()
    if np.count_nonzero(view == separator[0]) != rows - 1:
        return False
    if null not in text:
        return True
    marks = np.flatnonzero(view == null[0])
    padded = np.frombuffer(separator + text + separator, np.uint8)
    stand_alone = ((padded[marks] == separator[0]) & (padded[marks + 2] == separator[0])).all()
    return bool(stand_alone) and filled == rows - len(marks)


def _decode(text: bytes, column: Column) -> pa.Array:
    values = _cut(text, _separator(column).encode())
    if not (size := _decimal(column)):
        return values.view(pa.string()) if text.isascii() else values  # spares a slower check for UTF-8
    with suppress(pa.ArrowInvalid):
        units = values.cast(pa.int64())
        if (pc.max(pc.abs_checked(units)).as_py() or 0) < 10 ** min(sum(size), _EXACT_DIGITS):
            return units.cast(pa.decimal128(19, 0)).view(types.to_arrow(column.type))
    return fit.to_array([_spell_decimal(value, size[1]) for value in values.to_pylist()], "BLOB")


def _cut(text: bytes, separator: bytes) -> pa.Array:
    view, null = np.frombuffer(text, np.uint8), _NULL.encode()
    ends = np.flatnonzero(view == separator[0])
    offsets = np.concatenate([[0], ends - np.arange(len(ends)), [len(text) - len(ends)]])
    valid = None
    if null in text:
        valid = np.ones(len(ends) + 1, bool)
        valid[np.searchsorted(ends, np.flatnonzero(view == null[0]))] = False
    return buffers.binary(text.translate(None, separator), offsets, valid)


def _spell_decimal(value: bytes | None, scale: int) -> bytes | None:
    if value is None or value.startswith(b"="):
        return value and value[1:]
    return f"{Decimal(int(value)).scaleb(-scale):f}".encode()

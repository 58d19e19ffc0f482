"""SQLite's fast reader: have SQLite join each column of a range of rows into one text, and let Arrow cut it.

One statement a block runs without Python's lock, where fetching rows would make an object of every value.
"""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.schema import Column
from sql_source.extract import buffers, fit
from sql_source.extract.dialects.base import Block, Blocks, Dialect, render
from sql_source.extract.selection import Selection, bound

# UTF-8 never uses these bytes. A block whose text has them anyway is read by rows.
_SEPARATOR, _NULL = b"\xff", b"\xfe" * 4
_FIRST_ROWS = 4096
_MOST_ROWS = 122_880
_MOST_COLUMNS = 100  # SQLite limits the aggregates in a statement, and wider rows gain little
_EXACT_DIGITS = 15  # a double tells apart all decimals of this length
_ROUND = "+ 6755399441055744.0 - 6755399441055744.0"  # a double of this size has no fraction


def read(connection: sa.Connection, selection: Selection, dialect: Dialect) -> Blocks:
    if not _suits(connection, selection):
        yield from dialect.read_rows(connection, selection)
        return
    # One statement serves a small table, and lets a small increment use the cursor's index.
    block, rows, size = _read_block(connection, selection.first(_FIRST_ROWS), dialect)
    if block and rows < _FIRST_ROWS:
        yield from [block] if rows else []
        return
    if not _has_rowid(connection, selection) or (selection.filters and _is_small(connection, selection)):
        yield from dialect.read_rows(connection, selection)
        return
    rowid = sa.literal_column("_rowid_", sa.Integer)
    next_rowid = sa.select(sa.func.min(rowid)).select_from(selection.source)
    start = connection.scalar(next_rowid)
    while start is not None:
        step = max(1, min(_MOST_ROWS, CHUNK_BYTES * rows // size)) if rows else _FIRST_ROWS
        # Row ids may be sparse, so a block that came out thin is followed by a count of real rows.
        last = min(start + step - 1, 2**63 - 1)
        if rows < step // 4 and not selection.filters:
            ahead = sa.select(rowid).select_from(selection.source).where(rowid >= start).order_by(rowid)
            last = connection.scalar(ahead.offset(step - 1).limit(1)) or 2**63 - 1
        part = selection.where(rowid.between(bound(start), bound(last)))
        block, rows, size = _read_block(connection, part, dialect)
        yield from dialect.read_rows(connection, part) if block is None else [block] if rows else []
        start = connection.scalar(next_rowid.where(rowid > last))


def _suits(connection: sa.Connection, selection: Selection) -> bool:
    columns = selection.schema.columns
    return (
        not (selection.order or selection.limit is not None or len(columns) > _MOST_COLUMNS)
        and not any(
            c.type == "BLOB" or (c.type == "VARCHAR" and c.name in selection.unsized) for c in columns
        )
        and connection.exec_driver_sql("PRAGMA encoding").scalar() == "UTF-8"
    )


def _has_rowid(connection: sa.Connection, selection: Selection) -> bool:
    table = selection.source
    if not isinstance(table, sa.Table) or table.schema or "_rowid_" in table.c:
        return False
    query = "SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?"
    definition = (connection.exec_driver_sql(query, (table.name,)).scalar() or "WITHOUT").upper()
    return "WITHOUT" not in definition.rpartition(")")[2] and not definition.startswith("CREATE VIRTUAL")


def _is_small(connection: sa.Connection, selection: Selection) -> bool:
    some = selection.first(_MOST_ROWS).select(sa.literal_column("1")).subquery()
    return (connection.scalar(sa.select(sa.func.count()).select_from(some)) or 0) < _MOST_ROWS


def _read_block(
    connection: sa.Connection, selection: Selection, dialect: Dialect
) -> tuple[Block | None, int, int]:
    """The block, its rows and its bytes. There is no block if these rows cannot be read this way."""
    driver: Any = connection.connection.driver_connection
    columns = selection.schema.columns
    inner, parameters = render(
        connection,
        selection.select(*(selection.column(c.name).label(f"c{i}") for i, c in enumerate(columns))),
    )
    # SQLite prints too few digits of a float, so those come to Python, by a call that stays in C.
    kept: dict[int, list[Any]] = {i: [] for i, column in enumerate(columns) if _is_kept(column)}
    for position, values in kept.items():
        driver.create_function(f"sql_source_keep_{position}", 1, values.append)
    driver.create_function("sql_source_exact", 1, _exact)
    aggregates = [
        f"count(sql_source_keep_{i}(c{i}))" if i in kept else _joined(f"c{i}", column)
        for i, column in enumerate(columns)
    ]
    try:
        with _length_limit(driver):
            query = f"SELECT count(*), {', '.join(aggregates)} FROM ({inner})"
            rows, *texts = driver.execute(query, parameters).fetchall()[0]
    except sqlite3.DataError:  # the values are large
        return None, 0, 0
    if not rows:
        return list, 0, 0
    decoders: list[Callable[[], pa.Array]] = []
    for position, (column, text) in enumerate(zip(columns, texts, strict=True)):
        if position in kept:
            decoders.append(functools.partial(dialect.to_array, kept[position], column))
        elif (values := _split(text or b"", rows)) is not None:
            decoders.append(functools.partial(_decode, values, column))
        else:
            return None, 0, 0
    size = sum(len(text) if isinstance(text, bytes) else 32 * rows for text in texts)
    return lambda: [decode() for decode in decoders], rows, size + 1


@contextmanager
def _length_limit(driver: Any) -> Iterator[None]:
    """Bound a block's memory. Before Python 3.11 only SQLite's own limit of 1 GB does."""
    set_limit = getattr(driver, "setlimit", lambda _category, limit: limit)
    before = set_limit(0, 4 * CHUNK_BYTES)  # SQLITE_LIMIT_LENGTH
    try:
        yield
    finally:
        set_limit(0, before)


def _scale(column: Column) -> int | None:
    size = types.digits(column.type) if column.type.startswith("DECIMAL") else None
    return size[1] if size else None


def _is_kept(column: Column) -> bool:
    return column.type == "DOUBLE" or (_scale(column) or 0) > _EXACT_DIGITS


def _joined(name: str, column: Column) -> str:
    value = name
    if (scale := _scale(column)) is not None:  # as a whole number of the smallest unit, if it is one
        units = f"CAST({name} * 1e{scale} {_ROUND} AS INTEGER)"
        is_exact = f"({name} * 1e{scale} {_ROUND}) / 1e{scale} = {name}"
        is_exact += (
            f" AND abs({name} * 1e{scale}) < 1e{_EXACT_DIGITS}"
            if sum(types.digits(column.type) or ()) > _EXACT_DIGITS
            else ""
        )
        value = (
            f"CASE WHEN {is_exact} THEN {units} WHEN {name} NOTNULL THEN '=' || sql_source_exact({name}) END"
        )
    elif column.type.startswith("TIMESTAMP") or column.type == "JSON":
        value = f"CASE WHEN typeof({name}) = 'real' THEN sql_source_exact({name}) ELSE {name} END"
    separator, null = (f"CAST(x'{marker.hex()}' AS TEXT)" for marker in (_SEPARATOR, _NULL))
    return f"CAST(group_concat(ifnull({value}, {null}), {separator}) AS BLOB)"


def _exact(value: Any) -> Any:
    return repr(value) if isinstance(value, float) else value


def _split(text: bytes, rows: int) -> pa.Array | None:
    view = np.frombuffer(text, np.uint8)
    markers = np.flatnonzero(view >= _NULL[0])
    is_separator = view[markers] == _SEPARATOR[0]
    data = text.translate(None, _SEPARATOR + _NULL[:1])
    ends = (markers - np.arange(len(markers)))[is_separator]
    if len(ends) != rows - 1:
        return None
    offsets = np.concatenate([[0], ends, [len(data)]])
    if len(markers) == len(ends):
        return buffers.binary(data, offsets)
    null_bytes = np.bincount(np.cumsum(is_separator)[~is_separator], minlength=rows)
    valid = null_bytes == 0
    is_sound = (null_bytes[~valid] == len(_NULL)).all() and not np.diff(offsets)[~valid].any()
    return buffers.binary(data, offsets, valid) if is_sound else None


def _decode(values: pa.Array, column: Column) -> pa.Array:
    scale = _scale(column)
    if scale is None:
        return values
    target = types.to_arrow(column.type)
    with suppress(pa.ArrowInvalid):
        units = values.cast(pa.int64())
        if (pc.max(pc.abs_checked(units)).as_py() or 0) < 10 ** min(target.precision, _EXACT_DIGITS):
            return units.cast(pa.decimal128(19, 0)).view(target)
    return fit.to_array([_unusual_decimal(value, scale) for value in values.to_pylist()], "BLOB")


def _unusual_decimal(value: bytes | None, scale: int) -> bytes | None:
    if value is None or value.startswith(b"="):
        return value and value[1:]
    return f"{Decimal(int(value)).scaleb(-scale):f}".encode()

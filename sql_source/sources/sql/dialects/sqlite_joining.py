"""SQLite's fast reader: SQLite joins each column of a block into one text, and Arrow splits it.

One statement for each block runs without the GIL, whereas fetching rows would make a Python object of every
value.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import buffers, types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.duck import quote
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects.base import Block, Dialect, render, select
from sql_source.sources.sql.selection import Selection
from sql_source.sources.values import fit

MOST_COLUMNS = 1998  # a statement may have 2,000 aggregates
# A block whose values hold these is noticed by counting them, and read by rows instead.
_TEXT_SEPARATOR, _NULL = b"\x1f", b"\x1e"
_MOST_TERMS = 100  # in one sum or call. SQLite limits their depth and their arguments
_EXACT_DIGITS = 15  # a double tells apart all decimals of this length
_NUDGE = 1 + 4e-16  # lifts a product that falls just short of a whole number, so that CAST does not cut it


class Joined(NamedTuple):
    block: Block | None = None  # None if these rows cannot be read this way
    rows: int = 0
    size: int = 0


class _Kept:
    """SQLite prints too few digits of a float, so those come to Python, several at a call."""

    def __init__(self, driver: sqlite3.Connection, number: int, names: list[str]) -> None:
        self._names = names
        self.values = values = list[Any]()
        self.aggregate = f"count(sql_source_keep_{number}({', '.join(names)}))"
        keep = values.append if len(names) == 1 else lambda *some: values.extend(some)
        driver.create_function(f"sql_source_keep_{number}", len(names), keep)

    def columns(self) -> Iterator[tuple[str, list[Any]]]:
        return ((name, self.values[at :: len(self._names)]) for at, name in enumerate(self._names))


class Joiner:
    """Joins a column plainly, which is quickest, until it shows a NULL, a comma or a decimal's fraction."""

    def __init__(self, connection: sa.Connection, selection: Selection, dialect: Dialect) -> None:
        self._connection, self._dialect = connection, dialect
        self._driver = cast(sqlite3.Connection, connection.connection.driver_connection)
        self._driver.create_function("sql_source_exact", 1, repr, deterministic=True)
        self._columns = {quote(column.name): column for column in selection.schema.columns}
        # Into these, SQLite has put values as they came. It makes text of a number only for a declared type.
        self._loose = {quote(name) for name in selection.unsized}
        self._odd: set[str] = set()
        kept = _grouped([name for name, column in self._columns.items() if _is_kept(column)])
        self._kept = [_Kept(self._driver, number, names) for number, names in enumerate(kept)]

    def read(self, selection: Selection, *, at_one_try: bool = False) -> Joined:
        odd = set(self._columns) if at_one_try else self._odd
        try:
            rows, nulls, texts = self._join(selection, odd)
            kept = {name: values for group in self._kept for name, values in group.columns()}
        except sqlite3.DataError:  # the values are large
            return Joined()
        except sqlite3.OperationalError as error:
            if not str(error).startswith("user-defined function"):
                raise
            return Joined()  # Python takes no text as an argument unless it is valid UTF-8
        finally:
            for group in self._kept:
                group.values.clear()
        if not rows:
            return Joined(list)
        columns = self._columns
        if surprises := {n for n in texts.keys() - odd if not _is_plain(texts[n], columns[n], rows)}:
            self._odd |= surprises
            return self.read(selection)
        marks = sum(_count(texts[name], _NULL) for name in texts.keys() & odd)
        separators = {_count(texts[name], _separator(columns[name])) for name in texts.keys() & odd}
        if marks != nulls or separators - {rows - 1}:
            return Joined()
        decoders = {n: partial(_cut, text, b",", rows) for n, text in texts.items()}
        decoders |= {n: partial(_decode, texts[n], columns[n], rows) for n in texts.keys() & odd}
        decoders |= {n: partial(self._dialect.to_array, values, columns[n]) for n, values in kept.items()}
        size = 32 * rows * len(kept) + sum(map(len, texts.values())) + 1
        return Joined(lambda: [decoders[name]() for name in columns], rows, size)

    def _join(self, selection: Selection, odd: set[str]) -> tuple[int, int, dict[str, bytes]]:
        """The number of rows, the number of NULLs in the odd columns, and the texts."""
        last_first = reversed(self._columns.items())  # then SQLite finds all of a row's values in one go
        joined = {n: _joined(n, c, n in odd, n in self._loose) for n, c in last_first if not _is_kept(c)}
        terms = _grouped([f"({name} ISNULL)" for name in joined if name in odd])
        nulls = " + ".join(f"({' + '.join(group)})" for group in terms)
        aggregates = [
            "count(*)",
            f"sum({nulls})" if nulls else "0",
            *joined.values(),
            *(group.aggregate for group in self._kept),
        ]
        inner, parameters = render(self._connection, select(selection, lambda value, _: value))
        with _length_limit(self._driver):
            result = self._driver.execute(f"SELECT {', '.join(aggregates)} FROM ({inner})", parameters)
            ((rows, missing, *texts),) = result.fetchall()
        return rows, missing, {name: text or b"" for name, text in zip(joined, texts, strict=False)}


def _grouped(terms: list[str]) -> list[list[str]]:
    return [terms[at : at + _MOST_TERMS] for at in range(0, len(terms), _MOST_TERMS)]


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


def _separator(column: Column) -> bytes:
    """The separator for a column that cannot be joined plainly.

    The comma is group_concat's default, and the quickest.
    """
    return _TEXT_SEPARATOR if column.type in ("VARCHAR", "JSON") else b","


def _joined(name: str, column: Column, is_odd: bool, is_loose: bool) -> str:
    null = f"'{_NULL.decode()}'"
    value = f"ifnull({name}, {null})" if column.nullable else name
    may_hide_floats = column.type.startswith(("TIME", "JSON")) or (is_loose and column.type == "VARCHAR")
    if is_odd and (size := _decimal(column)):  # as a whole number of its smallest unit, if it is one
        units = f"CAST({name} * {10 ** size[1] * _NUDGE!r} AS INT)"
        is_long = sum(size) > _EXACT_DIGITS  # otherwise `_decode` finds such a number too large
        is_short = f" AND {units} < 1e{_EXACT_DIGITS} AND {units} > -1e{_EXACT_DIGITS}" if is_long else ""
        unusual = f"WHEN {name} ISNULL THEN {null} ELSE '=' || {_exact(name, name)}"
        value = f"CASE WHEN {units} / 1e{size[1]} = {name}{is_short} THEN {units} {unusual} END"
    elif may_hide_floats or (is_odd and column.type == "DATE"):
        value = _exact(name, value)
    if is_odd and _separator(column) != b",":
        value += f", '{_TEXT_SEPARATOR.decode()}'"
    return f"CAST(group_concat({value}) AS BLOB)"


def _exact(name: str, otherwise: str) -> str:
    """SQLite prints too few digits of a float, so Python prints those."""
    return f"CASE WHEN typeof({name}) = 'real' THEN sql_source_exact({name}) ELSE {otherwise} END"


def _count(text: bytes, byte: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == byte[0])) if byte in text else 0


def _is_plain(text: bytes, column: Column, rows: int) -> bool:
    # SQLite prints any float with a point, or as Inf.
    may_be_rounded = column.type.startswith(("DECIMAL", "DATE")) and (b"." in text or b"Inf" in text)
    return not may_be_rounded and _NULL not in text and _count(text, b",") == rows - 1


def _decode(text: bytes, column: Column, rows: int) -> pa.Array:
    values = _cut(text, _separator(column), rows)
    if not (size := _decimal(column)):
        return values
    with suppress(pa.ArrowInvalid):
        units = values.cast(pa.int64())
        if (pc.max(pc.abs_checked(units)).as_py() or 0) < 10 ** min(sum(size), _EXACT_DIGITS):
            return units.cast(pa.decimal128(19, 0)).view(types.to_arrow(column.type))
    texts = [_decimal_as_text(value, size[1]) for value in values.view(pa.binary()).to_pylist()]
    return fit.to_array(texts, "BLOB")


def _cut(text: bytes, separator: bytes, rows: int) -> pa.Array:
    view, (step, rest) = np.frombuffer(text, np.uint8), divmod(len(text) + 1, rows)
    offsets, valid = np.arange(rows + 1, dtype=np.int32), None
    if step > 1 and not rest and _NULL not in text and (view[step - 1 :: step] == separator[0]).all():
        data = np.ndarray(rows, f"V{step - 1}", text, strides=(step,)).tobytes()  # all of one length
        offsets *= step - 1
    else:
        data, ends = text.translate(None, separator), np.flatnonzero(view == separator[0])
        offsets[1:-1], offsets[-1] = ends - offsets[:-2], len(data)
        if _NULL in text:
            valid = view.take(np.append(0, ends + 1), mode="clip") != _NULL[0]
    values = buffers.binary(data, offsets, valid)
    return values.view(pa.string()) if text.isascii() else values  # spares a slower check for UTF-8


def _decimal_as_text(value: bytes | None, scale: int) -> bytes | None:
    if value is None or value.startswith(b"="):
        return value and value[1:]
    return f"{Decimal(int(value)).scaleb(-scale):f}".encode()

"""Rows as PostgreSQL's COPY reads them: https://www.postgresql.org/docs/current/sql-copy.html.

The server takes its binary format in half the time of CSV, which serves for the remaining types.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sql_source.core import buffers, duck, types
from sql_source.core.buffers import Numbers
from sql_source.destinations.storage_types import StoredColumn

Part = Numbers | np.integer[Any]  # a number for each row, or one for all

_NUMBERS = {"SMALLINT": "i2", "INTEGER": "i4", "BIGINT": "i8", "FLOAT": "f4", "DOUBLE": "f8", "TIME": "i8"}
# The server counts from 2000, and Arrow from 1970.
_DAYS, _MICROSECONDS = 10_957, 10_957 * 86_400 * 10**6
_MOMENTS = {
    "DATE": ("i4", _DAYS),
    "TIMESTAMP": ("i8", _MICROSECONDS),
    types.TIMESTAMPTZ: ("i8", _MICROSECONDS),
}
_BYTES = ("VARCHAR", "JSON", "BLOB", "UUID", "BOOLEAN")
_MOST_DIGITS = 18  # of a decimal that fits in 64 bits
_NEGATIVE = 0x4000


@dataclass(frozen=True)
class Format:
    options: str
    select: Callable[[StoredColumn], str]  # a column in DuckDB, as `write` wants it
    write: Callable[[pa.RecordBatch, Sequence[StoredColumn]], pa.Buffer]
    header: bytes = b""
    trailer: bytes = b""


def choose(columns: Sequence[StoredColumn], client_encoding: str) -> Format:
    """Binary if possible. It needs a UTF-8 connection, and each value in exactly its column's type."""

    def is_written_here(column: StoredColumn) -> bool:
        is_decimal = column.storage_type.startswith("DECIMAL") and sum(_digits(column)) <= _MOST_DIGITS
        return column.foreign_type is None and (
            is_decimal or column.storage_type in (*_NUMBERS, *_MOMENTS, *_BYTES)
        )

    return BINARY if client_encoding == "UTF8" and all(map(is_written_here, columns)) else CSV


def _as_text(column: StoredColumn) -> str:
    name = duck.quote(column.name)
    if column.storage_type == "BLOB":
        return rf"'\x' || hex({name})"
    if column.storage_type.endswith("[]"):
        item = r"""coalesce('"' || replace(replace(x::VARCHAR, '\', '\\'), '"', '\"') || '"', 'NULL')"""
        items = f"array_to_string(list_transform({name}, lambda x: {item}), ',')"
        return f"CASE WHEN {name} IS NOT NULL THEN concat('{{', {items}, '}}') END"
    return name if column.storage_type in types.INTEGERS else f"CAST({name} AS VARCHAR)"


def _csv(batch: pa.RecordBatch, _: Sequence[StoredColumn]) -> pa.Buffer:
    text = pa.BufferOutputStream()
    pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
    return text.getvalue()


def _as_is(column: StoredColumn) -> str:
    name = duck.quote(column.name)
    if column.storage_type == "UUID":
        return f"unhex(replace({name}::VARCHAR, '-', ''))"
    if column.storage_type == "BOOLEAN":
        return rf"CASE {name} WHEN true THEN '\x01'::BLOB WHEN false THEN '\x00'::BLOB END"
    return name


def _binary(batch: pa.RecordBatch, columns: Sequence[StoredColumn]) -> pa.Buffer:
    """A row is a count of its values, and then each one's size and bytes. A NULL has the size -1.

    Numbers that follow each other in every row are packed together, so that fewer pieces are joined.
    """
    rows = len(batch)
    pieces: list[pa.Array] = []
    numbers: list[Part] = [np.int16(len(columns))]
    for values, column in zip(batch.columns, columns, strict=True):
        valid = _raw(values.is_valid().cast(pa.uint8()), "?", rows) if values.null_count else None
        sizes: Part
        if column.storage_type in _BYTES:
            body, sizes = values.view(pa.binary()), np.diff(_raw(values, "i4", rows + 1))
        else:
            parts = _parts(values, column)
            sizes = np.int32(sum(part.itemsize for part in parts))
            if valid is None:
                numbers += [sizes, *parts]
                continue
            body = _packed(rows, parts, valid)
        numbers.append(sizes if valid is None else np.where(valid, sizes, np.int32(-1)))
        pieces += [_packed(rows, numbers), body]
        numbers = []
    pieces += [_packed(rows, numbers)] if numbers else []
    nothing = buffers.binary(b"", np.zeros(2))[0]  # `pa.scalar` imports pandas
    joined = pc.binary_join_element_wise(*pieces, nothing, null_handling="skip")
    return joined.buffers()[2][: _raw(joined, "i4", rows + 1)[-1]]


def _parts(values: pa.Array, column: StoredColumn) -> list[Part]:
    """The numbers that make up each value."""
    if column.storage_type in _NUMBERS:
        return [_raw(values, _NUMBERS[column.storage_type], len(values))]
    if column.storage_type in _MOMENTS:
        kind, epoch = _MOMENTS[column.storage_type]
        moments, limits = _raw(values, kind, len(values)), np.iinfo(kind)
        # A value so early that the shift would overflow must stay out of the server's range.
        moved = np.maximum(moments, -limits.max + epoch) - epoch
        moved[moments == limits.max], moved[moments == -limits.max] = limits.max, limits.min  # infinities
        return [moved]
    return _numeric(_raw(values, "i8", 2 * len(values))[::2], _digits(column)[1])


def _numeric(unscaled: Numbers, scale: int) -> list[Part]:
    """The count of digits, the first one's weight, the sign, the scale, and then digits in base 10,000."""
    rest = np.abs(unscaled).view(np.uint64)
    rest = rest.astype(np.min_scalar_type(max(rest.max(), 10_000)))  # a narrow type divides faster
    digits: list[Part] = []
    size = 10 ** (scale % 4 or 4)  # the last digit may have room for more decimals
    while not digits or rest.any():
        higher = rest // size
        digits.insert(0, ((rest - higher * size) * (10_000 // size)).astype(np.int16))
        rest, size = higher, 10_000
    weight, sign = len(digits) - 1 - (scale + 3) // 4, (unscaled < 0) * np.int16(_NEGATIVE)
    return [np.int16(len(digits)), np.int16(weight), sign, np.int16(scale), *digits]


def _packed(rows: int, parts: Sequence[Part], valid: Numbers | None = None) -> pa.Array:
    """For each row, its numbers side by side in network byte order."""
    records: Any = np.empty(rows, [("", part.dtype.newbyteorder(">")) for part in parts])
    for name, part in zip(records.dtype.names, parts, strict=True):
        records[name] = part
    return buffers.binary(
        records.view(np.uint8), np.arange(rows + 1, dtype=np.int32) * records.itemsize, valid
    )


def _raw(values: pa.Array, kind: str, count: int) -> Numbers:
    """The numbers or offsets of an array that is not a slice, those under NULLs too."""
    assert not values.offset
    return np.frombuffer(values.buffers()[1], kind, count)


def _digits(column: StoredColumn) -> tuple[int, int]:
    return types.digits(column.storage_type) or (0, 0)


CSV = Format("FORMAT csv, ENCODING 'UTF8'", _as_text, _csv)
BINARY = Format("FORMAT binary", _as_is, _binary, b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff")

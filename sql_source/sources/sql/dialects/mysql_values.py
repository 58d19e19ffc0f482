"""Cut the rows of MySQL's binary protocol into Arrow columns, all rows of a block at once.

A row is a zero byte, a bitmap of its NULLs and then its other values. A number has a fixed size, and anything
else follows its length. See https://mariadb.com/kb/en/resultset-row/.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pymysql.constants import FIELD_TYPE as FIELD
from pymysql.constants import FLAG

from sql_source.core import buffers, types
from sql_source.core.buffers import Numbers
from sql_source.core.errors import SourceError
from sql_source.core.schema import Column

INTEGER_BYTES = {FIELD.TINY: 1, FIELD.SHORT: 2, FIELD.INT24: 4, FIELD.LONG: 4, FIELD.LONGLONG: 8}
STRINGS = (FIELD.VARCHAR, *range(FIELD.TINY_BLOB, FIELD.GEOMETRY + 1))
_TEXTS = (*STRINGS, FIELD.JSON, FIELD.NEWDECIMAL, FIELD.ENUM, FIELD.SET)
_FLOATS = {FIELD.FLOAT: "FLOAT", FIELD.DOUBLE: "DOUBLE"}
_TIMES = (FIELD.DATETIME, FIELD.TIMESTAMP)
_LENGTH_BYTES = {0xFC: 2, 0xFD: 3, 0xFE: 8}  # after these first bytes, the length follows
_PADDING = 16  # lets us look at a whole value's place, though the last row has none there


def can_decode(field: Any, column: Column) -> bool:
    """Whether this field gives the column the same values as the server's text for it would."""
    code = field.type_code
    if code in INTEGER_BYTES:
        return column.type in types.INTEGERS
    if code in _TIMES:
        return column.type in ("TIMESTAMP", types.TIMESTAMPTZ)
    if code in _TEXTS:
        return column.type not in types.FLOATS
    return column.type == ("DATE" if code == FIELD.DATE else _FLOATS.get(code))


def decode(data: bytearray, starts: Numbers, fields: Sequence[Any]) -> list[pa.Array]:
    """Decode a block of rows, one column at a time. `starts` are the offsets of the rows."""
    data.extend(bytes(_PADDING))
    bitmap = (len(fields) + 9) // 8  # its first two bits are unused
    nulls = [_at(data, starts + 1 + byte, "u1") for byte in range(bitmap)]
    places, columns = starts + 1 + bitmap, []
    for bit, field in enumerate(fields, 2):
        valid = nulls[bit // 8] & (1 << bit % 8) == 0
        is_time = field.type_code in (FIELD.DATE, *_TIMES)
        read = _texts if field.type_code in _TEXTS else _times if is_time else _numbers
        values, sizes = read(data, places, None if valid.all() else valid, field)
        columns.append(values)
        places += sizes * valid
    return columns


def vectors(values: pa.Array) -> pa.Array:
    """The bytes of each VECTOR, which are little-endian floats, as a list."""
    ends = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    items = np.frombuffer(values.buffers()[2] or b"", "<f4", (ends[-1] - ends[0]) // 4, ends[0])
    offsets = buffers.numbers((ends - ends[0]) // 4, None)
    return pa.ListArray.from_arrays(offsets, buffers.numbers(items, None), mask=values.is_null())


def _numbers(data: bytearray, places: Numbers, valid: Numbers | None, field: Any) -> tuple[pa.Array, int]:
    if size := INTEGER_BYTES.get(field.type_code):
        numbers = _at(data, places, f"<{'u' if field.flags & FLAG.UNSIGNED else 'i'}{size}")
    elif field.type_code in _FLOATS:
        numbers = _at(data, places, "<f4" if field.type_code == FIELD.FLOAT else "<f8")
    else:  # its size is unknown, so every value after it would be misread
        raise SourceError(f"The type of {field.name} changed as the read began. Run again.")
    return buffers.numbers(numbers, valid), numbers.itemsize


def _texts(data: bytearray, places: Numbers, valid: Numbers | None, field: Any) -> tuple[pa.Array, Numbers]:
    first = _at(data, places, "u1") if valid is None else _at(data, places, "u1") * valid
    lengths, starts = first.astype(np.int64), places + (1 if valid is None else valid)
    for marker, size in _LENGTH_BYTES.items() if first.max() >= min(_LENGTH_BYTES) else ():
        rows = np.flatnonzero(first == marker)
        lengths[rows] = _at(data, starts[rows], "<u8") & np.uint64(2 ** (8 * size) - 1)
        starts[rows] += size
    return buffers.gather(data, starts, lengths, valid), starts + lengths - places


def _times(data: bytearray, places: Numbers, valid: Numbers | None, field: Any) -> tuple[pa.Array, Numbers]:
    """Decode dates and times.

    Each has a length of 0, 4, 7 or 11, and then that many bytes of: year (2), month, day, hour, minute,
    second, microseconds (4).
    """
    head = _at(data, places, "<u8").view(np.uint8).reshape(-1, 8).T
    length = head[0].astype(np.int32) if valid is None else head[0].astype(np.int32) * valid
    year, month, day = (
        part * (length >= 4) for part in (head[2].astype(np.int32) << 8 | head[1], *head[3:5])
    )
    hour, minute, second = (part.astype(np.int32) * (length >= 7) for part in head[5:])
    micros = _at(data, places + 8, "<u4") * (length == 11)
    months = year * 12 + month - 1
    days = _month_starts().take(months, mode="clip") + day - 1
    is_real = (year > 0) & (month > 0) & (day > 0) & (days < _month_starts().take(months + 1, mode="clip"))
    if not (is_real if valid is None else is_real | ~valid).all():
        parts = np.stack([year, month, day, hour, minute, second, micros], axis=1).tolist()
        texts = [
            _time_as_text(field, *time) if valid is None or valid[row] else None
            for row, time in enumerate(parts)
        ]
        return pa.array(texts, pa.string()), length + 1
    if field.type_code == FIELD.DATE:
        return buffers.numbers(days, valid).view(pa.date32()), length + 1
    seconds = days.astype(np.int64) * 86_400 + (hour * 3600 + minute * 60 + second)
    return buffers.numbers(seconds * 10**6 + micros, valid).view(pa.timestamp("us")), length + 1


def _time_as_text(
    field: Any, year: int, month: int, day: int, hour: int, minute: int, second: int, micros: int
) -> str:
    """Format a time as the server does.

    Only text can keep a date such as 0000-00-00 until it is recorded as unfit.
    """
    date = f"{year:04}-{month:02}-{day:02}"
    fraction = f".{micros:06}"[: field.scale + 1].removesuffix(".")
    return date if field.type_code == FIELD.DATE else f"{date} {hour:02}:{minute:02}:{second:02}{fraction}"


@functools.cache
def _month_starts() -> Numbers:
    """The first day of each month from the year 0 to the end of 9999, in days from 1970."""
    return np.arange("0000-01", "10000-02", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int32)


def _at(data: bytearray, places: Numbers, type_: str) -> Numbers:
    """Read the numbers that start at these byte offsets."""
    overlapping: Numbers = np.ndarray(len(data) - 7, type_, data, strides=(1,))
    return overlapping[places]

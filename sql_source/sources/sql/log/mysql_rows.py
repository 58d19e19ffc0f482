"""Pick a few columns' bytes out of the binary log's row images, and step over the rest.

An image is a bitmap of its NULLs and then its other values. Their types come in a table map, before the rows.
See https://mariadb.com/kb/en/table_map_event/ and https://mariadb.com/kb/en/rows_event_v1v2-rows_compressed_event_v1/.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from pymysql.constants import FIELD_TYPE as FIELD

from sql_source.sources.sql.log import mysql_events
from sql_source.sources.sql.log.mysql_events import Unreadable, packed_integer

TIMESTAMP, DATETIME, TIME = 17, 18, 19
_VECTOR, _COMPRESSED_BLOB, _COMPRESSED_VARCHAR = 242, 140, 141
# The times of before MySQL 5.6 are missing, since MariaDB logs them without their size.
_SIZES = {
    FIELD.TINY: 1,
    FIELD.SHORT: 2,
    FIELD.INT24: 3,
    FIELD.LONG: 4,
    FIELD.LONGLONG: 8,
    FIELD.DATE: 3,
    FIELD.YEAR: 1,
}
_WHOLE_SECONDS = {TIMESTAMP: 4, DATETIME: 5, TIME: 3}
_BLOBS = (FIELD.BLOB, FIELD.JSON, FIELD.GEOMETRY, _VECTOR, _COMPRESSED_BLOB)
_PLANS_KEPT = 4096

# The bytes of each wanted column: None for NULL, and `ABSENT` if the image leaves the column out.
Image = tuple[Any, ...]
ABSENT = object()


class LoggedType(NamedTuple):
    """How a column's values are stored."""

    type: int
    size: int  # of a value, or 0 if each follows its length
    length_size: int = 0
    precision: int = 0  # of a decimal; for CHAR and BINARY, the most bytes that a value has
    scale: int = 0  # digits after the point


def table_name(body: bytes) -> tuple[str, str]:
    """The database and table of a TABLE_MAP event."""
    middle, end = _name_ends(body)
    return body[9:middle].decode(), body[middle + 2 : end].decode()


def table_fields(body: bytes) -> list[LoggedType]:
    count, at = packed_integer(body, _name_ends(body)[1] + 1)
    types = body[at : at + count]
    size, at = packed_integer(body, at + count)
    fields, end = [], at + size
    for type_ in types:
        field, at = _field(type_, body, at)
        fields.append(field)
    if at != end:
        raise Unreadable
    return fields


def decimal_size(digits: int) -> int:
    """The bytes for the digits on one side of a decimal's point: four for each nine."""
    return digits // 9 * 4 + (digits % 9 + 1) // 2


def _name_ends(body: bytes) -> tuple[int, int]:
    middle = 9 + body[8]
    return middle, middle + 2 + body[middle + 1]


def _field(type_: int, body: bytes, at: int) -> tuple[LoggedType, int]:
    """Read the 0 to 2 bytes that qualify a type. Returns the offset after them too."""
    if type_ in _SIZES:
        return LoggedType(type_, _SIZES[type_]), at
    first = body[at]
    if type_ in (FIELD.FLOAT, FIELD.DOUBLE):
        return LoggedType(type_, first), at + 1
    if type_ in _WHOLE_SECONDS:
        return LoggedType(type_, _WHOLE_SECONDS[type_] + (first + 1) // 2, scale=first), at + 1
    if type_ in _BLOBS:
        return LoggedType(type_, 0, first), at + 1
    second, at = body[at + 1], at + 2
    if type_ in (FIELD.VARCHAR, _COMPRESSED_VARCHAR):
        return LoggedType(type_, 0, 2 if second else 1), at
    if type_ == FIELD.BIT:
        return LoggedType(type_, second + bool(first)), at
    if type_ == FIELD.NEWDECIMAL and first >= second:
        return LoggedType(type_, decimal_size(first - second) + decimal_size(second), 0, first, second), at
    if type_ == FIELD.STRING and first in (FIELD.ENUM, FIELD.SET):
        return LoggedType(first, second), at
    if type_ == FIELD.STRING:  # two more bits of the length are in the first byte, inverted
        longest = second | (~first & 0x30) << 4
        return LoggedType(type_, 0, 2 if longest > 255 else 1, longest), at
    raise Unreadable


class _Plan(NamedTuple):
    """The way through images that have the same columns and the same NULLs."""

    steps: list[tuple[int, int, int, int | None]]  # bytes to skip, size, length size, place in the result
    tail: int
    blank: list[object]


class RowReader:
    """Reads the row events of one table map. `wanted` are the numbers of the columns to pick, from 0."""

    def __init__(self, fields: Sequence[LoggedType], wanted: Sequence[int]) -> None:
        self._fields = fields
        self._places = {column: place for place, column in enumerate(wanted)}
        self._json_bitmap = (sum(field.type == FIELD.JSON for field in fields) + 7) // 8
        self._plans: dict[tuple[int, bytes], _Plan] = {}

    def images(self, kind: int, body: bytes) -> list[Image]:
        """An update has two images for each row: before, and then after."""
        columns, at = mysql_events.row_columns(kind, body)
        if columns != len(self._fields):
            raise Unreadable
        sides, width = [], (columns + 7) // 8
        for is_after in range(2 if kind in mysql_events.UPDATES else 1):
            logged = int.from_bytes(body[at : at + width], "little") & ((1 << columns) - 1)
            has_options = is_after and kind == mysql_events.PARTIAL_UPDATE
            sides.append((logged, (logged.bit_count() + 7) // 8, has_options))
            at += width
        if not sides[0][0]:  # a row of defaults takes no bytes
            return [(ABSENT,) * len(self._places)] * len(sides)

        images, plans, end = [], self._plans, len(body)
        while at < end:
            for logged, nulls_size, has_options in sides:
                if has_options:  # then a bitmap may say which JSON values are only differences
                    at += 1 + self._json_bitmap * (body[at] & 1)
                shape = logged, body[at : at + nulls_size]
                steps, tail, blank = plans.get(shape) or self._plan(*shape)
                at += nulls_size
                image = blank[:]
                for skip, size, length_size, place in steps:
                    at += skip
                    if length_size == 1:
                        size = body[at]
                    elif length_size:
                        size = int.from_bytes(body[at : at + length_size], "little")
                    at += length_size + size
                    if place is not None:
                        image[place] = body[at - size : at]
                at += tail
                images.append(tuple(image))
        if at != end:
            raise Unreadable
        return images

    def _plan(self, logged: int, nulls: bytes) -> _Plan:
        steps, skip, blank = [], 0, [ABSENT] * len(self._places)
        columns = (column for column in range(len(self._fields)) if logged >> column & 1)
        for bit, column in enumerate(columns):
            field, place = self._fields[column], self._places.get(column)
            if nulls[bit // 8] >> bit % 8 & 1:
                if place is not None:
                    blank[place] = None
            elif field.length_size or place is not None:
                steps.append((skip, field.size, field.length_size, place))
                skip = 0
            else:
                skip += field.size
        if len(self._plans) == _PLANS_KEPT:
            self._plans.clear()
        plan = self._plans[logged, nulls] = _Plan(steps, skip, blank)
        return plan

"""Turn a key's bytes in the binary log into a value, and that value into SQL that finds its row."""

from __future__ import annotations

import codecs
import datetime as dt
import ipaddress
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from pymysql.constants import FIELD_TYPE as FIELD

from sql_source.core import buffers
from sql_source.sources.sql.log import mysql_rows
from sql_source.sources.sql.log.mysql_catalog import DeclaredColumn
from sql_source.sources.sql.log.mysql_rows import LoggedType, decimal_size

Decoder = Callable[[bytes], Any]  # raises ValueError for a value that we cannot look up

_INTEGERS = {
    "tinyint": FIELD.TINY,
    "smallint": FIELD.SHORT,
    "mediumint": FIELD.INT24,
    "int": FIELD.LONG,
    "bigint": FIELD.LONGLONG,
}
_BLOBS = ("tinyblob", "blob", "mediumblob", "longblob")
_TEXTS = ("tinytext", "text", "mediumtext", "longtext")
_BINARIES = ("binary", "varbinary", *_BLOBS)
# The type that the log must give for each type of column that can be a key.
_LOGGED_AS = {
    **_INTEGERS,
    **dict.fromkeys((*_BLOBS, *_TEXTS), FIELD.BLOB),
    **dict.fromkeys(("char", "binary", "uuid", "inet4"), FIELD.STRING),
    **dict.fromkeys(("varchar", "varbinary"), FIELD.VARCHAR),
    "decimal": FIELD.NEWDECIMAL,
    "bit": FIELD.BIT,
    "enum": FIELD.ENUM,
    "set": FIELD.SET,
    "year": FIELD.YEAR,
    "date": FIELD.DATE,
    "time": mysql_rows.TIME,
    "datetime": mysql_rows.DATETIME,
    "timestamp": mysql_rows.TIMESTAMP,
}
_CODECS = {
    **dict.fromkeys(("utf8", "utf8mb3", "utf8mb4"), "utf-8"),
    **dict.fromkeys(("ucs2", "utf16"), "utf-16-be"),
    "ascii": "ascii",
    "utf16le": "utf-16-le",
    "utf32": "utf-32-be",
}
# MySQL's latin1 is Windows-1252, with its five gaps filled.
_LATIN1 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_EPOCH = dt.datetime(1970, 1, 1)
_TEXTS_A_QUERY = 1000


def can_decode(column: DeclaredColumn) -> bool:
    """The catalogue shows an ENUM's unusual characters as "?" or with escapes, so those labels are unsure."""
    return column.type in _LOGGED_AS and not re.search(r"[?\\]", column.declaration)


def needs_server(column: DeclaredColumn) -> bool:
    """Whether it is text in a character set that Python may decode otherwise than the server does."""
    return column.type in ("char", "varchar", *_TEXTS) and column.charset not in (*_CODECS, "latin1")


def to_arrow(column: DeclaredColumn, values: Sequence[Any]) -> pa.Array:
    if column.type in (*_INTEGERS, "year"):
        return buffers.numbers(np.array(values, "u8" if "unsigned" in column.declaration else "i8"), None)
    is_binary = column.type in _BINARIES
    items = values if is_binary else [value.encode() for value in values]
    array = buffers.binary(b"".join(items), np.cumsum([0, *map(len, items)]))
    return array if is_binary else array.cast(pa.string())


def decoder(column: DeclaredColumn, field: LoggedType) -> Decoder | None:
    """None if the column cannot be a key, or had another type when it was logged.

    Text that `needs_server` stays bytes. What is no integer or bytes becomes the server's text for it.
    """
    if not can_decode(column) or _LOGGED_AS[column.type] != field.type:
        return None
    if column.type in _INTEGERS:
        is_signed = "unsigned" not in column.declaration
        return lambda data: int.from_bytes(data, "little", signed=is_signed)
    if column.type in ("enum", "set"):
        labels = [label.replace("''", "'") for label in re.findall("'((?:[^']|'')*)'", column.declaration)]
        choose = _enum if column.type == "enum" else _set
        return lambda data: choose(int.from_bytes(data, "little"), labels)
    if convert := _CONVERTERS.get(column.type):
        return lambda data: convert(data, field)
    if column.type in _BINARIES or needs_server(column):
        return bytes
    if column.charset == "latin1":
        return lambda data: codecs.charmap_decode(data, "strict", _LATIN1)[0]
    codec = _CODECS[str(column.charset)]
    return lambda data: data.decode(codec)


def decode_on_server(connection: sa.Connection, column: DeclaredColumn, texts: Sequence[bytes]) -> list[str]:
    """Raises ValueError if a text does not come back the same from Unicode, as it would not find its row."""
    decoded = []
    for start in range(0, len(texts), _TEXTS_A_QUERY):
        batch = texts[start : start + _TEXTS_A_QUERY]
        unicode = [f"CONVERT(_{column.charset} x'{text.hex()}' USING utf8mb4)" for text in batch]
        both_ways = ", ".join(f"HEX({text}), HEX(CONVERT({text} USING {column.charset}))" for text in unicode)
        row = list(map(bytes.fromhex, connection.exec_driver_sql(f"SELECT {both_ways}").one()))
        if row[1::2] != list(batch):
            raise ValueError
        decoded += [text.decode() for text in row[::2]]
    return decoded


def literals(column: DeclaredColumn, values: Sequence[Any]) -> list[str]:
    """Each value in its column's own type, so that the comparison is exact and uses the index."""
    if column.type in (*_INTEGERS, "year", "decimal", "bit"):
        return list(map(str, values))
    if column.type in _BINARIES:
        return [f"_binary x'{value.hex()}'" for value in values]
    if column.type in _CONVERTERS:  # we wrote this text, and it holds no quote
        return [f"'{value}'" for value in values]
    own = f"USING {column.charset}) COLLATE `{column.collation}`"
    return [f"CONVERT(_utf8mb4 x'{value.encode().hex()}' {own}" for value in values]


def _enum(number: int, labels: Sequence[str]) -> str:
    if not 0 < number <= len(labels):
        raise ValueError
    return labels[number - 1]


def _set(bits: int, labels: Sequence[str]) -> str:
    return ",".join(label for bit, label in enumerate(labels) if bits >> bit & 1)


def _padded(data: bytes, field: LoggedType) -> bytes:
    """The log leaves out the zero bytes at the end of a value of fixed size."""
    return data.ljust(field.precision, b"\0")


def _decimal(data: bytes, field: LoggedType) -> str:
    """Groups of nine digits, counted from the point. The first bit is the sign, and a minus inverts all."""
    is_negative = data[0] < 0x80
    data = bytes([data[0] ^ 0x80]) + data[1:]
    data = bytes(byte ^ 0xFF for byte in data) if is_negative else data
    whole, scale = field.precision - field.scale, field.scale
    digits, at = "", 0
    for count in filter(None, [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]):
        size = decimal_size(count)
        digits += f"{int.from_bytes(data[at : at + size], 'big'):0{count}}"
        at += size
    return f"{'-' * is_negative}{int(digits[:whole] or 0)}.{digits[whole:]}".removesuffix(".")


def _date(data: bytes, _: LoggedType) -> str:
    bits = int.from_bytes(data, "little")
    return dt.date(bits >> 9, bits >> 5 & 15, bits & 31).isoformat()


def _datetime(data: bytes, _: LoggedType) -> str:
    bits = int.from_bytes(data[:5], "big") - 2**39
    year, month = divmod(bits >> 22, 13)
    clock = bits >> 12 & 31, bits >> 6 & 63, bits & 63, _microseconds(data[5:])
    return dt.datetime(year, month, bits >> 17 & 31, *clock).isoformat(" ", "microseconds")


def _timestamp(data: bytes, _: LoggedType) -> str:
    if not any(data):  # the zero date
        raise ValueError
    since = dt.timedelta(seconds=int.from_bytes(data[:4], "big"), microseconds=_microseconds(data[4:]))
    return (_EPOCH + since).isoformat(" ", "microseconds")


def _time(data: bytes, _: LoggedType) -> str:
    signed = int.from_bytes(data, "big") - 2 ** (8 * len(data) - 1)
    data = abs(signed).to_bytes(len(data), "big")
    bits = int.from_bytes(data[:3], "big")
    clock = f"{bits >> 12:02}:{bits >> 6 & 63:02}:{bits & 63:02}"
    return f"{'-' * (signed < 0)}{clock}.{_microseconds(data[3:]):06}"


def _microseconds(fraction: bytes) -> int:
    """Each byte holds two more digits."""
    return int.from_bytes(fraction, "big") * (0, 10_000, 100, 1)[len(fraction)]


_CONVERTERS: dict[str, Callable[[bytes, LoggedType], Any]] = {
    "binary": _padded,
    "bit": lambda data, _: str(int.from_bytes(data, "big")),
    "decimal": _decimal,
    "year": lambda data, _: data[0] and 1900 + data[0],
    "date": _date,
    "datetime": _datetime,
    "timestamp": _timestamp,
    "time": _time,
    "uuid": lambda data, field: str(uuid.UUID(bytes=_padded(data, field))),
    "inet4": lambda data, field: str(ipaddress.IPv4Address(_padded(data, field))),
}

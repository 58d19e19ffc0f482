"""The events of a binary log: asking the server for them, checking them and unpacking them.

The formats are described at https://mariadb.com/kb/en/replication-protocol/ and
https://dev.mysql.com/doc/dev/mysql-server/latest/page_protocol_replication.html.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pymysql
from pymysql.constants import COMMAND

QUERY, ROTATE, FORMAT, COMMIT, LOAD_DATA, TABLE_MAP, XA_PREPARE = 2, 4, 15, 16, 18, 19, 38
PARTIAL_UPDATE = 39
INSERTS, UPDATES, DELETES = {23, 30}, {24, 31, PARTIAL_UPDATE}, {25, 32}
ROWS = INSERTS | UPDATES | DELETES
# These change no row: commits, transaction ids, heartbeats, and what accompanies a statement.
HARMLESS = {3, 5, 9, 11, 13, 14, 16, 17, 27, 28, 29, *range(33, 38), 41, 42, *range(160, 165)}

Event = tuple[int, int, bytes]  # its type, the offset in its file at which it ends (or 0), and its body

_HEADER = struct.Struct("<IBIIIH")  # time, type, server id, size, end offset, flags
_PAYLOAD, _COMPRESSED_QUERY = 40, 165
_COMPRESSED_ROWS = {166: 23, 167: 24, 168: 25, 169: 30, 170: 31, 171: 32}
_FULL_PACKET, _END, _ERROR = 0xFFFFFF, 0xFE, 0xFF
_STOP_AT_END = 1
_LARGEST_EVENT = 2**31
_ZSTD, _UNCOMPRESSED = 0, 255
_CRC_RESIDUE = 0x2144DF1C  # the CRC-32 of any bytes that end with their own


class Unreadable(Exception):
    """Bytes of the log are not as the format says, or use a part of it that we do not know."""


# What a parser meets in bytes that are cut short or wrong.
MALFORMED = (Unreadable, IndexError, struct.error, zlib.error, UnicodeError)


def dump(driver: Any, file: str, offset: int) -> Iterator[bytes]:
    """Stream the log from an offset to its end. The PyMySQL connection is of no use afterwards."""
    with driver.cursor() as cursor:
        cursor.execute(
            "SET @master_binlog_checksum = @@global.binlog_checksum, "
            "@source_binlog_checksum = @@global.binlog_checksum, @mariadb_slave_capability = 4"
        )
    # A server ends the stream of any replica that has the same id as a new one. Id 0 is no replica's.
    request = struct.pack("<IHI", offset, _STOP_AT_END, 0) + file.encode()
    driver._execute_command(COMMAND.COM_BINLOG_DUMP, request)
    read = driver._rfile.read
    while True:
        packet = _packet(read)
        while len(packet) % _FULL_PACKET == 0 and (more := _packet(read)):
            packet += more
        if packet[0] == _END:
            return
        if packet[0] == _ERROR:
            pymysql.err.raise_mysql_exception(packet)
        yield packet[1:]


def _packet(read: Any) -> bytes:
    try:
        header = read(4)
        size = int.from_bytes(header[:3], "little")
        packet: bytes = read(size)
    except OSError as error:  # of TLS too
        raise ConnectionResetError(f"the connection broke in the middle of the log: {error}") from None
    if len(header) < 4 or len(packet) < size:
        raise ConnectionResetError("the server closed the connection in the middle of the log")
    return packet


def unpack(stream: Iterable[bytes]) -> Iterator[Event]:
    """Check each event, and decompress those that need it. The body of a FORMAT event keeps its header."""
    header, start = _HEADER.unpack_from, _HEADER.size
    has_checksums = False
    for event in stream:
        _, kind, _, size, end, _ = header(event)
        if size != len(event):
            raise Unreadable
        if kind == FORMAT:  # it starts each file
            has_checksums = event[-5] == 1
            yield kind, 0, event
        elif kind == ROTATE:  # the server makes up some of these, with or without a checksum
            yield kind, 0, event[start : -4 if zlib.crc32(event) == _CRC_RESIDUE else None]
        elif has_checksums and zlib.crc32(event) != _CRC_RESIDUE:
            raise Unreadable
        else:
            body = event[start:-4] if has_checksums else event[start:]
            if kind == _PAYLOAD:
                yield from _transaction(body)
                yield COMMIT, end, b""
            elif kind in _COMPRESSED_ROWS:
                yield (
                    _COMPRESSED_ROWS[kind],
                    end,
                    _inflated(body, _images_start(_COMPRESSED_ROWS[kind], body)),
                )
            elif kind == _COMPRESSED_QUERY:
                yield QUERY, end, _inflated(body, _statement_start(body))
            else:
                yield kind, end, body


def packed_integer(data: bytes, at: int) -> tuple[int, int]:
    """Read an integer of 1, 3, 4 or 9 bytes. Returns it, and the offset after it."""
    if (first := data[at]) < 0xFC:
        return first, at + 1
    end = at + (3, 4, 9, 9)[first - 0xFC]
    return int.from_bytes(data[at + 1 : end], "little"), end


def file_stamp(event: bytes) -> str:
    """When and by which server a file was begun, from its FORMAT event. Files' names are used again."""
    time, _, server, *_ = _HEADER.unpack_from(event)
    return f"{server}-{time}"


def follows_restart(event: bytes) -> bool:
    """Whether a FORMAT event is the first since the server started."""
    return any(struct.unpack_from("<52xI", event, _HEADER.size))


def next_file(body: bytes) -> str:
    return body[8:].decode()


def statement(body: bytes) -> tuple[bytes, bytes]:
    """The default database and the text of a QUERY event."""
    start = _statement_start(body)
    return body[start - 1 - body[8] : start - 1], body[start:]


def prepared_xid(body: bytes) -> bytes | None:
    """The id of an XA_PREPARE event's transaction, or None if it commits at once."""
    is_one_phase, _, global_size, branch_size = struct.unpack_from("<BIII", body)
    return None if is_one_phase else body[13 : 13 + global_size + branch_size]


def row_columns(kind: int, body: bytes) -> tuple[int, int]:
    """How many columns the table of a row event has, and the offset of the bitmaps of those it logs."""
    return packed_integer(body, 8 if kind < 30 else 8 + body[8] + (body[9] << 8))


def _statement_start(body: bytes) -> int:
    database_size, variables_size = struct.unpack_from("<8xB2xH", body)
    return int(13 + variables_size + database_size + 1)


def _images_start(kind: int, body: bytes) -> int:
    columns, at = row_columns(kind, body)
    return at + (columns + 7) // 8 * (2 if kind in UPDATES else 1)


def _inflated(body: bytes, at: int) -> bytes:
    """MariaDB compresses the end of an event. A byte there says how long the length after it is."""
    return body[:at] + zlib.decompress(body[at + 1 + (body[at] & 7) :])


def _transaction(body: bytes) -> Iterator[Event]:
    """MySQL compresses a whole transaction into one event, which is unpacked a little at a time."""
    at, method = 0, _UNCOMPRESSED
    while body[at]:  # fields of a type, a length and a value
        field = body[at]
        size, at = packed_integer(body, at + 1)
        method = packed_integer(body, at)[0] if field == 2 else method
        at += size
    if method not in (_ZSTD, _UNCOMPRESSED):
        raise Unreadable
    events = pa.input_stream(pa.py_buffer(body)[at + 1 :], compression="zstd" if method == _ZSTD else None)
    try:
        while header := events.read(_HEADER.size):
            _, kind, _, size, _, _ = _HEADER.unpack(header)
            size -= _HEADER.size
            if not 0 <= size <= _LARGEST_EVENT or len(inner := events.read(size)) < size:
                raise Unreadable
            yield kind, 0, inner
    except OSError:
        raise Unreadable from None

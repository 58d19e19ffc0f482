"""MySQL's fast reader: cut the rows of a result into Arrow columns, a block at a time.

PyMySQL connects, logs in, encrypts and sends the query. We only take over its socket for the rows, which it
would decode value by value. Their format is at https://mariadb.com/kb/en/resultset-row/: each row is a packet
with a 4-byte header, and each value in it is a length and then that many bytes.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.chunk import CHUNK_BYTES
from sql_source.extract import buffers
from sql_source.extract.dialects.base import Blocks, render

_HEADER = 4
_FULL_PACKET = 0xFFFFFF  # the row goes on in the next packet
_NULL, _END, _ERROR = 0xFB, 0xFE, 0xFF
_LENGTH_BYTES = {0xFC: 2, 0xFD: 3, 0xFE: 8}  # after these first bytes, the length follows
_READ_BYTES = 2**19


def can_read(connection: sa.Connection) -> bool:
    driver: Any = connection.connection.driver_connection
    return (
        connection.dialect.driver == "pymysql" and driver.charset == "utf8mb4" and hasattr(driver, "_rfile")
    )


def read(connection: sa.Connection, query: sa.Select[Any]) -> Blocks:
    driver: Any = connection.connection.driver_connection
    with driver.cursor() as cursor:
        driver.query(cursor.mogrify(*render(connection, query)), unbuffered=True)
    driver._result.unbuffered_active = False  # the rows are ours to read
    for data, starts in _packets(driver._rfile):
        yield functools.partial(_columns, data, starts, len(query.selected_columns))


def _packets(socket: Any) -> Iterator[tuple[bytearray, list[int]]]:
    """Blocks of bytes, with the position of each row's header."""
    header = struct.Struct("<I").unpack_from
    data = bytearray()
    starts: list[int] = []
    position = 0
    while True:
        data += _receive(socket.read1, _READ_BYTES)
        available, length = len(data) - _HEADER, 0
        while position <= available:  # the one loop that runs for each row
            length = header(data, position)[0] & _FULL_PACKET
            if position + length > available:
                break
            starts.append(position)
            position += length + _HEADER
        if length == _FULL_PACKET:
            _read_long_row(socket, data, position)
            starts.append(position)
            position = len(data)
        elif starts and _is_last(data[starts[-1] + _HEADER : min(position, starts[-1] + 1024)]):
            if starts[:-1]:
                yield data, starts[:-1]
            return
        if position >= CHUNK_BYTES:
            rest = data[position:]
            yield data, starts
            data, starts, position = rest, [], 0


def _read_long_row(socket: Any, data: bytearray, start: int) -> None:
    """Join the packets of a row of 16 MB or more."""
    end, length = start + _HEADER + _FULL_PACKET, _FULL_PACKET
    while True:
        while len(data) < end:
            data += _receive(socket.read, end - len(data))
        if length < _FULL_PACKET:
            return
        length = int.from_bytes(_receive(socket.read, _HEADER)[:3], "little")
        end += length


def _receive(read: Any, size: int) -> bytes:
    try:
        received: bytes = read(size)
    except OSError as error:  # of TLS too
        raise ConnectionResetError(f"the connection broke in the middle of the rows: {error}") from None
    if not received:
        raise ConnectionResetError("the server closed the connection in the middle of the rows")
    return received


def _is_last(packet: bytearray) -> bool:
    if packet[0] == _ERROR:
        import pymysql

        pymysql.err.raise_mysql_exception(bytes(packet))
    return packet[0] == _END and len(packet) < 9


def _columns(data: bytearray, starts: list[int], count: int) -> list[pa.Array]:
    """Walk all rows at once, from each value to the next."""
    view = np.frombuffer(data, np.uint8)
    positions = np.array(starts, np.int64) + _HEADER
    columns = []
    for _ in range(count):
        first = view[positions]
        lengths, valid = first.astype(np.int64), None
        positions += 1
        if first.max() >= _NULL:
            valid = first != _NULL
            lengths[~valid] = 0
            for marker, size in _LENGTH_BYTES.items():
                if len(rows := np.flatnonzero(first == marker)):
                    lengths[rows] = sum(
                        view[positions[rows] + i].astype(np.int64) << 8 * i for i in range(size)
                    )
                    positions[rows] += size
        columns.append(buffers.gather(data, positions, lengths, valid))
        positions += lengths
    return columns

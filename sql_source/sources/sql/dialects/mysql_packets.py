"""MySQL's fast reader: a prepared statement, whose rows come in blocks of bytes.

Its numbers and times are binary, which halves the server's work. PyMySQL connects, logs in and encrypts, and
we take over its socket for the rest. The packets are described at https://mariadb.com/kb/en/com_stmt_prepare/.
"""

from __future__ import annotations

import functools
import inspect
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pymysql
import sqlalchemy as sa
from pymysql.constants import CLIENT, COMMAND

from sql_source.core.chunk import CHUNK_BYTES
from sql_source.sources.sql.dialects import mysql_values
from sql_source.sources.sql.dialects.base import Blocks, render

_HEADER = 4
_FULL_PACKET = 0xFFFFFF  # the row goes on in the next packet
_END, _ERROR = 0xFE, 0xFF
_READ_BYTES = 2**19
_SAMPLE_FIELD = b"\3def\0\0\0\1a\0" + struct.pack("<BHIBHBxx", 12, 63, 10, 3, 32, 0)  # a INT UNSIGNED
_REFUSALS = (1047, 1064, 1295, 1461)  # of a proxy that prepares nothing, or a server that has too many


class Statement(NamedTuple):
    driver: Any
    number: bytes
    fields: list[Any]

    def read(self) -> Blocks:
        """Execute the statement, stream its rows and close it. After an error the connection is discarded."""
        driver = self.driver
        driver._execute_command(COMMAND.COM_STMT_EXECUTE, self.number + struct.pack("<BI", 0, 1))
        fields = _fields(driver, driver._read_packet().read_length_encoded_integer())
        for data, starts in _packets(driver._rfile):
            yield functools.partial(mysql_values.decode, data, np.array(starts, np.int64) + _HEADER, fields)
        self.close()

    def close(self) -> None:
        self.driver._execute_command(COMMAND.COM_STMT_CLOSE, self.number)


def prepare(connection: sa.Connection, query: sa.Select[Any]) -> Statement | None:
    """Prepare the query on the server. Returns None if this connection cannot use the fast reader."""
    driver: Any = connection.connection.driver_connection
    if connection.dialect.driver != "pymysql" or not _is_as_we_know_it(driver) or driver.charset != "utf8mb4":
        return None
    with driver.cursor() as cursor:
        text = cursor.mogrify(*render(connection, query))
    driver._execute_command(COMMAND.COM_STMT_PREPARE, text.encode(errors="surrogateescape"))
    try:
        _, number, columns, parameters = driver._read_packet().read_struct("<B4sHH")
    except pymysql.MySQLError as error:
        if error.args[0] in _REFUSALS:
            return None
        raise
    _fields(driver, parameters)
    return Statement(driver, number, _fields(driver, columns))


def _is_as_we_know_it(driver: Any) -> bool:
    """Whether PyMySQL has the private parts that we use.

    This must be known before a command is sent, since there is no falling back afterwards.
    """
    try:
        inspect.signature(driver._execute_command).bind(COMMAND.COM_STMT_PREPARE, b"")
        inspect.signature(driver._read_packet).bind(pymysql.protocol.FieldDescriptorPacket)
        field = pymysql.protocol.FieldDescriptorPacket(_SAMPLE_FIELD, "utf8")
        packet = pymysql.protocol.MysqlPacket(b"\1\2", "utf8")
        return (
            (field.name, field.type_code, field.flags, field.scale) == ("a", 3, 32, 0)
            and (packet.read_length_encoded_integer(), *packet.read_struct("B")) == (1, 2)
            and all(
                map(callable, (driver._rfile.read, driver._rfile.read1, pymysql.err.raise_mysql_exception))
            )
            and not driver.client_flag & CLIENT.DEPRECATE_EOF  # it would change how results end
        )
    except (AttributeError, TypeError):
        return False


def _fields(driver: Any, count: int) -> list[Any]:
    fields = [driver._read_packet(pymysql.protocol.FieldDescriptorPacket) for _ in range(count)]
    if fields:
        driver._read_packet()  # marks their end
    return fields


def _packets(socket: Any) -> Iterator[tuple[bytearray, list[int]]]:
    """Yield blocks of bytes, each with the positions of its rows' headers."""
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
        pymysql.err.raise_mysql_exception(bytes(packet))
    return packet[0] == _END

"""MySQL and MariaDB. Both readers take the server's own text for every value."""

from __future__ import annotations

import datetime as dt
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.extract.dialects import mysql_packets, mysql_tls
from sql_source.extract.dialects.base import Blocks, Dialect, Trouble, no_rows
from sql_source.extract.selection import Expression, Selection, bound, raw

_SETTINGS = {
    "time_zone": "+00:00",  # TIMESTAMP values then have no repeated hour
    "net_write_timeout": 86_400,  # a slow check or map may pause the read
    "sql_select_limit": 2**64 - 1,
}
_CANCELLED = (1969, 3024)  # MariaDB's and MySQL's statement time-outs
_TRANSIENT = (1040, 1053, 1205, 1213, 1317, 1412, 1927, 2006, 2013, 4031)
_INTEGERS: dict[Any, str] = {
    mysql.TINYINT: "TINYINT",
    sa.SmallInteger: "SMALLINT",
    sa.BigInteger: "BIGINT",
    sa.Integer: "INTEGER",
}
_TYPES: dict[Any, str] = {
    sa.TIMESTAMP: types.TIMESTAMPTZ,
    sa.Time: "INTERVAL",  # it runs from -838:59:59 to 838:59:59
    mysql.YEAR: "SMALLINT",
    mysql.FLOAT: "FLOAT",
    mysql.TINYBLOB | mysql.MEDIUMBLOB | mysql.LONGBLOB: "BLOB",
}
# https://dev.mysql.com/doc/dev/mysql-server/latest/field__types_8h.html
_FIELD_TYPES: dict[int, Any] = {
    4: mysql.FLOAT,
    5: mysql.DOUBLE,
    7: mysql.TIMESTAMP,
    10: sa.DATE,
    11: mysql.TIME,
    12: mysql.DATETIME,
    13: mysql.YEAR,
    16: mysql.BIT,
    245: mysql.JSON,
    246: mysql.DECIMAL,
}


class MySql(Dialect):
    default_port = 3306

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "pymysql"
        url = url.set(drivername=f"mysql+{driver}")
        # Any narrower character set would turn what it lacks into "?".
        defaults = {"charset": "utf8mb4", **({"program_name": "sql-source"} if driver == "pymysql" else {})}
        return mysql_tls.create_engine(url.update_query_dict(defaults), options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        change = sa.text("SET " + ", ".join(f"{name} = :{name}" for name in _SETTINGS))
        current = "SELECT " + ", ".join(f"@@{name}" for name in _SETTINGS) + " LIMIT 1"
        before = dict(zip(_SETTINGS, connection.exec_driver_sql(current).one(), strict=True))
        connection.execute(change, _SETTINGS)
        connection.exec_driver_sql("START TRANSACTION READ ONLY")
        yield
        connection.execute(change, before)  # after an error the connection is discarded instead

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection._sock.shutdown(socket.SHUT_RDWR)

    def trouble(self, error: BaseException) -> Trouble | None:
        code = error.args[0] if error.args else None
        return "cancelled" if code in _CANCELLED else "transient" if code in _TRANSIENT else None

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        description = connection.execute(sa.text(no_rows(query))).cursor.description
        return [sa.Column(name, _FIELD_TYPES.get(code, sa.types.NullType)) for name, code, *_ in description]

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if isinstance(declared, mysql.BIT):
            return "BOOLEAN" if declared.length == 1 else "UBIGINT"
        if integer := next(
            (type_ for family, type_ in _INTEGERS.items() if isinstance(declared, family)), None
        ):
            return f"U{integer}" if getattr(declared, "unsigned", False) else integer
        own = next((type_ for family, type_ in _TYPES.items() if isinstance(declared, family)), None)
        return own or super().column_type(declared)

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        if not mysql_packets.can_read(connection):
            return self.read_rows(connection, selection)
        columns = selection.schema.columns
        query = selection.select(*(_wire(selection.column(c.name), c).label(None) for c in columns))
        return mysql_packets.read(connection, query)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        value = _wire(expression, column)
        if column.type != "BLOB":
            value = sa.cast(value, mysql.CHAR(charset="utf8mb4"))
        return raw(sa.cast(value, sa.LargeBinary))

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type == types.TIMESTAMPTZ:  # the session is in UTC, and prints no offset
            return super().convert(values, Column(column.name, "TIMESTAMP")).cast(types.to_arrow(column.type))
        return super().convert(values, column)

    def clock(self, connection: sa.Connection) -> tuple[dt.datetime, dt.datetime]:
        query = "SELECT UTC_TIMESTAMP(6), CONVERT_TZ(UTC_TIMESTAMP(6), '+00:00', @@global.time_zone)"
        utc, wall = connection.exec_driver_sql(query).one()
        return utc, wall or utc

    def parameter(self, value: Any) -> Expression:
        return bound(value.replace(tzinfo=None) if isinstance(value, dt.datetime) else value)

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        missing = super().is_missing(expression, column)
        return missing | (expression < bound("0001-01-01")) if column.type in types.MOMENTS else missing

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        number = getattr(sa.func, "weekofyear" if part == "week" else part)(sa.func.timestamp(expression))
        return sa.case((sa.func.to_days(expression).is_not(None), number))  # a zero date has no day


def _wire(expression: Expression, column: Column) -> Expression:
    if column.type in types.FLOATS:  # a FLOAT prints only six digits, and DOUBLE(m, d) only d
        return raw(expression).op("*")(sa.literal_column("1e0"))
    if column.source_type.startswith("BIT"):
        return raw(expression).op("+")(sa.literal_column("0"))
    return expression


DIALECT = MySql()

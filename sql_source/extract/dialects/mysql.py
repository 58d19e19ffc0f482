"""MySQL and MariaDB."""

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
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.extract import fit
from sql_source.extract.dialects import mysql_columns, mysql_packets, mysql_tls, mysql_values
from sql_source.extract.dialects.base import OURS, Blocks, Dialect, Trouble, select
from sql_source.extract.selection import Expression, Selection, bound, raw

_SETTINGS = {
    "time_zone": "+00:00",  # TIMESTAMP values then have no repeated hour
    "net_write_timeout": 86_400,  # a slow check or map may pause the read
    "sql_select_limit": 2**64 - 1,
}
_CHANGE = sa.text("SET " + ", ".join(f"{name} = :{name}" for name in _SETTINGS))
_CANCELLED = (1969, 3024)  # MariaDB's and MySQL's statement time-outs
_TRANSIENT = (1040, 1053, 1205, 1213, 1317, 1412, 1927, 2006, 2013, 4031)
_TYPES: dict[Any, str] = {
    mysql.TINYINT: "TINYINT",
    sa.SmallInteger: "SMALLINT",
    sa.BigInteger: "BIGINT",
    sa.Integer: "INTEGER",
    sa.TIMESTAMP: types.TIMESTAMPTZ,
    sa.Time: "INTERVAL",  # it runs from -838:59:59 to 838:59:59
    mysql.YEAR: "SMALLINT",
    mysql.FLOAT: "FLOAT",
    mysql.TINYBLOB | mysql.MEDIUMBLOB | mysql.LONGBLOB: "BLOB",
}


class MySql(Dialect):
    default_port = 3306
    own_types = _TYPES

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "pymysql"
        url = url.set(drivername=f"mysql+{driver}")
        fixed = {"charset": "utf8mb4"}  # any narrower character set would turn what it lacks into "?"
        if driver == "pymysql":
            fixed["program_name"] = str(url.query.get("program_name", "sql-source"))
            if url.password:  # it would send text as Latin-1, where MySQL's own client sends UTF-8
                arguments = {"password": url.password.encode(), **options.get("connect_args", {})}
                options = {**options, "connect_args": arguments}
        return mysql_tls.create_engine(url.update_query_dict(fixed), options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        before = None
        if "is_set_up" not in connection.info:
            current = "SELECT " + ", ".join(f"@@{name}" for name in _SETTINGS) + " LIMIT 1"
            before = dict(zip(_SETTINGS, connection.exec_driver_sql(current).one(), strict=True))
            connection.execute(_CHANGE, _SETTINGS)
        connection.exec_driver_sql("START TRANSACTION READ ONLY")
        yield
        if connection.get_execution_options().get(OURS):
            connection.info["is_set_up"] = True
        elif before:
            connection.execute(_CHANGE, before)  # after an error the connection is discarded instead

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection._sock.shutdown(socket.SHUT_RDWR)

    def trouble(self, error: BaseException) -> Trouble | None:
        code = error.args[0] if error.args else None
        return "cancelled" if code in _CANCELLED else "transient" if code in _TRANSIENT else None

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return super().table_names(connection, _named(connection, schema))

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return super().readable_names(connection, _named(connection, schema))

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        mysql_columns.reflect(connection, metadata, names)

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        return mysql_columns.describe_result(connection, cursor)

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if isinstance(declared, mysql.BIT):
            return "BOOLEAN" if declared.length == 1 else "UBIGINT"
        found = super().column_type(declared)
        return f"U{found}" if found in types.INTEGERS and getattr(declared, "unsigned", False) else found

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        columns = selection.schema.columns
        statement = mysql_packets.prepare(connection, select(selection, lambda value, _: value))
        fields = zip(statement.fields, columns, strict=True) if statement else ()
        if statement and (odd := {c for field, c in fields if not mysql_values.can_decode(field, c)}):
            statement.close()
            as_text = select(selection, lambda value, c: _as_bytes(value, c) if c in odd else value)
            statement = mysql_packets.prepare(connection, as_text)
        yield from statement.read() if statement else self.read_rows(connection, selection)

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        return connection.dialect.driver == "pymysql"

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        return raw(_wire(expression, column)) if column.type == "BLOB" else _as_bytes(expression, column)

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type == types.TIMESTAMPTZ:  # the session is in UTC, and prints no offset
            return super().convert(values, Column(column.name, "TIMESTAMP")).cast(types.to_arrow(column.type))
        return fit.without_year_zero(super().convert(values, column), values)

    def now(self) -> tuple[Expression, Expression]:
        utc = sa.func.utc_timestamp(sa.literal_column("6"))
        return utc, sa.func.convert_tz(utc, "+00:00", sa.literal_column("@@global.time_zone"))

    def parameter(self, value: Any) -> Expression:
        return bound(value.replace(tzinfo=None) if isinstance(value, dt.datetime) else value)

    def boundary(self, expression: Expression, column: Column) -> Expression:
        return raw(sa.func.concat(expression) if column.type == "INTERVAL" else _wire(expression, column))

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        missing = super().is_missing(expression, column)
        return missing | (expression < bound("0001-01-01")) if column.type in types.MOMENTS else missing

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        number = getattr(sa.func, "weekofyear" if part == "week" else part)(sa.func.timestamp(expression))
        return sa.case((sa.func.to_days(expression).is_not(None), number))  # a zero date has no day


def _named(connection: sa.Connection, schema: str | None) -> str:
    if name := schema or connection.dialect.default_schema_name:
        return name
    raise ConfigError("The URL names no database. End it with /name, or pass schema.")


def _as_bytes(expression: Expression, column: Column) -> Expression:
    """The server's text for a value. CAST would quietly give NULL for one beyond max_allowed_packet."""
    value = raw(_wire(expression, column))
    for charset in ("binary",) if column.type == "BLOB" else ("utf8mb4", "binary"):
        value = raw(sa.func.convert(value.op("USING")(sa.literal_column(charset))))
    return value


def _wire(expression: Expression, column: Column) -> Expression:
    if column.type in types.FLOATS:  # a FLOAT prints only six digits, and DOUBLE(m, d) only d
        return raw(expression).op("*")(sa.literal_column("1e0"))
    if column.source_type.startswith("BIT"):
        return raw(expression).op("+")(sa.literal_column("0"))
    return expression


DIALECT = MySql()

"""MySQL and MariaDB."""

from __future__ import annotations

import datetime as dt
import functools
import itertools
import math
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import pyarrow as pa
import pymysql
import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from sql_source.core import types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.core.watchdog import hang_up
from sql_source.sources.sql.dialects import (
    base,
    mysql_columns,
    mysql_gtids,
    mysql_packets,
    mysql_session,
    mysql_tls,
    mysql_values,
)
from sql_source.sources.sql.dialects.base import Blocks, Dialect, ServerPosition, SourceIndex, Trouble, select
from sql_source.sources.sql.selection import Expression, Selection, bound, raw
from sql_source.sources.values import fit

_ExpressionFor = Callable[[Expression, Column], Expression]
_Query = Callable[[_ExpressionFor], sa.Select[Any]]

# The codes are listed at https://dev.mysql.com/doc/mysql-errors/8.4/en/server-error-reference.html.
_TROUBLES: dict[Any, Trouble] = {
    1205: "locked",
    **dict.fromkeys((1969, 3024), "cancelled"),  # MariaDB's and MySQL's statement time-outs
    **dict.fromkeys((1040, 1053, 1203, 1213, 1317, 1412, 1615, 1927, 2006, 2013, 4031), "transient"),
}
_OUT_OF_SORT_MEMORY = 1038
_REMEDIES = {
    _OUT_OF_SORT_MEMORY: "Raise the server's sort_buffer_size, or index the cursor.",
    1040: "Lower max_connections, or raise the server's.",
    1044: "Check the database name in the URL, and grant this login SELECT on its tables.",
    1049: base.CHECK_DATABASE,
    1129: "Run FLUSH HOSTS on the server, or empty performance_schema.host_cache.",
    1130: "Allow this login from this host.",
    1356: "Mend the view, or leave it out.",
    1449: "Give the view a definer who exists, or leave it out.",
    1792: "A source is only read, so the query must not write or lock rows.",
    2013: "Check the network, and that the port is that of a MySQL server.",
    **dict.fromkeys((1045, 1698), base.CHECK_LOGIN),
    **dict.fromkeys((1142, 1143), base.GRANT_SELECT),
    **dict.fromkeys((1203, 1226), "Lower max_connections, or raise this login's limits."),
    **dict.fromkeys((1820, 1862), "Give this login a new password."),
    **dict.fromkeys((2002, 2003, 2005), base.CHECK_HOST),
    **dict.fromkeys((2026, 3159), base.CHECK_TLS),
    **dict.fromkeys((3118, 4151), "Unlock this login's account."),
}
_QUOTING_A_VALUE = (1062, 1292, 1300, 1366, 1367, 1411, 1525, 1586, 1772, 1977, 3140, 3141, 3854)
_QUOTED = re.compile(r"""(['"]).*\1(?= for (column|function|key) )|['"].*""", re.DOTALL)
_SORT_BUFFERS = (2**24, 2**27, 2**30)  # in bytes. MySQL takes only as much of one as it fills.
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
    mysql_columns.Vector: "FLOAT[]",
}


class MySqlDialect(Dialect):
    default_port = 3306
    schemas_are_databases = True
    own_types = _TYPES
    remedies = _REMEDIES
    has_server_position = True

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "pymysql"
        url = url.set(drivername=f"mysql+{driver}")
        fixed = {"charset": "utf8mb4"}  # any narrower character set would turn what it lacks into "?"
        if driver == "pymysql":
            fixed["program_name"] = str(url.query.get("program_name", "sql-source"))
            if url.password:  # it would send text as Latin-1, where MySQL's own client sends UTF-8
                arguments = {"password": url.password.encode(), **options.get("connect_args", {})}
                options = {**options, "connect_args": arguments}
            if not hasattr(pymysql.Connection, "_sock"):  # we cannot watch its socket, so it must do that
                fixed["read_timeout"] = str(url.query.get("read_timeout", math.ceil(self.timeouts.read)))
        engine = mysql_tls.create_engine(url.update_query_dict(fixed), options)
        sa.event.listen(engine, "first_connect", mysql_session.before_first_use)
        return engine

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        with mysql_session.read_only(connection, self.timeouts.lock):
            yield

    def single_read_session(self, connection: sa.Connection, rows: Selection) -> AbstractContextManager[None]:
        if rows.is_table and mysql_session.begins_by_itself(connection):
            return nullcontext()  # our own SELECT of a table writes nothing
        return self.read_session(connection, rows)

    def interrupt(self, driver_connection: Any) -> None:
        hang_up(self.socket(driver_connection))

    def terminator(self, connection: sa.Connection) -> Callable[[sa.Connection], None] | None:
        driver: Any = connection.connection.driver_connection
        if not hasattr(driver, "thread_id"):
            return None
        return functools.partial(mysql_session.kill, session=driver.thread_id(), silence=self.timeouts.read)

    def error_code(self, error: BaseException) -> int | None:
        is_coded = error.args and isinstance(error.args[0], int) and not isinstance(error, OSError)
        return error.args[0] if is_coded else None

    def advice(self, error: BaseException) -> str | None:
        if isinstance(getattr(error, "original_exception", None), ssl.SSLError):  # it has a bad host's code
            return base.CHECK_TLS
        return super().advice(error)

    def reason(self, error: BaseException) -> str:
        if self.error_code(error) in _QUOTING_A_VALUE:
            error = Exception(error.args[0], _QUOTED.sub("(a value)", str(error.args[1]), count=1))
        return super().reason(error)

    def trouble(self, error: BaseException) -> Trouble | None:
        return _TROUBLES.get(self.error_code(error))

    def schema_names(self, connection: sa.Connection) -> list[str]:
        own = ("mysql", "performance_schema", "sys")
        return [schema for schema in super().schema_names(connection) if schema not in own]

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return super().table_names(connection, _named(connection, schema))

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return super().readable_names(connection, _named(connection, schema))

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        mysql_columns.reflect(connection, metadata, names)

    def indexes(
        self, connection: sa.Connection, schema: str | None, names: list[str]
    ) -> dict[str, list[SourceIndex]]:
        return mysql_columns.indexes(connection, schema, names)

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        return mysql_columns.describe_result(connection, cursor)

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if isinstance(declared, mysql.BIT):
            return "BOOLEAN" if declared.length == 1 else "UBIGINT"
        found = super().column_type(declared)
        return f"U{found}" if found in types.INTEGERS and getattr(declared, "unsigned", False) else found

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        return self._read(self._read_packets, connection, selection)

    def read_rows(self, connection: sa.Connection, selection: Selection) -> Blocks:
        return self._read(self._read_text, connection, selection)

    def _read(self, reader: Callable[..., Blocks], connection: sa.Connection, selection: Selection) -> Blocks:
        """Lock the table and confirm its columns, and then run one of the two readers."""
        mysql_columns.confirm(connection, selection, self.column_type)
        legacy = mysql_columns.with_gaps_in_charset(connection, selection)

        def query(expression_for: _ExpressionFor, hint: str) -> sa.Select[Any]:
            def selected(value: Expression, column: Column) -> Expression:
                return (
                    _as_utf8_or_invalid(value, legacy[column.name])
                    if column.name in legacy
                    else expression_for(value, column)
                )

            statement = select(selection, selected)
            return statement.prefix_with(hint) if hint else statement

        # MySQL sorts whole rows, and refuses if 15 of them do not fit its buffer. It says so before any row.
        hints = ["", *(f"/*+ SET_VAR(sort_buffer_size = {size}) */" for size in _SORT_BUFFERS)]
        for hint in hints:
            blocks = reader(connection, functools.partial(query, hint=hint), selection.schema.columns)
            try:
                first = list(itertools.islice(blocks, 1))
                break
            except (sa.exc.DBAPIError, pymysql.MySQLError) as error:
                if self.error_code(getattr(error, "orig", error)) != _OUT_OF_SORT_MEMORY or hint == hints[-1]:
                    raise
        if first:
            yield first.pop()
            yield from blocks

    def _read_packets(self, connection: sa.Connection, query: _Query, columns: Sequence[Column]) -> Blocks:
        statement = mysql_packets.prepare(connection, query(lambda value, _: value))
        fields = zip(statement.fields, columns, strict=True) if statement else ()
        if statement and (odd := {c for field, c in fields if not mysql_values.can_decode(field, c)}):
            statement.close()
            as_text = query(lambda value, c: _plain(value, c) if c in odd else value)
            statement = mysql_packets.prepare(connection, as_text)
        return statement.read() if statement else self._read_text(connection, query, columns)

    def _read_text(self, connection: sa.Connection, query: _Query, columns: Sequence[Column]) -> Blocks:
        driver: Any = connection.connection.driver_connection
        blocks = self.fetch_blocks(connection, query(self.for_rows), columns)
        try:
            for block in blocks:  # noqa: UP028, since `yield from` would close the cursor before we are done
                yield block
        finally:
            # PyMySQL would fetch the rest of an abandoned result, or print a traceback if it cannot.
            with suppress(AttributeError):
                driver._result.unbuffered_active = False

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        return connection.dialect.driver == "pymysql"

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        return raw(_lossless(expression, column)) if column.type == "BLOB" else _plain(expression, column)

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type == "FLOAT[]":
            return mysql_values.vectors(values)
        if column.type == types.TIMESTAMPTZ:  # the session is in UTC, and prints no offset
            return super().convert(values, Column(column.name, "TIMESTAMP")).cast(types.to_arrow(column.type))
        return fit.without_year_zero(super().convert(values, column), values)

    def now(self) -> tuple[Expression, Expression]:
        utc = sa.func.utc_timestamp(sa.literal_column("6"))
        return utc, sa.func.convert_tz(utc, "+00:00", sa.literal_column("@@global.time_zone"))

    def server_identity(self, connection: sa.Connection) -> str:
        return str(connection.scalar(sa.text("SELECT @@server_id LIMIT 1")))

    def server_position(self, connection: sa.Connection) -> ServerPosition | None:
        return mysql_gtids.position(connection)

    def sortable(self, expression: Expression) -> Expression:
        """ENUM and SET sort by the places of their labels, but compare with text as text."""
        has_labels = isinstance(expression.type, sa.Enum | mysql.SET | mysql_columns.Labels)
        return sa.func.concat(expression) if has_labels else expression

    def parameter(self, value: Any) -> Expression:
        return bound(value.replace(tzinfo=None) if isinstance(value, dt.datetime) else value)

    def boundary(self, expression: Expression, column: Column) -> Expression:
        return raw(sa.func.concat(expression) if column.type == "INTERVAL" else _lossless(expression, column))

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        missing = super().is_missing(expression, column)
        if column.type not in types.MOMENTS:
            return missing
        # Compared with a time that it cannot hold, a TIMESTAMP matches nothing, or its index goes unused.
        missing |= expression == bound("0000-00-00 00:00:00")
        return missing if column.type == types.TIMESTAMPTZ else missing | (expression < bound("0001-01-01"))

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        number = getattr(sa.func, "weekofyear" if part == "week" else part)(sa.func.timestamp(expression))
        return sa.case((sa.func.to_days(expression).is_not(None), number))  # a zero date has no day


def _named(connection: sa.Connection, schema: str | None) -> str:
    if name := schema or connection.dialect.default_schema_name:
        return name
    raise ConfigError("The URL names no database. End it with /name, or pass schema.")


def _plain(expression: Expression, column: Column) -> Expression:
    """A float as a double, and any other value as the bytes of the server's text for it.

    CAST would quietly give NULL for a value beyond max_allowed_packet.
    """
    value = raw(_lossless(expression, column))
    if column.type in types.FLOATS:  # MySQL drops digits when it converts a computed one to text
        return value
    return _in_charset(
        "binary", value if column.type in ("BLOB", "FLOAT[]") else _in_charset("utf8mb4", value)
    )


def _as_utf8_or_invalid(expression: Expression, charset: str) -> Expression:
    """Select text as UTF-8, or as invalid UTF-8 if one of its bytes is no character in its charset.

    Such a value keeps its own bytes, and is then unfit. The server converts a bad byte to "?" or U+FFFD, so
    we look for more of those than the text really has.
    """

    def length_without(text: Expression, *marks: str) -> Expression:
        for mark in marks:
            text = sa.func.replace(text, sa.literal_column(mark), sa.literal_column("''"))
        return sa.func.char_length(text)

    text, own = _in_charset("utf8mb4", expression), _in_charset("binary", expression)
    marks = ["'?'"] if charset == "gb18030" else ["'?'", "_utf8mb4 x'EFBFBD'"]  # GB 18030 has a U+FFFD
    has_gap = length_without(expression, "'?'") != length_without(text, *marks)
    passes_for_utf8 = _in_charset("binary", _in_charset("utf8mb4", own)) == own
    spoiled = sa.case((passes_for_utf8, sa.func.concat(own, sa.literal_column("x'FF'"))), else_=own)
    return raw(sa.case((has_gap, spoiled), else_=_in_charset("binary", text)))


def _in_charset(charset: str, value: Expression) -> Expression:
    return raw(sa.func.convert(raw(value).op("USING")(sa.literal_column(charset))))


def _lossless(expression: Expression, column: Column) -> Expression:
    if column.type in types.FLOATS:  # a FLOAT prints only six digits, and DOUBLE(m, d) only d
        return raw(expression).op("*")(sa.literal_column("1e0"))
    if column.source_type.startswith("BIT"):
        return raw(expression).op("+")(sa.literal_column("0"))
    return expression


DIALECT = MySqlDialect

"""Microsoft SQL Server. Its tests compile the SQL, but run on no server."""

from __future__ import annotations

import datetime as dt
import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects import base, sql_server_queries
from sql_source.sources.sql.dialects.base import Trouble, driver_setting, refuse_policy
from sql_source.sources.sql.dialects.fine_times import FineTimesDialect
from sql_source.sources.sql.selection import Expression, Selection

log = logging.getLogger("sql_source")

_TYPES: dict[Any, str] = {
    mssql.TINYINT: "UTINYINT",
    sa.INTEGER: "INTEGER",
    sa.REAL: "FLOAT",
    mssql.MONEY: types.decimal(15, 4),
    mssql.SMALLMONEY: types.decimal(6, 4),
    mssql.DATETIMEOFFSET: types.TIMESTAMPTZ,
    mssql.TIMESTAMP: "BLOB",  # the old name of ROWVERSION, and no time at all
    mssql.SQL_VARIANT: "VARCHAR",
}
_CLR_TYPES = {"GEOGRAPHY": "BLOB", "GEOMETRY": "BLOB", "HIERARCHYID": "VARCHAR"}
_AS_TEXT = ("DATETIME2", "DATETIMEOFFSET", "TIME", "SQL_VARIANT")
_ISO_8601: Expression = sa.literal_column("126")  # a style of CONVERT
_DESCRIBE = "SELECT name, system_type_name FROM sys.dm_exec_describe_first_result_set(N'{}', NULL, 0)"
_STATE = """
    SELECT @@LOCK_TIMEOUT AS lock_wait, @@TEXTSIZE AS text_size,
        CASE snapshot_isolation_state WHEN 1 THEN 1 ELSE 0 END AS allows_snapshots,
        is_read_committed_snapshot_on AS reads_versions,
        CASE WHEN CAST(SERVERPROPERTY('EngineEdition') AS int) IN (6, 11) THEN 1 ELSE 0 END AS is_warehouse
    FROM sys.databases WHERE name = DB_NAME()
"""
_SET = "SET LOCK_TIMEOUT {}; SET TEXTSIZE {}"  # a longer text would be cut off in silence
_NO_SNAPSHOT = (
    "This SQL Server database keeps no row versions, so a row that moves in an index during a read can be "
    "missed or read twice. Run: ALTER DATABASE CURRENT SET ALLOW_SNAPSHOT_ISOLATION ON"
)
_POLICY = """
    SELECT TOP 1 policy.name FROM sys.security_policies policy
    JOIN sys.security_predicates filters ON filters.object_id = policy.object_id
    WHERE policy.is_enabled = 1
        AND filters.target_object_id = OBJECT_ID(:table) AND filters.predicate_type = 0
"""
_ODBC_OPTION = re.compile(r"([^=;]+)=\s*(?:\{((?:[^}]|\}\})*)\}|([^;]*))")
_ODBC_NUMBER = re.compile(r"\((\d+)\) \(SQL\w+\)")
_TROUBLES: dict[Any, Trouble] = {
    1205: "transient",  # a deadlock
    1222: "locked",
    3958: "cancelled",  # the snapshot's row versions are gone
    3961: "changed",  # DDL came after the snapshot
    **dict.fromkeys((40197, 40501, 40613), "transient"),  # Azure is moving or throttling the database
}
_REMEDIES: dict[Any, str] = {
    18456: base.CHECK_LOGIN,
    4060: base.CHECK_DATABASE,
    **dict.fromkeys((229, 230), base.GRANT_SELECT),
    **dict.fromkeys(("08001", 20009), base.CHECK_HOST),
    "HYT00": "Check the host, the port and the network, or raise read_timeout.",
}
_QUOTES_A_VALUE = (220, 232, 244, 245, 248, 2628, 6522, 50000)


class _Clr(sa.types.UserDefinedType[Any]):
    """A type that SQLAlchemy does not know, and that the ODBC driver cannot fetch as it is."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name.upper()

    def get_col_spec(self, **_options: Any) -> str:
        return self.name


class SqlServerDialect(FineTimesDialect):
    default_port = 1433
    own_types = _TYPES
    remedies = _REMEDIES
    _has_warned = False

    def address(self, url: sa.URL) -> str:
        """An ODBC connection string names the server or DSN, and the database, in its own way."""
        options = {name.lower(): str(value) for name, value in url.query.items()}
        for name, braced, plain in _ODBC_OPTION.findall(options.get("odbc_connect", "")):
            options[name.strip().lower()] = braced or plain.strip()
        server = next((options[name] for name in ("server", "address", "addr", "dsn") if name in options), "")
        host, _, port = (server or url.host or "").removeprefix("tcp:").partition(",")
        if port.strip():
            options["port"] = port.strip()
        return super().address(url.set(host=host, query=options))

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        found = connection.exec_driver_sql(_STATE).one()
        connection.rollback()  # a transaction cannot turn into a snapshot
        if not found.is_warehouse:  # Synapse and Fabric each have one level only
            level = "SNAPSHOT" if found.allows_snapshots else "READ COMMITTED"
            connection.execution_options(isolation_level=level)
            if not (found.allows_snapshots or found.reads_versions or self._has_warned):
                self._has_warned = True
                log.warning(_NO_SNAPSHOT)
        ours = math.ceil(self.timeouts.lock * 1000)
        lock_wait = min(ours, found.lock_wait) if found.lock_wait >= 0 else ours
        connection.exec_driver_sql(_SET.format(lock_wait, 2**31 - 1))
        with driver_setting(connection, "timeout", math.ceil(self.timeouts.read)):
            yield
        connection.exec_driver_sql(_SET.format(found.lock_wait, found.text_size))

    def begin_read(self, connection: sa.Connection, rows: Selection) -> None:
        has_policies = (connection.dialect.server_version_info or ()) >= (12,)
        if rows.must_be_complete and has_policies and isinstance(rows.source, sa.Table):
            table = connection.dialect.identifier_preparer.format_table(rows.source)
            refuse_policy(connection.scalar(sa.text(_POLICY), {"table": table}), rows)

    def error_code(self, error: BaseException) -> Any:
        """pymssql gives the server's number first. pyodbc gives a SQLSTATE, and the number in its text."""
        match error.args:
            case (int(number), *_) | ((int(number), *_),):
                return number
            case (str(state), str(text)):
                found = _ODBC_NUMBER.search(text)
                return int(found[1]) if found and int(found[1]) else state
        return None

    def reason(self, error: BaseException) -> str:
        if (code := self.error_code(error)) in _QUOTES_A_VALUE or str(error.args[:1]).startswith("('22"):
            return f"a value could not be converted (error {code})"
        return super().reason(error)

    def trouble(self, error: BaseException) -> Trouble | None:
        return _TROUBLES.get(self.error_code(error))

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        super().reflect(connection, metadata, names)
        for table in metadata.tables.values():
            if unknown := [column for column in table.columns if isinstance(column.type, sa.types.NullType)]:
                quoted = connection.dialect.identifier_preparer.format_table(table).replace(":", r"\:")
                type_names = _result_types(connection, f"SELECT * FROM {quoted}")
                for column in unknown:
                    column.type = sa.types.to_instance(_parse_type(type_names.get(column.name) or ""))

    def subquery(self, query: str, columns: Sequence[sa.ColumnClause[Any]]) -> sa.Subquery:
        return sql_server_queries.subquery(query, columns)

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        none: Any = sa.select(sa.text("*")).select_from(self.subquery(query, ())).where(sa.false())
        with connection.execute(none) as result:
            names = [column.name for column in self.describe_result(connection, result.cursor)]
        type_names = _result_types(connection, query)
        return [sa.Column(name, _parse_type(type_names.get(name) or "")) for name in names]

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        return _CLR_TYPES[declared.name] if isinstance(declared, _Clr) else super().column_type(declared)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        if column.source_type in _CLR_TYPES:  # a shape's own bytes keep its SRID and every digit
            return sa.cast(expression, sa.VARBINARY() if column.type == "BLOB" else sa.NVARCHAR(4000))
        if column.source_type.partition("(")[0] in _AS_TEXT:
            return sa.func.convert(sa.literal_column("NVARCHAR(MAX)"), _in_utc(expression, column), _ISO_8601)
        if column.type == "JSON":
            return sa.cast(expression, sa.NVARCHAR)
        return super().for_rows(expression, column)

    def now(self) -> tuple[Expression, Expression]:
        return sa.func.sysutcdatetime(), sa.func.sysdatetime()

    def parameter(self, value: Any) -> Expression:
        """Beside a DATETIMEOFFSET, the server takes a naive time as UTC."""
        return super().parameter(value.replace(tzinfo=None) if isinstance(value, dt.datetime) else value)

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        return super().date_part(part.replace("week", "iso_week"), _in_utc(expression, column), column)


def _in_utc(expression: Expression, column: Column) -> Expression:
    if not column.source_type.startswith("DATETIMEOFFSET"):
        return expression
    return sa.cast(sa.func.switchoffset(expression, sa.literal_column("0")), mssql.DATETIME2)


def _result_types(connection: sa.Connection, query: str) -> dict[str, str]:
    asked = sa.text(_DESCRIBE.format(query.replace("'", "''")))
    return {row.name: row.system_type_name for row in connection.execute(asked)}


def _parse_type(declaration: str) -> Any:
    if declaration.upper() in _CLR_TYPES:
        return _Clr(declaration)
    if number := re.fullmatch(r"(?:decimal|numeric)\((\d+),(\d+)\)", declaration):
        return sa.DECIMAL(int(number[1]), int(number[2]))
    return mssql.base.ischema_names.get(declaration.partition("(")[0], sa.types.NullType)


DIALECT = SqlServerDialect

"""Microsoft SQL Server. Its tests compile the SQL, but run on no server."""

from __future__ import annotations

import datetime as dt
import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mssql

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.extract.dialects.base import Trouble
from sql_source.extract.dialects.fine_times import FineTimes
from sql_source.extract.selection import Expression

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
_AS_TEXT = ("DATETIME2", "DATETIMEOFFSET", "TIME", "SQL_VARIANT")
_ISO_8601: Expression = sa.literal_column("126")  # a style of CONVERT
_DESCRIBE = "SELECT name, system_type_name FROM sys.dm_exec_describe_first_result_set(N'{}', NULL, 0)"


class SqlServer(FineTimes):
    default_port = 1433
    own_types = _TYPES

    def trouble(self, error: BaseException) -> Trouble | None:
        return "transient" if "deadlock victim" in str(error) else None

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        names = [column.name for column in super().describe_query(connection, query)]
        asked = sa.text(_DESCRIBE.format(query.replace("'", "''")))
        spelled = {row.name: row.system_type_name for row in connection.execute(asked)}
        return [sa.Column(name, _parse_type(spelled.get(name) or "")) for name in names]

    def for_rows(self, expression: Expression, column: Column) -> Expression:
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


def _parse_type(spelled: str) -> Any:
    if number := re.fullmatch(r"(?:decimal|numeric)\((\d+),(\d+)\)", spelled):
        return sa.DECIMAL(int(number[1]), int(number[2]))
    return mssql.base.ischema_names.get(spelled.partition("(")[0], sa.types.NullType)


DIALECT = SqlServer()

"""Oracle. Its tests compile the SQL, but run on no server."""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import oracle

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects import base
from sql_source.sources.sql.dialects.base import UNSIZED, Comparison, Trouble, driver_setting, refuse_policy
from sql_source.sources.sql.dialects.fine_times import FineTimesDialect
from sql_source.sources.sql.selection import Expression, Selection
from sql_source.sources.values.type_inference import ColumnStatistics

_TYPES: dict[Any, str] = {
    oracle.BINARY_FLOAT: "FLOAT",
    oracle.BINARY_DOUBLE: "DOUBLE",
    sa.Float: UNSIZED,  # every other float is a decimal of up to 38 digits
    sa.INTEGER: types.decimal(38, 0),
    oracle.RAW: "BLOB",
    oracle.INTERVAL: "INTERVAL",
    oracle.ROWID: "VARCHAR",
}
# The driver's types whose values it would change. A query's other columns are measured.
_DRIVER_TYPES: dict[str, Any] = {
    "DB_TYPE_NUMBER": oracle.NUMBER,
    "DB_TYPE_TIMESTAMP": oracle.TIMESTAMP(),
    "DB_TYPE_TIMESTAMP_TZ": oracle.TIMESTAMP(timezone=True),
    "DB_TYPE_TIMESTAMP_LTZ": oracle.TIMESTAMP(local_timezone=True),
}
_PARTS = {
    "year": "YYYY",
    "month": "MM",
    "week": "IW",
    "day": "DD",
    "hour": "HH24",
    "minute": "MI",
    "second": "SS",
}
_NUMBERS = ("NUMBER", "INTEGER", "FLOAT", "DOUBLE PRECISION", "REAL")
_POLICY = """
    SELECT min(policy_name) FROM all_policies
    WHERE object_owner = coalesce(:owner, sys_context('USERENV', 'CURRENT_SCHEMA')) AND object_name = :name
        AND sel = 'YES' AND enable = 'YES'
"""
_TROUBLES: dict[Any, Trouble] = {
    "ORA-01555": "cancelled",  # a snapshot too old
    **dict.fromkeys(("DPY-4024", "DPI-1067", "ORA-03156"), "cancelled"),  # call_timeout
    **dict.fromkeys(("ORA-01410", "ORA-01466", "ORA-08103"), "changed"),  # DDL during the read
}
_REMEDIES: dict[Any, str] = {
    "ORA-01017": base.CHECK_LOGIN,
    **dict.fromkeys(("ORA-00942", "ORA-01031"), base.GRANT_SELECT),
    **dict.fromkeys(("ORA-12514", "DPY-6001"), base.CHECK_DATABASE),
    **dict.fromkeys(("ORA-12541", "DPY-6005"), base.CHECK_HOST),
}
_QUOTES_A_VALUE = r"ORA-(01722|018\d\d|20\d\d\d)"  # a bad number, a bad date, an application's own error


class OracleDialect(FineTimesDialect):
    default_port = 1521
    own_types = _TYPES
    database_options = ("service_name", "sid")
    remedies = _REMEDIES

    def address(self, url: sa.URL) -> str:
        return super().address(url.set(host=str(url.query["dsn"])) if "dsn" in url.query else url)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        """Each statement has a snapshot of its own, and a reader waits for no lock."""
        with driver_setting(connection, "call_timeout", math.ceil(self.timeouts.read * 1000)):
            yield

    def begin_read(self, connection: sa.Connection, rows: Selection) -> None:
        if rows.must_be_complete and isinstance(table := rows.source, sa.Table):
            stored = connection.dialect.denormalize_name
            place = {"owner": table.schema and stored(table.schema), "name": stored(table.name)}
            refuse_policy(connection.scalar(sa.text(_POLICY), place), rows)

    def error_code(self, error: BaseException) -> Any:
        """Both of Oracle's drivers start their message with the code."""
        found = re.match(r"(ORA|DPY|DPI)-\d+", str(error))
        return found and found[0]

    def reason(self, error: BaseException) -> str:
        code = self.error_code(error) or ""
        if re.fullmatch(_QUOTES_A_VALUE, code):
            return f"a view or a query fails on one of its values ({code})"
        return super().reason(error)

    def trouble(self, error: BaseException) -> Trouble | None:
        return _TROUBLES.get(self.error_code(error))

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        normalized = connection.dialect.normalize_name
        return [
            sa.Column(normalized(name), _DRIVER_TYPES.get(type_.name, sa.types.NullType))
            for name, type_, *_ in cursor.description
        ]

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if getattr(declared, "local_timezone", False):
            return types.TIMESTAMPTZ
        is_whole = isinstance(declared, oracle.NUMBER) and not declared.scale
        return (
            "BIGINT"
            if is_whole and 0 < (getattr(declared, "precision", 0) or 0) <= 18
            else super().column_type(declared)
        )

    def sized(self, column: Column, statistics: ColumnStatistics) -> str:
        return (
            statistics.exact_type()
            if column.source_type.startswith(_NUMBERS)
            else super().sized(column, statistics)
        )

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        if column.source_type.startswith(_NUMBERS):  # or else the driver may give a float
            return sa.type_coerce(expression, sa.Numeric(asdecimal=True))
        if column.source_type.startswith("TIMESTAMP"):
            return _to_char(expression, column, "YYYY-MM-DD HH24:MI:SS.FF9")
        if column.source_type == "JSON":
            return sa.func.json_serialize(expression.op("RETURNING")(sa.literal_column("CLOB")))
        return super().for_rows(expression, column)

    def now(self) -> tuple[Expression, Expression]:
        now = sa.literal_column("SYSTIMESTAMP", sa.TIMESTAMP)
        return sa.func.sys_extract_utc(now), sa.cast(now, sa.TIMESTAMP)

    def compare(self, expression: Expression, column: Column, compare: Comparison, value: Any) -> Expression:
        if not (isinstance(value, dt.datetime) and _is_zoned(column)):
            return super().compare(expression, column, compare, value)
        # The driver drops a parameter's zone, and the server would then assume the session's.
        moment = sa.cast(self.parameter(value), sa.TIMESTAMP)
        condition: Expression = compare(expression, sa.func.from_tz(moment, sa.literal_column("'UTC'")))
        return condition

    def parameter(self, value: Any) -> Expression:
        if isinstance(value, dt.datetime):  # bound as a DATE, it would lose its fraction
            return sa.literal(value.replace(tzinfo=None), sa.TIMESTAMP)
        return super().parameter(value)

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        return sa.cast(_to_char(expression, column, _PARTS[part]), sa.BigInteger)


def _is_zoned(column: Column) -> bool:
    return column.source_type.endswith("TIME ZONE")


def _to_char(expression: Expression, column: Column, pattern: str) -> Expression:
    in_utc = sa.func.sys_extract_utc(expression) if _is_zoned(column) else expression
    return sa.func.to_char(in_utc, sa.literal_column(f"'{pattern}'"))


DIALECT = OracleDialect

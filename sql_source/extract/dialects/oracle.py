"""Oracle. Its tests compile the SQL, but run on no server."""

from __future__ import annotations

import datetime as dt
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import oracle

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.extract.dialects.base import UNSIZED, Comparison, Trouble
from sql_source.extract.dialects.fine_times import FineTimes
from sql_source.extract.selection import Expression
from sql_source.extract.sizing import Extent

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


class Oracle(FineTimes):
    default_port = 1521
    own_types = _TYPES

    def trouble(self, error: BaseException) -> Trouble | None:
        return "cancelled" if "ORA-01555" in str(error) else None  # snapshot too old

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        spell = connection.dialect.normalize_name
        return [
            sa.Column(spell(name), _DRIVER_TYPES.get(type_.name, sa.types.NullType))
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

    def sized(self, column: Column, extent: Extent) -> str:
        return (
            extent.exact_type() if column.source_type.startswith(_NUMBERS) else super().sized(column, extent)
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


DIALECT = Oracle()

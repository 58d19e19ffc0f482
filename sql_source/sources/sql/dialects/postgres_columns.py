"""Find the types that PostgreSQL's reflection does not give: of domains, results, arrays and NUMERIC."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.sources.sql.selection import Expression, NeedsCast, Selection
from sql_source.sources.values.type_inference import ColumnStatistics

_USUAL_SCALE = 18  # beyond it, trailing zeros are not worth the digits
_BASE_TYPE = """
    WITH RECURSIVE chain(type, modifier, depth) AS (
        SELECT atttypid, atttypmod, 0 FROM pg_attribute
        WHERE attrelid = CAST(:table AS regclass) AND attname = :column
        UNION ALL
        SELECT typbasetype, typtypmod, depth + 1 FROM chain JOIN pg_type ON oid = type WHERE typtype = 'd'
    ) SELECT format_type(type, modifier) AS declaration, typtype = 'e' AS is_enum, nspname, typname
    FROM chain JOIN pg_type t ON t.oid = type JOIN pg_namespace n ON n.oid = typnamespace
    ORDER BY depth DESC LIMIT 1
"""
# Changes when a column is added, dropped, renamed or retyped, or when another table takes the name.
DEFINITION = """(
    SELECT md5(string_agg(concat_ws(' ', attrelid, attname, atttypid, atttypmod), ',' ORDER BY attnum))
    FROM pg_attribute WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped
)"""


class EnumUnderDomain(NeedsCast, pg.ENUM):
    """The server finds no operator for a domain over an enum, not even `=`."""


def quoted(connection: sa.Connection, table: sa.Table) -> str:
    return connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")


def table_definition(connection: sa.Connection, table: sa.Table) -> str:
    """Return SQL that computes the table's `DEFINITION`, escaped for the driver."""
    name = connection.dialect.identifier_preparer.format_table(table).replace("\\", "\\\\").replace("'", "''")
    return DEFINITION.format(f"to_regclass(E'{name}')")


def result_definition(cursor: Any) -> tuple[Any, ...]:
    """The type, precision and scale of each column of a result."""
    return tuple(
        (oid, precision, scale) for _, oid, *_, precision, scale, _ in map(tuple, cursor.description)
    )


def base_type(connection: sa.Connection, table: str, column: str) -> Any:
    """The type under a column's domain. Reflection loses its precision and time zone."""
    base = connection.execute(sa.text(_BASE_TYPE), {"table": table, "column": column}).one()
    if base.is_enum:
        return EnumUnderDomain(name=base.typname, schema=base.nspname)
    return _parse_type(base.declaration)


def describe_result(connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
    described = list(map(tuple, cursor.description))
    calls = ", ".join(f"format_type({int(oid)}, NULL)" for _, oid, *_ in described)
    declarations = connection.exec_driver_sql(f"SELECT {calls}").one()
    columns = []
    for (name, *_, precision, scale, _), declaration in zip(described, declarations, strict=True):
        is_sized = declaration == "numeric" and precision and scale <= precision <= types.MAX_DIGITS
        columns.append(
            sa.Column(name, sa.NUMERIC(precision, scale) if is_sized else _parse_type(declaration))
        )
    for column, definition in zip(columns, result_definition(cursor), strict=True):
        column.info["definition"] = definition
    return columns


def measure(connection: sa.Connection, selection: Selection) -> dict[str, ColumnStatistics]:
    """The depths of arrays and the digits of numbers, which the server finds in one scan."""
    columns = selection.schema.columns
    rows = selection.select(*(selection.column(column.name) for column in columns)).subquery()
    aggregates = (
        sa.func.array_agg(depth(value).distinct()) if is_array(column) else _digits(value)
        for value, column in zip(rows.c, columns, strict=True)
    )
    return {
        column.name: ColumnStatistics(frozenset(map(str, numbers or ())))
        if is_array(column)
        else ColumnStatistics(frozenset(), *(number or 0 for number in numbers))
        for column, numbers in zip(columns, connection.execute(sa.select(*aggregates)).one(), strict=True)
    }


def is_array(column: Column) -> bool:
    return column.source_type.endswith("]")


def depth(array: Expression) -> Expression:
    """An array's depth: NULL when it is empty, and 0 when it does not start at 1, which a list cannot say."""
    return sa.case((sa.func.array_dims(array).regexp_match(r"\[(?!1:)"), 0), else_=sa.func.array_ndims(array))


def _digits(value: Expression) -> Expression:
    """Aggregate the most digits before and after the point. NaN and the infinities do not count."""
    number = sa.cast(value, sa.Numeric)
    scale = sa.func.scale(number)
    largest = sa.func.max(sa.func.abs(number)).filter(scale.is_not(None))
    whole = sa.func.length(sa.cast(sa.func.trunc(largest), sa.Text))
    needed = sa.func.length(sa.func.rtrim(sa.func.split_part(sa.cast(number, sa.Text), ".", 2), "0"))
    kept = sa.case((scale > _USUAL_SCALE, sa.func.greatest(needed, _USUAL_SCALE)), else_=scale)
    return pg.array([whole, sa.func.max(kept)], type_=sa.Integer)


def _parse_type(declaration: str) -> Any:
    """Parse the server's name for a type, in as much detail as the choice of a DuckDB type needs."""
    if declaration.endswith("[]"):
        return pg.ARRAY(_parse_type(declaration[:-2]))
    if number := re.fullmatch(r"numeric\((\d+),(-?\d+)\)", declaration):
        return sa.NUMERIC(int(number[1]), int(number[2]))
    name = re.sub(r"\(\d+\)", "", declaration)
    if time := re.fullmatch(r"time(stamp)? with(out)? time zone", name):
        return (sa.TIMESTAMP if time[1] else sa.TIME)(timezone=not time[2])
    known: dict[str, Any] = pg.base.ischema_names
    return sa.types.to_instance(known.get("interval" if name.startswith("interval ") else name, sa.Text))

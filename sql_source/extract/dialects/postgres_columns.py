"""What PostgreSQL's columns hold, where reflection does not say: in domains, results, arrays and NUMERIC."""

from __future__ import annotations

import re
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from sql_source.core import types
from sql_source.core.schema import Column
from sql_source.extract.selection import Expression, Selection
from sql_source.extract.sizing import Extent

_USUAL_SCALE = 18  # beyond it, trailing zeros are not worth the digits
_BASE_TYPE = """
    WITH RECURSIVE chain(type, modifier, depth) AS (
        SELECT atttypid, atttypmod, 0 FROM pg_attribute
        WHERE attrelid = CAST(:table AS regclass) AND attname = :column
        UNION ALL
        SELECT typbasetype, typtypmod, depth + 1 FROM chain JOIN pg_type ON oid = type WHERE typtype = 'd'
    ) SELECT format_type(type, modifier) FROM chain ORDER BY depth DESC LIMIT 1
"""


def base_type(connection: sa.Connection, table: str, column: str) -> Any:
    """The type under a column's domain. Reflection loses its precision and time zone."""
    return _parse_type(connection.scalar(sa.text(_BASE_TYPE), {"table": table, "column": column}))


def describe_result(connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
    described = list(map(tuple, cursor.description))
    calls = ", ".join(f"format_type({int(oid)}, NULL)" for _, oid, *_ in described)
    spellings = connection.exec_driver_sql(f"SELECT {calls}").one()
    columns = []
    for (name, *_, precision, scale, _), spelled in zip(described, spellings, strict=True):
        is_sized = spelled == "numeric" and precision and scale <= precision <= types.MAX_DIGITS
        columns.append(sa.Column(name, sa.NUMERIC(precision, scale) if is_sized else _parse_type(spelled)))
    return columns


def measure(connection: sa.Connection, selection: Selection) -> dict[str, Extent]:
    """The depths of arrays and the digits of numbers, which the server finds in one scan."""
    columns = selection.schema.columns
    rows = selection.select(*(selection.column(column.name) for column in columns)).subquery()
    aggregates = (
        sa.func.array_agg(depth(value).distinct()) if is_array(column) else _digits(value)
        for value, column in zip(rows.c, columns, strict=True)
    )
    return {
        column.name: Extent(frozenset(map(str, numbers or ())))
        if is_array(column)
        else Extent(frozenset(), *(number or 0 for number in numbers))
        for column, numbers in zip(columns, connection.execute(sa.select(*aggregates)).one(), strict=True)
    }


def is_array(column: Column) -> bool:
    return column.source_type.endswith("]")


def depth(array: Expression) -> Expression:
    """An array's depth: NULL when it is empty, and 0 when it does not start at 1, which a list cannot say."""
    return sa.case((sa.func.array_dims(array).regexp_match(r"\[(?!1:)"), 0), else_=sa.func.array_ndims(array))


def _digits(value: Expression) -> Expression:
    """The most before and after the point. NaN and the infinities have no scale, and do not count."""
    number = sa.cast(value, sa.Numeric)
    scale = sa.func.scale(number)
    largest = sa.func.max(sa.func.abs(number)).filter(scale.is_not(None))
    whole = sa.func.length(sa.cast(sa.func.trunc(largest), sa.Text))
    needed = sa.func.length(sa.func.rtrim(sa.func.split_part(sa.cast(number, sa.Text), ".", 2), "0"))
    kept = sa.case((scale > _USUAL_SCALE, sa.func.greatest(needed, _USUAL_SCALE)), else_=scale)
    return pg.array([whole, sa.func.max(kept)], type_=sa.Integer)


def _parse_type(spelled: str) -> Any:
    """A type from the server's spelling of it, as far as the choice of DuckDB type needs."""
    if spelled.endswith("[]"):
        return pg.ARRAY(_parse_type(spelled[:-2]))
    if number := re.fullmatch(r"numeric\((\d+),(-?\d+)\)", spelled):
        return sa.NUMERIC(int(number[1]), int(number[2]))
    name = re.sub(r"\(\d+\)", "", spelled)
    if time := re.fullmatch(r"time(stamp)? with(out)? time zone", name):
        return (sa.TIMESTAMP if time[1] else sa.TIME)(timezone=not time[2])
    known: dict[str, Any] = pg.base.ischema_names
    return sa.types.to_instance(known.get("interval" if name.startswith("interval ") else name, sa.Text))

"""Write `unexpected_index_query` in the SQL of a batch's own database, for the checks that it can express."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from sql_source.checks.rules.fields import OPERATORS, Bounds, Field
from sql_source.core import types
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation
from sql_source.explore.assets.keys import SourceField
from sql_source.explore.sql_rows import SqlRows
from sql_source.extract.selection import Expression, raw

Arguments = dict[str, Any]
Good = Callable[[SourceField, Arguments], Expression]  # writes what is true of a good row


def _value(field: SourceField) -> Expression:
    """NaN is missing, and only PostgreSQL and DuckDB can hold it."""
    holds_nan = field.column.type in types.FLOATS and field.database.engine.name in ("postgresql", "duckdb")
    return sa.func.nullif(field.sql, sa.literal_column("'NaN'")) if holds_nan else field.sql


def _within(compare: Callable[[Any, Any], Expression], given: Arguments) -> Expression:
    low, high = (given.get(end, given.get("value")) for end in ("min_value", "max_value"))
    bounds = Bounds(low, high, given.get("strict_min", False), given.get("strict_max", False))
    return sa.and_(*(compare(OPERATORS[op], end) for op, end in bounds.ends))


def _between(field: SourceField, given: Arguments) -> Expression:
    coerce = Field.of(field.column).coerce
    if field.column.type in types.MOMENTS and field.database.engine.name == "sqlite":
        day = sa.func.julianday  # it reads each way of spelling a time
        return _within(lambda op, end: op(day(raw(field.sql)), day(str(coerce(end)))), given)
    if field.column.type in types.MOMENTS:
        return _within(lambda op, end: field.compare(op, coerce(end)), given)
    value = field.verbatim if field.column.type == "VARCHAR" else raw(field.sql)
    return _within(lambda op, end: op(value, coerce(end)), given)


def _length(field: SourceField, given: Arguments) -> Expression:
    return _within(lambda op, end: op(sa.func.char_length(sa.cast(field.sql, sa.Text)), end), given)


def _in_set(field: SourceField, given: Arguments) -> Expression:
    column = Field.of(field.column)
    members = column.members(given["value_set"])
    return field.is_in(list(map(int, members)) if column.kind == "integer" else members)


def _unique(field: SourceField, given: Arguments) -> Expression:
    value = field.verbatim if field.column.type == "VARCHAR" else field.sql
    once = field.selection.select(value).group_by(value).having(sa.func.count() == 1)
    return value.in_(once.where(value.is_not(None)).correlate(None))


def _is_null(field: SourceField, given: Arguments) -> Expression:
    return _value(field).is_(None)


def _negated(good: Good) -> Good:
    return lambda field, given: ~good(field, given)


_GOOD: dict[str, Good] = {
    "expect_column_values_to_be_null": _is_null,
    "expect_column_values_to_not_be_null": _negated(_is_null),
    "expect_column_values_to_be_between": _between,
    "expect_column_values_to_be_in_set": _in_set,
    "expect_column_values_to_not_be_in_set": _negated(_in_set),
    "expect_column_values_to_be_unique": _unique,
    "expect_column_value_lengths_to_be_between": _length,
    "expect_column_value_lengths_to_equal": _length,
}


def in_source(rows: SqlRows, expectation: Expectation, columns: list[str]) -> str | None:
    """A query for these columns of the unexpected rows, or None if it takes DuckDB to find them."""
    given, database, selection = expectation.kwargs, rows.reader.database, rows.selection
    if expectation.type not in _GOOD or given.get("row_condition") or selection.limit is not None:
        return None
    field, judged = SourceField(database, selection, given["column"]), []
    if not expectation.type.endswith("be_null"):
        if not (types.is_number(type_ := field.column.type) or type_ in (*types.MOMENTS, "VARCHAR")):
            return None  # each database compares the other types in its own way
        judged = [_value(field).is_not(None)]
    try:
        unexpected = selection.where(*judged, ~_GOOD[expectation.type](field, given))
        sql = _text(unexpected.select(*map(selection.column, columns)), database.engine.dialect)
    except (ConfigError, sa.exc.CompileError):  # a value that the source has no spelling for
        return None
    return None if "sql_source_" in sql else f"{sql};"  # functions that only our own connections have


def _text(query: sa.Select[Any], dialect: Any) -> str:
    """As a person would type it: with its values, and no `%` doubled for a driver."""
    plain = copy.copy(dialect)
    plain.paramstyle, plain.positional = "named", False
    plain.identifier_preparer = plain.preparer(plain)
    return str(query.compile(dialect=plain, compile_kwargs={"literal_binds": True}))

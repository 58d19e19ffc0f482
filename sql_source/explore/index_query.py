"""Write `unexpected_index_query` in the SQL of a batch's own database, for the checks that it can express."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from sql_source.checks.declare import rule_of
from sql_source.checks.rules import Rows
from sql_source.checks.rules.fields import OPERATORS, Bounds, Field
from sql_source.checks.rules.predicates import InRange, InSet, IsNull, IsUnique, LengthInRange, Predicate
from sql_source.core import types
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation
from sql_source.explore.assets.keys import SourceField
from sql_source.explore.sql_rows import SqlRows
from sql_source.sources.sql.catalog import as_typed
from sql_source.sources.sql.selection import Expression, raw


def in_source(rows: SqlRows, expectation: Expectation, columns: list[str]) -> str | None:
    """A query for these columns of the unexpected rows, or None if it takes DuckDB to find them."""
    given, database, selection = expectation.kwargs, rows.database, rows.selection
    needs_duckdb = given.get("row_condition") or given.get("parse_strings_as_datetimes")
    rule = rule_of(expectation)
    if not (isinstance(rule, Rows) and rule.predicate) or needs_duckdb or selection.limit is not None:
        return None
    field, is_tested = SourceField(database, selection, rule.columns[0]), []
    if not rule.tests_nulls:
        if not (types.is_number(type_ := field.column.type) or type_ in (*types.MOMENTS, "VARCHAR")):
            return None  # each database compares the other types in its own way
        is_tested = [_value(field).is_not(None)]
    try:
        unexpected = selection.where(*is_tested, ~_compile(rule.predicate, field))
        sql = as_typed(unexpected.select(*map(selection.column, columns)), database.engine.dialect)
    except (ConfigError, sa.exc.CompileError):  # a value that the source has no literal for
        return None
    return None if "sql_source_" in sql else f"{sql};"  # functions that only our own connections have


def _compile(predicate: Predicate, field: SourceField) -> Expression:
    """The predicate in the source's SQL."""
    match predicate:
        case IsNull(negated):
            return _value(field).is_not(None) if negated else _value(field).is_(None)
        case InSet(values, negated):
            column = Field.of(field.column)
            members = column.members(values)
            found = field.is_in(list(map(int, members)) if column.kind == "integer" else members)
            return ~found if negated else found
        case InRange(bounds):
            return _in_range(field, bounds)
        case LengthInRange(bounds):
            return _within(bounds, lambda op, end: op(sa.func.char_length(sa.cast(field.sql, sa.Text)), end))
        case IsUnique():
            return _is_unique(field)


def _value(field: SourceField) -> Expression:
    """The column with NaN as NULL. Only PostgreSQL and DuckDB can hold a NaN."""
    holds_nan = field.column.type in types.FLOATS and field.database.engine.name in ("postgresql", "duckdb")
    return sa.func.nullif(field.sql, sa.literal_column("'NaN'")) if holds_nan else field.sql


def _within(bounds: Bounds, compare: Callable[[Any, Any], Expression]) -> Expression:
    return sa.and_(*(compare(OPERATORS[op], end) for op, end in bounds.ends))


def _in_range(field: SourceField, bounds: Bounds) -> Expression:
    coerce = Field.of(field.column).coerce
    if field.column.type in types.MOMENTS and field.database.engine.name == "sqlite":
        day = sa.func.julianday  # it reads each of SQLite's time formats
        return _within(bounds, lambda op, end: op(day(raw(field.sql)), day(str(coerce(end)))))
    if field.column.type in types.MOMENTS:
        return _within(bounds, lambda op, end: field.compare(op, coerce(end)))
    value = field.verbatim if field.column.type == "VARCHAR" else raw(field.sql)
    return _within(bounds, lambda op, end: op(value, coerce(end)))


def _is_unique(field: SourceField) -> Expression:
    value = field.verbatim if field.column.type == "VARCHAR" else field.sql
    # MySQL's ONLY_FULL_GROUP_BY does not see that two conversions of a column are one, so it gets a name.
    values = field.selection.select(value.label("v")).where(value.is_not(None)).correlate(None).subquery("s")
    return value.in_(sa.select(values.c.v).group_by(values.c.v).having(sa.func.count() == 1))

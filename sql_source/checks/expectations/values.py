"""Expectations of each value in one column."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sql_source.checks.declare import Options, Unpack, expectation, not_in_gx
from sql_source.checks.expectations.ranges import value_range
from sql_source.checks.rules import Reads, Rows
from sql_source.checks.rules.cascades import cascading_orphans
from sql_source.checks.rules.fields import Bounds, Field, show
from sql_source.checks.rules.predicates import InRange, InSet, IsNull, IsUnique
from sql_source.checks.rules.table import Table
from sql_source.checks.target import NEW, ROW
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.core.naming import snake_case
from sql_source.core.schema import Column, TableSchema


class ValueExpectations:
    """Values"""

    @expectation
    def expect_column_values_to_not_be_null(self, column: str, **_: Unpack[Options]) -> Rows:
        """No value is missing. NaN counts as missing."""
        return Rows.of(f"{column} must not be null", column, IsNull(negated=True))

    @expectation
    def expect_column_values_to_be_null(self, column: str, **_: Unpack[Options]) -> Rows:
        """Every value is missing. NaN counts as missing."""
        return Rows.of(f"{column} must be null", column, IsNull())

    @value_range
    def expect_column_values_to_be_between(self, column: str, bounds: Bounds) -> Rows:
        """Each value lies within the bounds, of which one may be left out. A strict bound is itself outside.

        Decimals compare exactly, and times in UTC.
        """
        if not bounds.checked().ends:
            raise ConfigError("give min_value, max_value or both.")
        return Rows.of(f"{column} must be {bounds}", column, InRange(bounds))

    @expectation
    def expect_column_values_to_be_in_set(
        self, column: str, value_set: Collection[Any] | None, **_: Unpack[Options]
    ) -> Rows:
        """Each value is one of `value_set`. None allows any value."""
        if value_set is None:
            return _anything(column)
        return Rows.of(f"{column} must be one of {show(value_set)}", column, InSet(value_set))

    @expectation
    def expect_column_values_to_not_be_in_set(
        self, column: str, value_set: Collection[Any] | None, **_: Unpack[Options]
    ) -> Rows:
        """No value is one of `value_set`. None allows any value."""
        if value_set is None:
            return _anything(column)
        sentence = f"{column} must not be one of {show(value_set)}"
        return Rows.of(sentence, column, InSet(value_set, negated=True))

    @expectation
    def expect_column_values_to_be_unique(self, column: str, **_: Unpack[Options]) -> Rows:
        """No value occurs twice in the table. Every row of a clash is unexpected. Nulls never clash."""
        return Rows.of(f"{column} must be unique", column, IsUnique())

    @expectation
    def expect_column_values_to_be_increasing(
        self, column: str, strictly: bool = False, **_: Unpack[Options]
    ) -> Rows:
        """No value is below the one before it, nor equal to it if `strictly`.

        Rows are taken in the order that was asked for, else by key, else as they arrived.
        """
        return _ordered(column, ">" if strictly else ">=")

    @expectation
    def expect_column_values_to_be_decreasing(
        self, column: str, strictly: bool = False, **_: Unpack[Options]
    ) -> Rows:
        """No value is above the one before it, nor equal to it if `strictly`.

        Rows are taken in the order that was asked for, else by key, else as they arrived.
        """
        return _ordered(column, "<" if strictly else "<=")

    @expectation
    @not_in_gx
    def expect_column_values_to_exist_in(
        self, column: str, table: str, other_column: str | None = None, **_: Unpack[Options]
    ) -> Rows:
        """Each value occurs in another table, as a foreign key would demand. That table loads first.

        `other_column` is the column there, if its name differs.
        """
        name = other_column or column

        def exists(t: Table) -> str:
            parent = t.target.table(table)
            columns = tuple(Column(name, type_) for name, type_, *_ in t.fetch(f"DESCRIBE FROM {parent}"))
            schema = TableSchema(table, columns)
            # The other table's source names are unknown, so `customerId` is also tried as `customer_id`.
            is_renamed = name not in schema.names and snake_case(name) in schema.names
            is_own = table == t.target.schema.name
            found = schema.column(snake_case(name) if is_renamed else name)
            other = t[found.name] if is_own else _parent_key(t, parent, found)
            value, key = t[column].beside(other).identity, other.beside(t[column]).identity
            good = f"{value} IN (SELECT {key} FROM {parent})"
            orphan = f"{t.condition} AND {value} IS NOT NULL AND ({good}) IS NOT TRUE"
            if is_own and (gone := cascading_orphans(t, value, key, orphan)):
                return f"{good} AND {value} NOT IN (FROM {gone})"
            return good

        reads = Reads(other_columns={table: [name, snake_case(name)]})
        return Rows(f"{column} must exist in {table}.{name}", [column], exists, tables=[table], reads=reads)


def _anything(column: str) -> Rows:
    return Rows(f"{column} may hold any value", [column], lambda table: "true")


def _parent_key(table: Table, parent: str, column: Column) -> Field:
    """The referenced column. Its source type is unknown, so char(n) is recognised by its padding."""
    key = quote(column.name)
    is_padded = f"SELECT bool_or(ends_with({key}, ' ')) AND min(length({key})) = max(length({key}))"
    if column.type == "VARCHAR" and table.fetch(f"{is_padded} FROM {parent}")[0][0]:
        return Field.of(replace(column, is_padded=True))
    return Field(column.name, key, column.type)


def _ordered(column: str, op: str) -> Rows:
    trend = {">": "strictly increase", ">=": "not decrease", "<": "strictly decrease", "<=": "not increase"}
    return Rows(
        f"{column} must {trend[op]}",
        [column],
        lambda t: _in_order(t, column, op),
        among="neighbours",
        compares=True,
    )


def _in_order(table: Table, column: str, op: str) -> str:
    target, value = table.target, table[column]
    order = [f"{quote(table[name].name)}{' DESC' * descending}" for name, descending in target.order]
    order += map(quote, target.schema.key)
    # Rows that tie have no order of their own, so they get the one that passes.
    order += [f"{value}{' DESC' * op.startswith('<')}"] if order else [NEW, ROW]

    def neighbour(side: str, sql: object) -> str:
        tested = f"CASE WHEN {table.condition} AND {value} IS NOT NULL THEN {sql} END"
        return f"{side}({tested} IGNORE NULLS) OVER (ORDER BY {', '.join(order)})"

    follows = f"coalesce({value} {op} {neighbour('lag', value)}, {value} IS NOT NULL)"
    if target.existing is None:
        return follows
    # A new row is also unexpected if it is out of order with the existing row that follows it.
    precedes = f"coalesce({neighbour('lead', NEW)} OR {neighbour('lead', value)} {op} {value}, true)"
    return f"{follows} AND (NOT {NEW} OR {precedes})"

"""Expectations of each value in one column."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sql_source.checks.declare import Options, Unpack, expectation
from sql_source.checks.expectations.ranges import value_range
from sql_source.checks.rules import Rows
from sql_source.checks.rules.fields import Bounds, show
from sql_source.checks.rules.table import Table
from sql_source.checks.rules.uniqueness import is_unique
from sql_source.checks.subject import NEW, ROW
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.core.naming import snake_case
from sql_source.core.schema import Column, TableSchema


class ValueExpectations:
    """Values"""

    @expectation
    def expect_column_values_to_not_be_null(self, column: str, **_: Unpack[Options]) -> Rows:
        """No value is missing. NaN counts as missing."""
        return Rows(
            f"{column} must not be null", [column], lambda t: f"{t[column]} IS NOT NULL", skip="never"
        )

    @expectation
    def expect_column_values_to_be_null(self, column: str, **_: Unpack[Options]) -> Rows:
        """Every value is missing. NaN counts as missing."""
        return Rows(f"{column} must be null", [column], lambda t: f"{t[column]} IS NULL", skip="never")

    @value_range
    def expect_column_values_to_be_between(self, column: str, bounds: Bounds) -> Rows:
        """Each value lies within the bounds, of which one may be left out. A strict bound is itself outside.

        Decimals compare exactly, and times in UTC.
        """
        if not bounds.checked().ends:
            raise ConfigError("give min_value, max_value or both.")
        return Rows(f"{column} must be {bounds}", [column], lambda t: bounds.sql(t[column]))

    @expectation
    def expect_column_values_to_be_in_set(
        self, column: str, value_set: Collection[Any], **_: Unpack[Options]
    ) -> Rows:
        """Each value is one of `value_set`."""
        return Rows(
            f"{column} must be one of {show(value_set)}", [column], lambda t: t[column].is_in(value_set)
        )

    @expectation
    def expect_column_values_to_not_be_in_set(
        self, column: str, value_set: Collection[Any], **_: Unpack[Options]
    ) -> Rows:
        """No value is one of `value_set`."""
        sentence = f"{column} must not be one of {show(value_set)}"
        return Rows(sentence, [column], lambda t: f"NOT ({t[column].is_in(value_set)})")

    @expectation
    def expect_column_values_to_be_unique(self, column: str, **_: Unpack[Options]) -> Rows:
        """No value occurs twice in the table. Every row of a clash is unexpected. Nulls never clash."""
        return Rows(
            f"{column} must be unique", [column], lambda t: is_unique(t, [column], "any"), among="all"
        )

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
    def expect_column_values_to_exist_in(
        self, column: str, table: str, other_column: str | None = None, **_: Unpack[Options]
    ) -> Rows:
        """Each value occurs in another table, as a foreign key would demand. That table loads first.

        `other_column` is the column there, if its name differs.
        """

        def exists(t: Table) -> str:
            parent = t.subject.table(table)
            columns = tuple(Column(name, type_) for name, type_, *_ in t.fetch(f"DESCRIBE FROM {parent}"))
            schema, name = TableSchema(table, columns), other_column or column
            # Its source names are not at hand, so `customerId` is also tried as `customer_id`.
            is_renamed = name not in schema.names and snake_case(name) in schema.names
            key = schema.column(snake_case(name) if is_renamed else name).name
            return f"{t[column].identity} IN (SELECT {quote(key)} FROM {parent})"

        return Rows(
            f"{column} must exist in {table}.{other_column or column}", [column], exists, tables=[table]
        )


def _ordered(column: str, op: str) -> Rows:
    trend = {">": "strictly increase", ">=": "not decrease", "<": "strictly decrease", "<=": "not increase"}
    return Rows(
        f"{column} must {trend[op]}", [column], lambda t: _in_order(t, column, op), among="neighbours"
    )


def _in_order(table: Table, column: str, op: str) -> str:
    subject, value = table.subject, table[column]
    order = [f"{quote(table[name].name)}{' DESC' * descending}" for name, descending in subject.order]
    order += map(quote, subject.schema.key)
    # Rows that tie have no order of their own, so they get the one that passes.
    order += [f"{value}{' DESC' * op.startswith('<')}"] if order else [NEW, ROW]

    def neighbour(side: str, sql: object) -> str:
        judged = f"CASE WHEN {table.condition} AND {value} IS NOT NULL THEN {sql} END"
        return f"{side}({judged} IGNORE NULLS) OVER (ORDER BY {', '.join(order)})"

    follows = f"coalesce({value} {op} {neighbour('lag', value)}, true)"
    if subject.held is None:
        return follows
    # A new row that does not fit before a held row is to blame too.
    precedes = f"coalesce({neighbour('lead', NEW)} OR {neighbour('lead', value)} {op} {value}, true)"
    return f"{follows} AND (NOT {NEW} OR {precedes})"

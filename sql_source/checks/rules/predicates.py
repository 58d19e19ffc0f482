"""Tests of one column that any SQL database can run.

An expectation states its test as one of these values. `sql` writes it for DuckDB, and
`explore/index_query.py` writes it for a source database.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from sql_source.checks.rules.fields import Bounds, Field
from sql_source.checks.rules.table import Table
from sql_source.checks.rules.uniqueness import is_unique


@dataclass(frozen=True)
class IsNull:
    negated: bool = False

    def sql(self, table: Table, column: str) -> str:
        return f"{table[column]} IS {'NOT NULL' if self.negated else 'NULL'}"


@dataclass(frozen=True)
class InSet:
    values: Collection[Any]
    negated: bool = False

    def sql(self, table: Table, column: str) -> str:
        found = table[column].is_in(self.values)
        return f"NOT ({found})" if self.negated else found


@dataclass(frozen=True)
class InRange:
    bounds: Bounds

    def sql(self, table: Table, column: str) -> str:
        return self.bounds.sql(table[column])


@dataclass(frozen=True)
class LengthInRange:
    bounds: Bounds

    def sql(self, table: Table, column: str) -> str:
        field, bounds = table[column], self.bounds

        def fits(length: str, bounds: Bounds = bounds) -> str:
            return bounds.sql(Field(column, length, "BIGINT"))

        if field.type == "BLOB":
            return fits(f"octet_length({field})")
        # Counting characters is slow. A character has one to four bytes, so the size often settles it.
        in_bytes = replace(bounds, low=bounds.low and 4 * bounds.low)
        if bounds.low == 1 and not bounds.strict_low:
            in_bytes = bounds
        counted = fits(f"length({field.text})")
        if len(in_bytes.ends) == 2 and in_bytes.low > in_bytes.high:
            return counted
        return f"CASE WHEN {fits(f'strlen({field.text})', in_bytes)} THEN true ELSE {counted} END"


@dataclass(frozen=True)
class IsUnique:
    def sql(self, table: Table, column: str) -> str:
        return is_unique(table, [column], "any")


Predicate = IsNull | InSet | InRange | LengthInRange | IsUnique

"""Expectations of several columns of each row."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Literal

from sql_source.checks.declare import Options, Unpack, expectation, not_in_gx, one_of
from sql_source.checks.rules import Reads, Rows
from sql_source.checks.rules.conditions import parse_condition
from sql_source.checks.rules.fields import Field, show
from sql_source.checks.rules.table import Skip, Table
from sql_source.checks.rules.uniqueness import is_unique
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError
from sql_source.core.info import count

IgnorePair = Literal["both_values_are_missing", "either_value_is_missing", "neither"]
IgnoreRow = Literal["all_values_are_missing", "any_value_is_missing", "never"]

_SKIPS: dict[str, Skip] = {
    "both_values_are_missing": "all",
    "either_value_is_missing": "any",
    "neither": "never",
    "all_values_are_missing": "all",
    "any_value_is_missing": "any",
    "never": "never",
}


class MulticolumnExpectations:
    """Several columns"""

    @expectation
    def expect_column_pair_values_a_to_be_greater_than_b(
        self,
        column_A: str,
        column_B: str,
        or_equal: bool = False,
        ignore_row_if: IgnorePair = "both_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row A is above B, or equal to it if `or_equal`. A row that lacks only one is unexpected."""
        sentence = f"{column_A} must be {'at least' if or_equal else 'above'} {column_B}"

        def good(t: Table) -> str:
            a, b = t[column_A].beside(t[column_B]), t[column_B].beside(t[column_A])
            return "false" if "null" in (a.kind, b.kind) else f"{a} {'>=' if or_equal else '>'} {b}"

        return Rows(sentence, [column_A, column_B], good, _skip(ignore_row_if), compares=True)

    @expectation
    def expect_column_pair_values_to_be_equal(
        self,
        column_A: str,
        column_B: str,
        ignore_row_if: IgnorePair = "both_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row A equals B. A missing value equals nothing."""

        def good(t: Table) -> str:
            return f"{t[column_A]} IS NOT NULL AND {t[column_A].same_as(t[column_B])}"

        return Rows(
            f"{column_A} must equal {column_B}",
            [column_A, column_B],
            good,
            _skip(ignore_row_if),
            compares=True,
        )

    @expectation
    def expect_column_pair_values_to_be_in_set(
        self,
        column_A: str,
        column_B: str,
        value_pairs_set: Collection[Sequence[Any]],
        ignore_row_if: IgnorePair = "both_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row (A, B) is one of the pairs. None in a pair matches a missing value."""
        for pair in value_pairs_set:
            if isinstance(pair, str) or len(pair) != 2:
                raise ConfigError(f"{pair!r} is not a pair.")

        def good(t: Table) -> str:
            return t[column_A].pair_is_in(t[column_B], value_pairs_set)

        sentence = f"({column_A}, {column_B}) must be one of {show(value_pairs_set)}"
        return Rows(sentence, [column_A, column_B], good, _skip(ignore_row_if), compares=True)

    @expectation
    def expect_compound_columns_to_be_unique(
        self,
        column_list: Sequence[str],
        ignore_row_if: IgnoreRow = "all_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """No two rows of the table agree in all of these columns. Every row of a clash is unexpected."""
        skip, sentence = _skip(ignore_row_if), f"({_listed(column_list, 1)}) must be unique"
        return Rows(sentence, column_list, lambda t: is_unique(t, column_list, skip), skip, among="all")

    @expectation
    def expect_multicolumn_sum_to_equal(
        self,
        column_list: Sequence[str],
        sum_total: float,
        ignore_row_if: IgnoreRow = "all_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row the columns add up to exactly `sum_total`. A row that lacks only some is unexpected."""

        def good(t: Table) -> str:
            fields = [t[column] for column in column_list]
            if any(field.kind == "float" for field in fields):
                wide = "DOUBLE"
            else:  # wide enough not to overflow
                scales = [int(f.type.rstrip(")").split(",")[1]) for f in fields if f.kind == "decimal"]
                wide = f"DECIMAL(38,{max(scales)})" if scales else "HUGEINT"
            total = " + ".join(f"{field.number}::{wide}" for field in fields)
            return Field("the sum", f"({total})", wide).is_in([sum_total])

        return Rows(
            f"{_listed(column_list, 1)} must add up to {sum_total}", column_list, good, _skip(ignore_row_if)
        )

    @expectation
    def expect_multicolumn_values_to_be_equal(
        self,
        column_list: Sequence[str],
        ignore_row_if: IgnoreRow = "all_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row all of the columns hold the same value, or all are missing."""

        def good(t: Table) -> str:
            return " AND ".join(t[column_list[0]].same_as(t[other]) for other in column_list[1:])

        return Rows(
            f"{_listed(column_list, 2)} must be equal", column_list, good, _skip(ignore_row_if), compares=True
        )

    @expectation
    def expect_select_column_values_to_be_unique_within_record(
        self,
        column_list: Sequence[str],
        ignore_row_if: IgnoreRow = "all_values_are_missing",
        **_: Unpack[Options],
    ) -> Rows:
        """In each row the columns all hold different values. Two missing values are the same."""

        def good(t: Table) -> str:
            return " AND ".join(
                f"NOT {t[a].same_as(t[b])}" for a, b in itertools.combinations(column_list, 2)
            )

        return Rows(
            f"{_listed(column_list, 2)} must differ in each row", column_list, good, _skip(ignore_row_if)
        )

    @expectation
    @not_in_gx
    def expect_rows_to_satisfy(self, condition: str, **_: Unpack[Options]) -> Rows:
        """A predicate in DuckDB's SQL holds for each row. As in a CHECK constraint, NULL passes."""
        if not condition.strip():
            raise ConfigError("give a SQL predicate, such as 'shipped_at >= ordered_at'.")
        predicate = parse_condition(condition)

        def good(t: Table) -> str:
            sql, columns = predicate(t.target.schema), t.target.schema.columns
            blank = ", ".join(f"NULL::{column.type} AS {quote(column.name)}" for column in columns)
            ((_, type_, *_),) = t.fetch(f"DESCRIBE SELECT {sql} FROM (SELECT {blank})")
            if type_ != "BOOLEAN":
                raise ConfigError(f"The condition gives {type_}, and must give true or false.")
            return f"{sql} IS NOT FALSE"

        return Rows(f"Each row must satisfy {condition}", [], good, reads=Reads(sql=condition))


def _skip(ignore_row_if: str) -> Skip:
    one_of("ignore_row_if", ignore_row_if, _SKIPS)
    return _SKIPS[ignore_row_if]


def _listed(columns: Sequence[str], at_least: int) -> str:
    if len(columns) < at_least:
        raise ConfigError(f"column_list needs at least {count(at_least, 'column')}.")
    return ", ".join(columns)

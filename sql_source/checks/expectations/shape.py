"""Expectations of the table's columns and their types. They read no rows."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from sql_source.checks.declare import Options, Unpack, expectation
from sql_source.checks.rules import Outcome, Whole
from sql_source.checks.rules.fields import Bounds, show
from sql_source.checks.rules.table import Table
from sql_source.checks.rules.type_names import has_type
from sql_source.core.errors import ConfigError


class ShapeExpectations:
    """Columns and types"""

    @expectation
    def expect_column_to_exist(
        self, column: str, column_index: int | None = None, **_: Unpack[Options]
    ) -> Whole:
        """The table has this column, and at `column_index`, counted from 0, if that is given."""

        def decide(t: Table) -> Outcome:
            names = _names(t, [column])
            if column not in names:
                return Outcome(False, f"The columns are {show(names)}.", {})
            place = names.index(column)
            return Outcome(column_index in (None, place, place - len(names)), f"It is at index {place}.", {})

        return Whole(
            f"{column} must exist{'' if column_index is None else f' at index {column_index}'}", decide
        )

    @expectation
    def expect_table_column_count_to_be_between(
        self, min_value: int | None = None, max_value: int | None = None, **_: Unpack[Options]
    ) -> Whole:
        """The number of columns lies within the bounds."""
        return _column_count(Bounds(min_value, max_value).checked())

    @expectation
    def expect_table_column_count_to_equal(self, value: int, **_: Unpack[Options]) -> Whole:
        """The table has exactly `value` columns."""
        return _column_count(Bounds(value, value))

    @expectation
    def expect_table_columns_to_match_ordered_list(
        self, column_list: Sequence[str], **_: Unpack[Options]
    ) -> Whole:
        """The table has exactly these columns, in this order."""

        def decide(t: Table) -> Outcome:
            names = _names(t, column_list)
            wrong = [
                {"Expected Column Position": place, "Expected": wanted, "Found": found}
                for place, (wanted, found) in enumerate(itertools.zip_longest(column_list, names))
                if wanted != found
            ]
            if not wrong:
                return Outcome(True, "They are.", {"observed_value": names})
            place, wanted, found = wrong[0].values()
            finding = (
                f"At index {place} it has {found or 'no column'}, where {wanted or 'none'} was expected."
            )
            return Outcome(False, finding, {"observed_value": names, "details": {"mismatched": wrong}})

        return Whole(f"The columns must be {show(column_list)}, in that order", decide)

    @expectation
    def expect_table_columns_to_match_set(
        self, column_set: Collection[str], exact_match: bool = True, **_: Unpack[Options]
    ) -> Whole:
        """The table has these columns in any order, and no others unless `exact_match` is False."""

        def decide(t: Table) -> Outcome:
            names = set(_names(t, column_set))
            both = {"unexpected": sorted(names - set(column_set)), "missing": sorted(set(column_set) - names)}
            wrong = {kind: columns for kind, columns in both.items() if columns}
            result: dict[str, Any] = {"observed_value": sorted(names)}
            if wrong:
                result["details"] = {"mismatched": wrong}
            finding = " ".join(f"{kind.title()}: {show(columns)}." for kind, columns in wrong.items())
            return Outcome(not (wrong if exact_match else both["missing"]), finding or "They match.", result)

        return Whole(f"The columns must {'be' if exact_match else 'include'} {show(column_set)}", decide)

    @expectation
    def expect_column_type_to_be(self, column: str, type_: str, **_: Unpack[Options]) -> Whole:
        """The column has a type, as the source, DuckDB or Python names it: "VARCHAR(20)", "TEXT", "str"."""
        return _typed(column, [type_])

    @expectation
    def expect_column_values_to_be_of_type(self, column: str, type_: str, **_: Unpack[Options]) -> Whole:
        """The same as `expect_column_type_to_be`, since all values of a column have one type."""
        return _typed(column, [type_])

    @expectation
    def expect_column_values_to_be_in_type_list(
        self, column: str, type_list: Sequence[str] | None = None, **_: Unpack[Options]
    ) -> Whole:
        """The column has one of these types, named as for `expect_column_type_to_be`."""
        return _typed(column, type_list)


def _names(table: Table, given: Collection[str]) -> list[str]:
    """The table's columns, each spelled as the user spelled it: by the source's name or the loaded one."""
    return [
        c.source_name if c.source_name and c.source_name in given else c.name
        for c in table.subject.schema.columns
    ]


def _column_count(bounds: Bounds) -> Whole:
    def decide(t: Table) -> Outcome:
        count = len(t.subject.schema.columns)
        return Outcome(bounds.hold(count), f"It is {count}.", {"observed_value": count})

    return Whole(f"The number of columns must be {bounds}", decide)


def _typed(name: str, types: Sequence[str] | None) -> Whole:
    if types == []:
        raise ConfigError("give at least one type.")

    def decide(t: Table) -> Outcome:
        column = t.subject.schema.column(name)
        origin = f", from {column.source_type}" if column.source_type not in ("", column.type) else ""
        success = types is None or any(has_type(column, type_) for type_ in types)
        return Outcome(success, f"It is {column.type}{origin}.", {"observed_value": column.type})

    return Whole(f"The type of {name} must be {' or '.join(types or ['anything'])}", decide)

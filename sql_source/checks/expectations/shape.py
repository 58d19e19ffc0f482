"""Expectations of the table's columns and their types. They read no rows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from sql_source.checks.declare import Options, Unpack, expectation
from sql_source.checks.rules import Outcome, Reads, Whole
from sql_source.checks.rules.fields import Bounds, kind_of, show
from sql_source.checks.rules.table import Table
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column

_SCHEMA = Reads(schema_only=True)

# For each of DuckDB's types: its aliases in SQL, SQLAlchemy, NumPy, pandas, Arrow and Spark.
_ALIASES = {
    "BOOLEAN": "bool bool_ booleantype",
    "TINYINT": "int8 bytetype",
    "SMALLINT": "int16 int2 smallinteger shorttype",
    "INTEGER": "int int32 int4 integertype",
    "BIGINT": "int64 biginteger long longtype",
    "UTINYINT": "uint8",
    "USMALLINT": "uint16",
    "UINTEGER": "uint32",
    "UBIGINT": "uint64",
    "FLOAT": "real float4 float32 floattype",
    "DOUBLE": "float8 float64 doubleprecision double_precision doubletype",
    "DECIMAL": "numeric decimaltype",
    "VARCHAR": "str string text unicode utf8 object charactervarying stringtype",
    "BLOB": "bytes bytea binary varbinary largebinary binarytype",
    "DATE": "date32 datetime.date datetype",
    "TIME": "datetime.time",
    "TIMESTAMP": "datetime datetime64 datetime.datetime timestampwithouttimezone timestamptype",
    "TIMESTAMPTZ": "timestamp timestampwithtimezone datetime datetime64 datetime.datetime timestamptype",
    "INTERVAL": "timedelta timedelta64 datetime.timedelta",
    "JSON": "jsonb",
    "LIST": "array arraytype",
    "STRUCT": "dict structtype",
}
# Python's names, in this letter case, cover every width.
_PYTHON = {"int": "integer", "float": "float", "str": "text"}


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
            f"{column} must exist{'' if column_index is None else f' at index {column_index}'}",
            decide,
            reads=Reads(columns="none", schema_only=True),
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
        self, column_list: Sequence[str] | None, **_: Unpack[Options]
    ) -> Whole:
        """The table has exactly these columns, in this order. None allows any columns."""
        if column_list is None:
            return _any_columns()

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

        return Whole(f"The columns must be {show(column_list)}, in that order", decide, reads=_SCHEMA)

    @expectation
    def expect_table_columns_to_match_set(
        self, column_set: Collection[str] | None, exact_match: bool = True, **_: Unpack[Options]
    ) -> Whole:
        """The table has these columns in any order, and no others unless `exact_match` is False.

        None allows any columns.
        """
        if column_set is None:
            return _any_columns()

        def decide(t: Table) -> Outcome:
            names = set(_names(t, column_set))
            both = {"unexpected": sorted(names - set(column_set)), "missing": sorted(set(column_set) - names)}
            wrong = {kind: columns for kind, columns in both.items() if columns}
            result: dict[str, Any] = {"observed_value": sorted(names)}
            if wrong:
                result["details"] = {"mismatched": wrong}
            finding = " ".join(f"{kind.title()}: {show(columns)}." for kind, columns in wrong.items())
            return Outcome(not (wrong if exact_match else both["missing"]), finding or "They match.", result)

        return Whole(
            f"The columns must {'be' if exact_match else 'include'} {show(column_set)}", decide, reads=_SCHEMA
        )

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
    """The table's columns, each under the name that the user gave: the source's name or the loaded one."""
    return [
        c.source_name if c.source_name and c.source_name in given else c.name
        for c in table.target.schema.columns
    ]


def _any_columns() -> Whole:
    def decide(t: Table) -> Outcome:
        return Outcome(True, f"They are {show(_names(t, ()))}.", {"observed_value": _names(t, ())})

    return Whole("The table may have any columns", decide, reads=_SCHEMA)


def _column_count(bounds: Bounds) -> Whole:
    def decide(t: Table) -> Outcome:
        count = len(t.target.schema.columns)
        return Outcome(bounds.contain(count), f"It is {count}.", {"observed_value": count})

    return Whole(f"The number of columns must be {bounds}", decide, reads=_SCHEMA)


def _typed(name: str, types: Sequence[str] | None) -> Whole:
    if types == []:
        raise ConfigError("give at least one type.")

    def decide(t: Table) -> Outcome:
        column = t.target.schema.column(name)
        origin = f", from {column.source_type}" if column.source_type not in ("", column.type) else ""
        success = types is None or any(has_type(column, type_) for type_ in types)
        return Outcome(success, f"It is {column.type}{origin}.", {"observed_value": column.type})

    return Whole(f"The type of {name} must be {' or '.join(types or ['anything'])}", decide, reads=_SCHEMA)


def has_type(column: Column, name: str) -> bool:
    """Whether the source, DuckDB or Python calls the column's type by this name.

    A name with a size, such as VARCHAR(20), must match the size too.
    """
    if kind_of(column.type) in (_PYTHON.get(name), "null"):  # a column of nothing but nulls fits any type
        return True
    own = "LIST" if column.type.endswith("]") else re.sub(r"\(.*|_[NM]?S$", "", column.type)
    own = own.replace("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ")
    known = {own, column.type, column.source_type, *_ALIASES.get(own, "").split()}
    known.add(re.sub(r"\(.*?\)| (COLLATE|CHARACTER SET) .*", "", column.source_type))
    if own == "DECIMAL":
        known.add(column.type.replace("DECIMAL", "NUMERIC"))
    return _squeezed(re.sub(r"\[[mun]?s(, .*)?\]$", "", name)) in set(map(_squeezed, known)) - {""}


def _squeezed(name: str) -> str:
    return name.replace(" ", "").lower()

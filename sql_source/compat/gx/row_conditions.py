"""`Column("total") > 0` and its kin. Each builds the JSON tree that a `row_condition` takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from sql_source.core.errors import ConfigError


class GxCondition(dict[str, Any]):
    def __and__(self, other: GxCondition) -> GxCondition:
        return AndCondition([self, other])

    def __or__(self, other: GxCondition) -> GxCondition:  # type: ignore[override]
        return OrCondition([self, other])

    __ior__ = __or__  # type: ignore[assignment]  # a dict would merge the two


class AndCondition(GxCondition):
    def __init__(self, conditions: Iterable[GxCondition]) -> None:
        super().__init__(type="and", conditions=_flattened("and", conditions))


class OrCondition(GxCondition):
    def __init__(self, conditions: Iterable[GxCondition]) -> None:
        super().__init__(type="or", conditions=_flattened("or", conditions))


class NullityCondition(GxCondition):
    def __init__(self, column: GxColumn, is_null: bool) -> None:
        super().__init__(type="nullity", column={"name": column.name}, is_null=is_null)


class ComparisonCondition(GxCondition):
    def __init__(self, column: GxColumn, operator: str, parameter: Any) -> None:
        if parameter is None:
            raise ConfigError(f"{column.name} cannot be compared with None. Use is_null() or is_not_null().")
        super().__init__(
            type="comparison", column={"name": column.name}, operator=operator, parameter=parameter
        )


class ColumnComparisonCondition(GxCondition):
    def __init__(self, column: GxColumn, operator: str, other_column: GxColumn) -> None:
        columns = {"column": {"name": column.name}, "other_column": {"name": other_column.name}}
        super().__init__(type="column_comparison", operator=operator, **columns)


class GxColumn:
    def __init__(self, name: str) -> None:
        self.name = name

    def __eq__(self, other: Any) -> GxCondition:  # type: ignore[override]
        return self._compared("==", other)

    def __ne__(self, other: Any) -> GxCondition:  # type: ignore[override]
        return self._compared("!=", other)

    def __lt__(self, other: Any) -> GxCondition:
        return self._compared("<", other)

    def __le__(self, other: Any) -> GxCondition:
        return self._compared("<=", other)

    def __gt__(self, other: Any) -> GxCondition:
        return self._compared(">", other)

    def __ge__(self, other: Any) -> GxCondition:
        return self._compared(">=", other)

    def is_in(self, values: Iterable[Any]) -> GxCondition:
        return self._compared("IN", _listed(values))

    def is_not_in(self, values: Iterable[Any]) -> GxCondition:
        return self._compared("NOT_IN", _listed(values))

    def is_null(self) -> GxCondition:
        return NullityCondition(self, True)

    def is_not_null(self) -> GxCondition:
        return NullityCondition(self, False)

    def _compared(self, operator: str, other: Any) -> GxCondition:
        if isinstance(other, GxColumn):
            return ColumnComparisonCondition(self, operator, other)
        return ComparisonCondition(self, operator, other)


def as_in_sql(condition: Any) -> Any:
    """The condition with SQL's meaning of `!=` and `NOT_IN`, which in pandas are true of a missing value."""
    match condition:
        case {"type": "and" | "or", "conditions": parts}:
            return {**condition, "conditions": list(map(as_in_sql, parts))}
        case {"type": "comparison", "operator": "!=" | "NOT_IN", "column": {"name": name}}:
            return AndCondition([GxColumn(name).is_not_null(), condition])
        case str() if found := re.fullmatch(
            r"""\s*(col\("[^"]+"\))\s*!=\s*("[^"]*"|[\w.+-]+)\s*""", condition
        ):
            return f"{found[1]}.notnull() & {condition}"
    return condition


def _flattened(word: str, conditions: Iterable[GxCondition]) -> list[GxCondition]:
    """So that a long chain of `&` or `|` is not a deep tree."""
    return [part for each in conditions for part in (each["conditions"] if each["type"] == word else [each])]


def _listed(values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | GxColumn):
        raise ConfigError("is_in and is_not_in take a list of values.")
    return list(values)

"""Find the type for a column whose declaration does not say what holds its values.

Examples are a NUMERIC with no precision, an array of unstated depth, and any SQLite column. The whole
selection is measured, so the type never depends on where a chunk happens to end.
"""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import types

_EXACT_IN_A_DOUBLE = 2**53
_EXPONENT = r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}$"

# Kinds that are not types: they mark whole numbers that the type in their name cannot hold.
BEYOND_DOUBLE, BEYOND_BIGINT = "beyond DOUBLE", "beyond BIGINT"
_NUMBERS = frozenset({"BIGINT", "DOUBLE", "DECIMAL", BEYOND_DOUBLE, BEYOND_BIGINT})
_OTHERS: dict[Any, str] = {
    bool: "BOOLEAN",
    bytes | bytearray | memoryview: "BLOB",
    dt.date: "DATE",
    dt.timedelta: "INTERVAL",
    dict | list | tuple: "JSON",
}


class TooNarrow(Exception):
    """A value needs a wider type than the read began with. Measure the selection, and read it again."""


@dataclass(frozen=True)
class ColumnStatistics:
    """What has been seen in a column. `|` merges two, across chunks and from run to run."""

    kinds: frozenset[str] = frozenset()  # DuckDB types; "DECIMAL" has the digits below
    whole: int = 0
    scale: int = 0
    # The unit of numbers that stand for times. The first one found stays, so that no value changes later.
    unit: str = field(default="", kw_only=True)

    def __or__(self, other: ColumnStatistics) -> ColumnStatistics:
        whole, scale = max(self.whole, other.whole), max(self.scale, other.scale)
        return ColumnStatistics(self.kinds | other.kinds, whole, scale, unit=self.unit or other.unit)

    def exact_type(self, whole: int = 0, scale: int = 0) -> str:
        """A decimal with room to grow, or text when 38 digits are too few."""
        scale = max(scale, self.scale)
        fits = max(whole, self.whole) + scale <= types.MAX_DIGITS
        return types.decimal(types.MAX_DIGITS - scale, scale) if fits else "VARCHAR"

    def number_type(self) -> str:
        if self.kinds & {"DECIMAL", BEYOND_BIGINT} or self.kinds >= {"DOUBLE", BEYOND_DOUBLE}:
            return self.exact_type()
        return "DOUBLE" if "DOUBLE" in self.kinds else "BIGINT"

    def any_type(self) -> str:
        """The type for a column that may hold anything."""
        numbers = self.kinds & _NUMBERS
        found = [*sorted(self.kinds - numbers), *([self.number_type()] if numbers else [])] or ["VARCHAR"]
        if set(found) == {"DATE", "TIMESTAMP"}:
            return "TIMESTAMP"
        return found[0] if len(found) == 1 else "BLOB" if "BLOB" in found else "VARCHAR"


def of_values(values: Sequence[Any]) -> ColumnStatistics:
    """Collect statistics on Python values."""
    statistics = ColumnStatistics()
    for kind in set(map(type, values)) - {type(None)}:
        statistics |= _of_alike([value for value in values if type(value) is kind])
    return statistics


def without_exponents(text: pa.Array) -> pa.Array:
    """Numerals such as 1e-07, written out in full. Other text stays as it is."""
    if not pc.any(pc.match_substring_regex(text, _EXPONENT)).as_py():
        return text
    has_exponent = re.compile(_EXPONENT, re.ASCII).fullmatch
    return pa.array(f"{Decimal(v):f}" if v and has_exponent(v) else v for v in text.to_pylist())


def _of_alike(values: list[Any]) -> ColumnStatistics:
    match values[0]:
        case int() if not isinstance(values[0], bool):
            return _of_integers(min(values), max(values))
        case float():
            return _of_numerals("DOUBLE", pa.array(values, pa.float64()).cast(pa.string()))
        case Decimal():
            return _of_numerals("DECIMAL", pa.array(map(str, values), pa.string()))
        case dt.datetime():
            return ColumnStatistics(
                frozenset(types.TIMESTAMPTZ if value.tzinfo else "TIMESTAMP" for value in values)
            )
        case dt.time():
            return ColumnStatistics(frozenset("VARCHAR" if value.tzinfo else "TIME" for value in values))
    known = (type_ for family, type_ in _OTHERS.items() if isinstance(values[0], family))
    return ColumnStatistics(frozenset([next(known, "VARCHAR")]))


def _of_integers(low: int, high: int) -> ColumnStatistics:
    largest = max(-low, high)
    kinds = {
        "BIGINT": True,
        BEYOND_DOUBLE: largest > _EXACT_IN_A_DOUBLE,
        BEYOND_BIGINT: low < -(2**63) or high >= 2**63,
    }
    return ColumnStatistics(frozenset(kind for kind, is_seen in kinds.items() if is_seen), len(str(largest)))


def _of_numerals(kind: str, text: pa.Array) -> ColumnStatistics:
    """Collect statistics on numbers written as text. Words such as NaN have no digits."""
    parts = pc.extract_regex(without_exponents(text), r"^-?0*(?P<whole>\d*)\.?(?P<scale>\d*?)0*$")
    whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts.flatten())
    return ColumnStatistics(frozenset([kind]), whole, scale)

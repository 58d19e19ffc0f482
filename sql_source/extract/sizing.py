"""Find the type for a column whose declaration does not say what holds its values.

Such are a NUMERIC with no precision, an array of unstated depth, and any SQLite column. The whole selection
is measured, so the type never depends on where a chunk happens to end.
"""

from __future__ import annotations

import datetime as dt
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import types

_EXACT_IN_A_DOUBLE = 2**53


class TooNarrow(Exception):
    """A value needs a wider type than the read began with. Measure the selection, and read it again."""


@dataclass(frozen=True)
class Extent:
    """What has been seen in a column. Extents add up, so it grows chunk by chunk and from run to run."""

    kinds: frozenset[str] = frozenset()  # DuckDB types; "DECIMAL" has the digits below
    whole: int = 0
    scale: int = 0

    def __or__(self, other: Extent) -> Extent:
        return Extent(self.kinds | other.kinds, max(self.whole, other.whole), max(self.scale, other.scale))

    def exact_type(self, whole: int = 0, scale: int = 0) -> str:
        """A decimal with room to grow, or text when 38 digits are too few."""
        scale = max(scale, self.scale)
        fits = max(whole, self.whole) + scale <= types.MAX_DIGITS
        return types.decimal(types.MAX_DIGITS - scale, scale) if fits else "VARCHAR"

    def number_type(self) -> str:
        if "DECIMAL" in self.kinds or {"DOUBLE", "HUGEINT"} <= self.kinds:
            return self.exact_type()
        if "DOUBLE" in self.kinds:
            return "DOUBLE"
        return "BIGINT" if "UHUGEINT" not in self.kinds else self.exact_type()

    def any_type(self) -> str:
        """The type for a column that may hold anything."""
        numbers = self.kinds & {"BIGINT", "HUGEINT", "UHUGEINT", "DOUBLE", "DECIMAL"}
        found = [*sorted(self.kinds - numbers), *([self.number_type()] if numbers else [])] or ["VARCHAR"]
        if set(found) == {"DATE", "TIMESTAMP"}:
            return "TIMESTAMP"
        return found[0] if len(found) == 1 else "BLOB" if "BLOB" in found else "VARCHAR"


def of_numerals(text: pa.Array) -> Extent:
    """The digits in plain decimal numerals. Words such as NaN have none."""
    parts = pc.extract_regex(text, r"^-?0*(?P<whole>\d*)\.?(?P<scale>\d*?)0*$")
    whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts.flatten())
    return Extent(frozenset(["DECIMAL"]), whole, scale)


def of_values(values: Sequence[Any]) -> Extent:
    """The extent of Python values."""
    extent = Extent()
    classes = set(map(type, values)) - {type(None)}
    for kind in classes:
        alike = [value for value in values if type(value) is kind]
        if issubclass(kind, int) and kind is not bool:
            low, high = min(alike), max(alike)
            largest = max(-low, high)
            kinds = {"BIGINT", "HUGEINT"} if largest > _EXACT_IN_A_DOUBLE else {"BIGINT"}
            if low < -(2**63) or high >= 2**63:
                kinds.add("UHUGEINT")
            extent |= Extent(frozenset(kinds), len(str(largest)))
        elif issubclass(kind, float | Decimal):
            numerals = [
                f"{Decimal(str(v)):f}" for v in set(alike) if isinstance(v, Decimal) or math.isfinite(v)
            ]
            size = of_numerals(pa.array(numerals, pa.string()))
            extent |= Extent(
                frozenset(["DOUBLE" if issubclass(kind, float) else "DECIMAL"]), size.whole, size.scale
            )
        elif issubclass(kind, dt.datetime):
            extent |= Extent(frozenset(types.TIMESTAMPTZ if v.tzinfo else "TIMESTAMP" for v in alike))
        else:
            extent |= Extent(
                frozenset([next((t for k, t in _OTHERS.items() if issubclass(kind, k)), "VARCHAR")])
            )
    return extent


_OTHERS: dict[Any, str] = {
    bool: "BOOLEAN",
    bytes | bytearray | memoryview: "BLOB",
    dt.date: "DATE",
    dt.time: "TIME",
    dt.timedelta: "INTERVAL",
    dict | list | tuple: "JSON",
}

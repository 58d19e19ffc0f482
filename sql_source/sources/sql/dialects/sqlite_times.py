"""SQLite has no type for times. It documents ISO text, Julian days and Unix time.

A number alone does not tell its unit: 63,072,000,000 is 1972 in milliseconds and 3968 in seconds. So a
column's numbers settle on one unit together, and it is kept from run to run.
"""

from __future__ import annotations

import datetime as dt
import math
import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import types
from sql_source.sources.sql.dialects.base import Comparison
from sql_source.sources.sql.selection import Expression, bound
from sql_source.sources.values import fit

FUNCTION = "sql_source_microseconds"

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_INFINITY = 2**63 - 1  # to DuckDB
_EPOCH = dt.datetime(1970, 1, 1)
_TICKS = {"DATE": _DAY, "TIMESTAMP": 1000, types.TIMESTAMPTZ: 1000, "TIMESTAMP_NS": 1}
_ISO = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)(?:[ Tt](\d\d)(?::(\d\d)(?::(\d\d)(?:\.(\d{1,9})0*)?)?)?)?"
    r" ?(?:[Zz]|UTC|([-+])(\d\d):?(\d\d)?)?",
    re.ASCII,
)
# Such a number may be a date without its dashes, or Unix time. We do not guess.
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?")
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_YEARS = range(-62_135_596_800 * _SECOND, 253_402_300_800 * _SECOND)  # 1 to 9999, in nanoseconds
_LAST_DAY = range(253_402_214_400, 253_402_300_800)  # 9999-12-31, a usual "never", or 1978 in milliseconds
_RECENT = range(10**9 * _SECOND, 2**31 * _SECOND)  # 2001 to 2038


class _Unit(NamedTuple):
    nanoseconds: int
    # Numbers of a size from `low` up to `high` suggest this unit. In Unix time, they span 1973 to 2286.
    low: int
    high: int
    origin: Decimal = Decimal(0)  # its value in 1970

    def suits(self, number: Decimal) -> bool:
        return self.low <= (number if self.origin else abs(number)) < self.high

    def instant(self, number: Decimal) -> int:
        # A float has more digits than its clock had: SQLite's Julian days count milliseconds.
        places = -6 if self.origin else 0 if number == int(number) else -3
        return round(round(Fraction(number - self.origin) * self.nanoseconds, places))

    def is_recent(self, number: Decimal) -> bool:
        return self.suits(number) and self.instant(number) in _RECENT


_UNITS = {  # by the names that a table's state keeps
    "julian": _Unit(_DAY, 2_300_000, 2_600_000, Decimal("2440587.5")),
    "s": _Unit(_SECOND, 10**8, 10**10),
    "ms": _Unit(10**6, 10**11, 10**13),
    "us": _Unit(10**3, 10**14, 10**16),
    "ns": _Unit(1, 10**17, 2**63 - 1),
}


def unit_of(values: Iterable[Any]) -> str:
    """The unit that makes the most of a column's numbers likely times, or "" if that is unclear."""
    numbers = {number for number in map(_number, values) if number and int(number) not in _LAST_DAY}
    suited = {name: list(filter(unit.suits, numbers)) for name, unit in _UNITS.items()}

    def support(name: str) -> tuple[int, int]:
        return sum(map(_UNITS[name].is_recent, suited[name])), len(suited[name])

    best = max(reversed(_UNITS), key=support)  # in a tie the finer unit wins, as it holds both
    strays = numbers.difference(*suited.values())
    too_large = sum(abs(number) >= _UNITS[best].high for number in strays)
    return best if suited[best] and len(suited[best]) >= too_large else ""


def nanoseconds(value: Any, unit: str = "") -> int | None:
    """Parse a value as nanoseconds from 1970 in UTC. With no unit, a number must suggest its own."""
    if isinstance(value, str) and (iso := _ISO.fullmatch(value)):
        *fields, fraction, sign, hours, minutes = iso.groups("0")
        with suppress(ValueError):
            seconds = (dt.datetime(*map(int, fields)) - _EPOCH) // dt.timedelta(seconds=1)  # type: ignore[arg-type]
            offset = (int(hours) * 60 + int(minutes)) * (-60 if sign == "-" else 60)
            return (seconds - offset) * _SECOND + int(fraction.ljust(9, "0"))
    if (number := _number(value)) is None:
        return None
    suggested = next((name for name, each in _UNITS.items() if each.suits(number)), "")
    if not (unit := unit or suggested):
        return None if number else 0  # zero is 1970 in every unit of Unix time
    if suggested not in ("", unit) and _UNITS[suggested].is_recent(number):
        return None  # it may as well come from a program that writes another unit
    instant = _UNITS[unit].instant(number)
    return instant if instant in _YEARS else None


def microseconds(value: Any, unit: str) -> int | None:
    instant = nanoseconds(value, unit)
    return None if instant is None else instant // 1000


def date_part(value: Any, unit: str, part: str) -> int | None:
    with suppress(TypeError, OverflowError):
        moment = _EPOCH + dt.timedelta(microseconds=microseconds(value, unit))  # type: ignore[arg-type]
        return int(getattr(moment.isocalendar() if part == "week" else moment, part))
    return None


def narrowest_type(value: Any, unit: str) -> str:
    instant = nanoseconds(value, unit) or 0
    return next(type_ for type_, tick in _TICKS.items() if instant % tick == 0)


def convert(text: pa.Array, type_: str, unit: str) -> pa.Array:
    """Convert a column's texts to times.

    While the column has no unit, its numbers become NULL, which makes the reader measure it.
    """
    target, tick = types.to_arrow(type_), _TICKS[type_]
    if type_ != "TIMESTAMP_NS" or fit.within_nanoseconds(text):
        # Arrow is quick, but only on a column that is all with offsets or all without.
        zones = [] if type_ == "DATE" else [pa.timestamp(target.unit, zone) for zone in (None, "UTC")]
        for parsed_type in zones or [target]:
            with suppress(pa.ArrowInvalid):
                return fit.without_year_zero(text.cast(parsed_type).cast(target), text)
    if unit and (ticks := _whole_ticks(text, _UNITS[unit], tick)) is not None:
        return ticks.cast(target)
    instants = (nanoseconds(each, unit) if unit or not _number(each) else None for each in text.to_pylist())
    counts = [None if n is None or n % tick or abs(n // tick) >= _INFINITY else n // tick for n in instants]
    return pa.array(counts, pa.int32() if type_ == "DATE" else pa.int64()).cast(target)


def _whole_ticks(text: pa.Array, unit: _Unit, tick: int) -> pa.Array | None:
    """The quick way for the usual Unix times: whole numbers that all suggest their column's unit."""
    if unit.origin or unit.nanoseconds % tick:
        return None
    numbers = fit.fit(text, "BIGINT")
    low, high = pc.min_max(numbers).as_py().values()
    factor = unit.nanoseconds // tick
    is_usual = numbers.null_count == text.null_count and unit.low <= (low or 0) and high < unit.high
    return pc.multiply(numbers, factor) if is_usual and high * factor < _INFINITY else None


def _number(value: Any) -> Decimal | None:
    text = value if isinstance(value, str) else repr(value)
    return Decimal(text) if _NUMBER.fullmatch(text) and not _COMPACT.fullmatch(text) else None


def is_no_time(column: Expression, unit: str) -> Expression:
    """A condition for values that are no time, as ranges that an index serves.

    Other text that is no time sorts after recent times.
    """
    ranges: list[Expression] = [(column >= bound("")) & (column < bound("1970-"))]
    known = _UNITS.get(unit)
    for low, high in [(-math.inf, known.low), (known.high, math.inf)] if known else [(-math.inf, math.inf)]:
        ranges.append(column.between(bound(low), bound(high)))
    return sa.or_(*(each & call(FUNCTION, column, unit).is_(None) for each in ranges))


def condition(column: Expression, unit: str, compare: Comparison, value: dt.date) -> Expression:
    """Compare instants, in ranges that an index serves. Only text within two days of the bound is parsed."""
    instant = nanoseconds(value.isoformat())
    assert instant is not None
    exact = compare(call(FUNCTION, column, unit), instant // 1000)
    before, after = (
        bound(dt.date.fromordinal(max(1, min(value.toordinal() + days, dt.date.max.toordinal()))).isoformat())
        for days in (-1, 2)
    )
    # Text bounds that read as numbers would be converted by the column's affinity, and "" does not.
    if compare in (operator.ge, operator.gt):
        ranges: list[Expression] = [(column >= before) & ((column >= after) | exact)]
        known = _UNITS.get(unit)
        start = _lowest_number(instant, known) if known else -math.inf
        ranges.append(column.between(bound(start), bound(math.inf)) & exact)
        return sa.or_(*ranges)
    is_text = column >= bound("")
    return sa.and_(column < after, (is_text & (column < before)) | exact)


def _lowest_number(instant: int, unit: _Unit) -> int:
    """A number that is a little before an instant, and that SQLite's integers can hold."""
    return max(-(2**63), min(int(instant // unit.nanoseconds + unit.origin) - 1, _INFINITY))


def call(function: str, column: Expression, *arguments: str) -> Expression:
    """Call one of our functions on a time. Python would fail on invalid UTF-8, so only ASCII gets there."""
    result = getattr(sa.func, function)(column, *map(bound, arguments))
    return sa.case((column.op("NOT GLOB")(bound("*[^ -~]*")), result))

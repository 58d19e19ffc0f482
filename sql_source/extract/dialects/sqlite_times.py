"""SQLite has no type for times. It documents ISO text, Julian days and Unix time, and columns mix them."""

from __future__ import annotations

import datetime as dt
import operator
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import types
from sql_source.extract import fit
from sql_source.extract.dialects.base import Comparison
from sql_source.extract.selection import Expression, bound

FUNCTION = "sql_source_microseconds"

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_INFINITY = 2**63 - 1  # to DuckDB
_EPOCH = dt.datetime(1970, 1, 1)
_UNITS = {"DATE": _DAY, "TIMESTAMP": 1000, types.TIMESTAMPTZ: 1000, "TIMESTAMP_NS": 1}
_ISO = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)(?:[ Tt](\d\d)(?::(\d\d)(?::(\d\d)(?:\.(\d{1,9})0*)?)?)?)?"
    r" ?(?:[Zz]|UTC|([-+])(\d\d):?(\d\d)?)?",
    re.ASCII,
)
# Such a number may be a date without its dashes, or Unix time. We do not guess.
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?")
# A number's size tells its unit: (from, up to, nanoseconds in the unit, its value in 1970).
_JULIAN = (1_721_425, 5_373_485, _DAY, Decimal("2440587.5"))
_SCALES = (
    _JULIAN,
    (-(10**11), 10**11, _SECOND, 0),
    (-(10**14), 10**14, 10**6, 0),
    (-(10**17), 10**17, 10**3, 0),
    (-(2**63), 2**63, 1, 0),
)


def nanoseconds(value: Any) -> int | None:
    """The instant that a value spells, counted from 1970 in UTC."""
    text = value if isinstance(value, str) else repr(value)
    if iso := _ISO.fullmatch(text):
        *fields, fraction, sign, hours, minutes = iso.groups("0")
        with suppress(ValueError):
            seconds = (dt.datetime(*map(int, fields)) - _EPOCH) // dt.timedelta(seconds=1)  # type: ignore[arg-type]
            offset = (int(hours) * 60 + int(minutes)) * (-60 if sign == "-" else 60)
            return (seconds - offset) * _SECOND + int(fraction.ljust(9, "0"))
    elif re.fullmatch(r"-?\d+(\.\d+)?", text, re.ASCII) and not _COMPACT.fullmatch(text):
        number = Decimal(text)
        for scale in _SCALES:
            low, high, unit, origin = scale
            if low <= number < high:
                # A float has more digits than its clock had: SQLite's Julian days count milliseconds.
                places = -6 if scale is _JULIAN else -3 if "." in text else 0
                return int(round((number - origin) * unit, places))
    return None


def microseconds(value: Any) -> int | None:
    instant = nanoseconds(value)
    return None if instant is None else instant // 1000


def date_part(part: str, value: Any) -> int | None:
    with suppress(TypeError, OverflowError):
        moment = _EPOCH + dt.timedelta(microseconds=microseconds(value))  # type: ignore[arg-type]
        return int(getattr(moment.isocalendar() if part == "week" else moment, part))
    return None


def narrowest_type(value: Any) -> str:
    instant = nanoseconds(value) or 0
    return next(type_ for type_, unit in _UNITS.items() if instant % unit == 0)


def convert(text: pa.Array, type_: str) -> pa.Array:
    target = types.to_arrow(type_)
    if type_ != "TIMESTAMP_NS" or fit.within_nanoseconds(text):
        # Arrow is quick, but only on a column that is all with offsets or all without.
        zones = [] if type_ == "DATE" else [pa.timestamp(target.unit, zone) for zone in (None, "UTC")]
        for spelled_as in zones or [target]:
            with suppress(pa.ArrowInvalid):
                return fit.without_year_zero(text.cast(spelled_as).cast(target), text)
    unit = _UNITS[type_]
    instants = map(nanoseconds, text.to_pylist())
    counts = [None if n is None or n % unit or abs(n // unit) >= _INFINITY else n // unit for n in instants]
    return pa.array(counts, pa.int32() if type_ == "DATE" else pa.int64()).cast(target)


def is_no_time(column: Expression) -> Expression:
    """Text that spells no time, and sorts before recent ones. The rest of it sorts after them."""
    is_unreadable: Expression = getattr(sa.func, FUNCTION)(column).is_(None)
    return (column >= bound("")) & (column < bound("1970-")) & is_unreadable


def condition(column: Expression, compare: Comparison, value: dt.date) -> Expression:
    """Compare instants, in ranges that an index serves. Only text within two days of the bound is parsed."""
    instant = nanoseconds(value.isoformat())
    assert instant is not None
    exact = compare(getattr(sa.func, FUNCTION)(column), instant // 1000)
    before, after = (
        bound(dt.date.fromordinal(max(1, min(value.toordinal() + days, dt.date.max.toordinal()))).isoformat())
        for days in (-1, 2)
    )
    # Text bounds that read as numbers would be converted by the column's affinity, and "" does not.
    if compare in (operator.ge, operator.gt):
        ranges = [(column >= before) & ((column >= after) | exact)]
        for low, high, unit, origin in _SCALES:
            start = max(low, int(instant // unit + origin) - 1)
            ranges += [column.between(bound(start), bound(high - 1)) & exact] if start < high else []
        return sa.or_(*ranges)
    is_text = column >= bound("")
    return sa.and_(column < after, (is_text & (column < before)) | exact)

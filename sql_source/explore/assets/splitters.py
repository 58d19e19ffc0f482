"""Split a selection into batches that hold each row once. A splitter only names the keys to group by."""

from __future__ import annotations

import datetime as dt
import enum
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from dateutil.relativedelta import relativedelta

from sql_source.core import types
from sql_source.explore.assets.keys import CLOCK, SourceField
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.selection import Expression, Selection, bound, raw

Fields = Callable[[str], SourceField]

# The `strftime` codes that need each part of a time.
_CODES = {
    "year": "YyCGgaAuwjUWVFDxcs",
    "month": "mbBhGgaAuwjUWVFDxcs",
    "day": "deGgaAuwjUWVFDxcs",
    "hour": "HIklpTRrXcs",
    "minute": "MTRrXcs",
    "second": "STrXcs",
}


class DatePart(str, enum.Enum):
    YEAR = "year"
    MONTH = "month"
    WEEK = "week"
    DAY = "day"
    HOUR = "hour"
    MINUTE = "minute"
    SECOND = "second"


@dataclass(frozen=True)
class Key:
    """One batch identifier. The source computes `sql`, and `identify` maps its value to a batch."""

    name: str
    sql: Expression
    identify: Callable[[Any], Any] = int
    time: SourceField | None = None  # the column, if this is a part of its time


def whole_table(field: Fields) -> list[Key]:
    return []


def column_value(field: Fields, column_name: str) -> list[Key]:
    column = field(column_name)
    plain = column.column.type in types.INTEGERS  # compared without a cast, so an index applies
    return [Key(column_name, column.sql if plain else column.verbatim, column.value_of)]


def multi_column_values(field: Fields, column_names: Sequence[str]) -> list[Key]:
    return [key for name in column_names for key in column_value(field, name)]


def date_parts(field: Fields, column_name: str, date_parts: Sequence[str]) -> list[Key]:
    column = field(column_name)
    return [Key(part, column.date_part(part), time=column) for part in date_parts]


def year(field: Fields, column_name: str) -> list[Key]:
    return date_parts(field, column_name, CLOCK[:1])


def year_and_month(field: Fields, column_name: str) -> list[Key]:
    return date_parts(field, column_name, CLOCK[:2])


def year_and_month_and_day(field: Fields, column_name: str) -> list[Key]:
    return date_parts(field, column_name, CLOCK[:3])


def converted_datetime(field: Fields, column_name: str, date_format_string: str = "%Y-%m-%d") -> list[Key]:
    """Databases share no format codes, so the source gives the parts and Python formats them."""
    codes = set(re.findall("%-?(.)", date_format_string))
    parts = [part for part in CLOCK if codes & set(_CODES[part])] or ["year"]

    def formatted(stamp: int) -> str:
        found: dict[str, Any] = {"year": 2000, "month": 1, "day": 1}
        for part in reversed(parts):
            stamp, found[part] = divmod(int(stamp), 10_000 if part == "year" else 100)
        return dt.datetime(**found).strftime(date_format_string)

    return [Key("datetime", field(column_name).stamp(parts), formatted)]


def divided_integer(field: Fields, column_name: str, divisor: int) -> list[Key]:
    """Databases divide differently, so the source gives a number from each range and Python divides."""
    number = field(column_name).whole_number()
    rest = number % divisor
    inside = sa.case((rest < 0, number - rest - 1), else_=number - rest)
    return [Key("quotient", inside, lambda value: int(value) // divisor)]


def mod_integer(field: Fields, column_name: str, mod: int) -> list[Key]:
    return [Key("remainder", field(column_name).whole_number() % mod, lambda value: int(value) % mod)]


def hashed_column(field: Fields, column_name: str, hash_digits: int) -> list[Key]:
    return [Key("hash", field(column_name).hash(hash_digits), str)]


SPLITTERS: dict[str, Callable[..., list[Key]]] = {
    splitter.__name__: splitter
    for splitter in (
        whole_table,
        column_value,
        multi_column_values,
        date_parts,
        year,
        year_and_month,
        year_and_month_and_day,
        converted_datetime,
        divided_integer,
        mod_integer,
        hashed_column,
    )
}


def split(
    database: Database, selection: Selection, keys: Sequence[Key]
) -> Iterator[tuple[dict[str, Any], Selection]]:
    """Each batch's identifiers and rows. It costs one scan in the source."""
    if not keys:
        yield {}, selection
        return
    query = selection.select(*(raw(key.sql).label(None) for key in keys)).distinct()
    with database.connect(f"split {selection.schema.name}") as connection:
        rows = connection.execute(query).all()
    batches: dict[str, tuple[dict[str, Any], list[Any]]] = {}
    for row in rows:
        found = {key.name: None if v is None else key.identify(v) for key, v in zip(keys, row, strict=True)}
        batches.setdefault(repr(found), (found, []))[1].append(row)
    for identifiers, members in batches.values():
        matches = map(_matches, keys, zip(*members, strict=True))
        yield identifiers, selection.where(*_period(keys[0].time, identifiers), *matches)


def _matches(key: Key, values: Sequence[Any]) -> Expression:
    return key.sql.is_(None) if None in values else raw(key.sql).in_(list(map(bound, dict.fromkeys(values))))


def _period(time: SourceField | None, identifiers: dict[str, Any]) -> list[Expression]:
    """The range of times around a batch, which spares the source a scan if the column has an index."""
    year, month = identifiers.get("year"), identifiers.get("month")
    if not (time and time.column.type in types.MOMENTS and year and 1 < year < 9999):
        return []
    day = month and identifiers.get("day")
    start = dt.datetime(year, month or 1, day or 1)
    end = start + (relativedelta(days=1) if day else relativedelta(months=1 if month else 12))
    return [time.compare(operator.ge, start), time.compare(operator.lt, end)]

"""Compare a column with the user's values exactly, where DuckDB's implicit casts would round or guess."""

from __future__ import annotations

import datetime as dt
import decimal
import functools
import operator
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from sql_source.core import types
from sql_source.core.duck import literal, quote
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column

Kind = Literal["integer", "decimal", "float", "boolean", "text", "time", "null", "other"]

NUMBERS = ("integer", "decimal", "float")

_EXACT = ("integer", "decimal", "boolean")
_FEW_VALUES = 16  # DuckDB tries a list of constants one by one, so a longer one becomes a join
_WIDE = decimal.Context(prec=400)  # holds any double in full
OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


@functools.lru_cache(256)
def kind_of(type_: str) -> Kind:
    name = type_.split("(")[0].strip('"')
    if type_.endswith("]"):
        return "other"
    if name.endswith(("INT", "INTEGER")):
        return "integer"
    if name == "DATE" or name.startswith("TIMESTAMP"):
        return "time"
    if name in ("VARCHAR", "ENUM", "UUID", "JSON"):
        return "text"
    kinds: dict[str, Kind] = {
        "DECIMAL": "decimal",
        "FLOAT": "float",
        "DOUBLE": "float",
        "BOOLEAN": "boolean",
        "NULL": "null",
    }
    return kinds.get(name, "other")


def unpadded(relation: str, columns: Iterable[Column]) -> str:
    """A relation with these columns, in which those of char(n) have lost their padding."""
    trimmed = [f"{Field.of(column)} AS {quote(column.name)}" for column in columns if column.is_padded]
    return f"(SELECT * REPLACE ({', '.join(trimmed)}) FROM {relation})" if trimmed else relation


def exact(value: Any) -> Decimal:
    """A number as it was written: 19.99, and not the double nearest to it."""
    if isinstance(value, int | Decimal):
        return Decimal(value)
    if isinstance(value, float | str):
        with suppress(decimal.InvalidOperation):
            return Decimal(str(value))
    raise ConfigError(f"{value!r} is not a number.")


def moment(value: Any) -> dt.datetime:
    """A date, a time or the text of one, in UTC. One without a zone is in UTC already."""
    if isinstance(value, str):
        value = _read_time(value)
    if not isinstance(value, dt.date):
        raise ConfigError(f"{value!r} is not a date or a time.")
    if not isinstance(value, dt.datetime):
        return dt.datetime(value.year, value.month, value.day)
    naive = dt.datetime.combine(value.date(), value.time())
    return naive - (value.utcoffset() or dt.timedelta())


class _Unclear(ConfigError):
    """A date that could mean several days."""


def _read_time(text: str) -> dt.datetime:
    with suppress(ValueError):
        return dt.datetime.fromisoformat(text)
    from dateutil.parser import parse

    # What the text leaves out would otherwise come from today, and so change from run to run.
    time: dt.datetime = parse(text, default=dt.datetime.min)
    day_first = time if re.match(r"\s*\d{4}", text) else parse(text, default=dt.datetime.min, dayfirst=True)
    if time.year == 1 or time != day_first:
        raise _Unclear(f"{text!r} could mean several days. Write it year first, as 2025-01-31.")
    return time


def _nanoseconds(value: Any) -> int:
    """Since 1970. Python's times stop at microseconds, but a text or a time from pandas may go on."""
    finer = re.search(r"\.\d{6}(\d{1,3})", str(value))
    micro = (moment(value) - dt.datetime(1970, 1, 1)) // dt.timedelta(microseconds=1)
    return micro * 1000 + int(finer[1].ljust(3, "0") if finer else 0)


def show(value: Any) -> str:
    """A value for a sentence, cut short if it is long."""
    if isinstance(value, list | tuple):
        more = f" and {len(value) - 10:,} more" if len(value) > 10 else ""
        return f"[{', '.join(map(show, value[:10]))}{more}]"
    text = repr(value[:80]) if isinstance(value, str | bytes) else "NULL" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


@dataclass(frozen=True)
class Field:
    """A column inside a check. It prints as SQL in which NaN is NULL and char(n) has no padding."""

    name: str
    sql: str
    type: str
    digits: str = ""  # for a NUMERIC too wide for DuckDB, which is kept as text: SQL for that text
    padded: bool = False  # spaces at the end mean nothing, here or in what it is compared with

    @classmethod
    @functools.lru_cache(1024)
    def of(cls, column: Column) -> Field:
        sql, kind = quote(column.name), kind_of(column.type)
        if column.type == "VARCHAR" and column.source_type.upper().startswith(("NUMERIC", "DECIMAL")):
            return cls(column.name, f"nullif(TRY_CAST({sql} AS DOUBLE), 'NaN')", "DOUBLE", digits=sql)
        if column.is_padded:
            return cls(column.name, f"rtrim({sql}, ' ')", column.type, padded=True)
        if kind == "float":
            sql = f"nullif({sql}, 'NaN'::{column.type})"
        return cls(column.name, "NULL::INTEGER" if kind == "null" else sql, column.type)

    def __str__(self) -> str:
        return self.sql

    @property
    def kind(self) -> Kind:
        return kind_of(self.type)

    @property
    def text(self) -> str:
        return self.digits or (self.sql if self.type == "VARCHAR" else f"{self}::VARCHAR")

    @property
    def identity(self) -> str:
        """SQL that tells every two different values apart."""
        return self.digits or self.sql

    @property
    def number(self) -> str:
        if self.kind not in (*NUMBERS, "boolean", "null"):
            raise ConfigError(f"{self.name} holds {self.type}, and this check needs numbers.")
        return f"{self}::INTEGER" if self.kind == "boolean" else self.sql

    def beside(self, other: Field) -> Field:
        """This column as it compares with another: without spaces at the end if that one is padded."""
        if other.padded and not self.padded and self.type == "VARCHAR":
            return Field(self.name, f"rtrim({self}, ' ')", self.type, padded=True)
        return self

    def coerce(self, value: Any) -> Any:
        """A value in the form in which Python compares it correctly with this column's values."""
        try:
            if self.kind in _EXACT:
                return exact(value)
            if self.kind == "float":
                number = float(exact(value))
                single = self.type == "FLOAT" and abs(number) < 3e38
                return struct.unpack("f", struct.pack("f", number))[0] if single else number
            if self.kind == "time":
                return moment(value)
            if self.kind == "text" and isinstance(value, int | float | Decimal | dt.date):
                raise TypeError
            if self.padded and isinstance(value, str):
                return value.rstrip(" ")
            if self.type == "TIME" and isinstance(value, str):
                return dt.time.fromisoformat(value)
            if self.type == "INTERVAL" and isinstance(value, int | float):
                return dt.timedelta(seconds=value)  # as a saved suite holds it
        except _Unclear:
            raise
        except (TypeError, ValueError):
            raise ConfigError(
                f"{self.name} holds {self.type}, which cannot be compared with {show(value)}."
            ) from None
        return str(value).lower() if self.type == "UUID" else value

    def compare(self, op: str, value: Any) -> str:
        """SQL for `column op value`, where op is one of < <= > >=."""
        if self.kind == "null":
            return "NULL"
        given, value = value, self.coerce(value)
        if self.type == "TIMESTAMP_NS":  # which holds neither every year nor only whole microseconds
            return f"epoch_ns({self}) {op} {literal(_nanoseconds(given))}"
        if isinstance(value, Decimal):
            step, limit = self._grid
            if value.copy_abs() <= limit:  # abs() would round to 28 digits
                value = value.quantize(
                    step, decimal.ROUND_CEILING if op in (">=", "<") else decimal.ROUND_FLOOR, _WIDE
                )
            if value.copy_abs() >= limit:
                return f"CASE WHEN {self} IS NOT NULL THEN {OPERATORS[op](0, value)} END"
        return f"{self._comparable} {op} {self._constant(value)}"

    def members(self, values: Iterable[Any]) -> list[Any]:
        """Those of the values that this column could hold, coerced. The text '1' is not the number 1."""
        found = []
        for value in values:
            if value is None or value != value or self.kind == "null":
                continue
            if isinstance(value, str) and self.kind in ("integer", "float", "boolean"):
                continue
            try:
                found.append(self.coerce(value))
            except _Unclear:
                raise
            except ConfigError:
                continue
        if self.kind in _EXACT:
            step, limit = self._grid
            return [v for v in found if v.copy_abs() < limit and v == v.quantize(step, context=_WIDE)]
        return found

    def is_in(self, values: Iterable[Any]) -> str:
        constants = [self._constant(value) for value in self.members(values)]
        if len(constants) > _FEW_VALUES:
            return f"{self._comparable} IN (SELECT unnest([{', '.join(constants)}]))"
        return f"{self._comparable} IN ({', '.join(constants)})" if constants else "false"

    def pair_is_in(self, other: Field, pairs: Iterable[Sequence[Any]]) -> str:
        """Like `is_in` for two columns, but None matches a missing value."""

        def constants(field: Field, value: Any) -> list[str]:
            return ["NULL"] if value is None else [field._constant(v) for v in field.members([value])]

        known = [(x, y) for a, b in pairs for x in constants(self, a) for y in constants(other, b)]
        left, right = self._comparable, other._comparable
        if len(known) > _FEW_VALUES:
            rows = ", ".join(f"({x}, {y})" for x, y in known)
            return f"[row({left}, {right})] IN (SELECT [row(x, y)] FROM (VALUES {rows}) pairs(x, y))"
        tests = [f"({left} IS NOT DISTINCT FROM {x} AND {right} IS NOT DISTINCT FROM {y})" for x, y in known]
        return " OR ".join(tests) or "false"

    def same_as(self, other: Field) -> str:
        """SQL that is true where both columns hold the same value, or both are missing."""
        families = {"number" if f.kind in (*NUMBERS, "boolean") else f.kind for f in (self, other)}
        if len(families) > 1:
            return f"({self} IS NULL AND {other} IS NULL)"
        return f"({self.beside(other)._comparable} IS NOT DISTINCT FROM {other.beside(self)._comparable})"

    @property
    def _comparable(self) -> str:
        return self.text if self.kind == "text" else self.number if self.kind == "boolean" else self.sql

    @property
    def _grid(self) -> tuple[Decimal, Decimal]:
        """The step between the values of an exact type, and a size that none of them reaches."""
        if self.kind == "decimal" and (size := types.digits(self.type)):
            return Decimal(1).scaleb(-size[1]), Decimal(1).scaleb(size[0])
        return Decimal(1), Decimal(2**127)

    def _constant(self, value: Any) -> str:
        """A coerced value in the column's own type, so that DuckDB need not cast the column."""
        if isinstance(value, Decimal):
            return f"'{value:f}'::{self.type}" if self.kind == "decimal" else literal(int(value))
        if self.type == "DATE" and value.time() == dt.time():
            return literal(value.date())
        if self.kind == "time" and self.type.endswith(("ZONE", "TZ")):
            return literal(value.replace(tzinfo=dt.timezone.utc))
        return literal(value)


@dataclass(frozen=True)
class Bounds:
    """A range whose ends may be left out. It prints as words."""

    low: Any = None
    high: Any = None
    strict_low: bool = False
    strict_high: bool = False

    @property
    def ends(self) -> list[tuple[str, Any]]:
        ends = [(">" if self.strict_low else ">=", self.low), ("<" if self.strict_high else "<=", self.high)]
        return [(op, value) for op, value in ends if value is not None]

    def __str__(self) -> str:
        if [op for op, _ in self.ends] == [">=", "<="]:
            return (
                show(self.low) if self.low == self.high else f"between {show(self.low)} and {show(self.high)}"
            )
        words = {">": "above", ">=": "at least", "<": "below", "<=": "at most"}
        return " and ".join(f"{words[op]} {show(value)}" for op, value in self.ends) or "anything"

    def checked(self) -> Bounds:
        """These bounds, unless they contradict each other."""
        for _, value in self.ends:
            if isinstance(value, list | dict) or value != value:
                raise ConfigError(f"{value!r} cannot be a bound. Give a number, a text or a date.")
        # Two texts may be dates or numbers, whose order only the column's type can tell.
        if len(self.ends) == 2 and not isinstance(self.low, str) and not isinstance(self.high, str):
            coerce = moment if isinstance(self.low, dt.date) else lambda value: value
            if coerce(self.low) > coerce(self.high):
                raise ConfigError(f"min_value {show(self.low)} is above max_value {show(self.high)}.")
        return self

    def sql(self, field: Field) -> str:
        return " AND ".join(field.compare(op, value) for op, value in self.ends) or "true"

    def contain(self, value: Any, coerce: Callable[[Any], Any] = exact) -> bool:
        if value is None or value != value:
            return False
        return all(OPERATORS[op](coerce(value), coerce(end)) for op, end in self.ends)

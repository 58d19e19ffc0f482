"""The three kinds of cursor: times, numbers and text. Each knows how far behind a mark a row may be."""

from __future__ import annotations

import datetime as dt
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sql_source.core import buffers, duck, types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.sources.hints import Incremental
from sql_source.sources.sql.dialects.sqlite_times import nanoseconds

LATE_IDS = 100_000  # how far below the mark a number may still commit
_EPOCH = dt.datetime(1970, 1, 1)
_INFINITE = 2**63 - 1  # as a timestamp's count of ticks
_NAMED_LIKE_A_TIME = re.compile(r"(?i:time|date|modified|created|changed|epoch|stamp|(^|_)(at|ts|ms)$)|At$")


@dataclass(frozen=True)
class CursorType:
    column: Column
    spec: Incremental[Any]
    now: dt.datetime | None  # the latest time that a row can really have
    name: ClassVar[str]

    def value(self, given: Any) -> Any:
        """Convert a bound or a mark to the form that suits the column."""
        raise NotImplementedError

    def floor(self, mark: Any, earlier: Any) -> Any:
        """The value from which rows must be read again, since they may have committed late.

        `earlier` is the mark as it was one late window ago, if that is known.
        """
        raise NotImplementedError

    def furthest_in(self, values: pa.ChunkedArray) -> Any:
        """The furthest value in a chunk that can serve as a mark."""
        raise NotImplementedError

    def are_behind(self, values: pa.ChunkedArray, floor: Any) -> pa.ChunkedArray:
        """For each value, whether it lies behind the floor. Text is compared as DuckDB orders it."""
        type_ = self.column.type if types.is_number(self.column.type) else "VARCHAR"
        bound = f"TRY_CAST({duck.literal(floor)} AS {type_})"
        is_behind = f"coalesce(CAST(v AS {type_}) {'>' if self.spec.falling else '<'} {bound}, false)"
        return duck.compute(is_behind, v=values).column(0)

    def _furthest_number(self, numbers: pa.ChunkedArray, is_usable: Callable[[Any], bool]) -> Any:
        found = (pc.min if self.spec.falling else pc.max)(numbers).as_py()
        if found is None or is_usable(found):
            return found
        in_order = numbers.drop_null().unique().sort("ascending" if self.spec.falling else "descending")
        return next(filter(is_usable, (number.as_py() for number in in_order)), None)

    def is_unix_time(self, mark: Any) -> bool:
        return False

    def is_serial(self, mark: Any) -> bool:
        """Whether the cursor is a whole number that does not tell when its row was written."""
        is_whole = self.column.type in types.INTEGERS or self.column.type.endswith(",0)")
        return is_whole and not self.is_unix_time(mark)

    def _rank(self, value: Any) -> Any:
        """A sort key under which dates and times can be compared."""
        return self._time(value) if isinstance(value, dt.date) else value

    def furthest(self, *values: Any) -> Any:
        return (min if self.spec.falling else max)(_present(values), key=self._rank, default=None)

    def nearest(self, *values: Any) -> Any:
        return (max if self.spec.falling else min)(_present(values), key=self._rank, default=None)

    def _back(self, value: Any, distance: Any) -> Any:
        try:
            return value + distance if self.spec.falling else value - distance
        except OverflowError:
            return None

    def _time(self, given: Any) -> dt.datetime:
        """A plain datetime in UTC: aware for a zoned column, else naive. A naive value is taken as UTC."""
        text = given.isoformat() if isinstance(given, dt.date) else given
        instant = nanoseconds(text) if looks_like_time(text) or not isinstance(text, str) else None
        if instant is not None:
            with suppress(OverflowError):
                utc = _EPOCH + dt.timedelta(microseconds=instant // 1000)
                return utc.replace(tzinfo=dt.timezone.utc) if self.column.type == types.TIMESTAMPTZ else utc
        raise ConfigError(
            f"{given!r} is not a time, which the cursor {self.column.name} holds. "
            "Write it as 2024-01-31 or 2024-01-31T12:00:00Z."
        )


class Times(CursorType):
    name = "time"

    def value(self, given: Any) -> Any:
        is_date = self.column.type == "DATE" and type(given) is dt.date
        return given if given is None or is_date else self._time(given)

    def floor(self, mark: Any, earlier: Any) -> Any:
        in_days = self.column.type == "DATE"
        floor = self._back(self._time(mark), max(span(self.spec.late_window), span(self.spec.lag, in_days)))
        return floor.date() if floor and in_days else floor

    def furthest_in(self, values: pa.ChunkedArray) -> Any:
        """A mark never passes the source's clock, so a row dated ahead freezes nothing."""
        latest = dt.datetime.max if self.spec.falling or not self.now else self.now
        first, after_last = self._to_ticks(dt.datetime.min), self._to_ticks(latest) + self._parts
        ticks = self._furthest_number(
            self._ticks(values), lambda number: abs(number) < _INFINITE and first <= number < after_last
        )
        if ticks is None:
            return None
        time = _EPOCH + ticks // self._parts * self._step
        return time.date() if self.column.type == "DATE" else self.value(time)

    def are_behind(self, values: pa.ChunkedArray, floor: Any) -> pa.ChunkedArray:
        ticks = self._to_ticks(self._time(floor).replace(tzinfo=None))
        bound = buffers.numbers(np.array([max(-_INFINITE, min(ticks, _INFINITE))], np.int64), None)[0]
        is_behind = (pc.greater if self.spec.falling else pc.less)(self._ticks(values), bound)
        return pc.and_kleene(is_behind, is_behind.is_valid())

    @property
    def _step(self) -> dt.timedelta:
        """The least difference between two marks."""
        return dt.timedelta(days=1) if self.column.type == "DATE" else dt.timedelta(microseconds=1)

    @property
    def _parts(self) -> int:
        """The column's ticks in one step."""
        return 1000 if self.column.type == "TIMESTAMP_NS" else 1

    def _ticks(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        return values.cast(pa.int32() if self.column.type == "DATE" else pa.int64())

    def _to_ticks(self, time: dt.datetime) -> int:
        return (time - _EPOCH) // self._step * self._parts


class Numbers(CursorType):
    name = "number"

    def value(self, given: Any) -> Any:
        if given is None or (isinstance(given, float) and self.column.type in types.FLOATS):
            return given
        with suppress(ArithmeticError, ValueError):
            number = Decimal(str(given))
            return int(number) if number == int(number) else number
        raise ConfigError(f"{given!r} is not a number, which the cursor {self.column.name} holds. Give one.")

    def floor(self, mark: Any, earlier: Any) -> Any:
        if earlier is None:
            return None
        unit = self._unit(mark)
        lag = (
            self.spec.lag.total_seconds() * unit if isinstance(self.spec.lag, dt.timedelta) else self.spec.lag
        )
        distance = max(LATE_IDS, lag or 0, span(self.spec.late_window).total_seconds() * unit)
        return self.nearest(self._back(mark, math.ceil(distance)), earlier)

    def furthest_in(self, values: pa.ChunkedArray) -> Any:
        presents = () if self.spec.falling else self._unix_times().values()

        def is_usable(number: Any) -> bool:
            return math.isfinite(number) and not any(now <= number <= now * 200 for now in presents)

        return self.value(self._furthest_number(values, is_usable))

    def is_unix_time(self, mark: Any) -> bool:
        return mark is not None and bool(self._unit(mark))

    def _unit(self, mark: Any) -> int:
        """The mark's ticks in a second if it is a Unix time, or else 0."""
        return next((unit for unit, now in self._unix_times().items() if now / 4 < mark <= now), 0)

    def _unix_times(self) -> dict[int, int]:
        """The present in each unit of Unix time, if the column may hold it. A wrong guess only costs time."""
        if self.now is None:
            return {}
        seconds = math.ceil(self.now.replace(tzinfo=dt.timezone.utc).timestamp())
        return {unit: seconds * unit for unit in (1, 10**3, 10**6, 10**9)}


class Texts(CursorType):
    """A text cursor, whose order only the source knows. A mark that reads as a time is kept as that time."""

    name = "text"

    def value(self, given: Any) -> Any:
        if isinstance(given, dt.date):
            return self._time(given)
        return str(given) if isinstance(given, int | float | Decimal) else given

    def mark(self, found: Any) -> Any:
        if looks_like_time(found):
            return self._time(found)
        return bytes(found) if isinstance(found, memoryview) else found

    def floor(self, mark: Any, earlier: Any) -> Any:
        if not isinstance(mark, dt.date):
            return None if isinstance(earlier, dt.date) else earlier
        # As text, times with a "T" or an offset are in order only from day to day.
        floor = self._back(mark, max(span(self.spec.late_window), span(self.spec.lag)) + dt.timedelta(days=2))
        return floor and floor.date()


def cursor_type_for(
    column: Column, spec: Incremental[Any], clock: Callable[[], tuple[dt.datetime, dt.datetime]]
) -> CursorType:
    """Choose the cursor's type.

    `clock` gives the source's time in UTC and in its local zone, since a naive column may hold either.
    """
    if types.is_number(column.type):
        return Numbers(column, spec, clock()[0] if _NAMED_LIKE_A_TIME.search(column.name) else None)
    utc, wall = clock()
    kind = Times if column.type in types.MOMENTS else Texts
    return kind(column, spec, utc if column.type == types.TIMESTAMPTZ else min(utc, wall))


def looks_like_time(value: Any) -> bool:
    is_dated = isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value)
    return bool(is_dated) and nanoseconds(value) is not None


def span(amount: float | dt.timedelta | None, in_days: bool = False) -> dt.timedelta:
    if isinstance(amount, dt.timedelta):
        return amount
    return dt.timedelta(days=amount or 0) if in_days else dt.timedelta(seconds=amount or 0)


def _present(values: tuple[Any, ...]) -> list[Any]:
    return [value for value in values if value is not None]

"""Which rows a run must read, and how far the next may trust that it got.

Each run reads the unsettled range again: everything from a floor below the mark, and NULL cursors. The load
drops the rows that it holds already. So a floor that is too low costs only time, and never repeats a row.
"""

from __future__ import annotations

import datetime as dt
import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.extract.cursor_values import as_number, as_time, looks_like_time, span
from sql_source.extract.database import Database
from sql_source.extract.incremental import Incremental
from sql_source.extract.selection import Expression, Selection, raw

LATE_IDS = 100_000  # how far below the mark a number may still commit
_HISTORY_STEPS = 30  # marks kept for each late window
_NAMED_LIKE_A_TIME = re.compile(
    r"time|date|modified|created|changed|epoch|stamp|(^|_)(at|ts|ms)$|(?-i:At)$", re.IGNORECASE
)


class Cursor:
    """One table's cursor during one run. `saved` is what `advanced` returned after the last."""

    def __init__(
        self, spec: Incremental[Any], database: Database, table: Selection, saved: dict[str, Any]
    ) -> None:
        self.spec, self.database, self.table = spec, database, table
        self.column = table.schema.column(spec.cursor_path)
        self.is_backfill = spec.end_value is not None
        self._started = dt.datetime.now(dt.timezone.utc)
        self._is_time = self.column.type in types.MOMENTS
        self._is_number = types.is_number(self.column.type)
        # Unix time in a number column. A wrong guess only makes runs read more.
        self._may_be_epoch = self._is_number and bool(_NAMED_LIKE_A_TIME.search(self.column.name))
        self._window = span(spec.late_window)
        self._start, self._end = self._value(spec.initial_value), self._value(spec.end_value)
        self._identity = [
            self.column.name,
            "time" if self._is_time else "number" if self._is_number else "text",
            spec.falling,
            spec.on_cursor_value_missing,
        ]
        self._saved = saved if self._continues(saved) else {}
        self._now = self._clock() if not self._is_number or self._may_be_epoch else None
        self._ceiling: Any = None
        self._moves = not self.is_backfill
        if (
            self._start is not None
            and self._end is not None
            and self.is_ordered_here
            and self._beyond(self._start, self._end)
        ):
            raise ConfigError(
                f"The end_value of {self.column.name} comes before its initial_value. Swap them."
            )

    @property
    def is_ordered_here(self) -> bool:
        """Whether we can order its values. For text, only the source knows the collation."""
        return self._is_time or self._is_number

    @property
    def has_mark(self) -> bool:
        return self._saved.get("mark") is not None and not self.is_backfill

    def narrow(self, limit: int | None = None, *, in_order: bool = False) -> Selection:
        """The rows to read. A limit counts only rows beyond the mark, so that each run gets further."""
        spec = self.spec
        onward, before = (operator.le, operator.gt) if spec.falling else (operator.ge, operator.lt)
        bounds = [] if (floor := self._floor()) is None else [self._compare(onward, floor)]
        bounds += [self._compare(before, self._end)] if self.is_backfill else []
        missing = self.database.dialect.is_missing(self._expression, self.column)
        if spec.on_cursor_value_missing == "raise" and self._count(self.table.where(missing).first(1)):
            raise SourceError(
                f"The cursor {self.column.name} is NULL in some rows. Fill it in, or set on_cursor_value_missing."
            )
        if self.is_backfill or spec.on_cursor_value_missing == "exclude":
            rows = self.table.where(*bounds, ~missing)
        else:
            rows = self.table.where(sa.and_(*bounds) | missing) if bounds else self.table
        descending = spec.falling if spec.row_order is None else spec.row_order == "desc"
        if limit is not None or in_order or spec.row_order:
            nulls_last = limit is not None and not self.has_mark
            nulls = (
                [sa.case((missing, int(nulls_last)), else_=int(not nulls_last))]
                if self.column.nullable
                else []
            )
            rows = rows.ordered(*nulls, self._expression.desc() if descending else self._expression)
        if limit is not None:
            self._moves &= descending == spec.falling  # otherwise the unread rows lie behind those read
            if self.has_mark and self._moves:
                behind = self._compare(operator.ge if spec.falling else operator.le, self._saved["mark"])
                limit += self._count(rows.ordered().where(behind | missing))
            rows = rows.first(limit)
        if not self.is_ordered_here:
            self.pin(self.ask_mark(rows))
        return rows

    def ask_mark(self, rows: Selection) -> Any:
        """The furthest cursor value that the source has now."""
        mark = self._furthest(rows)
        if mark is None or not (self._is_time or looks_like_time(mark)):
            return self._value(mark) if self._is_number else mark
        if not self.spec.falling:
            mark = self._furthest(rows, self._now)
        with suppress(ConfigError):
            return (
                None if mark is None else self._value(mark) if self._is_time else as_time(mark, self.column)
            )
        return None

    def pin(self, ceiling: Any) -> None:
        """Keep the mark from passing a value. Rows that are read at different moments need that."""
        self._ceiling = ceiling
        self._moves &= ceiling is not None

    def observe(self, chunk: Chunk) -> Chunk:
        """Note the chunk's furthest cursor value, before a map can change it."""
        if not (self.is_ordered_here and self._moves and chunk.rows_read):
            return chunk
        value, usable = "v", ["isfinite(v)"] if self.column.type in types.FLOATS else ["true"]
        if self._is_time:  # a time mark never passes the source's clock
            value = "v" if self.column.type == "DATE" else "CAST(v AS TIMESTAMP)"
            latest = dt.datetime.max if self.spec.falling else self._now
            usable = [f"TRY_CAST(v AS TIMESTAMP) BETWEEN TIMESTAMP '0001-01-01' AND {duck.literal(latest)}"]
        elif self._may_be_epoch and not self.spec.falling:
            usable += [f"v NOT BETWEEN {now} AND {now * 200}" for now in self._epochs().values()]
        furthest = (
            f"{'min' if self.spec.falling else 'max'}(CASE WHEN {' AND '.join(usable)} THEN {value} END)"
        )
        return replace(
            chunk, mark=self._value(duck.compute(furthest, v=chunk.data[self.column.name])[0][0].as_py())
        )

    def advanced(self, marks: Iterable[Any]) -> dict[str, Any]:
        """What to save, once the chunks with these marks are loaded."""
        furthest, nearest = (min, max) if self.spec.falling else (max, min)
        mark = self._saved.get("mark")
        if self._moves and not self.is_ordered_here:
            mark = self._ceiling
        elif self._moves and (seen := [value for value in marks if value is not None]):
            reached = (
                furthest(seen)
                if self._ceiling is None
                else nearest(furthest(seen), self._ceiling, key=self._rank)
            )
            mark = reached if mark is None else furthest(mark, reached, key=self._rank)
        start = self._saved.get("start", self._start)
        saved = {"identity": self._identity, "mark": mark, "start": start, "ran_at": self._started}
        return saved if mark is None or self._is_time else {**saved, "history": self._history(mark)}

    @property
    def _expression(self) -> Expression:
        return self.table.column(self.column.name)

    def _continues(self, saved: dict[str, Any]) -> bool:
        """Whether the saved mark is of this cursor, and of a range that began no later than today's."""
        if saved.get("identity") != self._identity:
            return False
        start = self._value(saved["start"])
        if start is None or start == self._start:
            return True
        return self._start is not None and self.is_ordered_here and self._beyond(self._start, start)

    def _floor(self) -> Any:
        if not self.has_mark:
            return self._start
        mark, back = self._saved["mark"], operator.add if self.spec.falling else operator.sub
        nearest, furthest = (max, min) if self.spec.falling else (min, max)
        if isinstance(mark, dt.date):
            reach = max(self._window, span(self.spec.lag, days=self.column.type == "DATE"))
            try:
                floor = back(as_time(mark, self.column), reach)
            except OverflowError:
                return self._start
            if not self._is_time:  # as text, times with a "T" or an offset are only in order from day to day
                floor = back(floor, dt.timedelta(days=2)).date()
            elif self.column.type == "DATE":
                floor = floor.date()
        elif self._is_number:
            unit = next((unit for unit, now in self._epochs().items() if now / 4 < mark <= now), 0)
            lag = span(self.spec.lag).total_seconds()
            floor = nearest(
                back(mark, int(max(LATE_IDS, lag, self._window.total_seconds() * unit) + 0.999)),
                self._stood(),
            )
        else:
            return self._stood()
        start = self._value(self._saved["start"])
        if start is None:
            return floor
        if self.is_ordered_here:
            return furthest(floor, start, key=self._rank)
        return start if not self._beyond(str(floor), str(start)) else floor

    def _stood(self) -> Any:
        """The mark that stood a late window before the last run, or else the first that we know."""
        history, cutoff = self._saved["history"], self._saved["ran_at"] - self._window
        history = [entry for entry in history if not isinstance(entry[1], dt.date)] or [[cutoff, None]]
        return next((mark for when, mark in reversed(history) if when <= cutoff), history[0][1])

    def _history(self, mark: Any) -> list[Any]:
        history, now = list(self._saved.get("history", [])), dt.datetime.now(dt.timezone.utc)
        if not history or (history[-1][1] != mark and now - history[-1][0] >= self._window / _HISTORY_STEPS):
            history.append([now, mark])
        expired = sum(when <= self._started - self._window for when, _ in history)
        return history[max(expired - 1, 0) :]

    def _clock(self) -> dt.datetime:
        """The latest time that a row can really have. A naive column may be in UTC or in the server's zone."""
        with self.database.connect("read its clock") as connection:
            utc, wall = self.database.dialect.clock(connection)
        return utc if self.column.type == types.TIMESTAMPTZ or self._is_number else min(utc, wall)

    def _epochs(self) -> dict[int, int]:
        """The present as Unix time, by units in a second."""
        if not (self._may_be_epoch and self._now):
            return {}
        seconds = int(self._now.replace(tzinfo=dt.timezone.utc).timestamp()) + 1
        return {unit: seconds * unit for unit in (1, 10**3, 10**6, 10**9)}

    def _furthest(self, rows: Selection, until: dt.datetime | None = None) -> Any:
        unordered = rows if rows.limit is not None else rows.ordered()
        value = unordered.select(self._expression.label("v")).subquery().c.v
        query = sa.select(raw(value)).where(value.is_not(None))
        if until:
            query = query.where(
                self.database.dialect.compare(value, self.column, operator.le, self._value(until))
            )
        with self.database.connect(f"read {self.table.schema.name}") as connection:
            return connection.scalar(query.order_by(value if self.spec.falling else value.desc()).limit(1))

    def _count(self, rows: Selection) -> int:
        with self.database.connect(f"read {self.table.schema.name}") as connection:
            return int(connection.scalar(rows.count()) or 0)

    def _compare(self, compare: Any, value: Any) -> Expression:
        return self.database.dialect.compare(self._expression, self.column, compare, value)

    def _value(self, value: Any) -> Any:
        """A bound or a mark, in the form that suits the column."""
        if value is None or (self.column.type == "DATE" and type(value) is dt.date):
            return value
        if self._is_number:
            return as_number(value, self.column)
        if self._is_time or isinstance(value, dt.date):
            return as_time(value, self.column)
        return str(value) if isinstance(value, int | float | Decimal) else value

    def _rank(self, value: Any) -> Any:
        return as_time(value, self.column) if isinstance(value, dt.date) else value

    def _beyond(self, value: Any, other: Any) -> bool:
        return bool((operator.lt if self.spec.falling else operator.gt)(self._rank(value), self._rank(other)))

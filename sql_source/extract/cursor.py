"""Which rows a run must read, and how far the next may trust that it got.

Each run reads the unsettled range again: everything from a floor below the mark, and NULL cursors. The load
drops the rows that it holds already. So a floor that is too low costs only time, and never repeats a row.
"""

from __future__ import annotations

import datetime as dt
import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.extract.database import Cancelled, Database
from sql_source.extract.dialects.base import Comparison
from sql_source.extract.incremental import Incremental
from sql_source.extract.scales import Texts, Times, looks_like_time, scale_for, span
from sql_source.extract.selection import Expression, Selection, raw

_MARKS_A_WINDOW = 30  # that the history keeps, at most
_PRIME: Expression = sa.literal_column("1000003")  # keeps a sum of ids within 64 bits


class Cursor:
    """One table's cursor during one run. `saved` is what `advanced` returned after the last."""

    def __init__(
        self, spec: Incremental[Any], database: Database, table: Selection, saved: dict[str, Any]
    ) -> None:
        self.spec, self.database, self.table = spec, database, table
        self.column = table.schema.column(spec.cursor_path)
        self.is_backfill = spec.end_value is not None
        self._started = dt.datetime.now(dt.timezone.utc)
        self._scale = scale = scale_for(self.column, spec, self._clock)
        self.is_ordered_here = not isinstance(scale, Texts)
        self._start, self._end = scale.value(spec.initial_value), scale.value(spec.end_value)
        if self.is_backfill and self.is_ordered_here and scale.furthest(self._end, self._start) != self._end:
            raise ConfigError(f"The end_value of {self.column.name} is before its initial_value. Swap them.")
        self._identity = {
            "column": self.column.name,
            "scale": scale.name,
            "falling": spec.falling,
            "missing": spec.on_cursor_value_missing,
        }
        self._saved = saved if self._continues(saved) and not self.is_backfill else {}
        self._mark = self._saved.get("mark")
        self._moves = not self.is_backfill
        self._ceiling: Any = None
        self.settled: list[Any] | None = None  # a number, and the tally of the rows behind it
        self._is_undisturbed = False

    def watch_settled(self, *, is_limited: bool) -> None:
        """Before the read. While no mark has stood for a late window, an id may commit at any distance below.

        So tally the ids beyond the margin. They need no reading again for as long as their tally is the same.
        """
        if self.is_backfill or not self._scale.is_serial(self._mark) or self._stood() is not None:
            return
        with suppress(Cancelled):  # with no tally, the next run reads everything
            if is_limited:  # a read of a few rows must not scan the rest
                self.settled = self._tally_for(self._mark)
            before = self._saved.get("settled")
            self._is_undisturbed = before is not None and before == self._tally(before[0])
            if not is_limited:
                self.settled = before if self._is_undisturbed else self._tally_for(self.ask_mark(self.table))

    def narrow(self, limit: int | None = None, *, in_order: bool = False) -> Selection:
        """The rows to read. A limit counts only rows beyond the mark, so that each run gets further."""
        rows = self._unsettled()
        descending = self.spec.falling if self.spec.row_order is None else self.spec.row_order == "desc"
        if limit is not None or in_order or self.spec.row_order:
            # NULL cursors go first, unless they could use up the first run's limit.
            place_of_nulls = 1 if limit is not None and not self._saved else -1
            nulls = [sa.case((self._missing, place_of_nulls), else_=0)] if self.column.nullable else []
            rows = rows.ordered(*nulls, self._expression.desc() if descending else self._expression)
        if limit is not None:
            self._moves &= descending == self.spec.falling  # otherwise the unread rows lie behind those read
            if self._saved and self._moves:
                limit += self._ask(rows.ordered().where(self._gets_no_further()).count())
            rows = rows.first(limit)
        if not self.is_ordered_here:
            self.pin(self.ask_mark(rows))
        return rows

    def ask_mark(self, rows: Selection) -> Any:
        """The furthest cursor value that the source has now, and that may be a mark."""
        scale, found = self._scale, self._furthest(rows)
        if (isinstance(scale, Times) or looks_like_time(found)) and not self.spec.falling:
            found = self._furthest(rows, until=scale.now)
        with suppress(ConfigError):  # such as a zero date
            return scale.mark(found) if isinstance(scale, Texts) else scale.value(found)
        return None

    def pin(self, ceiling: Any) -> None:
        """Keep the mark from passing a value. Rows that are read at different moments need that."""
        self._ceiling = ceiling
        self._moves &= ceiling is not None

    def observe(self, chunk: Chunk) -> Chunk:
        """Note the chunk's furthest cursor value, before a map can change it."""
        if not (self.is_ordered_here and self._moves and chunk.rows_read):
            return chunk
        return replace(chunk, mark=self._scale.furthest_in(chunk.data[self.column.name]))

    def advanced(self, marks: Iterable[Any]) -> dict[str, Any]:
        """What to save, once the chunks with these marks are loaded."""
        scale, mark = self._scale, self._mark
        if self._moves and not self.is_ordered_here:
            mark = self._ceiling
        elif self._moves and (seen := scale.furthest(*marks)) is not None:
            mark = scale.furthest(mark, scale.nearest(seen, self._ceiling))
        return {
            "of": self._identity,
            "mark": mark,
            "start": self._saved.get("start", self._start),
            "ran_at": self._started,
            "history": [] if mark is None or isinstance(scale, Times) else self._history(mark),
            "settled": self.settled,
        }

    @property
    def _expression(self) -> Expression:
        return self.table.column(self.column.name)

    @property
    def _missing(self) -> Expression:
        return self.database.dialect.is_missing(self._expression, self.column)

    def _continues(self, saved: dict[str, Any]) -> bool:
        """Whether the saved mark is of this cursor, and of a range that began no later than today's."""
        if saved.get("of") != self._identity:
            return False
        start = self._scale.value(saved["start"])
        if start is None or start == self._start:
            return True
        is_comparable = self._start is not None and self.is_ordered_here
        return is_comparable and self._scale.nearest(start, self._start) == start

    def _unsettled(self) -> Selection:
        onward, before = (operator.le, operator.gt) if self.spec.falling else (operator.ge, operator.lt)
        bounds = [self._compare(onward, low) for low in self._lower_bounds() if low is not None]
        if self.is_backfill:
            bounds.append(self._compare(before, self._end))
        policy = self.spec.on_cursor_value_missing
        if policy == "raise" and self._ask(self.table.where(self._missing).first(1).count()):
            raise SourceError(
                f"The cursor {self.column.name} is NULL in some rows. "
                "Fill it in, or set on_cursor_value_missing."
            )
        if self.is_backfill or policy == "exclude":
            return self.table.where(*bounds, ~self._missing)
        return self.table.where(sa.and_(*bounds) | self._missing) if bounds else self.table

    def _gets_no_further(self) -> Expression:
        """The rows that cannot move the mark."""
        conditions = [self._missing]
        if self._mark is not None:
            conditions.append(self._compare(operator.ge if self.spec.falling else operator.le, self._mark))
        if isinstance(self._scale, Times) and not self.spec.falling:
            conditions.append(self._compare(operator.gt, self._scale.value(self._scale.now)))
        return sa.or_(*conditions)

    def _lower_bounds(self) -> list[Any]:
        if self._mark is None:
            return [self._start]
        earlier = self._stood()
        if self._is_undisturbed:
            earlier = self._saved["settled"][0]
        elif earlier is None and self._scale.is_unix_time(self._mark):
            earlier = self._mark
        floor = self._scale.floor(self._mark, earlier)
        bounds = floor, self._scale.value(self._saved["start"])
        return [self._scale.furthest(*bounds)] if self.is_ordered_here else list(bounds)

    def _stood(self) -> Any:
        """The mark that stood a late window before the last run."""
        window = span(self.spec.late_window)
        old = [
            mark for when, mark in self._saved.get("history", ()) if when <= self._saved["ran_at"] - window
        ]
        return old[-1] if old else None

    def _tally_for(self, mark: Any) -> list[Any] | None:
        is_serial = mark is not None and self._scale.is_serial(mark)
        return self._tally(self._scale.floor(mark, mark)) if is_serial else None

    def _tally(self, edge: Any) -> list[Any]:
        """The count and a checksum of the ids behind an edge. In a bare count, a delete could hide a row."""
        behind = [self._compare(operator.gt if self.spec.falling else operator.lt, edge)]
        if self._start is not None:
            behind.append(self._compare(operator.le if self.spec.falling else operator.ge, self._start))
        ids = self._expression
        if self.column.type == "BIGINT":  # it may be PostgreSQL's oid, which has no arithmetic
            ids = sa.cast(ids, sa.BigInteger)
        checksum = sa.func.sum(sa.cast(ids % _PRIME, sa.BigInteger))
        with self.database.connect(f"read {self.table.schema.name}") as connection:
            found = connection.execute(self.table.where(*behind).select(sa.func.count(), checksum)).one()
        return [edge, *(int(number or 0) for number in found)]

    def _history(self, mark: Any) -> list[Any]:
        """When recent marks were reached. Leaving one out only makes a floor lower."""
        history, window = list(self._saved.get("history", [])), span(self.spec.late_window)
        now = dt.datetime.now(dt.timezone.utc)
        if not history or (history[-1][1] != mark and now - history[-1][0] >= window / _MARKS_A_WINDOW):
            history.append([now, mark])
        expired = sum(when <= self._started - window for when, _ in history)
        return history[max(expired - 1, 0) :]

    def _furthest(self, rows: Selection, until: dt.datetime | None = None) -> Any:
        unordered = rows if rows.limit is not None else rows.ordered()
        value = unordered.select(self._expression.label("v")).subquery().c.v
        query = sa.select(raw(value)).where(value.is_not(None))
        if until:
            latest = self._scale.value(until)
            query = query.where(self.database.dialect.compare(value, self.column, operator.le, latest))
        return self._ask(query.order_by(value if self.spec.falling else value.desc()).limit(1))

    def _compare(self, compare: Comparison, value: Any) -> Expression:
        return self.database.dialect.compare(self._expression, self.column, compare, value)

    def _clock(self) -> tuple[dt.datetime, dt.datetime]:
        with self.database.connect("read its clock") as connection:
            return self.database.dialect.clock(connection)

    def _ask(self, query: sa.Select[Any]) -> Any:
        with self.database.connect(f"read {self.table.schema.name}") as connection:
            return connection.scalar(query)

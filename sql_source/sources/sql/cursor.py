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

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.sources.hints import Incremental
from sql_source.sources.sql.cursor_types import Texts, Times, cursor_type_for, looks_like_time, span
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import Comparison
from sql_source.sources.sql.selection import Expression, Selection, raw

_MARKS_A_WINDOW = 30  # that the history keeps, at most


class Cursor:
    """One table's cursor during one run. `saved` is what `advanced` returned after the last."""

    def __init__(
        self,
        spec: Incremental[Any],
        database: Database,
        table: Selection,
        saved: dict[str, Any],
        is_audited: bool = False,
        first_floor: str | None = None,
    ) -> None:
        """With no mark, `first_floor` tells which rows of a whole read are old."""
        self.spec, self.database, self.table = spec, database, table
        self.column = table.schema.column(spec.cursor_path)
        self.is_backfill = spec.end_value is not None
        self._started = dt.datetime.now(dt.timezone.utc)
        self._scale = scale = cursor_type_for(self.column, spec, database.clock)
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
        self._is_start_open = (
            self._saved.get("is_start_open", False) if self._saved else spec.range_start == "open"
        )
        self._moves = not self.is_backfill
        self._ceiling: Any = None
        self._is_audited, self._first_floor = is_audited, first_floor

    @property
    def has_floor(self) -> bool:
        """Whether some rows lie so far behind the mark that the cursor does not read them again."""
        return self._floor is not None

    @property
    def is_bounded(self) -> bool:
        """Whether some rows are outside the range that the user asked for."""
        return self._lowest is not None or self.is_backfill or self.spec.on_cursor_value_missing == "exclude"

    def within_bounds(self, rows: Selection) -> Selection:
        return self._from(rows, None)

    def settled(self, rows: Selection) -> Selection:
        """The rows within bounds that the cursor does not read again."""
        is_unsettled = self._compare(self._onward, self._floor) | self._missing
        one, zero = (sa.literal_column(digit, sa.Integer) for digit in "10")
        return self.within_bounds(rows).where(sa.case((is_unsettled, one), else_=zero) == zero)

    def in_order(self, rows: Selection) -> Selection:
        """The rows in the order in which `narrow` would give them."""
        return self._ordered(rows, place_of_nulls=-1)

    def are_settled(self, chunk: Chunk) -> pa.ChunkedArray:
        """For each row, whether it lies behind the floor."""
        return self._scale.are_behind(chunk.data[self.column.name], self._floor)

    def narrow(
        self, limit: int | None = None, *, in_order: bool = False, is_whole: bool = False
    ) -> Selection:
        """The rows to read. A limit counts only rows beyond the mark, so that each run gets further."""
        self._refuse_missing()
        rows = self._from(self.table, None if is_whole or self._mark is None else self._floor)
        if limit is not None or in_order or self.spec.row_order:
            # NULL cursors go first, unless they could use up the first run's limit.
            rows = self._ordered(rows, place_of_nulls=1 if limit is not None and not self._saved else -1)
        if limit is not None:
            self._moves &= self._descends == self.spec.falling  # otherwise unread rows lie behind those read
            if self._saved and self._moves:
                limit += self._ask(rows.ordered().where(self._gets_no_further()).count())
            rows = rows.first(limit)
        if not self.is_ordered_here:
            self.pin(self.ask_mark(rows))
        return rows

    def count_excluded(self) -> int:
        """How many rows are left out for having no cursor value. It costs a query, if there can be any."""
        if self.spec.on_cursor_value_missing != "exclude" or self._missing.compare(sa.false()):
            return 0
        return int(self._ask(self.table.where(self._missing).count()))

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
            "is_start_open": self._is_start_open,
            "ran_at": self._started,
            "history": [] if mark is None or isinstance(scale, Times) else self._history(mark),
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
        if start is None:
            return True
        if start == self._start:
            return not saved.get("is_start_open") or self.spec.range_start == "open"
        is_comparable = self._start is not None and self.is_ordered_here
        return is_comparable and self._scale.nearest(start, self._start) == start

    @property
    def _descends(self) -> bool:
        return self.spec.falling if self.spec.row_order is None else self.spec.row_order == "desc"

    @property
    def _onward(self) -> Comparison:
        return operator.le if self.spec.falling else operator.ge

    def _ordered(self, rows: Selection, place_of_nulls: int) -> Selection:
        nulls = [sa.case((self._missing, place_of_nulls), else_=0)] if self.column.nullable else []
        return rows.ordered(*nulls, self._expression.desc() if self._descends else self._expression)

    def _refuse_missing(self) -> None:
        if self.spec.on_cursor_value_missing == "raise" and self._ask(
            self.table.where(self._missing).first(1).count()
        ):
            raise SourceError(
                f"The cursor {self.column.name} is NULL in some rows. "
                "Fill it in, or set on_cursor_value_missing."
            )

    def _from(self, rows: Selection, floor: Any) -> Selection:
        """The rows within bounds, from a floor on."""
        bounds = [self._compare(*bound) for bound in self._lower_bounds(floor)]
        if self.is_backfill:
            before, up_to = (operator.gt, operator.ge) if self.spec.falling else (operator.lt, operator.le)
            bounds.append(self._compare(up_to if self.spec.range_end == "closed" else before, self._end))
        if self.is_backfill or self.spec.on_cursor_value_missing == "exclude":
            return rows.where(*bounds, ~self._missing)
        return rows.where(sa.and_(*bounds) | self._missing) if bounds else rows

    def _gets_no_further(self) -> Expression:
        """The rows that cannot move the mark."""
        conditions = [self._missing]
        if self._mark is not None:
            conditions.append(self._compare(operator.ge if self.spec.falling else operator.le, self._mark))
        if isinstance(self._scale, Times) and not self.spec.falling:
            conditions.append(self._compare(operator.gt, self._scale.value(self._scale.now)))
        return sa.or_(*conditions)

    @property
    def _lowest(self) -> Any:
        """Where the range starts. Moving `initial_value` forward skips nothing."""
        return self._start if self._mark is None else self._scale.value(self._saved["start"])

    @property
    def _floor(self) -> Any:
        if self._mark is None:
            return self._first_floor
        earlier = self._stood()
        # Until a mark has stood for a late window, an id may commit at any distance. An audit finds those.
        is_trusted = self._scale.is_unix_time(self._mark) or (
            self._is_audited and self._scale.is_serial(self._mark)
        )
        return self._scale.floor(self._mark, self._mark if earlier is None and is_trusted else earlier)

    def _lower_bounds(self, floor: Any) -> list[tuple[Comparison, Any]]:
        beyond = operator.lt if self.spec.falling else operator.gt
        start = beyond if self._is_start_open else self._onward, self._lowest
        bounds = [bound for bound in (start, (self._onward, floor)) if bound[1] is not None]
        if self.is_ordered_here and len(bounds) > 1:
            return bounds[:1] if self._scale.furthest(self._lowest, floor) == self._lowest else bounds[1:]
        return bounds

    def _stood(self) -> Any:
        """The mark that stood a late window before the last run."""
        window = span(self.spec.late_window)
        old = [
            mark for when, mark in self._saved.get("history", ()) if when <= self._saved["ran_at"] - window
        ]
        return old[-1] if old else None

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

    def _ask(self, query: sa.Select[Any]) -> Any:
        with self.database.reading(self.table) as connection:
            return connection.scalar(query)

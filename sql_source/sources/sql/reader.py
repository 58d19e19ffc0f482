"""Stream a selection as typed chunks."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import threads
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.schema import Column
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import Blocks
from sql_source.sources.sql.selection import Selection
from sql_source.sources.values import fit
from sql_source.sources.values.type_inference import ColumnStatistics, TooNarrow


@dataclass
class Reader:
    """Reads one table. It learns the sizes of the table's columns, so keep it from one try to the next."""

    database: Database
    fast: bool = True
    statistics: dict[str, ColumnStatistics] = field(default_factory=dict)
    _exhausted: set[str] = field(default_factory=set)  # columns that measuring cannot widen further

    def sized(self, selection: Selection, names: Iterable[str] | None = None) -> Selection:
        """Return the selection with every column's type decided.

        This measures the named columns, which by default are the unsized ones.
        """
        dialect = self.database.dialect
        if names := set(selection.unsized if names is None else names):
            unordered = self._with_units(selection if selection.limit is not None else selection.ordered())
            with self.database.reading(selection) as connection:
                for name, found in dialect.measure(connection, unordered.only(names)).items():
                    self._learn(_statistics_key(selection.schema.column(name)), found)
        selection = self._with_units(selection)
        measured = [
            column for column in selection.schema.columns if _statistics_key(column) in self.statistics
        ]
        return selection.retyped(
            {c.name: dialect.sized(c, self.statistics[_statistics_key(c)]) for c in measured}
        )

    def widen(self, selection: Selection, error: TooNarrow, measure: Any = None) -> None:
        """Measure the columns whose types proved too narrow, so that the next try gets wider ones.

        `selection` is the one that was given to `sized`, and `measure` may take the place of `sized`.
        """
        before = self.sized(selection, ()).schema.columns
        (measure or self.sized)(selection, error.args)
        after = self.sized(selection, ()).schema.columns
        self._exhausted |= {column.name for column in set(before) & set(after) if column.name in error.args}

    def chunks(self, selection: Selection, snapshot: str | None = None) -> Generator[Chunk, None, None]:
        """Read a sized selection in one snapshot, a little ahead of the caller. May raise `TooNarrow`."""
        with self.database.reading(selection, snapshot, is_single=self.fast) as connection:
            yield from self.chunks_on(connection, selection, is_last=True)

    def chunks_on(
        self, connection: sa.Connection, selection: Selection, *, is_last: bool = False
    ) -> Generator[Chunk, None, None]:
        """Read on an open session. With `is_last`, its locks are freed as soon as every row has arrived."""
        dialect, driver = self.database.dialect, connection.connection.driver_connection

        def interrupt() -> None:
            with suppress(Exception):  # not every driver can, and the statement may just have ended
                dialect.interrupt(driver)

        def read() -> Blocks:
            yield from (dialect.read if self.fast else dialect.read_rows)(connection, selection)
            if is_last:
                dialect.end_read(connection)

        blocks = read()
        if self.database.allows_threads:
            # Most tables are one block, which is not worth a thread.
            here = 2 if self.fast and dialect.heeds_ctrl_c(connection, selection) else 0
            blocks = threads.prefetched(blocks, interrupt, here)
        with closing(blocks):
            for block in blocks:
                with self.database.idle(connection):
                    yield self._to_chunk(block(), selection)

    def _to_chunk(self, raw: Sequence[pa.Array], selection: Selection) -> Chunk:
        dialect, columns = self.database.dialect, selection.schema.columns
        arrays = list(map(dialect.convert, raw, columns))
        lost = {
            column: _lost(before, after)
            for column, before, after in zip(columns, raw, arrays, strict=True)
            if after.null_count > before.null_count
        }
        narrow = [
            column.name
            for column, texts in lost.items()
            if column.name not in self._exhausted
            and dialect.may_widen(column, list(texts.values()), column.name in selection.unsized)
        ]
        if narrow:
            raise TooNarrow(*narrow)
        rows = len(arrays[0])
        if lost:
            arrays, columns = [*arrays, _unfit_notes(lost, rows)], (*columns, UNFIT)
        return Chunk(pa.Table.from_arrays(arrays, [column.name for column in columns]), columns, rows)

    def remembered(self) -> dict[str, Any]:
        """Return the statistics as JSON, so that the next run starts from the same types."""
        return {name: [sorted(e.kinds), e.whole, e.scale, e.unit] for name, e in self.statistics.items()}

    def recall(self, remembered: dict[str, Any]) -> None:
        for name, (kinds, whole, scale, *unit) in remembered.items():  # older state has no unit
            self._learn(name, ColumnStatistics(frozenset(kinds), whole, scale, unit="".join(unit)))

    def _with_units(self, selection: Selection) -> Selection:
        """Give each time column its unit. A remembered unit wins over one that reflection suggests."""
        columns = []
        for column in selection.schema.columns:
            if column.unit:
                self._learn(_statistics_key(column), ColumnStatistics(unit=column.unit))
            known = self.statistics.get(_statistics_key(column))
            columns.append(replace(column, unit=known.unit) if known and known.unit else column)
        return replace(selection, schema=replace(selection.schema, columns=tuple(columns)))

    def _learn(self, key: str, found: ColumnStatistics) -> None:
        self.statistics[key] = self.statistics.get(key, ColumnStatistics()) | found


def _statistics_key(column: Column) -> str:
    """The key of a column's statistics. It includes the declared type, so a retyped column starts afresh."""
    return f"{column.name} {column.source_type}"


def _lost(before: pa.Array, after: pa.Array) -> dict[int, str]:
    rows = pc.indices_nonzero(pc.and_(after.is_null(), before.is_valid()))
    return dict(zip(rows.to_pylist(), map(fit.to_text, before.take(rows).to_pylist()), strict=True))


def _unfit_notes(lost: dict[Column, dict[int, str]], rows: int) -> pa.Array:
    notes: dict[int, dict[str, str]] = {}
    for column, texts in lost.items():
        for row, text in texts.items():
            notes.setdefault(row, {})[column.name] = text
    return pa.array([json.dumps(notes[row]) if row in notes else None for row in range(rows)], pa.string())

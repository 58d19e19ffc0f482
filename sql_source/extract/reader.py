"""Stream a selection as typed chunks."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core import threads, types
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.schema import Column
from sql_source.extract import fit
from sql_source.extract.database import Database
from sql_source.extract.selection import Selection
from sql_source.extract.sizing import Extent, TooNarrow


@dataclass
class Reader:
    """Reads one table. It learns the sizes of the table's columns, so keep it from one try to the next."""

    database: Database
    fast: bool = True
    extents: dict[str, Extent] = field(default_factory=dict)
    _exhausted: set[str] = field(default_factory=set)  # columns that measuring cannot widen further

    def sized(self, selection: Selection, names: Iterable[str] | None = None) -> Selection:
        """The selection with every type settled. Measures the named columns; by default, the unsized ones."""
        dialect = self.database.dialect
        if names := set(selection.unsized if names is None else names):
            unordered = selection if selection.limit is not None else selection.ordered()
            with self.database.connect(f"read {selection.schema.name}") as connection:
                for name, extent in dialect.measure(connection, unordered.only(names)).items():
                    self._learn(_subject(selection.schema.column(name)), extent)
        measured = [column for column in selection.schema.columns if _subject(column) in self.extents]
        return selection.retyped({c.name: dialect.sized(c, self.extents[_subject(c)]) for c in measured})

    def widen(self, selection: Selection, error: TooNarrow, measure: Any = None) -> None:
        """Learn from a failed read of this selection, as it was before `sized` (or `measure`) had it."""
        before = self.sized(selection, ()).schema.columns
        (measure or self.sized)(selection, error.args)
        after = self.sized(selection, ()).schema.columns
        self._exhausted |= {column.name for column in set(before) & set(after) if column.name in error.args}

    def chunks(self, selection: Selection) -> Generator[Chunk, None, None]:
        """Read a sized selection in one snapshot, a little ahead of the caller. May raise `TooNarrow`."""
        with self.database.connect(f"read {selection.schema.name}") as connection:
            yield from self.chunks_on(connection, selection)

    def chunks_on(self, connection: sa.Connection, selection: Selection) -> Generator[Chunk, None, None]:
        dialect, driver = self.database.dialect, connection.connection.driver_connection

        def interrupt() -> None:
            with suppress(Exception):  # not every driver can, and the statement may just have ended
                dialect.interrupt(driver)

        blocks = (dialect.read if self.fast else dialect.read_rows)(connection, selection)
        if self.database.allows_threads:
            # Most tables are one block, which is not worth a thread.
            here = 2 if self.fast and dialect.heeds_ctrl_c(connection, selection) else 0
            blocks = threads.prefetched(blocks, interrupt, here)
        with closing(blocks):
            for block in blocks:
                yield self._settle(block(), selection)

    def _settle(self, raw: Sequence[pa.Array], selection: Selection) -> Chunk:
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
        """The extents as JSON, so that the next run starts from the same types."""
        return {name: [sorted(e.kinds), e.whole, e.scale] for name, e in self.extents.items()}

    def recall(self, remembered: dict[str, Any]) -> None:
        for name, (kinds, whole, scale) in remembered.items():
            self._learn(name, Extent(frozenset(kinds), whole, scale))

    def _learn(self, subject: str, extent: Extent) -> None:
        self.extents[subject] = self.extents.get(subject, Extent()) | extent


def _subject(column: Column) -> str:
    """What an extent is of. It says nothing of a column that has been declared anew."""
    return f"{column.name} {column.source_type}"


def empty(columns: Sequence[Column]) -> pa.Table:
    return pa.Table.from_batches(
        [], pa.schema([(column.name, types.to_arrow(column.type)) for column in columns])
    )


def _lost(before: pa.Array, after: pa.Array) -> dict[int, str]:
    rows = pc.indices_nonzero(pc.and_(after.is_null(), before.is_valid()))
    return dict(zip(rows.to_pylist(), map(fit.to_text, before.take(rows).to_pylist()), strict=True))


def _unfit_notes(lost: dict[Column, dict[int, str]], rows: int) -> pa.Array:
    notes: dict[int, dict[str, str]] = {}
    for column, texts in lost.items():
        for row, text in texts.items():
            notes.setdefault(row, {})[column.name] = text
    return pa.array([json.dumps(notes[row]) if row in notes else None for row in range(rows)], pa.string())

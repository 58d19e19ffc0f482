"""Take one read into a stage, and note what is learned on the way."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from sql_source.checks import Suite, Tally
from sql_source.core.chunk import POSITION, Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import TableInfo
from sql_source.core.schema import Column
from sql_source.extract.reader import empty
from sql_source.flow.feeds.column_names import ColumnNames
from sql_source.flow.feeds.feed import Reading
from sql_source.flow.feeds.screening import Screens
from sql_source.flow.running.context import Context
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.store import Sink


class Intake:
    def __init__(self, context: Context, reading: Reading, names: ColumnNames, stage: Stage) -> None:
        self.reading, self.names, self.stage, self._context = reading, names, stage, context
        self.marks: list[Any] = []
        self.altered: set[str] = set()  # source columns that did not come through unchanged
        self.tally: Tally | None = None
        self.is_complete = True
        self.is_guess = False  # no row came through the maps, so the columns are those from before them

    def take(self, info: TableInfo, suite: Suite, known: list[Column], sink: Sink, *, afresh: bool) -> None:
        """Add every chunk to the sink. `known` are the columns that the maps left last time."""
        plan, rows = self.reading.plan, 0
        is_numbered = (plan.merges and not plan.key_is_enforced) or suite.needs_arrival_order
        # Rows that are held already, or are old versions, must be sifted out before they can be judged.
        can_screen = suite.expectations and afresh and (plan.key_is_enforced or not plan.merges)
        with closing(self.reading.chunks) as chunks, ExitStack() as cleanup:
            screens = Screens(info.name, suite, cleanup) if can_screen else None
            for chunk in map(self.names.renamed, chunks):
                self._note(chunk, info)
                if not len(chunk.data):
                    continue
                places = np.arange(rows, rows + len(chunk.data), dtype=np.int64)
                sink.add(chunk.numbered(POSITION, places) if is_numbered else chunk)
                rows += len(chunk.data)
                if screens and not screens.add(chunk):
                    self.is_complete = False
                    break
            self.tally = screens.tally if screens and self.is_complete else None
        if not rows:
            self.is_guess = plan.is_mapped and not known
            sink.add(Chunk(empty(known), tuple(known), 0) if plan.is_mapped and known else chunk)

    def plan(self) -> Plan:
        """The reading's plan in the destination's names, for the columns that arrived."""
        plan, given = self.reading.plan, self.names.given
        staged = {column.name for column in self.stage.columns}
        final = plan.renamed({source: name for source, name in given.items() if name in staged})
        has_cursor = plan.cursor not in self.altered
        if plan.merges and not final.key:
            raise ConfigError(
                f"The key ({', '.join(plan.key)}) is not among the loaded columns, so rows cannot be merged. "
                "Keep those columns, masked if need be, or name another primary_key."
            )
        if plan.rereads and plan.disposition == "append" and not (final.key or has_cursor):
            raise ConfigError(
                f"The cursor {plan.cursor} is dropped or changed on the way, and the table has no key, so a "
                "row that is read again would look new. Keep the cursor, or name a primary_key."
            )
        return replace(
            final,
            cursor=final.cursor if has_cursor else None,
            source_columns=[given[name] for name in self.reading.schema.names],
            altered=sorted(given[name] for name in self.altered),
        )

    def _note(self, chunk: Chunk, info: TableInfo) -> None:
        if self._context.stopping.is_set():
            raise SourceError("The run was stopped.")
        info.rows_read += chunk.rows_read
        info.rows_filtered += chunk.rows_read - len(chunk.data)
        self.marks.append(chunk.mark)
        self.altered.update(chunk.altered)
        self._context.progress.advance(info.name, info.rows_read)

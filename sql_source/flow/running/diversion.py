"""Where many rows of a first load or a replace are bad, send them straight to the quarantine.

Otherwise they would be written to the stage, copied out and deleted, and the rest written once more.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sql_source.checks import Screen, Suite
from sql_source.core import duck
from sql_source.core.chunk import WORKING, Chunk
from sql_source.core.schema import TableSchema
from sql_source.load.quarantine import FAILED, LOAD_ID
from sql_source.load.stage import Stage

# The first chunk with so many rows must have such a share of them bad.
_LEAST_ROWS = 10_000
_LEAST_SHARE = 0.05


class Diversion:
    """A `Sink` that parts the rows between `stage` and `aside`. What it leaves, `judge` moves as usual."""

    def __init__(self, stage: Stage, table: str, suite: Suite, load_id: str, cleanup: ExitStack) -> None:
        self.aside = Stage(stage.store, may_become_table=True)
        cleanup.callback(self.aside.close)
        self._stage, self._table, self._suite, self._load_id = stage, table, suite, load_id
        self._db = cleanup.enter_context(duck.calculator())
        self._screen: Screen | None = None
        self._has_given_up = False

    def add(self, chunk: Chunk) -> None:
        self._stage.add(self._kept(chunk))

    def finish(self) -> None:
        if self.aside.rows:
            self.aside.finish()
        self._stage.finish()

    def _kept(self, chunk: Chunk) -> Chunk:
        data = chunk.data
        if self._has_given_up or (len(data) < _LEAST_ROWS and not self._screen):
            return chunk
        # Rows with working columns are yet to be sifted, and a column with no values has no sure type.
        if any(field.name in WORKING or field.type == pa.null() for field in data.schema):
            return chunk
        self._screen = self._screen or Screen(self._suite, TableSchema(self._table, chunk.columns), self._db)
        reasons = self._screen.reasons(data)
        if reasons is None or (not self.aside.rows and reasons.null_count > (1 - _LEAST_SHARE) * len(data)):
            self._has_given_up = True
            return chunk
        is_bad = pc.is_valid(reasons)
        bad = data.append_column(FAILED.name, reasons).filter(is_bad)
        load_ids = duck.to_arrow(self._db, f"SELECT {duck.literal(self._load_id)} FROM range({len(bad)})")
        bad = bad.add_column(data.num_columns, LOAD_ID.name, load_ids[0])
        self.aside.add(replace(chunk, data=bad, columns=(*chunk.columns, LOAD_ID, FAILED)))
        return replace(chunk, data=data.filter(pc.invert(is_bad)))

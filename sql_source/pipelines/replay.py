"""A table's quarantine as a source, so that its rows are judged again under today's checks."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import cast

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.change_set import ChangeSet, Disposition, Mode, Plan
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import journal
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Store
from sql_source.sources.source import ScanOptions, TableSource, WrappedSource
from sql_source.staging import quarantine, unfit
from sql_source.workspace import evolve


class QuarantineSource(WrappedSource):
    """Its rows have been through the maps already. A check's query still runs in the table's own source."""

    def __init__(self, source: TableSource, store: Store, table: str, state: TableState) -> None:
        super().__init__(source)
        self._store, self._table, self._state = store, table, state

    def gains_from_threads(self) -> bool:
        return False  # the rows come from the destination, so the source is not asked for connections

    def changes(self, options: ScanOptions) -> ChangeSet:
        state, tables = self._state, self._store.tables()
        table, kept = tables[self._table.lower()], tables[self._table.lower() + quarantine.SUFFIX]
        source_names = {ours: source for source, ours in state.names.items()}
        types = {column.name: column for column in kept.columns}
        columns = [types.get(column.name, column) for column in table.columns if column.name in source_names]
        padded = state.shape.padded if state.shape else ()
        as_read = (replace(c, name=source_names[c.name], is_padded=c.name in padded) for c in columns)
        schema = TableSchema(table.name, tuple(as_read))
        plan = Plan(
            "append" if state.disposition == "replace" else cast(Disposition, state.disposition),
            Mode.REPLAY,
            tuple(state.in_source_names(state.key)),
            cursor=source_names.get(state.cursor or ""),
            direction=state.direction,
            is_mapped=state.is_mapped,
            validity=tuple(state.validity),
        )
        rows = evolve.reshaped(quarantine.with_keys(self._store.relation(kept.name)), kept.columns, columns)
        if not (state.key and journal.UNFIT.name in tables):
            return ChangeSet(schema, plan, self._chunks(rows, schema.columns))
        # A value that became NULL is still unfit, and still unexpected.
        noted = unfit.with_notes(self._store, self._table, state.key, rows, source_names)
        return ChangeSet(schema, plan, self._chunks(noted, (*schema.columns, UNFIT)))

    def _chunks(self, rows: str, columns: tuple[Column, ...]) -> Generator[Chunk, None, None]:
        yield Chunk.empty([column for column in columns if column != UNFIT])
        with self._store.cursor() as db:
            for batch in duck.stream(db, f"FROM {rows}"):
                data = pa.Table.from_arrays(batch.columns, [column.name for column in columns])
                yield Chunk(data, columns, len(batch))

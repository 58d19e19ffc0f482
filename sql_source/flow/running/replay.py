"""Judge a table's quarantined rows again, under today's checks."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import cast

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.chunk import Chunk
from sql_source.core.schema import TableSchema
from sql_source.extract.reader import empty
from sql_source.flow.feeds.feed import Feed, Reading, Request
from sql_source.flow.running.table_load import TableLoad
from sql_source.load import evolve, quarantine
from sql_source.load.plan import Disposition, Plan


def replay(load: TableLoad) -> None:
    """The rows have been through the maps already, and the table's marks stay as they are."""
    request = load.request()
    load.resource = load.resource.with_feed(_Kept(load))
    intake, change = load.read(request)
    change.quarantine.release()
    change.warnings.clear()  # the source has not been looked at, so nothing is known of changes to it
    load.judge(intake, change)
    load.next_state = replace(load.next_state, shape=load.state.shape, progress=request.progress)
    load.info.disposition, load.info.mark = load.state.disposition, load.state.mark


class _Kept(Feed):
    def __init__(self, load: TableLoad) -> None:
        self._original, self._store, self._state = load.resource.feed, load.context.store, load.state
        self.origin, self._table = self._original.origin, load.name

    def open(self, request: Request) -> Reading:
        state, store, name = self._state, self._store, self._table + quarantine.SUFFIX
        source_names = {ours: source for source, ours in state.names.items()}
        table, kept = store.tables()[self._table.lower()], store.tables()[name.lower()]
        types = {column.name: column for column in kept.columns}
        columns = [types.get(column.name, column) for column in table.columns if column.name in source_names]
        schema = TableSchema(table.name, tuple(replace(c, name=source_names[c.name]) for c in columns))
        plan = Plan(
            "append" if state.disposition == "replace" else cast(Disposition, state.disposition),
            [source_names[column] for column in state.key],
            cursor=source_names.get(state.cursor or ""),
            falling=state.progress.get("cursor", {}).get("of", {}).get("falling", False),
            may_be_stale=True,
            is_mapped=state.is_mapped,
            validity=state.validity,
        )
        rows = evolve.reshaped(quarantine.with_keys(store.relation(name)), kept.columns, columns)
        return Reading(schema, plan, self._chunks(rows, schema))

    def query(self, sql: str) -> pa.Table:
        return self._original.query(sql)

    def _chunks(self, rows: str, schema: TableSchema) -> Generator[Chunk, None, None]:
        yield Chunk(empty(schema.columns), schema.columns, 0)
        with self._store.cursor() as db:
            for batch in duck.stream(db, f"FROM {rows}"):
                yield Chunk(pa.Table.from_arrays(batch.columns, schema.names), schema.columns, len(batch))

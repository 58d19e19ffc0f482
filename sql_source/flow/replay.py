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
from sql_source.flow.feed import Feed, Reading, Request
from sql_source.flow.table_load import TableLoad
from sql_source.load import evolve, quarantine
from sql_source.load.plan import Disposition, Plan


def replay(load: TableLoad) -> None:
    """The rows have been through the maps already, and the table's marks stay as they are."""
    original, load.resource = load.resource, load.resource.copy()
    load.resource.feed = _Kept(load, original.feed)
    _, change = load.read()
    change.quarantine.release()
    load.judge(change)
    load.next_state = replace(load.next_state, version=load.state.version + 1)


class _Kept(Feed):
    def __init__(self, load: TableLoad, original: Feed) -> None:
        self.origin, self._store, self._state = original.origin, load.context.store, load.state
        self._table = load.name + quarantine.SUFFIX
        self.query = original.query  # type: ignore[method-assign]

    def open(self, request: Request) -> Reading:
        state = self._state
        source_names = {name: source for source, name in state.names.items()}
        kept = {column.name: column for column in self._store.tables()[self._table.lower()].columns}
        table = self._store.tables()[self._table.removesuffix(quarantine.SUFFIX).lower()]
        columns = [kept.get(column.name, column) for column in table.columns if column.name in state.columns]
        schema = TableSchema(
            table.name, tuple(replace(column, name=source_names[column.name]) for column in columns)
        )
        cursor = state.progress.get("cursor", {}).get("of", {})
        plan = Plan(
            "append" if state.disposition == "replace" else cast(Disposition, state.disposition),
            [source_names[name] for name in state.key],
            cursor=cursor.get("column") if cursor.get("scale") != "text" else None,
            falling=cursor.get("falling", False),
            may_be_stale=True,
            validity=state.validity,
        )
        rows = quarantine.with_keys(self._store.relation(self._table))
        return Reading(schema, plan, self._chunks(evolve.reshaped(rows, kept.values(), columns), schema))

    def _chunks(self, rows: str, schema: TableSchema) -> Generator[Chunk, None, None]:
        yield Chunk(empty(schema.columns), schema.columns, 0)
        with self._store.cursor() as db:
            for batch in duck.stream(db, f"FROM {rows}"):
                yield Chunk(pa.Table.from_arrays(batch.columns, schema.names), schema.columns, len(batch))

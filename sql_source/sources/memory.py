"""Rows that are in memory already: dicts, an Arrow table or a DataFrame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.core.change_set import ChangeSet, Origin
from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.sources.maps import Mapper, to_table
from sql_source.sources.source import ScanOptions, TableSource
from sql_source.sources.values import fit, objects


class MemorySource(TableSource):
    def __init__(self, name: str, data: Any) -> None:
        self.origin = Origin("", "", name)
        self._chunk = to_chunk(name, data)
        self._schema = TableSchema(name, self._chunk.columns)

    def changes(self, options: ScanOptions) -> ChangeSet:
        # There is no source for the copy to equal, so rows are added unless the user says otherwise.
        hints = replace(options.hints, write_disposition=options.hints.write_disposition or "append")
        plan = hints.plan(self._schema)
        return ChangeSet(self._schema, plan, Mapper(hints, plan).apply([self._chunk]))


def to_chunk(name: str, data: Any) -> Chunk:
    if hasattr(data, "__arrow_c_stream__"):
        table = to_table(data)
        columns = dict(zip(table.column_names, map(fit.natural, table.columns), strict=True))
    elif isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        columns = {str(name): objects.from_objects([row.get(name) for row in data]) for name in names}
    else:
        raise ConfigError(
            "A pipeline loads a source, a resource, a list of those or of dicts, or a table in memory."
        )
    if not columns:
        raise ConfigError(f"The data for {name} has no columns.")
    table = pa.Table.from_arrays([array for array, _ in columns.values()], list(columns))
    return Chunk(table, tuple(Column(column, type_) for column, (_, type_) in columns.items()), len(table))

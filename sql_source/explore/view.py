"""A validator's view of its data: every column by name, but values only for those that checks have needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.checks.judging.groups import columns_read
from sql_source.core.results import Expectation
from sql_source.core.schema import TableSchema
from sql_source.explore import index_query
from sql_source.explore.assets.batch import Batch
from sql_source.explore.data import Relation, opened, schema_of, to_relation
from sql_source.explore.frames import library_of
from sql_source.explore.sql_rows import SqlRows
from sql_source.extract.files import FileSet

_WIDE = 50  # columns
_BULKY = ("BLOB", "JSON")


class View:
    def __init__(self, data: Any) -> None:
        self.source = opened(data)
        frame = data.rows if isinstance(data, Batch) else data
        self._index = frame.index if library_of(frame) == "pandas" else None
        self._held: Relation | None = None
        self._read: set[str] = set()

    @functools.cached_property
    def schema(self) -> TableSchema:
        return schema_of(self.source)

    @property
    def label(self) -> str:
        return self.source.label if isinstance(self.source, SqlRows) else "data"

    @property
    def row_labels(self) -> Callable[[list[int]], list[Any]] | None:
        """What rows are called, given their positions: pandas has an index, and a database no order."""
        if (index := self._index) is not None:
            return lambda positions: list(index[positions].tolist())
        return list if isinstance(self.source, pa.Table | FileSet) else None

    def source_query(self, expectation: Expectation, columns: list[str]) -> str | None:
        if not (isinstance(self.source, SqlRows) and self._held):
            return None
        own = dict(zip(self._held.schema.names, self.schema.names, strict=True))
        # With the types that the read found, or the source would be asked for them again.
        selection = self.source.selection.retyped({own[c.name]: c.type for c in self._held.schema.columns})
        rows = replace(self.source, selection=selection)
        return index_query.in_source(rows, expectation, [own[name] for name in columns])

    def relation(self, suite: Suite, result_format: str | dict[str, Any], more_to_come: bool) -> Relation:
        """Rows on which the suite can run. The source is read again only for a column that is not held."""
        if isinstance(self.source, pa.Table):
            self._held = self._held or to_relation(self.source)
            return self._held
        schema = self.schema
        wanted = self._read.union(
            schema.key, *(columns_read(c, schema, result_format) for c in suite.checks())
        )
        if self._held is None or wanted != self._read:
            # Someone who tries one check will try more, and one read costs less than one for each.
            if more_to_come and (self._held or len(schema.columns) <= _WIDE):
                wanted |= {column.name for column in schema.columns if column.type not in _BULKY}
            wanted = wanted or {min(schema.columns, key=lambda column: column.type in _BULKY).name}
            self._held, self._read = to_relation(self.source, wanted), wanted
        return self._held

"""A validator's view of its data: every column by name, but values only for those that checks have needed."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.checks.expectations import known_to_gx
from sql_source.core.duck import names, quote
from sql_source.core.results import Expectation
from sql_source.core.schema import TableSchema
from sql_source.explore import index_query
from sql_source.explore.assets.batch import Batch
from sql_source.explore.data import Relation, distinct_names, opened, schema_of, to_relation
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

    def relation(self, suite: Suite, more_to_come: bool = False) -> Relation:
        """Rows on which the suite can run. The source is read again only for a column that is not held."""
        schema = self.schema
        if isinstance(self.source, pa.Table):
            self._held = self._held or to_relation(self.source)
            return self._held
        wanted = self._read.union(schema.key, *(_columns(each, schema) for each in suite.expectations))
        if self._held is None or wanted != self._read:
            # Someone who tries one check will try more, and one read costs less than one for each.
            if more_to_come and (self._held or len(schema.columns) <= _WIDE):
                wanted |= {column.name for column in schema.columns if column.type not in _BULKY}
            wanted = wanted or {min(schema.columns, key=lambda column: column.type in _BULKY).name}
            self._held, self._read = self._filled_out(to_relation(self.source, wanted), wanted), wanted
        return self._held

    def _filled_out(self, rows: Relation, read: set[str]) -> Relation:
        """With NULL for each other column, so that checks of the table's shape see them all."""
        found = iter(rows.schema.columns)
        pairs = [(column, next(found) if column.name in read else None) for column in self.schema.columns]
        columns = [replace(column, type=stored.type) if stored else column for column, stored in pairs]
        schema = distinct_names(replace(self.schema, columns=tuple(columns)))
        values = [quote(stored.name) if stored else "NULL" for _, stored in pairs]
        rows.db.execute(
            f"CREATE VIEW whole({names(schema.names)}) AS SELECT {', '.join(values)} FROM {rows.sql}"
        )
        return replace(rows, sql="whole", schema=schema)


def _columns(expectation: Expectation, schema: TableSchema) -> set[str]:
    """The columns that a check may read: those that its arguments mention, or all if that cannot be told."""
    kwargs = expectation.kwargs
    if expectation.type.startswith(("expect_table_column", "expect_column_to_exist")):
        return set()
    is_open = not known_to_gx(expectation.type) or any(name.endswith("query") for name in kwargs)
    if is_open or "include_unexpected_rows" in str(kwargs) or "*" in str(kwargs.get("row_condition")):
        return set(schema.names)
    words = {word for name, value in kwargs.items() if name != "value_set" for word in _words(str(value))}
    return {name for name in schema.names if name in expectation.columns or _words(name) <= words}


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))

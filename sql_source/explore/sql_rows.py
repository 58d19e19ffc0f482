"""A selection of a database's rows, to check or to load."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from sql_source.core.chunk import Chunk
from sql_source.core.duck import quote
from sql_source.core.schema import TableSchema
from sql_source.extract.dialects.base import UNSIZED
from sql_source.extract.reader import Reader
from sql_source.extract.selection import Selection
from sql_source.extract.sizing import TooNarrow
from sql_source.flow.feeds.feed import Origin


@dataclass(frozen=True)
class SqlRows:
    """A `data.Stream`."""

    reader: Reader
    selection: Selection

    @property
    def schema(self) -> TableSchema:
        return without_unsized(self.selection.schema)

    @property
    def label(self) -> str:
        """What to call these rows in a query."""
        return quote(*filter(None, self.origin[1:]))

    def chunks(self, columns: Sequence[str], limit: int | None) -> Generator[Chunk, None, None]:
        rows = self.selection.only(columns)
        rows = rows if limit is None else rows.first(limit)
        try:
            yield from self.reader.chunks(self.reader.sized(rows))
        except TooNarrow as error:
            self.reader.widen(rows, error)
            raise

    @property
    def origin(self) -> Origin:
        table = self.selection.source
        schema = table.schema if isinstance(table, sa.Table) else None
        return Origin(self.reader.database.address, schema or "", self.selection.schema.name)


def without_unsized(schema: TableSchema) -> TableSchema:
    """Until it is read, a column whose type depends on its values counts as text."""
    columns = (replace(c, type="VARCHAR") if c.type.startswith(UNSIZED) else c for c in schema.columns)
    return replace(schema, columns=tuple(columns))

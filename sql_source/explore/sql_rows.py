"""A selection of a database's rows, to check or to load."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from sql_source.core.change_set import Origin
from sql_source.core.duck import quote
from sql_source.core.schema import TableSchema
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import UNSIZED
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.source import SqlTableSource


class SqlRows(SqlTableSource):
    """A SQL source whose selection is fixed, such as one batch of an asset."""

    def __init__(self, database: Database, selection: Selection) -> None:
        schema = selection.source.schema if isinstance(selection.source, sa.Table) else None
        origin = Origin(database.address, schema or "", selection.schema.name)
        super().__init__(database, origin, lambda _: selection)
        self.selection = selection

    @property
    def schema(self) -> TableSchema:
        return without_unsized(self.selection.schema)

    @property
    def label(self) -> str:
        """What to call these rows in a query."""
        return quote(*filter(None, self.origin[1:]))


def without_unsized(schema: TableSchema) -> TableSchema:
    """Until it is read, a column whose type depends on its values counts as text."""
    columns = (replace(c, type="VARCHAR") if c.type.startswith(UNSIZED) else c for c in schema.columns)
    return replace(schema, columns=tuple(columns))

"""A commit's writes, gathered by table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from sql_source.core.schema import TableSchema
from sql_source.destinations.store import RowSet, Write
from sql_source.workspace import evolve


@dataclass(frozen=True)
class Edit:
    """All of a commit's writes to one table."""

    before: TableSchema | None
    table: TableSchema  # the schema afterwards. With no columns, the table is dropped
    writes: tuple[Write, ...] = ()
    replace: bool = False  # none of the old rows stay

    @property
    def changes_types(self) -> bool:
        """Whether the rows that stay must be converted."""
        old = self.before.columns if self.before and not self.replace else ()
        return any(was.type != now.type for was, now in zip(old, self.table.columns, strict=False))

    def rewritten(self, old_rows: str) -> Edit:
        """The same change as a replace. DuckDB converts the old rows, so they widen alike everywhere."""
        assert self.before
        kept = RowSet(evolve.reshaped(old_rows, self.before.columns, self.table.columns), self.table.names)
        return replace(self, writes=(Write(self.table, kept), *self.writes), replace=True)


def gather(writes: Iterable[Write], tables: Mapping[str, TableSchema]) -> dict[str, Edit]:
    edits: dict[str, Edit] = {}
    for write in writes:
        name = write.table.name.lower()
        before = tables.get(name)
        edit = edits.get(name) or Edit(before, before or write.table, replace=before is None)
        if write.replace or not write.table.columns:
            edit = Edit(before, replace(write.table, name=edit.table.name), replace=True)
        edits[name] = replace(edit, table=_widened(edit.table, write.table), writes=(*edit.writes, write))
    return edits


def _widened(old: TableSchema, new: TableSchema) -> TableSchema:
    """The old schema with the new types and columns.

    Names keep their letter case, which matters to some databases though not to DuckDB.
    """
    arriving = {column.name.lower(): column for column in new.columns}
    kept = [replace(c, type=arriving.pop(c.name.lower(), c).type) for c in old.columns]
    return TableSchema(old.name, (*kept, *arriving.values()), new.key or old.key)

"""A table's shape. Types are spelled as DuckDB spells them, whatever the source or destination."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from sql_source.core.errors import unknown


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    source_name: str = ""  # before the naming convention, if that changed it
    source_type: str = ""  # as the source spells it, such as "VARCHAR(20)"
    nullable: bool = True


@dataclass(frozen=True)
class TableSchema:
    name: str
    columns: tuple[Column, ...]
    key: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def column(self, name: str) -> Column:
        """Find a column by the source's name for it, by its own, or by either in another letter case."""
        if column := self._by_name.get(str(name)):
            return column
        wanted = str(name).casefold()
        found = [c for c in self.columns if (c.source_name or c.name).casefold() == wanted]
        found = found or [c for c in self.columns if c.name.casefold() == wanted]
        if len(found) != 1:
            raise unknown("column", name, self.names, self.name)
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {c.name: c for c in self.columns} | {c.source_name or c.name: c for c in self.columns}

"""A table's shape. Types are spelled as DuckDB spells them, whatever the source or destination."""

from __future__ import annotations

from dataclasses import dataclass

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
        for spell in (str, str.casefold):
            wanted = spell(str(name))
            found = [c for c in self.columns if spell(c.source_name or c.name) == wanted]
            found = found or [c for c in self.columns if spell(c.name) == wanted]
            if len(found) == 1:
                return found[0]
        raise unknown("column", name, self.names, self.name)

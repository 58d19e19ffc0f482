"""A table's columns and key. Types have DuckDB's names, whatever the source or destination."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sql_source.core.errors import unknown


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    source_name: str = ""  # before the naming convention, if that changed it
    source_type: str = ""  # the source's name for the type, such as "VARCHAR(20)"
    nullable: bool = True
    # The unit, such as "ms", of a time that SQLite stores as a number. It is not stored or compared.
    unit: str = field(default="", compare=False)
    # The source fills its values with spaces that it then ignores, as in char(n).
    is_padded: bool = field(default=False, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "type": self.type,
            "source_name": self.source_name,
            "source_type": self.source_type,
            "nullable": self.nullable,
            "is_padded": self.is_padded,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Column:
        declared = data["source_name"], data["source_type"], data["nullable"]
        return cls(data["name"], data["type"], *declared, is_padded=data["is_padded"])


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

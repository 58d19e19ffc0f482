"""A table in the destination, as it stands before a load."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sql_source.core.duck import quote
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations.state import TableState
from sql_source.destinations.store import RowSet, Store
from sql_source.workspace import evolve


@dataclass(frozen=True)
class Copy:
    store: Store
    pipeline: str  # that is loading it
    name: str
    schema: TableSchema | None  # None if there is no such table yet
    state: TableState
    is_replaced: bool  # its rows and its quarantine give way to those of this load
    load_columns: tuple[Column, ...] = ()  # that it has, or is to get

    @property
    def kept_columns(self) -> tuple[Column, ...]:
        """The columns of the rows that stay."""
        return self.schema.columns if self.schema and not self.is_replaced else ()

    def rows(
        self,
        columns: Sequence[Column],
        validity: Sequence[str],
        matching: RowSet | None = None,
        read: Collection[str] | None = None,
    ) -> str:
        """The current rows, in these columns and types. With scd2's `validity` columns, the open ones.

        Args:
            matching: Only rows equal to one of these are needed, though others may come too.
            read: Only these columns are needed, and the others may be NULL.
        """
        if read is not None:
            rows = self.store.projection(self.name, {*read, *self._closed(validity)})
        else:
            rows = self.store.relation(self.name, self._usable(matching, columns))
        return self._current(rows, columns, validity)

    def parts(
        self, columns: Sequence[Column], validity: Sequence[str], matching: RowSet, rows: int
    ) -> list[str]:
        """The same as `rows`, in pieces of about so many rows."""
        parts = self.store.parts(self.name, self._usable(matching, columns), rows)
        return [self._current(part, columns, validity) for part in parts]

    def _usable(self, matching: RowSet | None, columns: Sequence[Column]) -> RowSet | None:
        """A column that is new, or changes type, cannot be looked up."""
        stored = {column.name: column.type for column in self.kept_columns}
        unchanged = {column.name for column in columns if stored.get(column.name) == column.type}
        usable = [name for name in matching.columns if name in unchanged] if matching else []
        return RowSet(matching.relation, usable) if matching and usable else None

    def _closed(self, validity: Sequence[str]) -> list[str]:
        return [column.name for column in self.kept_columns if column.name in validity[1:]]

    def _current(self, rows: str, columns: Sequence[Column], validity: Sequence[str]) -> str:
        if closed := self._closed(validity):
            rows = f"(FROM {rows} WHERE {quote(*closed)} IS NULL)"
        return evolve.reshaped(rows, self.kept_columns, columns)

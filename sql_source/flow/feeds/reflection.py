"""A SQL table or query as the user described it, reflected afresh for each run."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import ConfigError, SourceError
from sql_source.extract import catalog
from sql_source.extract.database import Database, Interrupted
from sql_source.extract.selection import Selection
from sql_source.flow.hints import Hints


@dataclass
class Reflection:
    """The tables of one schema. Those that a run expects are reflected together, on first need."""

    database: Database
    schema: str | None = None
    metadata: sa.MetaData | None = None  # the user's, whose tables are taken as they are
    table_adapter: Callable[[sa.Table], Any] | None = None
    type_adapter: Callable[[Any], Any] | None = None
    query_adapter: Callable[..., Any] | None = None
    _expected: set[str] = field(default_factory=set)
    _tables: dict[str, sa.Table] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def expect(self, name: str) -> None:
        self._expected.add(name)

    def forget(self) -> None:
        self._expected.clear()
        self._tables.clear()

    def declared(self, name: str) -> sa.Table | None:
        tables = self.metadata.tables.values() if self.metadata else ()
        return next((table for table in tables if table.name == name and table.schema == self.schema), None)

    def select(self, name: str, hints: Hints) -> Selection:
        table = self._table(name).to_metadata(sa.MetaData()) if self._adapts else self._table(name)
        if self.type_adapter:
            catalog.retype(table, self.type_adapter)
        adapted = self.table_adapter(table) if self.table_adapter else None
        if isinstance(adapted, sa.Subquery | sa.Select):
            return catalog.select_statement(
                self.database, name, sa.select(adapted) if isinstance(adapted, sa.Subquery) else adapted
            )
        table = adapted if isinstance(adapted, sa.Table) else table
        selection = catalog.select_table(self.database, table)
        return self._with_query(selection, table, hints) if self.query_adapter else selection

    @property
    def _adapts(self) -> bool:
        return bool(self.type_adapter or self.table_adapter)

    def _with_query(self, selection: Selection, table: sa.Table, hints: Hints) -> Selection:
        assert self.query_adapter
        arguments = (sa.select(table), table, hints.incremental, self.database.engine)
        takes_all = len(inspect.signature(self.query_adapter).parameters) >= len(arguments)
        statement = self.query_adapter(*(arguments if takes_all else arguments[:2]))
        if not isinstance(statement, sa.ClauseElement):
            raise ConfigError(
                "query_adapter_callback must return the query, as a SQLAlchemy select() or text()."
            )
        adapted = catalog.select_statement(self.database, table.name, statement)
        # The key survives a filter, but not a join, which may repeat it.
        is_filter = isinstance(statement, sa.Select) and list(statement.get_final_froms()) == [table]
        key = (
            selection.schema.key
            if is_filter and set(selection.schema.key) <= set(adapted.schema.names)
            else ()
        )
        return replace(adapted, schema=replace(adapted.schema, key=key))

    def _table(self, name: str) -> sa.Table:
        if (declared := self.declared(name)) is not None:
            return declared
        with self._lock:
            if name not in self._tables and (others := self._expected - {name}):
                self._expected.clear()
                try:
                    self._tables |= catalog.reflect(self.database, self.schema, sorted({name, *others}))
                except Interrupted:
                    raise
                except SourceError:  # one bad table must not stop the others, so each goes alone
                    pass
            if name not in self._tables:
                (spelled,) = catalog.resolve(self.database, self.schema, [name])
                self._tables[name] = catalog.reflect(self.database, self.schema, [spelled])[spelled]
            return self._tables[name]

"""A SQL table or query as the user described it, reflected afresh for each run."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import ConfigError, SourceError
from sql_source.sources.hints import Hints
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Blocked, Database, Interrupted
from sql_source.sources.sql.schemas import Schemas
from sql_source.sources.sql.selection import Selection


@dataclass
class Reflection:
    """The tables of one schema. Those that a run expects are reflected together, on first need."""

    database: Database
    schema: str | None = None
    metadata: sa.MetaData | None = None  # the user's, whose tables are taken as they are
    table_adapter: Callable[[sa.Table], Any] | None = None
    type_adapter: Callable[[Any], Any] | None = None
    query_adapter: Callable[..., Any] | None = None
    is_whole_schema: bool = False
    among: Schemas | None = None  # all that its source has listed, if those are several
    listed: frozenset[str] = frozenset()  # the whole schema's tables, when the source was made
    missing: set[str] = field(default_factory=set)  # those that were named then, and had left the source
    _in_run: set[str] = field(default_factory=set)
    _expected: set[str] = field(default_factory=set)
    _tables: dict[str, sa.Table] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def expect(self, name: str) -> None:
        self._in_run.add(name)
        self._expected |= {name} - self.missing

    def forget(self) -> None:
        self._in_run.clear()
        self._expected.clear()
        self._tables.clear()

    @property
    def origin_schema(self) -> str:
        return "" if self.schema == self.database.dialect.default_schema else self.schema or ""

    def departed(self, names: Collection[str], schema: str) -> set[str]:
        """It asks the source only about tables that its list lacks, which may be views."""
        if schema != self.origin_schema:
            other = schema or self.database.dialect.default_schema
            return (
                catalog.lacking(self.database, other, names)
                if self.among and self.among.includes(other)
                else set()
            )
        doubted = set(names) - self.listed if self.is_whole_schema else set()
        return catalog.lacking(self.database, self.schema, doubted) if doubted else set()

    def declared(self, name: str) -> sa.Table | None:
        tables = self.metadata.tables.values() if self.metadata else ()
        return next((table for table in tables if table.name == name and table.schema == self.schema), None)

    def select(self, name: str, hints: Hints) -> Selection:
        table = self._table(name).to_metadata(sa.MetaData()) if self._adapts else self._table(name)
        if self.type_adapter:
            catalog.retype(table, self.type_adapter)
        adapted = self.table_adapter(table) if self.table_adapter else None
        if isinstance(adapted, sa.Subquery | sa.Select):
            return self._described(
                table, sa.select(adapted) if isinstance(adapted, sa.Subquery) else adapted, name
            )
        table = adapted if isinstance(adapted, sa.Table) else table
        selection = catalog.select_table(self.database, table)
        if self.query_adapter:
            return self._with_query(selection, table, hints)
        # A child that loads as a table of its own would otherwise arrive a second time, in its parent.
        return self.database.dialect.without_children(selection, self._in_run if self.is_whole_schema else ())

    @property
    def is_adapted(self) -> bool:
        return bool(self._adapts or self.query_adapter)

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
        adapted = self._described(table, statement, table.name)
        # The key survives a filter, but not a join, which may repeat it.
        is_filter = isinstance(statement, sa.Select) and list(statement.get_final_froms()) == [table]
        key = (
            selection.schema.key
            if is_filter and set(selection.schema.key) <= set(adapted.schema.names)
            else ()
        )
        return replace(adapted, schema=replace(adapted.schema, key=key))

    def _described(self, table: sa.Table, statement: Any, name: str) -> Selection:
        """Describe an adapter's statement, after checking that the reflected types in it still hold."""
        if (reflected := catalog.select_table(self.database, table)).definition:
            with self.database.reading(reflected.only(())):
                pass
        return catalog.select_statement(self.database, name, statement)

    def _table(self, name: str) -> sa.Table:
        if (declared := self.declared(name)) is None:
            return self._reflected(name)
        if self.query_adapter:  # its conditions may name the columns of the user's own Table
            return declared
        table = declared.to_metadata(sa.MetaData())
        try:
            found = self._reflected(name).info
        except Interrupted:
            raise
        except (ConfigError, SourceError):  # a table may be declared because it cannot be reflected
            return table
        table.info.update({fact: found.get(fact) for fact in ("is_table", "identity", "has_row_versions")})
        return table

    def _reflected(self, name: str) -> sa.Table:
        with self._lock:
            if name not in self._tables and (others := self._expected - {name}):
                self._expected.clear()
                try:
                    found = catalog.reflect(self.database, self.schema, sorted({name, *others}))
                    # SQLite describes a table that is gone as one with no columns.
                    self._tables |= {other: table for other, table in found.items() if table.columns}
                except SourceError as error:  # one bad or locked table must not stop the others
                    if isinstance(error, Interrupted) and type(error) is not Blocked:
                        raise
            if name not in self._tables:
                (source_name,) = catalog.resolve(self.database, self.schema, [name])
                self._tables[name] = catalog.reflect(self.database, self.schema, [source_name])[source_name]
            return self._tables.pop(name)  # another try reflects it afresh, as it may have changed

"""How a dataset in a SQL database is named, typed and connected to. Reading and writing both build on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.change_set import Origin
from sql_source.core.config import Config
from sql_source.destinations.remote import RemoteStore
from sql_source.destinations.sql.capabilities import Capabilities
from sql_source.destinations.sql.catalog import Catalog
from sql_source.destinations.sql.server import Server
from sql_source.destinations.storage_types import StoredColumn
from sql_source.sources.sql.selection import Selection, raw

UNTYPED = raw(sa.null()).type


class SqlDataset(RemoteStore):
    capabilities: Capabilities
    catalog_class = Catalog
    has_schemas = True
    reflects_storage_types = True  # reflection gives back each type as it was declared
    reads_wait_for_ddl = False  # the source's dialect sees to it, in fewer round trips
    isolation: str | None = None  # for a commit: a user's Engine may be set to commit every statement

    def __init__(self, server: Server, dataset: str, config: Config, write: bool) -> None:
        self.server, self.dataset = server, dataset
        self.schema = dataset if self.has_schemas else None
        narrows = self.capabilities.narrows if self.reflects_storage_types else None
        self.catalog = self.catalog_class(server.dialect, self.schema, narrows)
        super().__init__(str(server), config, write)

    def label(self, table: str) -> str:
        return ".".join(map(self.quote, filter(None, (self.schema, table))))

    def is_origin(self, table: str, origin: Origin) -> bool:
        ours, theirs, schema = self.server.address, origin.address, origin.schema
        if self.server.dialect.schemas_are_databases:  # any of them leads to the whole server
            (ours, _, _), (theirs, _, database) = ours.rpartition("/"), theirs.rpartition("/")
            schema = schema or database
        if ours != theirs or table.lower() != origin.table.lower():
            return False
        return not self.schema or self.schema == (schema or self.server.engine.dialect.default_schema_name)

    def quote(self, name: str) -> str:
        quoted = self.server.engine.dialect.identifier_preparer.quote_identifier(name)
        return quoted if quoted.count("%") == name.count("%") else quoted.replace("%%", "%")

    @contextmanager
    def reading(self, table: Selection, *, is_single: bool) -> Iterator[sa.Connection]:
        """A session to read a table in. With `is_single`, it serves only one query."""
        if self.reads_wait_for_ddl:
            with self.server.reading(table, is_single=is_single) as connection:
                yield connection
            return
        with self.server.connect(f"read {table.schema.name}") as connection:
            # Wait for any DDL first: a read that waited itself could find a rewritten table empty.
            connection.execute(table.first(0).count()).close()
            yield connection

    @contextmanager
    def writing(self, doing: str = "write to it") -> Iterator[sa.Connection]:
        with self.server.transaction(doing, self.isolation) as connection:
            self._begin(connection)
            yield connection

    def sql_type(self, storage_type: str) -> Any:
        """SQLAlchemy's type for a storage type. By default, values pass it untouched."""
        return UNTYPED

    def parameter(self, column: StoredColumn) -> str:
        """SQL that gives a column's values as the driver takes them. Python has no infinite date."""
        name = duck.quote(column.name)
        is_plain = column.storage_type in (*types.INTEGERS, *types.FLOATS, "BLOB", "BOOLEAN")
        return name if is_plain else f"CAST({name} AS VARCHAR)"

    def _begin(self, connection: sa.Connection) -> None:
        """Set a transaction up for writing."""

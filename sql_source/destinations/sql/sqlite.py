"""SQLite. It has no schemas, so a file holds one dataset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import ConfigError
from sql_source.destinations import ddl, local_paths
from sql_source.destinations.sql import catalog
from sql_source.destinations.sql.capabilities import Capabilities, Unsupported
from sql_source.destinations.sql.catalog import Catalog, StoredTable
from sql_source.destinations.sql.server import run
from sql_source.destinations.sql.store import SqlStore
from sql_source.destinations.sql.writer import TableChange, Writer
from sql_source.destinations.storage_types import StoredColumn

_CAPABILITIES = Capabilities(
    declared={"BIGINT": "INTEGER", "DOUBLE": "REAL", "VARCHAR": "TEXT", "BLOB": "BLOB"},
    unsupported={"DOUBLE": Unsupported("NaN or -0.0", "isnan({0}) OR ({0} = 0 AND signbit({0}))")},
    lossy=r"^(?!.*(INT|CHAR|CLOB|TEXT|BLOB|REAL|FLOA|DOUB))",  # any other turns '1.50' into 1.5
)
_CASCADING = """
    SELECT k."table" FROM pragma_foreign_keys p, sqlite_master t, pragma_foreign_key_list(t.name) k
    WHERE p.foreign_keys AND t.type = 'table' AND k.on_delete NOT IN ('RESTRICT', 'NO ACTION')
"""
# A skip takes RAISE(IGNORE) or ON CONFLICT. A column's name may match too, which costs only a count.
_INTERCEPTED = "SELECT tbl_name FROM sqlite_master WHERE sql LIKE '%IGNORE%' OR sql LIKE '%CONFLICT%'"
_DEFINITIONS = """
    SELECT sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND sql IS NOT NULL
    ORDER BY type != 'table', rowid
"""


class SqliteCatalog(Catalog):
    def computed_columns(self, connection: sa.Connection, metadata: sa.MetaData) -> set[tuple[str, str]]:
        query = "SELECT name FROM pragma_table_xinfo(?) WHERE hidden"
        return {
            (table, column)
            for table in metadata.tables
            for column in connection.exec_driver_sql(query, (table,)).scalars()
        }


class SqliteWriter(Writer):
    def insert(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        statement = f"INSERT INTO {target} ({self.names(columns)}) VALUES ({', '.join('?' * len(columns))})"
        for batch in self.tuples(columns, rows):
            self.connection.exec_driver_sql(statement, batch)

    def matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> str:
        """EXISTS would scan the table. In someone else's, a collation such as NOCASE may match too much."""
        sides = [self.names(equal)] if equal else []
        if any(column.foreign_type is not None for column in equal):
            sides.append(", ".join(f"{self.store.quote(column.name)} COLLATE BINARY" for column in equal))
        conditions = [f"({side}) IN (SELECT {self.names(equal)} FROM {keys})" for side in sides]
        conditions += [f"{self.store.quote(column.name)} IS NULL" for column in null]
        return f"FROM {target} WHERE {' AND '.join(conditions)}"

    def retype(self, target: str, change: TableChange, columns: Sequence[StoredColumn]) -> None:
        """SQLite cannot alter a type, so the emptied table is made again, with its indexes and triggers."""
        ask = self.connection.exec_driver_sql
        table, *others = ask(_DEFINITIONS, (change.new.name,)).scalars()
        found = ask("SELECT name, type FROM pragma_table_info(?)", (change.new.name,))
        declared = {column.name: column.type for column in found}
        for column in columns:
            table = ddl.retyped(table, column.name, declared[column.name], self.declaration(column))
        for statement in (f"DROP TABLE {target}", table, *others):
            self.run(statement)

    def cascading(self) -> Iterable[str]:
        return self.run(_CASCADING).scalars()

    def intercepted(self) -> Iterable[str]:
        return self.run(_INTERCEPTED).scalars()


class SqliteStore(SqlStore):
    capabilities, writer, has_schemas = _CAPABILITIES, SqliteWriter, False
    catalog_class = SqliteCatalog

    def probe_writing(self) -> None:
        """A transaction would create the file, or wait for a load that is running."""
        local_paths.require_writable_database(self._file)

    def _open(self, write: bool) -> None:
        self.location = str(self._file)
        if write:
            with suppress(OSError):  # connecting will say so
                self._file.parent.mkdir(parents=True, exist_ok=True)
        super()._open(write)

    def _commits(self) -> int:
        return super()._commits() if self._file.exists() else 0  # connecting would create it

    def _describe(self) -> dict[str, StoredTable]:
        if not self._file.exists():
            return {}
        owner = self._notes().get(catalog.HEADER, self._header())["dataset"]
        if owner != self.dataset:
            raise ConfigError(
                f"{self._file} holds the dataset {owner}, and a SQLite file has room for only one. "
                f"Give {self.dataset} a file of its own."
            )
        return super()._describe()

    def _begin(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not driver.in_transaction:  # the driver begins none before DDL
            run(connection, "BEGIN IMMEDIATE")

    @property
    def _file(self) -> Path:
        return Path(self.server.url.database or "").resolve()


STORE = SqliteStore

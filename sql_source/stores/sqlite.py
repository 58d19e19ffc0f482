"""SQLite. It has no schemas, so a file holds one dataset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import ConfigError
from sql_source.stores import catalog
from sql_source.stores.capacity import Capacity, Lack
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore
from sql_source.stores.writer import Writer

_CAPACITY = Capacity(
    declared={"BIGINT": "INTEGER", "DOUBLE": "REAL", "VARCHAR": "TEXT", "BLOB": "BLOB"},
    lacks={"DOUBLE": Lack("NaN or -0.0", "isnan({0}) OR ({0} = 0 AND signbit({0}))")},
    lossy=r"^(?!.*(INT|CHAR|CLOB|TEXT|BLOB|REAL|FLOA|DOUB))",  # any other turns '1.50' into 1.5
)
_CASCADING = """
    SELECT k."table" FROM pragma_foreign_keys p, sqlite_master t, pragma_foreign_key_list(t.name) k
    WHERE p.foreign_keys AND t.type = 'table' AND k.on_delete NOT IN ('RESTRICT', 'NO ACTION')
"""


class SqliteWriter(Writer):
    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        statement = f"INSERT INTO {target} ({self.names(columns)}) VALUES ({', '.join('?' * len(columns))})"
        for batch in self.tuples(columns, rows):
            self.connection.exec_driver_sql(statement, batch)

    def deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        """EXISTS would scan the table. In someone else's, a collation such as NOCASE may match too much."""
        sides = [self.names(equal)] if equal else []
        if any(column.foreign_type is not None for column in equal):
            sides.append(", ".join(f"{self.store.quote(column.name)} COLLATE BINARY" for column in equal))
        conditions = [f"({side}) IN (SELECT {self.names(equal)} FROM {keys})" for side in sides]
        conditions += [f"{self.store.quote(column.name)} IS NULL" for column in null]
        return f"DELETE FROM {target} WHERE {' AND '.join(conditions)}"

    def cascading(self) -> Iterable[str]:
        return self.run(_CASCADING).scalars()


class SqliteStore(SqlStore):
    capacity, writer, has_schemas = _CAPACITY, SqliteWriter, False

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

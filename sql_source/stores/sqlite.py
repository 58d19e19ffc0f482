"""SQLite. It has no schemas, so a file holds one dataset."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core.errors import ConfigError, DestinationError
from sql_source.stores import catalog, lending
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore


class SqliteStore(SqlStore):
    declared: Any = {"BIGINT": "INTEGER", "DOUBLE": "REAL", "VARCHAR": "TEXT", "BLOB": "BLOB"}  # noqa: RUF012
    lacks: ClassVar[Any] = {"DOUBLE": ("NaN or -0.0", "isnan({0}) OR ({0} = 0 AND signbit({0}))")}
    lossy = r"^(?!.*(INT|CHAR|CLOB|TEXT|BLOB|REAL|FLOA|DOUB))"  # any other turns '1.50' into 1.5

    @property
    def schema(self) -> None:
        return None

    @property
    def _file(self) -> Path:
        return Path(self.server.url.database or "")

    def _open(self, write: bool) -> None:
        self.location = str(self._file)
        if write:
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise DestinationError(
                    f"{self._file} cannot be created: {error}. Choose a folder that you may write to."
                ) from None
        super()._open(write)

    def _describe(self) -> dict[str, StoredTable]:
        if not self._file.exists():
            return {}
        with self.server.transaction("list its tables") as connection:
            notes = self.catalog.notes(connection) if catalog.NAME in self.catalog.names(connection) else {}
        if (owner := notes.get(catalog.HEADER, self._header())["dataset"]) != self.dataset:
            raise ConfigError(
                f"{self._file} holds the dataset {owner}, and a SQLite file has room for only one. "
                f"Give {self.dataset} a file of its own."
            )
        return super()._describe()

    def _begin(self, connection: sa.Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not driver.in_transaction:  # the driver begins none before DDL
            run(connection, "BEGIN IMMEDIATE")

    def _insert(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        names, marks = ", ".join(self.quote(column.name) for column in columns), ", ".join("?" * len(columns))
        for batch in lending.tuples(self, columns, rows):
            connection.exec_driver_sql(f"INSERT INTO {target} ({names}) VALUES ({marks})", batch)

    def _deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        """EXISTS would scan the table."""
        names = ", ".join(self.quote(column.name) for column in equal)
        conditions = [f"({names}) IN (SELECT {names} FROM {keys})"] if equal else []
        conditions += [f"{self.quote(column.name)} IS NULL" for column in null]
        return f"DELETE FROM {target} WHERE {' AND '.join(conditions)}"


def engine_options(url: sa.URL, patience: float) -> tuple[sa.URL, dict[str, Any]]:
    if url.database in (None, "", ":memory:"):
        raise ConfigError("A SQLite destination is a file. Give its path.")
    path = Path(str(url.database)).expanduser().resolve()

    def connect() -> sqlite3.Connection:
        return sqlite3.connect(path, timeout=patience, check_same_thread=False)

    # With `uri`, the source's dialect does not insist that the file exists.
    return url.set(database=str(path), query={"uri": "true"}), {"creator": connect}


STORE = SqliteStore

"""A destination database. It is reached and read as a source is, and may also be written to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.core.credentials import to_url
from sql_source.core.errors import DestinationError, SourceError
from sql_source.extract.database import Database

_GRANT = "Let this login create tables in the dataset, and read and write them."
_REMEDIES = {
    ("permission denied", "command denied", "to database", "must be owner"): _GRANT,
    ("lock timeout", "lock wait timeout", "is locked"): (
        "Another run or a long transaction holds it. Run again, or wait longer with lock_timeout."
    ),
    ("depend on it",): "Its columns have changed: drop the views on it, and run again.",
    ("unable to open", "readonly"): "Choose a file that you may write to.",
    ("read-only",): "Load into the primary server.",
    ("no space", "is full"): "Free some disk space, and run again.",
}


class Server(Database):
    patience: float  # seconds to wait for a lock

    @classmethod
    def at(cls, credentials: Any, patience: float) -> Server:
        engine = credentials if isinstance(credentials, sa.Engine) else None
        url = engine.url if engine else to_url(credentials)
        options: dict[str, Any] = {}
        if url.get_backend_name() == "sqlite" and not engine:  # a source's file is opened read-only
            from sql_source.stores.sqlite import engine_options

            url, options = engine_options(url, patience)
        elif url.get_backend_name() == "duckdb":
            options = {"connect_args": {"read_only": False}}
        server = cls(url, options, 4, engine)
        server.patience = patience
        return server

    @contextmanager
    def transaction(self, doing: str) -> Iterator[sa.Connection]:
        """Commits when the block ends. `doing` completes "Could not ..." if it fails."""
        with self._explained("connect to it"):
            connection = self.engine.connect()
        with self._explained(doing, connection), connection:
            try:
                # A user's Engine may be set to commit every statement.
                if connection.dialect.name in ("postgresql", "mysql", "mariadb"):
                    is_mysql = connection.dialect.name != "postgresql"
                    connection.execution_options(
                        isolation_level="REPEATABLE READ" if is_mysql else "READ COMMITTED"
                    )
                connection.begin()
                yield connection
                connection.commit()
            except BaseException:
                if self.dialect.default_port:
                    connection.invalidate()  # it may be in the middle of a statement
                raise

    @contextmanager
    def _explained(self, doing: str, connection: sa.Connection | None = None) -> Iterator[None]:
        try:
            with super()._explained(doing, connection):
                yield
        except SourceError as error:
            message = str(error).replace("Source", "Destination", 1)
            for words, remedy in _REMEDIES.items():
                if any(word in message.lower() for word in words):
                    cause = message if message.count(". ") == 0 else message.rpartition(". ")[0]
                    message = f"{cause.rstrip('.')}. {remedy}"
                    break
            raise DestinationError(message) from None


def run(connection: sa.Connection, statement: str) -> sa.CursorResult[Any]:
    """Run SQL in which `%` and `:` mean nothing special."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

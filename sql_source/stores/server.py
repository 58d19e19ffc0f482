"""A destination database. It is reached and read as a source is, and may also be written to."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.core.credentials import to_url
from sql_source.core.errors import ConfigError, DestinationError, SourceError
from sql_source.extract.database import Database

_REMEDIES = {
    ("permission denied", "command denied", "to database", "must be owner"): (
        "Let this login create tables in the dataset, and read and write them."
    ),
    ("lock timeout", "lock wait timeout", "is locked"): (
        "Another run or a long transaction is in the way. Run again, or wait longer with lock_timeout."
    ),
    ("depend on it",): "Its columns have changed, so drop the views on it and run again.",
    ("unable to open", "readonly"): "Choose a file that you may write to.",
    ("read-only", "read only"): "Load into the primary server, with a login that may write.",
    ("no space", "is full"): "Free some disk space, and run again.",
    ("violates", "constraint", "duplicate entry", "cannot be null"): (
        "The table has a rule that these rows break. Drop the rule, or keep such rows out with a check."
    ),
}


class Server(Database):
    role, remedies = "Destination", _REMEDIES | Database.remedies

    def __init__(self, credentials: Any, patience: float) -> None:
        self.patience = patience  # seconds to wait for a lock
        engine = credentials if isinstance(credentials, sa.Engine) else None
        url, options = engine.url if engine else to_url(credentials), {}
        # A source's file is opened read-only, and ours must not be.
        if url.get_backend_name() == "duckdb":
            options = {"connect_args": {"read_only": False}}
        elif url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ConfigError("A SQLite destination is a file. Give its path.")
            engine = engine or sa.create_engine(
                url, poolclass=sa.NullPool, connect_args={"timeout": patience}
            )
        super().__init__(url, options, 4, engine)

    @contextmanager
    def transaction(
        self, doing: str, isolation: str | None = None, *, ends_session: bool = False
    ) -> Iterator[sa.Connection]:
        """Commits when the block ends. `doing` completes "Could not ..." if it fails.

        With `ends_session`, no later user of the Engine inherits the session's settings and locks.
        """
        with self._explained("connect to it"):
            connection = self.engine.connect()
        with self._explained(doing, connection), connection:
            try:
                if isolation:
                    connection.execution_options(isolation_level=isolation)
                connection.begin()
                yield connection
                connection.commit()
            except BaseException:
                connection.invalidate()  # it may be in the middle of a statement
                raise
            if ends_session:
                connection.invalidate()

    @contextmanager
    def _explained(self, doing: str, connection: sa.Connection | None = None) -> Iterator[None]:
        try:
            with super()._explained(doing, connection):
                yield
        except SourceError as error:
            raise DestinationError(str(error)) from None


class Answer:
    """The result of a user's query, which outlives its connection."""

    def __init__(self, result: sa.CursorResult[Any]) -> None:
        self.description = result.cursor.description if result.returns_rows else None
        self._rows = iter([tuple(row) for row in result] if result.returns_rows else [])

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


def run(connection: sa.Connection, statement: str) -> sa.CursorResult[Any]:
    """Run SQL in which `%` and `:` mean nothing special."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

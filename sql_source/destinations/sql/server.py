"""A destination database. It is reached and read as a source is, and may also be written to."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from sql_source.core.credentials import redact, to_url
from sql_source.core.errors import ConfigError, DestinationError, SourceError
from sql_source.core.watchdog import Watchdog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects import base
from sql_source.sources.sql.dialects.base import Timeouts
from sql_source.sources.sql.dialects.sqlite import SqliteDialect
from sql_source.sources.sql.selection import Selection

_CONNECTIONS = 6  # a commit's own, its three streams, and those that read meanwhile
_LOG_AFTER = 10  # seconds
_WAIT_LONGER = "Another run or a long transaction is in the way. Run again, or wait longer with lock_timeout."
# The dialects' other advice is about reading a source.
_ABOUT_CONNECTING = (base.CHECK_LOGIN, base.CHECK_HOST, base.CHECK_TLS, base.CHECK_DATABASE, base.USE_UTF8)
_REMEDIES = {
    ("row-level security",): "Load with a login that owns the table without FORCE, or that has BYPASSRLS.",
    ("replica identity",): "Give the table a primary key, or REPLICA IDENTITY FULL.",
    ("row size too large",): (
        "Leave out some text columns. Or turn innodb_strict_mode off, or grant SESSION_VARIABLES_ADMIN so "
        "that a load can: then only a row that is too large is refused."
    ),
    ("permission denied", "command denied", "to database", "must be owner"): (
        "Let this login create tables in the dataset, and read and write them."
    ),
    ("lock timeout", "lock wait timeout", "is locked"): _WAIT_LONGER,
    ("depend on it",): "Drop the views on it, and run again.",
    ("unable to open", "readonly"): "Choose a file that you may write to.",
    ("read-only", "read only"): "Load into the primary server, with a login that may write.",
    ("no space", "is full"): "Free some disk space, and run again.",
    ("violates", "constraint", "duplicate entry", "cannot be null"): (
        "The table has a rule that these rows break. Drop the rule, or keep such rows out with a check."
    ),
}


class Server(Database):
    role, remedies = "Destination", _REMEDIES

    def __init__(self, credentials: Any, timeouts: Timeouts) -> None:
        self.lock_timeout = timeouts.lock
        self._terminators: dict[sa.Connection, Callable[[sa.Connection], None] | None] = {}
        self._pauses: dict[sa.Connection, ExitStack] = {}
        engine = credentials if isinstance(credentials, sa.Engine) else None
        url, options = engine.url if engine else to_url(credentials), {}
        # A source's file is opened read-only, and ours must not be.
        if url.get_backend_name() == "duckdb":
            options = {"connect_args": {"read_only": False}}
        elif url.get_backend_name() == "sqlite":
            if url.database in (None, "", ":memory:"):
                raise ConfigError("A SQLite destination is a file. Give its path.")
            engine = engine or sa.create_engine(
                url, poolclass=sa.NullPool, connect_args={"timeout": timeouts.lock}
            )
        super().__init__(url, options, _CONNECTIONS, engine, timeouts)
        if url.get_backend_name() == "sqlite":
            self.dialect = _WaitingSqliteDialect(timeouts)

    @contextmanager
    def transaction(
        self, doing: str, isolation: str | None = None, *, ends_session: bool = False, is_timed: bool = True
    ) -> Iterator[sa.Connection]:
        """Commits when the block ends. `doing` completes "Could not ..." if it fails.

        With `ends_session`, no later user of the Engine inherits the session's settings and locks.
        Without `is_timed`, a statement may take longer than `read_timeout`.
        """
        with self._explained("connect to it"):
            connection = self._checkout()
        with (
            self._watched(connection, doing, is_timed),
            self._explained(doing, connection),
            connection,
            _sqlite_busy_timeout(connection, self.lock_timeout),
        ):
            try:
                if isolation:
                    connection.execution_options(isolation_level=isolation)
                driver: Any = connection.connection.driver_connection
                if getattr(driver, "prepare_threshold", None) is not None:
                    # A user's psycopg would prepare statements, which a pooler then loses.
                    driver.prepare_threshold, ends_session = None, True
                connection.begin()
                yield connection
                self.expect_answer(connection)
                connection.commit()
            except BaseException:
                connection.invalidate()  # it may be in the middle of a statement
                raise
            if ends_session:
                connection.invalidate()

    def expect_answer(self, connection: sa.Connection) -> None:
        """Count `read_timeout` from now. Work that goes around SQLAlchemy calls this as it makes progress."""
        self._pause(connection)
        self._pauses[connection].close()

    def on_stall(self, connection: sa.Connection, end: Callable[[sa.Connection], None] | None) -> None:
        """Register how another connection can end this transaction, so that a stall frees its locks."""
        self._terminators[connection] = end

    def advice(self, cause: BaseException, reason: str) -> str:
        if self.dialect.trouble(cause) == "locked":
            return _WAIT_LONGER
        found = super().advice(cause, reason)
        applies = found in _REMEDIES.values() or found.startswith(_ABOUT_CONNECTING)
        return found if applies or self.dialect.error_code(cause) is None else ""

    def quote_error(self, error: BaseException) -> str:
        """A driver's error in one line, with the detail that names what is in the way."""
        detail = getattr(getattr(error, "diag", None), "message_detail", None)
        text = str(error.args[-1] if error.args else error).partition("\n")[0].rstrip(".")
        return redact(f"{text} ({' '.join(detail.split())})" if detail else text, self.url)

    def _reason(self, cause: BaseException) -> str:
        """Unlike a source's errors, these may quote values: maps have already masked the sensitive ones."""
        diagnostics = getattr(cause, "diag", None)
        return str(getattr(diagnostics, "message_primary", None) or super()._reason(cause)).rstrip(".")

    @contextmanager
    def _watched(self, connection: sa.Connection, doing: str, is_timed: bool) -> Iterator[None]:
        """Apply `read_timeout` to each statement, but not to the time between statements."""
        seconds = self.dialect.timeouts.read
        watchdog = Watchdog(f"destination {self}, to {doing}", seconds, min(_LOG_AFTER, seconds / 2))
        try:
            with watchdog, ExitStack() as self._pauses[connection]:
                self._watchdogs[connection] = watchdog
                if is_timed:
                    watchdog.guard(self.dialect.socket(connection.connection.driver_connection))
                sa.event.listen(
                    connection, "before_cursor_execute", lambda *_: self._pauses[connection].close()
                )
                sa.event.listen(connection, "after_cursor_execute", lambda *_: self._pause(connection))
                yield
        except Exception:  # each driver reports a socket that was shut down in its own way
            if not watchdog.has_fired:
                raise
            if end := self._terminators.get(connection):
                with suppress(DestinationError), self.connect("end a stalled transaction") as other:
                    end(other)
            raise DestinationError(str(self._stalled(doing, seconds))) from None
        finally:
            for table in (self._watchdogs, self._pauses, self._terminators):
                table.pop(connection, None)

    def _pause(self, connection: sa.Connection) -> None:
        self._pauses[connection].enter_context(self.idle(connection))

    @contextmanager
    def connect(self, doing: str = "read from it") -> Iterator[sa.Connection]:
        with _as_destination_errors(), super().connect(doing) as connection:
            yield connection

    @contextmanager
    def reading(
        self, rows: Selection, snapshot: str | None = None, *, is_single: bool = False
    ) -> Iterator[sa.Connection]:
        with _as_destination_errors(), super().reading(rows, snapshot, is_single=is_single) as connection:
            yield connection

    @contextmanager
    def _explained(self, doing: str, connection: sa.Connection | None = None) -> Iterator[None]:
        with _as_destination_errors(), super()._explained(doing, connection):
            yield


class _WaitingSqliteDialect(SqliteDialect):
    """Its reads wait for all of `lock_timeout`. A source's give up when the Engine's own timeout ends."""

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        with _sqlite_busy_timeout(connection, self.timeouts.lock), super().session(connection):
            yield


@contextmanager
def _sqlite_busy_timeout(connection: sa.Connection, seconds: float) -> Iterator[None]:
    """Set how long SQLite waits for a lock during a block. A user's Engine waits 5 seconds by default."""
    if connection.dialect.name != "sqlite":
        yield
        return
    driver: Any = connection.connection.driver_connection
    ((usual,),) = driver.execute("PRAGMA busy_timeout").fetchall()
    driver.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")
    try:
        yield
    finally:
        with suppress(sqlite3.ProgrammingError):  # the connection was closed after an error
            driver.execute(f"PRAGMA busy_timeout = {usual}")


@contextmanager
def _as_destination_errors() -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise DestinationError(str(error)) from None


class QueryResult:
    """The result of a user's query, which outlives its connection."""

    def __init__(self, result: sa.CursorResult[Any]) -> None:
        self.description = result.cursor.description if result.returns_rows else None
        self._rows = iter([tuple(row) for row in result] if result.returns_rows else [])

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


def first_row(connection: sa.Connection, query: str) -> Any:
    return run(connection, query).one()


def run(connection: sa.Connection, statement: str) -> sa.CursorResult[Any]:
    """Run SQL in which `%` and `:` mean nothing special."""
    return connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

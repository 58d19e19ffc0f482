"""A source database: its connections, and its errors in words that a user can act on."""

from __future__ import annotations

import datetime as dt
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core import threads
from sql_source.core.config import locate, project_folder
from sql_source.core.credentials import encoding_hint, redact, show, to_url
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.watchdog import Watchdog, rest
from sql_source.sources.sql import pool
from sql_source.sources.sql.dialects import base, dialect_for
from sql_source.sources.sql.dialects.base import OURS, ServerPosition, TableChanged, Timeouts
from sql_source.sources.sql.selection import Selection

_FILES = ("sqlite", "duckdb")
_LOG_AFTER, _CONNECT_TIMEOUT = 5, 60  # seconds
_CLOCK_KEPT = 10  # seconds. The server's wall clock may be put back at any time
_DISTANT = 0.003  # seconds for a round trip. Past this, a small table spends most of its time waiting
_SAMPLE_BYTES = 2**18
_PACKAGES = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}
# For errors that have no code, such as a driver's own while it connects.
_REMEDIES = {
    ("unexpected keyword", "connection option"): "Check the options after the ? in the URL.",
    ("'cryptography'",): "Install it with: pip install cryptography",
    ("encoding",): base.USE_UTF8,
    ("password", "access denied for user", "authentication"): base.CHECK_LOGIN,
    ("ssl", "tls", "certificate"): base.CHECK_TLS,
    ("permission denied", "command denied"): base.GRANT_SELECT,
    ("unknown database", 'database "'): base.CHECK_DATABASE,
    ("not a database",): "Check that the path names a SQLite file.",
    ("connect", "host name"): base.CHECK_HOST,
}


class Interrupted(SourceError):
    """The source broke off in a way that another try may get past."""


class Cancelled(Interrupted):
    """The source stopped a statement for running too long."""


class Blocked(Interrupted):
    """A wait for a lock or for an answer ran out of time. A shorter statement would wait just as long."""


class Stalled(Blocked):
    """Nothing arrived for `read_timeout`."""


class Changed(Interrupted):
    """A table's columns changed after it was reflected, so the next try must reflect it again."""


class Unreachable(SourceError):
    """No connection could be made."""


_KINDS = {"transient": Interrupted, "cancelled": Cancelled, "locked": Blocked, "changed": Changed}


class Database:
    """Connects on first use. It can be pickled for a worker, unless it wraps the user's own Engine."""

    role = "Source"  # for messages
    remedies: ClassVar[dict[tuple[str, ...], str]] = {}  # a subclass's advice, by words in the error

    # Resources with the same credentials share a pool, so that `max_connections` holds across them.
    _shared: ClassVar[weakref.WeakValueDictionary[Any, Database]] = weakref.WeakValueDictionary()

    def __init__(
        self,
        url: sa.URL,
        options: dict[str, Any],
        max_connections: int,
        engine: sa.Engine | None,
        timeouts: Timeouts | None = None,
    ) -> None:
        self.url = url
        self.dialect = dialect_for(url.get_backend_name(), timeouts)
        self.max_connections = max_connections
        self._options = options
        self._users_engine = engine
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(max_connections)  # a wait for one of these is not a stall
        self._watchdogs: dict[sa.Connection, Watchdog] = {}
        self._liveness: pool.Liveness | None = None
        self._is_silent = False  # whether the last try to connect stalled
        self._position: ServerPosition | None = None
        self._knows_position = False
        self._clock: tuple[float, dt.datetime, dt.datetime] | None = None  # when it was read, and its times
        self._asking = threading.Lock()  # so that only one thread asks for a fact that is then cached
        self._quickest: list[float] = []  # the seconds that the two quickest sessions took to begin
        self._link_speed: float | None = None
        self._allowed: int | None = None  # what `open_connections` has found
        self.snapshot_lock = threading.Lock()  # held by the table whose pieces share a snapshot

    @classmethod
    def of(
        cls,
        credentials: Any,
        options: dict[str, Any] | None = None,
        max_connections: int = 4,
        timeouts: Timeouts | None = None,
    ) -> Database:
        if isinstance(credentials, sa.Engine):
            return cls(credentials.url, {}, max_connections, credentials, timeouts)
        url = to_url(credentials)
        key = (
            url.render_as_string(hide_password=False),
            repr(options),
            max_connections,
            timeouts,
            Path.cwd(),
        )
        return cls._shared.setdefault(key, cls(url, options or {}, max_connections, None, timeouts))

    def adapted(self, adapter: Callable[[sa.Engine], sa.Engine]) -> Database:
        """This database through the Engine that `adapter` makes of a new one. That is then the user's own."""
        unshared = Database(
            self.url, self._options, self.max_connections, self._users_engine, self.dialect.timeouts
        )
        if not self._users_engine:
            unshared.engine.update_execution_options(**{OURS: False})
        if not isinstance(engine := adapter(unshared.engine), sa.Engine):
            raise ConfigError("engine_adapter_callback must return the Engine.")
        url = self.url if engine.url == unshared.engine.url else engine.url
        adapted = Database(url, self._options, self.max_connections, engine, self.dialect.timeouts)
        weakref.finalize(adapted, unshared.close)
        return adapted

    def __repr__(self) -> str:
        return show(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._users_engine:
            raise ConfigError("An Engine cannot be sent to another process. Give the credentials as a URL.")
        # Not through `of`: a forked worker would find its parent's pool there, and share its sockets.
        return Database, (self.url, self._options, self.max_connections, None, self.dialect.timeouts)

    @cached_property
    def address(self) -> str:
        """A text that identifies the database, whichever driver or login reaches it."""
        url = self.url
        if (backend := url.get_backend_name()) in _FILES:
            path, project = locate(url.database or ":memory:"), project_folder().resolve()
            path = path.relative_to(project) if path.is_relative_to(project) else path
            return f"{backend}:///{path.as_posix()}"
        arguments = self._options.get("connect_args", {})
        given = {name: str(value) for name, value in arguments.items() if isinstance(value, str | int)}
        return self.dialect.address(url.update_query_dict(given))

    @property
    def allows_threads(self) -> bool:
        """Whether other threads may read. A user's SQLite Engine may tie its connections to one thread."""
        return not (self._users_engine and self.url.get_backend_name() == "sqlite")

    @property
    def has_own_pool(self) -> bool:
        """Whether we made the connection pool. A user's pool may hand one connection to two threads."""
        return not (self._users_engine or self._options.keys() & {"pool", "poolclass", "creator"})

    @contextmanager
    def connect(self, doing: str = "read from it") -> Iterator[sa.Connection]:
        """A read-only session whose waits are bounded. `doing` completes "Could not ..." if it fails."""
        with self._borrowed(doing) as connection:
            started = time.monotonic()
            with self.dialect.session(connection):
                self._quickest = sorted([*self._quickest, time.monotonic() - started])[:2]
                yield connection

    @contextmanager
    def _borrowed(self, doing: str) -> Iterator[sa.Connection]:
        """A connection, once one of the `max_connections` is free."""
        with self._slots if self.has_own_pool else nullcontext(), self._checked_out(doing) as connection:
            yield connection

    @contextmanager
    def _checked_out(self, doing: str) -> Iterator[sa.Connection]:
        timeouts = self.dialect.timeouts
        log_after = min(_LOG_AFTER, timeouts.lock / 2, timeouts.read / 2)
        watchdog = Watchdog(f"{self.role.lower()} {self}, to {doing}", timeouts.read, log_after)
        with watchdog:
            with self._explained("connect to it"):
                connection = self._checkout()
            self._watchdogs[connection] = watchdog
            try:
                with self._explained(doing, connection), connection:
                    try:
                        watchdog.guard(self.dialect.socket(connection.connection.driver_connection))
                        yield connection
                    except BaseException:
                        self._knows_position = False  # after a failover, another server will answer
                        if self.url.get_backend_name() != "sqlite":
                            connection.invalidate()  # it may be in the middle of a result
                        raise
            except Exception:  # each driver reports a socket that was shut down in its own way
                if not watchdog.has_fired:
                    raise
                raise self._stalled(doing, timeouts.read) from None
            finally:
                del self._watchdogs[connection]

    @contextmanager
    def reading(
        self, rows: Selection, snapshot: str | None = None, *, is_single: bool = False
    ) -> Iterator[sa.Connection]:
        """Open a session to read these rows. No statement in it sees a snapshot older than the table.

        With `is_single`, the session serves one call of the dialect's `read`, and nothing else.
        """
        dialect, terminate = self.dialect, None
        try:
            with (
                self._borrowed(f"read {rows.schema.name}") as connection,
                dialect.single_read_session(connection, rows)
                if is_single and not snapshot
                else dialect.read_session(connection, rows, snapshot),
            ):
                terminate = dialect.terminator(connection)
                yield connection
        except Stalled:
            if terminate:
                with suppress(SourceError), self.connect("end a stalled read") as connection:
                    terminate(connection)
            raise

    def server_position(self, fresh: bool = False) -> ServerPosition | None:
        """How far the server has got. The answer is kept until `close`, and `fresh` replaces it.

        Asking takes a connection, so do not call this while holding one.
        """
        if not self.dialect.has_server_position:
            return None
        with self._asking:
            if fresh or not self._knows_position:
                try:
                    with self.connect("ask for its position") as connection:
                        self._position = self.dialect.server_position(connection)
                except (Interrupted, Unreachable):
                    raise
                except SourceError:  # a server that only speaks the protocol
                    self._position = None
                self._knows_position = True
            return self._position

    def clock(self) -> tuple[dt.datetime, dt.datetime]:
        """The server's time, in UTC and on its wall clock. Do not call this while holding a connection."""
        with self._asking:
            if not self._clock or time.monotonic() - self._clock[0] > _CLOCK_KEPT:
                with self.connect("read its clock") as connection:
                    utc, wall = self.dialect.clock(connection)
                    self._clock = time.monotonic(), utc, wall
            asked, utc, wall = self._clock
        since = dt.timedelta(seconds=time.monotonic() - asked)
        return utc + since, wall + since

    @property
    def is_distant(self) -> bool:
        """Whether each round trip takes long. The first session does not tell, as it sets more up."""
        return len(self._quickest) > 1 and self._quickest[0] > _DISTANT and self.has_own_pool

    def link_speed(self) -> float:
        """About how many bytes one connection carries in a second. It is measured once, until `close`."""

        def seconds(size: int) -> float:
            started = time.monotonic()
            connection.scalar(sa.select(sa.func.repeat("x", size)))
            return time.monotonic() - started

        with self._asking:
            if self._link_speed is None:
                with self.connect("time the connection") as connection:
                    # TCP starts slowly, so the second sample is the better one on a new connection.
                    transfer = min(seconds(_SAMPLE_BYTES), seconds(_SAMPLE_BYTES)) - seconds(0)
                self._link_speed = _SAMPLE_BYTES / max(transfer, 1e-6)
            return self._link_speed

    def open_connections(self) -> int:
        """Fill the pool, and return how many connections to use at once. It is settled until `close`."""
        with self._asking:
            if self._allowed is None:
                free = sum(self._slots.acquire(blocking=False) for _ in range(self.max_connections))
                refused = 0
                try:
                    servers = self._servers_reached(free)
                    self._allowed = self.max_connections - free + len(servers)
                    if len(set(servers)) > 1:  # a position that one replica gave does not hold for another
                        self.engine.dispose()
                        self._allowed, self._knows_position = 1, False
                    # A read in pieces needs two connections, and must fail rather than wait for ever.
                    refused = self.max_connections - self._allowed if self._allowed > 1 else 0
                finally:
                    for _ in range(free - refused):
                        self._slots.release()
            return self._allowed

    def _servers_reached(self, connections: int) -> list[str]:
        """Open so many connections at once. For each that the address allows, say which server answered."""
        all_tried = threading.Barrier(connections or 1)

        def reach() -> str:
            with ExitStack() as holding:
                try:
                    connection = holding.enter_context(self._checked_out("identify it"))
                    return self.dialect.server_identity(connection)
                finally:
                    all_tried.wait()

        with ThreadPoolExecutor(self.max_connections) as helpers:
            try:
                tries = [helpers.submit(reach) for _ in range(connections)]
            except BaseException:  # Ctrl-C must not leave the others waiting
                all_tried.abort()
                raise
        return [each.result() for each in tries if not each.exception()]

    def idle(self, connection: sa.Connection) -> AbstractContextManager[None]:
        """Pause `read_timeout` for a block in which we are not waiting on this connection."""
        watchdog = self._watchdogs.get(connection)
        return watchdog.paused() if watchdog else nullcontext()

    def interrupt(self) -> None:
        """End every thread's wait for this database."""
        for watchdog in list(self._watchdogs.values()):
            watchdog.cut()

    def _checkout(self) -> sa.Connection:
        with self._lock:
            engine = self.engine
        if self.url.get_backend_name() in _FILES or (
            self._liveness and self._liveness.has_ready_connection(engine)
        ):
            return engine.connect()
        # There is no socket to watch yet, so another thread does the waiting.
        asked = str(self.url.query.get("connect_timeout", ""))
        seconds = min(self.dialect.timeouts.read, max(_CONNECT_TIMEOUT, int(asked) if asked.isdigit() else 0))
        if connection := threads.within(seconds, engine.connect, discard=sa.Connection.invalidate):
            self._is_silent = False
            return connection
        if not self._users_engine:  # that thread keeps its place in the pool, so start a new one
            with self._lock:
                vars(self).pop("engine", None)
            engine.dispose()
        # Once one table has used up its tries on a silent server, the others get one try each.
        error, was_silent, self._is_silent = self._stalled("connect to it", seconds), self._is_silent, True
        raise Unreachable(str(error)) if was_silent else error

    def _stalled(self, doing: str, seconds: float) -> Stalled:
        may_need_longer = seconds == self.dialect.timeouts.read
        return Stalled(
            f"{self.role} {self}: could not {doing}: no answer came for {seconds:g} s. Check the server and "
            f"the network{', or raise read_timeout' if may_need_longer else ''}."
        )

    def close(self) -> None:
        """Drop the connections, unless another run still uses one. The next use connects again."""
        self._knows_position, self._clock, self._link_speed = False, None, None
        rest()
        if "engine" in vars(self) and not self._users_engine and not pool.is_in_use(self.engine):
            self.engine.dispose()
            if self._allowed is not None:
                self._allowed, self._slots = None, threading.Semaphore(self.max_connections)

    @cached_property
    def engine(self) -> sa.Engine:
        if self._users_engine:
            return self._users_engine
        pooling = {} if "poolclass" in self._options else pool.options(self.max_connections)
        options = {"hide_parameters": True, **pooling, **self._options}
        try:
            engine = self.dialect.create_engine(self.url, options)
        except sa.exc.NoSuchModuleError:
            raise ConfigError(
                f"There is no database driver {self.url.drivername!r}. Start the URL with postgresql://, "
                "mysql:// or sqlite:///, or install the SQLAlchemy dialect for your database."
            ) from None
        except ImportError as error:
            package = _PACKAGES.get(error.name or "", error.name)
            raise ConfigError(
                f"The driver for {self.url.drivername} is missing. Install it with: pip install {package}"
            ) from None
        except ConfigError:
            raise
        except (TypeError, ValueError, sa.exc.ArgumentError) as error:
            raise ConfigError(f"The options for {self} are wrong: {redact(str(error), self.url)}") from None
        if engine.dialect.is_async:
            raise ConfigError(f"{self.url.drivername} is an async driver. Remove the part from '+' on.")
        if pooling and "pool_pre_ping" not in options:
            self._liveness = pool.Liveness(engine, self.dialect.socket)
        engine.update_execution_options(**{OURS: self.has_own_pool})
        weakref.finalize(self, engine.dispose)
        return engine

    @contextmanager
    def _explained(self, doing: str, connection: sa.Connection | None = None) -> Iterator[None]:
        driver_error = getattr(self.engine.dialect.loaded_dbapi, "Error", OSError)
        expected = (
            sa.exc.SQLAlchemyError,
            driver_error,
            ConnectionError,
            TimeoutError,
            UnicodeError,
            TableChanged,
        )
        # Drivers refuse a wrong option, or a login method that lacks its library, with built-in errors.
        while_connecting = () if connection else (TypeError, ValueError, RuntimeError, OSError)
        try:
            yield
        except (*expected, *while_connecting) as error:
            cause = getattr(error, "orig", None) or error
            reason = redact(self._reason(cause), self.url)
            message = f"{self.role} {self}: could not {doing}: {reason}. {self.advice(cause, reason)}".strip()
            # The driver's own error is left out of the chain, as it may hold the password.
            raise self._kind(cause, was_connected=bool(connection))(message) from None

    def advice(self, cause: BaseException, reason: str) -> str:
        """What the user can do about a driver's error, or nothing."""
        if own := _by_words(self.remedies, reason):
            return own
        if isinstance(cause, TableChanged):
            return "Run again once its migration is over."
        if self.dialect.trouble(cause) == "locked":
            return "Another session holds a lock on it. End that transaction, or raise lock_timeout."
        has_code = self.dialect.error_code(cause) is not None
        advice = self.dialect.advice(cause) or ("" if has_code else _by_words(_REMEDIES, reason))
        return f"{advice} {encoding_hint(self.url)}".strip() if advice == base.CHECK_LOGIN else advice

    def _reason(self, cause: BaseException) -> str:
        if isinstance(cause, UnicodeError):  # its message quotes a letter, perhaps of the password
            return "the connection's encoding cannot spell a name, a value or the password"
        return self.dialect.reason(cause)

    def _kind(self, cause: Any, was_connected: bool) -> type[SourceError]:
        if trouble := "changed" if isinstance(cause, TableChanged) else self.dialect.trouble(cause):
            return _KINDS[trouble]
        if not was_connected:
            return Unreachable
        is_lost = isinstance(cause, OSError) or self.engine.dialect.is_disconnect(cause, None, None)
        return Interrupted if is_lost else SourceError


def _by_words(remedies: dict[tuple[str, ...], str], reason: str) -> str:
    return next((text for words, text in remedies.items() if any(w in reason.lower() for w in words)), "")

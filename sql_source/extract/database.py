"""A source database: its connections, and its errors in words that a user can act on."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core.config import locate, project_folder
from sql_source.core.credentials import redact, show, to_url
from sql_source.core.errors import ConfigError, SourceError
from sql_source.extract.dialects import dialect_for
from sql_source.extract.dialects.base import OURS

_PACKAGES = {"psycopg": "'psycopg[binary]'", "psycopg2": "psycopg2-binary", "MySQLdb": "mysqlclient"}
_REMEDIES = {
    ("unexpected keyword", "connection option"): "Check the options after the ? in the URL.",
    ("'cryptography'",): "Install it with: pip install cryptography",
    ("encoding",): "Connect with UTF-8.",
    ("password", "access denied for user", "authentication"): "Check the user name and password.",
    ("ssl", "tls", "certificate"): "Check the URL's TLS options, and that the server has TLS on.",
    ("permission denied", "command denied"): "Grant this login SELECT on it, or leave it out.",
    ("unknown database", 'database "'): "Check the database name in the URL.",
    ("not a database",): "Check that the path names a SQLite file.",
    ("connect", "host name"): "Check the host and port, and that the server is running.",
}


class Interrupted(SourceError):
    """The source broke off in a way that another try may get past."""


class Cancelled(Interrupted):
    """The source stopped a statement for running too long."""


class Unreachable(SourceError):
    """No connection could be made."""


class Database:
    """Connects on first use. It can be pickled for a worker, unless it wraps the user's own Engine."""

    role, remedies = "Source", _REMEDIES  # for messages

    # Resources with the same credentials share a pool, so that `max_connections` holds across them.
    _shared: ClassVar[weakref.WeakValueDictionary[Any, Database]] = weakref.WeakValueDictionary()

    def __init__(
        self, url: sa.URL, options: dict[str, Any], max_connections: int, engine: sa.Engine | None
    ) -> None:
        self.url = url
        self.dialect = dialect_for(url.get_backend_name())
        self.max_connections = max_connections
        self._options = options
        self._users_engine = engine
        self._lock = threading.Lock()
        self.snapshot_lock = threading.Lock()  # held by the table whose pieces share a snapshot

    @classmethod
    def of(
        cls, credentials: Any, options: dict[str, Any] | None = None, max_connections: int = 4
    ) -> Database:
        if isinstance(credentials, sa.Engine):
            return cls(credentials.url, {}, max_connections, credentials)
        url = to_url(credentials)
        key = (url.render_as_string(hide_password=False), repr(options), max_connections, Path.cwd())
        return cls._shared.setdefault(key, cls(url, options or {}, max_connections, None))

    def __repr__(self) -> str:
        return show(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._users_engine:
            raise ConfigError("An Engine cannot be sent to another process. Give the credentials as a URL.")
        # Not through `of`: a forked worker would find its parent's pool there, and share its sockets.
        return Database, (self.url, self._options, self.max_connections, None)

    @cached_property
    def address(self) -> str:
        """Tells one database from another, whichever driver or login reaches it."""
        url = self.url
        if (backend := url.get_backend_name()) in ("sqlite", "duckdb"):
            path, project = locate(url.database or ":memory:"), project_folder().resolve()
            path = path.relative_to(project) if path.is_relative_to(project) else path
            return f"{backend}:///{path.as_posix()}"
        host = url.host or url.query.get("host") or url.query.get("unix_socket") or "localhost"
        host = "localhost" if host in ("127.0.0.1", "::1") else host
        port = url.port or url.query.get("port") or self.dialect.default_port
        schemas = re.search(r"search_path=\S+", str(url.query.get("options")))
        return f"{host}{f':{port}' if port else ''}/{url.database or ''}{f'?{schemas[0]}' if schemas else ''}"

    @property
    def allows_threads(self) -> bool:
        """A user's SQLite Engine may hold connections that only their own thread can use."""
        return not (self._users_engine and self.url.get_backend_name() == "sqlite")

    @property
    def has_own_pool(self) -> bool:
        """A pool of the user's may hand one connection to two threads."""
        return not (self._users_engine or self._options.keys() & {"pool", "poolclass", "creator"})

    @contextmanager
    def connect(self, doing: str = "read from it") -> Iterator[sa.Connection]:
        """A read-only session with one snapshot. `doing` completes "Could not ..." if it fails."""
        with self._lock:
            engine = self.engine
        with self._explained("connect to it"):
            connection = engine.connect()
        with self._explained(doing, connection), connection:
            try:
                with self.dialect.session(connection):
                    yield connection
            except BaseException:
                if self.url.get_backend_name() != "sqlite":
                    connection.invalidate()  # it may be in the middle of a result
                raise

    def close(self) -> None:
        """Drop the connections, unless another run still uses one. The next use connects again."""
        if "engine" in vars(self) and not self._users_engine:
            pool = self.engine.pool
            if not (isinstance(pool, sa.QueuePool) and pool.checkedout()):
                self.engine.dispose()

    @cached_property
    def engine(self) -> sa.Engine:
        if self._users_engine:
            return self._users_engine
        pool = {
            "poolclass": sa.QueuePool,
            "pool_size": self.max_connections,
            "max_overflow": 0,
            "pool_timeout": None,
            "pool_pre_ping": True,
        }
        options = {"hide_parameters": True, **({} if "poolclass" in self._options else pool), **self._options}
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
        engine.update_execution_options(**{OURS: self.has_own_pool})
        weakref.finalize(self, engine.dispose)
        return engine

    @contextmanager
    def _explained(self, doing: str, connection: sa.Connection | None = None) -> Iterator[None]:
        driver_error = getattr(self.engine.dialect.loaded_dbapi, "Error", OSError)
        expected = (sa.exc.SQLAlchemyError, driver_error, ConnectionError, TimeoutError, UnicodeError)
        # Drivers refuse a wrong option, or a login method that lacks its library, with built-in errors.
        while_connecting = () if connection else (TypeError, ValueError, RuntimeError, OSError)
        try:
            yield
        except (*expected, *while_connecting) as error:
            cause = getattr(error, "orig", None) or error
            reason = redact(_reason(cause), self.url)
            remedies = (
                text for words, text in self.remedies.items() if any(w in reason.lower() for w in words)
            )
            message = f"{self.role} {self}: could not {doing}: {reason}. {next(remedies, '')}".strip()
            # The driver's own error is left out of the chain, as it may hold the password.
            raise self._kind(cause, was_connected=bool(connection))(message) from None

    def _kind(self, cause: Any, was_connected: bool) -> type[SourceError]:
        if trouble := self.dialect.trouble(cause):
            return Cancelled if trouble == "cancelled" else Interrupted
        if not was_connected:
            return Unreachable
        is_lost = isinstance(cause, OSError) or self.engine.dialect.is_disconnect(cause, None, None)
        return Interrupted if is_lost else SourceError


def _reason(cause: BaseException) -> str:
    """A driver's error, in one line."""
    if isinstance(cause, UnicodeError):  # its message quotes a letter, perhaps of the password
        return "the connection's encoding cannot spell a name, a value or the password"
    match cause.args:
        case (int(code), str(text)):
            return f"{text.rstrip('.')} (error {code})"
    return " ".join(str(cause).strip().split("\n")[0].split()).rstrip(".")

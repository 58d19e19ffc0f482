"""The destinations, by name. Each imports its store only when it is opened."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, unknown
from sql_source.destinations.duck.store import DuckDb
from sql_source.destinations.store import Destination, Store

if TYPE_CHECKING:
    from sql_source.sources.sql.dialects.base import Timeouts

_LONGEST_WAIT = 2_000_000  # seconds. PostgreSQL counts milliseconds in 31 bits
# The module for each of SQLAlchemy's names for a database. Any other gets `any_dialect`.
_MODULES = {
    "postgres": "postgres",
    "postgresql": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}


@dataclass(frozen=True)
class SqlAlchemy:
    """Any database with a SQLAlchemy dialect, given as a URL, a dict of its parts or an Engine."""

    name: ClassVar[str] = "sqlalchemy"

    credentials: Any = field(default=None, repr=False)
    lock_timeout: float | None = None  # seconds to wait for another run's commit
    read_timeout: float | None = None  # seconds to wait for the answer to a statement

    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        from sql_source.destinations.sql.server import Server

        credentials = self._credentials(dataset, config)
        if isinstance(credentials, Mapping) and self.name in _MODULES and "url" not in credentials:
            credentials = {"drivername": self.name, **credentials}
        server = Server(credentials, self._timeouts(config))
        module = _MODULES.get(server.url.get_backend_name(), "any_dialect")
        if self.name not in (module, SqlAlchemy.name):
            raise ConfigError(
                f"The destination is {self.name}, but its credentials are for {server.url.drivername}. "
                "Correct one of them, or use the destination 'sqlalchemy'."
            )
        store: Store = import_module(f"{__package__}.sql.{module}").STORE(server, dataset, config, write)
        return store

    def _timeouts(self, config: Config) -> Timeouts:
        from sql_source.sources.sql.dialects.base import Timeouts

        def seconds(setting: str, given: float | None, default: float) -> float:
            if given is None:
                given = config.value("destination", self.name, setting, kind=float, default=default)
            if not 0 <= given <= _LONGEST_WAIT or (setting == "read_timeout" and not given):
                raise ConfigError(
                    f"{setting} must be a number of seconds above 0, and at most {_LONGEST_WAIT:,}."
                )
            return given

        lock = max(seconds("lock_timeout", self.lock_timeout, 600), 0.001)  # to a server, 0 means no limit
        return Timeouts(
            lock, seconds("read_timeout", self.read_timeout, min(max(900, lock + 300), _LONGEST_WAIT))
        )

    def _credentials(self, dataset: str, config: Config) -> Any:
        return self.credentials or _required(config, self.name, "credentials")


class Postgres(SqlAlchemy):
    """A PostgreSQL database, in which the dataset is a schema."""

    name = "postgres"


class MySql(SqlAlchemy):
    """A MySQL or MariaDB server, on which the dataset is a database."""

    name = "mysql"


class Sqlite(SqlAlchemy):
    """A SQLite file, which holds one dataset. The default is `<dataset_name>.sqlite` in the project."""

    name = "sqlite"

    def _credentials(self, dataset: str, config: Config) -> Any:
        given = self.credentials or config.get("destination", "sqlite", "credentials") or f"{dataset}.sqlite"
        if not isinstance(given, str | Path) or "://" in str(given).removeprefix("sqlite:///"):
            return given
        file = config.path(str(given).removeprefix("sqlite:///"), is_argument=bool(self.credentials))
        return {"database": str(file)}


@dataclass(frozen=True)
class Filesystem:
    """Delta Lake tables in a folder, or under `s3://bucket/prefix`. `credentials` has boto3's names."""

    bucket_url: str | Path | None = None
    credentials: Mapping[str, Any] | None = field(default=None, repr=False)
    keep_seconds: float | None = None  # how long replaced files stay, for those who are reading them

    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        from sql_source.destinations.lake.buckets import S3, Bucket, Disk
        from sql_source.destinations.lake.store import FilesystemStore

        address = str(self.bucket_url or _required(config, "filesystem", "bucket_url"))
        keep = self.keep_seconds
        if keep is None:
            keep = config.value("destination", "filesystem", "keep_seconds", kind=float, default=3600.0)
        bucket: Bucket
        if address.startswith("s3://"):
            if re.match("s3://[^/]*[:@]", address):
                raise ConfigError("The bucket_url must be s3://bucket/prefix. Give the keys as credentials.")
            keys = self.credentials or config.get("destination", "filesystem", "credentials")
            bucket = S3(address, dataset, keys)
        elif "://" in address.removeprefix("file://"):
            raise ConfigError("The bucket_url must be a folder's path, or s3://bucket/prefix.")
        else:
            bucket = Disk(
                config.path(address.removeprefix("file://"), is_argument=bool(self.bucket_url)), dataset
            )
        return FilesystemStore(bucket, keep, config, write)


BY_NAME: dict[str, Callable[..., Destination]] = {
    "duckdb": DuckDb,
    "postgres": Postgres,
    "mysql": MySql,
    "sqlite": Sqlite,
    "sqlalchemy": SqlAlchemy,
    "filesystem": Filesystem,
}


def resolve(destination: str | Destination) -> Destination:
    if isinstance(destination, str):
        if destination not in BY_NAME:
            raise unknown("destination", destination, BY_NAME)
        return BY_NAME[destination]()
    return destination() if callable(destination) else destination


def _required(config: Config, name: str, setting: str) -> Any:
    if found := config.get("destination", name, setting):
        return found
    raise ConfigError(
        f"The destination {name} has no {setting}. Pass destinations.{name}(...), or set one of:\n"
        + config.places("destination", name, setting)
    )

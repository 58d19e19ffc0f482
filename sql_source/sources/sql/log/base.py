"""What a server's log must do. A subclass for each kind of server is named in `servers.py`."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.audit import LogRetention
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.selection import Selection

# A place in the log for one table, as text that only the same kind of log reads. It is stored in the state.
# Every commit before it is visible to any snapshot that is taken afterwards.
LogPosition = str


@dataclass(frozen=True)
class LoggedTable:
    schema: str | None  # None is the login's default
    name: str
    key: tuple[str, ...]
    since: LogPosition | None = None  # where the last commit left off

    @property
    def full_name(self) -> tuple[str | None, str]:
        return self.schema, self.name

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


class Gap(enum.Enum):
    """Why the log cannot name a table's changes by key. Each value completes "It was compared whole, as"."""

    TRUNCATED = "it was truncated"
    ALTERED = "its definition or its partitions changed"
    NO_KEYS = "the log has changes to it that name no key"
    LOST = "the log no longer holds all changes since its last load"
    UNREADABLE = "the server could not decode its log"
    HELD_DELETES = "some of its deletes were held back"
    LATE_WRITER = "a transaction from before it was followed has now ended"
    OTHER_SERVER = "the log is now that of another server"
    RESTARTED = "the server has restarted, so its log may lack some changes"
    BAD_EVENT = "the log has an event that is damaged or of an unknown kind"
    STATEMENT = "a write was logged as a statement, which binlog_format = ROW prevents"
    CASCADE = "a foreign key's action may have changed it, which the log does not show"
    PREPARED = "an XA transaction that was prepared before its last load has committed"


class LogSink(Protocol):
    """Takes what a read of the log finds, and keeps it outside memory."""

    def add_keys(self, table: LoggedTable, keys: Sequence[pa.Array]) -> None:
        """Rows that may have changed or gone: an array for each column of `table.key`. Keys may repeat.

        The values are in a form that the dialect's `convert` takes, and a column's type never varies.
        """

    def add_gap(self, table: LoggedTable, gap: Gap) -> None:
        """The table must be compared whole."""


class Requirement(NamedTuple):
    """A setting or a grant that is missing or unsafe, in a sentence that names the remedy."""

    status: Literal["failed", "warning"]
    message: str


class ServerLog(ABC):
    """One pipeline's view of one database's log, for one run. Its methods are never called at the same time.

    Errors are those of `Database.connect`, or a `ConfigError` for a setting, a grant or a table's definition.
    """

    keys_a_statement: ClassVar[int] = 10_000  # the most that `matching` is given

    def __init__(self, database: Database, name: str, *, may_write: bool) -> None:
        """`name` is the pipeline's alone, and safe in SQL. Without `may_write`, the server stays as it is."""
        self.database, self.name, self.may_write = database, name, may_write

    @abstractmethod
    def requirements(self, tables: Sequence[LoggedTable]) -> list[Requirement]:
        """All that stands in the way of following these tables, for `check`. It changes nothing."""

    @abstractmethod
    def start(self, table: LoggedTable) -> LogPosition | None:
        """Begin to follow a table that is about to be read whole, and return the present position.

        None means that there is no safe position yet, so the next run compares the table again.
        It is called for each new table, so keep what holds for the whole server.
        """

    @abstractmethod
    def read(self, tables: Sequence[LoggedTable], sink: LogSink) -> Mapping[LoggedTable, LogPosition]:
        """Read the log once, from the tables' `since` to the present, in flat memory.

        Returns the position that each table reaches. One that cannot be followed from its `since` gets a gap
        and no position, and `start` is then called for it. To report too much costs only time.
        """

    @abstractmethod
    def matching(self, rows: Selection, keys: pa.Table) -> Selection:
        """The rows with these keys, which are distinct, hold no NULL, and are as `add_keys` got them."""

    def reading(self, rows: Selection, statements: int) -> AbstractContextManager[sa.Connection]:
        """A session in which this many statements on the table all see one snapshot."""
        return self.database.reading(rows)

    def retention(self) -> LogRetention | None:
        """What was kept when the log was last read, or None if the server keeps nothing for a reader."""
        return None

    def acknowledge(self, needed: Iterable[LogPosition]) -> None:  # noqa: B027
        """Let the server discard its log up to the oldest of these positions; with none, all of it."""

    def remove(self, leaving: Sequence[LoggedTable], *, is_last: bool) -> None:  # noqa: B027
        """Undo `start` for some tables. With `is_last`, leave nothing of this reader on the server."""

    @classmethod
    def removal_sql(cls, name: str) -> Iterator[str]:
        """The statements by which an administrator removes a reader that cannot be removed from here."""
        return iter(())

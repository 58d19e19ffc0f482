"""What every source of rows does: a SQL table, files, data in memory, a pending package or a quarantine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from sql_source.checks import Suite
from sql_source.core.audit import StepName
from sql_source.core.change_set import ChangeSet, Origin, Position
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.sources.column_names import ColumnNames
from sql_source.sources.hints import Hints
from sql_source.sources.sql.log.subscriber import Subscriber
from sql_source.workspace.workspace import Workspace


class ReadAgain(Exception):
    """The source has learned something, such as a wider type. Throw its rows away, and read it again."""


@dataclass(frozen=True)
class WorkerChecks:
    """What a worker needs to run the row checks on the chunks that it reads."""

    suite: Suite
    names: ColumnNames


@dataclass(frozen=True)
class LoadedRows:
    """The table in the destination, for a source that compares keys with it.

    Each function takes columns by their names in the source, and returns a relation in the workspace.
    """

    workspace: Workspace
    keys: Callable[[Sequence[str]], str]
    quarantined_keys: Callable[[Sequence[str]], str | None]
    unchanged_columns: Collection[str]  # those that no map has changed or dropped
    has_one_row_for_each_key: bool
    has_held_deletes: bool  # some have left the source, and an earlier run held back from deleting them


@dataclass(frozen=True)
class ScanOptions:
    hints: Hints
    config: Config
    position: Position = field(default_factory=Position)  # where the last commit left off
    discarded: Position = field(default_factory=Position)  # what `position` was, if the table starts anew
    resource_name: str = ""
    merged_on: Sequence[str] = ()  # the key of the last run, if it merged
    loaded: LoadedRows | None = None  # None if the table starts anew
    # With no position, the furthest cursor value that another tool loaded, as text. Older rows are audited.
    loaded_until: str | None = None
    is_whole: bool = False  # every row is wanted, to compare. The cursor's mark then stays where it is
    folder: Path | None = None  # where this table may keep files from one run to the next
    subscriber: Subscriber | None = None  # the run's way to the server's log
    executor: Executor | None = None
    worker_checks: WorkerChecks | None = None
    keys_only: bool = False  # other columns may be left out
    can_restart: bool = True  # False when the caller cannot take `ReadAgain`


class TableSource(ABC):
    """One table of a source.

    A run calls `announce` on all of its tables, then `changes` on each, and `close` on all at the end. So
    tables that share a connection, a catalogue or a log can do that work once for all.
    """

    origin: Origin
    step_names: Sequence[StepName] = ()  # the maps and filters that its rows have been through already
    is_catalogued = False  # its database lists it, as it does a table and not a query

    @abstractmethod
    def changes(self, options: ScanOptions) -> ChangeSet:
        """Find what has changed since `options.position`."""

    def rewind(self, position: Position) -> Position:
        """The position from which every row is read. It keeps what was learned about the table."""
        return Position()

    @property
    def max_parallel(self) -> int:
        """How many tables of this source may be read at once."""
        return 1

    def gains_from_threads(self) -> bool:
        """Whether its tables should be read side by side, unasked. It may open connections to find out."""
        return False

    @property
    def serves_any_thread(self) -> bool:
        """Whether a check may query the source from another thread, during a read."""
        return True

    def announce(self) -> None:  # noqa: B027
        """A run is about to read this table, among others."""

    def departed(self, tables: Collection[str], schema: str) -> set[str]:
        """Which of these tables of a schema are gone. Only a source that has listed the schema can tell."""
        return set()

    def query(self, sql: str) -> pa.Table:
        """Run a check's query where the rows come from."""
        raise ConfigError(f"{self.origin.table} does not come from a database, so no query can run there.")

    def interrupt(self) -> None:  # noqa: B027
        """The run is stopping. End the waits of the threads that are reading."""

    def close(self) -> None:  # noqa: B027
        """The run is over. Let go of connections, and of what was learned for it."""


class WrappedSource(TableSource):
    """A source that changes the change sets of another, and is otherwise the same."""

    def __init__(self, inner: TableSource) -> None:
        self.inner, self.origin, self.step_names = inner, inner.origin, inner.step_names
        self.is_catalogued = inner.is_catalogued

    def rewind(self, position: Position) -> Position:
        return self.inner.rewind(position)

    @property
    def max_parallel(self) -> int:
        return self.inner.max_parallel

    def gains_from_threads(self) -> bool:
        return self.inner.gains_from_threads()

    @property
    def serves_any_thread(self) -> bool:
        return self.inner.serves_any_thread

    def announce(self) -> None:
        self.inner.announce()

    def departed(self, tables: Collection[str], schema: str) -> set[str]:
        return self.inner.departed(tables, schema)

    def query(self, sql: str) -> pa.Table:
        return self.inner.query(sql)

    def interrupt(self) -> None:
        self.inner.interrupt()

    def close(self) -> None:
        self.inner.close()

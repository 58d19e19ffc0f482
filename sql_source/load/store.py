"""What a destination must do. Staging, sifting and judging are the same for all, and happen in DuckDB."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from sql_source.core import duck
from sql_source.core.chunk import Chunk
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import TableSchema
from sql_source.load.workspace import MemoryBudget

if TYPE_CHECKING:
    from sql_source.load.stage import Stage

STAGE_PREFIX = "_sql_source_stage_"


@dataclass(frozen=True)
class Rows:
    """A relation in the workspace, and those of its columns that matter."""

    relation: str
    columns: Sequence[str]


@dataclass(frozen=True)
class Write:
    """A change to one table: create or widen it, delete, then insert."""

    table: TableSchema  # as it will stand, with the key to index. With no columns, the table is dropped
    insert: Rows | None = None  # columns that it leaves out become NULL
    delete: Rows | None = None  # the rows equal to one of these go. NULL matches NULL
    replace: bool = False  # the old table goes first


@dataclass(frozen=True)
class Guard:
    """What a commit assumes: the version of each table's state, 0 if it had none."""

    pipeline: str
    versions: Mapping[str, int]


class Conflict(DestinationError):
    """Another run has committed since this one read the state."""


class Sink(Protocol):
    """Where a read's chunks go, on their way to being a stage's rows."""

    def add(self, chunk: Chunk) -> None: ...

    def finish(self) -> None: ...


class Store(ABC):
    """An open dataset in a destination, with a DuckDB workspace beside it. Threads may share one."""

    db: duck.Connection
    memory: MemoryBudget
    location: str  # for people to read, with no secret

    @abstractmethod
    def tables(self) -> Mapping[str, TableSchema]:
        """The dataset's tables, by their names in lower case."""

    @abstractmethod
    def relation(self, table: str, matching: Rows | None = None) -> str:
        """A table's rows as a relation in the workspace: all, or just those equal to one of `matching`."""

    @abstractmethod
    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        """Publish all of the writes in one step, or none. Raises `Conflict` if the guard does not hold."""

    @abstractmethod
    def close(self) -> None: ...

    def cursor(self) -> duck.Connection:
        """A connection to the workspace for one thread."""
        return self.db.cursor()

    def scratch(self, *, may_become_table: bool = False) -> str:
        """An unused name for a table in the workspace."""
        return f"{STAGE_PREFIX}{uuid.uuid4().hex}"

    def sink(self, stage: Stage, cleanup: ExitStack) -> Sink:
        """For rows that will be a whole table, and that no check will take out of the stage."""
        return stage

    def label(self, table: str) -> str:
        """How a user's own SQL names the table."""
        return duck.quote(table)

    def admit(self, names: Sequence[str]) -> None:  # noqa: B027
        """Refuse names of tables or columns that the destination cannot hold."""

    def projection(self, table: str, columns: Collection[str]) -> str:
        """All of a table's rows, of which only these columns will be read. The others may be NULL."""
        return self.relation(table)

    def head(self, table: str, rows: int) -> str:
        """A relation of some of a table's rows."""
        return f"(FROM {self.relation(table)} LIMIT {rows})"

    def count(self, db: duck.Connection, table: str) -> int:
        return duck.count(db, self.relation(table))

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not duck.count(db, self.head(table, 1))

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """Run a user's SQL. The result has `description` and `fetchall`."""
        raise DestinationError(f"{self.location} runs no SQL. Read it through pipeline.dataset().")


class Destination(Protocol):
    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        """Without `write`, nothing is created, and a dataset that does not exist has no tables."""

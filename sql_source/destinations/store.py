"""The interface of a destination. Rows are staged, compared and validated in DuckDB for all of them."""

from __future__ import annotations

import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sql_source.core import duck
from sql_source.core.change_set import Origin
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import TableSchema
from sql_source.workspace.stage import Stage
from sql_source.workspace.workspace import Workspace


@dataclass(frozen=True)
class RowSet:
    """A relation in the workspace, and the columns of it to insert or to match on."""

    relation: str
    columns: Sequence[str]
    stage: Stage | None = None  # set if these are all of a stage's rows, whose table or files can be reused

    @classmethod
    def of(cls, stage: Stage, columns: Sequence[str]) -> RowSet:
        """All of a stage's rows. A store may publish them without writing them again."""
        return cls(stage.name, columns, stage)


@dataclass(frozen=True)
class Parts:
    relations: Sequence[str]
    rows: int  # at most, in each


@dataclass(frozen=True)
class Write:
    """A change to one table: create or widen it, delete, then insert. With no rows, only the first."""

    table: TableSchema  # the schema afterwards, with the key to index. With no columns, the table is dropped
    insert: RowSet | None = None  # columns that it leaves out become NULL
    delete: RowSet | None = None  # rows equal to one of these are deleted. NULL matches NULL
    replace: bool = False  # all old rows are deleted first
    erases: bool = False  # the old rows may hold clear values, so a store keeps no version of them
    is_adopted: bool = False  # another tool created the table, but it is now ours to widen and index
    parts: Parts | None = None  # `insert` again, if its rows are too large to be held at once


@dataclass(frozen=True)
class Guard:
    """What a commit assumes: the version of each table's state, 0 if it had none."""

    pipeline: str
    versions: Mapping[str, int]
    unclaimed: Collection[str] = ()  # the tables that it fills anew, which no other pipeline may have loaded


class Conflict(DestinationError):
    """Another run has committed since this one read the state."""


class Store(Workspace, ABC):
    """An open dataset in a destination, and the workspace for its loads. Threads may share one."""

    location: str  # for people to read, with no secret
    unpublished_since: dt.datetime | None = None  # set if other readers do not see all of the last commit

    @abstractmethod
    def tables(self) -> Mapping[str, TableSchema]:
        """The dataset's tables, by their names in lower case."""

    @abstractmethod
    def relation(self, table: str, matching: RowSet | None = None) -> str:
        """A table's rows as a relation in the workspace: all, or just those equal to one of `matching`."""

    @abstractmethod
    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        """Publish all of the writes in one step, or none. Raises `Conflict` if the guard does not hold."""

    @abstractmethod
    def probe_writing(self) -> None:
        """Raise `DestinationError` if a load would lack the right to write. It leaves nothing behind.

        The store need not be open for writing, and the dataset need not exist.
        """

    def stage(self, *, may_become_table: bool = False, keeps_all_rows: bool = False) -> Stage:
        """A new stage, of the kind that this store publishes most cheaply. The caller closes it.

        `may_become_table` says that the rows may be a whole table, and `keeps_all_rows` that they will be
        one and that no check will remove any of them.
        """
        return Stage(self, may_become_table)

    def label(self, table: str) -> str:
        """How a user's own SQL names the table."""
        return duck.quote(table)

    def is_origin(self, table: str, origin: Origin) -> bool:
        """Whether a table here is that very table of a source, as far as their addresses tell."""
        return False

    def admit(self, names: Sequence[str]) -> None:
        """Refuse names of tables or columns that the destination cannot hold."""

    def admit_adoption(self, table: str) -> None:
        """Refuse to take over a table of dlt's that could not hold every value exactly."""
        raise ConfigError(
            "A table of dlt's can be taken over only in DuckDB or PostgreSQL. Load into another dataset, or "
            "load the table anew with refresh='drop_data', which drops the rows that only it has."
        )

    def projection(self, table: str, columns: Collection[str]) -> str:
        """All of a table's rows, of which only these columns will be read. The others may be NULL."""
        return self.relation(table)

    def parts(self, table: str, matching: RowSet | None, rows: int) -> list[str]:
        """As `relation`, in pieces of about so many rows if the store can. Other rows may come too."""
        self.memory.cover_full_vectors()
        return [self.relation(table, matching)]

    def head(self, table: str, rows: int) -> str:
        """A relation of some of a table's rows."""
        return f"(FROM {self.relation(table)} LIMIT {rows})"

    def count(self, db: duck.Connection, table: str) -> int:
        return duck.count(db, self.relation(table))

    def counts(self, db: duck.Connection, tables: Sequence[str]) -> dict[str, int]:
        return {table: self.count(db, table) for table in tables}

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not duck.count(db, self.head(table, 1))

    def known_empty(self, db: duck.Connection, tables: Sequence[str]) -> list[str]:
        """Those of these tables that have no rows, as far as that can be told at once."""
        return [table for table in tables if self.is_empty(db, table)]

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """Run a user's SQL. The result has `description` and `fetchall`."""
        raise DestinationError(f"{self.location} runs no SQL. Read it through pipeline.dataset().")


class Destination(Protocol):
    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        """Without `write`, nothing is created, and a dataset that does not exist has no tables."""

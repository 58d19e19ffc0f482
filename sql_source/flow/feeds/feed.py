"""Where a resource's rows come from: a SQL table, files, data in memory or a pending package."""

from __future__ import annotations

import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from sql_source.core.chunk import Chunk
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.schema import TableSchema
from sql_source.flow.feeds.screening import EarlyScreen
from sql_source.flow.hints import Hints
from sql_source.load.plan import Plan

Progress = dict[str, Any]  # how far a feed has got. It is stored with the table, through `core.tagged`
KeyLookUp = Callable[[pa.Table, pa.Table], list[str]]  # see `spelling.respelled`


class Origin(NamedTuple):
    address: str  # tells one database or folder from another; empty if that does not matter
    schema: str
    table: str


class ReadAgain(Exception):
    """The feed has learned something, such as a wider type. Throw away its rows, and open it again."""


@dataclass(frozen=True)
class Request:
    hints: Hints
    config: Config
    progress: Progress = field(default_factory=dict)  # empty when the table is to be read from the start
    folder: Path | None = None  # where this table may keep files from one run to the next
    executor: Executor | None = None
    screen: EarlyScreen | None = None  # the row checks, for the executor's workers
    keys_only: bool = False  # other columns may be left out
    can_restart: bool = True  # False when the caller cannot take `ReadAgain`


@dataclass(frozen=True)
class Reading:
    schema: TableSchema  # before maps, in the source's names
    plan: Plan
    chunks: Generator[Chunk, None, None]  # after maps. At least one, though it may be empty
    progress: Callable[[list[Any]], Progress] = lambda marks: {}  # what to save, given the chunks' marks
    read_at: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.timezone.utc))
    is_in_order: bool = True  # False if `plan.order` holds only within each piece
    look_up: KeyLookUp | None = None  # if the source takes several spellings of a key for one


class Feed(ABC):
    origin: Origin
    rules: Sequence[str] = ()  # those that its rows have been through already. See `flow.rules`

    @abstractmethod
    def open(self, request: Request) -> Reading:
        """Start a read. No row is fetched until `chunks` is iterated."""

    @property
    def max_parallel(self) -> int:
        """How many tables of this feed's source may be read at once."""
        return 1

    @property
    def serves_any_thread(self) -> bool:
        """Whether a check may query the source from another thread, during a read."""
        return True

    def announce(self) -> None:  # noqa: B027
        """A run is about to open this feed, among others."""

    def query(self, sql: str) -> pa.Table:
        """Run a check's query where the rows come from."""
        raise ConfigError(f"{self.origin.table} does not come from a database, so no query can run there.")

    def close(self) -> None:  # noqa: B027
        """The run is over. Let go of connections, and of what was learned for it."""

"""What the destinations outside DuckDB share: a temporary workspace, and the rows lent to it."""

from __future__ import annotations

import shutil
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.file_lock import locked
from sql_source.core.schema import TableSchema
from sql_source.load import sets
from sql_source.load.stage import Stage
from sql_source.load.store import Guard, Rows, Store, Write
from sql_source.load.workspace import MemoryBudget
from sql_source.stores.draft import Draft

_PREFIX, _SPILL, _LOCK = "sql-source-workspace-", "spill", "lock"


class RemoteStore(Store):
    """The workspace is in memory as far as the budget allows, and past that in a temporary folder."""

    compression = "none"  # of a draft's files

    def __init__(self, location: str, config: Config, write: bool) -> None:
        self.location = location
        self._mutex = threading.RLock()
        self._tables: dict[str, TableSchema] | None = None
        self._drafts: set[Draft] = set()
        _remove_abandoned_workspaces()
        with ExitStack() as self._cleanup:
            self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
            self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self._cleanup.enter_context(locked(self.folder / _LOCK, 0))
            (spill := self.folder / _SPILL).mkdir()
            self.db = self._cleanup.enter_context(duck.connect(temp_directory=str(spill)))
            self.memory = MemoryBudget(self.db, config)
            self._open(write)
            self._cleanup = self._cleanup.pop_all()

    @abstractmethod
    def _open(self, write: bool) -> None:
        """Refuse a destination that cannot serve. With `write`, create the dataset."""

    @abstractmethod
    def _list(self) -> dict[str, TableSchema]:
        """The tables as they are now, by their names in lower case."""

    @abstractmethod
    def _lend(self, table: str, matching: Rows | None) -> str:
        """Like `relation`, but other rows may come too."""

    @abstractmethod
    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        """Returns the written tables as they now stand: with no columns, if they were dropped."""

    def tables(self) -> Mapping[str, TableSchema]:
        with self._mutex:
            if self._tables is None:
                self._tables = self._list()
            return self._tables

    def relation(self, table: str, matching: Rows | None = None) -> str:
        with self._mutex:
            self.tables()
            rows = self._lend(table.lower(), matching)
        return sets.among(rows, matching.relation, matching.columns) if matching else rows

    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        with self._mutex:
            before = self.tables()
            try:
                written = self._commit(writes, guard)
            except BaseException:
                self._forget()
                raise
            self._tables = {name: table for name, table in {**before, **written}.items() if table.columns}

    def sink(self, stage: Stage, cleanup: ExitStack) -> Draft:
        self._drafts.add(draft := Draft(stage, self.folder, self.compression))
        cleanup.callback(self._drafts.discard, draft)
        cleanup.callback(draft.close)
        return draft

    def admit(self, names: Sequence[str], error: type[SqlSourceError] = ConfigError) -> None:
        for name in names:
            if problem := self._name_problem(name):
                raise error(
                    f"{self.location} cannot hold the name {name!r}: {problem}. Rename a dataset with "
                    "dataset_name, a table with with_name(...), and a column with add_map(...) or a query."
                )

    def close(self) -> None:
        self._cleanup.close()

    def cursor(self) -> duck.Connection:
        return self.db.cursor().execute("SET enable_progress_bar = false")

    def _name_problem(self, name: str) -> str | None:
        return None

    def _forget(self) -> None:
        self._tables = None


def _remove_abandoned_workspaces() -> None:
    """Those of runs that were killed. A living run holds its lock from before its spill folder exists."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _SPILL).exists():
                with locked(folder / _LOCK, 0):
                    shutil.rmtree(folder)

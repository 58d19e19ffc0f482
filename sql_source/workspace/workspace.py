"""A DuckDB database for intermediate rows, with a memory budget."""

from __future__ import annotations

import shutil
import tempfile
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import duckdb

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.file_lock import locked
from sql_source.workspace.memory import MemoryBudget

STAGE_PREFIX = "_sql_source_stage_"
_FOLDER_PREFIX, _SPILL, _LOCK = "sql-source-workspace-", "spill", "lock"


class Workspace:
    """Without `db`, this is a new in-memory database that spills to a temporary folder until `close`.

    Threads may share a workspace, each through its own `cursor()`. `memory.start()` applies the budget.
    """

    folder: Path  # the temporary folder. A workspace in a given `db` has none

    def __init__(self, config: Config, db: duck.Connection | None = None) -> None:
        with ExitStack() as self._cleanup:
            self.db = self._temporary_database() if db is None else db
            self.memory = MemoryBudget(self.db, config)
            self._cleanup = self._cleanup.pop_all()

    def cursor(self) -> duck.Connection:
        """A connection for one thread."""
        return self.db.cursor().execute("SET enable_progress_bar = false")

    def scratch(self, *, may_become_table: bool = False) -> str:
        """An unused table name. With `may_become_table`, it is where a rename can publish the table."""
        return f"{STAGE_PREFIX}{uuid.uuid4().hex}"

    def end_row_group(self, table: str) -> None:
        """Make the rows that a scratch table gets next start a new row group."""
        self._checkpoint("memory")

    def _checkpoint(self, catalog: str) -> None:
        # A checkpoint that runs out of memory closes the database. One that meets a transaction is left out.
        with self.memory.lifted(), self.cursor() as db, suppress(duckdb.TransactionException):
            db.execute(f"SET max_vacuum_tasks = 0; CHECKPOINT {duck.quote(catalog)}")

    def allows_named_compression(self) -> bool:
        """Whether a table that may be published can declare FSST or dictionary compression."""
        return False

    def close(self) -> None:
        self._cleanup.close()

    def _temporary_database(self) -> duck.Connection:
        _remove_abandoned_folders()
        self.folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._cleanup.enter_context(locked(self.folder / _LOCK, 0))
        (spill := self.folder / _SPILL).mkdir()
        return self._cleanup.enter_context(duck.connect(temp_directory=str(spill)))


def _remove_abandoned_folders() -> None:
    """Remove the folders of killed runs. A live run takes its lock before it creates its spill folder."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            if (folder / _SPILL).exists():
                with locked(folder / _LOCK, 0):
                    shutil.rmtree(folder)

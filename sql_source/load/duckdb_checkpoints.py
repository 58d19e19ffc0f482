"""Move many small tables from DuckDB's log into its file, while the run goes on.

Until a checkpoint, each one holds memory, and the room of the table that it replaced cannot be used again.
"""

from __future__ import annotations

import logging
import threading
import time

import duckdb

from sql_source.core import duck
from sql_source.load.workspace import MemoryBudget

log = logging.getLogger("sql_source")

_FEWEST_TABLES = 40
_SECONDS_A_TABLE = 0.004  # that a checkpoint may cost. With a long history or a large dataset they get rarer


class Checkpoints:
    def __init__(self, db: duck.Connection, catalog: str, memory: MemoryBudget) -> None:
        self._db, self._catalog, self._memory = db, catalog, memory
        self._written, self._due = 0, float(_FEWEST_TABLES)
        self._thread: threading.Thread | None = None

    def note(self, tables: int) -> None:
        """So many more tables have been written."""
        self._written += tables
        if self._written >= self._due:
            self._written = 0
            self._thread = threading.Thread(target=self._run, name="sql-source checkpoint")
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        started = time.monotonic()
        try:
            # One that ran out of memory would close the file.
            with self._memory.lifted(), self._db.cursor() as db:
                db.execute(f"CHECKPOINT {duck.quote(self._catalog)}")
        except duckdb.TransactionException:
            pass  # another transaction is open, and the log holds the rows meanwhile
        except duckdb.Error:  # DuckDB gives the cause to the next statement, but may not say where it arose
            log.warning("A checkpoint of the DuckDB file failed. The tables that were committed are safe.")
        self._due = max(_FEWEST_TABLES, (time.monotonic() - started) / _SECONDS_A_TABLE)

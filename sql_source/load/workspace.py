"""The memory that DuckDB may use. Past it, DuckDB spills to disk, so a load's memory stays flat."""

from __future__ import annotations

import os
from contextlib import suppress

import duckdb
import pyarrow as pa

from sql_source.core import duck
from sql_source.core.config import Config

_MEGABYTES_A_THREAD = 128
_MEGABYTES_A_COLUMN = 0.5
_SHARE_FOR_WRITING = 2 / 3
_MOST_THREADS = 8  # one source connection cannot feed more
_MEGABYTES = {"MiB": 1, "GiB": 2**10, "TiB": 2**20}


class MemoryBudget:
    def __init__(self, db: duck.Connection, config: Config) -> None:
        self._db = db
        # DuckDB's own limit is most of the machine's memory.
        amount, _, unit = duck.scalar(db, "SELECT current_setting('memory_limit')").partition(" ")
        self._most = int(float(amount) * _MEGABYTES.get(unit, 0))
        self._threads = threads = min(
            duck.scalar(db, "SELECT current_setting('threads')"), os.cpu_count() or 1, _MOST_THREADS
        )
        default = _MEGABYTES_A_THREAD * max(threads, 2)
        self._megabytes = self._limit = config.value("load", "memory_mb", kind=int, default=default)
        db.execute(f"SET threads = {threads}; SET memory_limit = '{self._megabytes}MiB'")

    def double(self) -> bool:
        """For work that ran out of memory. False at the limit."""
        has_room = self._megabytes < self._most
        self._raise_to(2 * self._megabytes)
        return has_room

    def cover(self, chunk: pa.Table) -> None:
        """Make room for such rows. DuckDB holds 2,048 of them at a time, and blocks for each column."""
        rows = chunk.nbytes / max(len(chunk), 1) * 2048 / 2**20
        self._raise_to(round(self._threads * (2 * rows + _MEGABYTES_A_COLUMN * chunk.num_columns)))

    def spare(self) -> None:
        """While rows stream into the file, DuckDB would fill its memory with blocks that it has written."""
        with suppress(duckdb.OutOfMemoryException):  # other work needs it now
            self._set(round(self._megabytes * _SHARE_FOR_WRITING))

    def restore(self) -> None:
        self._raise_to(self._megabytes)

    def _raise_to(self, megabytes: int) -> None:
        if (megabytes := min(megabytes, self._most)) > self._limit:
            self._megabytes = max(self._megabytes, megabytes)
            self._set(megabytes)

    def _set(self, megabytes: int) -> None:
        with self._db.cursor() as db:
            db.execute(f"SET memory_limit = '{megabytes}MiB'")
        self._limit = megabytes

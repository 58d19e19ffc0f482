"""The memory that DuckDB may use. Past it, DuckDB spills to disk, so a load's memory stays flat."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb
import pyarrow as pa

from sql_source.core import duck
from sql_source.core.config import Config

_MEGABYTES_A_THREAD = 128
_MEGABYTES_A_COLUMN = 0.5
_SHARE_FOR_WRITING = 2 / 3
_MOST_THREADS = 8  # one source connection cannot feed more
_OUT_OF_MEMORY = re.compile("Out of Memory|(failed to|could not) (pin|allocate)")  # also inside other errors
_MEGABYTES = {"MiB": 1, "GiB": 2**10, "TiB": 2**20}


class MemoryBudget:
    """It holds from `start` on, for a run. A user's own query has all that DuckDB would give it."""

    def __init__(self, db: duck.Connection, config: Config) -> None:
        self._db, self._lock, self._is_lifted = db, threading.Lock(), False
        # DuckDB's own limit is most of the machine's memory.
        settings = "SELECT current_setting('memory_limit'), current_setting('threads')"
        ((limit, threads),) = duck.rows(db, settings)
        amount, _, unit = limit.partition(" ")
        self._most = self._limit = int(float(amount) * _MEGABYTES.get(unit, 0))
        self._threads = min(threads, os.cpu_count() or 1, _MOST_THREADS)
        default = _MEGABYTES_A_THREAD * max(self._threads, 2)
        self._megabytes = config.value("load", "memory_mb", kind=int, default=default)

    def start(self) -> None:
        self._db.execute(f"SET threads = {self._threads}")
        self._set(self._megabytes)

    def mends(self, error: Exception) -> bool:
        """Double it if work has run out of memory, and the machine has more. Then that work can be redone."""
        if not _OUT_OF_MEMORY.search(str(error)) or self._megabytes >= self._most:
            return False
        self._raise_to(2 * self._megabytes)
        return True

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For work that cannot be redone."""
        self._is_lifted = True
        try:
            self._set(self._limit)
            yield
        finally:
            self._is_lifted = False
            self._set(self._limit)

    def cover(self, chunk: pa.Table) -> None:
        """Make room for such rows. DuckDB holds 2,048 of them at a time, and blocks for each column."""
        rows = chunk.nbytes / max(len(chunk), 1) * 2048 / 2**20
        self._raise_to(round(self._threads * (2 * rows + _MEGABYTES_A_COLUMN * chunk.num_columns)))

    def spare(self) -> None:
        """While rows stream into the file, DuckDB would fill its memory with blocks that it has written."""
        self._set(round(self._megabytes * _SHARE_FOR_WRITING))

    def restore(self) -> None:
        self._raise_to(self._megabytes)

    def _raise_to(self, megabytes: int) -> None:
        if (megabytes := min(megabytes, self._most)) > self._limit:
            self._megabytes = max(self._megabytes, megabytes)
            self._set(megabytes)

    def _set(self, megabytes: int) -> None:
        # A limit below what other work holds now is refused, and the higher one stays.
        with self._lock, self._db.cursor() as db, suppress(duckdb.OutOfMemoryException):
            self._limit = megabytes
            db.execute(f"SET memory_limit = '{max(megabytes, self._most * self._is_lifted)}MiB'")

"""The memory that DuckDB may use. Past it, DuckDB spills to disk, so a load's memory stays flat."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb
import pyarrow as pa

from sql_source.core import duck
from sql_source.core.chunk import VECTOR_BYTES, VECTOR_ROWS
from sql_source.core.config import Config

_MEGABYTES_A_THREAD = 128
_MEGABYTES_A_COLUMN = 0.5
_SHARE_FOR_WRITING = 2 / 3
_MEGABYTES_BESIDE_DUCKDB = 400  # Python, the libraries, chunks on their way, and what the allocators keep
_MOST_THREADS = 8  # one source connection cannot keep more of them busy
_OUT_OF_MEMORY = re.compile("Out of Memory|(failed to|could not) (pin|allocate)")  # also inside other errors
_MEGABYTES = {"MiB": 1, "GiB": 2**10, "TiB": 2**20}


class MemoryBudget:
    """The memory limit of a run. It applies from `start` on, so a user's own query is not limited."""

    def __init__(self, db: duck.Connection, config: Config) -> None:
        self._db, self._lock, self._lifts = db, threading.RLock(), 0
        settings = "SELECT current_setting('memory_limit'), current_setting('threads')"
        ((limit, threads),) = duck.rows(db, settings)
        self._most = self._limit = min(_megabytes(limit), _room())
        self._threads = min(
            threads, os.cpu_count() or 1, _MOST_THREADS, max(self._most // _MEGABYTES_A_THREAD, 2)
        )
        self._for_full_vectors = 0
        default = min(_MEGABYTES_A_THREAD * max(self._threads, 2), self._most)
        self._megabytes = config.value("load", "memory_mb", kind=int, default=default)

    def start(self) -> None:
        self._db.execute(f"SET threads = {self._threads}")
        self._set(self._megabytes)

    def mends(self, error: Exception) -> bool:
        """Double the budget after an out-of-memory error, if possible. Returns whether a retry can help."""
        with self._lock:
            if not _OUT_OF_MEMORY.search(str(error)) or self._megabytes >= self._most:
                return False
            self._raise_to(max(2 * self._megabytes, self._for_full_vectors))
            return True

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Remove the limit for a block whose work cannot be retried."""
        try:
            self._lift(1)
            yield
        finally:
            self._lift(-1)

    def cover(self, chunk: pa.Table) -> None:
        """Raise the budget for wide rows. Each thread holds a vector, and blocks for each column."""

        def needed(vector: float) -> int:
            return int(self._threads * (2 * vector / 2**20 + _MEGABYTES_A_COLUMN * chunk.num_columns))

        vector = chunk.nbytes / max(len(chunk), 1) * VECTOR_ROWS
        self._for_full_vectors = max(self._for_full_vectors, needed(vector))
        self._raise_to(needed(min(vector, VECTOR_BYTES)))

    def cover_full_vectors(self) -> None:
        """Raise the budget for work that takes large values out of their short row groups."""
        self._raise_to(self._for_full_vectors)

    def reduce(self) -> None:
        """Lower the limit until `restore`: DuckDB would fill it with blocks that it has already written."""
        with self._lock:
            self._set(round(self._megabytes * _SHARE_FOR_WRITING))

    def restore(self) -> None:
        with self._lock:
            self._raise_to(self._megabytes)

    def _lift(self, change: int) -> None:
        with self._lock:
            self._lifts += change
            self._set(self._limit)

    def _raise_to(self, megabytes: int) -> None:
        with self._lock:
            if (megabytes := min(megabytes, self._most)) > self._limit:
                self._megabytes = max(self._megabytes, megabytes)
                self._set(megabytes)

    def _set(self, megabytes: int) -> None:
        # DuckDB refuses a limit below the memory in use. The higher limit then stays.
        with self._lock, self._db.cursor() as db, suppress(duckdb.OutOfMemoryException):
            self._limit = megabytes
            db.execute(f"SET memory_limit = '{max(megabytes, self._most if self._lifts else 0)}MiB'")


@functools.cache
def _room() -> int:
    """The most that DuckDB may have. Its own default is 80% of the container's memory, or the machine's."""
    with duck.calculator() as db:
        default = _megabytes(duck.scalar(db, "SELECT current_setting('memory_limit')"))
    return max(default - _MEGABYTES_BESIDE_DUCKDB, default // 3)


def _megabytes(setting: str) -> int:
    amount, _, unit = setting.partition(" ")
    return int(float(amount) * _MEGABYTES.get(unit, 0))

"""The memory that DuckDB may use. Past it, DuckDB spills to disk, so a load's memory stays flat."""

from __future__ import annotations

import os

from sql_source.core import duck
from sql_source.core.config import Config

_MEGABYTES_A_THREAD = 128
_MOST_THREADS = 8  # one source connection cannot feed more
_MOST_MEGABYTES = 32_768


class MemoryBudget:
    def __init__(self, db: duck.Connection, config: Config) -> None:
        self._db = db
        threads = min(
            duck.scalar(db, "SELECT current_setting('threads')"), os.cpu_count() or 1, _MOST_THREADS
        )
        default = _MEGABYTES_A_THREAD * max(threads, 2)
        self._megabytes = config.value("load", "memory_mb", kind=int, default=default)
        db.execute(f"SET threads = {threads}; SET memory_limit = '{self._megabytes}MiB'")

    def double(self) -> bool:
        if self._megabytes >= _MOST_MEGABYTES:
            return False
        self._megabytes *= 2
        with self._db.cursor() as db:
            db.execute(f"SET memory_limit = '{self._megabytes}MiB'")
        return True

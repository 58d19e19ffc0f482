"""A lock between threads and processes, which ends when its holder dies."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def locked(file: Path, patience: float) -> Iterator[None]:
    """Raises `OSError` after `patience` seconds. SQLite's lock works alike on every system."""
    try:
        db = sqlite3.connect(file, timeout=patience, isolation_level=None, check_same_thread=False)
        with closing(db):
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("BEGIN IMMEDIATE")
            yield
    except sqlite3.Error as error:
        raise OSError(f"{file}: {error}") from None

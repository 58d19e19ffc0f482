"""A file lock between threads and between processes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(file: Path, patience: float | None) -> Iterator[None]:
    """Hold an exclusive lock. Raises `TimeoutError` after `patience` seconds, or waits forever for None.

    Any thread may release the lock, and the operating system releases it when its process dies.
    """
    from filelock import FileLock  # slow to import, and only a run needs it

    with FileLock(file, timeout=-1 if patience is None else patience, thread_local=False):
        yield

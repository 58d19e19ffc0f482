"""Open a DuckDB file for one run at a time."""

from __future__ import annotations

import os
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from sql_source.core import duck
from sql_source.core.errors import DestinationError

# DuckDB's file lock keeps out other processes. These keep out other threads.
_in_use: weakref.WeakValueDictionary[Path, threading.RLock] = weakref.WeakValueDictionary()


@contextmanager
def opened(path: Path, patience: float, *, write: bool) -> Iterator[duck.Connection]:
    """Wait up to `patience` seconds for the file. A connection that this process already has is shared."""
    deadline = time.monotonic() + patience
    lock = _in_use.setdefault(path, threading.RLock())
    if not lock.acquire(timeout=patience):
        raise _busy(path, patience)
    try:
        if write and not path.exists():
            _create(path)
        while (db := _try_to_connect(path, write)) is None:
            if time.monotonic() > deadline:
                raise _busy(path, patience)
            time.sleep(0.1)
        with db:
            yield db
    finally:
        lock.release()


def _try_to_connect(path: Path, write: bool) -> duck.Connection | None:
    if not path.exists():
        return duckdb.connect()
    for read_only in (False,) if write else (True, False):
        try:
            return duckdb.connect(path, read_only=read_only)
        except duckdb.ConnectionException:  # this process has it open with other settings
            continue
        except duckdb.Error as error:
            if "lock" in str(error).replace(str(path), "") or "another process" in str(error):
                return None
            raise DestinationError(
                f"{path} cannot be opened: {error} Check that it is a DuckDB file that you may write to."
            ) from None
    return None


def _create(path: Path) -> None:
    """Make the file aside, so that a kill leaves no half of one, and in the format that DuckDB 1.0 opens."""
    aside = path.with_name(f".new-{uuid.uuid4().hex}.duckdb")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with duck.calculator() as db:
            name = f"new_{uuid.uuid4().hex}"
            db.execute(
                f"ATTACH {duck.literal(str(aside))} AS {name} (STORAGE_VERSION 'v1.0.0'); DETACH {name}"
            )
        if not path.exists():
            path.with_name(f"{path.name}.wal").unlink(missing_ok=True)  # left by a file that was deleted
        with suppress(OSError):
            os.link(aside, path)  # unlike a rename, this cannot overwrite the file of a run that beat us
        if not path.exists():
            aside.rename(path)
    except (OSError, duckdb.Error) as error:
        raise DestinationError(
            f"{path} cannot be created: {error}. Choose a folder that you may write to."
        ) from None
    finally:
        with suppress(OSError):
            aside.unlink()


def _busy(path: Path, patience: float) -> DestinationError:
    return DestinationError(
        f"{path} is locked by another connection, and was still after {patience:g} s. Close the program "
        "that holds it, or wait longer with destination.duckdb.lock_timeout. To let readers keep a file "
        "open, give them a copy of their own: destinations.duckdb(..., publish=PATH)."
    )

"""The DuckDB file: open it for one run at a time, checkpoint it, and publish a copy of it."""

from __future__ import annotations

import logging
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
from sql_source.workspace.memory import MemoryBudget
from sql_source.workspace.workspace import STAGE_PREFIX

# DuckDB's file lock keeps out other processes. These keep out other threads.
_in_use: weakref.WeakValueDictionary[Path, threading.RLock] = weakref.WeakValueDictionary()

log = logging.getLogger("sql_source")

_FEWEST_TABLES = 40
# What a checkpoint may cost for each table written. The slower checkpoints are, the rarer they get.
_SECONDS_A_TABLE = 0.004


@contextmanager
def opened(path: Path, lock_timeout: float, *, write: bool) -> Iterator[duck.Connection]:
    """Wait up to `lock_timeout` seconds for the file. A connection that this process has is shared."""
    duck.refuse_other_file(path)
    deadline = time.monotonic() + lock_timeout
    lock = _in_use.setdefault(path, threading.RLock())
    if not lock.acquire(timeout=lock_timeout):
        raise _busy(path, lock_timeout)
    try:
        if write and not path.exists():
            _create(path)
        while (db := _try_to_connect(path, write)) is None:
            if time.monotonic() > deadline:
                raise _busy(path, lock_timeout)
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
    """Create the file atomically, in the storage format that DuckDB 1.0 opens."""
    temporary = path.with_name(f".new-{uuid.uuid4().hex}.duckdb")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with duck.calculator() as db:
            name = f"new_{uuid.uuid4().hex}"
            db.execute(
                f"ATTACH {duck.literal(str(temporary))} AS {name} (STORAGE_VERSION 'v1.0.0'); DETACH {name}"
            )
        if not path.exists():
            _wal(path).unlink(missing_ok=True)  # left by a file that was deleted
        with suppress(OSError):
            os.link(temporary, path)  # unlike a rename, this cannot overwrite the file of a run that beat us
        if not path.exists():
            temporary.rename(path)
    except (OSError, duckdb.Error) as error:
        raise DestinationError(
            f"{path} cannot be created: {error}. Choose a folder that you may write to."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _busy(path: Path, lock_timeout: float) -> DestinationError:
    return DestinationError(
        f"{path} is locked by another connection, and was still after {lock_timeout:g} s. Close the program "
        "that holds it, or wait longer with destination.duckdb.lock_timeout. To let readers keep a file "
        "open, give them a copy of their own: destinations.duckdb(..., publish=PATH)."
    )


class Checkpoints:
    """Checkpoints in the background during a run that writes many small tables.

    Until a checkpoint, each table holds memory, and the space of the table that it replaced is not reused.
    """

    def __init__(self, db: duck.Connection, catalog: str, memory: MemoryBudget) -> None:
        self._db, self._catalog, self._memory = db, catalog, memory
        self._written, self._due = 0, float(_FEWEST_TABLES)
        self._thread: threading.Thread | None = None

    def count(self, tables: int) -> None:
        """Count the tables that a commit wrote, and start a checkpoint if one is due."""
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
            # A checkpoint that runs out of memory closes the database.
            with self._memory.lifted(), self._db.cursor() as db:
                db.execute(f"CHECKPOINT {duck.quote(self._catalog)}")
        except duckdb.TransactionException:
            pass  # another transaction is open, and the log holds the rows meanwhile
        except duckdb.Error:  # DuckDB gives the cause to the next statement, but may not say where it arose
            log.warning("A checkpoint of the DuckDB file failed. The tables that were committed are safe.")
        self._due = max(_FEWEST_TABLES, (time.monotonic() - started) / _SECONDS_A_TABLE)


def publish_copy(db: duck.Connection, catalog: str, path: Path, memory: MemoryBudget) -> None:
    """Copy the database for readers, who can then keep it open without blocking a load.

    The copy is renamed into place, so a reader who has the old one open goes on reading that.
    """
    # DuckDB does the copying: closing a second handle on the file would release this process's lock on it.
    name, temporary = f"copy_{uuid.uuid4().hex}", path.with_name(f".{path.name}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(temporary)  # left by a run that was killed
        with db.cursor() as copier:
            copier.execute(f"ATTACH {duck.literal(str(temporary))} AS {name} (STORAGE_VERSION 'v1.0.0')")
            try:
                copier.execute(f"COPY FROM DATABASE {duck.quote(catalog)} TO {name}")
                # Another run in this process may be in the middle of a load.
                staged = f"database_name = '{name}' AND starts_with(table_name, '{STAGE_PREFIX}')"
                for stage in duck.rows(
                    copier, f"SELECT schema_name, table_name FROM duckdb_tables() WHERE {staged}"
                ):
                    copier.execute(f"DROP TABLE {duck.quote(name, *stage)}")
                copier.execute(f"CHECKPOINT {name}")
            finally:
                copier.execute(f"DETACH {name}")
        _wal(path).unlink(missing_ok=True)  # a reader's changes to the old copy would corrupt the new one
        temporary.replace(path)
    except (OSError, duckdb.Error) as error:
        if memory.mends(error):
            return publish_copy(db, catalog, path, memory)
        raise DestinationError(
            f"The load is committed, but its copy could not be published at {path}: {error}. "
            "Check that there is room there and that you may write to it. The next run tries again."
        ) from None
    finally:
        with suppress(OSError):
            _remove(temporary)


def _wal(file: Path) -> Path:
    return file.with_name(f"{file.name}.wal")


def _remove(file: Path) -> None:
    file.unlink(missing_ok=True)
    _wal(file).unlink(missing_ok=True)

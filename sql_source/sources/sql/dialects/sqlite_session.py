"""Open a SQLite file, and hold one snapshot of it, without getting in its application's way."""

from __future__ import annotations

import functools
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import sqlalchemy as sa

from sql_source.core.duck import quote
from sql_source.sources.sql.dialects import sqlite_errors

log = logging.getLogger("sql_source")

_LENIENT_TEXT = functools.partial(str, encoding="utf-8", errors="surrogateescape")
_TAKE_SNAPSHOT = "SELECT 1 FROM sqlite_master LIMIT 1"
_WAIT_STEP_MS = 200  # SQLite notices no signal while it waits for a lock, so it waits in short steps
_QUIET_SECONDS = 2  # a shorter wait is not worth a log line


def open_read_only(path: Path, arguments: dict[str, Any]) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=ro"
    driver: sqlite3.Connection = sqlite3.connect(uri, uri=True, **arguments)
    if not _lacks_wal_index(driver, path):
        return driver
    driver.close()
    stamp, has_log = _stamp(path), Path(f"{path}-wal").exists()
    # In exclusive mode SQLite keeps the index in memory: https://www.sqlite.org/wal.html#noshm
    uri += "&vfs=unix-none" if has_log else "&immutable=1"
    unlocked = _Unlocked(uri, uri=True, **arguments)
    unlocked.execute("PRAGMA locking_mode = EXCLUSIVE")
    unlocked.path, unlocked.stamp = path, stamp
    return unlocked


class _Unlocked(sqlite3.Connection):
    """A connection that no writer can see. What it reads holds only if the files stay as they were."""

    path: Path
    stamp: list[tuple[int, int, int]]


def _lacks_wal_index(driver: sqlite3.Connection, path: Path) -> bool:
    """Whether this is a WAL database that nobody has open, in a folder where we cannot create its index."""
    try:
        with _busy_timeout(driver, 0):
            driver.execute("PRAGMA schema_version").fetchall()
    except sqlite3.Error as error:
        is_denied = sqlite_errors.code(error) in (sqlite_errors.READONLY, sqlite_errors.CANTOPEN)
        return is_denied and not any(Path(f"{path}-{ending}").exists() for ending in ("shm", "journal"))
    return False


def _stamp(path: Path) -> list[tuple[int, int, int]]:
    stamp = []
    for file in (path, Path(f"{path}-wal")):
        with suppress(FileNotFoundError):
            status = file.stat()
            stamp.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return stamp


class Session:
    """One snapshot of a database. `Session.of` finds the one that is open on a connection."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self.driver = cast(sqlite3.Connection, connection.connection.driver_connection)
        self._owns_transaction = not self.driver.in_transaction
        self.is_for_one_read = False  # then the snapshot may end as soon as that read has its rows

    @staticmethod
    def of(connection: sa.Connection) -> Session:
        return cast(Session, connection.info[Session])

    @contextmanager
    def opened(self, lock_timeout: float) -> Iterator[None]:
        driver = self.driver
        self._connection.info[Session] = self
        with ExitStack() as cleanup:
            cleanup.callback(self._connection.info.pop, Session)
            cleanup.callback(self._verify_unchanged)
            if self._owns_transaction:  # on an autocommit connection nobody else would end it
                cleanup.callback(self._roll_back)
            if not self._connection.in_transaction():
                self._connection.begin()  # a user's Engine may send its own BEGIN here
            self.begin()
            self._take_snapshot(lock_timeout)
            with exact_reading(driver):
                yield

    def begin(self) -> None:
        if not self.driver.in_transaction:
            self.driver.execute("BEGIN")

    @functools.cached_property
    def should_release(self) -> bool:
        """Whether the snapshot keeps writers out, as it does with a rollback journal, and is ours to end."""
        if not (self._owns_transaction and self.is_for_one_read):
            return False
        return self.driver.execute("PRAGMA journal_mode").fetchall()[0][0] not in ("wal", "memory")

    def release(self) -> None:
        """End the snapshot if it keeps writers out. Only temporary tables may be read after this."""
        if self.should_release:
            self.driver.execute("COMMIT")

    def _take_snapshot(self, lock_timeout: float) -> None:
        """Take the shared lock. No later statement of the transaction has to wait."""
        started, has_logged = time.monotonic(), False
        with _busy_timeout(self.driver, min(_WAIT_STEP_MS, int(1000 * lock_timeout))) as usual_ms:
            limit = min(lock_timeout, usual_ms / 1000)
            while True:
                try:
                    self.driver.execute(_TAKE_SNAPSHOT).fetchall()
                    return
                except sqlite3.OperationalError as error:
                    waited = time.monotonic() - started
                    if sqlite_errors.code(error) != sqlite_errors.BUSY or waited >= limit:
                        raise
                if waited >= _QUIET_SECONDS and not has_logged:
                    file, has_logged = self._connection.engine.url.database, True
                    log.warning("Waiting up to %g s for another program's lock on %s.", limit, file)

    def _roll_back(self) -> None:
        with suppress(sqlite3.Error):
            self.driver.execute("ROLLBACK")

    def _verify_unchanged(self) -> None:
        if isinstance(self.driver, _Unlocked) and self.driver.stamp != _stamp(self.driver.path):
            self._connection.invalidate()  # it has cached pages of the old file
            raise sqlite_errors.FileChanged("the file was written to while it was being read")


@contextmanager
def exact_reading(driver: sqlite3.Connection) -> Iterator[None]:
    """Let a connection read text that is not UTF-8, and columns whose collation only their application has.

    SQLite wants a column's collation even to select it, so a stand-in takes its name. The stand-in cannot
    know the real order, so a statement that does compare with it fails.
    """
    compared: set[str] = set()

    def refuse(name: str, _left: str, _right: str) -> int:
        compared.add(name)
        driver.interrupt()
        return 0

    missing = _missing_collations(driver)
    for name in missing:
        driver.create_collation(name, functools.partial(refuse, name))
    text_factory, driver.text_factory = driver.text_factory, _LENIENT_TEXT
    try:
        yield
    finally:
        driver.text_factory = text_factory
        for name in missing:
            with suppress(sqlite3.Error):  # refused while an abandoned statement is still open
                driver.create_collation(name, None)
        if compared:
            raise sqlite3.OperationalError(f"no such collation sequence: {min(compared)}")


def _missing_collations(driver: sqlite3.Connection) -> list[str]:
    """SQLite lists the collations that the schema names along with those that it has, so each is tried."""
    missing = []
    for _, name in driver.execute("PRAGMA collation_list").fetchall():
        try:
            driver.execute(f"SELECT 1 WHERE 'a' < 'b' COLLATE {quote(name)} LIMIT 0")
        except sqlite3.OperationalError:
            missing.append(name)
    return missing


@contextmanager
def _busy_timeout(driver: sqlite3.Connection, milliseconds: int) -> Iterator[int]:
    """Set how long a statement waits for a lock. Yields the setting that comes back afterwards."""
    ((usual,),) = driver.execute("PRAGMA busy_timeout").fetchall()
    driver.execute(f"PRAGMA busy_timeout = {milliseconds}")
    try:
        yield usual
    finally:
        driver.execute(f"PRAGMA busy_timeout = {usual}")

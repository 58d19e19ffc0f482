"""SQLite's result codes, and what a user can do about each. See https://www.sqlite.org/rescode.html."""

from __future__ import annotations

import re
import sqlite3

ERROR, BUSY, LOCKED, READONLY, IOERR, CORRUPT, FULL, CANTOPEN, NOTADB = 1, 5, 6, 8, 10, 11, 13, 14, 26

# Before Python 3.11 an error has only its text, which SQLite fixes for each code.
_TEXTS = {
    "database is locked": BUSY,
    "database table is locked": LOCKED,
    "attempt to write a readonly database": READONLY,
    "disk I/O error": IOERR,
    "database disk image is malformed": CORRUPT,
    "database or disk is full": FULL,
    "unable to open database file": CANTOPEN,
    "file is not a database": NOTADB,
}
_REMEDIES = {
    READONLY: "Check the permissions of the file and its folder. If a program died while writing to it, "
    "open it once with the right to write, so that SQLite can recover it.",
    IOERR: "Check the disk that holds the file.",
    CORRUPT: "Restore the file from a backup, or rescue it with the sqlite3 shell's .recover.",
    FULL: "Free some disk space, here or in the folder that SQLITE_TMPDIR names.",
    CANTOPEN: "Check the permissions of the file, its folder, and any -wal and -shm files beside it.",
    NOTADB: "Check that the path names a SQLite file, and that it is not encrypted.",
}
# These share the code ERROR, and differ in how their text starts.
_NOT_REGISTERED = re.compile(r"(no such|unknown) (collation|function|module|tokenizer)")
_REGISTER_IT = (
    "Only the database's own application has that. Pass a SQLAlchemy Engine whose connections register it, "
    "or leave out the table or column that needs it."
)


class FileChanged(sqlite3.OperationalError):
    """A file that had to be read with no lock was written to meanwhile."""


def code(error: BaseException) -> int | None:
    """The primary result code."""
    if not isinstance(error, sqlite3.Error):
        return None
    if extended := getattr(error, "sqlite_errorcode", None):
        return int(extended) & 0xFF
    return _TEXTS.get(str(error).partition(":")[0], ERROR)


def advice(error: BaseException) -> str | None:
    if (found := code(error)) == ERROR:
        return _REGISTER_IT if _NOT_REGISTERED.match(str(error)) else None
    return _REMEDIES.get(found or 0)

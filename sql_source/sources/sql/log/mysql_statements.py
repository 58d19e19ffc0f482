"""Which tables a statement in the binary log may have changed. Any doubt counts as a change."""

from __future__ import annotations

import re

_COMMENTS = rb"(?:\s|/\*M?!\d*|/\*(?!M?!).*?\*/|(?:--\s|#)[^\n]*\n)*"  # the server runs what follows /*!
_FIRST_WORD = re.compile(_COMMENTS + rb"([a-z]*)", re.DOTALL)
_CHANGES_NO_ROWS = {
    *(b"begin", b"commit", b"rollback", b"savepoint", b"release", b"xa"),
    *(b"analyze", b"flush", b"grant", b"optimize", b"revoke"),
}
_DEFINITIONS = {b"alter", b"create", b"drop", b"rename", b"repair", b"truncate"}
_ACCOUNTS = re.compile(rb"set\s+(password|default\s+role)\b")
# The query of such a statement may call a function that writes to any table.
_CREATE_AS = re.compile(rb"\btable\b.*\b(select|values\s*(\(|row))", re.DOTALL)
_XA_END = re.compile(rb"XA (COMMIT|ROLLBACK) X'([0-9a-f]*)',X'([0-9a-f]*)'", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[\w$ .-]+", re.ASCII)


class LoggedStatement:
    def __init__(self, database: bytes, text: bytes) -> None:
        self._database, self._text = database.lower(), text.lower()
        start = _FIRST_WORD.match(self._text)
        self._verb = start[1] if start else b""

    @property
    def changes_no_rows(self) -> bool:
        return self._verb in _CHANGES_NO_ROWS or bool(_ACCOUNTS.match(self._text))

    @property
    def is_definition(self) -> bool:
        """Whether it changes only tables that it names. Others may write through triggers and views."""
        return self._verb in _DEFINITIONS and not (self._verb == b"create" and _CREATE_AS.search(self._text))

    def may_name(self, database: str, table: str) -> bool:
        return self._has(table) and (self._database == database.lower().encode() or self._has(database))

    def ended_xid(self) -> bytes | None:
        """The id of the XA transaction that it commits or rolls back."""
        found = _XA_END.match(self._text)
        digits = found[2] + found[3] if found else None
        return bytes.fromhex(digits.decode()) if digits and len(digits) % 2 == 0 else None

    @property
    def is_truncate(self) -> bool:
        return self._verb == b"truncate"

    @property
    def is_rollback(self) -> bool:
        return self._text.startswith(b"xa rollback")

    def _has(self, name: str) -> bool:
        if not _PLAIN_NAME.fullmatch(name):  # its bytes depend on the client's character set and quotes
            return True
        word = re.escape(name.lower().encode())
        return bool(re.search(rb"(?<![a-z_$])" + word + rb"(?![\w$])", self._text))

"""PostgreSQL's errors, told apart by code, since their text is in the server's language.

https://www.postgresql.org/docs/current/errcodes-appendix.html
"""

from __future__ import annotations

from typing import NamedTuple

from sql_source.sources.sql.dialects import base
from sql_source.sources.sql.dialects.base import Trouble

UNDEFINED_COLUMN = "42703"
_TROUBLES: dict[tuple[str, ...], Trouble] = {
    # Time-outs, a standby's conflict, a snapshot too old.
    ("57014", "25P03", "25P04", "40001", "72000"): "cancelled",
    ("55P03",): "locked",
    ("08", "40P01", "53300", "57P01", "57P02", "57P03", "57P05"): "transient",
}
_REMEDIES = {
    ("28",): base.CHECK_LOGIN,
    ("3D000",): base.CHECK_DATABASE,
    ("42501",): base.GRANT_SELECT,
    ("42P01",): "Check its name and schema, and that it has not been dropped.",
    ("22021", "22P05"): base.USE_UTF8,
    ("22",): "A view, a query or a foreign table fails on one of its values. The server's log has the value.",
    ("25006",): "A source is read in a read-only transaction, so a view or query must not write.",
    ("08001", "HV"): "If it is a foreign table, check its server and this login's user mapping.",
}
# The classes of errors from functions and extensions, whose messages may hold anything.
_FREE_TEXT = ("38", "39", "HV", "P0", "XX")


class Report(NamedTuple):
    """What the server said. An error that comes from the driver itself has no code."""

    code: str
    message: str
    routine: str  # the server's function that raised it


def report(error: BaseException) -> Report:
    if error.args and isinstance(fields := error.args[0], dict):  # pg8000
        return Report(fields.get("C", ""), fields.get("M", ""), fields.get("R", ""))
    diagnostics = getattr(error, "diag", None)
    names = ("sqlstate", "message_primary", "source_function")
    return Report(*(getattr(diagnostics, name, None) or "" for name in names))


def trouble(error: BaseException) -> Trouble | None:
    code, _, routine = report(error)
    if "conflict with recovery" in str(error):  # a standby may drop the connection, which loses the code
        return "cancelled"
    if routine in ("ImportSnapshot", "SetTransactionSnapshot"):  # the snapshot's holder has gone
        return "transient"
    return next((kind for codes, kind in _TROUBLES.items() if code.startswith(codes)), None)


def advice(error: BaseException) -> str | None:
    code, _, routine = report(error)
    if routine == "check_enable_rls":
        return (
            "Use a login with BYPASSRLS. If only the rows that this login can see are meant, "
            "set row_security = true for the table."
        )
    if routine == "ExecOpenScanRelation":
        return "Run REFRESH MATERIALIZED VIEW on it, or leave it out."
    return next((text for codes, text in _REMEDIES.items() if code.startswith(codes)), None)


def reason(found: Report) -> str:
    if found.code.startswith(_FREE_TEXT) or found.routine == "exec_stmt_raise":
        return f"SQLSTATE {found.code}. Its text may quote a row, so look for it in the server's log"
    if found.code.startswith("22"):
        return f"{base.without_values(found.message)} (SQLSTATE {found.code})"
    return base.first_line(found.message)

"""A PostgreSQL session that is safe beside other sessions: its settings, its locks and its snapshot.

TRUNCATE and a rewriting ALTER TABLE make a table look empty to every older snapshot, and COPY takes its
snapshot before it waits for the table: https://www.postgresql.org/docs/current/mvcc-caveats.html
So each statement has a snapshot of its own, and a query for no rows takes the locks first. Unlike LOCK TABLE,
that works for every kind of relation and for a user's query, and needs no further privilege.
"""

from __future__ import annotations

import math
import uuid
from typing import Any, NamedTuple

import sqlalchemy as sa

from sql_source.sources.sql.dialects import postgres_columns, postgres_errors
from sql_source.sources.sql.dialects.base import CHANGED, OURS, TableChanged, Timeouts, render
from sql_source.sources.sql.dialects.postgres_errors import UNDEFINED_COLUMN
from sql_source.sources.sql.selection import Selection

# What we rely on, whatever the server, the database or the role has as its default.
_SETTINGS = {
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "array_nulls": "on",
    "quote_all_identifiers": "off",
    "gin_fuzzy_search_limit": "0",
    "row_security": "on",
}
# With this, the server ends a statement whose client has gone. Version 14 can on Linux, and 15 on any Unix.
_NOTICE_HANG_UP = """
    CASE WHEN current_setting('client_connection_check_interval', true) = '0'
        AND version() ~ '-(linux|apple|freebsd)' AND (version() ~ '-linux' OR version() !~ '^PostgreSQL 14')
    THEN set_config('client_connection_check_interval', '1s', true) END
"""
# With this off, a later statement fails where a policy would have filtered its rows.
_REFUSE_POLICIES = "set_config('row_security', 'off', true)"
_END_BACKEND = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE pid = :pid AND CAST(extract(epoch FROM xact_start) AS text) = :began AND usename = session_user
"""
_END_SCRIPT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE left(query, length(:tag)) = :tag AND state <> 'idle' AND usename = session_user
"""
_CHANGE_MARK = "sql_source_table_changed"
_LOCKED = "SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
# Whether a table that was not locked in advance has been defined or rewritten since a snapshot.
_IS_STALE = f"""
    SELECT EXISTS (
        SELECT FROM ({_LOCKED}) l LEFT JOIN pg_class c ON c.oid = l.relation,
            txid_snapshot_xmax(txid_current_snapshot()) newest
        WHERE l.relation <> ALL (CAST(CAST(:locked AS text) AS oid[])) AND (c.oid IS NULL OR (
            c.relkind IN ('r', 'm') AND c.relfilenode <> 0 AND (
                c.relfilenode <> pg_relation_filenode(c.oid) OR NOT txid_visible_in_snapshot(
                    newest - ((newest - CAST(CAST(c.xmin AS text) AS bigint)) & 4294967295),
                    CAST(CAST(:snapshot AS text) AS txid_snapshot)
                )
            )
        ))
    )
"""
_SHORTEST_HOLD = 900  # seconds for which a slow map may keep a read open, however short `read_timeout` is
_JOIN_WAIT = 1  # seconds


class Read(NamedTuple):
    """What the server said as a read took its locks."""

    pid: int
    began: str  # when the transaction began
    snapshot: str
    locked: str | None  # an array of oids, for a view or a query


class Script(NamedTuple):
    """The statements around a COPY, so that a whole read takes one round trip."""

    tag: str  # a comment by which the server's list of sessions shows this one
    before: str

    def around(self, copy: str) -> str:
        return f"{self.tag} {self.before}; {copy}; ROLLBACK"


def begin(
    connection: sa.Connection,
    timeouts: Timeouts,
    snapshot: str | None = None,
    *,
    locking: str | None = None,
    may_write: bool = False,
) -> None:
    """Begin a transaction, in one round trip. With `locking`, a table, all its statements share a snapshot.

    Every setting ends with the transaction, which keeps a user's Engine and a connection pooler unchanged.
    """
    start = f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ {'WRITE' if may_write else 'ONLY'}"
    lock_wait = timeouts.lock
    if locking:  # LOCK TABLE takes no snapshot, so the table cannot be rewritten after ours
        start = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        start += f"; SET LOCAL lock_timeout = {math.ceil(lock_wait * 1000)}"
        start += f"; LOCK TABLE {locking} IN ACCESS SHARE MODE"
    if snapshot:
        start = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        start += f"; SET TRANSACTION SNAPSHOT '{snapshot}'"
        # The snapshot's holder has the locks. So we can only be queued behind DDL that waits for the holder.
        lock_wait = min(lock_wait, _JOIN_WAIT)
    connection.exec_driver_sql(
        f"{start}; {_settings(timeouts, lock_wait)}", execution_options={"no_parameters": True}
    ).close()


def _settings(timeouts: Timeouts, lock_wait: float) -> str:
    hold = max(timeouts.read, _SHORTEST_HOLD)
    calls = [
        *(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items()),
        _at_most("lock_timeout", lock_wait),
        # If we hang or vanish, the server frees our locks by itself.
        _unless_set("idle_in_transaction_session_timeout", hold),
        _unless_set("tcp_user_timeout", hold),
        _NOTICE_HANG_UP,
    ]
    return f"SELECT {', '.join(calls)}"


def lock(connection: sa.Connection, rows: Selection) -> Read:
    """Lock all that the rows come from, and check that their columns are still the ones described."""
    table = rows.source if isinstance(rows.source, sa.Table) else None
    is_plain = table is not None and table.info.get("is_plain")
    # The planner locks no partition of a table that it can leave out, so a view is asked for its columns.
    columns = list(
        rows.source.c if table is None else map(rows.column, () if is_plain else rows.schema.names)
    )
    probe, parameters = render(connection, rows.ordered().first(0).select(*columns or [sa.null()]))
    notes = (
        "pg_backend_pid()",
        "CAST(extract(epoch FROM now()) AS text)",
        "CAST(txid_current_snapshot() AS text)",
        "NULL" if is_plain else f"CAST(ARRAY({_LOCKED}) AS text)",
        _REFUSE_POLICIES if rows.must_be_complete else "NULL",
        "NULL" if table is None else postgres_columns.table_definition(connection, table),
    )
    statement = f"SELECT {', '.join(notes)}, probe.* FROM (SELECT) one LEFT JOIN ({probe}\n) probe ON true"
    try:
        with connection.exec_driver_sql(
            statement, tuple(parameters) if connection.dialect.positional else parameters
        ) as result:
            described = postgres_columns.result_definition(result.cursor)[len(notes) :]
            found = result.one()
    except sa.exc.DBAPIError as error:
        if rows.definition and postgres_errors.report(error.orig or error).code == UNDEFINED_COLUMN:
            raise TableChanged(CHANGED) from None
        raise
    if rows.definition and rows.definition != (described if table is None else found[len(notes) - 1]):
        raise TableChanged(CHANGED)
    return Read(*found[: len(Read._fields)])


def can_script(connection: sa.Connection, rows: Selection) -> bool:
    """Only psycopg2 takes a COPY among other statements. A view needs `lock`'s answer before it is read."""
    is_plain = isinstance(rows.source, sa.Table) and rows.source.info.get("is_plain")
    # A user's Engine may count on hearing when a transaction begins, to set a role or a tenant.
    is_ours = connection.get_execution_options().get(OURS) and connection.dialect.driver == "psycopg2"
    return bool(is_plain and is_ours)


def script(connection: sa.Connection, rows: Selection, timeouts: Timeouts) -> Script:
    """What `begin` and `lock` do. If the columns have changed, it stops with an error: see `is_change`."""
    assert isinstance(rows.source, sa.Table)
    notes = []
    if rows.definition:
        is_same = f"{postgres_columns.table_definition(connection, rows.source)} = '{rows.definition}'"
        notes.append(f"CAST(CASE WHEN {is_same} THEN NULL ELSE '{_CHANGE_MARK}' END AS int)")
    notes.append(_REFUSE_POLICIES if rows.must_be_complete else "NULL")
    table = connection.dialect.identifier_preparer.format_table(rows.source)
    lock = (
        f"SELECT {', '.join(notes)} FROM (SELECT) one LEFT JOIN (SELECT FROM {table} LIMIT 0) probe ON true"
    )
    begin = f"BEGIN ISOLATION LEVEL READ COMMITTED, READ ONLY; {_settings(timeouts, timeouts.lock)}"
    return Script(f"/* {uuid.uuid4().hex} */", f"{begin}; {lock}")


def is_change(error: Any) -> bool:
    return _CHANGE_MARK in postgres_errors.report(error).message


def finish(connection: sa.Connection, read: Read) -> None:
    """Free the locks once every row has arrived.

    A function in a view or query locks its tables only as it runs, so those are checked here.
    """
    try:
        facts = {"locked": read.locked, "snapshot": read.snapshot}
        if read.locked and connection.scalar(sa.text(_IS_STALE), facts):
            raise TableChanged("a table that it reads through a function was rewritten meanwhile")
        connection.rollback()
    except sa.exc.DBAPIError as error:
        if not error.connection_invalidated:  # the server may have ended a session that a slow map left idle
            raise


def terminate(connection: sa.Connection, read: Read | Script) -> None:
    """End one of our reads from another connection.

    The transaction's start time guards against ending another client that has since got the same process.
    """
    if isinstance(read, Script):
        connection.execute(sa.text(_END_SCRIPT), {"tag": read.tag})
    else:
        connection.execute(sa.text(_END_BACKEND), {"pid": read.pid, "began": read.began})


def _at_most(name: str, seconds: float) -> str:
    theirs = f"nullif(extract(epoch FROM CAST(current_setting('{name}') AS interval)), 0) * 1000"
    shorter = f"CAST(least({theirs}, {math.ceil(seconds * 1000)}) AS bigint)"
    return f"set_config('{name}', CAST({shorter} AS text), true)"


def _unless_set(name: str, seconds: float) -> str:
    change = f"set_config('{name}', '{math.ceil(seconds * 1000)}', true)"
    return f"CASE WHEN current_setting('{name}', true) = '0' THEN {change} END"

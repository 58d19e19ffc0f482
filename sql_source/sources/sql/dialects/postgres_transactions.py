"""PostgreSQL's transaction ids: how far the server has got, and which rows were written since."""

from __future__ import annotations

import sqlalchemy as sa

from sql_source.sources.sql.dialects import postgres_errors, postgres_session
from sql_source.sources.sql.dialects.base import ServerPosition, Timeouts
from sql_source.sources.sql.selection import Expression

_EPOCH = 2**32  # a row's xmin has only the low 32 bits of a transaction id
_FIRST_NORMAL_ID = 3  # in each epoch. Lower ids are special, and `age` calls them infinitely old.
_POSITION = "SELECT txid_snapshot_xmax(s), txid_snapshot_xmin(s), {timeline} FROM txid_current_snapshot() s"
# The name of a WAL file starts with its timeline. Aurora has these functions, but they fail there.
_TIMELINE = """
    CASE WHEN NOT pg_is_in_recovery() AND to_regproc('aurora_version') IS NULL
    THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END
"""
_SNAPSHOT_END = f"CAST(CAST(txid_snapshot_xmax(txid_current_snapshot()) & {_EPOCH - 1} AS text) AS xid)"


def position(connection: sa.Connection, timeouts: Timeouts) -> ServerPosition:
    """If the server refuses to tell its timeline, this asks for the rest in a new transaction."""
    try:
        found = connection.exec_driver_sql(_POSITION.format(timeline=_TIMELINE)).one()
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated or postgres_errors.trouble(error.orig or error):
            raise
        connection.rollback()
        postgres_session.begin(connection, timeouts)
        found = connection.exec_driver_sql(_POSITION.format(timeline="NULL")).one()
    progress, oldest_open, timeline = found
    return ServerPosition(int(progress), int(oldest_open), int(timeline, 16) if timeline else None)


def changed_since(mark: int) -> Expression:
    """Rows whose xmin lies between the mark and the end of the statement's snapshot.

    `age` compares ids modulo 2^32 and needs no id of its own, so it is right across a wraparound and on a
    standby. A frozen row keeps its xmin, which looks like a future id once it is 2^31 transactions old: the
    snapshot's end leaves those out. A row from a whole epoch before the range does match, needlessly.
    """
    first = f"CAST('{max(mark % _EPOCH, _FIRST_NORMAL_ID)}' AS xid)"
    newest, oldest = (sa.literal_column(f"(SELECT age({xid}))", sa.Integer) for xid in (_SNAPSHOT_END, first))
    return sa.func.age(sa.literal_column("xmin")).between(newest, oldest)

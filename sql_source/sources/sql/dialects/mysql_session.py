"""Set up a MySQL session, so that no default of the server or of the login changes what is read."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.sources.sql.dialects.base import OURS

# These modes only say how the user's own SQL is meant, and ours reads the same with them. Any other is turned
# off: ORACLE changes the grammar, NO_ZERO_DATE forbids a search for zero dates, and so on.
_KEPT_MODES = (
    *("ANSI_QUOTES", "IGNORE_SPACE", "NO_BACKSLASH_ESCAPES"),
    *("NO_UNSIGNED_SUBTRACTION", "PIPES_AS_CONCAT", "REAL_AS_FLOAT"),
)
_NO_LIMIT = 2**63 - 1  # MySQL allows twice as much, but Vitess does not
_NOT_SUPPORTED = 1235
_IS_STALLED = sa.text("""
    SELECT count(*) FROM information_schema.processlist its, information_schema.processlist mine
    WHERE its.id = :session AND mine.id = connection_id() AND its.id != mine.id
        AND its.user = mine.user AND its.db <=> mine.db AND its.time >= :seconds
""")


def before_first_use(driver_connection: Any, _record: Any) -> None:
    """SQLAlchemy asks an Engine's first connection some questions, and rolls back. It must survive both."""
    with closing(driver_connection.cursor()) as cursor:
        cursor.execute(f"SET sql_select_limit = {_NO_LIMIT}, completion_type = 'NO_CHAIN'")


@contextmanager
def read_only(connection: sa.Connection, lock_timeout: float) -> Iterator[None]:
    """Start a transaction. Our own connections are set up once, and a user's is put back as it was.

    The snapshot is taken by the first read, once that has its table's metadata lock. WITH CONSISTENT SNAPSHOT
    would take it now, before a migration that we then wait for.
    """
    before = {} if "is_set_up" in connection.info else _set_up(connection, lock_timeout)
    _begin(connection)
    yield
    if connection.get_execution_options().get(OURS):
        connection.info["is_set_up"] = True
    else:
        _change(connection, before)  # after an error the connection is discarded instead


def begins_by_itself(connection: sa.Connection) -> bool:
    """Whether the connection is set up, and its next statement begins a transaction."""
    driver: Any = connection.connection.driver_connection
    return (
        "is_set_up" in connection.info
        and connection.dialect.driver == "pymysql"
        and not driver.get_autocommit()
    )


def kill(connection: sa.Connection, session: int, silence: float) -> None:
    """End a session that went silent, since it still holds its table against the application's DDL.

    After a failover the number may be that of another session, so it must also look like ours.
    """
    if connection.scalar(_IS_STALLED, {"session": session, "seconds": int(silence / 2)}):
        connection.exec_driver_sql(f"KILL {int(session)}")


def _set_up(connection: sa.Connection, lock_timeout: float) -> dict[str, Any]:
    """Change the variables that differ from what we rely on, and return their old values."""
    isolation = _isolation_variable(connection.dialect)
    wanted: dict[str, Any] = {
        isolation: "REPEATABLE-READ",  # a lower level shows uncommitted rows, and a higher one locks rows
        "time_zone": "+00:00",  # TIMESTAMP values then have no repeated hour
        "net_write_timeout": 86_400,  # a slow check or map may pause the read
        "sql_big_selects": 1,  # or max_join_size refuses a large table
        "sql_auto_is_null": 0,
        "completion_type": "NO_CHAIN",
    }
    names = [*wanted, "sql_mode", "sql_select_limit", "lock_wait_timeout"]
    row = connection.exec_driver_sql(f"SELECT {', '.join(f'@@{name}' for name in names)} LIMIT 1").one()
    found = {name: v.decode() if isinstance(v, bytes) else v for name, v in zip(names, row, strict=True)}
    wanted |= {
        "sql_mode": ",".join(mode for mode in (found["sql_mode"] or "").split(",") if mode in _KEPT_MODES),
        "sql_select_limit": max(int(found["sql_select_limit"]), _NO_LIMIT),
        "lock_wait_timeout": min(int(found["lock_wait_timeout"]), math.ceil(lock_timeout)),
    }
    changes = {name: value for name, value in wanted.items() if value != found[name]}
    _change(connection, changes)
    if isolation in changes:  # a transaction that is open would hand its level on to the next
        connection.exec_driver_sql("COMMIT")
    return {name: found[name] for name in changes}


def _isolation_variable(dialect: Any) -> str:
    renamed_in = (11, 1, 1) if dialect.is_mariadb else (5, 7, 20)
    return "transaction_isolation" if dialect.server_version_info >= renamed_in else "tx_isolation"


def _change(connection: sa.Connection, values: dict[str, Any]) -> None:
    if values:
        connection.execute(sa.text("SET " + ", ".join(f"{name} = :{name}" for name in values)), values)


def _begin(connection: sa.Connection) -> None:
    if "lacks_read_only" not in connection.info:
        try:
            connection.exec_driver_sql("START TRANSACTION READ ONLY")
            return
        except sa.exc.DBAPIError as error:
            if not error.orig or error.orig.args[0] != _NOT_SUPPORTED:
                raise
            connection.info["lacks_read_only"] = True  # as TiDB does
    connection.exec_driver_sql("START TRANSACTION")

"""How many transactions a MySQL or MariaDB server has executed, by its global transaction ids."""

from __future__ import annotations

import re

import sqlalchemy as sa

from sql_source.sources.sql.dialects.base import ServerPosition


def position(connection: sa.Connection) -> ServerPosition | None:
    """None if the server keeps no GTIDs."""
    is_mariadb = getattr(connection.dialect, "is_mariadb", False)
    variable = "gtid_current_pos" if is_mariadb else "gtid_executed"
    found = connection.exec_driver_sql(f"SELECT @@global.{variable}").scalar() or ""
    gtids = found.decode() if isinstance(found, bytes) else found
    count = count_mariadb(gtids) if is_mariadb else count_mysql(gtids)
    return ServerPosition(count, None, None) if count else None


def count_mariadb(gtids: str) -> int:
    """MariaDB lists the last id of each domain, as `domain-server-sequence`."""
    return sum(map(int, re.findall(r"\d+-\d+-(\d+)", gtids)))


def count_mysql(gtids: str) -> int:
    """MySQL lists ranges for each server, as `uuid:1-5:7`. A tag may stand among them: `uuid:tag:1-3`."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r":(\d+)(?:-(\d+))?", gtids))

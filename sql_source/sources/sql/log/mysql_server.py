"""A MySQL or MariaDB server's settings for its binary log, and how far that log has got."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from sql_source.sources.sql.log.base import Requirement
from sql_source.sources.sql.log.mysql_catalog import rows

DENIED = (1045, 1227)
_VARIABLES = [
    *("log_bin", "binlog_format", "binlog_storage_engine", "log_slave_updates", "log_replica_updates"),
    *("binlog_expire_logs_seconds", "gtid_mode", "gtid_slave_pos", "wsrep_on", "lower_case_table_names"),
]
_COMMIT_WAIT = 1.0  # seconds
_SHORT_RETENTION = 86_400  # seconds


class FileOffset(NamedTuple):
    file: str
    offset: int

    @property
    def order(self) -> tuple[int, str, int]:
        return len(self.file), self.file, self.offset  # a file's number may outgrow its six digits


@dataclass(frozen=True)
class LoggingServer:
    is_mariadb: bool
    identity: str
    login: str
    variables: dict[str, str]
    is_replica: bool  # only MariaDB tells every login
    end: FileOffset | None  # None if there is no log, or the login may not ask
    only_databases: list[str]
    ignored_databases: list[str]

    @classmethod
    def ask(cls, connection: sa.Connection) -> LoggingServer:
        is_mariadb = _is_mariadb(connection)
        query = "SHOW GLOBAL VARIABLES WHERE variable_name IN :names"
        variables = dict(rows(connection, query, names=_VARIABLES))
        is_renamed = not is_mariadb and (connection.dialect.server_version_info or ()) >= (8, 2)
        try:
            found = rows(connection, "SHOW BINARY LOG STATUS" if is_renamed else "SHOW MASTER STATUS")
        except sa.exc.DBAPIError as error:
            if not error.orig or error.orig.args[0] not in DENIED:
                raise
            found = []
        file, offset, only, ignored, *_ = found[0] if found else ("", 0, "", "")
        status = {}
        if is_mariadb and found:  # it tells where the log ended at the last commit that is visible
            names = ["Binlog_snapshot_file", "Binlog_snapshot_position", "Slaves_running"]
            status = dict(rows(connection, "SHOW STATUS WHERE variable_name IN :names", names=names))
            file, offset = status[names[0]], status[names[1]]
        return cls(
            is_mariadb,
            *identify(connection),
            variables,
            status.get("Slaves_running", "0") != "0",
            FileOffset(file, int(offset)) if file else None,
            only.split(",") if only else [],
            ignored.split(",") if ignored else [],
        )

    @property
    def history(self) -> str:
        """A digest that changes with the server, and when it replicates writes without logging them."""
        unlogged = "" if self._logs_replicated_writes else self.variables.get("gtid_slave_pos", "")
        return digest(f"{self.identity} {unlogged}".encode())

    @property
    def ignores_case(self) -> bool:
        return self.variables["lower_case_table_names"] != "0"

    def grant(self, privilege: str) -> Requirement:
        user, _, host = (part.replace("`", "``") for part in self.login.rpartition("@"))
        statement = f"GRANT {privilege} ON *.* TO `{user}`@`{host}`"
        return Requirement("failed", f"This login may not read the binary log. Run: {statement}")

    def requirements(self) -> Iterator[Requirement]:
        variables = self.variables
        if variables["log_bin"] != "ON":
            yield Requirement("failed", "The binary log is off. Set log_bin, and restart the server.")
        elif variables.get("binlog_storage_engine"):
            yield Requirement(
                "failed",
                'The log cannot be read from InnoDB. Unset binlog_storage_engine, or use changes="scan".',
            )
        elif not self.end:
            yield self.grant("REPLICATION CLIENT")
        may_replicate = self.is_replica or variables.get("wsrep_on") == "ON" or not self.is_mariadb
        if may_replicate and variables["log_bin"] == "ON" and not self._logs_replicated_writes:
            setting = "log_replica_updates" if "log_replica_updates" in variables else "log_slave_updates"
            yield Requirement(
                "failed", f"Replicated writes are not logged. Set {setting} = ON, and restart the server."
            )
        if (format_ := variables.get("binlog_format", "ROW")) != "ROW":
            yield Requirement(
                "warning",
                f"binlog_format is {format_}, so a run after almost any write compares every table whole. "
                "Set binlog_format = ROW.",
            )
        if variables.get("gtid_mode", "ON") != "ON":
            yield Requirement(
                "warning",
                "Without GTIDs, a run can only move on in the log at a moment when nothing is committing. "
                "If the server is busy, set gtid_mode = ON.",
            )
        if 0 < (seconds := int(variables.get("binlog_expire_logs_seconds", 0))) < _SHORT_RETENTION:
            yield Requirement(
                "warning",
                f"The log is kept for {seconds} s, so a run after a longer pause compares every table whole. "
                "Raise binlog_expire_logs_seconds.",
            )

    def filter_on(self, database: str) -> str | None:
        """The setting that keeps this database out of the log."""
        fold = str.lower if self.ignores_case else str
        if self.only_databases:
            return None if fold(database) in map(fold, self.only_databases) else "binlog_do_db"
        return "binlog_ignore_db" if fold(database) in map(fold, self.ignored_databases) else None

    @property
    def _logs_replicated_writes(self) -> bool:
        return "ON" in (self.variables.get("log_slave_updates"), self.variables.get("log_replica_updates"))


def identify(connection: sa.Connection) -> tuple[str, str]:
    """What tells this server from another at the same address, and the account that we are logged in to."""
    facts = "@@server_id, @@hostname, @@port, @@datadir" if _is_mariadb(connection) else "@@server_uuid"
    ((*identity, login),) = rows(connection, f"SELECT {facts}, current_user()")
    return " ".join(map(str, identity)), login


def wait_for_commits(connection: sa.Connection) -> bool:
    """Wait a moment until all that was logged before now is visible. Returns whether it is.

    MySQL logs a commit first, and its session owns its GTID until others can see it. MariaDB needs no wait.
    """
    if _is_mariadb(connection):
        return True
    deadline, waiting = time.monotonic() + _COMMIT_WAIT, _committing(connection)
    while waiting and time.monotonic() < deadline:
        time.sleep(0.005)
        waiting &= _committing(connection)
    return not waiting


def undecided_xids(connection: sa.Connection) -> frozenset[str]:
    """Digests of MariaDB's prepared XA transactions. One stays a moment after its commit is logged."""
    found = connection.exec_driver_sql("XA RECOVER FORMAT = 'SQL'") if _is_mariadb(connection) else ()
    return frozenset(digest(_xid(xid if isinstance(xid, bytes) else xid.encode())) for *_, xid in found)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _xid(literals: bytes) -> bytes:
    parts = re.findall(rb"(X?)'([^']*)'", literals)
    return b"".join(bytes.fromhex(text.decode()) if is_hex else text for is_hex, text in parts)


def _committing(connection: sa.Connection) -> set[str]:
    """The commits under way. Those without a GTID cannot be told apart, so they count as one."""
    ((_, anonymous),) = rows(connection, "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")
    ((owned,),) = rows(connection, "SELECT @@global.gtid_owned")
    return {*re.findall(r"\d+#\d+", owned), *(["anonymous"] if int(anonymous) else [])}


def _is_mariadb(connection: sa.Connection) -> bool:
    return bool(getattr(connection.dialect, "is_mariadb", False))

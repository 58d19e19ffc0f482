"""Throwaway database servers on free loopback ports.

They are the installed PostgreSQL and MariaDB. Under scripts/newest-servers they are the newest PostgreSQL and
Oracle's MySQL, and `IS_MARIADB` is false.

with postgres_server(max_connections=10) as server, server.database() as db:
    db.run("CREATE TABLE ...")
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import SkipTest

import sqlalchemy as sa

from tests.certificates import Certificates, make_certificates
from tests.databases import Database

USER = "tester"
PASSWORD = "hunter2-s3cret"

_NEWEST = os.environ.get("TEST_SERVER_PROGRAMS")
IS_MARIADB = not _NEWEST

# The settings with which a server's log names the rows that change.
LOGICAL = {
    "wal_level": "logical",
    "wal_writer_delay": "5ms",
    "autovacuum": "off",
    "max_prepared_transactions": 2,
}
BINARY_LOG = {"log_bin": "binlog", "server_id": 1, "binlog_format": "ROW", "sync_binlog": 0}


@dataclass(frozen=True)
class Server:
    kind: str
    port: int
    certificates: Certificates | None = None

    def url(self, database: str) -> str:
        scheme = "postgresql" if self.kind == "postgres" else "mysql+pymysql"
        return f"{scheme}://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def open(self, database: str) -> Database:
        """A database that exists already, such as a primary's on its standby."""
        return Database(self.kind, self.url(database))

    @cached_property
    def admin(self) -> Database:
        return self.open("postgres" if self.kind == "postgres" else "mysql")

    @contextmanager
    def database(self) -> Iterator[Database]:
        """A fresh, empty database, dropped afterwards even if someone is still connected to it."""
        name = f"db_{uuid.uuid4().hex[:12]}"
        self.admin.run(f"CREATE DATABASE {name}")
        try:
            yield self.open(name)
        finally:
            self._drop(name)

    def _drop(self, name: str) -> None:
        if self.kind == "postgres":
            self.admin.run(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            return
        for (session,) in self.admin.rows(
            f"SELECT id FROM information_schema.processlist WHERE db = '{name}'"
        ):
            with suppress(sa.exc.OperationalError):  # the session has just ended by itself
                self.admin.run(f"KILL {session}")
        self.admin.run(f"DROP DATABASE IF EXISTS {name}")


@contextmanager
def postgres_server(*, next_transaction: int | None = None, **settings: Any) -> Iterator[Server]:
    """`settings` are those of postgresql.conf. `next_transaction` is a 32-bit id to go on from."""
    with _server_folder() as folder:
        (folder / "password").write_text(PASSWORD)
        _run(
            program("initdb", "postgresql"),
            *(f"--pgdata={folder}/data", f"--username={USER}", f"--pwfile={folder}/password"),
            *("--auth=scram-sha-256", "--encoding=UTF8", "--locale=C.UTF-8", "--no-sync"),
        )
        if next_transaction:
            _skip_to_transaction(folder, next_transaction)
        with _serve_postgres(folder, settings) as server:
            yield server


@contextmanager
def postgres_standby(primary: Server, **settings: Any) -> Iterator[Server]:
    """A read-only streaming replica. `SELECT pg_wal_replay_pause()` on it makes it lag."""
    with _server_folder() as folder:
        _run(
            program("pg_basebackup", "postgresql"),
            *(f"--pgdata={folder}/data", f"--dbname={primary.admin.url}"),
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
        )
        with _serve_postgres(folder, settings) as server:
            yield server


@contextmanager
def pgbouncer(server: Server, **settings: Any) -> Iterator[Server]:
    """PgBouncer in transaction mode, in front of `server`. `settings` are those of pgbouncer.ini.

    `pooler.open(database.engine.url.database)` reaches one of the server's databases through it.
    """
    daemon = program("pgbouncer", "pgbouncer")
    with _server_folder() as folder:
        pooler = Server("postgres", free_port())
        (folder / "users.txt").write_text(f'"{USER}" "{PASSWORD}"\n')
        defaults = {
            "listen_addr": "127.0.0.1",
            "listen_port": pooler.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": folder / "users.txt",
            "pool_mode": "transaction",
            "server_round_robin": 1,  # code that counts on keeping its session must not pass by luck
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (defaults | settings).items()]
        (folder / "pgbouncer.ini").write_text("\n".join(lines))
        with _serving(pooler, folder, [daemon, f"{folder}/pgbouncer.ini"], stop=signal.SIGKILL):
            yield pooler


@contextmanager
def mysql_server(*, tls: bool = False, **settings: Any) -> Iterator[Server]:
    """`settings` are those of my.cnf. With `tls`, the server's `certificates` name the files for a client."""
    daemon = program("mariadbd" if IS_MARIADB else "mysqld", "mariadb-server")
    with _server_folder() as folder:
        server = Server("mysql", free_port(), make_certificates(folder) if tls else None)
        storage = ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}"]
        if IS_MARIADB:
            storage += ["--innodb-log-file-size=32M"]
            _run(program("mariadb-install-db", "mariadb-server"), *storage, "--skip-test-db")
        else:
            storage += ["--innodb-redo-log-capacity=32M", "--skip-log-bin", "--innodb-flush-method=nosync"]
            if "lower_case_table_names" in settings:  # MySQL fixes this when it creates its data folder
                storage += [f"--lower-case-table-names={settings['lower_case_table_names']}"]
            _run(daemon, *storage, "--initialize-insecure")
        (folder / "init.sql").write_text(
            f"CREATE USER {USER}@'127.0.0.1' IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {USER}@'127.0.0.1' WITH GRANT OPTION;\n"
        )
        defaults = {
            "bind_address": "127.0.0.1",
            "port": server.port,
            "socket": folder / "socket",
            "init_file": folder / "init.sql",
            "skip_name_resolve": 1,
            "character_set_server": "utf8mb4",
            "default_time_zone": "+05:30",  # code that assumes UTC must not pass by luck
            "innodb_flush_log_at_trx_commit": 0,
            "innodb_doublewrite": 0,
            "max_allowed_packet": "256M",
        }
        if not IS_MARIADB:
            defaults |= {"mysqlx": 0, "secure_file_priv": "NULL"}
        if files := server.certificates:
            defaults |= {"ssl_ca": files.ca, "ssl_cert": files.server_cert, "ssl_key": files.server_key}
        else:
            defaults |= {"ssl": 0} if IS_MARIADB else {"tls_version": ""}
        options = [f"--{name}={value}" for name, value in (defaults | settings).items()]
        with _serving(server, folder, [daemon, *storage, *options], stop=signal.SIGKILL):
            yield server


def program(name: str, package: str) -> str:
    """The path of an installed program. Without it the test is skipped, except in CI, where it fails."""
    installed = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    # PostgreSQL's programs must all be of one version.
    folders = [*([_NEWEST] if _NEWEST else installed), *os.get_exec_path(), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    message = f"{name} is not installed. To run this test: sudo apt-get install {package}"
    raise RuntimeError(message) if os.environ.get("CI") == "true" else SkipTest(message)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _skip_to_transaction(folder: Path, xid: int) -> None:
    with _serve_postgres(folder, {}) as server:
        server.admin.run("VACUUM FREEZE", "CHECKPOINT")  # or the catalogue's rows would lie in the future
    ids = (f"--next-transaction-id={xid}", f"--oldest-transaction-id={xid}")
    _run(program("pg_resetwal", "postgresql"), "--force", *ids, f"{folder}/data")
    # The server expects the file that holds the status of that transaction.
    _run("truncate", "--size=256K", f"{folder}/data/pg_xact/{xid // 2**20:04X}")


@contextmanager
def _serve_postgres(folder: Path, settings: dict[str, Any]) -> Iterator[Server]:
    server = Server("postgres", free_port())
    defaults = {
        "listen_addresses": "127.0.0.1",
        "port": server.port,
        "unix_socket_directories": "",
        "fsync": "off",
        "synchronous_commit": "off",
        "full_page_writes": "off",
    }
    options = [f"--{name}={value}" for name, value in (defaults | settings).items()]
    command = [program("postgres", "postgresql"), "-D", f"{folder}/data", *options]
    with _serving(server, folder, command, stop=signal.SIGQUIT):
        yield server


@contextmanager
def _serving(server: Server, folder: Path, command: list[str], stop: signal.Signals) -> Iterator[None]:
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **_unprivileged())
    try:
        deadline = time.monotonic() + 120
        while not _answers(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.send_signal(stop)  # abruptly, since the data is thrown away
        process.wait()


def _answers(server: Server) -> bool:
    try:
        return bool(server.admin.rows("SELECT 1"))
    except sa.exc.OperationalError:
        return False


@contextmanager
def _server_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sql-source-server-") as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        yield Path(folder)


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, **_unprivileged())
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")


def _unprivileged() -> dict[str, Any]:
    """Arguments for a subprocess. Neither server agrees to run as root."""
    return {"cwd": "/", "umask": 0o077, "user": "nobody" if os.geteuid() == 0 else None}

"""Source databases, filled with a dataset, and the rows that a copy of them must hold."""

from __future__ import annotations

import hashlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import duckdb

from benchmarks import CACHE
from benchmarks.datasets import Dataset, Table
from tests.databases import Database
from tests.servers import Server, mysql_server, postgres_server

_SPELLINGS = {
    "postgres": {"JSON": "JSONB"},
    "mysql": {"TIMESTAMP": "DATETIME(6)", "TEXT": "MEDIUMTEXT", "UUID": "CHAR(36)"},
    "sqlite": {"TIMESTAMP": "DATETIME", "DOUBLE PRECISION": "REAL", "JSON": "TEXT", "UUID": "CHAR(36)"},
}
_DROP_SLOTS = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"


class Source:
    def __init__(self, db: Database, dataset: Dataset) -> None:
        self.db = db
        self.dataset = dataset
        # For each table, a DuckDB query that gives what it holds now without asking the database.
        self.contents = {table.name: f"FROM '{table.file()}'" for table in dataset}
        self._changes = 0

    def change(self, one_in: int) -> None:
        """Change one row in so many. Each call picks other rows."""
        [table] = self.dataset
        self._changes += 1
        picked, changed = (_touched if table.cursor else _changed_or_deleted)(table, one_in, self._changes)
        self.db.run(f"DELETE FROM {table.name} WHERE {picked}")
        _insert(self.db, table, changed)
        self.contents[table.name] = (
            f"FROM ({self.contents[table.name]}) WHERE NOT {picked} UNION ALL {changed}"
        )


def _touched(table: Table, one_in: int, turn: int) -> tuple[str, str]:
    """A condition that picks some events, and a query for them with a new score and a later time."""
    picked = f"id % {one_in} = {turn}"
    later = f"TIMESTAMP '2024-01-01' + to_days({turn * 10}) + to_seconds(id // {one_in} * 20)"
    values = f"* REPLACE (id / 4 AS score, {later} AS updated_at)"
    return picked, f"SELECT {values} FROM '{table.file()}' WHERE {picked}"


def _changed_or_deleted(table: Table, one_in: int, turn: int) -> tuple[str, str]:
    """A condition that picks some line items, and a query for the half that stay, with a new comment."""
    picked = f"l_partkey % {one_in} = {turn}"
    stays = f"l_partkey // {one_in} % 2 = 0"
    return (
        picked,
        f"SELECT * REPLACE ('changed' AS l_comment) FROM '{table.file()}' WHERE {picked} AND {stays}",
    )


class Sources(ExitStack):
    """Starts each server, and fills each source, when it is first needed."""

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[str, Server] = {}
        self._sources: dict[tuple[str, Dataset], Source] = {}

    def get(self, kind: str, dataset: Dataset) -> Source:
        if (kind, dataset) not in self._sources:
            if kind == "sqlite":
                db = self.enter_context(_sqlite_copy(dataset))
            else:
                db = self.enter_context(self.server(kind).database())
                if kind == "postgres":  # a slot keeps its database from being dropped
                    self.callback(db.run, _DROP_SLOTS)
                _fill(db, dataset)
            self._sources[kind, dataset] = Source(db, dataset)
        return self._sources[kind, dataset]

    def server(self, kind: str) -> Server:
        if kind not in self._servers:
            if kind == "postgres":
                server = postgres_server(
                    shared_buffers="1GB", max_wal_size="16GB", autovacuum="off", wal_level="logical"
                )
            else:
                # Strict mode refuses a table of 1,000 columns, although its rows fit.
                server = mysql_server(
                    innodb_buffer_pool_size="2G", innodb_log_file_size="1G", innodb_strict_mode=0
                )
            self._servers[kind] = self.enter_context(server)
        return self._servers[kind]


@contextmanager
def _sqlite_copy(dataset: Dataset) -> Iterator[Database]:
    cached = CACHE / "data" / f"{hashlib.md5(repr(dataset).encode()).hexdigest()}.db"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "source.db")
        db = Database("sqlite", f"sqlite:///{file}")
        if cached.exists():
            shutil.copy(cached, file)
        else:
            _fill(db, dataset)
            shutil.copy(file, cached.with_suffix(".draft")).replace(cached)
        yield db


def _fill(db: Database, dataset: Dataset) -> None:
    for table in dataset:
        parts = [
            f"{column.name} {_SPELLINGS[db.kind].get(column.type, column.type)}" for column in table.columns
        ]
        if table.key:
            parts.append(f"PRIMARY KEY ({', '.join(table.key)})")
        db.run(f"CREATE TABLE {table.name} ({', '.join(parts)})")
        _insert(db, table, f"FROM '{table.file()}'")
        if table.cursor:
            db.run(f"CREATE INDEX {table.name}_cursor ON {table.name} ({table.cursor})")


def _insert(db: Database, table: Table, query: str) -> None:
    """Also settles the table, so that the first tool to read it does not pay for the housekeeping."""
    if db.kind == "sqlite":
        _insert_into_sqlite(db, table, query)
        return
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        duckdb.sql(query).write_csv(file.name, header=False, na_rep="NULL", use_tmp_file=False)
        Path(file.name).chmod(0o644)  # the server may run as another user
        if db.kind == "postgres":
            copy = f"COPY {table.name} FROM '{file.name}' (FORMAT csv, NULL 'NULL')"
            db.run(copy, f"VACUUM ANALYZE {table.name}", "CHECKPOINT")
        else:
            fields = "FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '\"' ESCAPED BY ''"
            db.run(
                f"LOAD DATA INFILE '{file.name}' INTO TABLE {table.name} {fields}",
                f"ANALYZE TABLE {table.name}",
            )


def _insert_into_sqlite(db: Database, table: Table, query: str) -> None:
    # Floats go as they are. The rest go as text, which each column's affinity converts.
    values = [c.name if c.type == "DOUBLE PRECISION" else f"{c.name}::TEXT" for c in table.columns]
    rows = duckdb.connect().execute(f"SELECT {', '.join(values)} FROM ({query})")
    with closing(sqlite3.connect(db.engine.url.database)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        while batch := rows.fetchmany(2048):
            connection.executemany(f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(values))})", batch)

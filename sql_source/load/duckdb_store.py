"""DuckDB as the destination. It is its own workspace, so a first load or a replace writes its rows once."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.duck import literal, names, quote
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.load import duckdb_copy, duckdb_file, sets, state
from sql_source.load.duckdb_checkpoints import Checkpoints
from sql_source.load.store import STAGE_PREFIX, Guard, Rows, Store, Write
from sql_source.load.workspace import MemoryBudget


@dataclass(frozen=True)
class DuckDb:
    """A DuckDB file, or a connection of your own. The default is `<pipeline_name>.duckdb` in the project."""

    credentials: str | Path | duck.Connection | None = None
    lock_timeout: float | None = None  # seconds to wait for a file that is in use
    publish: str | Path | None = None  # where to put a copy for readers after each run

    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        with ExitStack() as cleanup:
            if isinstance(self.credentials, duckdb.DuckDBPyConnection):
                db, location = cleanup.enter_context(self.credentials.cursor()), "your DuckDB connection"
                db.execute(f"USE {quote(duck.scalar(self.credentials, 'SELECT current_database()'))}")
            else:
                path, patience = self.path(pipeline, config), self.lock_timeout
                if patience is None:
                    patience = config.value("destination", "duckdb", "lock_timeout", kind=float, default=60.0)
                db, location = (
                    cleanup.enter_context(duckdb_file.opened(path, patience, write=write)),
                    str(path),
                )
            store = DuckDbStore(db, dataset, location, config, cleanup, write)
            store.copy = self._copy(config, location)
            store.cleanup = cleanup.pop_all()
            return store

    def _copy(self, config: Config, original: str) -> Path | None:
        if not (given := self.publish or config.get("destination", "duckdb", "publish")):
            return None
        path = config.path(given, is_argument=bool(self.publish))
        if path == Path(original) or path.is_dir():
            raise ConfigError(f"publish must name a file other than the destination itself, not {path}.")
        return path

    def path(self, pipeline: str, config: Config) -> Path:
        given = self.credentials or config.get("destination", "duckdb", "credentials") or f"{pipeline}.duckdb"
        text = str(given["database"] if isinstance(given, dict) else given).removeprefix("duckdb:///")
        if text.startswith((":memory:", "md:")) or "://" in text:
            raise ConfigError("A DuckDB destination is a file's path, or a connection from duckdb.connect().")
        return config.path(text, is_argument=bool(self.credentials))


class DuckDbStore(Store):
    def __init__(
        self,
        db: duck.Connection,
        dataset: str,
        location: str,
        config: Config,
        cleanup: ExitStack,
        write: bool,
    ) -> None:
        self.db, self.location, self.cleanup = db, location, cleanup
        self.copy: Path | None = None
        self._write, self._has_changed = write, False
        self._dataset = (duck.scalar(db, "SELECT current_database()"), dataset)
        self._scratch = f"scratch_{uuid.uuid4().hex}"
        self._tables: dict[str, TableSchema] | None = None
        self._keep_settings("threads", "memory_limit", "autoinstall_known_extensions", "checkpoint_threshold")
        self.memory = MemoryBudget(db, config)
        self._checkpoints = Checkpoints(db, self._dataset[0], self.memory)
        db.execute("SET autoinstall_known_extensions = false; SET enable_progress_bar = false")
        # A checkpoint that fails inside a commit makes a durable commit look failed. Closing does one anyway.
        db.execute("SET checkpoint_threshold = '1TB'")
        db.execute(f"SET TimeZone = 'UTC'; ATTACH ':memory:' AS {self._scratch} (READ_WRITE)")
        cleanup.callback(self._try, f"DETACH {self._scratch}")
        if write:
            self._drop_stages()  # of a run that was killed
            cleanup.callback(self._drop_stages)

    def tables(self) -> Mapping[str, TableSchema]:
        if self._tables is None:
            found: dict[str, list[Column]] = {}
            for table, name, type_ in self._catalog(
                "duckdb_columns()", "column_name, data_type", "column_index"
            ):
                found.setdefault(table, []).append(Column(name, type_))
            self._tables = {
                name.lower(): TableSchema(name, tuple(columns))
                for name, columns in found.items()
                if not name.startswith(STAGE_PREFIX)
            }
        return self._tables

    def relation(self, table: str, matching: Rows | None = None) -> str:
        name = quote(*self._dataset, table)
        if matching is None:
            return name
        return sets.among(name, matching.relation, matching.columns)

    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        tables = dict(self.tables())
        self._checkpoints.wait()
        self.db.begin()
        try:
            state.verify(
                self.db, self.relation(state.TABLE.name) if state.TABLE.name in tables else None, guard
            )
            self.db.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(*self._dataset)}")
            for write in writes:
                self._apply(write, tables.pop(write.table.name.lower(), None))
                if write.table.columns:
                    tables[write.table.name.lower()] = write.table
            self.db.commit()
        except BaseException:
            self._tables = None
            self._try("ROLLBACK")
            raise
        self._tables, self._has_changed = tables, True
        self._checkpoints.note(tables=sum(write.insert is not None for write in writes))

    def close(self) -> None:
        with self.cleanup:
            self._checkpoints.wait()
            if self.copy and self._has_changed:
                self._drop_stages()
                duckdb_copy.publish(self.db, self._dataset[0], self.copy, self.memory)

    def cursor(self) -> duck.Connection:
        return self.db.cursor().execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def scratch(self, *, may_become_table: bool = False) -> str:
        if not (may_become_table and self._write):
            return quote(self._scratch, "main", super().scratch())
        self._checkpoints.wait()  # a large stage would fill the memory that one is given
        with self.db.cursor() as db, suppress(duckdb.TransactionException):  # another thread just made it
            db.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(*self._dataset)}")
        return quote(*self._dataset, super().scratch())

    def label(self, table: str) -> str:
        catalog, dataset = self._dataset
        return quote(catalog, dataset, table) if catalog.lower() == dataset.lower() else quote(dataset, table)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        self._tables = None
        self._try(f"USE {quote(*self._dataset)}")
        try:
            return self.db.execute(sql, parameters or None)
        except duckdb.Error as error:
            raise DestinationError(str(error)) from None

    def _apply(self, write: Write, existing: TableSchema | None) -> None:
        name, rows = self.relation(write.table.name), write.insert
        if existing and (write.replace or not write.table.columns):
            self.db.execute(f"DROP TABLE {name}")
            existing = None
        if not write.table.columns:
            return
        if existing is None and rows and list(rows.columns) == write.table.names:
            if rows.relation.startswith(quote(*self._dataset, STAGE_PREFIX)[:-1]):
                self.db.execute(f"ALTER TABLE {rows.relation} RENAME TO {quote(write.table.name)}")
            else:
                is_staged = rows.relation.startswith(quote(self._scratch))  # and so has these types already
                typed = rows.relation if is_staged else duck.typed(rows.relation, write.table.columns)
                self.db.execute(f"CREATE TABLE {name} AS FROM {typed}")
            return
        if existing is None:
            self.db.execute(f"CREATE TABLE {name} {duck.definition(write.table.columns)}")
        else:
            for statement in duck.alterations(name, existing.columns, write.table.columns):
                self.db.execute(statement)
            if gone := write.delete:
                self.db.execute(
                    f"DELETE FROM {name} t USING {gone.relation} m WHERE {duck.same(gone.columns, 't', 'm')}"
                )
        if rows:
            listed = names(rows.columns)
            self.db.execute(f"INSERT INTO {name} ({listed}) SELECT {listed} FROM {rows.relation}")

    def _catalog(self, function: str, columns: str, order: str) -> list[Any]:
        catalog, dataset = map(literal, self._dataset)
        mine = f"database_name = {catalog} AND lower(schema_name) = lower({dataset})"
        with self.db.cursor() as db:
            return db.execute(
                f"SELECT table_name, {columns} FROM {function} WHERE {mine} ORDER BY {order}"
            ).fetchall()

    def _drop_stages(self) -> None:
        with suppress(duckdb.Error):
            for table, _ in self._catalog("duckdb_tables()", "1", "1"):
                if table.startswith(STAGE_PREFIX):
                    self.db.execute(f"DROP TABLE {self.relation(table)}")

    def _keep_settings(self, *settings: str) -> None:
        """The user may have the same database open, so put these back afterwards."""
        current = self.db.execute("SELECT " + ", ".join(f"current_setting('{name}')" for name in settings))
        for name, value in zip(settings, current.fetchall()[0], strict=True):
            self.cleanup.callback(self._try, f"SET {name} = {literal(str(value))}")

    def _try(self, statement: str) -> None:
        with suppress(duckdb.Error):
            self.db.execute(statement)

"""DuckDB as the destination. It is its own workspace, so a first load or a replace writes its rows once."""

from __future__ import annotations

import re
import threading
import uuid
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import duckdb

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.duck import literal, names, quote
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import local_paths, state
from sql_source.destinations.duck import file as duckdb_file
from sql_source.destinations.duck import short_row_groups
from sql_source.destinations.duck.additions import Additions
from sql_source.destinations.store import Guard, RowSet, Store, Write
from sql_source.workspace import large_values, sets
from sql_source.workspace.workspace import STAGE_PREFIX

_USERS_CONNECTION = "your DuckDB connection"
_MOST_COPIED = 10  # old rows for each new one. Past this, spending memory is better than copying the table


@dataclass(frozen=True)
class DuckDb:
    """A DuckDB file, or a connection of your own. The default is `<pipeline_name>.duckdb` in the project."""

    credentials: str | Path | duck.Connection | None = None
    lock_timeout: float | None = None  # seconds to wait for a file that is in use
    publish: str | Path | None = None  # where to put a copy for readers after each run

    def open(self, pipeline: str, dataset: str, config: Config, *, write: bool) -> Store:
        with ExitStack() as cleanup:
            if isinstance(self.credentials, duckdb.DuckDBPyConnection):
                db, location = cleanup.enter_context(self.credentials.cursor()), _USERS_CONNECTION
                db.execute(f"USE {quote(duck.scalar(self.credentials, 'SELECT current_database()'))}")
            else:
                path, lock_timeout = self.path(pipeline, config), self.lock_timeout
                if lock_timeout is None:
                    lock_timeout = config.value(
                        "destination", "duckdb", "lock_timeout", kind=float, default=60.0
                    )
                db, location = (
                    cleanup.enter_context(duckdb_file.opened(path, lock_timeout, write=write)),
                    str(path),
                )
            store = DuckDbStore(db, dataset, location, config, cleanup, write)
            store.copy = self._copy_path(config, location)
            store.cleanup = cleanup.pop_all()
            return store

    def _copy_path(self, config: Config, original: str) -> Path | None:
        if not (given := self.publish or config.get("destination", "duckdb", "publish")):
            return None
        path = config.path(given, is_argument=bool(self.publish))
        if path == Path(original) or path.is_dir():
            raise ConfigError(f"publish must name a file other than the destination itself, not {path}.")
        duck.refuse_other_file(path)
        return path

    def path(self, pipeline: str, config: Config) -> Path:
        given = self.credentials or config.get("destination", "duckdb", "credentials") or f"{pipeline}.duckdb"
        text = str(given["database"] if isinstance(given, dict) else given).removeprefix("duckdb:///")
        if text.startswith((":memory:", "md:")) or "://" in text:
            raise ConfigError("A DuckDB destination is a file's path, or a connection from duckdb.connect().")
        return config.path(text, is_argument=bool(self.credentials))


@dataclass
class _Neighbours:
    """What the open stores of one database share. DuckDB's lock on the file keeps them all in one process."""

    lock: threading.RLock = field(default_factory=threading.RLock)  # held for a commit
    stage_prefixes: set[str] = field(default_factory=set)
    changes: int = 0  # commits and users' queries, after which any table may be different


_neighbours: weakref.WeakValueDictionary[str, _Neighbours] = weakref.WeakValueDictionary()
_joining = threading.Lock()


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
        super().__init__(config, db)
        self.location, self.cleanup = location, cleanup
        self.copy: Path | None = None
        self._write = write
        self._written: set[str] = set()  # tables, in lower case
        self._dataset = (duck.scalar(db, "SELECT current_database()"), dataset)
        self._scratch = f"scratch_{uuid.uuid4().hex}"
        self._tables: dict[str, TableSchema] | None = None
        self._additions = Additions(db, *self._dataset)
        self._with_additions: set[str] | None = None
        self._collated: set[str] = set()
        self._stage_prefix = f"{STAGE_PREFIX}{uuid.uuid4().hex[:16]}"
        with _joining:
            self._neighbours = _neighbours.setdefault(self._dataset[0], _Neighbours())
        self._changes_seen = self._neighbours.changes
        self._neighbours.stage_prefixes.add(self._stage_prefix)
        cleanup.callback(self._neighbours.stage_prefixes.discard, self._stage_prefix)
        self._restore_on_close(
            "threads", "memory_limit", "autoinstall_known_extensions", "checkpoint_threshold"
        )
        self._checkpoints = duckdb_file.Checkpoints(db, self._dataset[0], self.memory)
        db.execute("SET autoinstall_known_extensions = false; SET enable_progress_bar = false")
        # A checkpoint that fails inside a commit makes a durable commit look failed. Closing does one anyway.
        db.execute("SET checkpoint_threshold = '1TB'")
        db.execute(f"SET TimeZone = 'UTC'; ATTACH ':memory:' AS {self._scratch} (READ_WRITE)")
        cleanup.callback(self._try, f"DETACH {self._scratch}")
        if short_row_groups.tables(db, self._dataset[0]):
            db.execute("SET max_vacuum_tasks = 0")  # it is not restored, since closing is a checkpoint too
        if write:
            self._drop_stages()  # a killed run may have left some
            cleanup.callback(self._drop_stages)

    def tables(self) -> Mapping[str, TableSchema]:
        if self._tables is None or self._changes_seen != self._neighbours.changes:
            self._changes_seen, self._with_additions = self._neighbours.changes, None
            definitions = self._catalog("duckdb_tables()", "contains(sql, ' COLLATE ')", "1")
            self._collated = {table.lower() for table, has_collation in definitions if has_collation}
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

    def relation(self, table: str, matching: RowSet | None = None) -> str:
        rows = self._exact(table)
        return rows if matching is None else sets.among(rows, matching.relation, matching.columns)

    def parts(self, table: str, matching: RowSet | None, rows: int) -> list[str]:
        if (
            not large_values.can_slice(self.tables()[table.lower()].columns)
            or table.lower() in self._collated
        ):
            return super().parts(table, matching, rows)
        name, needed = self._name(table), None
        if matching:
            keys = f"(SELECT rowid, {names(matching.columns)} FROM {name})"
            needed = sets.only(sets.among(keys, matching.relation, matching.columns), ["rowid"])
        with self.cursor() as db:
            return [f"(FROM {part})" for part in large_values.slices(db, name, rows, needed)]

    def commit(self, writes: Sequence[Write], guard: Guard) -> None:
        self._checkpoints.wait()
        with self._neighbours.lock:
            tables = dict(self.tables())
            copies = self._written_in_parts(writes, tables)
            self.db.begin()
            try:
                saved = self.relation(state.TABLE.name) if state.TABLE.name in tables else None
                state.verify(self.db, saved, guard)
                self.db.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(*self._dataset)}")
                for name, copy in copies.items():
                    self._swap(self.db, name, self._name(copy.name))
                    tables[name.lower()] = replace(copy, name=name)
                for write in (write for write in writes if write.table.name not in copies):
                    if table := self._apply(write, tables.pop(write.table.name.lower(), None)):
                        tables[table.name.lower()] = table
                self.db.commit()
            except BaseException:
                self._tables = None
                self._try("ROLLBACK")
                raise
            self._tables = tables
            self._written.update(write.table.name.lower() for write in writes)
            self._changes_seen = self._neighbours.changes = self._neighbours.changes + 1
        self._checkpoints.count(tables=sum(write.insert is not None for write in writes))

    def probe_writing(self) -> None:
        mine = f"database_name = {literal(self._dataset[0])}"
        if self.location != _USERS_CONNECTION:
            local_paths.require_writable_database(Path(self.location))
        elif duck.scalar(self.db, f"SELECT readonly FROM duckdb_databases() WHERE {mine}"):
            raise DestinationError("Your DuckDB connection is read-only. Connect without read_only.")
        if self.copy:
            local_paths.require_writable_folder(self.copy.parent)

    def close(self) -> None:
        with self.cleanup:
            self._checkpoints.wait()
            with suppress(duckdb.Error):  # the rows are committed, and the next run tries again
                self._compact()
            if self.copy and self._written:
                self._drop_stages()
                duckdb_file.publish_copy(self.db, self._dataset[0], self.copy, self.memory)

    def cursor(self) -> duck.Connection:
        return self.db.cursor().execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def scratch(self, *, may_become_table: bool = False) -> str:
        if not (may_become_table and self._write):
            return quote(self._scratch, "main", super().scratch())
        return self._name(self._stage_name())

    def _stage_name(self) -> str:
        """An unused name in the dataset."""
        self._checkpoints.wait()  # a checkpoint lifts the memory limit, and a large stage would fill it
        with self.db.cursor() as db, suppress(duckdb.TransactionException):  # another thread just made it
            db.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(*self._dataset)}")
        return f"{self._stage_prefix}{uuid.uuid4().hex[:16]}"

    def end_row_group(self, table: str) -> None:
        if table.startswith(quote(self._scratch)):
            return self._checkpoint(self._scratch)
        self._checkpoints.wait()
        with self.cursor() as db:
            short_row_groups.protect(db, table)
        return self._checkpoint(self._dataset[0])

    def allows_named_compression(self) -> bool:
        """From storage version 1.3 on, DuckDB refuses FSST and dictionary compression as deprecated."""
        mine = f"database_name = {literal(self._dataset[0])} AND path NOTNULL"
        with self.db.cursor() as db:
            found = duck.rows(db, f"SELECT tags['storage_version'] FROM duckdb_databases() WHERE {mine}")
        return any(re.match(r"v(0|1\.[0-2])\.", version or "") for (version,) in found)

    def admit_adoption(self, table: str) -> None:
        """Any column can be widened here."""

    def label(self, table: str) -> str:
        catalog, dataset = self._dataset
        return quote(catalog, dataset, table) if catalog.lower() == dataset.lower() else quote(dataset, table)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        self._try(f"USE {quote(*self._dataset)}")
        try:
            return self.db.execute(sql, parameters or None)
        except duckdb.Error as error:
            raise DestinationError(str(error)) from None
        finally:
            with self._neighbours.lock:
                self._neighbours.changes += 1

    def _apply(self, write: Write, existing: TableSchema | None) -> TableSchema | None:
        """Carry out one write. Returns the table's new schema, or None if it was dropped."""
        table, rows = write.table, write.insert
        name = self._name(table.name)
        if existing and (not table.columns or (write.replace and not self._has_additions(table.name))):
            self.db.execute(f"DROP TABLE {name}")
            existing = None
        if not table.columns:
            return None
        if existing is None and rows and list(rows.columns) == table.names:
            if rows.stage and rows.stage.can_become_table:
                self.db.execute(f"ALTER TABLE {rows.relation} RENAME TO {quote(table.name)}")
            else:
                # A stage has the table's types already.
                typed = rows.relation if rows.stage else duck.typed(rows.relation, table.columns)
                self.db.execute(f"CREATE TABLE {name} AS FROM {typed}")
            return table
        if existing is None:
            self.db.execute(f"CREATE TABLE {name} {duck.definition(table.columns)}")
        else:
            table = self._alter(existing, write)
            if write.delete:
                self._delete(table.name, write.delete)
        if rows:
            listed = names(rows.columns)
            self.db.execute(f"INSERT INTO {name} ({listed}) SELECT {listed} FROM {rows.relation}")
        return table

    def _alter(self, old: TableSchema, write: Write) -> TableSchema:
        """Give a table the write's columns, and empty it for a replace. Returns its new schema."""
        name, new = self._name(old.name), write.table
        types = {column.name.lower(): column.type for column in new.columns}
        if others := [column for column in old.columns if column.name.lower() not in types]:
            kept = self._additions.defaults(old.name) if write.replace else old.names
            new = replace(new, columns=(*new.columns, *(column for column in others if column.name in kept)))
            types = {column.name.lower(): column.type for column in new.columns}
        if any(types.get(c.name.lower()) != c.type for c in old.columns) and self._has_additions(old.name):
            self._additions.reshape(old, new, None if write.replace else self._name(super().scratch()))
            return new
        for statement in duck.alterations(name, old.columns, new.columns):
            self.db.execute(statement)
        if write.replace:
            self.db.execute(f"DELETE FROM {name}")
        return new

    def _delete(self, table: str, gone: RowSet) -> None:
        name, same = self._name(table), duck.same(gone.columns, "t", "m")
        if table.lower() in self._collated:
            for text in set(map(str.lower, self._texts(table))) & set(map(str.lower, gone.columns)):
                stored, sought = quote("t", text), quote("m", text)
                same += f" AND encode({stored}) IS NOT DISTINCT FROM encode({sought}::VARCHAR)"
        self.db.execute(f"DELETE FROM {name} t USING {gone.relation} m WHERE {same}")

    def _compact(self) -> None:
        """Do the vacuum's work, if that is off, on the tables that this run wrote."""
        if not self._written or duck.scalar(self.db, "SELECT current_setting('max_vacuum_tasks')"):
            return
        marked = short_row_groups.tables(self.db, self._dataset[0])
        with self._neighbours.lock:
            for table in (self.tables()[name].name for name in sorted(self._written & self.tables().keys())):
                name = self._name(table)
                is_left = (self._dataset[1].lower(), table.lower()) in marked or self._has_additions(table)
                if not is_left and short_row_groups.is_fragmented(self.db, name):
                    copy = self._name(self._stage_name())
                    with self.cursor() as db:
                        db.execute(f"BEGIN; CREATE TABLE {copy} AS FROM {name}")
                        self._swap(db, table, copy)
                        db.commit()

    def _swap(self, db: duck.Connection, table: str, copy: str) -> None:
        db.execute(f"DROP TABLE IF EXISTS {self._name(table)}; ALTER TABLE {copy} RENAME TO {quote(table)}")

    def _written_in_parts(
        self, writes: Sequence[Write], tables: Mapping[str, TableSchema]
    ) -> dict[str, TableSchema]:
        """Make the writes of large rows on copies of their tables, since a transaction ends no row group."""
        copies = {}
        for name, at_once in {w.table.name: w.parts.rows for w in writes if w.parts}.items():
            own = [write for write in writes if write.table.name == name]
            old = None if own[0].replace else tables.get(name.lower())
            if self._is_worth_copying(own, old):
                copies[name] = self._write_on_copy(own, old, at_once)
        return copies

    def _is_worth_copying(self, writes: Sequence[Write], old: TableSchema | None) -> bool:
        table, inserts = writes[-1].table, [write.insert for write in writes if write.insert]
        is_renamed = not old and any(rows.stage and rows.stage.can_become_table for rows in inserts)
        if is_renamed or self._has_additions(table.name) or not large_values.can_slice(table.columns):
            return False
        added = sum(duck.count(self.db, rows.relation) for rows in inserts)
        return not old or self.count(self.db, old.name) <= _MOST_COPIED * added

    def _write_on_copy(self, writes: Sequence[Write], old: TableSchema | None, at_once: int) -> TableSchema:
        name = self._stage_name()

        def insert(parts: Sequence[str], columns: Sequence[str]) -> None:
            for part in parts:
                self.db.execute(f"INSERT INTO {self._name(name)} BY NAME SELECT {names(columns)} FROM {part}")
                self.end_row_group(self._name(name))

        copy = self._apply(Write(replace(old or writes[0].table, name=name)), None)
        if old:
            insert(large_values.slices(self.db, self._name(old.name), at_once), old.names)
        for write in writes:
            copy = self._apply(Write(replace(write.table, name=name), delete=write.delete), copy)
            if rows := write.insert:
                insert(write.parts.relations if write.parts else [rows.relation], rows.columns)
        assert copy
        return copy

    def _name(self, table: str) -> str:
        return quote(*self._dataset, table)

    def _exact(self, table: str) -> str:
        """A table's rows, without a user's collations, under which different keys could be equal."""
        if table.lower() not in self._collated or not (texts := self._texts(table)):
            return self._name(table)
        plain = ", ".join(f"decode(encode({quote(text)})) AS {quote(text)}" for text in texts)
        return f"(SELECT * REPLACE ({plain}) FROM {self._name(table)})"

    def _texts(self, table: str) -> list[str]:
        return [column.name for column in self.tables()[table.lower()].columns if column.type == "VARCHAR"]

    def _has_additions(self, table: str) -> bool:
        if self._with_additions is None:
            self._with_additions = self._additions.tables()
        return table.lower() in self._with_additions

    def _catalog(self, function: str, columns: str, order: str) -> list[Any]:
        catalog, dataset = map(literal, self._dataset)
        mine = f"database_name = {catalog} AND lower(schema_name) = lower({dataset})"
        with self.db.cursor() as db:
            return db.execute(
                f"SELECT table_name, {columns} FROM {function} WHERE {mine} ORDER BY {order}"
            ).fetchall()

    def _drop_stages(self) -> None:
        """Drop this store's stages, and those that belong to no open store."""
        with suppress(duckdb.Error):
            stages = [
                name
                for name, _ in self._catalog("duckdb_tables()", "1", "1")
                if name.startswith(STAGE_PREFIX)
            ]
            others = tuple(self._neighbours.stage_prefixes - {self._stage_prefix})
            for stage in stages:
                if not stage.startswith(others):
                    self.db.execute(f"DROP TABLE {self._name(stage)}")

    def _restore_on_close(self, *settings: str) -> None:
        """Restore these settings on closing, since the user may have the same database open."""
        current = self.db.execute("SELECT " + ", ".join(f"current_setting('{name}')" for name in settings))
        for name, value in zip(settings, current.fetchall()[0], strict=True):
            self.cleanup.callback(self._try, f"SET {name} = {literal(str(value))}")

    def _try(self, statement: str) -> None:
        with suppress(duckdb.Error):
            self.db.execute(statement)

"""A dataset in a SQL database. Each database's module states its differences."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import edits, state, storage_types
from sql_source.destinations.edits import Edit
from sql_source.destinations.sql import catalog, read_back
from sql_source.destinations.sql.catalog import StoredTable
from sql_source.destinations.sql.dataset import SqlDataset
from sql_source.destinations.sql.server import QueryResult, Server, run
from sql_source.destinations.sql.writer import TableChange, Writer
from sql_source.destinations.storage_types import StoredColumn
from sql_source.destinations.store import Guard, RowSet, Write

_GUARDED = (*state.TABLE.key, "version")
_TABLES_A_COUNT = 50


class SqlStore(SqlDataset):
    """Lists the tables, reads their rows back into the workspace, and commits through a `Writer`."""

    writer: Callable[[SqlDataset, sa.Connection], Writer]

    def __init__(self, server: Server, dataset: str, config: Config, write: bool) -> None:
        self._stored: dict[str, StoredTable] = {}
        self._copies: dict[str, dict[Hashable, str]] = {}  # the parts of each table that were read back
        self._copy_cleanups: defaultdict[str, ExitStack] = defaultdict(ExitStack)  # drops them
        super().__init__(server, dataset, config, write)

    def projection(self, table: str, columns: Collection[str]) -> str:
        self.tables()
        return self._read_back(table.lower(), columns=frozenset(columns))

    def head(self, table: str, rows: int) -> str:
        with self._mutex:
            return self._cleanup.enter_context(read_back.copied(self, self._table(table), limit=rows))

    def count(self, db: duck.Connection, table: str) -> int:
        return self.counts(db, [table])[table]

    def counts(self, db: duck.Connection, tables: Sequence[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        for start in range(0, len(tables), _TABLES_A_COUNT):
            names = tables[start : start + _TABLES_A_COUNT]
            wholes = [read_back.selection(self, self._table(name)) for name in names]
            with self.server.connect(f"count the rows of {', '.join(names[:3])}") as connection:
                # Wait for any DDL first, as `reading` does.
                connection.execute(sa.select(*(w.first(0).count().scalar_subquery() for w in wholes))).close()
                row = connection.execute(sa.select(*(w.count().scalar_subquery() for w in wholes))).one()
            found |= zip(names, map(int, row), strict=True)
        return found

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return read_back.is_empty(self, self._table(table))

    def known_empty(self, db: duck.Connection, tables: Sequence[str]) -> list[str]:
        return []  # on a server, a table may be locked, or its rows hidden from this login

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> QueryResult:
        self._forget()
        with self.server.transaction("run the query", ends_session=True, is_timed=False) as connection:
            self._use_dataset(connection)
            if parameters:
                return QueryResult(connection.exec_driver_sql(sql, tuple(parameters)))
            return QueryResult(run(connection, sql))

    # What a database may do differently

    def probe_writing(self) -> None:
        """Create a table, add no rows to the pipeline's own tables, and roll back."""
        name = self.scratch()
        with self.writing() as connection:
            is_new = self.catalog.create_schema(connection)
            self.writer(self, connection).create(self.label(name), [StoredColumn("v", "BIGINT", "BIGINT")])
            for ours in {catalog.NAME, state.TABLE.name}.intersection(self.catalog.names(connection)):
                run(
                    connection, f"INSERT INTO {self.label(ours)} SELECT * FROM {self.label(ours)} WHERE 1 = 0"
                )
            connection.rollback()
            if has_survived := name in self.catalog.names(connection):
                run(connection, f"DROP TABLE {self.label(name)}")
                if is_new:
                    connection.execute(sa.schema.DropSchema(self.dataset))
        if has_survived:
            raise DestinationError(
                f"{self.location} cannot roll back CREATE TABLE, so a load that fails could show in part. "
                "Load into the destination 'filesystem', and have this database read its Delta tables."
            )

    def _storage_type(self, table: str, column: Column) -> str:
        return storage_types.choose(column.type, self.capabilities.declared)

    def _use_dataset(self, connection: sa.Connection) -> None:
        """Make it the default schema."""

    def _header(self) -> dict[str, Any]:
        """The catalog's entry for a new dataset."""
        return {"dataset": self.dataset}

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """A write transaction, during which no other run can commit."""
        with self.writing() as connection:
            self.catalog.count_commit(connection)
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.connect("list its tables") as connection:
            return self.catalog.describe(connection)

    # The rest is the same for all

    def _open(self, write: bool) -> None:
        self._cleanup.callback(self.server.close)
        self._cleanup.callback(self._drop_copies, self._copy_cleanups)
        self.admit([self.dataset])
        if write and catalog.HEADER not in self._notes():
            self._create_dataset()

    def _notes(self) -> dict[str, Any]:
        with self.server.connect("list its tables") as connection:
            return self.catalog.notes(connection)

    def _commits(self) -> int:
        with self.server.connect("list its tables") as connection:
            return self.catalog.commits(connection)

    def _create_dataset(self) -> None:
        def create() -> None:
            with self.writing(f"create the dataset {self.dataset}") as connection:
                if catalog.NAME not in self.catalog.names(connection):
                    self.catalog.create(connection)

        for _ in range(2):  # another run may be creating the schema, and then the catalog
            with suppress(DestinationError):
                create()
                break
            time.sleep(0.2)
        else:
            create()
        header = self._header()
        try:
            with self._locked() as connection:
                self.catalog.add(connection, catalog.HEADER, header)
        except DestinationError:
            if catalog.HEADER not in self._notes():  # or else another run has just added it
                raise

    def _list_tables(self) -> dict[str, TableSchema]:
        """Read the tables and the state as of one commit. Starts again if another commit changes them."""
        commits, self._stored, before = self._commits(), self._describe(), None
        while self._stored != before:
            self._copies, before = {}, self._stored
            if state.TABLE.name in self._stored:
                self._read_back(state.TABLE.name)
            if self._commits() != commits:
                self._stored = self._describe()
        return {name: table.schema for name, table in self._stored.items()}

    def _table(self, name: str) -> StoredTable:
        self.tables()
        return self._stored[name.lower()]

    def _read_back(
        self, table: str, matching: RowSet | None = None, columns: frozenset[str] | None = None
    ) -> str:
        part = (matching.relation, *matching.columns) if matching else columns  # None is the whole
        with self._mutex:
            copies = self._copies.setdefault(table, {})
            if None not in copies and part not in copies:
                copy = read_back.copied(self, self._stored[table], matching, columns)
                copies[part] = self._copy_cleanups[table].enter_context(copy)
            return copies.get(None) or copies[part]

    def _drop_copies(self, tables: Iterable[str]) -> None:
        for table in list(tables):
            self._copy_cleanups.pop(table, ExitStack()).close()

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        names = {write.table.name.lower() for write in writes}
        with self._locked() as connection, ExitStack() as cleanup:
            found = self.catalog.describe(connection, {*names, state.TABLE.name})
            with self.cursor() as db:
                saved = found.get(state.TABLE.name)
                rows = (
                    cleanup.enter_context(read_back.copied(self, saved, columns=_GUARDED)) if saved else None
                )
                state.verify(db, rows, guard)
            gathered = edits.gather(writes, {name: table.schema for name, table in found.items()})
            changes = {
                name: self._plan_change(edit, found.get(name), cleanup) for name, edit in gathered.items()
            }
            self.writer(self, connection).publish(list(changes.values()))
        self._stored |= {name: change.new for name, change in changes.items()}
        self._copies = {name: copies for name, copies in self._copies.items() if name not in names}
        # Loads in other threads may still be reading the copies of the state and the journal.
        self._drop_copies(name for name in names if not name.startswith(catalog.OURS))
        return {name: change.new.schema for name, change in changes.items()}

    def _plan_change(self, edit: Edit, old: StoredTable | None, cleanup: ExitStack) -> TableChange:
        name = edit.table.name
        self.admit([name, *edit.table.names], DestinationError)
        wanted = {
            c.name.lower(): StoredColumn(c.name, c.type, self._storage_type(name, c))
            for c in edit.table.columns
        }
        if not (old and wanted):
            return TableChange(edit, old, StoredTable(name, tuple(wanted.values())))
        old = old.adopted() if any(write.is_adopted for write in edit.writes) else old
        columns = []
        for column in old.columns:  # they keep their places, since few databases can move one
            if new := wanted.pop(column.name.lower(), None):
                columns.append(column if self._can_stay(column, new, edit.replace) else new)
            elif column.foreign_type is not None:  # someone else added it
                columns.append(column)
        change = TableChange(edit, old, StoredTable(name, (*columns, *wanted.values())))
        if change.retyped and not edit.replace:
            if old.is_foreign:
                raise DestinationError(
                    f"A column of {name} must be widened, and this pipeline did not create that table. "
                    "Widen it yourself, or load the table anew with refresh='drop_data'."
                )
            if not all(was.widens_to(now) for was, now in change.retyped):
                return TableChange(
                    edit.rewritten(cleanup.enter_context(read_back.copied(self, old))), old, change.new
                )
        return change

    def _can_stay(self, column: StoredColumn, wanted: StoredColumn, is_replaced: bool) -> bool:
        """Whether a column can keep its type. In a replace, a user's column can if it holds every value."""
        if not is_replaced:
            return column.type == wanted.type
        if column.foreign_type is None:
            return replace(column, narrowed_type="") == wanted and self.capabilities.is_exact(column)
        are_numbers = types.is_number(column.type) and types.is_number(wanted.type)
        is_wider = are_numbers and types.unions(column.type, wanted.type) == [column.type]
        return (column.type == wanted.type or is_wider) and self.capabilities.is_exact(column)

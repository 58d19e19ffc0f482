"""A dataset in a SQL database. Each database's module states its differences."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.load import state
from sql_source.load.store import Guard, Rows, Write
from sql_source.stores import carriers, catalog, edits, lending
from sql_source.stores.capacity import Capacity
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import Catalog, StoredTable
from sql_source.stores.edits import Edit
from sql_source.stores.remote import RemoteStore
from sql_source.stores.server import Answer, Server, run
from sql_source.stores.writer import Job, Writer


class SqlStore(RemoteStore):
    capacity: Capacity
    writer: Callable[[SqlStore, sa.Connection], Writer]
    has_schemas = True
    reflects_carriers = True  # reflection gives back each type as it was declared
    isolation: str | None = None  # for a commit: a user's Engine may be set to commit every statement

    def __init__(self, server: Server, dataset: str, config: Config, write: bool) -> None:
        self.server, self.dataset = server, dataset
        self.schema = dataset if self.has_schemas else None
        self.catalog = Catalog(server.dialect, self.schema, self.reflects_carriers)
        self._stored: dict[str, StoredTable] = {}
        super().__init__(str(server), config, write)

    def label(self, table: str) -> str:
        return ".".join(map(self.quote, filter(None, (self.schema, table))))

    def quote(self, name: str) -> str:
        quoted = self.server.engine.dialect.identifier_preparer.quote_identifier(name)
        return quoted if quoted.count("%") == name.count("%") else quoted.replace("%%", "%")

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        rows = lending.clause(self, self._stored[table.lower()])
        with self.server.connect(f"read {table}") as connection:
            return not connection.execute(sa.select(sa.literal(1)).select_from(rows).limit(1)).first()

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Answer:
        self._forget()
        with self.server.transaction("run the query", ends_session=True) as connection:
            self._use_dataset(connection)
            if parameters:
                return Answer(connection.exec_driver_sql(sql, tuple(parameters)))
            return Answer(run(connection, sql))

    @contextmanager
    def writing(self, doing: str = "write to it") -> Iterator[sa.Connection]:
        with self.server.transaction(doing, self.isolation) as connection:
            self._begin(connection)
            yield connection

    # What a database may do differently

    def sql_type(self, carrier: str) -> Any:
        """SQLAlchemy's type for a carrier. By default, values pass it untouched."""
        return lending.UNTYPED

    def parameter(self, column: Carried) -> str:
        """A carrier's value in DuckDB, as the driver should get it. Python has no infinite date."""
        name = duck.quote(column.name)
        is_plain = column.carrier in (*types.INTEGERS, *types.FLOATS, "BLOB", "BOOLEAN")
        return name if is_plain else f"CAST({name} AS VARCHAR)"

    def _carrier(self, table: str, column: Column) -> str:
        return carriers.choose(column.type, self.capacity.declared)

    def _use_dataset(self, connection: sa.Connection) -> None:
        """Make it the default schema."""

    def _begin(self, connection: sa.Connection) -> None:
        """Set a transaction up for writing."""

    def _header(self) -> dict[str, Any]:
        """What to note of a new dataset."""
        return {"dataset": self.dataset}

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """A transaction, while no other run commits."""
        with self.writing() as connection:
            self.catalog.lock(connection)
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.transaction("list its tables") as connection:
            return self.catalog.describe(connection)

    # The rest is the same for all

    def _open(self, write: bool) -> None:
        self._cleanup.callback(self.server.close)
        self.admit([self.dataset])
        if write and catalog.HEADER not in self._notes():
            self._create_dataset()

    def _notes(self) -> dict[str, Any]:
        with self.server.transaction("list its tables") as connection:
            return self.catalog.notes(connection)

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
        with self._locked() as connection:
            self.catalog.add(connection, catalog.HEADER, header)

    def _list(self) -> dict[str, TableSchema]:
        # The state is read between two equal listings, so that it describes these very tables.
        self._stored, before = self._describe(), None
        while self._stored != before and state.TABLE.name in self._stored:
            self._lent[state.TABLE.name,] = self._lend(state.TABLE.name, None)
            self._stored, before = self._describe(), self._stored
        return {name: table.schema for name, table in self._stored.items()}

    def _lend(self, table: str, matching: Rows | None) -> str:
        return lending.lend(self, self._stored[table], matching)

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        names = {write.table.name.lower() for write in writes} | {state.TABLE.name}
        with self._locked() as connection:
            found = self.catalog.describe(connection, names)
            with self.cursor() as db:
                saved = found.get(state.TABLE.name)
                state.verify(db, lending.lend(self, saved) if saved else None, guard)
            gathered = edits.gather(writes, {name: table.schema for name, table in found.items()})
            jobs = {name: self._job(edit, found.get(name)) for name, edit in gathered.items()}
            self.writer(self, connection).publish(list(jobs.values()))
        self._stored |= {name: job.new for name, job in jobs.items()}
        return {name: job.new.schema for name, job in jobs.items()}

    def _job(self, edit: Edit, old: StoredTable | None) -> Job:
        name = edit.table.name
        self.admit([name, *edit.table.names], DestinationError)
        if old and edit.changes_types:
            if old.is_foreign:
                raise DestinationError(
                    f"A column of {name} must be widened, and this pipeline did not create that table. "
                    "Widen it yourself, or have the table made anew with refresh='drop_data'."
                )
            edit = edit.rewritten(lending.lend(self, old))
        kept = {column.name: column for column in old.columns} if old and not edit.replace else {}
        columns = (
            kept.get(c.name) or Carried(c.name, c.type, self._carrier(name, c)) for c in edit.table.columns
        )
        return Job(edit, old, StoredTable(name, tuple(columns)))

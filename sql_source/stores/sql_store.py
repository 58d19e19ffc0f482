"""A dataset in a SQL database. Each database's module states its differences."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.selection import Selection, raw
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

UNTYPED = raw(sa.null()).type

_GUARDED = (*state.TABLE.key, "version")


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
        self._lent: dict[str, dict[Hashable, str]] = {}  # each table's parts that are in the workspace
        self._loans: defaultdict[str, ExitStack] = defaultdict(ExitStack)
        super().__init__(str(server), config, write)

    def label(self, table: str) -> str:
        return ".".join(map(self.quote, filter(None, (self.schema, table))))

    def quote(self, name: str) -> str:
        quoted = self.server.engine.dialect.identifier_preparer.quote_identifier(name)
        return quoted if quoted.count("%") == name.count("%") else quoted.replace("%%", "%")

    def projection(self, table: str, columns: Collection[str]) -> str:
        with self._mutex:
            self.tables()
            return self._lend(table.lower(), columns=frozenset(columns))

    def head(self, table: str, rows: int) -> str:
        with self._mutex:
            return self._cleanup.enter_context(lending.lent(self, self._table(table), limit=rows))

    def count(self, db: duck.Connection, table: str) -> int:
        return self._count(lending.selection(self, self._table(table)))

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not self._count(lending.selection(self, self._table(table)).first(1))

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
        return UNTYPED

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
            self.catalog.count_commit(connection)
            yield connection

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.transaction("list its tables") as connection:
            return self.catalog.describe(connection)

    # The rest is the same for all

    def _open(self, write: bool) -> None:
        self._cleanup.callback(self.server.close)
        self._cleanup.callback(self._end_loans, self._loans)
        self.admit([self.dataset])
        if write and catalog.HEADER not in self._notes():
            self._create_dataset()

    def _notes(self) -> dict[str, Any]:
        with self.server.transaction("list its tables") as connection:
            return self.catalog.notes(connection)

    def _commits(self) -> int:
        with self.server.transaction("list its tables") as connection:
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
        with self._locked() as connection:
            self.catalog.add(connection, catalog.HEADER, header)

    def _list(self) -> dict[str, TableSchema]:
        """The state is read too, and must describe these very tables: no commit may change them meanwhile."""
        commits, self._stored, before = self._commits(), self._describe(), None
        while self._stored != before:
            self._lent, before = {}, self._stored
            if state.TABLE.name in self._stored:
                self._lend(state.TABLE.name)
            if self._commits() != commits:
                self._stored = self._describe()
        return {name: table.schema for name, table in self._stored.items()}

    def _table(self, name: str) -> StoredTable:
        self.tables()
        return self._stored[name.lower()]

    def _count(self, rows: Selection) -> int:
        with self.server.connect(f"read {rows.schema.name}") as connection:
            return int(connection.execute(rows.count()).scalar_one())

    def _lend(self, table: str, matching: Rows | None = None, columns: frozenset[str] | None = None) -> str:
        lent = self._lent.setdefault(table, {})
        part = (matching.relation, *matching.columns) if matching else columns  # None is the whole
        if None not in lent and part not in lent:
            loan = lending.lent(self, self._stored[table], matching, columns)
            lent[part] = self._loans[table].enter_context(loan)
        return lent.get(None) or lent[part]

    def _end_loans(self, tables: Iterable[str]) -> None:
        for table in list(tables):
            self._loans.pop(table, ExitStack()).close()

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        names = {write.table.name.lower() for write in writes}
        with self._locked() as connection, ExitStack() as loans:
            found = self.catalog.describe(connection, {*names, state.TABLE.name})
            with self.cursor() as db:
                saved = found.get(state.TABLE.name)
                rows = loans.enter_context(lending.lent(self, saved, columns=_GUARDED)) if saved else None
                state.verify(db, rows, guard)
            gathered = edits.gather(writes, {name: table.schema for name, table in found.items()})
            jobs = {name: self._job(edit, found.get(name), loans) for name, edit in gathered.items()}
            self.writer(self, connection).publish(list(jobs.values()))
        self._stored |= {name: job.new for name, job in jobs.items()}
        self._lent = {name: lent for name, lent in self._lent.items() if name not in names}
        # Tables that are being prepared in other threads may still read our own.
        self._end_loans(name for name in names if not name.startswith(catalog.OURS))
        return {name: job.new.schema for name, job in jobs.items()}

    def _job(self, edit: Edit, old: StoredTable | None, loans: ExitStack) -> Job:
        name = edit.table.name
        self.admit([name, *edit.table.names], DestinationError)
        if old and edit.changes_types:
            if old.is_foreign:
                raise DestinationError(
                    f"A column of {name} must be widened, and this pipeline did not create that table. "
                    "Widen it yourself, or have the table made anew with refresh='drop_data'."
                )
            edit = edit.rewritten(loans.enter_context(lending.lent(self, old)))
        kept = {column.name: column for column in old.columns} if old and not edit.replace else {}
        columns = (
            kept.get(c.name) or Carried(c.name, c.type, self._carrier(name, c)) for c in edit.table.columns
        )
        return Job(edit, old, StoredTable(name, tuple(columns)))

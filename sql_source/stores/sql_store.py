"""A dataset in a SQL database that can roll back all it does. Each database's module states its differences."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.load import state
from sql_source.load.store import Guard, Rows, Write
from sql_source.stores import carriers, catalog, edits, lending
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import Catalog, StoredTable
from sql_source.stores.edits import Edit
from sql_source.stores.remote import RemoteStore
from sql_source.stores.server import Server, run


class SqlStore(RemoteStore):
    # For each carrier, how a column is declared. A decimal's precision is added.
    declared: Mapping[str, str]
    # For each carrier, the values that it lacks here: in words, and as a DuckDB condition on `{0}`.
    lacks: ClassVar[Mapping[str, tuple[str, str]]] = {}
    # Declared types that would round or pad what is put into them.
    lossy = r"^N?CHAR\b|^(TIME|INTERVAL)\w*\([0-5]\)"
    temporary_table = "CREATE TEMPORARY TABLE"
    knows_types = True  # reflection gives back each carrier

    def __init__(self, server: Server, dataset: str, config: Config, write: bool) -> None:
        self.server, self.dataset = server, dataset
        self._stored: dict[str, StoredTable] = {}
        self.catalog = Catalog(server.dialect, self.schema, self._note_type(), self.knows_types)
        super().__init__(str(server), config, write)

    @property
    def schema(self) -> str | None:
        return self.dataset

    def label(self, table: str) -> str:
        return ".".join(map(self.quote, filter(None, (self.schema, table))))

    def quote(self, name: str) -> str:
        quoted = self.server.engine.dialect.identifier_preparer.quote_identifier(name)
        return quoted if quoted.count("%") == name.count("%") else quoted.replace("%%", "%")

    def admit(self, names: Sequence[str]) -> None:
        for name in names:
            if problem := self._name_problem(name):
                raise ConfigError(
                    f"{self.location} cannot hold the name {name!r}: {problem}. Rename a table with "
                    "with_name(...), and a column with add_map(...) or an alias in a query."
                )

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        with self.server.connect(f"read {table}") as connection:
            rows = lending.clause(self, self._stored[table.lower()])
            return connection.execute(sa.select(sa.literal(1)).select_from(rows).limit(1)).first() is None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        self._tables, self._lent = None, {}
        with self.server.transaction("run the query") as connection:
            self._use_dataset(connection)
            result = (
                connection.exec_driver_sql(sql, tuple(parameters)) if parameters else run(connection, sql)
            )
            return lending.Answer(result)

    # What a database may do differently

    def _name_problem(self, name: str) -> str | None:
        return None

    def _note_type(self) -> Any:
        return sa.Text

    def _carrier(self, table: str, column: Column) -> str:
        return carriers.choose(column.type, self.declared)

    def column_clause(self, column: Carried) -> sa.ColumnClause[Any]:
        return lending.untyped(column.name)

    def parameter(self, column: Carried) -> str:
        """A carrier's value, in DuckDB, as the driver should get it."""
        name = duck.quote(column.name)
        is_plain = column.carrier in (*types.INTEGERS, *types.FLOATS, "BLOB", "BOOLEAN")
        return name if is_plain else f"CAST({name} AS VARCHAR)"

    def _use_dataset(self, connection: sa.Connection) -> None:
        """Make it the default schema."""

    def _create_dataset(self, connection: sa.Connection) -> None:
        if self.schema and not sa.inspect(connection).has_schema(self.schema):
            run(connection, f"CREATE SCHEMA {self.quote(self.schema)}")

    def _header(self) -> dict[str, Any]:
        return {"dataset": self.dataset}

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        """A transaction, while no other run commits."""
        with self.server.transaction("write to it") as connection:
            self._begin(connection)
            notes = self.catalog.table
            connection.execute(notes.update().where(notes.c.name == catalog.HEADER).values(note=notes.c.note))
            yield connection

    def _begin(self, connection: sa.Connection) -> None:
        """Set a transaction up for writing."""

    def _insert(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        """Add a workspace relation's rows, which are in their carriers."""
        raise NotImplementedError

    def _deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        """Delete the rows that equal one of `keys` in some columns, and are NULL in the others."""
        return f"DELETE FROM {target} WHERE EXISTS (SELECT 1 FROM {keys} m WHERE {self._match(target, equal, null)})"

    def _equal(self, column: Carried, left: str, right: str) -> str:
        return f"{left} = {right}"

    def _index_parts(self, columns: Sequence[Carried]) -> list[str]:
        """What to index, to find rows by these columns. Nothing, if no index can be made."""
        return [self.quote(column.name) for column in columns]

    def _publish(self, connection: sa.Connection, changes: Sequence[tuple[Edit, StoredTable]]) -> None:
        for edit, table in changes:
            target = self.label(table.name)
            if edit.before and not self._is_kept(edit, table):
                run(connection, f"DROP TABLE {target}")
            if table.columns:
                self._shape(connection, target, edit, table)
                self._fill(connection, target, edit, table)
                self._index(connection, target, edit, table)

    # The rest is the same for all

    def _open(self, write: bool) -> None:
        self._cleanup.callback(self.server.close)
        if problem := self._name_problem(self.dataset):
            raise ConfigError(
                f"{self.location} cannot hold the dataset {self.dataset!r}: {problem}. Rename it."
            )
        if write:
            with suppress(DestinationError):  # another run may be creating it too
                return self._create_catalog()
            self._create_catalog()

    def _create_catalog(self) -> None:
        with self.server.transaction(f"create the dataset {self.dataset}") as connection:
            if catalog.NAME not in self.catalog.names(connection):
                self._begin(connection)
                self._create_dataset(connection)
                self.catalog.table.create(connection)
            if catalog.HEADER in self.catalog.notes(connection):
                return
        header = self._header()
        with self._locked() as connection:
            self.catalog.note(connection, catalog.HEADER, header)

    def _describe(self) -> dict[str, StoredTable]:
        with self.server.transaction("list its tables") as connection:
            return self.catalog.describe(connection)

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
            self._stored = {name: t for name, t in self._stored.items() if name not in names} | found
            with self.cursor() as db:
                state.verify(
                    db, self._lend(state.TABLE.name, None) if state.TABLE.name in found else None, guard
                )
            gathered = edits.gather(writes, {name: table.schema for name, table in found.items()})
            changes = {name: self._plan(edit, found.get(name)) for name, edit in gathered.items()}
            self._publish(connection, list(changes.values()))
            self._finish(connection, list(changes.values()))
        self._stored |= {name: table for name, (_, table) in changes.items()}
        return {name: table.schema for name, (_, table) in changes.items()}

    def _finish(self, connection: sa.Connection, changes: Sequence[tuple[Edit, StoredTable]]) -> None:
        for edit, table in changes:
            if not edit.before or table.columns != self._stored[table.name.lower()].columns:
                self.catalog.record(connection, table)

    def _plan(self, edit: Edit, old: StoredTable | None) -> tuple[Edit, StoredTable]:
        name = edit.table.name
        self.admit([name, *edit.table.names])
        if old and edit.changes_types:
            if old.is_foreign:
                raise DestinationError(
                    f"A column of {name} must be widened, and this pipeline did not create that table. "
                    "Widen it yourself, or have the table made anew with refresh='drop_data'."
                )
            edit = edit.rewritten(self._lend(name.lower(), None))
        kept = {c.name: c for c in old.columns} if old and not edit.replace else {}
        columns = tuple(
            kept.get(c.name) or Carried(c.name, c.type, self._carrier(name, c)) for c in edit.table.columns
        )
        table = StoredTable(name, columns)
        return edit, replace(table, indexes=old.indexes) if old and self._is_kept(edit, table) else table

    def _is_kept(self, edit: Edit, table: StoredTable) -> bool:
        """Whether the old table can stay, with its grants and views: columns are only added, if anything."""
        old = self._stored[table.name.lower()].columns if edit.before else None
        return old is not None and table.columns[: len(old)] == old

    def _added(self, edit: Edit, table: StoredTable) -> Sequence[Carried]:
        return table.columns[len(edit.before.columns) :] if edit.before else table.columns

    def _shape(self, connection: sa.Connection, target: str, edit: Edit, table: StoredTable) -> None:
        if not self._is_kept(edit, table):
            self._create(connection, "CREATE TABLE", target, table.columns)
            return
        for column in self._added(edit, table):
            run(connection, f"ALTER TABLE {target} ADD {self._definition(column)}")

    def _create(
        self, connection: sa.Connection, create: str, target: str, columns: Sequence[Carried]
    ) -> None:
        run(connection, f"{create} {target} ({', '.join(map(self._definition, columns))})")

    def _definition(self, column: Carried) -> str:
        family = carriers.family(column.carrier)
        return f"{self.quote(column.name)} {self.declared[family]}{column.carrier.removeprefix(family)}"

    def _fill(self, connection: sa.Connection, target: str, edit: Edit, table: StoredTable) -> None:
        if edit.replace and self._is_kept(edit, table):
            run(connection, f"DELETE FROM {target}")  # unlike TRUNCATE, it leaves readers the old rows
        for write in edit.writes:
            if write.delete:
                self._delete(connection, target, table.pick(write.delete.columns), write.delete.relation)
            if write.insert:
                columns = table.pick(write.insert.columns)
                self._insert(
                    connection, target, columns, self._holdable(table, columns, write.insert.relation)
                )

    def _delete(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        """One statement for each pattern of NULLs, since only a plain `=` can use an index."""
        rows = lending.distinct(self, rows, columns)
        nulls = f"[{', '.join(f'{duck.quote(c.name)} IS NULL' for c in columns)}]"
        with self.cursor() as db:
            patterns = duck.rows(db, f"SELECT DISTINCT {nulls} FROM {rows}")
        for (pattern,) in patterns:
            null = [column for column, is_null in zip(columns, pattern, strict=True) if is_null]
            with self._uploaded(connection, columns, f"(FROM {rows} WHERE {nulls} = {pattern})") as keys:
                run(connection, self._deletion(target, keys, [c for c in columns if c not in null], null))

    @contextmanager
    def _uploaded(self, connection: sa.Connection, columns: Sequence[Carried], rows: str) -> Iterator[str]:
        name = self._temporary_name()
        self._create(connection, self.temporary_table, name, columns)
        self._insert(connection, name, columns, rows)
        yield name
        run(connection, f"{self.drop_temporary_table} {name}")

    drop_temporary_table = "DROP TABLE"

    def _temporary_name(self) -> str:
        return self.quote(self.scratch())

    def _match(self, target: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        same = [self._equal(c, *(f"{side}.{self.quote(c.name)}" for side in (target, "m"))) for c in equal]
        return " AND ".join([*same, *(f"{target}.{self.quote(c.name)} IS NULL" for c in null)])

    def _index(self, connection: sa.Connection, target: str, edit: Edit, table: StoredTable) -> None:
        key = table.pick(edit.table.key)
        names = {column.name for column in key}
        if not key or table.is_foreign or any(set(index[: len(key)]) == names for index in table.indexes):
            return
        if parts := self._index_parts(key):
            digest = hashlib.sha256(repr((table.name, sorted(names))).encode()).hexdigest()[:16]
            run(connection, f"{self.create_index} _sql_source_{digest} ON {target} ({', '.join(parts)})")

    create_index = "CREATE INDEX IF NOT EXISTS"

    def _holdable(self, table: StoredTable, columns: Sequence[Carried], rows: str) -> str:
        """The rows in their carriers. Refuses them if this database would change any value."""
        for column in columns:
            is_known = carriers.family(column.carrier) in self.declared
            if column.foreign_type is not None and (
                not is_known or re.search(self.lossy, column.foreign_type)
            ):
                raise DestinationError(
                    f"{table.name}.{column.name} was created as {column.foreign_type or 'a type of its own'}, which "
                    "may change the values put into it. Change its type, or have the table made anew with "
                    "refresh='drop_data'."
                )
        rows = carriers.encoded(rows, columns)
        if tests := {column: test for column in columns if (test := self.lacking(column))}:
            with self.cursor() as db:
                counts = duck.rows(
                    db, f"SELECT {', '.join(f'count_if({t})' for t in tests.values())} FROM {rows}"
                )
            for column, found in zip(tests, counts[0], strict=True):
                if found:
                    raise DestinationError(
                        f"{self.location} cannot hold {self.lacks[column.carrier][0]}, which {table.name}.{column.name} "
                        f"has in {found:,} of its rows. Change those values with add_map, or leave the column out."
                    )
        return rows

    def lacking(self, column: Carried) -> str | None:
        """A DuckDB condition for the values of a carrier that this database cannot hold."""
        lack = self.lacks.get(column.carrier)
        return lack[1].format(duck.quote(column.name)) if lack else None

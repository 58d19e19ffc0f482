"""The statements of one commit to a SQL database. Each database's writer states its differences."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.errors import DestinationError
from sql_source.destinations.edits import Edit
from sql_source.destinations.sql import catalog
from sql_source.destinations.sql.catalog import StoredTable
from sql_source.destinations.sql.dataset import SqlDataset
from sql_source.destinations.sql.server import run
from sql_source.destinations.storage_types import StoredColumn

_FIRST_ROWS, _BATCH_BYTES = 1000, CHUNK_BYTES // 2
_VALUES_AT_ONCE = 20_000  # as Python objects


@dataclass(frozen=True)
class TableChange:
    """What a commit does to one table."""

    edit: Edit
    old: StoredTable | None
    new: StoredTable

    @property
    def changes_shape(self) -> bool:
        return not self.old or self.old.columns != self.new.columns

    @property
    def added(self) -> list[StoredColumn]:
        staying = {now.name for _, now in self.staying}
        return [column for column in self.new.columns if column.name not in staying]

    @property
    def dropped(self) -> list[StoredColumn]:
        staying = {was.name for was, _ in self.staying}
        return [column for column in self.old.columns if column.name not in staying] if self.old else []

    @property
    def retyped(self) -> list[tuple[StoredColumn, StoredColumn]]:
        return [(was, now) for was, now in self.staying if replace(was, name=now.name) != now]

    @cached_property
    def staying(self) -> list[tuple[StoredColumn, StoredColumn]]:
        """The columns that the table has both before and after, as each was and as it will be."""
        old = {column.name.lower(): column for column in self.old.columns} if self.old else {}
        return [(old[now.name.lower()], now) for now in self.new.columns if now.name.lower() in old]


class StoredIndex(NamedTuple):
    name: str
    columns: Sequence[str | None]  # None stands for an expression

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(catalog.OURS)


class Writer(ABC):
    """For a database that rolls back DDL too. A table is altered in place, and so keeps what users added."""

    table_options = ""

    def __init__(self, store: SqlDataset, connection: sa.Connection) -> None:
        self.store, self.connection = store, connection

    def publish(self, changes: Sequence[TableChange]) -> None:
        for change in changes:
            target = self.store.label(change.new.name)
            if change.new.columns:
                self.build(target, change)
                self.index(target, change)
            elif change.old:
                self.run(f"DROP TABLE {target}")
        self.record(changes)

    def build(self, target: str, change: TableChange) -> None:
        if not change.old:
            self.create(target, change.new.columns)
        else:
            self.clear(target, change)
            self.alter(target, change)
        self.fill(target, change)

    @abstractmethod
    def insert(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        """Add a workspace relation's rows, which are in their storage types."""

    def clear(self, target: str, change: TableChange) -> None:
        """Delete the rows that a replace does not keep. Unlike TRUNCATE, this does not block readers."""
        if change.edit.replace:
            if self.run(f"DELETE FROM {target}").rowcount:
                self._refuse_cascade(change.new.name)
            self._confirm_deleted(target, f"FROM {target}")

    def alter(self, target: str, change: TableChange) -> None:
        """Give the table its new columns. Any rows that it still has need only a wider number type."""
        quote = self.store.quote
        redeclared = [(was, now) for was, now in change.retyped if not self.is_declared_alike(was, now)]
        for column in change.added:
            self.run(f"ALTER TABLE {target} ADD {self.definition(column)}")
        if changing := {column.name for column in (*change.dropped, *(was for was, _ in redeclared))}:
            for index in self.indexes(target, change):
                if index.is_ours and changing.intersection(index.columns):
                    self.drop_index(target, index.name)
        for column in change.dropped:
            with self._refusing(
                f"{change.new.name}.{column.name} has left the source, and cannot be dropped"
            ):
                if users := self.dependents(target, change, column):
                    raise DestinationError(f"that would lose {', '.join(users)}")
                self.run(f"ALTER TABLE {target} DROP COLUMN {quote(column.name)}")
        for was, now in change.staying:
            if was.name != now.name:
                self.run(f"ALTER TABLE {target} RENAME COLUMN {quote(was.name)} TO {quote(now.name)}")
        if columns := [now for _, now in redeclared]:
            changes = ", ".join(f"{change.new.name}.{column.name} to {column.type}" for column in columns)
            with self._refusing(f"This load must change {changes}, and cannot"):
                self.retype(target, change, columns)

    def is_declared_alike(self, was: StoredColumn, now: StoredColumn) -> bool:
        return was.foreign_type is None and not was.narrowed_type and was.storage_type == now.storage_type

    @abstractmethod
    def retype(self, target: str, change: TableChange, columns: Sequence[StoredColumn]) -> None:
        """Declare these columns anew, and keep all else about them."""

    def dependents(self, target: str, change: TableChange, column: StoredColumn) -> list[str]:
        """What the database would drop along with a column, silently."""
        return [
            f"index {index.name}" for index in self.indexes(target, change) if column.name in index.columns
        ]

    @contextmanager
    def _refusing(self, problem: str) -> Iterator[None]:
        """Explain a change of columns that fails. One that only had to wait too long may be tried again."""
        try:
            yield
        except (sa.exc.DBAPIError, DestinationError) as error:
            cause = getattr(error, "orig", None) or error
            if getattr(error, "connection_invalidated", False) or self.store.server.dialect.trouble(cause):
                raise
            raise DestinationError(
                f"{problem}: {self.store.server.quote_error(cause)}. Drop what depends on the column, "
                "run again, and then create it anew. Or drop the whole table with pipeline.drop_all()."
            ) from None

    def fill(self, target: str, change: TableChange) -> None:
        deleted = 0
        for write in change.edit.writes:
            if write.delete:
                deleted += self.delete(target, change.new.pick(write.delete.columns), write.delete.relation)
            if write.insert:
                columns = change.new.pick(write.insert.columns)
                rows = self.checked(change.new.name, columns, write.insert.relation)
                with self._confirming_inserted(target, rows):
                    self.insert(target, columns, rows)
        if deleted:
            self._refuse_cascade(change.new.name)

    def intercepted(self) -> Iterable[str]:
        """The tables in which a trigger, a rule or a conflict clause may skip a write with no error."""
        return ()

    @cached_property
    def _intercepted(self) -> set[str]:
        return {self.store.label(name).lower() for name in self.intercepted()}

    def _confirm_deleted(self, target: str, rows: str) -> None:
        if target.lower() in self._intercepted and self._count(rows):
            raise _skipped(target, "kept rows that this load deletes, if only to write them anew")

    @contextmanager
    def _confirming_inserted(self, target: str, rows: str) -> Iterator[None]:
        if target.lower() not in self._intercepted:
            yield
            return
        with self.store.cursor() as db:
            expected = self._count(f"FROM {target}") + duck.count(db, rows)
        yield
        if self._count(f"FROM {target}") < expected:
            raise _skipped(target, "lost rows as this load inserted its own")

    def _count(self, rows: str) -> int:
        return int(self.run(f"SELECT count(*) {rows}").scalar_one())

    def _refuse_cascade(self, name: str) -> None:
        if not name.startswith(catalog.OURS) and name.lower() in self._cascading:
            raise DestinationError(
                f"This load deletes rows of {name}, if only to write them anew, and a foreign key would then "
                "delete or change the rows that refer to them. Drop that key, or its ON DELETE action."
            )

    @abstractmethod
    def cascading(self) -> Iterable[str]:
        """The tables to which a foreign key with ON DELETE CASCADE, SET NULL or SET DEFAULT refers."""

    @cached_property
    def _cascading(self) -> set[str]:
        return set(map(str.lower, self.cascading()))

    def checked(self, table: str, columns: Sequence[StoredColumn], rows: str) -> str:
        with self.store.cursor() as db:
            return self.store.capabilities.checked(db, table, columns, rows)

    def delete(self, target: str, columns: Sequence[StoredColumn], rows: str) -> int:
        """Delete the matching rows, and return their count.

        There is one statement for each pattern of NULLs, since only `=` can use an index.
        """
        rows = self.store.capabilities.distinct(columns, rows)
        nulls = f"[{', '.join(f'{duck.quote(column.name)} IS NULL' for column in columns)}]"
        with self.store.cursor() as db:
            patterns = duck.rows(db, f"SELECT DISTINCT {nulls} FROM {rows}")
        deleted = 0
        for (pattern,) in patterns:
            null = [column for column, is_null in zip(columns, pattern, strict=True) if is_null]
            keys = self.create_keys(columns)
            self.insert(keys, columns, f"(FROM {rows} WHERE {nulls} = {pattern})")
            equal = [column for column in columns if column not in null]
            deleted += self.delete_matching(target, keys, equal, null)
            self.drop_keys(keys)
        return deleted

    def delete_matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> int:
        rows = self.matching(target, keys, equal, null)
        deleted = self.run(f"DELETE {rows}").rowcount
        self._confirm_deleted(target, rows)
        return deleted

    def create_keys(self, columns: Sequence[StoredColumn]) -> str:
        self.create(name := self.store.quote(self.store.scratch()), columns, "TEMPORARY TABLE")
        return name

    def drop_keys(self, keys: str) -> None:
        self.run(f"DROP TABLE {keys}")

    def matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> str:
        """FROM and WHERE for the rows that equal one of `keys` in `equal`, and are NULL in the rest."""
        return f"FROM {target} WHERE EXISTS (SELECT 1 FROM {keys} m WHERE {self.match(target, equal, null)})"

    def match(self, target: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]) -> str:
        quote = self.store.quote
        same = [self.equal(c, f"{target}.{quote(c.name)}", f"m.{quote(c.name)}") for c in equal]
        return " AND ".join([*same, *(f"{target}.{quote(c.name)} IS NULL" for c in null)])

    def equal(self, column: StoredColumn, left: str, right: str) -> str:
        return f"{left} = {right}"

    def index(self, target: str, change: TableChange) -> None:
        """Index the key by which later runs find rows. A table that someone else made is left as it is."""
        parts = self.index_parts(change.new.pick(change.edit.table.key))
        if not parts or change.new.is_foreign:
            return
        found = self.indexes(target, change) if change.old else []
        if not any(set(index.columns[: len(parts)]) == set(parts) for index in found):
            self.create_index(target, f"({', '.join(parts.values())})")

    def indexes(self, target: str, change: TableChange) -> list[StoredIndex]:
        found = sa.inspect(self.connection).get_indexes(change.new.name, self.store.schema)
        return [StoredIndex(index["name"] or "", index["column_names"]) for index in found]

    def create_index(self, target: str, definition: str) -> None:
        self.run(f"CREATE INDEX {catalog.OURS}{uuid.uuid4().hex[:16]} ON {target} {definition}")

    def drop_index(self, target: str, name: str) -> None:
        self.run(f"DROP INDEX {self.store.label(name)}")

    def index_parts(self, key: Sequence[StoredColumn]) -> dict[str, str]:
        """The columns that can be indexed, each with its SQL in an index definition."""
        return {column.name: self.store.quote(column.name) for column in key}

    def record(self, changes: Sequence[TableChange]) -> None:
        self.store.catalog.record(self.connection, [change.new for change in changes if change.changes_shape])

    def create(self, target: str, columns: Sequence[StoredColumn], kind: str = "TABLE") -> None:
        self.run(f"CREATE {kind} {target} ({self.definitions(columns)}) {self.table_options}")

    def definitions(self, columns: Sequence[StoredColumn]) -> str:
        return ", ".join(map(self.definition, columns))

    def definition(self, column: StoredColumn) -> str:
        return f"{self.store.quote(column.name)} {self.declaration(column)}"

    def declaration(self, column: StoredColumn) -> str:
        return self.store.capabilities.declaration(column.storage_type)

    def batches(self, query: str) -> Generator[pa.RecordBatch, None, None]:
        """A workspace query's rows, in batches of a few megabytes. The first rows give the estimate."""
        with self.store.cursor() as db:
            first = duck.to_arrow(db, f"FROM ({query}) LIMIT {_FIRST_ROWS}")
            if len(first) < _FIRST_ROWS and first.nbytes < _BATCH_BYTES:
                yield from filter(len, first.to_batches())
                return
            rows = max(_BATCH_BYTES * len(first) // first.nbytes, 1)
            yield from filter(len, db.sql(query).to_arrow_reader(rows))

    def tuples(self, columns: Sequence[StoredColumn], rows: str) -> Iterator[list[tuple[Any, ...]]]:
        """Rows as the driver takes them."""
        with self.store.cursor() as db:
            db.execute(f"SELECT {', '.join(map(self.store.parameter, columns))} FROM {rows}")
            while found := db.fetchmany(max(_VALUES_AT_ONCE // len(columns), 1)):
                yield found

    def names(self, columns: Sequence[StoredColumn]) -> str:
        return ", ".join(self.store.quote(column.name) for column in columns)

    def run(self, statement: str) -> sa.CursorResult[Any]:
        return run(self.connection, statement)


def _skipped(target: str, problem: str) -> DestinationError:
    return DestinationError(
        f"{target} {problem}, so it would differ from the source. "
        "Drop its trigger, rule or ON CONFLICT clause that does this."
    )

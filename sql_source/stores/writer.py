"""The statements of one commit to a SQL database. Each database's writer states its differences."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.errors import DestinationError
from sql_source.stores import catalog
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.edits import Edit
from sql_source.stores.server import run

if TYPE_CHECKING:
    from sql_source.stores.sql_store import SqlStore

_FIRST_ROWS, _BATCH_BYTES = 1000, CHUNK_BYTES // 2
_VALUES_AT_ONCE = 20_000  # as Python objects


@dataclass(frozen=True)
class Job:
    edit: Edit
    old: StoredTable | None
    new: StoredTable

    @property
    def kept(self) -> StoredTable | None:
        """The old table, if it can stay with its grants and views: columns are only added, if anything."""
        stays = self.old and self.new.columns[: len(self.old.columns)] == self.old.columns
        return self.old if stays else None

    @property
    def changes_shape(self) -> bool:
        return not self.old or self.old.columns != self.new.columns


class Writer(ABC):
    """For a database that rolls back DDL too."""

    drop_keys = "DROP TABLE"
    table_options = ""

    def __init__(self, store: SqlStore, connection: sa.Connection) -> None:
        self.store, self.connection = store, connection

    def publish(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            target = self.store.label(job.new.name)
            if job.old and not job.kept:
                self.run(f"DROP TABLE {target}")
            if job.new.columns:
                self.build(target, job)
                self.index(target, job)
        self.record(jobs)

    def build(self, target: str, job: Job) -> None:
        self.shape(target, job)
        self.fill(target, job)

    @abstractmethod
    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        """Add a workspace relation's rows, which are in their carriers."""

    def shape(self, target: str, job: Job) -> None:
        if not job.kept:
            self.create(target, job.new.columns)
            return
        for column in job.new.columns[len(job.kept.columns) :]:
            self.run(f"ALTER TABLE {target} ADD {self.definition(column)}")

    def fill(self, target: str, job: Job) -> None:
        deleted = 0
        if job.edit.replace and job.kept:
            deleted = self.run(f"DELETE FROM {target}").rowcount  # unlike TRUNCATE, it spares readers
        for write in job.edit.writes:
            if write.delete:
                deleted += self.delete(target, job.new.pick(write.delete.columns), write.delete.relation)
            if write.insert:
                columns = job.new.pick(write.insert.columns)
                self.insert(target, columns, self.checked(job.new.name, columns, write.insert.relation))
        name = job.new.name
        if deleted and not name.startswith(catalog.OURS) and name.lower() in self._cascading:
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

    def checked(self, table: str, columns: Sequence[Carried], rows: str) -> str:
        with self.store.cursor() as db:
            return self.store.capacity.checked(db, table, columns, rows)

    def delete(self, target: str, columns: Sequence[Carried], rows: str) -> int:
        """Returns their count. One statement for each pattern of NULLs, since only `=` can use an index."""
        rows = self.store.capacity.distinct(columns, rows)
        nulls = f"[{', '.join(f'{duck.quote(column.name)} IS NULL' for column in columns)}]"
        with self.store.cursor() as db:
            patterns = duck.rows(db, f"SELECT DISTINCT {nulls} FROM {rows}")
        deleted = 0
        for (pattern,) in patterns:
            null = [column for column, is_null in zip(columns, pattern, strict=True) if is_null]
            keys = self.create_keys(columns)
            self.insert(keys, columns, f"(FROM {rows} WHERE {nulls} = {pattern})")
            self.analyze(keys)
            equal = [column for column in columns if column not in null]
            deleted += self.run(self.deletion(target, keys, equal, null)).rowcount
            self.run(f"{self.drop_keys} {keys}")
        return deleted

    def create_keys(self, columns: Sequence[Carried]) -> str:
        self.create(name := self.store.quote(self.store.scratch()), columns, "TEMPORARY TABLE")
        return name

    def deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        """Of the rows that equal one of `keys` in some columns, and are NULL in the others."""
        match = self.match(target, equal, null)
        return f"DELETE FROM {target} WHERE EXISTS (SELECT 1 FROM {keys} m WHERE {match})"

    def match(self, target: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        quote = self.store.quote
        same = [self.equal(c, f"{target}.{quote(c.name)}", f"m.{quote(c.name)}") for c in equal]
        return " AND ".join([*same, *(f"{target}.{quote(c.name)} IS NULL" for c in null)])

    def equal(self, column: Carried, left: str, right: str) -> str:
        return f"{left} = {right}"

    def index(self, target: str, job: Job) -> None:
        """On the key by which later runs find rows. A table that someone else made is left as it is."""
        parts = self.index_parts(job.new.pick(job.edit.table.key))
        if not parts or job.new.is_foreign:
            return
        found = sa.inspect(self.connection).get_indexes(job.kept.name, self.store.schema) if job.kept else []
        if not any(set(index["column_names"][: len(parts)]) == set(parts) for index in found):
            self.run(
                f"CREATE INDEX _sql_source_{uuid.uuid4().hex[:16]} ON {target} ({', '.join(parts.values())})"
            )
            self.analyze(target)

    def index_parts(self, key: Sequence[Carried]) -> dict[str, str]:
        """The columns that can be indexed, and how an index spells each."""
        return {column.name: self.store.quote(column.name) for column in key}

    def analyze(self, target: str) -> None:  # noqa: B027
        """Tell the planner of a table that has just been filled."""

    def record(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.changes_shape:
                self.store.catalog.record(self.connection, job.new)

    def create(self, target: str, columns: Sequence[Carried], kind: str = "TABLE") -> None:
        self.run(f"CREATE {kind} {target} ({', '.join(map(self.definition, columns))}) {self.table_options}")

    def definition(self, column: Carried) -> str:
        return f"{self.store.quote(column.name)} {self.store.capacity.spell(column.carrier)}"

    def batches(self, query: str) -> Generator[pa.RecordBatch, None, None]:
        """A workspace query's rows, a few megabytes at a time if they are like the first ones."""
        with self.store.cursor() as db:
            first = duck.to_arrow(db, f"FROM ({query}) LIMIT {_FIRST_ROWS}")
            if len(first) < _FIRST_ROWS and first.nbytes < _BATCH_BYTES:
                yield from filter(len, first.to_batches())
                return
            result: Any = db.sql(query)
            stream = (
                getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader
            )  # before DuckDB 1.5
            yield from filter(len, stream(max(_BATCH_BYTES * len(first) // first.nbytes, 1)))

    def tuples(self, columns: Sequence[Carried], rows: str) -> Iterator[list[tuple[Any, ...]]]:
        """Rows as the driver takes them."""
        with self.store.cursor() as db:
            db.execute(f"SELECT {', '.join(map(self.store.parameter, columns))} FROM {rows}")
            while found := db.fetchmany(max(_VALUES_AT_ONCE // len(columns), 1)):
                yield found

    def names(self, columns: Sequence[Carried]) -> str:
        return ", ".join(self.store.quote(column.name) for column in columns)

    def run(self, statement: str) -> sa.CursorResult[Any]:
        return run(self.connection, statement)

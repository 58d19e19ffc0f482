"""The workspace table that holds one read, until it has been sifted and judged."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import duckdb
import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.chunk import UNFIT, WORKING, Chunk
from sql_source.core.duck import quote
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.load import evolve
from sql_source.load.stage_writer import StageWriter, definition
from sql_source.load.store import Store


class Stage:
    """Add at least one chunk, then `finish`. After that, `keep` narrows the rows step by step."""

    def __init__(self, store: Store, may_become_table: bool = False) -> None:
        self.store = store
        self.name = ""
        self.columns: tuple[Column, ...] = ()
        self.rows = 0
        self.guessed: set[str] = set()  # columns that a map left all NULL, so that no value gave their type
        self._may_become_table = may_become_table
        self._first: Chunk | None = None
        self._writer: StageWriter | None = None
        self._tables: list[str] = []

    @cached_property
    def db(self) -> duck.Connection:
        return self.store.cursor()

    @property
    def user_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.name not in WORKING)

    def has(self, column: Column) -> bool:
        return any(other.name == column.name for other in self.columns)

    def add(self, chunk: Chunk) -> None:
        self.rows += len(chunk.data)
        if self._first and self._may_become_table:
            self.store.memory.spare()
            self.store.memory.cover(self._first.data)
        self.store.memory.cover(chunk.data)
        if not self.name and self._first is None:
            self._first = chunk  # a read of one chunk needs neither a thread nor the disk
            return
        if first := self._first:
            self._first = None
            self._begin(first, self._may_become_table)
            self.db.execute(f"CREATE TABLE {self.name} {definition(first)}")
            self._write(first)
        self._write(chunk)

    def finish(self) -> None:
        if only := self._first:
            self._first = None
            self._begin(only, False)
            with duck.registered(self.db, only.data) as rows:
                typed = rows if _has_its_types(only) else duck.typed(rows, only.columns)
                self.db.execute(f"CREATE TABLE {self.name} AS FROM {typed}")
            return
        self._flush()
        self.store.memory.restore()
        if (written := duck.count(self.db, self.name)) != self.rows:
            raise DestinationError(f"{self.rows:,} rows were read, but {written:,} were staged. Run again.")

    def adopt(self, relation: str, columns: tuple[Column, ...], rows: int) -> None:
        """In place of `add` and `finish`: the rows are in files, which only `keep` can narrow."""
        self.name, self.columns, self.rows = relation, columns, rows

    @property
    def is_table(self) -> bool:
        return self.name in self._tables

    def table(self, rows: str) -> tuple[str, int]:
        """Store a relation's rows for as long as the stage lives. Returns the table and its row count."""
        self._tables.append(name := self.store.scratch())
        return name, int(duck.scalar(self.db, f"CREATE TABLE {name} AS FROM {rows}"))

    def spare_name(self) -> str:
        self._tables.append(name := self.store.scratch())
        return name

    def keep(self, rows: str) -> None:
        """Make a relation's rows the staged ones."""
        old = self.name
        self.name, self.rows = self.table(rows)
        if old in self._tables:
            self.db.execute(f"DROP TABLE {old}")

    def sort(self, order: Iterable[tuple[str, bool]]) -> None:
        terms = (f"{quote(name)} {'DESC' if descending else 'ASC'} NULLS FIRST" for name, descending in order)
        self.keep(f"(FROM {self.name} ORDER BY {', '.join(terms)})")

    def retype(self, columns: Iterable[Column]) -> None:
        """Widen or add these columns."""
        changed = {column.name: column for column in columns}
        after = (*(changed.pop(column.name, column) for column in self.columns), *changed.values())
        for statement in duck.alterations(self.name, self.columns, after):
            self.db.execute(statement)
        self.columns = after

    def drop_working_columns(self) -> None:
        for name in WORKING.intersection(column.name for column in self.columns):
            self.db.execute(f"ALTER TABLE {self.name} DROP COLUMN {quote(name)}")
        self.columns = self.user_columns

    def close(self) -> None:
        with suppress(duckdb.Error), self.db:
            if self._writer:
                self._writer.abort()
                self.store.memory.restore()
            self.db.execute("; ".join(f"DROP TABLE IF EXISTS {name}" for name in self._tables) or "SELECT 1")

    def _begin(self, chunk: Chunk, may_become_table: bool) -> None:
        self.name, self.columns = self.store.scratch(may_become_table=may_become_table), chunk.columns
        self.guessed = _all_null(chunk)
        self._tables.append(self.name)

    def _write(self, chunk: Chunk) -> None:
        data, columns = chunk.data, chunk.columns
        if self.has(UNFIT) and UNFIT not in columns:
            data, columns = (
                data.append_column(UNFIT.name, pa.nulls(len(data), pa.string())),
                (*columns, UNFIT),
            )
        if not (self._writer and (self._writer.schema, self._writer.columns) == (data.schema, columns)):
            self._flush()
            self._make_room(chunk)
            self._writer = StageWriter(self.store, self.name, self.columns, data.schema, columns)
        self._writer.put(data)
        if not {(c.name, c.type) for c in columns} <= {(c.name, c.type) for c in self.columns}:
            self._flush()  # these values fitted the table's other type, but the next chunk's may not

    def _make_room(self, chunk: Chunk) -> None:
        """A map may give a column a new type, or add one, in any chunk."""
        unknown, present = _all_null(chunk), {column.name for column in self.columns}
        known = [column for column in chunk.columns if column.name not in unknown & present]
        self.retype(column for column in known if column.name in self.guessed)
        self.guessed = (self.guessed | (unknown - present)) - {c.name for c in known if c.name not in unknown}
        with duck.registered(self.db, chunk.data) as rows:
            self.retype(
                evolve.union(self.db, self.columns, lambda: self.name, known, duck.typed(rows, known))
            )

    def _flush(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.finish()


def _has_its_types(chunk: Chunk) -> bool:
    """Then it needs no casts, which take longer to plan than a small table does to copy."""
    wanted = [types.NATIVE.get(column.type) for column in chunk.columns]
    return list(chunk.data.schema.types) == wanted


def _all_null(chunk: Chunk) -> set[str]:
    return {field.name for field in chunk.data.schema if pa.types.is_null(field.type)}

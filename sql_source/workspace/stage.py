"""The workspace table that holds one read, while it is deduplicated, compared and validated."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import duckdb
import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.chunk import AUDITED, CHUNK_BYTES, ROW_GROUP, UNFIT, WORKING, Chunk
from sql_source.core.duck import names, quote
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.core.threads import Abandoned, Channel
from sql_source.workspace import evolve, large_values
from sql_source.workspace.large_values import LargeValues
from sql_source.workspace.workspace import Workspace

# Up to these limits, chunks with the same columns are joined and written by one statement.
_SMALL_BYTES, _SMALL_CHUNKS = 4 * 2**20, 64

_MOST_BYTES = 4 * CHUNK_BYTES  # of a row group that is being gathered
_SAMPLE_ROWS = 2048


class Stage:
    """Add at least one chunk, then `finish`. After that, `keep` narrows the rows step by step."""

    def __init__(self, workspace: Workspace, may_become_table: bool = False) -> None:
        self.workspace = workspace
        self.name = ""
        self.columns: tuple[Column, ...] = ()
        self.rows = 0
        self.guessed: set[str] = set()  # columns that a map left all NULL, so that no value gave their type
        self._may_become_table = may_become_table
        self._publishable: str | None = None  # the table that was created where a rename can publish it
        self._buffer: list[Chunk] = []  # the first chunks, until there are too many for one statement
        self._buffered_bytes = 0
        self._writer: _StreamingInsert | None = None
        self._tables: list[str] = []
        self.large = LargeValues()
        self._digests: dict[tuple[str, ...], str] = {}

    @cached_property
    def db(self) -> duck.Connection:
        return self.workspace.cursor()

    @property
    def user_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.name not in WORKING)

    @property
    def found_by_cursor(self) -> str:
        """The rows that the cursor read, of a stage that has `AUDITED`."""
        return f"(FROM {self.name} WHERE {quote(AUDITED.name)} = 0)"

    @property
    def found_by_audit(self) -> str:
        """The other rows, which only the audit read."""
        return f"(FROM {self.name} WHERE {quote(AUDITED.name)} = 1)"

    def has(self, column: Column) -> bool:
        return any(other.name == column.name for other in self.columns)

    def add(self, chunk: Chunk) -> None:
        self.rows += len(chunk.data)
        if not self.name and self._fits_buffer(chunk):  # a small read needs neither a thread nor the disk
            self.workspace.memory.cover(chunk.data)
            self._buffer.append(chunk)
            self._buffered_bytes += chunk.data.nbytes
            return
        if self._buffer:
            self._start_streaming(self._take_buffer())
        self.workspace.memory.cover(chunk.data)
        self._write(chunk)

    def finish(self) -> None:
        if self._buffer:
            whole = self._take_buffer()
            self._begin(whole, may_become_table=False)
            with duck.registered(self.db, whole.data) as rows:
                typed = rows if _has_its_types(whole) else duck.typed(rows, whole.columns)
                self.db.execute(f"CREATE TABLE {self.name} AS FROM {typed}")
            return
        self._flush()
        self.workspace.memory.restore()
        if (written := duck.count(self.db, self.name)) != self.rows:
            raise DestinationError(f"{self.rows:,} rows were read, but {written:,} were staged. Run again.")

    @property
    def is_table(self) -> bool:
        return self.name in self._tables

    @property
    def is_large(self) -> bool:
        """Whether it has more large values than one vector should hold."""
        return bool(self.large.columns) and self.rows > self.large.rows_at_once

    @property
    def can_become_table(self) -> bool:
        """Whether a DuckDB destination can publish the staged rows by renaming their table."""
        return self.name == self._publishable

    def table(self, rows: str) -> tuple[str, int]:
        """Materialize a relation until the stage is closed. Returns the table and its row count."""
        name = self.spare_name()
        return name, int(duck.scalar(self.db, f"CREATE TABLE {name} AS FROM {rows}"))

    def spare_name(self) -> str:
        """An unused table name. A table of that name is dropped with the stage."""
        self._tables.append(name := self.workspace.scratch())
        return name

    def keep(self, rows: str) -> None:
        """Replace the staged rows with those of a relation, which may read the stage."""
        old = self.name
        if self.is_large and not self._digests:
            self.workspace.memory.cover_full_vectors()
        self.name, self.rows = self.table(rows)
        if old in self._tables:
            self.db.execute(f"DROP TABLE {old}")
            self._tables.remove(old)

    @contextmanager
    def as_digests(self, columns: Sequence[Column]) -> Iterator[None]:
        """Have digests in these columns for a block. The rows that `keep` drops in it are then deleted."""
        whole, parts = self.name, large_values.slices(self.db, self.name, self.large.rows_at_once)
        self.name = self.digests([f'(SELECT *, rowid AS "#row" FROM {part})' for part in parts], columns)
        yield
        self.db.execute(f'DELETE FROM {whole} WHERE rowid NOT IN (SELECT "#row" FROM {self.name})')
        self.name, self._digests = whole, {}

    def digests(self, parts: Sequence[str], columns: Sequence[Column]) -> str:
        """A table of the rows of these relations, with digests in these columns."""
        if tuple(parts) not in self._digests:
            first, *others = (large_values.digested(part, columns) for part in parts)
            self._digests[tuple(parts)] = table = self.table(first)[0]
            for part in others:
                self.db.execute(f"INSERT INTO {table} FROM {part}")
        return self._digests[tuple(parts)]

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

    def convert(self, values: Mapping[Column, str]) -> None:
        """Give columns other types, with SQL for their values."""
        replaced = ", ".join(f"({value})::{c.type} AS {quote(c.name)}" for c, value in values.items())
        self.keep(f"(SELECT * REPLACE ({replaced}) FROM {self.name})")
        changed = {column.name: column for column in values}
        self.columns = tuple(changed.get(column.name, column) for column in self.columns)

    def add_for_publishing(self, values: Mapping[Column, str]) -> None:
        """Add columns, with SQL for their values, to the table alone. `columns` stays as it is."""
        for column, value in values.items():
            alter, name = f"ALTER TABLE {self.name}", quote(column.name)
            self.db.execute(f"{alter} ADD {name} {column.type} DEFAULT {value}")
            self.db.execute(f"{alter} ALTER {name} DROP DEFAULT")

    def drop_columns(self, *columns: Column) -> None:
        for name in (column.name for column in columns if self.has(column)):
            self.db.execute(f"ALTER TABLE {self.name} DROP COLUMN {quote(name)}")
            self.columns = tuple(column for column in self.columns if column.name != name)

    def close(self) -> None:
        if "db" not in vars(self):  # it was never used
            return
        with suppress(duckdb.Error), self.db:
            if self._writer:
                self._writer.abort()
                self.workspace.memory.restore()
            self.db.execute("; ".join(f"DROP TABLE IF EXISTS {name}" for name in self._tables) or "SELECT 1")

    def _fits_buffer(self, chunk: Chunk) -> bool:
        if not self._buffer:
            return True
        first = self._buffer[0]
        return (
            len(self._buffer) < _SMALL_CHUNKS
            and self._buffered_bytes + chunk.data.nbytes <= _SMALL_BYTES
            and (chunk.columns, chunk.data.schema) == (first.columns, first.data.schema)
        )

    def _take_buffer(self) -> Chunk:
        (first, *others), self._buffer = self._buffer, []
        if not others:
            return first
        return replace(first, data=pa.concat_tables(chunk.data for chunk in (first, *others)))

    def _start_streaming(self, first: Chunk) -> None:
        columns = duck.definition(first.columns)
        self._begin(first, self._may_become_table)
        if self._may_become_table:
            self._publishable = self.name
            self.workspace.memory.reduce()
            self.workspace.memory.cover(first.data)
            if self.workspace.allows_named_compression():
                columns = _compressed_definition(first)
        self.db.execute(f"CREATE TABLE {self.name} {columns}")
        self._write(first)

    def _begin(self, chunk: Chunk, may_become_table: bool) -> None:
        self.name, self.columns = self.workspace.scratch(may_become_table=may_become_table), chunk.columns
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
            self._writer = _StreamingInsert(self.workspace, self.name, self.columns, data.schema, columns)
        self._writer.put(data)
        if not {(c.name, c.type) for c in columns} <= {(c.name, c.type) for c in self.columns}:
            self._flush()  # these values fitted the table's other type, but the next chunk's may not
        if self.large.fill_row_group(data):
            self._flush()
            self.workspace.end_row_group(self.name)

    def _make_room(self, chunk: Chunk) -> None:
        """Widen the table for a chunk: a map may change a column's type, or add a column, at any time."""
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
    """Whether the chunk needs no casts. They take longer to plan than a small table takes to copy."""
    wanted = [types.NATIVE.get(column.type) for column in chunk.columns]
    return list(chunk.data.schema.types) == wanted


def _all_null(chunk: Chunk) -> set[str]:
    return {field.name for field in chunk.data.schema if pa.types.is_null(field.type)}


def _compressed_definition(chunk: Chunk) -> str:
    """The column definitions of a table for chunks like this one, with a compression for text columns."""
    columns = (f"{quote(c.name)} {c.type}{_compression(c, chunk.data[c.name])}" for c in chunk.columns)
    return f"({', '.join(columns)})"


def _compression(column: Column, values: pa.ChunkedArray) -> str:
    """Choose a text column's compression from a sample. DuckDB would try each method on every row."""
    if column.type not in ("VARCHAR", "JSON") or values.type != pa.string() or len(values) < _SAMPLE_ROWS:
        return ""
    sample = values.slice(0, _SAMPLE_ROWS).drop_null()
    distinct = len(sample.unique())
    if distinct < len(sample) / 10:
        return " USING COMPRESSION dictionary"
    return " USING COMPRESSION fsst" if distinct > _SAMPLE_ROWS / 2 else ""


class _StreamingInsert:
    """Streams chunks into one INSERT in a thread, which takes half the time of an INSERT for each chunk."""

    def __init__(
        self,
        workspace: Workspace,
        table: str,
        table_columns: Sequence[Column],
        schema: pa.Schema,
        columns: tuple[Column, ...],
    ) -> None:
        """`schema` and `columns` describe the chunks, which are cast to the types of `table_columns`."""
        self.schema, self.columns = schema, columns
        self._chunks: Channel[pa.Table] = Channel()
        self._error: BaseException | None = None
        target = [column for column in table_columns if column.name in schema.names]
        self._thread = threading.Thread(target=self._insert, args=(workspace, table, target), daemon=True)
        self._thread.start()

    def put(self, data: pa.Table) -> None:
        try:
            self._chunks.put(data)
        except Abandoned:
            self.finish()

    def finish(self) -> None:
        self._chunks.end()
        self._thread.join()
        if self._error:
            raise self._error

    def abort(self) -> None:
        self._chunks.end(Abandoned())
        self._thread.join()

    def _insert(self, workspace: Workspace, table: str, target: list[Column]) -> None:
        try:
            stream = pa.RecordBatchReader.from_batches(self.schema, _row_groups(self._chunks.items()))
            with workspace.cursor() as db, duck.registered(db, stream.__arrow_c_stream__()) as rows:
                select = evolve.reshaped(duck.typed(rows, self.columns), self.columns, target)
                db.execute(f"INSERT INTO {table} ({names(c.name for c in target)}) FROM {select}")
        except BaseException as error:
            self._error = error
        finally:
            self._chunks.abandon()


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
    """Regroup tables into full row groups, which DuckDB compresses at once. It would copy smaller ones."""
    waiting = None
    for table in tables:
        waiting = table if waiting is None else pa.concat_tables([waiting, table])
        while len(waiting) >= ROW_GROUP or waiting.nbytes >= _MOST_BYTES:
            group = waiting.slice(0, ROW_GROUP).combine_chunks().to_batches()
            # The group's chunks are freed before DuckDB works on their copy.
            waiting = pa.Table.from_batches(waiting[ROW_GROUP:].to_batches(), waiting.schema)
            while group:
                yield group.pop(0)
    if waiting is not None:
        yield from waiting.combine_chunks().to_batches()

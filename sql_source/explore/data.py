"""Bring any data that we accept within DuckDB's reach: lent if it is in memory, else streamed in."""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
import uuid
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from sql_source.checks import Subject
from sql_source.core import duck, naming
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.explore import frames
from sql_source.explore.assets.base import Asset
from sql_source.explore.assets.batch import Batch
from sql_source.explore.resources import ResourceRows
from sql_source.explore.sql_rows import SqlRows
from sql_source.extract.files import NO_VALUES, FileSet, guessed
from sql_source.extract.sizing import TooNarrow
from sql_source.flow.resource import Resource

log = logging.getLogger("sql_source")

_MEMORY = "2GB"  # for streamed rows. The rest of them wait on disk
_SMALL = 100_000  # rows


class Stream(Protocol):
    """Rows that are not in memory."""

    @property
    def schema(self) -> TableSchema:
        """The columns. Reading one may show that it needs a wider type."""

    def chunks(self, columns: Sequence[str], limit: int | None) -> Generator[Chunk, None, None]:
        """The rows, or at least the first `limit` of them. After `TooNarrow`, call it again."""


@dataclass(frozen=True)
class Relation:
    """Rows in the table `data`, on a connection of their own."""

    db: duck.Connection
    schema: TableSchema  # every column, read or not
    columns: list[str]  # those that were read
    rows: int
    lent: pa.Table | None = None  # the rows, if DuckDB reads them where they are

    def subject(self, **options: Any) -> Subject:
        narrow = None if self.lent is None else self.lend
        rows = Subject(self.db, self.schema, "data", new_rows=self.rows, read_only=True, narrow=narrow)
        is_whole = len(self.columns) == len(self.schema.columns)
        return replace(rows, columns=None if is_whole else self.columns, **options)

    def lend(self, columns: list[str]) -> str:
        """A relation with only these columns, until the next call."""
        assert self.lent is not None
        self.db.register("some_columns", self.lent.select(columns))
        return "some_columns"

    def only(self, db: duck.Connection, columns: tuple[Column, ...]) -> Relation:
        """Some of the columns, on another connection to the same database."""
        schema = TableSchema(self.schema.name, columns)
        if (lent := self.lent) is not None:
            db.register("data", lent := lent.select(schema.names))
        return Relation(db, schema, schema.names, self.rows, lent)

    def to_arrow(self) -> pa.Table:
        return duck.to_arrow(self.db, "FROM data")


def to_relation(data: Any, columns: Iterable[str] | None = None, limit: int | None = None) -> Relation:
    """Read a table, frame, file, resource, asset or batch: these columns, and the first `limit` rows."""
    source = opened(data)
    schema = schema_of(source)
    if isinstance(source, pa.Table):
        return _lent(source[:limit], distinct_names(schema))
    wanted = set(schema.names if columns is None else columns)
    names = [name for name in schema.names if name in wanted]
    while True:
        with suppress(TooNarrow), closing(source.chunks(names, limit)) as chunks:
            return _copied(chunks, schema, names, limit)


def opened(data: Any) -> pa.Table | Stream:
    """The data in one of two forms, with no rows read that need not be."""
    if isinstance(data, Batch | Asset):
        # A copy, so that the files it fetches are let go with the caller, and not kept by the batch.
        return replace(rows) if isinstance(rows := data.rows, FileSet) else opened(rows)
    if isinstance(data, Resource):
        return ResourceRows(data)
    if isinstance(data, str | os.PathLike):
        return FileSet.at(data)
    if frames.library_of(data) == "pyspark":
        return frames.SparkFrame(data)
    if isinstance(data, FileSet | ResourceRows | SqlRows | frames.SparkFrame):
        return data
    if not (table := frames.to_arrow(data)).num_columns:
        raise ConfigError("The data has no columns.")
    return table


def schema_of(source: pa.Table | Stream) -> TableSchema:
    if not isinstance(source, pa.Table):
        return source.schema
    with duck.calculator() as db:
        found = db.from_arrow(source.schema.empty_table()).types
    columns = [
        # DuckDB 1.x takes a column of nothing but nulls for integers.
        Column(field.name, NO_VALUES if pa.types.is_null(field.type) else str(type_))
        for field, type_ in zip(source.schema, found, strict=True)
    ]
    return TableSchema("data", tuple(columns))


def distinct_names(schema: TableSchema) -> TableSchema:
    """DuckDB cannot tell `Qty` from `qty`, so one gets a suffix. Checks still find it by its own name."""
    names = naming.assign(schema.names, str, {})
    columns = [
        c if names[c.name] == c.name else replace(c, name=names[c.name], source_name=c.name)
        for c in schema.columns
    ]
    return TableSchema(schema.name, tuple(columns), tuple(names[name] for name in schema.key))


def _lent(data: pa.Table, schema: TableSchema) -> Relation:
    # Starting a database takes longer than checking a small table, which one thread reads anyway.
    db = duck.calculator() if len(data) < _SMALL else duck.connect()
    data = data.rename_columns(schema.names)
    db.register("data", data)
    return Relation(db, schema, schema.names, len(data), data)


def _copied(chunks: Iterable[Chunk], schema: TableSchema, names: list[str], limit: int | None) -> Relation:
    spill = Path(tempfile.gettempdir(), f"sql_source_{uuid.uuid4().hex}")  # DuckDB makes and removes it
    db = duck.connect(memory_limit=_MEMORY, temp_directory=str(spill))
    stored, rows, unfit = None, 0, 0
    for chunk in chunks:
        stored = stored or _created(db, schema, names, chunk.columns)
        data = chunk.data if limit is None else chunk.data[: limit - rows]
        # A map may leave a column out of some rows.
        present = dict(zip(data.column_names, data.columns, strict=True))
        arrays = [present[name] if name in present else pa.nulls(len(data)) for name in names]
        with duck.registered(db, pa.table(arrays, stored.columns)) as lent:
            db.execute(f"INSERT INTO data FROM {lent}")
        if UNFIT.name in present:
            unfit += len(data) - data[UNFIT.name].null_count
        if (rows := rows + len(data)) == limit:
            break
    if unfit:
        message = f"{schema.name} has values that do not fit their column's type, in {unfit:,} of its rows."
        log.warning("%s They count as missing. A pipeline's load lists them.", message)
    return replace(stored or _created(db, schema, names, ()), rows=rows)


def _created(db: duck.Connection, schema: TableSchema, names: list[str], read: Iterable[Column]) -> Relation:
    """An empty table for the named columns, in the types that the read gave them."""
    found, wanted = {column.name: column for column in read}, set(names)
    is_read = [name in wanted for name in schema.names]
    schema = distinct_names(replace(schema, columns=tuple(found.get(c.name, c) for c in schema.columns)))
    columns = list(itertools.compress(guessed(schema).columns, is_read))
    db.execute(f"CREATE TABLE data {duck.definition(columns)}")
    return Relation(db, schema, [column.name for column in columns], 0)

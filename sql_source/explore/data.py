"""Make data queryable in DuckDB. A table in memory is read in place, and any other source is staged."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from sql_source.checks import NewRows, Target
from sql_source.core import duck, naming
from sql_source.core.chunk import ORIGIN, UNFIT, Chunk
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column, TableSchema
from sql_source.explore import frames
from sql_source.explore.sql_rows import SqlRows, without_unsized
from sql_source.sources.column_names import ColumnNames
from sql_source.sources.files import NO_VALUES, FileSet
from sql_source.sources.hints import Hints
from sql_source.sources.resource import Resource
from sql_source.sources.source import ReadAgain, ScanOptions, TableSource
from sql_source.workspace.stage import Stage
from sql_source.workspace.workspace import Workspace

log = logging.getLogger("sql_source")

_MEMORY = "2GB"  # for staged rows. The rest of them spill to disk
_SMALL = 100_000  # rows


@dataclass(frozen=True)
class LocalTable:
    """Rows that DuckDB can query, on a connection of their own."""

    db: duck.Connection
    name: str
    schema: TableSchema  # every column, read or not
    columns: list[str]  # those that were read
    rows: int
    arrow: pa.Table | None = None  # the rows, if DuckDB reads them in place
    stage: Stage | None = None  # the rows, if they were copied

    def target(self) -> Target:
        rows = NewRows(
            self.name,
            self.rows,
            has_unfit=self.stage is not None and self.stage.has(UNFIT),
            columns=None if len(self.columns) == len(self.schema.columns) else self.columns,
            narrow=None if self.arrow is None else self._register_columns,
        )
        return Target(self.db, self.schema, rows)

    def only(self, db: duck.Connection, columns: tuple[Column, ...]) -> LocalTable:
        """Some of the columns, on another connection to the same database."""
        schema = TableSchema(self.schema.name, columns)
        if (arrow := self.arrow) is not None:
            db.register(self.name, arrow := arrow.select(schema.names))
        return replace(self, db=db, schema=schema, columns=schema.names, arrow=arrow)

    def to_arrow(self, limit: int | None = None) -> pa.Table:
        query = f"SELECT {duck.names(self.columns)} FROM {self.name} LIMIT {duck.literal(limit)}"
        return duck.to_arrow(self.db, query)

    def _register_columns(self, columns: list[str]) -> str:
        """A relation with only these columns, valid until the next call."""
        assert self.arrow is not None
        self.db.register("some_columns", self.arrow.select(columns))
        return "some_columns"


class DataReader:
    """Reads a table, a DataFrame, a file, a resource or any `TableSource`, as a first load would.

    No row is fetched until it is needed. Maps run once, and stop after `limit` rows.
    """

    def __init__(self, data: Any, limit: int | None = None) -> None:
        self._limit, self._hints = limit, Hints()
        self._name: str | None = None
        self._closes_source = isinstance(data, Resource)  # an asset keeps its connections for the next batch
        if isinstance(data, Resource):
            self._name, self._hints = data.name, data.hints.configured(self._config, data.source.origin.table)
        elif isinstance(data, SqlRows):  # naming the columns allows a login that may read only some
            self._hints = Hints(included_columns=data.schema.names)
        self.source = _to_source(data)

    @cached_property
    def schema(self) -> TableSchema:
        """The columns. With maps this costs a whole read, since any row may add a column."""
        if isinstance(self.source, pa.Table):
            return _arrow_schema(self.source)
        return self._mapped.schema if self._hints.steps else self._source_schema

    @property
    def is_read_whole(self) -> bool:
        """Whether `read` gives every column, whichever are asked for."""
        return isinstance(self.source, pa.Table) or bool(self._hints.steps)

    def read(self, columns: Iterable[str] | None = None) -> LocalTable:
        """At least these columns, by default all."""
        return self._mapped if self._hints.steps else self._read(columns, self._limit)

    def head(self, rows: int | None) -> pa.Table:
        return (self._mapped if self._hints.steps else self._read(None, rows)).to_arrow(rows)

    def _read(self, columns: Iterable[str] | None, limit: int | None) -> LocalTable:
        schema = _with_distinct_names(self.schema)
        if isinstance(self.source, pa.Table):
            return _registered(self.source[:limit], schema)
        names = dict(zip(self.schema.names, schema.names, strict=True))
        wanted = set(names if columns is None else columns)
        hints = self._hints.updated(
            included_columns=[name for name in names if name in wanted],
            limit=limit if self._hints.limit is None else None,
        )
        stage = self._stage(hints, names, limit)
        staged = {column.name: column for column in _staged_columns(stage)}
        # Reading may settle or widen a type. A column that the source knows to be empty stays untyped.
        typed = tuple(c if c.type == NO_VALUES else staged.get(c.name, c) for c in schema.columns)
        return LocalTable(
            stage.db, stage.name, replace(schema, columns=typed), list(staged), stage.rows, stage=stage
        )

    @cached_property
    def _config(self) -> Config:
        return Config()

    @cached_property
    def _mapped(self) -> LocalTable:
        source, stage = self._source_schema, self._stage(self._hints, {}, self._limit)
        columns = _staged_columns(stage)
        names = {column.source_name: column.name for column in columns}
        key = tuple(names[name] for name in source.key) if set(source.key) <= names.keys() else ()
        schema = TableSchema(source.name, columns, key)
        return LocalTable(stage.db, stage.name, schema, schema.names, stage.rows, stage=stage)

    @cached_property
    def _source_schema(self) -> TableSchema:
        """The chosen columns, before maps."""
        hints = self._hints
        with self._session() as source:
            changes = source.changes(ScanOptions(hints, self._config))
        # The source reads a cursor's column even when the user leaves it out.
        wanted = {name.casefold() for name in hints.included_columns or changes.schema.names}
        wanted -= {name.casefold() for name in hints.excluded_columns or ()}
        cursor = changes.schema.column(hints.incremental.cursor_path).name if hints.incremental else None
        columns = tuple(
            column
            for column in without_unsized(changes.schema).columns
            if column.name != cursor or column.name.casefold() in wanted
        )
        key = changes.plan.key if set(changes.plan.key) <= {column.name for column in columns} else ()
        return TableSchema(self._name or changes.schema.name, columns, key)

    def _session(self) -> closing[TableSource] | nullcontext[TableSource]:
        return closing(self.source) if self._closes_source else nullcontext(self.source)

    def _stage(self, hints: Hints, names: dict[str, str], limit: int | None) -> Stage:
        """Copy the source's rows to a new workspace, which is closed when the stage is freed."""
        with self._session() as source:
            while True:
                stage = Stage(workspace := Workspace(self._config))
                close = weakref.finalize(stage, workspace.close)
                workspace.db.execute(f"SET memory_limit = '{_MEMORY}'")
                try:
                    with closing(source.changes(ScanOptions(hints, self._config)).chunks) as chunks:
                        unfit = _fill(stage, map(ColumnNames(str, names).renamed, chunks), limit)
                    break
                except BaseException as error:
                    stage.close()
                    close()
                    if not isinstance(error, ReadAgain):
                        raise
        if unfit:
            log.warning(
                "%s has values that do not fit their column's type, in %s of its rows. "
                "Checks on such a column count them as unexpected. A pipeline's load lists them.",
                self._source_schema.name,
                f"{unfit:,}",
            )
        return stage


def _to_source(data: Any) -> pa.Table | TableSource:
    if isinstance(data, Resource):
        return data.source
    if isinstance(data, FileSet):
        return replace(data)  # a copy, so that its downloads are freed with the reader and not with the batch
    if isinstance(data, TableSource):
        return data
    if isinstance(data, str | os.PathLike):
        return FileSet.at(data)
    if frames.library_of(data) == "pyspark":
        return frames.SparkSource(data)
    if not (table := frames.to_arrow(data)).num_columns:
        raise ConfigError("The data has no columns.")
    return table


def _fill(stage: Stage, chunks: Iterable[Chunk], limit: int | None) -> int:
    """Stage the first `limit` rows. Returns how many of them have an unfit value."""
    unfit = 0
    for chunk in chunks:
        data = chunk.data if limit is None else chunk.data[: limit - stage.rows]
        stage.add(replace(chunk, data=data))
        if UNFIT in chunk.columns:
            unfit += len(data) - data[UNFIT.name].null_count
        if stage.rows == limit:
            break
    stage.finish()
    stage.drop_columns(ORIGIN)
    return unfit


def _staged_columns(stage: Stage) -> tuple[Column, ...]:
    return tuple(replace(c, type=NO_VALUES) if c.name in stage.guessed else c for c in stage.user_columns)


def _arrow_schema(table: pa.Table) -> TableSchema:
    with duck.calculator() as db:
        found = db.from_arrow(table.schema.empty_table()).types
    columns = [
        # DuckDB 1.x takes a column of nothing but nulls for integers.
        Column(field.name, NO_VALUES if pa.types.is_null(field.type) else str(type_))
        for field, type_ in zip(table.schema, found, strict=True)
    ]
    return TableSchema("data", tuple(columns))


def _with_distinct_names(schema: TableSchema) -> TableSchema:
    """DuckDB cannot tell `Qty` from `qty`, so one gets a suffix. Checks still find it by its own name."""
    names = naming.assign(schema.names, str, {})
    columns = [
        c if names[c.name] == c.name else replace(c, name=names[c.name], source_name=c.name)
        for c in schema.columns
    ]
    return TableSchema(schema.name, tuple(columns), tuple(names[name] for name in schema.key))


def _registered(data: pa.Table, schema: TableSchema) -> LocalTable:
    """Let DuckDB read an Arrow table without copying it."""
    # Starting a database takes longer than checking a small table, which one thread reads anyway.
    db = duck.calculator() if len(data) < _SMALL else duck.connect()
    data = data.rename_columns(schema.names)
    db.register("data", data)
    return LocalTable(db, "data", schema, schema.names, len(data), arrow=data)

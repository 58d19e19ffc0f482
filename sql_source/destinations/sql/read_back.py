"""Copy a SQL destination's rows into the workspace."""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import storage_types
from sql_source.destinations.sql.catalog import StoredTable
from sql_source.destinations.sql.dataset import SqlDataset
from sql_source.destinations.storage_types import StoredColumn
from sql_source.destinations.store import RowSet
from sql_source.sources.sql.reader import Reader
from sql_source.sources.sql.selection import Expression, Selection
from sql_source.sources.values.type_inference import TooNarrow
from sql_source.workspace import evolve, sets
from sql_source.workspace.stage import Stage

_VALUES_A_QUERY = 2000  # SQL Server takes 2,100 parameters
_MOST_LOOKUPS = 200_000  # past this, reading the whole table is likely to be quicker
_QUERY = Column("#query", "BIGINT")  # the number of the query that found a row
# The types that every database compares as DuckDB does, or more loosely.
_SEARCHABLE = {*types.INTEGERS, *types.MOMENTS, "DECIMAL", "VARCHAR", "UUID", "BLOB"}


@contextmanager
def copied(
    store: SqlDataset,
    table: StoredTable,
    matching: RowSet | None = None,
    columns: Collection[str] | None = None,
    limit: int | None = None,
) -> Iterator[str]:
    """A relation of a table's rows, or at least of those equal to one of `matching`, until the block ends.

    With `columns`, the others are NULL.
    """
    wanted = {name.casefold() for name in columns or ()}
    read = [c for c in table.columns if columns is None or c.name.casefold() in wanted]
    part = StoredTable(table.name, tuple(read or table.columns[:1]))
    keys = [column for column in table.pick(matching.columns if matching else ()) if _is_searchable(column)]
    with closing(Stage(store)) as stage:
        whole = selection(store, part)
        queries = [whole if limit is None else whole.first(limit)]
        if matching and keys:
            sought, count = stage.table(_numbered(store, keys, matching.relation))
            queries = queries if count > _MOST_LOOKUPS else _lookups(store, stage.db, whole, keys, sought)
        _fill(stage, store, whole, queries)
        rows = stage.name
        if len(queries) > 1:  # a query may also find the rows of another
            rows = sets.among(rows, sought, [*(column.name for column in keys), _QUERY.name])
        rows = storage_types.decoded(rows, part.columns)
        yield rows if part == table else evolve.reshaped(rows, part.schema.columns, table.schema.columns)


def is_empty(store: SqlDataset, table: StoredTable) -> bool:
    whole = selection(store, StoredTable(table.name, table.columns[:1]))
    try:
        return not list(_chunks(store, whole, [whole.first(1)]))
    except TooNarrow:
        return False


def selection(store: SqlDataset, table: StoredTable) -> Selection:
    """A query for all of a table, in its storage types."""
    source = sa.Table(
        table.name,
        sa.MetaData(schema=store.schema, quote_schema=True),
        *(sa.Column(c.name, store.sql_type(c.storage_type), quote=True) for c in table.columns),
        quote=True,
        info={"is_plain": True, "is_table": True},  # and not a view
    )
    columns = tuple(Column(c.name, c.storage_type, "", c.foreign_type or "") for c in table.columns)
    return Selection(source, TableSchema(table.name, columns))


def _fill(stage: Stage, store: SqlDataset, whole: Selection, queries: Sequence[Selection]) -> None:
    try:
        with closing(_chunks(store, whole, queries)) as chunks:
            for chunk in chunks:
                stage.add(chunk)
    except TooNarrow:
        raise DestinationError(
            f"{whole.schema.name} in {store.location} holds a value that does not fit its column's type. "
            "Correct the value, or load the table anew with refresh='drop_data'."
        ) from None
    if not stage.rows:
        columns = (*whole.schema.columns, _QUERY)
        stage.add(Chunk.empty(columns))
    stage.finish()


def _chunks(
    store: SqlDataset, whole: Selection, queries: Sequence[Selection]
) -> Generator[Chunk, None, None]:
    """Run the queries in one transaction. If there are several, each row gets its query's number."""
    reader = Reader(store.server)
    with store.reading(whole, is_single=len(queries) == 1) as connection:
        for number, query in enumerate(queries):
            with closing(reader.chunks_on(connection, query)) as chunks:
                for chunk in chunks:
                    if UNFIT in chunk.columns:
                        raise TooNarrow
                    if len(chunk.data):
                        numbers = np.full(len(chunk.data), number, np.int64)
                        yield chunk.numbered(_QUERY, numbers) if len(queries) > 1 else chunk


def _numbered(store: SqlDataset, keys: Sequence[StoredColumn], rows: str) -> str:
    """The rows' distinct keys, each with the number of the query that will look it up."""
    order, step = duck.names(column.name for column in keys), max(_VALUES_A_QUERY // len(keys), 1)
    number = f"(row_number() OVER (ORDER BY {order}) - 1) // {step} AS {duck.quote(_QUERY.name)}"
    return f"(SELECT *, {number} FROM {store.capabilities.distinct(keys, rows)})"


def _lookups(
    store: SqlDataset, db: duck.Connection, whole: Selection, keys: Sequence[StoredColumn], sought: str
) -> list[Selection]:
    """The queries, in the order of their numbers."""
    lists = ", ".join(f"list({store.parameter(column)})" for column in keys)
    number, columns = duck.quote(_QUERY.name), [whole.column(column.name) for column in keys]
    found = duck.rows(db, f"SELECT {lists} FROM {sought} GROUP BY {number} ORDER BY {number}")
    return [whole.where(*map(_one_of, columns, map(set, values))) for values in found]


def _one_of(column: Expression, values: set[Any]) -> Expression:
    if values == {None}:
        return column.is_(None)
    listed = column.in_(sa.bindparam(None, list(values - {None}), column.type, expanding=True))
    return listed | column.is_(None) if None in values else listed


def _is_searchable(column: StoredColumn) -> bool:
    has_one_form = column.type != "INTERVAL" and not column.is_only_read_as_text
    return storage_types.family(column.storage_type) in _SEARCHABLE and has_one_form

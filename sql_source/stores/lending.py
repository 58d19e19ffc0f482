"""Copy a SQL destination's rows into the workspace."""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Expression, Selection
from sql_source.extract.sizing import TooNarrow
from sql_source.load import evolve, sets
from sql_source.load.stage import Stage
from sql_source.load.store import Rows
from sql_source.stores import carriers
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable

if TYPE_CHECKING:
    from sql_source.stores.sql_store import SqlStore

_VALUES_A_QUERY = 2000  # SQL Server takes 2,100 parameters
_MOST_LOOKUPS = 200_000  # past this, reading the whole table is likely to be quicker
_QUERY = Column("#query", "BIGINT")  # the number of the query that found a row
# Those that every database compares as DuckDB does, or more loosely.
_SEARCHABLE = {*types.INTEGERS, *types.MOMENTS, "DECIMAL", "VARCHAR", "UUID", "BLOB"}


@contextmanager
def lent(
    store: SqlStore,
    table: StoredTable,
    matching: Rows | None = None,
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
        rows = carriers.decoded(rows, part.columns)
        yield rows if part == table else evolve.reshaped(rows, part.schema.columns, table.schema.columns)


def selection(store: SqlStore, table: StoredTable) -> Selection:
    """All of a table, in its carriers."""
    source = sa.Table(
        table.name,
        sa.MetaData(schema=store.schema, quote_schema=True),
        *(sa.Column(c.name, store.sql_type(c.carrier), quote=True) for c in table.columns),
        quote=True,
    )
    columns = tuple(Column(c.name, c.carrier, "", c.foreign_type or "") for c in table.columns)
    return Selection(source, TableSchema(table.name, columns))


def _fill(stage: Stage, store: SqlStore, whole: Selection, queries: Sequence[Selection]) -> None:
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
        stage.add(Chunk(empty(columns), columns, 0))
    stage.finish()


def _chunks(store: SqlStore, whole: Selection, queries: Sequence[Selection]) -> Generator[Chunk, None, None]:
    """From one snapshot. With several queries, each row has the number of its own."""
    reader = Reader(store.server)
    with store.server.connect(f"read {whole.schema.name}") as connection:
        for number, query in enumerate(queries):
            with closing(reader.chunks_on(connection, query)) as chunks:
                for chunk in chunks:
                    if UNFIT in chunk.columns:
                        raise TooNarrow
                    if len(chunk.data):
                        numbers = np.full(len(chunk.data), number, np.int64)
                        yield chunk.numbered(_QUERY, numbers) if len(queries) > 1 else chunk


def _numbered(store: SqlStore, keys: Sequence[Carried], rows: str) -> str:
    """The rows' different keys, each with the number of the query that is to seek it."""
    order, step = duck.names(column.name for column in keys), max(_VALUES_A_QUERY // len(keys), 1)
    number = f"(row_number() OVER (ORDER BY {order}) - 1) // {step} AS {duck.quote(_QUERY.name)}"
    return f"(SELECT *, {number} FROM {store.capacity.distinct(keys, rows)})"


def _lookups(
    store: SqlStore, db: duck.Connection, whole: Selection, keys: Sequence[Carried], sought: str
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


def _is_searchable(column: Carried) -> bool:
    has_one_spelling = column.type != "INTERVAL" and not column.is_only_read_as_text
    return carriers.family(column.carrier) in _SEARCHABLE and has_one_spelling

"""Move rows between a SQL destination and the workspace."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.chunk import CHUNK_BYTES, POSITION, UNFIT, Chunk
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Expression, Selection, raw
from sql_source.extract.sizing import TooNarrow
from sql_source.load.stage import Stage
from sql_source.load.store import Rows
from sql_source.stores import carriers
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable

if TYPE_CHECKING:
    from sql_source.stores.sql_store import SqlStore

UNTYPED = raw(sa.null()).type

_VALUES_A_QUERY = 2000  # SQL Server takes 2,100 parameters
_MOST_LOOKUPS = 200_000  # past this, reading the whole table is likely to be quicker
_FIRST_ROWS, _BATCH_BYTES = 1000, CHUNK_BYTES // 2
# Those that every database compares as DuckDB does, or more loosely.
_SEARCHABLE = {*types.INTEGERS, *types.MOMENTS, "DECIMAL", "VARCHAR", "UUID", "BLOB"}


def lend(store: SqlStore, table: StoredTable, matching: Rows | None = None) -> str:
    """Copy a table into the workspace: all of it, or at least the rows equal to one of `matching`."""
    stage = Stage(store)
    try:
        with closing(_chunks(store, table, matching)) as chunks:
            for chunk in chunks:
                stage.add(chunk)
        stage.finish()
    except TooNarrow:
        stage.close()
        raise DestinationError(
            f"{table.name} in {store.location} holds a value that does not fit its column's type. "
            "Correct the value, or load the table anew with refresh='drop_data'."
        ) from None
    except BaseException:
        stage.close()
        raise
    stage.db.close()  # its table stays
    return carriers.decoded(stage.name, table.columns)


def clause(store: SqlStore, table: StoredTable) -> sa.TableClause:
    columns = (sa.column(sa.quoted_name(c.name, True), store.sql_type(c.carrier)) for c in table.columns)
    schema = sa.quoted_name(store.schema, True) if store.schema else None
    return sa.table(sa.quoted_name(table.name, True), *columns, schema=schema)


def batches(store: SqlStore, query: str) -> Iterator[pa.RecordBatch]:
    """Of a few megabytes each, going by the first rows."""
    with store.cursor() as db:
        first = duck.to_arrow(db, f"FROM ({query}) LIMIT {_FIRST_ROWS}")
        if len(first) < _FIRST_ROWS and first.nbytes < _BATCH_BYTES:
            yield from filter(len, first.to_batches())
            return
        rows, result = max(_BATCH_BYTES * len(first) // first.nbytes, 1), cast(Any, db.sql(query))
        # DuckDB 1.5 renamed it.
        yield from filter(len, (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(rows))


def tuples(store: SqlStore, columns: Sequence[Carried], rows: str) -> Iterator[list[tuple[Any, ...]]]:
    """Rows as the driver takes them."""
    with store.cursor() as db:
        db.execute(f"SELECT {', '.join(map(store.parameter, columns))} FROM {rows}")
        while found := db.fetchmany(_VALUES_A_QUERY):
            yield found


def _chunks(store: SqlStore, table: StoredTable, matching: Rows | None) -> Generator[Chunk, None, None]:
    """At least one chunk, from one snapshot."""
    columns = tuple(Column(c.name, c.carrier, "", c.foreign_type or "") for c in table.columns)
    whole, reader = Selection(clause(store, table), TableSchema(table.name, columns)), Reader(store.server)
    has_rows = False
    with store.server.connect(f"read {table.name}") as connection:
        for selection, keys in _lookups(store, table, whole, matching):
            with closing(reader.chunks_on(connection, selection)) as chunks:
                for chunk in chunks:
                    if UNFIT in chunk.columns:
                        raise TooNarrow
                    has_rows = True
                    yield chunk if keys is None else _among(chunk, keys)
    if not has_rows:
        yield Chunk(empty(columns), columns, 0)


def _lookups(
    store: SqlStore, table: StoredTable, whole: Selection, matching: Rows | None
) -> Iterator[tuple[Selection, pa.Table | None]]:
    """Queries for a few keys each, with those keys. A query may also find other rows."""
    columns = list(filter(_is_searchable, table.pick(matching.columns if matching else ())))
    if not (matching and columns):
        yield whole, None
        return
    wanted = f"(FROM {store.capacity.distinct(columns, matching.relation)} ORDER BY ALL)"
    with store.cursor() as db:
        if duck.count(db, wanted) > _MOST_LOOKUPS:
            yield whole, None
            return
        keys = duck.to_arrow(db, f"FROM {wanted}")
        values = duck.rows(db, f"SELECT {', '.join(map(store.parameter, columns))} FROM {wanted}")
    step = max(_VALUES_A_QUERY // len(columns), 1)
    for start in range(0, len(values), step):
        by_column = map(set, zip(*values[start : start + step], strict=True))
        conditions = map(_one_of, (whole.column(column.name) for column in columns), by_column)
        yield whole.where(*conditions), keys.slice(start, step) if len(values) > step else None


def _one_of(column: Expression, values: set[Any]) -> Expression:
    if values == {None}:
        return column.is_(None)
    listed = column.in_(sa.bindparam(None, list(values - {None}), column.type, expanding=True))
    return listed | column.is_(None) if None in values else listed


def _among(chunk: Chunk, keys: pa.Table) -> Chunk:
    """Keep a query's own rows, so that none is lent twice."""
    names = keys.column_names
    columns = [*(column for column in chunk.columns if column.name in names), POSITION]
    numbered = chunk.data.select(names).append_column(
        POSITION.name, pa.array(range(len(chunk.data)), pa.int64())
    )
    with duck.calculator() as db, duck.registered(db, numbered) as rows, duck.registered(db, keys) as wanted:
        ours, theirs = duck.typed(rows, columns), duck.typed(wanted, columns[:-1])
        match = f"FROM {ours} t SEMI JOIN {theirs} m ON {duck.same(names, 't', 'm')}"
        kept = duck.to_arrow(db, f"SELECT {duck.quote(POSITION.name)} {match}")
    return Chunk(chunk.data.take(kept.column(0)), chunk.columns, 0)


def _is_searchable(column: Carried) -> bool:
    has_one_spelling = column.type != "INTERVAL" and not column.is_only_read_as_text
    return carriers.family(column.carrier) in _SEARCHABLE and has_one_spelling

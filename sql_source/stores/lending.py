"""Move rows between a SQL destination and the workspace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.chunk import UNFIT, Chunk
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Selection, raw
from sql_source.extract.sizing import TooNarrow
from sql_source.load.stage import Stage
from sql_source.load.store import Rows
from sql_source.stores import carriers
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable

if TYPE_CHECKING:
    from sql_source.stores.sql_store import SqlStore

_VALUES_A_QUERY = 2000  # SQL Server takes 2,100 parameters
_MOST_LOOKUPS = 200_000  # past this, reading the whole table is likely to be quicker
_ROWS_A_BATCH = 16_384
# Those that every database compares as DuckDB does, or more loosely.
_SEARCHABLE = {*types.INTEGERS, *types.MOMENTS, "DECIMAL", "VARCHAR", "UUID", "BLOB"}
_UNTYPED = raw(sa.null()).type


def lend(store: SqlStore, table: StoredTable, matching: Rows | None) -> str:
    """Copy a table into the workspace: all of it, or at least the rows equal to one of `matching`."""
    columns = tuple(Column(c.name, c.carrier, "", _source_type(c)) for c in table.columns)
    whole = Selection(clause(store, table), TableSchema(table.name, columns))
    searchable = [c for c in table.pick(matching.columns if matching else ()) if _is_searchable(c)]
    lookups = (
        _lookups(store, whole, searchable, matching.relation) if matching and searchable else [(whole, None)]
    )
    stage, reader = Stage(store), Reader(store.server)
    try:
        with store.server.connect(f"read {table.name}") as connection:
            for selection, keys in lookups:
                with closing(reader.chunks_on(connection, selection)) as chunks:
                    for chunk in chunks:
                        if UNFIT in chunk.columns:
                            raise TooNarrow
                        stage.add(chunk if keys is None else _among(chunk, keys))
        if not (stage.rows or stage.name):
            stage.add(Chunk(empty(columns), columns, 0))
        stage.finish()
    except BaseException as error:
        stage.close()
        if not isinstance(error, TooNarrow):
            raise
        raise DestinationError(
            f"{table.name} in {store.location} holds a value that does not fit its column's type. "
            "Correct the value, or load the table anew with refresh='drop_data'."
        ) from None
    stage.db.close()
    return carriers.decoded(stage.name, table.columns)


def clause(store: SqlStore, table: StoredTable) -> sa.TableClause:
    schema = sa.quoted_name(store.schema, True) if store.schema else None
    return sa.table(sa.quoted_name(table.name, True), *map(store.column_clause, table.columns), schema=schema)


def untyped(name: str) -> sa.ColumnClause[Any]:
    """A column whose values SQLAlchemy leaves alone."""
    return sa.column(sa.quoted_name(name, True), _UNTYPED)


def distinct(store: SqlStore, rows: str, columns: Sequence[Carried]) -> str:
    """The different values of these columns, in their carriers, less those that no stored row can have."""
    lacking = " OR ".join(filter(None, map(store.lacking, columns))) or "false"
    return f"(SELECT DISTINCT * FROM {carriers.encoded(rows, columns)} WHERE ({lacking}) IS NOT TRUE)"


def batches(store: SqlStore, query: str, rows: int = _ROWS_A_BATCH) -> Iterator[pa.RecordBatch]:
    with store.cursor() as db:
        result = db.sql(query)
        # DuckDB 1.5 renamed it.
        yield from (getattr(result, "to_arrow_reader", None) or result.fetch_arrow_reader)(rows)


def tuples(store: SqlStore, columns: Sequence[Carried], rows: str) -> Iterator[list[tuple[Any, ...]]]:
    """Rows as the driver takes them."""
    with store.cursor() as db:
        db.execute(f"SELECT {', '.join(map(store.parameter, columns))} FROM {rows}")
        while found := db.fetchmany(_VALUES_A_QUERY):
            yield found


class Answer:
    """The result of a user's query, which outlives its connection."""

    def __init__(self, result: sa.CursorResult[Any]) -> None:
        self.description = result.cursor.description if result.returns_rows else None
        self._rows = iter([tuple(row) for row in result] if result.returns_rows else [])

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)


def _lookups(
    store: SqlStore, whole: Selection, columns: Sequence[Carried], rows: str
) -> Iterator[tuple[Selection, pa.Table | None]]:
    """Queries for a few keys each, with those keys. A query may also find other rows."""
    names, table = duck.names(column.name for column in columns), store.scratch()
    with store.cursor() as db:
        if (
            duck.scalar(db, f"CREATE TABLE {table} AS FROM {distinct(store, rows, columns)} ORDER BY ALL")
            > _MOST_LOOKUPS
        ):
            yield whole, None
            return
        keys = duck.to_arrow(db, f"SELECT {names} FROM {table}")
        values = duck.rows(db, f"SELECT {', '.join(map(store.parameter, columns))} FROM {table}")
        db.execute(f"DROP TABLE {table}")
    step = max(_VALUES_A_QUERY // len(columns), 1)
    for start in range(0, len(values), step):
        wanted = map(set, zip(*values[start : start + step], strict=True))
        conditions = map(_one_of, (whole.column(column.name) for column in columns), wanted)
        yield whole.where(*conditions), keys.slice(start, step)


def _one_of(column: sa.ColumnElement[Any], values: set[Any]) -> sa.ColumnElement[bool]:
    listed = column.in_(sa.bindparam(None, list(values - {None}), column.type, expanding=True))
    if values == {None}:
        return column.is_(None)
    return listed | column.is_(None) if None in values else listed


def _among(chunk: Chunk, keys: pa.Table) -> Chunk:
    """Keep a query's own rows, so that none is lent twice."""
    match = " AND ".join(
        f"CAST({duck.quote('t', name)} AS {type_}) IS NOT DISTINCT FROM CAST({duck.quote('m', name)} AS {type_})"
        for name, type_ in ((c.name, c.type) for c in chunk.columns if c.name in keys.column_names)
    )
    numbered = chunk.data.select(keys.column_names).append_column("#", pa.array(range(len(chunk.data))))
    with duck.calculator() as db, duck.registered(db, numbered) as rows, duck.registered(db, keys) as wanted:
        kept = duck.to_arrow(db, f'SELECT t."#" FROM {rows} t SEMI JOIN {wanted} m ON {match}')
    return Chunk(chunk.data.take(kept.column(0)), chunk.columns, 0)


def _is_searchable(column: Carried) -> bool:
    # A type of the database's own may only be read as text, and not compare with it.
    is_disguised = column.carrier == "VARCHAR" and column.foreign_type is not None
    is_text = any(word in (column.foreign_type or "") for word in ("CHAR", "TEXT"))
    has_one_spelling = column.carrier != "VARCHAR" or column.type != "INTERVAL"
    return (
        carriers.family(column.carrier) in _SEARCHABLE and has_one_spelling and (is_text or not is_disguised)
    )


def _source_type(column: Carried) -> str:
    return column.foreign_type or ""

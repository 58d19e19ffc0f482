"""How to read any database that SQLAlchemy knows."""

from __future__ import annotations

import datetime as dt
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.schema import Column
from sql_source.extract import fit, sizing
from sql_source.extract.selection import Expression, Selection, raw
from sql_source.extract.sizing import Extent

# Some rows, not yet decoded. Calling it gives one array a column, so decoding overlaps the next read.
Block = Callable[[], Sequence[pa.Array]]
Blocks = Generator[Block, None, None]
Comparison = Callable[[Any, Any], Any]  # such as operator.ge
Trouble = Literal["transient", "cancelled"]

UNSIZED = "?"  # starts a type that does not yet say what holds the values: they must be measured
OURS = "sql_source"  # an execution option that marks an Engine which nobody else uses
_MOST_ROWS_A_FETCH = 512
_TYPES: dict[Any, str] = {
    sa.Boolean: "BOOLEAN",
    sa.SmallInteger: "SMALLINT",
    sa.Integer: "BIGINT",
    sa.Float: "DOUBLE",
    sa.Date: "DATE",
    sa.Interval: "INTERVAL",
    sa.Uuid: "UUID",
    sa.JSON: "JSON",
    sa.String: "VARCHAR",
    sa.LargeBinary | sa.BINARY | sa.VARBINARY: "BLOB",
}


class Dialect:
    default_port: int | None = None
    default_schema: str | None = None
    own_types: Mapping[Any, str] = {}  # DuckDB's type for SQLAlchemy's classes, where it is not the usual one
    shares_snapshots = False
    indexes_row_comparisons = False  # whether `(a, b) > (1, 2)` can use an index

    # Connecting

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        return sa.create_engine(url, **options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        """Set a connection up for exact reading, and leave it as it was."""
        yield

    def interrupt(self, driver_connection: Any) -> None:
        """From another thread, stop the statement that is running."""

    def trouble(self, error: BaseException) -> Trouble | None:
        """Whether a driver's error may pass on another try, or on a try with a shorter statement."""
        return None

    # Types

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """The tables that a load of the whole schema takes."""
        return sa.inspect(connection).get_table_names(schema)

    def view_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return sa.inspect(connection).get_view_names(schema)

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """All that can be asked for by name."""
        return sa.inspect(connection).get_table_names(schema) + self.view_names(connection, schema)

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        metadata.reflect(connection, only=names, views=True, resolve_fks=False)

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        try:
            declared = column.type.compile(sql)
        except sa.exc.CompileError:
            declared = ""
        return Column(str(column.name), self.column_type(column.type), "", declared, bool(column.nullable))

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        with connection.execute(sa.text(f"SELECT * FROM ({query}\n) q WHERE 1 = 0")) as result:
            return self.describe_result(connection, result.cursor)

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        """The columns of a driver's cursor. Those with no type to go by are measured."""
        return [sa.Column(name) for name, *_ in cursor.description]

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        if isinstance(declared, sa.TypeDecorator):
            return self.column_type(declared.impl_instance)
        if own := lookup(self.own_types, declared):
            return own
        if isinstance(declared, sa.Numeric) and not isinstance(declared, sa.Float):
            if declared.precision is None:
                return UNSIZED
            scale = max(declared.scale or 0, 0)
            whole = max(declared.precision - (declared.scale or 0), 0)
            return types.decimal(whole, scale) if whole + scale <= types.MAX_DIGITS else UNSIZED
        if isinstance(declared, sa.DateTime):
            return types.TIMESTAMPTZ if declared.timezone else "TIMESTAMP"
        if isinstance(declared, sa.Time):
            return "VARCHAR" if declared.timezone else "TIME"
        return lookup(_TYPES, declared) or UNSIZED

    def measure(self, connection: sa.Connection, selection: Selection) -> dict[str, Extent]:
        """The extent of each column's values. Reads those columns in full."""
        columns = selection.schema.columns
        extents = dict.fromkeys(selection.schema.names, Extent())
        for rows in fetch(connection, select(selection, self.for_measuring)):
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                extents[column.name] |= self.extent(values, column)
        return extents

    def for_measuring(self, expression: Expression, column: Column) -> Expression:
        return raw(expression)

    def extent(self, values: Sequence[Any], column: Column) -> Extent:
        return sizing.of_values(values)

    def sized(self, column: Column, extent: Extent) -> str:
        """The type for a measured column."""
        if column.source_type.startswith(("DECIMAL", "NUMERIC", "NUMBER")):
            return extent.exact_type()
        return extent.any_type()

    def doubtful(self, selection: Selection) -> frozenset[str]:
        """The columns to measure before a read that cannot start again if a type proves too narrow."""
        return selection.unsized

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        """Whether a wider type might hold these values, which did not fit."""
        return measured

    # Reading

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        """The fastest exact reader for this connection."""
        return self.read_rows(connection, selection)

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        """Whether a wait for the fast reader's first blocks is short, or can be broken off."""
        return False

    def read_rows(self, connection: sa.Connection, selection: Selection) -> Blocks:
        """The generic reader: Python values from the driver."""
        return self.fetch_blocks(connection, select(selection, self.for_rows), selection.schema.columns)

    def fetch_blocks(
        self, connection: sa.Connection, query: sa.Select[Any], columns: Sequence[Column]
    ) -> Blocks:
        for rows in fetch(connection, query):
            yield functools.partial(self._to_arrays, rows, columns)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        """What the generic reader selects for a column, so that the driver changes nothing."""
        if column.type == "JSON" and column.source_type:
            return sa.cast(expression, sa.Text)
        return raw(expression) if isinstance(expression.type, sa.Numeric | sa.Float | sa.Enum) else expression

    def to_array(self, values: Sequence[Any], column: Column) -> pa.Array:
        return fit.to_array(values, column.type)

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        """From what either reader gives to the column's type."""
        return fit.fit(values, column.type)

    def _to_arrays(self, rows: Sequence[Any], columns: Sequence[Column]) -> list[pa.Array]:
        return list(map(self.to_array, zip(*rows, strict=True), columns))

    # Cursors

    def clock(self, connection: sa.Connection) -> tuple[dt.datetime, dt.datetime]:
        """The source's time: in UTC, and on its wall clock. Both are naive."""
        utc, wall = connection.execute(sa.select(*(raw(value).label(None) for value in self.now()))).one()[:2]
        utc = utc or dt.datetime.now(dt.timezone.utc).replace(tzinfo=None)
        return utc, wall.replace(tzinfo=None) if isinstance(wall, dt.datetime) else utc

    def now(self) -> tuple[Expression, Expression]:
        """The SQL for `clock`. Standard SQL cannot ask for UTC, so our own clock stands in."""
        return sa.null(), sa.func.current_timestamp()

    def compare(self, expression: Expression, column: Column, compare: Comparison, value: Any) -> Expression:
        """A condition on a cursor. A time is in UTC: aware for a zoned column, else naive."""
        if column.type == "VARCHAR" and isinstance(value, dt.date):
            value = str(value).removesuffix(" 00:00:00")
        condition: Expression = compare(expression, self.parameter(value))
        return condition

    def parameter(self, value: Any) -> Expression:
        return sa.literal(value)

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        """Rows that have no usable cursor value."""
        return expression.is_(None) if column.nullable else sa.false()

    # Pieces

    def boundary(self, expression: Expression, column: Column) -> Expression:
        """A key's value, in a form that `parameter` can send back unchanged."""
        return raw(expression)

    def export_snapshot(self, connection: sa.Connection) -> str | None:
        """A name for what this connection sees. It holds for as long as the connection's transaction."""
        return None

    def join_snapshot(self, connection: sa.Connection, name: str) -> None:
        """Make a new session see what an exported snapshot does."""

    def pages(self, connection: sa.Connection, selection: Selection) -> tuple[int, float] | None:
        """How many pages a table has, and about how many rows each holds, if it can be read by page."""
        return None

    # Batches

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        """The year, month, ISO week, day, hour, minute or whole second, in UTC. NULL for no real time."""
        return sa.cast(sa.extract(part, expression), sa.BigInteger)

    def verbatim(self, expression: Expression, column: Column) -> Expression:
        """A value that equals only itself, whatever the column's collation."""
        return self.for_rows(expression, column)


def lookup(table: Mapping[Any, str], declared: sa.types.TypeEngine[Any]) -> str | None:
    """The first entry for a class that this type belongs to."""
    return next((type_ for family, type_ in table.items() if isinstance(declared, family)), None)


def select(selection: Selection, spell: Callable[[Expression, Column], Expression]) -> sa.Select[Any]:
    """The selection's query, with each column as `spell` gives it."""

    def selected(column: Column) -> Expression:
        value = spell(plain := selection.column(column.name), column)
        return value if value is plain else value.label(None)  # labels take long to compile

    return selection.select(*map(selected, selection.schema.columns))


def fetch(connection: sa.Connection, query: sa.Select[Any]) -> Iterator[list[Any]]:
    """Stream a query's rows in lists of about CHUNK_BYTES, as Python holds them."""
    options = {"stream_results": True, "max_row_buffer": _MOST_ROWS_A_FETCH}
    result = connection.execute(query, execution_options=options)
    rows: list[Any] = []
    size, step = 0, 8
    while fetched := result.fetchmany(step):
        fetched_size = sum(map(sys.getsizeof, itertools.chain.from_iterable(fetched)))
        step = max(1, min(_MOST_ROWS_A_FETCH, 4 * step, CHUNK_BYTES * step // fetched_size))
        rows += fetched
        size += fetched_size
        if size >= CHUNK_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def render(connection: sa.Connection, query: sa.Select[Any]) -> tuple[str, Any]:
    """A query as the driver takes it, for readers that go around SQLAlchemy's results."""
    state = query.compile(connection).construct_expanded_state()
    values = {
        name: state.processors[name](value) if name in state.processors else value
        for name, value in state.parameters.items()
    }
    return state.statement, values if state.positiontup is None else [values[n] for n in state.positiontup]

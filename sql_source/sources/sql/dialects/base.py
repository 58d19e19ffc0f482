"""The base dialect, which reads any database that SQLAlchemy knows. Other dialects override parts of it."""

from __future__ import annotations

import datetime as dt
import functools
import hashlib
import itertools
import re
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.chunk import CHUNK_BYTES
from sql_source.core.errors import SourceError
from sql_source.core.schema import Column
from sql_source.sources.sql.selection import Expression, Selection, raw
from sql_source.sources.values import fit, type_inference
from sql_source.sources.values.type_inference import ColumnStatistics

# Some rows, not yet decoded. Calling it gives one array a column, so decoding overlaps the next read.
Block = Callable[[], Sequence[pa.Array]]
Blocks = Generator[Block, None, None]
Comparison = Callable[[Any, Any], Any]  # such as operator.ge
# Errors that are worth a retry: at once, with a shorter statement, once a lock is free, or after reflecting.
Trouble = Literal["transient", "cancelled", "locked", "changed"]

UNSIZED = "?"  # starts a type that does not yet say what holds the values: they must be measured
OURS = "sql_source"  # an execution option that marks an Engine which nobody else uses
_PADDED = re.compile(r"(N?CHAR|(NATIONAL )?CHARACTER|BPCHAR)\b(?! VARYING| FOR BIT)", re.IGNORECASE)
_MOST_ROWS_A_FETCH = 512
_QUOTES = "\"'«»„“”「」"  # in the languages that servers speak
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


# Advice that several dialects give.
CHECK_LOGIN = "Check the user name and password."
CHECK_DATABASE = "Check the database name in the URL."
CHECK_HOST = "Check the host and port, and that the server is running."
CHECK_TLS = "Check the URL's TLS options, and that the server has TLS on."
GRANT_SELECT = "Grant this login SELECT on it, or leave it out."
USE_UTF8 = "Connect with UTF-8."
CHANGED = "its columns changed after they were looked up"


@dataclass(frozen=True)
class Timeouts:
    """The longest waits, in seconds. Both are above zero. A shorter limit on the server stays in force."""

    lock: float = 60  # for another session's lock. Each dialect tells its server.
    read: float = 900  # for the next byte. `Database` enforces it on a dialect's `socket`.


@dataclass(frozen=True)
class ServerPosition:
    """How far a server has got in its history. A lower `progress` than before means a restore or a lag."""

    progress: int  # PostgreSQL: the snapshot's xmax. MySQL and MariaDB: how many GTIDs were executed.
    oldest_open: int | None = None  # PostgreSQL: the snapshot's xmin. Every earlier transaction has ended.
    timeline: int | None = None  # of a PostgreSQL primary, if it tells


class SourceIndex(NamedTuple):
    columns: tuple[str, ...]  # "" stands for an expression
    is_unique: bool


class TableChanged(Exception):
    """A dialect raises this on finding that a table's columns are no longer as they were reflected."""


class Dialect:
    default_port: int | None = None
    default_schema: str | None = None
    schemas_are_databases = False  # so the others on a server may belong to other applications
    own_types: Mapping[Any, str] = {}  # DuckDB's type for SQLAlchemy's classes, where it is not the usual one
    shares_snapshots = False
    has_server_position = False  # whether `server_position` is worth a connection
    indexes_row_comparisons = False  # whether `(a, b) > (1, 2)` can use an index
    database_options: Sequence[str] = ("database", "db", "dbname")  # that can name the database in a URL
    remedies: Mapping[Any, str] = {}  # advice for each `error_code`

    def __init__(self, timeouts: Timeouts | None = None) -> None:
        self.timeouts = timeouts or Timeouts()

    # Connecting

    def address(self, url: sa.URL) -> str:
        """Tell one database from another, whichever driver or login reaches it, without connecting.

        It is stored with each table's state, so the text for a given database must never change.
        """
        host = host_name(str(url.host or url.query.get("host") or url.query.get("unix_socket") or ""))
        port = url.port or url.query.get("port") or self.default_port
        options = {name.lower(): value for name, value in url.query.items()}
        database = next((options[name] for name in self.database_options if name in options), url.database)
        return f"{host}{f':{port}' if port else ''}/{database or ''}"

    @property
    def enforces_keys(self) -> bool:
        """Whether a declared primary key is really unique. Many warehouses do not enforce theirs."""
        return type(self) is not Dialect

    def may_fold(self, column: Column) -> bool:
        """Whether two values that the database tells apart can load as one."""
        return False

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        return sa.create_engine(url, **options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        """Set a connection up for exact reading, and leave it as it was."""
        yield

    @contextmanager
    def read_session(
        self, connection: sa.Connection, rows: Selection, snapshot: str | None = None
    ) -> Iterator[None]:
        """A session for any number of statements about these rows."""
        with self.session(connection):
            if snapshot:
                self.join_snapshot(connection, snapshot)
            self.begin_read(connection, rows)
            yield

    def single_read_session(self, connection: sa.Connection, rows: Selection) -> AbstractContextManager[None]:
        """A session for one call of `read`, and nothing else. That may take fewer round trips."""
        return self.read_session(connection, rows)

    def begin_read(self, connection: sa.Connection, rows: Selection) -> None:
        """Get ready to read these rows. It comes straight after `session`, before any other statement.

        A dialect whose snapshot could be older than the table locks the table here. It may raise
        `TableChanged`.
        """

    def end_read(self, connection: sa.Connection) -> None:
        """Free the read's locks once every row has arrived. It may raise `TableChanged`."""

    def terminator(self, connection: sa.Connection) -> Callable[[sa.Connection], None] | None:
        """Return a function that ends this read from another connection.

        It is needed when a stalled network hides from the server that we hung up.
        """
        return None

    def socket(self, driver_connection: Any) -> int | None:
        """The file descriptor that a connection reads from. It is shut down to end a stalled wait."""
        # psycopg and mysqlclient tell it. pg8000 and PyMySQL keep a socket.
        holders: Sequence[Any] = (
            driver_connection,
            *(getattr(driver_connection, name, None) for name in ("_usock", "_sock")),
        )
        return next((holder.fileno() for holder in holders if hasattr(holder, "fileno")), None)

    def interrupt(self, driver_connection: Any) -> None:
        """From another thread, stop the statement that is running."""

    # Errors

    def error_code(self, error: BaseException) -> Any:
        """The code of a driver's error. Only an error with no code gets advice by the words in its text."""
        return None

    def advice(self, error: BaseException) -> str | None:
        """What the user can do about a driver's error, as a sentence."""
        return self.remedies.get(self.error_code(error))

    def reason(self, error: BaseException) -> str:
        """A driver's error in one line. A dialect leaves out any value of a row that its server quotes."""
        match error.args:
            case (int(code), str(text)):
                return f"{text.rstrip('.')} (error {code})"
        is_about_a_value = any(kind.__name__ == "DataError" for kind in type(error).__mro__)
        return without_values(str(error)) if is_about_a_value else first_line(str(error))

    def trouble(self, error: BaseException) -> Trouble | None:
        """Classify a driver's error by the kind of retry that may get past it. None means that none will."""
        return None

    # Types

    def schema_names(self, connection: sa.Connection) -> list[str]:
        """The schemas that `schema="*"` takes: all but the database's own."""
        return [s for s in sa.inspect(connection).get_schema_names() if s.lower() != "information_schema"]

    def partitions(self, connection: sa.Connection, schemas: list[str]) -> set[tuple[str, str]]:
        """The schema and name of each table whose rows are read with a parent in one of these schemas."""
        return set()

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """The tables that a load of the whole schema takes."""
        return sa.inspect(connection).get_table_names(schema)

    def view_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return sa.inspect(connection).get_view_names(schema)

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """Every table, view and other relation that the user can ask for by name."""
        return sa.inspect(connection).get_table_names(schema) + self.view_names(connection, schema)

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        """Add the tables to `metadata`, with what `Selection` reads from their `info`, such as `identity`."""
        metadata.reflect(connection, only=names, views=True, resolve_fks=False)
        for table in metadata.tables.values():
            uniques = [each.columns for each in table.constraints if isinstance(each, sa.UniqueConstraint)]
            uniques += [index.columns for index in table.indexes if index.unique and _is_plain(index)]
            table.info["unique_keys"] = [tuple(str(column.name) for column in each) for each in uniques]

    def indexes(
        self, connection: sa.Connection, schema: str | None, names: list[str]
    ) -> dict[str, list[SourceIndex]]:
        """Each table's indexes, with the primary key first. Partial indexes and views are left out."""
        inspector = sa.inspect(connection)
        keys = inspector.get_multi_pk_constraint(schema, names)
        others = inspector.get_multi_indexes(schema, names, include_auto_indexes=True)
        found: dict[str, list[SourceIndex]] = {}
        for (place, table), key in keys.items():
            columns = tuple(key["constrained_columns"])
            found[table] = [SourceIndex(columns, True)] if columns else []
            for index in others.get((place, table), ()):
                if not any(option.endswith("_where") for option in index.get("dialect_options", {})):
                    columns = tuple(name or "" for name in index["column_names"] or [""])
                    found[table].append(SourceIndex(columns, bool(index["unique"])))
        return found

    def without_children(self, rows: Selection, names: Collection[str]) -> Selection:
        """Leave out of a parent table's rows those that are stored in the named child tables."""
        return rows

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        try:
            declared = column.type.compile(sql)
        except sa.exc.CompileError:
            declared = ""
        type_, is_padded = self.column_type(column.type), bool(_PADDED.match(declared))
        return Column(
            str(column.name), type_, "", declared, column.nullable is not False, is_padded=is_padded
        )

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        with connection.execute(sa.text(f"SELECT * FROM ({query}\n) q WHERE 1 = 0")) as result:
            return self.describe_result(connection, result.cursor)

    def subquery(self, query: str, columns: Sequence[sa.ColumnClause[Any]]) -> sa.Subquery:
        """The user's query, as something to select from."""
        return sa.text(f"{query}\n").columns(*columns).subquery("q")

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        """Describe the columns of a driver's cursor. A column with no known type is measured later."""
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

    def measure(self, connection: sa.Connection, selection: Selection) -> dict[str, ColumnStatistics]:
        """Collect statistics on each column's values. This reads those columns in full."""
        columns = selection.schema.columns
        statistics = dict.fromkeys(selection.schema.names, ColumnStatistics())
        for rows in fetch(connection, select(selection, self.for_measuring)):
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                statistics[column.name] |= self.extent(values, column)
        return statistics

    def for_measuring(self, expression: Expression, column: Column) -> Expression:
        return raw(expression)

    def extent(self, values: Sequence[Any], column: Column) -> ColumnStatistics:
        return type_inference.of_values(values)

    def sized(self, column: Column, statistics: ColumnStatistics) -> str:
        """Choose the type for a column from its statistics."""
        if column.source_type.startswith(("DECIMAL", "NUMERIC", "NUMBER")):
            return statistics.exact_type()
        return statistics.any_type()

    def doubtful(self, selection: Selection) -> frozenset[str]:
        """The columns to measure before a read that cannot start again if a type proves too narrow."""
        return selection.unsized

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        """Whether a wider type might hold these values, which did not fit."""
        return measured

    # Reading

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        """Stream the rows with the fastest exact reader that this connection allows."""
        return self.read_rows(connection, selection)

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        """Whether the fast reader's first blocks may be read on the main thread without blocking Ctrl-C."""
        return False

    def read_rows(self, connection: sa.Connection, selection: Selection) -> Blocks:
        """Stream the rows with the generic reader, which takes Python values from the driver."""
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
        """Convert an array from either reader to the column's type. An unfit value becomes NULL."""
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

    def sortable(self, expression: Expression) -> Expression:
        """A column in a form that sorts as it compares with a parameter."""
        return expression

    def parameter(self, value: Any) -> Expression:
        return sa.literal(value)

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        """A condition for the rows that have no usable cursor value."""
        return expression.is_(None) if column.nullable else sa.false()

    # The server's history

    def server_identity(self, connection: sa.Connection) -> str:
        """What tells this server from another behind the same address."""
        return ""

    def server_position(self, connection: sa.Connection) -> ServerPosition | None:
        """How far the server has got, in one statement. Ask before `begin_read`: it may roll back."""
        return None

    def changed_since(self, mark: int) -> Expression:
        """A filter for the rows written by transaction `mark` or a later one.

        The selection must have `has_row_versions`, and the mark be under a billion transactions old.
        """
        raise NotImplementedError(f"{type(self).__name__} has no row versions")

    # Pieces

    def boundary(self, expression: Expression, column: Column) -> Expression:
        """Select a key's value in a form that `parameter` can send back unchanged."""
        return raw(expression)

    def export_snapshot(self, connection: sa.Connection) -> str | None:
        """Export this connection's snapshot, and return its name. It lasts as long as the transaction."""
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
        """Select a value so that it equals only itself, whatever the column's collation."""
        return self.for_rows(expression, column)


@contextmanager
def driver_setting(connection: sa.Connection, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of the driver's connection for a block, if this driver has it."""
    driver = connection.connection.driver_connection
    if not hasattr(driver, name):
        yield
        return
    before = getattr(driver, name)
    setattr(driver, name, value)
    yield
    setattr(driver, name, before)  # after an error the connection is discarded instead


def refuse_policy(policy: str | None, rows: Selection) -> None:
    if policy:
        raise SourceError(
            f"The row-level security policy {policy} may hide rows of {rows.schema.name}. "
            "If it lets this login see all that is meant, set row_security = true for the table."
        )


def _is_plain(index: sa.Index) -> bool:
    """Whether an index is on columns alone, and covers every row."""
    is_partial = any(name.endswith("_where") and v is not None for name, v in index.dialect_kwargs.items())
    return not is_partial and len(index.columns) == len(index.expressions)


def identity_of(*facts: str | int) -> str:
    """A short digest of the facts that tell one table from another. It is stored, so it must not change."""
    return hashlib.sha256("\0".join(map(str, facts)).encode(errors="surrogatepass")).hexdigest()[:16]


def host_name(host: str) -> str:
    return "localhost" if host in ("", "127.0.0.1", "::1") else host


def first_line(message: str) -> str:
    return " ".join(message.strip().split("\n")[0].split()).rstrip(".")


def without_values(message: str) -> str:
    """Remove from an error's text whatever may be a row's value.

    That is quoted text, numbers and anything after a colon.
    """
    unquoted = re.sub(rf"(?s)[{_QUOTES}](.*[{_QUOTES}]|.*)", "***", message)
    words, colon, _ = re.split(r"((?<!Error): |$)", first_line(unquoted), maxsplit=1)
    return re.sub(r"\S*\d\S*", "***", words) + (": ***" if colon else "")


def lookup(table: Mapping[Any, str], declared: sa.types.TypeEngine[Any]) -> str | None:
    """Return the value of the first entry whose SQLAlchemy class this type is an instance of."""
    return next((type_ for family, type_ in table.items() if isinstance(declared, family)), None)


def select(
    selection: Selection, expression_for: Callable[[Expression, Column], Expression]
) -> sa.Select[Any]:
    """Build the selection's query. `expression_for` gives the SQL that selects each column."""

    def selected(column: Column) -> Expression:
        value = expression_for(plain := selection.plain_column(column.name), column)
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
    """Compile a query to the driver's SQL and parameters, for readers that bypass SQLAlchemy's results."""
    state = query.compile(connection).construct_expanded_state()
    values = {
        name: state.processors[name](value) if name in state.processors else value
        for name, value in state.parameters.items()
    }
    return state.statement, values if state.positiontup is None else [values[n] for n in state.positiontup]

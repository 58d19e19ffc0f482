"""SQLite, where any column can hold any value and a declared type is only a wish."""

from __future__ import annotations

import datetime as dt
import functools
import hashlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.config import locate
from sql_source.core.errors import SourceError
from sql_source.core.schema import Column
from sql_source.extract import fit, sizing
from sql_source.extract.dialects import sqlite_blocks, sqlite_joining, sqlite_times
from sql_source.extract.dialects.base import UNSIZED, Blocks, Comparison, Dialect, Trouble
from sql_source.extract.selection import Expression, Selection, bound, raw
from sql_source.extract.sizing import Extent

# The first match wins. After the dates, this is the order of https://www.sqlite.org/datatype3.html, 3.1.
_TYPES = {
    r"^(TIMESTAMPTZ|TIMESTAMP.* WITH TIME ZONE|DATETIMEOFFSET)": types.TIMESTAMPTZ,
    r"^(SMALL)?DATETIME|^TIMESTAMP": "TIMESTAMP",
    r"^DATE$": "DATE",
    r"^TIME\b": "TIME",
    r"^BOOL": "BOOLEAN",
    r"^JSON$": "JSON",
    r"INT(?!ERVAL)(?<!POINT)": "BIGINT",
    r"CHAR|CLOB|TEXT": "VARCHAR",
    r"BLOB": "BLOB",
    r"REAL|FLOA|DOUB": "DOUBLE",
}
_LENIENT_TEXT = functools.partial(str, encoding="utf-8", errors="surrogateescape")


class Sqlite(Dialect):
    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        """Open the file read-only, so that a wrong path is an error and not a new, empty database."""
        arguments = {"check_same_thread": False, "timeout": 30, **options.get("connect_args", {})}
        if "uri" not in url.query:
            path = locate(url.database or ":memory:")
            if not path.is_file():
                raise SourceError(
                    f"There is no SQLite file at {path}. Write sqlite:///relative.db or sqlite:////absolute.db."
                )
            arguments["timeout"] = float(str(url.query.get("timeout", arguments["timeout"])))
            uri = f"{path.as_uri()}?mode=ro"
            options = {"creator": lambda: sqlite3.connect(uri, uri=True, **arguments), **options}
        return sa.create_engine(url, **{**options, "connect_args": arguments})

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        driver: Any = connection.connection.driver_connection
        if begins := not driver.in_transaction:
            connection.exec_driver_sql("BEGIN")  # one snapshot for all of a table's statements
        driver.create_function(sqlite_times.FUNCTION, 1, sqlite_times.microseconds, deterministic=True)
        driver.create_function("sql_source_date_part", 2, sqlite_times.date_part, deterministic=True)
        driver.create_function("sql_source_exact", 1, sqlite_joining.exact, deterministic=True)
        driver.create_function("md5", 1, _md5, deterministic=True)
        text_factory, driver.text_factory = driver.text_factory, _LENIENT_TEXT
        try:
            yield
        finally:
            driver.text_factory = text_factory
            if begins:  # on an autocommit connection nobody else would
                with suppress(sqlite3.Error):
                    driver.execute("ROLLBACK")

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection.interrupt()

    def trouble(self, error: BaseException) -> Trouble | None:
        return "transient" if "is locked" in str(error) else None

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        tables = sa.inspect(connection).get_table_names(schema, sqlite_include_internal=True)
        return [*tables, *self.view_names(connection, schema), "sqlite_master"]

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        declared = column.info.get("declared")
        if declared is None:
            declared = super().describe(sql, column).source_type
        return Column(str(column.name), _declared_type(declared), "", declared, bool(column.nullable))

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        """SQLAlchemy forgets how an odd type was spelled, and reads much that we do not need."""
        query = 'SELECT name, type, "notnull", pk FROM pragma_table_xinfo(?, ?) WHERE hidden != 1'
        for name in names:
            found = connection.exec_driver_sql(query, (name, metadata.schema or "main")).all()
            key = [row.name for row in sorted(found, key=lambda row: row.pk) if row.pk]
            columns = [_column(connection, row.name, row.type, not row.notnull) for row in found]
            sa.Table(name, metadata, *columns, sa.PrimaryKeyConstraint(*key))

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        """A temporary view gives the declared types, and writes nothing to the file."""
        connection.execute(sa.text(f"CREATE TEMP VIEW sql_source_query AS {query}"))
        found = connection.exec_driver_sql("PRAGMA temp.table_info(sql_source_query)").all()
        connection.exec_driver_sql("DROP VIEW temp.sql_source_query")
        return [_column(connection, row.name, row.type.replace("BLOB", ""), True) for row in found]

    def extent(self, values: Sequence[Any], column: Column) -> Extent:
        if _declared_type(column.source_type) in types.MOMENTS:
            return Extent(frozenset(map(sqlite_times.narrowest_type, set(values))))
        if _declared_type(column.source_type) == "BOOLEAN":
            values = [value for value in values if value not in (0, 1)]
        return sizing.of_values(values)

    def sized(self, column: Column, extent: Extent) -> str:
        declared = _declared_type(column.source_type)
        has_numbers = bool(extent.kinds & {"BIGINT", "DOUBLE"})
        if declared in ("DATE", "TIMESTAMP"):
            return max({declared, *extent.kinds}, key=list(types.MOMENTS).index)
        if declared.startswith("DECIMAL") and (size := types.digits(declared)):
            wider = extent.exact_type(*size)
            fits = extent.whole <= size[0] and extent.scale <= size[1]
            return declared if fits else extent.number_type() if wider == "VARCHAR" else wider
        if declared == UNSIZED:
            return extent.number_type() if re.match("NUM|DEC", column.source_type) else extent.any_type()
        if declared == "DOUBLE" and sizing.BEYOND_DOUBLE in extent.kinds:  # which only a view can hold
            return extent.exact_type()
        return extent.number_type() if declared in ("BIGINT", "BOOLEAN") and has_numbers else declared

    def doubtful(self, selection: Selection) -> frozenset[str]:
        settled = ("VARCHAR", "BLOB", "JSON", "TIME", "DOUBLE")
        return frozenset(column.name for column in selection.schema.columns if column.type not in settled)

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        if column.type in types.MOMENTS:
            return any(sqlite_times.nanoseconds(text) is not None for text in lost)
        if column.type in ("VARCHAR", "JSON", "TIME"):
            return measured
        return measured or any(
            re.fullmatch(r"-?[\d.]+(e[-+]\d+)?|-?inf", text, re.IGNORECASE) for text in lost
        )

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        return sqlite_blocks.read(connection, selection, self)

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        return bool(selection.schema.key) and not selection.order  # a view has no key, and may be slow

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        # A plus changes no value, but hides the declared type from converters that a user's Engine may have.
        return raw(sa.UnaryExpression(expression, operator=sa.sql.operators.custom_op("+")))

    for_measuring = for_rows

    def to_array(self, values: Sequence[Any], column: Column) -> pa.Array:
        if column.type != "DOUBLE":
            return super().to_array(values, column)
        if (kinds := set(map(type, values))) <= {float, type(None)}:
            return pa.array(values, pa.float64())
        if int in kinds:
            if any(type(value) is int and float(value) != value for value in values):
                raise sizing.TooNarrow(column.name)
            values = [float(value) if type(value) is int else value for value in values]
        return super().to_array(values, column)

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type in types.MOMENTS and values.type != types.to_arrow(column.type):
            return sqlite_times.convert(fit.fit(values, "VARCHAR"), column.type)
        return super().convert(values, column)

    def clock(self, connection: sa.Connection) -> tuple[dt.datetime, dt.datetime]:
        return dt.datetime.now(dt.timezone.utc).replace(tzinfo=None), dt.datetime.now()

    def compare(self, expression: Expression, column: Column, compare: Comparison, value: Any) -> Expression:
        if isinstance(value, dt.date):
            return sqlite_times.condition(raw(expression), compare, value)
        return super().compare(raw(expression), column, compare, value)

    def parameter(self, value: Any) -> Expression:
        is_wide = isinstance(value, int) and value not in types.integer_range("BIGINT")
        return bound(float(value) if isinstance(value, Decimal) or is_wide else value)

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        missing = super().is_missing(expression, column)
        return missing | sqlite_times.is_no_time(raw(expression)) if column.type in types.MOMENTS else missing

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        return sa.func.sql_source_date_part(part, expression, type_=sa.BigInteger)

    def verbatim(self, expression: Expression, column: Column) -> Expression:
        return raw(expression).collate("BINARY")


def _md5(text: str | None) -> str | None:
    return None if text is None else hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _column(connection: sa.Connection, name: str, declared: str, nullable: bool) -> sa.Column[Any]:
    """The SQLAlchemy type is for callbacks to look at. We go by the declaration, unless they change it."""
    dialect: Any = connection.dialect
    type_ = sa.types.NullType()
    with suppress(TypeError):
        type_ = dialect._resolve_type_affinity(declared.upper())
    return sa.Column(name, type_, nullable=nullable, info={"declared": declared.upper()})


@functools.cache
def _declared_type(declared: str) -> str:
    if exact := re.fullmatch(r"(?:DECIMAL|NUMERIC) *\( *(\d+) *(?:, *(\d+) *)?\)", declared):
        precision, scale = int(exact[1]), int(exact[2] or 0)
        return types.decimal(precision - scale, scale) if scale <= precision <= types.MAX_DIGITS else UNSIZED
    return next((type_ for pattern, type_ in _TYPES.items() if re.search(pattern, declared)), UNSIZED)


DIALECT = Sqlite()

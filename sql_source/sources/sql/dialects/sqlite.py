"""SQLite, where any column can hold any value, whatever its declared type."""

from __future__ import annotations

import datetime as dt
import functools
import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.config import locate
from sql_source.core.errors import SourceError
from sql_source.core.schema import Column
from sql_source.sources.sql.dialects import sqlite_blocks, sqlite_errors, sqlite_session, sqlite_times
from sql_source.sources.sql.dialects.base import (
    UNSIZED,
    Blocks,
    Comparison,
    Dialect,
    TableChanged,
    Trouble,
    identity_of,
)
from sql_source.sources.sql.dialects.sqlite_session import Session
from sql_source.sources.sql.selection import Expression, Selection, bound, raw
from sql_source.sources.values import fit, type_inference
from sql_source.sources.values.type_inference import ColumnStatistics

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
_COLUMNS = 'SELECT name, type, "notnull", pk FROM pragma_table_xinfo(?, ?) WHERE hidden != 1'
_UNIQUE_KEYS = """
    SELECT json_group_array(c.name) FROM pragma_index_list(?, ?) i, pragma_index_info(i.name, ?) c
    WHERE i."unique" AND NOT i.partial GROUP BY i.name
"""
_RELATIONS = """
    SELECT name, type, rootpage, hex(sql) AS definition FROM {}.sqlite_master WHERE type IN ('table', 'view')
"""
_SAMPLED_ROWS = 500  # at each end of a table, to find the unit of its times
_BLOB_MAY_BE_UNTYPED = (3, 41)  # from this version, a view reports BLOB for a column that may hold anything


class SqliteDialect(Dialect):
    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        """Open the file read-only, so that a wrong path is an error and not a new, empty database."""
        timeout = float(str(url.query.get("timeout", self.timeouts.lock)))
        arguments = {"check_same_thread": False, "timeout": timeout, **options.get("connect_args", {})}
        if "uri" not in url.query:
            path = locate(url.database or ":memory:")
            if not path.is_file():
                raise SourceError(
                    f"There is no SQLite file at {path}. Write sqlite:///relative.db or sqlite:////absolute.db."
                )
            options = {"creator": lambda: sqlite_session.open_read_only(path, arguments), **options}
        return sa.create_engine(url, **{**options, "connect_args": arguments})

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        session = Session(connection)
        driver = session.driver
        driver.create_function(sqlite_times.FUNCTION, 2, sqlite_times.microseconds, deterministic=True)
        driver.create_function("sql_source_date_part", 3, sqlite_times.date_part, deterministic=True)
        driver.create_function("md5", 1, _md5, deterministic=True)
        with session.opened(self.timeouts.lock):
            yield

    def begin_read(self, connection: sa.Connection, rows: Selection) -> None:
        Session.of(connection).is_for_one_read = True
        if not isinstance(table := rows.source, sa.Table):
            return
        reflected = {column.info.get("reflected") for column in table.columns} - {None}
        if reflected:
            found = connection.exec_driver_sql(_COLUMNS, (table.name, table.schema or "main"))
            if not reflected.issubset(map(tuple, found)):
                raise TableChanged("its columns changed after they were listed")

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection.interrupt()

    def trouble(self, error: BaseException) -> Trouble | None:
        if isinstance(error, sqlite_errors.FileChanged):
            return "transient"
        return "locked" if self.error_code(error) in (sqlite_errors.BUSY, sqlite_errors.LOCKED) else None

    def error_code(self, error: BaseException) -> int | None:
        return sqlite_errors.code(error)

    def advice(self, error: BaseException) -> str | None:
        return sqlite_errors.advice(error)

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        tables = sa.inspect(connection).get_table_names(schema, sqlite_include_internal=True)
        return [*tables, *self.view_names(connection, schema), "sqlite_master"]

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        declared = column.info.get("declared")
        if declared is None:
            declared = super().describe(sql, column).source_type
        type_, unit = _declared_type(declared), column.info.get("unit", "")
        return Column(str(column.name), type_, "", declared, bool(column.nullable), unit)

    def may_fold(self, column: Column) -> bool:
        """A time has many spellings, and a column with no type may hold both 1 and '1'."""
        return _declared_type(column.source_type) not in ("BIGINT", "VARCHAR", "BLOB")

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        """Reflect with pragmas. SQLAlchemy loses the text of an unusual type, and reads more than we need."""
        may_be_untyped = sqlite3.sqlite_version_info >= _BLOB_MAY_BE_UNTYPED
        listed = connection.exec_driver_sql(_RELATIONS.format(duck.quote(metadata.schema or "main")))
        relations = {_folded(row.name): row for row in listed}
        for name in names:
            relation = relations.get(_folded(name))  # sqlite_master does not list itself
            is_view = relation is not None and relation.type == "view"
            found = connection.exec_driver_sql(_COLUMNS, (name, metadata.schema or "main")).all()
            key = [row.name for row in sorted(found, key=lambda row: row.pk) if row.pk]
            columns = []
            for row in found:
                declared = "" if may_be_untyped and is_view and row.type == "BLOB" else row.type
                columns.append(column := _column(connection, row.name, declared, not row.notnull))
                column.info["reflected"] = tuple(row)
            table = sa.Table(name, metadata, *columns, sa.PrimaryKeyConstraint(*key))
            for column, unit in [] if is_view else _sampled_units(connection, table):
                column.info["unit"] = unit
            table.info["is_table"] = not is_view
            if relation is not None and not is_view:
                indexes = connection.exec_driver_sql(_UNIQUE_KEYS, (name, *[metadata.schema or "main"] * 2))
                table.info["unique_keys"] = [tuple(json.loads(listed)) for listed in indexes.scalars()]
                table.info["identity"] = identity_of(relation.definition, relation.rootpage)

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        """A temporary view gives the declared types, and writes nothing to the file."""
        connection.execute(sa.text(f"CREATE TEMP VIEW sql_source_query AS {query}"))
        found = connection.exec_driver_sql("PRAGMA temp.table_info(sql_source_query)").all()
        connection.exec_driver_sql("DROP VIEW temp.sql_source_query")
        return [_column(connection, row.name, row.type.replace("BLOB", ""), True) for row in found]

    def extent(self, values: Sequence[Any], column: Column) -> ColumnStatistics:
        if _declared_type(column.source_type) in types.MOMENTS:
            distinct = set(values)
            unit = column.unit or sqlite_times.unit_of(distinct)
            return ColumnStatistics(
                frozenset(sqlite_times.narrowest_type(value, unit) for value in distinct), unit=unit
            )
        if _declared_type(column.source_type) == "BOOLEAN":
            values = [value for value in values if value not in (0, 1)]
        return type_inference.of_values(values)

    def sized(self, column: Column, statistics: ColumnStatistics) -> str:
        declared = _declared_type(column.source_type)
        has_numbers = bool(statistics.kinds & {"BIGINT", "DOUBLE"})
        if declared in ("DATE", "TIMESTAMP"):
            return max({declared, *statistics.kinds}, key=list(types.MOMENTS).index)
        if declared.startswith("DECIMAL") and (size := types.digits(declared)):
            wider = statistics.exact_type(*size)
            fits = statistics.whole <= size[0] and statistics.scale <= size[1]
            return declared if fits else statistics.number_type() if wider == "VARCHAR" else wider
        if declared == UNSIZED:
            return (
                statistics.number_type() if re.match("NUM|DEC", column.source_type) else statistics.any_type()
            )
        if declared == "DOUBLE" and type_inference.BEYOND_DOUBLE in statistics.kinds:
            return statistics.exact_type()  # only a view can hold such a value
        return statistics.number_type() if declared in ("BIGINT", "BOOLEAN") and has_numbers else declared

    def doubtful(self, selection: Selection) -> frozenset[str]:
        settled = ("VARCHAR", "BLOB", "JSON", "TIME", "DOUBLE")
        return frozenset(column.name for column in selection.schema.columns if column.type not in settled)

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        if column.type in types.MOMENTS:
            return any(sqlite_times.nanoseconds(text, column.unit) is not None for text in lost)
        if column.type in ("VARCHAR", "JSON", "TIME"):
            return measured
        return measured or any(
            re.fullmatch(r"-?[\d.]+(e[-+]\d+)?|-?inf", text, re.IGNORECASE) for text in lost
        )

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        return sqlite_blocks.read(connection, selection, self, fast=True)

    def read_rows(self, connection: sa.Connection, selection: Selection) -> Blocks:
        return sqlite_blocks.read(connection, selection, self, fast=False)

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
                raise type_inference.TooNarrow(column.name)
            values = [float(value) if type(value) is int else value for value in values]
        return super().to_array(values, column)

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type in types.MOMENTS and values.type != types.to_arrow(column.type):
            return sqlite_times.convert(fit.fit(values, "VARCHAR"), column.type, column.unit)
        return super().convert(values, column)

    def clock(self, connection: sa.Connection) -> tuple[dt.datetime, dt.datetime]:
        return dt.datetime.now(dt.timezone.utc).replace(tzinfo=None), dt.datetime.now()

    def compare(self, expression: Expression, column: Column, compare: Comparison, value: Any) -> Expression:
        if isinstance(value, dt.date):
            return sqlite_times.condition(raw(expression), column.unit, compare, value)
        return super().compare(raw(expression), column, compare, value)

    def parameter(self, value: Any) -> Expression:
        is_wide = isinstance(value, int) and value not in types.integer_range("BIGINT")
        return bound(float(value) if isinstance(value, Decimal) or is_wide else value)

    def is_missing(self, expression: Expression, column: Column) -> Expression:
        missing = super().is_missing(expression, column)
        if column.type not in types.MOMENTS:
            return missing
        return missing | sqlite_times.is_no_time(raw(expression), column.unit)

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        found = sqlite_times.call("sql_source_date_part", raw(expression), column.unit, part)
        return sa.type_coerce(found, sa.BigInteger)

    def verbatim(self, expression: Expression, column: Column) -> Expression:
        return raw(expression).collate("BINARY")


def _folded(name: str) -> bytes:
    """SQLite ignores the case of ASCII letters in a name, and of no others."""
    return name.encode(errors="surrogatepass").lower()


def _md5(text: str | None) -> str | None:
    return None if text is None else hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _sampled_units(connection: sa.Connection, table: sa.Table) -> list[tuple[sa.Column[Any], str]]:
    """Each time column with the unit that the first and last rows suggest. A cursor needs it to read."""
    times = [column for column in table.columns if _declared_type(column.info["declared"]) in types.MOMENTS]
    if not times:
        return []
    values = (f"t.{duck.quote(column.name)}" for column in times)
    numbers = ", ".join(f"CASE WHEN typeof({v}) IN ('integer', 'real') THEN {v} END" for v in values)
    rows = f"SELECT {numbers} FROM {duck.quote(table.schema or 'main', table.name)} t"
    ends = (
        f"SELECT * FROM ({rows} ORDER BY t._rowid_ {way} LIMIT {_SAMPLED_ROWS})" for way in ("ASC", "DESC")
    )
    try:
        sample = Session.of(connection).driver.execute(" UNION ".join(ends)).fetchall()
    except sqlite3.OperationalError:  # such as a table with no rowid. A read that meets numbers measures them
        sample = []
    return [(column, sqlite_times.unit_of(row[at] for row in sample)) for at, column in enumerate(times)]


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


DIALECT = SqliteDialect

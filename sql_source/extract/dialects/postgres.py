"""PostgreSQL. Both readers take the server's own text for every value."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from sql_source.core import duck, types
from sql_source.core.schema import Column
from sql_source.extract.dialects import postgres_copy
from sql_source.extract.dialects.base import UNSIZED, Blocks, Dialect, Trouble, no_rows
from sql_source.extract.selection import Expression, Selection, bound, raw
from sql_source.extract.sizing import Extent

# LOCAL ends with the transaction, which keeps a user's Engine and a connection pooler unchanged.
_SETTINGS = {
    "transaction_read_only": "on",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "idle_in_transaction_session_timeout": "0",
}
# https://www.postgresql.org/docs/current/errcodes-appendix.html
_CANCELLED = ("57014", "40001", "72000")  # a time-out, a standby's recovery conflict, a snapshot too old
_TRANSIENT = ("08", "40P01", "53300", "55P03", "57P01", "57P02", "57P03", "57P05")
_TYPES: dict[Any, str] = {
    sa.SmallInteger: "SMALLINT",
    sa.BigInteger | pg.OID: "BIGINT",
    sa.Integer: "INTEGER",
    sa.REAL: "FLOAT",
    pg.INTERVAL: "INTERVAL",
    pg.MONEY: UNSIZED,  # its scale follows the server's locale
}
_ONLY_AS_TEXT_IN_LISTS = (UNSIZED, "BLOB", "INTERVAL")
_PARTITIONS = """
    SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relispartition AND EXISTS (
        SELECT FROM pg_inherits i JOIN pg_class parent ON parent.oid = i.inhparent
        WHERE i.inhrelid = c.oid AND parent.relnamespace = c.relnamespace
    ) AND coalesce(n.nspname = CAST(:schema AS text), pg_table_is_visible(c.oid))
"""
_BASE_TYPE = """
    WITH RECURSIVE chain(type, modifier, depth) AS (
        SELECT atttypid, atttypmod, 0 FROM pg_attribute
        WHERE attrelid = CAST(:table AS regclass) AND attname = :column
        UNION ALL
        SELECT typbasetype, typtypmod, depth + 1 FROM chain JOIN pg_type ON oid = type WHERE typtype = 'd'
    ) SELECT format_type(type, modifier) FROM chain ORDER BY depth DESC LIMIT 1
"""


class Postgres(Dialect):
    default_port = 5432

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "psycopg2"
        defaults = {"application_name": "sql-source"}
        if driver.startswith("psycopg"):
            defaults |= {"connect_timeout": "20", "keepalives_idle": "60", "client_encoding": "utf8"}
        url = url.set(drivername=f"postgresql+{driver}", query={**defaults, **url.query})
        return sa.create_engine(url, **options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        connection.execution_options(isolation_level="REPEATABLE READ")
        settings = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items())
        connection.exec_driver_sql(f"SELECT {settings}")
        yield

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection.cancel()

    def trouble(self, error: BaseException) -> Trouble | None:
        code = getattr(error, "pgcode", None) or getattr(error, "sqlstate", None) or ""
        if code in _CANCELLED or "conflict with recovery" in str(error):
            return "cancelled"
        return "transient" if code.startswith(_TRANSIENT) else None

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """Partitions are left out, since their rows arrive in the parent."""
        partitions = set(connection.scalars(sa.text(_PARTITIONS), {"schema": schema}))
        return [name for name in super().table_names(connection, schema) if name not in partitions]

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        super().reflect(connection, metadata, names)
        for table in metadata.tables.values():
            for column in table.columns:
                if isinstance(column.type, pg.DOMAIN):  # reflection loses its precision and time zone
                    name = connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")
                    spelled = connection.scalar(sa.text(_BASE_TYPE), {"table": name, "column": column.name})
                    column.type = _parse_type(spelled)

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        found = super().describe(sql, column)
        if not isinstance(column.type, sa.ARRAY):
            return found
        # The depth of an array is not part of its type, so it is measured. Keep the item's type for then.
        item = self.column_type(column.type.item_type)
        item = "VARCHAR" if item in _ONLY_AS_TEXT_IN_LISTS else item
        return Column(found.name, UNSIZED + item, "", found.source_type or "ARRAY[]", found.nullable)

    def describe_query(self, connection: sa.Connection, query: str) -> list[sa.Column[Any]]:
        description = connection.execute(sa.text(no_rows(query))).cursor.description
        columns = []
        for name, oid, _, _, precision, scale, _ in description:
            spelled = connection.scalar(sa.text(f"SELECT format_type({int(oid)}, NULL)"))
            sized = (
                spelled == "numeric" and precision and precision <= types.MAX_DIGITS and scale <= precision
            )
            columns.append(sa.Column(name, sa.NUMERIC(precision, scale) if sized else _parse_type(spelled)))
        return columns

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        own = next((type_ for family, type_ in _TYPES.items() if isinstance(declared, family)), None)
        usual = super().column_type(declared)
        return own or ("VARCHAR" if usual == UNSIZED and not isinstance(declared, sa.Numeric) else usual)

    def measure(self, connection: sa.Connection, selection: Selection) -> dict[str, Extent]:
        columns = selection.schema.columns
        rows = selection.select(*(selection.column(column.name) for column in columns)).subquery()
        found = connection.execute(sa.select(*map(_extent, rows.c, columns))).one()
        return {
            column.name: Extent(frozenset(map(str, numbers or ())))
            if _is_array(column)
            else Extent(frozenset(), *(number or 0 for number in numbers))
            for column, numbers in zip(columns, found, strict=True)
        }

    def sized(self, column: Column, extent: Extent) -> str:
        if not _is_array(column):
            return extent.exact_type()
        depths = extent.kinds - {"None"} or {"1"}
        if len(depths) > 1 or "0" in depths:
            return "VARCHAR"
        return column.type.removeprefix(UNSIZED) + "[]" * int(min(depths))

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        return measured and any(text.startswith(("{", "[")) or text[-1].isdigit() for text in lost)

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        if connection.dialect.driver not in ("psycopg2", "psycopg"):
            return self.read_rows(connection, selection)
        columns = selection.schema.columns
        query = selection.select(*(_wire(selection.column(c.name), c).label(None) for c in columns))
        return postgres_copy.read(connection, query, columns)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        # concat() prints a value as COPY does. A cast would trim CHAR, and add a mask to an address.
        value = _wire(expression, column)
        return raw(sa.case((sa.func.num_nulls(value) == 0, sa.func.concat(value))))

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type == "BLOB":
            return duck.compute("from_hex(v)", v=values.cast(pa.string())).column(0).combine_chunks()
        if column.source_type == "JSONB" and column.type == "JSON":  # the server has validated it
            return values
        return super().convert(values, column)

    def clock(self, connection: sa.Connection) -> tuple[dt.datetime, dt.datetime]:
        utc, wall = connection.exec_driver_sql("SELECT now() AT TIME ZONE 'UTC', localtimestamp").one()
        return utc, wall

    def parameter(self, value: Any) -> Expression:
        return bound(value)

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        zoned = column.type == types.TIMESTAMPTZ
        moment = sa.func.timezone("UTC", expression) if zoned else sa.cast(expression, sa.TIMESTAMP)
        whole = sa.func.date_trunc("second", moment)
        return sa.case((sa.func.isfinite(moment), super().date_part(part, whole, column)))


def _is_array(column: Column) -> bool:
    return column.source_type.endswith("]")


def _depth(array: Expression) -> Expression:
    """An array's depth: NULL when it is empty, and 0 when it does not start at 1, which a list cannot say."""
    return sa.case((sa.func.array_dims(array).regexp_match(r"\[(?!1:)"), 0), else_=sa.func.array_ndims(array))


def _extent(expression: Expression, column: Column) -> Expression:
    if _is_array(column):
        return sa.func.array_agg(_depth(expression).distinct())
    number = sa.cast(expression, sa.Numeric)
    largest = sa.func.max(sa.func.abs(number)).filter(sa.func.scale(number).is_not(None))  # finite ones
    whole = sa.func.length(sa.cast(sa.func.trunc(largest), sa.Text))
    return pg.array([whole, sa.func.max(sa.func.scale(number))], type_=sa.Integer)


def _wire(expression: Expression, column: Column) -> Expression:
    if column.type == "BLOB":
        return sa.func.encode(expression, "hex")
    if column.source_type == "MONEY":
        return sa.cast(expression, sa.Numeric)
    if column.type.endswith("[]"):
        depth = column.type.count("[")
        as_json = sa.cast(sa.func.to_json(sa.cast(expression, pg.ARRAY(sa.Text))), sa.Text)
        is_list = sa.func.coalesce(_depth(expression), depth) == depth
        return sa.case((is_list, as_json), else_=sa.cast(expression, sa.Text))
    return expression


def _parse_type(spelled: str) -> sa.types.TypeEngine[Any]:
    """A type from the server's spelling of it, as far as the choice of DuckDB type needs."""
    if spelled.endswith("[]"):
        return pg.ARRAY(_parse_type(spelled[:-2]))
    name, _, arguments = spelled.partition("(")
    if name == "numeric":
        return sa.NUMERIC(*map(int, filter(None, arguments.rstrip(")").split(","))))  # type: ignore[call-overload,no-any-return]
    if name.startswith("time"):
        return (sa.TIMESTAMP if name.startswith("timestamp") else sa.TIME)(
            timezone="with time zone" in spelled
        )
    known: dict[str, Any] = pg.base.ischema_names
    return known.get("interval" if name.startswith("interval") else name, sa.Text)()  # type: ignore[no-any-return]


DIALECT = Postgres()

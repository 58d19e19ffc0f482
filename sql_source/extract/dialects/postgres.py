"""PostgreSQL. Both readers take the server's own text for every value."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from sql_source.core import duck, types
from sql_source.core.config import locate
from sql_source.core.schema import Column
from sql_source.extract import fit
from sql_source.extract.dialects import postgres_columns, postgres_copy
from sql_source.extract.dialects.base import UNSIZED, Blocks, Comparison, Dialect, Trouble, select
from sql_source.extract.selection import Expression, Selection, bound, raw
from sql_source.extract.sizing import Extent

# LOCAL ends with the transaction, which keeps a user's Engine and a connection pooler unchanged.
_SETTINGS = {
    "transaction_read_only": "on",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "idle_in_transaction_session_timeout": "0",
}
# https://www.postgresql.org/docs/current/errcodes-appendix.html
_CANCELLED = ("57014", "25P04", "40001", "72000")  # time-outs, a standby's conflict, a snapshot too old
_TRANSIENT = ("08", "40P01", "53300", "55P03", "57P01", "57P02", "57P03", "57P05")
_TYPES: dict[Any, str] = {
    sa.SmallInteger: "SMALLINT",
    sa.BigInteger | pg.OID: "BIGINT",
    sa.Integer: "INTEGER",
    sa.REAL: "FLOAT",
    pg.INTERVAL: "INTERVAL",
    pg.MONEY: UNSIZED,  # its scale follows the server's locale
}
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_PARTITIONS = """
    SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relispartition AND EXISTS (
        SELECT FROM pg_inherits i JOIN pg_class parent ON parent.oid = i.inhparent
        WHERE i.inhrelid = c.oid AND parent.relnamespace = c.relnamespace
    ) AND coalesce(n.nspname = CAST(:schema AS text), pg_table_is_visible(c.oid))
"""
# A read of such a table includes its children's rows, among which its key may repeat.
_INHERITED = """
    SELECT c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'r' AND c.oid IN (SELECT inhparent FROM pg_inherits)
    AND coalesce(n.nspname = CAST(:schema AS text), pg_table_is_visible(c.oid))
"""
# Before version 14, each range of pages would scan the whole table. 100 stands in until it is analysed.
_PAGES = """
    SELECT pg_relation_size(oid) / CAST(current_setting('block_size') AS bigint),
        CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages ELSE 100 END
    FROM pg_class
    WHERE oid = CAST(:table AS regclass) AND relkind IN ('r', 'm') AND has_table_privilege(oid, 'SELECT')
        AND CAST(current_setting('server_version_num') AS int) >= 140000
"""


class Postgres(Dialect):
    default_port = 5432
    default_schema = "public"
    own_types = _TYPES
    shares_snapshots = indexes_row_comparisons = True

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "psycopg2"
        defaults = {"application_name": "sql-source"}
        if driver.startswith("psycopg"):
            defaults |= {"connect_timeout": "20", "keepalives_idle": "60", "client_encoding": "utf8"}
        paths = {key: locate(str(url.query[key])) for key in _TLS_FILES if url.query.get(key)}
        files = {key: str(path) for key, path in paths.items() if path.exists()}
        url = url.set(drivername=f"postgresql+{driver}", query={**defaults, **url.query, **files})
        return sa.create_engine(url, **options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        connection.execution_options(isolation_level="REPEATABLE READ")
        _set_locally(connection, _SETTINGS)
        yield

    def interrupt(self, driver_connection: Any) -> None:
        driver_connection.cancel()

    def trouble(self, error: BaseException) -> Trouble | None:
        code = getattr(error, "pgcode", None) or getattr(error, "sqlstate", None) or ""
        if code in _CANCELLED or "conflict with recovery" in str(error):
            return "cancelled"
        has_lost_snapshot = code in ("22023", "42704", "55000") and "snapshot" in str(error)
        return "transient" if code.startswith(_TRANSIENT) or has_lost_snapshot else None

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        """Partitions are left out, since their rows arrive in the parent."""
        partitions = set(connection.scalars(sa.text(_PARTITIONS), {"schema": schema}))
        return [name for name in super().table_names(connection, schema) if name not in partitions]

    def view_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        inspector: Any = sa.inspect(connection)
        others = inspector.get_materialized_view_names(schema), inspector.get_foreign_table_names(schema)
        return [*super().view_names(connection, schema), *others[0], *others[1]]

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        super().reflect(connection, metadata, names)
        parents = set(connection.scalars(sa.text(_INHERITED), {"schema": metadata.schema}))
        for table in metadata.tables.values():
            table.info["repeats_key"] = table.name in parents
            for column in table.columns:
                if isinstance(column.type, pg.DOMAIN):
                    column.type = postgres_columns.base_type(
                        connection, _quoted(connection, table), column.name
                    )

    def describe(self, sql: sa.Dialect, column: sa.Column[Any]) -> Column:
        found = super().describe(sql, column)
        if not isinstance(column.type, sa.ARRAY):
            return found
        # The depth of an array is not part of its type, so it is measured. Keep the item's type for then.
        item = self.column_type(column.type.item_type).replace(UNSIZED, "VARCHAR")
        declared = found.source_type.partition(" COLLATE ")[0] or "ARRAY[]"
        return replace(found, type=UNSIZED + item, source_type=declared)

    def describe_result(self, connection: sa.Connection, cursor: Any) -> list[sa.Column[Any]]:
        return postgres_columns.describe_result(connection, cursor)

    def column_type(self, declared: sa.types.TypeEngine[Any]) -> str:
        """Every type has an exact text, so only numbers need measuring."""
        found = super().column_type(declared)
        return "VARCHAR" if found == UNSIZED and not isinstance(declared, sa.Numeric | pg.MONEY) else found

    def measure(self, connection: sa.Connection, selection: Selection) -> dict[str, Extent]:
        return postgres_columns.measure(connection, selection)

    def sized(self, column: Column, extent: Extent) -> str:
        if not postgres_columns.is_array(column):
            return extent.exact_type()
        depths = extent.kinds - {"None"} or {"1"}
        if len(depths) > 1 or "0" in depths:
            return "VARCHAR"
        return column.type.removeprefix(UNSIZED) + "[]" * int(min(depths))

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        return measured and any(text.startswith(("{", "[")) or text[-1:].isdigit() for text in lost)

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        if connection.dialect.driver not in ("psycopg2", "psycopg"):
            return self.read_rows(connection, selection)
        encoding, _ = _encodings(connection)
        return postgres_copy.read(connection, select(selection, _wire), selection.schema.columns, encoding)

    def heeds_ctrl_c(self, connection: sa.Connection, selection: Selection) -> bool:
        return connection.dialect.driver in ("psycopg2", "psycopg")  # COPY has a thread of its own

    def read_rows(self, connection: sa.Connection, selection: Selection) -> Blocks:
        encoding, client = _encodings(connection)
        if encoding == client == "UTF8":
            return super().read_rows(connection, selection)
        # As bytes, the text gets past a client encoding that lacks some of its letters.
        query = select(
            selection, lambda value, column: sa.func.convert_to(self.for_rows(value, column), encoding)
        )
        return self.fetch_blocks(connection, query, selection.schema.columns)

    def for_rows(self, expression: Expression, column: Column) -> Expression:
        # concat() prints a value as COPY does. A cast would trim CHAR, and add a mask to an address.
        value = _wire(expression, column)
        return raw(sa.case((sa.func.num_nulls(value) == 0, sa.func.concat(value))))

    def convert(self, values: pa.Array, column: Column) -> pa.Array:
        if column.type.endswith("[]"):
            item = replace(column, type=column.type[:-2])
            return fit.fit_lists(values, column.type, lambda items: self.convert(items, item))
        if column.type == "BLOB":
            return duck.compute("from_hex(v[3:])", v=values.cast(pa.string())).column(0).combine_chunks()
        if column.source_type == "JSONB" and column.type == "JSON":  # the server has validated it
            return fit.fit(values, "VARCHAR")
        return super().convert(values, column)

    def now(self) -> tuple[Expression, Expression]:
        return sa.func.timezone("UTC", sa.func.now()), sa.func.localtimestamp()

    def compare(self, expression: Expression, column: Column, compare: Comparison, value: Any) -> Expression:
        if isinstance(expression.type, pg.OID):  # it would take a floor below zero for a large number
            expression = sa.cast(expression, sa.BigInteger)
        return super().compare(expression, column, compare, value)

    def parameter(self, value: Any) -> Expression:
        return bound(value)

    def boundary(self, expression: Expression, column: Column) -> Expression:
        return raw(sa.func.concat(expression))

    def export_snapshot(self, connection: sa.Connection) -> str | None:
        return str(connection.exec_driver_sql("SELECT pg_export_snapshot()").scalar())

    def join_snapshot(self, connection: sa.Connection, name: str) -> None:
        connection.rollback()  # it must come first in its transaction
        connection.exec_driver_sql(f"SET TRANSACTION SNAPSHOT '{name}'")
        # We might queue behind an ALTER that waits for the snapshot's holder, who waits for us.
        _set_locally(connection, {**_SETTINGS, "lock_timeout": "10s"})

    def pages(self, connection: sa.Connection, selection: Selection) -> tuple[int, float] | None:
        if not isinstance(selection.source, sa.Table):
            return None
        # This takes the lock that keeps VACUUM FULL from moving rows until the transaction ends.
        connection.execute(selection.first(0).count())
        found = connection.execute(sa.text(_PAGES), {"table": _quoted(connection, selection.source)}).first()
        return found and (found[0], found[1])

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        zoned = column.type == types.TIMESTAMPTZ
        moment = sa.func.timezone("UTC", expression) if zoned else sa.cast(expression, sa.TIMESTAMP)
        whole = sa.func.date_trunc("second", moment)
        return sa.case((sa.func.isfinite(moment), super().date_part(part, whole, column)))


def _set_locally(connection: sa.Connection, settings: dict[str, str]) -> None:
    calls = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    connection.exec_driver_sql(f"SELECT {calls}")


def _quoted(connection: sa.Connection, table: sa.Table) -> str:
    return connection.dialect.identifier_preparer.format_table(table).replace("%%", "%")


def _encodings(connection: sa.Connection) -> tuple[str, str]:
    """The one to ask for, and the client's. A SQL_ASCII database holds any bytes, which UTF8 would refuse."""
    if "encodings" not in connection.info:
        query = "SELECT current_setting('server_encoding'), current_setting('client_encoding')"
        connection.info["encodings"] = tuple(connection.exec_driver_sql(query).one())
    server, client = connection.info["encodings"]
    return server if server == "SQL_ASCII" else "UTF8", client


def _wire(expression: Expression, column: Column) -> Expression:
    if column.source_type == "MONEY":
        return sa.cast(expression, sa.Numeric)
    if column.type.endswith("[]"):
        depth = column.type.count("[")
        text = sa.cast(expression, sa.Text)
        # Casting the items one by one would trim CHAR, and add a mask to an address.
        items = text if column.source_type.startswith(("CHAR", "INET")) else expression
        as_json = sa.cast(sa.func.to_json(sa.cast(items, pg.ARRAY(sa.Text))), sa.Text)
        is_list = sa.func.coalesce(postgres_columns.depth(expression), depth) == depth
        return sa.case((is_list, as_json), else_=text)
    return expression


DIALECT = Postgres()

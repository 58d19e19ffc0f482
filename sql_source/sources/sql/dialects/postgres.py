"""PostgreSQL. Both readers take the server's own text for every value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql as pg

from sql_source.core import duck, types
from sql_source.core.config import locate
from sql_source.core.schema import Column
from sql_source.core.watchdog import hang_up
from sql_source.sources.sql.dialects import (
    postgres_address,
    postgres_columns,
    postgres_copy,
    postgres_errors,
    postgres_relations,
    postgres_session,
    postgres_transactions,
)
from sql_source.sources.sql.dialects.base import (
    CHANGED,
    UNSIZED,
    Blocks,
    Comparison,
    Dialect,
    ServerPosition,
    TableChanged,
    Trouble,
    driver_setting,
    identity_of,
    select,
)
from sql_source.sources.sql.dialects.postgres_columns import quoted
from sql_source.sources.sql.selection import Expression, Selection, bound, raw
from sql_source.sources.values import fit
from sql_source.sources.values.type_inference import ColumnStatistics

_TYPES: dict[Any, str] = {
    sa.SmallInteger: "SMALLINT",
    sa.BigInteger | pg.OID: "BIGINT",
    sa.Integer: "INTEGER",
    sa.REAL: "FLOAT",
    pg.INTERVAL: "INTERVAL",
    pg.MONEY: UNSIZED,  # its scale follows the server's locale
}
_LIBPQ = {
    "keepalives_idle": "60",
    "keepalives_interval": "10",
    "keepalives_count": "6",
    "client_encoding": "utf8",
}
_READ = "sql_source_read"  # in a connection's `info`
_ENDS = ("server", "client")
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
# Before version 14, each range of pages would scan the whole table. 100 stands in until it is analysed.
_PAGES = """
    SELECT pg_relation_size(oid) / CAST(current_setting('block_size') AS bigint),
        CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples / relpages ELSE 100 END
    FROM pg_class
    WHERE oid = CAST(:table AS regclass) AND relkind IN ('r', 'm') AND has_table_privilege(oid, 'SELECT')
        AND CAST(current_setting('server_version_num') AS int) >= 140000
"""


class PostgresDialect(Dialect):
    default_port = 5432
    default_schema = "public"
    own_types = _TYPES
    has_server_position = shares_snapshots = indexes_row_comparisons = True

    def address(self, url: sa.URL) -> str:
        return postgres_address.address(url)

    def create_engine(self, url: sa.URL, options: dict[str, Any]) -> sa.Engine:
        driver = url.drivername.partition("+")[2] or "psycopg2"
        defaults = {"application_name": "sql-source"}
        if driver.startswith("psycopg"):
            # It holds for each host, and must leave time to try the next.
            defaults |= _LIBPQ | {"connect_timeout": str(int(max(2, min(20, self.timeouts.read / 2))))}
            options = {"use_native_hstore": False, **options}  # we read its text, and need not look it up
        if driver == "psycopg":  # behind a pooler, a prepared statement would stay for other clients to meet
            options = {
                **options,
                "connect_args": {"prepare_threshold": None, **options.get("connect_args", {})},
            }
        paths = {key: locate(str(url.query[key])) for key in _TLS_FILES if url.query.get(key)}
        files = {key: str(path) for key, path in paths.items() if path.exists()}
        url = url.set(drivername=f"postgresql+{driver}", query={**defaults, **url.query, **files})
        return sa.create_engine(url, **options)

    @contextmanager
    def session(self, connection: sa.Connection) -> Iterator[None]:
        driver: Any = connection.connection.driver_connection
        connection.info.pop(_READ, None)
        if driver.autocommit:
            connection.execution_options(isolation_level="READ COMMITTED")
        with driver_setting(connection, "prepare_threshold", None):  # for a user's Engine
            postgres_session.begin(connection, self.timeouts)
            yield

    @contextmanager
    def single_read_session(self, connection: sa.Connection, rows: Selection) -> Iterator[None]:
        if not postgres_session.can_script(connection, rows):
            with self.read_session(connection, rows):
                yield
            return
        connection.info[_READ] = postgres_session.script(connection, rows, self.timeouts)
        # If psycopg2 has an isolation level, it spends a round trip on leaving autocommit.
        with (
            driver_setting(connection, "isolation_level", None),
            driver_setting(connection, "autocommit", True),
        ):
            try:
                yield
            except connection.dialect.loaded_dbapi.Error as error:
                if postgres_session.is_change(error):
                    raise TableChanged(CHANGED) from None
                raise

    def begin_read(self, connection: sa.Connection, rows: Selection) -> None:
        connection.info[_READ] = postgres_session.lock(connection, rows)

    def end_read(self, connection: sa.Connection) -> None:
        if isinstance(read := connection.info.pop(_READ, None), postgres_session.Read):
            postgres_session.finish(connection, read)

    def terminator(self, connection: sa.Connection) -> Callable[[sa.Connection], None] | None:
        return functools.partial(postgres_session.terminate, read=connection.info[_READ])

    def interrupt(self, driver_connection: Any) -> None:
        """Hang up. A cancel request would wait on a stalled network too, and stop every thread meanwhile."""
        hang_up(self.socket(driver_connection))

    def error_code(self, error: BaseException) -> Any:
        return postgres_errors.report(error).code or None

    def advice(self, error: BaseException) -> str | None:
        return postgres_errors.advice(error)

    def reason(self, error: BaseException) -> str:
        found = postgres_errors.report(error)
        return postgres_errors.reason(found) if found.code else super().reason(error)

    def trouble(self, error: BaseException) -> Trouble | None:
        return postgres_errors.trouble(error)

    def schema_names(self, connection: sa.Connection) -> list[str]:
        return sorted(
            set(super().schema_names(connection)) - postgres_relations.extension_schemas(connection)
        )

    def partitions(self, connection: sa.Connection, schemas: list[str]) -> set[tuple[str, str]]:
        return postgres_relations.partitions_under(connection, schemas)

    def table_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return _without_partitions(connection, schema, super().table_names(connection, schema))

    def view_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return _without_partitions(connection, schema, self._other_names(connection, schema))

    def readable_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        return super().table_names(connection, schema) + self._other_names(connection, schema)

    def _other_names(self, connection: sa.Connection, schema: str | None) -> list[str]:
        inspector: Any = sa.inspect(connection)
        others = inspector.get_materialized_view_names(schema), inspector.get_foreign_table_names(schema)
        return [*super().view_names(connection, schema), *others[0], *others[1]]

    def reflect(self, connection: sa.Connection, metadata: sa.MetaData, names: list[str]) -> None:
        # The definitions come first, so that a read notices a change from any later moment.
        found = postgres_relations.describe(connection, metadata.schema, names)
        foreign = [name for name, row in found.items() if row.kind == "f"]
        super().reflect(connection, metadata, [name for name in found if name not in foreign])
        for name in foreign:  # MetaData.reflect does not list them
            sa.Table(name, metadata, autoload_with=connection, resolve_fks=False)
        descendants = postgres_relations.descendants(connection, metadata.schema)
        for table in metadata.tables.values():
            relation = found[table.name]
            table.info["definition"] = relation.definition
            table.info["is_plain"] = relation.kind != "v"
            table.info["is_table"] = is_table = relation.kind in ("r", "p")
            table.info["identity"] = identity_of(relation.identity) if is_table else None
            table.info["has_row_versions"] = bool(relation.has_row_versions)
            if relation.has_row_versions and table.name not in descendants:
                table.info["bytes"] = relation.bytes
            table.info["descendants"] = descendants.get(table.name, {})
            # A read of a parent includes its children's rows, among which its key may repeat.
            table.info["repeats_key"] = table.name in descendants
            if table.name in descendants or relation.has_invalid_index:
                table.info["unique_keys"] = []
            for column in table.columns:
                if isinstance(column.type, pg.DOMAIN):
                    column.type = postgres_columns.base_type(
                        connection, quoted(connection, table), column.name
                    )

    def without_children(self, rows: Selection, names: Collection[str]) -> Selection:
        assert isinstance(rows.source, sa.Table)
        descendants = rows.source.info.get("descendants", {})
        if not (apart := sorted(oid for oid, name in descendants.items() if name in names)):
            return rows
        rows = rows.where(
            sa.literal_column("tableoid").not_in([sa.literal_column(str(oid)) for oid in apart])
        )
        key = tuple(str(column.name) for column in rows.source.primary_key)
        is_unique = len(apart) == len(descendants) and set(key) <= set(rows.schema.names)
        return replace(rows, schema=replace(rows.schema, key=key)) if is_unique else rows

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

    def measure(self, connection: sa.Connection, selection: Selection) -> dict[str, ColumnStatistics]:
        return postgres_columns.measure(connection, selection)

    def sized(self, column: Column, statistics: ColumnStatistics) -> str:
        if not postgres_columns.is_array(column):
            return statistics.exact_type()
        depths = statistics.kinds - {"None"} or {"1"}
        if len(depths) > 1 or "0" in depths:
            return "VARCHAR"
        return column.type.removeprefix(UNSIZED) + "[]" * int(min(depths))

    def may_widen(self, column: Column, lost: list[str], measured: bool) -> bool:
        return measured and any(text.startswith(("{", "[")) or text[-1:].isdigit() for text in lost)

    def read(self, connection: sa.Connection, selection: Selection) -> Blocks:
        if connection.dialect.driver not in ("psycopg2", "psycopg"):
            return self.read_rows(connection, selection)
        encoding, _ = _encodings(connection)
        interrupt = functools.partial(self.interrupt, connection.connection.driver_connection)
        statement, parameters = postgres_copy.statement(
            connection, select(selection, _selected_value), encoding
        )
        if isinstance(script := connection.info.get(_READ), postgres_session.Script):
            statement = script.around(statement)
        return postgres_copy.read(
            connection, statement, parameters, selection.schema.columns, encoding, interrupt
        )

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
        value = _selected_value(expression, column)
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

    def changed_since(self, mark: int) -> Expression:
        return postgres_transactions.changed_since(mark)

    def server_identity(self, connection: sa.Connection) -> str:
        return str(connection.scalar(sa.text("SELECT extract(epoch FROM pg_postmaster_start_time())")))

    def server_position(self, connection: sa.Connection) -> ServerPosition | None:
        return postgres_transactions.position(connection, self.timeouts)

    def parameter(self, value: Any) -> Expression:
        return bound(value)

    def boundary(self, expression: Expression, column: Column) -> Expression:
        return raw(sa.func.concat(expression))

    def export_snapshot(self, connection: sa.Connection) -> str | None:
        return str(connection.exec_driver_sql("SELECT pg_export_snapshot()").scalar())

    def join_snapshot(self, connection: sa.Connection, name: str) -> None:
        connection.rollback()  # it must come first in its transaction
        postgres_session.begin(connection, self.timeouts, name)

    def pages(self, connection: sa.Connection, selection: Selection) -> tuple[int, float] | None:
        if not isinstance(selection.source, sa.Table):
            return None
        found = connection.execute(sa.text(_PAGES), {"table": quoted(connection, selection.source)}).first()
        return found and (found[0], found[1])

    def date_part(self, part: str, expression: Expression, column: Column) -> Expression:
        zoned = column.type == types.TIMESTAMPTZ
        moment = sa.func.timezone("UTC", expression) if zoned else sa.cast(expression, sa.TIMESTAMP)
        whole = sa.func.date_trunc("second", moment)
        return sa.case((sa.func.isfinite(moment), super().date_part(part, whole, column)))


def _without_partitions(connection: sa.Connection, schema: str | None, names: list[str]) -> list[str]:
    """Leave out partitions, since their rows are read through their parent."""
    partitions = postgres_relations.partitions(connection, schema)
    return [name for name in names if name not in partitions]


def _encodings(connection: sa.Connection) -> tuple[str, str]:
    """Return the encoding to read text in, and the client's encoding.

    A SQL_ASCII database may hold any bytes, which a conversion to UTF8 would refuse.
    """
    driver: Any = connection.connection.driver_connection
    if connection.dialect.driver == "psycopg2":  # it was told them as it connected
        connection.info["encodings"] = [driver.get_parameter_status(f"{end}_encoding") for end in _ENDS]
    elif "encodings" not in connection.info:
        query = "SELECT current_setting('server_encoding'), current_setting('client_encoding')"
        connection.info["encodings"] = tuple(connection.exec_driver_sql(query).one())
    server, client = connection.info["encodings"]
    return server if server == "SQL_ASCII" else "UTF8", client


def _selected_value(expression: Expression, column: Column) -> Expression:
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


DIALECT = PostgresDialect

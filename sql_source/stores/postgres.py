"""PostgreSQL. Rows go in through COPY, as CSV that Arrow writes."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar

import pyarrow.csv
import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.load import state
from sql_source.stores import lending
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore

_TYPES = {
    **{name: name for name in ("BOOLEAN", "SMALLINT", "INTEGER", "BIGINT", "DATE", "TIME", "UUID", "JSON")},
    "DECIMAL": "NUMERIC",
    "FLOAT": "REAL",
    "DOUBLE": "DOUBLE PRECISION",
    "VARCHAR": "TEXT",
    "TIMESTAMP": "TIMESTAMP",
    types.TIMESTAMPTZ: "TIMESTAMPTZ",
}
_ARRAYS = {f"{name}[]": f"{spelled}[]" for name, spelled in _TYPES.items() if name not in ("DECIMAL", "JSON")}
_NUL = "the character NUL in text"


class PostgresStore(SqlStore):
    declared: Any = {**_TYPES, **_ARRAYS, "BLOB": "BYTEA", "INTERVAL": "INTERVAL"}  # noqa: RUF012
    lacks: ClassVar[Any] = {
        "VARCHAR": (_NUL, "contains({0}, chr(0))"),
        "VARCHAR[]": (_NUL, "contains(array_to_string({0}, ''), chr(0))"),
    }
    lossy = rf"{SqlStore.lossy}|^JSONB|^MONEY|^NUMERIC$|^INTERVAL \w|\]$"

    def _open(self, write: bool) -> None:
        if self.server.engine.dialect.driver not in ("psycopg2", "psycopg"):
            raise ConfigError("COPY needs psycopg2 or psycopg. Start the URL with postgresql://.")
        super()._open(write)

    def _name_problem(self, name: str) -> str | None:
        return "it is over 63 bytes long" if len(name.encode()) > 63 else None

    def _carrier(self, table: str, column: Column) -> str:
        if table == state.TABLE.name and column.type == "JSON":  # it may hold NaN, which is not strict JSON
            return "VARCHAR"
        return super()._carrier(table, column)

    def _use_dataset(self, connection: sa.Connection) -> None:
        run(connection, f"SET LOCAL search_path = {self.quote(self.dataset)}, public")

    def _begin(self, connection: sa.Connection) -> None:
        run(
            connection,
            f"SET LOCAL lock_timeout = {max(int(self.server.patience * 1000), 1)}; SET LOCAL DateStyle = ISO; "
            "SET LOCAL IntervalStyle = postgres; SET LOCAL idle_in_transaction_session_timeout = 0",
        )

    def _holdable(self, table: StoredTable, columns: Sequence[Carried], rows: str) -> str:
        if table.name.startswith("_sql_source_"):  # a message may quote a NUL, and must still be recorded
            texts = (duck.quote(column.name) for column in columns if column.type == "VARCHAR")
            spelled = ", ".join(rf"replace({name}, chr(0), '\0') AS {name}" for name in texts)
            rows = f"(SELECT * REPLACE ({spelled}) FROM {rows})"
        return super()._holdable(table, columns, rows)

    def _insert(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        names = ", ".join(self.quote(column.name) for column in columns)
        statement = f"COPY {target} ({names}) FROM STDIN (FORMAT csv, ENCODING 'UTF8')"
        driver: Any = connection.connection.driver_connection
        csv = self._csv(f"SELECT {', '.join(map(_spelled, columns))} FROM {rows}")
        with closing(threads.prefetched(csv, lambda: None)) as blocks, driver.cursor() as cursor:
            if connection.dialect.driver == "psycopg2":
                _Blocks(blocks).copy(cursor, statement)
                return
            with cursor.copy(statement) as copy:
                for block in blocks:
                    copy.write(block)

    def _csv(self, query: str) -> Generator[bytes, None, None]:
        for batch in lending.batches(self, query):
            text = io.BytesIO()
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            if len(batch):
                yield text.getvalue()

    def _deletion(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> str:
        # Without statistics on the keys, the planner might scan the table.
        return f"ANALYZE {keys}; {super()._deletion(target, keys, equal, null)}"

    def _equal(self, column: Carried, left: str, right: str) -> str:
        return f"{left}::text = {right}::text" if column.carrier == "JSON" else f"{left} = {right}"

    def _index_parts(self, columns: Sequence[Carried]) -> list[str]:
        return super()._index_parts([column for column in columns if column.carrier != "JSON"])


class _Blocks:
    """What psycopg2 takes for a file. It would replace an error raised in `read` with its own."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._error: BaseException | None = None

    def copy(self, cursor: Any, statement: str) -> None:
        try:
            cursor.copy_expert(statement, self)
        except Exception as error:
            raise self._error or error from None

    def read(self, _size: int) -> bytes:
        try:
            return next(self._blocks, b"")
        except BaseException as error:
            self._error = error
            raise


def _spelled(column: Carried) -> str:
    """A value as COPY reads it."""
    name = duck.quote(column.name)
    if column.carrier == "BLOB":
        return rf"'\x' || hex({name})"
    if column.carrier.endswith("[]"):
        item = r"""coalesce('"' || replace(replace(x::VARCHAR, '\', '\\'), '"', '\"') || '"', 'NULL')"""
        items = f"array_to_string(list_transform({name}, lambda x: {item}), ',')"
        return f"CASE WHEN {name} IS NOT NULL THEN concat('{{', {items}, '}}') END"
    return name if column.carrier in types.INTEGERS else f"CAST({name} AS VARCHAR)"


STORE = PostgresStore

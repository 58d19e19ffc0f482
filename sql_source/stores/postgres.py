"""PostgreSQL. Rows go in through COPY, as CSV that Arrow writes."""

from __future__ import annotations

import io
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import pyarrow.csv
import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import ConfigError
from sql_source.core.schema import Column
from sql_source.load import state
from sql_source.load.store import STAGE_PREFIX
from sql_source.stores import lending
from sql_source.stores.capacity import NUL, Capacity, Lack
from sql_source.stores.carriers import Carried
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore
from sql_source.stores.writer import Job, Writer

_MANY_ROWS = 200_000
_STREAMS = 3
_ITEMS = {
    **{
        name: name
        for name in ("BOOLEAN", "SMALLINT", "INTEGER", "BIGINT", "DATE", "TIME", "TIMESTAMP", "UUID")
    },
    "FLOAT": "REAL",
    "DOUBLE": "DOUBLE PRECISION",
    "VARCHAR": "TEXT",
    types.TIMESTAMPTZ: "TIMESTAMPTZ",
}
_CAPACITY = Capacity(
    declared={
        **_ITEMS,
        **{f"{item}[]": f"{spelled}[]" for item, spelled in _ITEMS.items()},
        "DECIMAL": "NUMERIC",
        "BLOB": "BYTEA",
        "INTERVAL": "INTERVAL",
        "JSON": "JSON",  # JSONB would reorder keys and respell numbers
    },
    lacks={"VARCHAR": NUL, "VARCHAR[]": Lack(NUL.words, "contains(array_to_string({0}, ''), chr(0))")},
    lossy=r"^CHAR\b|^TIME\w*\([0-5]\)|^INTERVAL.|^JSONB|\]$",
)


class PostgresWriter(Writer):
    def build(self, target: str, job: Job) -> None:
        """One COPY keeps one of the server's cores busy, so several fill a large new table, aside."""
        store, (write, *others) = self.store, job.edit.writes
        with store.cursor() as db:
            is_large = write.insert and duck.count(db, write.insert.relation) >= _MANY_ROWS
        if job.kept or others or not (write.insert and is_large):
            super().build(target, job)
            return
        aside, columns = store.label(store.scratch()), job.new.pick(write.insert.columns)
        rows = self.checked(job.new.name, columns, write.insert.relation)
        with store.writing() as connection:
            PostgresWriter(store, connection).create(aside, job.new.columns)

        def copy() -> None:
            with store.writing() as connection, closing(blocks):  # the first to fail stops the others
                PostgresWriter(store, connection)._copy(aside, columns, blocks)

        with ThreadPoolExecutor(_STREAMS) as pool, closing(_Blocks(self._csv(columns, rows))) as blocks:
            for stream in [pool.submit(copy) for _ in range(_STREAMS)]:
                stream.result()
        self.run(f"ALTER TABLE {aside} RENAME TO {store.quote(job.new.name)}")

    def record(self, jobs: Sequence[Job]) -> None:
        super().record(jobs)
        for name in self.store.catalog.names(self.connection):
            if name.startswith(STAGE_PREFIX):  # left aside by a commit that failed
                self.run(f"DROP TABLE {self.store.label(name)}")

    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        with closing(_Blocks(self._csv(columns, rows))) as blocks:
            self._copy(target, columns, blocks)

    def checked(self, table: str, columns: Sequence[Carried], rows: str) -> str:
        texts = [duck.quote(column.name) for column in columns if column.type == "VARCHAR"]
        if texts and table.startswith("_sql_source_"):  # a message may quote a NUL, and must be recorded
            spelled = ", ".join(rf"replace({name}, chr(0), '\0') AS {name}" for name in texts)
            rows = f"(SELECT * REPLACE ({spelled}) FROM {rows})"
        return super().checked(table, columns, rows)

    def delete_keys(self, target: str, keys: str, equal: Sequence[Carried], null: Sequence[Carried]) -> None:
        self.analyze(keys)
        super().delete_keys(target, keys, equal, null)

    def equal(self, column: Carried, left: str, right: str) -> str:
        return f"{left}::text = {right}::text" if column.carrier == "JSON" else f"{left} = {right}"

    def index_parts(self, key: Sequence[Carried]) -> dict[str, str]:
        return super().index_parts([column for column in key if column.carrier != "JSON"])

    def analyze(self, target: str) -> None:
        self.run(f"ANALYZE {target}")

    def _copy(self, target: str, columns: Sequence[Carried], blocks: _Blocks) -> None:
        statement = f"COPY {target} ({self.names(columns)}) FROM STDIN (FORMAT csv, ENCODING 'UTF8')"
        driver: Any = self.connection.connection.driver_connection
        with driver.cursor() as cursor:
            if self.connection.dialect.driver == "psycopg":
                with cursor.copy(statement) as copy:
                    while block := blocks.read():
                        copy.write(block)
                return
            try:
                cursor.copy_expert(statement, blocks)
            except Exception as error:  # psycopg2 hides one that `read` raised
                raise blocks.error or error from None

    def _csv(self, columns: Sequence[Carried], rows: str) -> Generator[bytes, None, None]:
        query = f"SELECT {', '.join(map(_spelled, columns))} FROM {rows}"
        for batch in filter(len, lending.batches(self.store, query)):
            text = io.BytesIO()
            pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False))
            yield text.getvalue()


class PostgresStore(SqlStore):
    capacity, writer, isolation = _CAPACITY, PostgresWriter, "READ COMMITTED"

    def _open(self, write: bool) -> None:
        if self.server.engine.dialect.driver not in ("psycopg2", "psycopg"):
            raise ConfigError("COPY needs psycopg2 or psycopg. Start the URL with postgresql://.")
        super()._open(write)

    def _name_problem(self, name: str) -> str | None:
        return "it is over 63 bytes long" if len(name.encode()) > 63 else None

    def _carrier(self, table: str, column: Column) -> str:
        if table == state.TABLE.name and column.type == "JSON":  # it may hold NaN, which strict JSON lacks
            return "VARCHAR"
        return super()._carrier(table, column)

    def _use_dataset(self, connection: sa.Connection) -> None:
        run(connection, f"SET LOCAL search_path = {self.quote(self.dataset)}, public")

    def _begin(self, connection: sa.Connection) -> None:
        run(
            connection,
            f"SET LOCAL lock_timeout = {max(int(self.server.patience * 1000), 1)}; "
            "SET LOCAL DateStyle = 'ISO, YMD'; SET LOCAL IntervalStyle = postgres; "
            "SET LOCAL idle_in_transaction_session_timeout = 0",
        )


class _Blocks:
    """CSV as a file that several threads may read, each getting whole rows. It is written a little ahead."""

    def __init__(self, blocks: Generator[bytes, None, None]) -> None:
        self.error: BaseException | None = None
        self._blocks, self._turn = threads.prefetched(blocks, lambda: None), threading.Lock()

    def read(self, _size: int = -1) -> bytes:
        with self._turn:
            try:
                return next(self._blocks, b"")
            except BaseException as error:
                self.error = error
                raise

    def close(self) -> None:
        with self._turn:
            self._blocks.close()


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

"""PostgreSQL. Rows go in through COPY."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column
from sql_source.load import state
from sql_source.load.store import STAGE_PREFIX
from sql_source.stores import carriers, catalog, postgres_formats
from sql_source.stores.capacity import NUL, Capacity, Lack
from sql_source.stores.carriers import Carried
from sql_source.stores.postgres_formats import Format
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore
from sql_source.stores.writer import Job, Writer

_MANY_ROWS = 200_000
_STREAMS = 3
_PART_BYTES = 2**18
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
_CASCADING = """
    SELECT relname FROM pg_constraint JOIN pg_class t ON t.oid = confrelid
    JOIN pg_namespace s ON s.oid = relnamespace WHERE nspname = :schema AND confdeltype IN ('c', 'n', 'd')
"""


class PostgresWriter(Writer):
    def build(self, target: str, job: Job) -> None:
        """One COPY keeps one of the server's cores busy, so several fill a large new table, aside."""
        store, (write, *others) = self.store, job.edit.writes
        is_plain = not (job.kept or others or job.new.name.startswith(catalog.OURS))
        with store.cursor() as db:
            is_large = is_plain and write.insert and duck.count(db, write.insert.relation) >= _MANY_ROWS
        if not (is_large and write.insert):
            super().build(target, job)
            return
        aside, columns = store.label(store.scratch()), job.new.pick(write.insert.columns)
        with store.writing() as connection:
            PostgresWriter(store, connection).create(aside, job.new.columns)
        try:
            self._insert_in_streams(aside, columns, carriers.encoded(write.insert.relation, columns))
        except DestinationError:  # the server refuses NUL itself, so only now is a search for it worthwhile
            self.checked(job.new.name, columns, write.insert.relation)
            raise
        self.run(f"ALTER TABLE {aside} RENAME TO {store.quote(job.new.name)}")

    def record(self, jobs: Sequence[Job]) -> None:
        super().record(jobs)
        for name in self.store.catalog.names(self.connection):
            if name.startswith(STAGE_PREFIX):  # left aside by a commit that failed
                self.run(f"DROP TABLE {self.store.label(name)}")

    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        form = self._format(columns)
        with closing(self._ahead(columns, form, rows)) as blocks:
            self._copy(target, columns, form, blocks)

    def checked(self, table: str, columns: Sequence[Carried], rows: str) -> str:
        texts = [duck.quote(column.name) for column in columns if column.type == "VARCHAR"]
        if texts and table.startswith(catalog.OURS):  # a message may quote a NUL, and must be recorded
            spelled = ", ".join(rf"replace({name}, chr(0), '\0') AS {name}" for name in texts)
            rows = f"(SELECT * REPLACE ({spelled}) FROM {rows})"
        return super().checked(table, columns, rows)

    def equal(self, column: Carried, left: str, right: str) -> str:
        if column.carrier == "VARCHAR" and column.foreign_type is not None:  # its collation may ignore case
            return f'{left} = {right} AND {left} = {right} COLLATE "C"'
        return f"{left}::text = {right}::text" if column.carrier == "JSON" else f"{left} = {right}"

    def cascading(self) -> Iterable[str]:
        return self.connection.scalars(sa.text(_CASCADING), {"schema": self.store.schema})

    def index_parts(self, key: Sequence[Carried]) -> dict[str, str]:
        return super().index_parts([column for column in key if column.carrier != "JSON"])

    def analyze(self, target: str) -> None:
        self.run(f"ANALYZE {target}")

    def _insert_in_streams(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        form = self._format(columns)

        def copy() -> None:
            with self.store.writing() as connection, closing(blocks):  # the first to fail stops the others
                PostgresWriter(self.store, connection)._copy(target, columns, form, blocks)

        with (
            ThreadPoolExecutor(_STREAMS) as pool,
            closing(_Shared(self._ahead(columns, form, rows))) as blocks,
        ):
            for stream in [pool.submit(copy) for _ in range(_STREAMS)]:
                stream.result()

    def _format(self, columns: Sequence[Carried]) -> Format:
        driver: Any = self.connection.connection.driver_connection
        return postgres_formats.choose(columns, driver.info.parameter_status("client_encoding"))

    def _ahead(self, columns: Sequence[Carried], form: Format, rows: str) -> Generator[pa.Buffer, None, None]:
        """Blocks of whole rows, which a thread writes a little ahead."""
        batches = self.batches(f"SELECT {', '.join(map(form.select, columns))} FROM {rows}")
        return threads.prefetched((form.write(batch, columns) for batch in batches), lambda: None)

    def _copy(
        self, target: str, columns: Sequence[Carried], form: Format, blocks: Iterable[pa.Buffer]
    ) -> None:
        statement = f"COPY {target} ({self.names(columns)}) FROM STDIN ({form.options})"
        driver: Any = self.connection.connection.driver_connection
        file = _File(chain([form.header], blocks, [form.trailer]))
        with driver.cursor() as cursor:
            if self.connection.dialect.driver == "psycopg":
                with cursor.copy(statement) as copy:
                    while data := file.read():
                        copy.write(data)
                return
            try:
                cursor.copy_expert(statement, file)
            except Exception as error:  # psycopg2 hides one that `read` raised
                raise file.error or error from None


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


class _Shared:
    """Blocks that several threads take in turn."""

    def __init__(self, blocks: Generator[pa.Buffer, None, None]) -> None:
        self._blocks, self._turn = blocks, threading.Lock()

    def __iter__(self) -> _Shared:
        return self

    def __next__(self) -> pa.Buffer:
        with self._turn:
            return next(self._blocks)

    def close(self) -> None:
        with self._turn:
            self._blocks.close()


class _File:
    """Blocks as a file, read in parts that a socket takes at once."""

    def __init__(self, blocks: Iterable[pa.Buffer]) -> None:
        self.error: BaseException | None = None
        self._parts = (b[at : at + _PART_BYTES] for b in blocks for at in range(0, len(b), _PART_BYTES))

    def read(self, _size: int = -1) -> bytes:
        try:
            return bytes(next(self._parts, b""))
        except BaseException as error:
            self.error = error
            raise


STORE = PostgresStore

"""PostgreSQL. Rows go in through COPY."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain
from typing import Any, cast

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core import duck, threads, types
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.schema import Column
from sql_source.destinations import state, storage_types
from sql_source.destinations.sql import catalog, postgres_dependents, postgres_formats
from sql_source.destinations.sql.capabilities import NUL, Capabilities, Unsupported
from sql_source.destinations.sql.catalog import Catalog
from sql_source.destinations.sql.dataset import SqlDataset
from sql_source.destinations.sql.postgres_formats import Format
from sql_source.destinations.sql.server import first_row, run
from sql_source.destinations.sql.store import SqlStore
from sql_source.destinations.sql.writer import StoredIndex, TableChange, Writer
from sql_source.destinations.storage_types import StoredColumn
from sql_source.sources.sql.dialects import postgres_session
from sql_source.workspace.workspace import STAGE_PREFIX

_MANY_ROWS = 200_000
_STREAMS = 3
_PART_BYTES = 2**18
_MOST_KEY_BYTES = 2000  # a B-tree's entry takes 2,704, headers included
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
_CAPABILITIES = Capabilities(
    declared={
        **_ITEMS,
        **{f"{item}[]": f"{declared}[]" for item, declared in _ITEMS.items()},
        "DECIMAL": "NUMERIC",
        "BLOB": "BYTEA",
        "INTERVAL": "INTERVAL",
        "JSON": "JSON",  # JSONB would reorder keys and reformat numbers
    },
    unsupported={
        "VARCHAR": NUL,
        "VARCHAR[]": Unsupported(NUL.words, "contains(array_to_string({0}, ''), chr(0))"),
    },
    lossy=r"^CHAR\b|^TIME\w*\([0-5]\)|^INTERVAL.|^NUMERIC\(\d+, ?-|^JSONB|\]$",
)
_SETTINGS = {
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "array_nulls": "on",
    "idle_in_transaction_session_timeout": "0",
    "row_security": "off",  # a policy that would hide rows from a DELETE is then an error
}
_CASCADING = """
    SELECT relname FROM pg_constraint JOIN pg_class t ON t.oid = confrelid
    JOIN pg_namespace s ON s.oid = relnamespace WHERE nspname = :schema AND confdeltype IN ('c', 'n', 'd')
"""
_INDEXES = """
    SELECT t.relname, i.relname, ARRAY(
        SELECT CAST(attname AS text) FROM unnest(indkey) WITH ORDINALITY k (number, place)
        LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number ORDER BY place
    ), (SELECT amname = 'hash' FROM pg_am WHERE oid = i.relam)
    FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
        JOIN pg_namespace s ON s.oid = t.relnamespace
    WHERE nspname = :schema AND indisvalid
"""
# Whether the login may make temporary tables, whether a new table would be published,
# the published tables from which nothing can be deleted, and those with a rule or a BEFORE ROW trigger.
_SITUATION = """
    SELECT has_database_privilege(current_database(), 'TEMP'),
        EXISTS (SELECT FROM pg_publication_tables WHERE schemaname = :schema AND tablename = :catalog),
        ARRAY(
            SELECT DISTINCT CAST(relname AS text) FROM pg_publication_tables
            JOIN pg_namespace s ON nspname = schemaname
            JOIN pg_class t ON relnamespace = s.oid AND relname = tablename
            WHERE schemaname = :schema AND relreplident = 'd' AND pg_has_role(relowner, 'USAGE')
                AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND indisprimary)
        ),
        ARRAY(
            SELECT CAST(relname AS text) FROM pg_class t JOIN pg_namespace s ON s.oid = relnamespace
            WHERE nspname = :schema
                AND (relhasrules OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = t.oid AND tgtype & 3 = 3))
        )
"""


class PostgresCatalog(Catalog):
    def names(self, connection: sa.Connection) -> list[str]:
        return sa.inspect(connection).get_table_names(self._schema)  # a missing schema is no error


class PostgresWriter(Writer):
    def __init__(self, store: SqlDataset, connection: sa.Connection) -> None:
        super().__init__(store, connection)
        self._known_indexes: dict[str, list[Any]] | None = None  # of all tables, until DDL changes one
        self._newly_indexed: list[str] = []

    def publish(self, changes: Sequence[TableChange]) -> None:
        super().publish(changes)
        names = self.store.catalog.names(self.connection)
        # The stages are this commit's keys, and what a commit that failed has left.
        stages = [f"DROP TABLE {self.store.label(name)}" for name in names if name.startswith(STAGE_PREFIX)]
        if statements := [*stages, *(f"ANALYZE {target}" for target in self._newly_indexed)]:
            self.run("; ".join(statements))

    def build(self, target: str, change: TableChange) -> None:
        """A COPY uses one of the server's cores, so several fill a large new table before a rename."""
        store, (write, *others) = self._store, change.edit.writes
        # A subscriber would get the rows under the name that the table has while it is filled.
        is_plain = not (
            change.old or others or change.new.name.startswith(catalog.OURS) or store.is_published
        )
        with store.cursor() as db:
            is_large = is_plain and write.insert and duck.count(db, write.insert.relation) >= _MANY_ROWS
        if not (is_large and write.insert):
            super().build(target, change)
            return
        temporary, columns = store.label(store.scratch()), change.new.pick(write.insert.columns)
        with store.writing() as connection:
            PostgresWriter(store, connection).create(temporary, change.new.columns)
        try:
            self._insert_in_streams(temporary, columns, storage_types.encoded(write.insert.relation, columns))
        except DestinationError:  # the server refuses NUL itself, so only now is a search for it worthwhile
            self.checked(change.new.name, columns, write.insert.relation)
            raise
        self.run(f"ALTER TABLE {temporary} RENAME TO {store.quote(change.new.name)}")

    def create(self, target: str, columns: Sequence[StoredColumn], kind: str = "TABLE") -> None:
        super().create(target, columns, kind)
        if kind == "TABLE" and self._store.is_published:
            self.run(f"ALTER TABLE {target} REPLICA IDENTITY FULL")

    def create_keys(self, columns: Sequence[StoredColumn]) -> str:
        if self._store.has_temporary_tables:
            name = self.store.quote(self.store.scratch())
            self.run(f"CREATE TEMPORARY TABLE {name} ({self.definitions(columns)}) ON COMMIT DROP")
        else:
            self.create(name := self.store.label(self.store.scratch()), columns, "UNLOGGED TABLE")
        return name

    def drop_keys(self, keys: str) -> None:
        """They go when the commit ends."""

    def delete_matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> int:
        self.run(f"ANALYZE {keys}")  # or the planner may scan the table for a few keys
        return super().delete_matching(target, keys, equal, null)

    def declaration(self, column: StoredColumn) -> str:
        """A decimal of 38 digits may have got its scale from the values so far, so it is given none."""
        return "NUMERIC" if column.storage_type.startswith("DECIMAL(38,") else super().declaration(column)

    def is_declared_alike(self, was: StoredColumn, now: StoredColumn) -> bool:
        return (was.has_any_scale and now.storage_type.startswith("DECIMAL")) or super().is_declared_alike(
            was, now
        )

    def alter(self, target: str, change: TableChange) -> None:
        super().alter(target, change)
        if change.changes_shape:
            self._known_indexes = None

    def drop_index(self, target: str, name: str) -> None:
        super().drop_index(target, name)
        self._known_indexes = None

    def retype(self, target: str, change: TableChange, columns: Sequence[StoredColumn]) -> None:
        using = "USING NULL" if change.edit.replace else ""  # there are no rows, and there may be no cast
        clauses = (f"ALTER {self.store.quote(c.name)} TYPE {self.declaration(c)} {using}" for c in columns)
        with postgres_dependents.recreated(self.connection, target, [column.name for column in columns]):
            self.run(f"ALTER TABLE {target} {', '.join(clauses)}")

    def dependents(self, target: str, change: TableChange, column: StoredColumn) -> list[str]:
        return postgres_dependents.of_column(self.connection, target, column.name)

    def fill(self, target: str, change: TableChange) -> None:
        """First drop an index of ours that would refuse the rows."""
        if (
            change.old
            and not change.new.name.startswith(catalog.OURS)
            and any(map(_is_unbounded, change.new.columns))
        ):
            for name, columns, is_hash in self._indexes(target):
                if name.startswith(catalog.OURS) and not is_hash and self._too_long(change, columns):
                    self.drop_index(target, name)
        super().fill(target, change)

    def index(self, target: str, change: TableChange) -> None:
        """A key that is too long for a B-tree gets a hash index on its longest column."""
        key = change.edit.table.key
        if change.new.is_foreign or change.new.name.startswith(catalog.OURS):
            return super().index(target, change)
        unbounded = [[column.name] for column in change.new.pick(key) if _is_unbounded(column)]
        found = self._indexes(target) if change.old and unbounded else []
        if any(is_hash and columns in unbounded for _, columns, is_hash in found):
            return None
        if longest := self._too_long(change, key):
            return self.create_index(target, f"USING hash ({self.store.quote(longest)})")
        return super().index(target, change)

    def indexes(self, target: str, change: TableChange) -> list[StoredIndex]:
        return [StoredIndex(name, columns) for name, columns, _ in self._indexes(target)]

    def create_index(self, target: str, definition: str) -> None:
        super().create_index(target, definition)
        self._newly_indexed.append(target)

    def insert(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        form = self._format(columns)
        with closing(self._encoded_blocks(columns, form, rows)) as blocks:
            self._copy(target, columns, form, blocks)

    def checked(self, table: str, columns: Sequence[StoredColumn], rows: str) -> str:
        texts = [duck.quote(column.name) for column in columns if column.type == "VARCHAR"]
        if texts and table.startswith(catalog.OURS):  # a message may quote a NUL, and must be recorded
            escaped = ", ".join(rf"replace({name}, chr(0), '\0') AS {name}" for name in texts)
            rows = f"(SELECT * REPLACE ({escaped}) FROM {rows})"
        return super().checked(table, columns, rows)

    def equal(self, column: StoredColumn, left: str, right: str) -> str:
        if column.storage_type == "VARCHAR" and column.foreign_type is not None:
            # Its collation may ignore case.
            return f'{left} = {right} AND {left} = {right} COLLATE "C"'
        return f"{left}::text = {right}::text" if column.storage_type == "JSON" else f"{left} = {right}"

    def cascading(self) -> Iterable[str]:
        return self.connection.scalars(sa.text(_CASCADING), {"schema": self.store.schema})

    def intercepted(self) -> Iterable[str]:
        return self._store.intercepted

    def index_parts(self, key: Sequence[StoredColumn]) -> dict[str, str]:
        return super().index_parts([column for column in key if column.storage_type != "JSON"])

    @property
    def _store(self) -> PostgresStore:
        return cast(PostgresStore, self.store)

    def _indexes(self, target: str) -> Sequence[Any]:
        if self._known_indexes is None:
            self._known_indexes = {}
            for table, *index in self.connection.execute(sa.text(_INDEXES), {"schema": self.store.schema}):
                self._known_indexes.setdefault(self.store.label(table), []).append(index)
        return self._known_indexes.get(target, [])

    def _too_long(self, change: TableChange, key: Sequence[str]) -> str | None:
        """The longest column of a key, if the rows to be inserted may not fit in a B-tree on that key."""
        unbounded = {column.name.lower(): column for column in change.new.pick(key) if _is_unbounded(column)}
        for rows in filter(None, (write.insert for write in change.edit.writes)):
            if columns := [unbounded[name] for name in map(str.lower, rows.columns) if name in unbounded]:
                sizes = ", ".join(f"coalesce(max({_size(column)}), 0)" for column in columns)
                with self.store.cursor() as db:
                    (found,) = duck.rows(
                        db, f"SELECT {sizes} FROM {storage_types.encoded(rows.relation, columns)}"
                    )
                if sum(found) > _MOST_KEY_BYTES:
                    return str(columns[found.index(max(found))].name)
        return None

    def _insert_in_streams(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        form = self._format(columns)

        def copy() -> None:
            with self.store.writing() as connection, closing(blocks):  # the first to fail stops the others
                PostgresWriter(self.store, connection)._copy(target, columns, form, blocks)

        with (
            ThreadPoolExecutor(_STREAMS) as pool,
            closing(_Shared(self._encoded_blocks(columns, form, rows))) as blocks,
        ):
            for stream in [pool.submit(copy) for _ in range(_STREAMS)]:
                stream.result()

    def _format(self, columns: Sequence[StoredColumn]) -> Format:
        driver: Any = self.connection.connection.driver_connection
        return postgres_formats.choose(columns, driver.info.parameter_status("client_encoding"))

    def _encoded_blocks(
        self, columns: Sequence[StoredColumn], form: Format, rows: str
    ) -> Generator[pa.Buffer, None, None]:
        """Blocks of whole rows in COPY's format, which a thread encodes a little ahead."""
        batches = self.batches(f"SELECT {', '.join(map(form.select, columns))} FROM {rows}")
        return threads.prefetched((form.write(batch, columns) for batch in batches), lambda: None)

    def _copy(
        self, target: str, columns: Sequence[StoredColumn], form: Format, blocks: Iterable[pa.Buffer]
    ) -> None:
        statement = f"COPY {target} ({self.names(columns)}) FROM STDIN ({form.options})"
        driver: Any = self.connection.connection.driver_connection
        progress = partial(self.store.server.expect_answer, self.connection)
        file = _File(chain([form.header], blocks, [form.trailer]), progress)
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
    capabilities, writer, isolation = _CAPABILITIES, PostgresWriter, "READ COMMITTED"
    catalog_class, reads_wait_for_ddl = PostgresCatalog, True
    has_temporary_tables, is_published = True, False  # as found at the start of each commit
    intercepted: Sequence[str] = ()

    def _open(self, write: bool) -> None:
        if self.server.engine.dialect.driver not in ("psycopg2", "psycopg"):
            raise ConfigError("COPY needs psycopg2 or psycopg. Start the URL with postgresql://.")
        super()._open(write)

    def admit_adoption(self, table: str) -> None:
        for column in self._table(table).adopted().columns:
            if not self.capabilities.is_exact(column):
                raise ConfigError(
                    f"This table cannot be taken over from dlt. {column.name} has the type "
                    f"{column.foreign_type or 'of an extension'}, which may change the values put into it. "
                    "Change its type, or load the table anew with refresh='drop_data'."
                )

    def _name_problem(self, name: str) -> str | None:
        return "it is over 63 bytes long" if len(name.encode()) > 63 else None

    def _storage_type(self, table: str, column: Column) -> str:
        if table == state.TABLE.name and column.type == "JSON":  # it may hold NaN, which strict JSON lacks
            return "VARCHAR"
        return super()._storage_type(table, column)

    @contextmanager
    def _locked(self) -> Iterator[sa.Connection]:
        with self.writing() as connection:
            found = connection.execute(sa.text(_SITUATION), {"schema": self.schema, "catalog": catalog.NAME})
            self.has_temporary_tables, self.is_published, keyless, self.intercepted = found.one()
            ours = {catalog.NAME, *self.catalog.notes(connection)} if keyless else set()
            if tables := sorted(ours.intersection(keyless)):
                for (
                    table
                ) in tables:  # in its own transaction, since its lock would keep the commit from reading it
                    connection.commit()
                    self._begin(connection)
                    run(connection, f"ALTER TABLE {self.label(table)} REPLICA IDENTITY FULL")
                connection.commit()
                self._begin(connection)
            self.catalog.count_commit(connection)
            yield connection

    def _use_dataset(self, connection: sa.Connection) -> None:
        run(connection, f"SET LOCAL search_path = {self.quote(self.dataset)}, public")

    def _begin(self, connection: sa.Connection) -> None:
        settings = {**_SETTINGS, "lock_timeout": str(math.ceil(self.server.lock_timeout * 1000))}
        calls = ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
        query = f"SELECT pg_backend_pid(), CAST(extract(epoch FROM now()) AS text), {calls}"
        pid, began, *_ = first_row(connection, query)
        session = postgres_session.Read(pid, began, "", None)
        self.server.on_stall(connection, partial(postgres_session.terminate, read=session))


def _is_unbounded(column: StoredColumn) -> bool:
    return column.storage_type in ("VARCHAR", "BLOB") or column.storage_type.endswith("[]")


def _size(column: StoredColumn) -> str:
    """DuckDB's SQL for an upper bound on the bytes that a value takes in an index."""
    name = duck.quote(column.name)
    if column.storage_type.endswith("[]"):
        return f"strlen({name}::VARCHAR) + 8 * len({name})"
    return f"{'octet_length' if column.storage_type == 'BLOB' else 'strlen'}({name})"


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

    def __init__(self, blocks: Iterable[pa.Buffer], on_read: Callable[[], None]) -> None:
        self._on_read = on_read
        self.error: BaseException | None = None
        self._parts = (b[at : at + _PART_BYTES] for b in blocks for at in range(0, len(b), _PART_BYTES))

    def read(self, _size: int = -1) -> bytes:
        try:
            self._on_read()
            return bytes(next(self._parts, b""))
        except BaseException as error:
            self.error = error
            raise


STORE = PostgresStore

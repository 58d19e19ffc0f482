"""Any other SQLAlchemy dialect. Creating a dataset first probes what the database can do."""

from __future__ import annotations

import datetime as dt
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from sql_source.core import duck, types
from sql_source.core.errors import DestinationError
from sql_source.core.quiet import ignoring_warnings
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import storage_types
from sql_source.destinations.sql import catalog, read_back
from sql_source.destinations.sql.capabilities import NUL, ODD_FLOATS, ODD_YEARS, Capabilities
from sql_source.destinations.sql.catalog import StoredTable
from sql_source.destinations.sql.dataset import UNTYPED
from sql_source.destinations.sql.server import run
from sql_source.destinations.sql.store import SqlStore
from sql_source.destinations.sql.writer import StoredIndex, TableChange, Writer
from sql_source.destinations.storage_types import StoredColumn
from sql_source.destinations.store import Guard, Write

# SQLAlchemy's type for each storage type, and values that a less exact type would change.
_TRIALS: dict[str, tuple[Any, list[Any]]] = {
    "VARCHAR": (sa.UnicodeText(), ["", "é😀 ", "a\\'\r\n", "x" * 20_000]),
    "BOOLEAN": (sa.Boolean(), [True, False]),
    "BIGINT": (sa.BigInteger(), [-(2**63), 2**63 - 1]),
    "DOUBLE": (sa.Double(), [0.1 + 0.2, 1.7976931348623157e308]),
    "DECIMAL(38,10)": (sa.Numeric(38, 10), [Decimal("9" * 28 + "." + "9" * 10)]),
    "DATE": (sa.Date(), [dt.date.min, dt.date.max]),
    "TIMESTAMP": (sa.DateTime(), [dt.datetime.min, dt.datetime.max]),
    "BLOB": (sa.LargeBinary(), [b"", b"\0\xff"]),
}
_UNSUPPORTED = {"VARCHAR": NUL, "DOUBLE": ODD_FLOATS, "DATE": ODD_YEARS, "TIMESTAMP": ODD_YEARS}
_LOSSY = r"^N?CHAR\b|^(SMALL)?DATETIME|^TIMESTAMP\w*\([0-5]\)|^REAL|^FLOAT"
_EXACT_TEXT = {"duckdb": "encode({})", "mssql": "CAST(CAST({} AS NVARCHAR(MAX)) AS VARBINARY(MAX))"}
_LOST_RACE = re.compile("conflict|serializ|deadlock", re.IGNORECASE)


class AnyDialectWriter(Writer):
    _columns: Sequence[StoredColumn] = ()  # of the table that is being filled

    def insert(self, target: str, columns: Sequence[StoredColumn], rows: str) -> None:
        kinds = [self.store.sql_type(column.storage_type) for column in columns]
        self._insert_tuples(target, columns, self.tuples(columns, rows), kinds)

    def _insert_tuples(
        self,
        target: str,
        columns: Sequence[StoredColumn],
        batches: Iterable[Sequence[Any]],
        kinds: Sequence[Any],
    ) -> None:
        marks = {f"v{place}": kind for place, kind in enumerate(kinds)}
        start = f"INSERT INTO {target} ({self.names(columns)})".replace(":", r"\:")
        statement = sa.text(f"{start} VALUES ({', '.join(f':{mark}' for mark in marks)})").bindparams(
            *(sa.bindparam(mark, type_=type_) for mark, type_ in marks.items())
        )
        for batch in batches:
            self.connection.execute(statement, [dict(zip(marks, row, strict=True)) for row in batch])

    def create_keys(self, columns: Sequence[StoredColumn]) -> str:
        self.create(name := self.store.label(self.store.scratch()), columns)  # no one else will see it
        return name

    def cascading(self) -> Iterable[str]:
        return cast(AnyDialectStore, self.store).cascading

    def index_parts(self, key: Sequence[StoredColumn]) -> dict[str, str]:
        return {}  # a warehouse has no indexes

    def indexes(self, target: str, change: TableChange) -> list[StoredIndex]:
        try:
            with ignoring_warnings():  # that the dialect cannot list them
                return super().indexes(target, change)
        except NotImplementedError:
            return []

    def declaration(self, column: StoredColumn) -> str:
        return str(self.store.sql_type(column.storage_type).compile(self.connection.dialect))

    def is_declared_alike(self, was: StoredColumn, now: StoredColumn) -> bool:
        return was.foreign_type is None and self.declaration(was) == self.declaration(now)

    def retype(self, target: str, change: TableChange, columns: Sequence[StoredColumn]) -> None:
        verb = "" if self.connection.dialect.name == "mssql" else "SET DATA TYPE"
        using = "USING NULL" if change.edit.replace and self._is_like_postgres else ""
        for column in columns:
            name, declared = self.store.quote(column.name), self.declaration(column)
            self.run(f"ALTER TABLE {target} ALTER COLUMN {name} {verb} {declared} {using}")

    def equal(self, column: StoredColumn, left: str, right: str) -> str:
        """A collation may ignore case, accents or trailing spaces. The loose comparison serves an index."""
        exact = _EXACT_TEXT.get(self.connection.dialect.name)
        if column.storage_type != "VARCHAR" or not exact:
            return f"{left} = {right}"
        return f"{left} = {right} AND {exact.format(left)} = {exact.format(right)}"

    def delete_matching(
        self, target: str, keys: str, equal: Sequence[StoredColumn], null: Sequence[StoredColumn]
    ) -> int:
        """Without an exact comparison for text, rows that matched only by collation are inserted again."""
        if self.connection.dialect.name in _EXACT_TEXT or all(c.storage_type != "VARCHAR" for c in equal):
            return super().delete_matching(target, keys, equal, null)
        matching = self.matching(target, keys, equal, null)
        sought = set(map(tuple, self.run(f"SELECT {self.names(equal)} FROM {keys}")))
        if sought.issuperset(map(tuple, self.run(f"SELECT {self.names(equal)} {matching}"))):
            return super().delete_matching(target, keys, equal, null)
        found = self.run(f"SELECT {self.names(equal)}, {self.names(self._columns)} {matching}")
        others = [row[len(equal) :] for row in found if row[: len(equal)] not in sought]
        deleted = super().delete_matching(target, keys, equal, null)
        self._insert_tuples(target, self._columns, [others], [UNTYPED] * len(self._columns))
        return deleted

    def fill(self, target: str, change: TableChange) -> None:
        self._columns = change.new.columns
        super().fill(target, change)

    @property
    def _is_like_postgres(self) -> bool:
        return isinstance(self.connection.dialect, PGDialect)  # as DuckDB's and CockroachDB's are


class AnyDialectStore(SqlStore):
    writer, reflects_storage_types = AnyDialectWriter, False

    def sql_type(self, storage_type: str) -> Any:
        if storage_type.startswith("DECIMAL") and (size := types.digits(storage_type)):
            return sa.Numeric(sum(size), size[1])
        return _TRIALS[storage_type][0] if storage_type in _TRIALS else UNTYPED

    def parameter(self, column: StoredColumn) -> str:
        return duck.quote(column.name)

    def _open(self, write: bool) -> None:
        super()._open(write)
        exact = self._notes().get(catalog.HEADER, {}).get("types", ())
        self.capabilities = Capabilities({name: name for name in exact}, _UNSUPPORTED, _LOSSY)
        self.cascading = self._find_cascading() if write else []

    def _find_cascading(self) -> list[str]:
        """This runs before the commit, which it would abort in a dialect that cannot list foreign keys."""
        with (
            suppress(DestinationError, NotImplementedError),
            self.server.transaction("list keys") as connection,
        ):
            keys = chain(*sa.inspect(connection).get_multi_foreign_keys(self.schema).values())
            actions = [(key["referred_table"], key.get("options", {}).get("ondelete") or "") for key in keys]
            return [table for table, action in actions if action.upper().startswith(("CASCADE", "SET"))]
        return []

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        """Some databases make the second of two writers fail, where others make it wait."""
        deadline = time.monotonic() + self.server.lock_timeout
        while True:
            try:
                return super()._commit(writes, guard)
            except DestinationError as error:
                _, _, reason = str(error).partition("could not write to it")
                if not _LOST_RACE.search(reason) or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def _name_problem(self, name: str) -> str | None:
        most = self.server.engine.dialect.max_identifier_length
        return f"it is over {most} bytes long" if len(name.encode()) > most else None

    def _header(self) -> dict[str, Any]:
        self.probe_writing()
        exact = [
            storage_types.family(storage_type) for storage_type in _TRIALS if self._round_trips(storage_type)
        ]
        if "VARCHAR" not in exact:
            raise DestinationError(
                f"{self.location} does not give text back as it was written. Check that it stores UTF-8."
            )
        return {**super()._header(), "types": exact}

    def _round_trips(self, storage_type: str) -> bool:
        table = StoredTable(self.scratch(), (StoredColumn("v", storage_type, storage_type),))
        target = self.label(table.name)
        sent = duck.values(
            [Column("v", storage_type)], [[value] for value in (*_TRIALS[storage_type][1], None)]
        )
        with suppress(DestinationError), self.cursor() as db:
            with self.server.transaction("try a type") as connection:
                writer = self.writer(self, connection)
                writer.create(target, table.columns)
                writer.insert(target, table.columns, sent)
            try:
                with read_back.copied(self, table) as returned:
                    return not duck.count(db, f"(FROM {sent} EXCEPT ALL FROM {returned})")
            finally:
                with self.server.transaction("try a type") as connection:
                    run(connection, f"DROP TABLE {target}")
        return False


STORE = AnyDialectStore

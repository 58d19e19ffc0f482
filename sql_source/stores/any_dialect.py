"""Any other SQLAlchemy dialect. Nothing is taken on trust: a new dataset tries what the database can do."""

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

from sql_source.core import duck, types
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.load.store import Guard, Write
from sql_source.stores import carriers, catalog, lending
from sql_source.stores.capacity import NUL, ODD_FLOATS, ODD_YEARS, Capacity
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import UNTYPED, SqlStore
from sql_source.stores.writer import Writer

# Each carrier's type, and values that a near miss of it would change.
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
_LACKS = {"VARCHAR": NUL, "DOUBLE": ODD_FLOATS, "DATE": ODD_YEARS, "TIMESTAMP": ODD_YEARS}
_LOSSY = r"^N?CHAR\b|^(SMALL)?DATETIME|^TIMESTAMP\w*\([0-5]\)|^REAL|^FLOAT"
_LOST_RACE = re.compile("conflict|serializ|deadlock", re.IGNORECASE)


class AnyDialectWriter(Writer):
    def insert(self, target: str, columns: Sequence[Carried], rows: str) -> None:
        marks = {f"v{place}": self.store.sql_type(column.carrier) for place, column in enumerate(columns)}
        start = f"INSERT INTO {target} ({self.names(columns)})".replace(":", r"\:")
        statement = sa.text(f"{start} VALUES ({', '.join(f':{mark}' for mark in marks)})").bindparams(
            *(sa.bindparam(mark, type_=type_) for mark, type_ in marks.items())
        )
        for batch in self.tuples(columns, rows):
            self.connection.execute(statement, [dict(zip(marks, row, strict=True)) for row in batch])

    def create_keys(self, columns: Sequence[Carried]) -> str:
        self.create(name := self.store.label(self.store.scratch()), columns)  # no one else will see it
        return name

    def cascading(self) -> Iterable[str]:
        return cast(AnyDialectStore, self.store).cascading

    def index_parts(self, key: Sequence[Carried]) -> dict[str, str]:
        return {}  # a warehouse has no indexes

    def definition(self, column: Carried) -> str:
        spelled = self.store.sql_type(column.carrier).compile(self.connection.dialect)
        return f"{self.store.quote(column.name)} {spelled}"


class AnyDialectStore(SqlStore):
    writer, reflects_carriers = AnyDialectWriter, False

    def sql_type(self, carrier: str) -> Any:
        if carrier.startswith("DECIMAL") and (size := types.digits(carrier)):
            return sa.Numeric(sum(size), size[1])
        return _TRIALS[carrier][0] if carrier in _TRIALS else UNTYPED

    def parameter(self, column: Carried) -> str:
        return duck.quote(column.name)

    def _open(self, write: bool) -> None:
        super()._open(write)
        exact = self._notes().get(catalog.HEADER, {}).get("types", ())
        self.capacity = Capacity({name: name for name in exact}, _LACKS, _LOSSY)
        self.cascading = self._find_cascading() if write else []

    def _find_cascading(self) -> list[str]:
        """Not in the commit, which a dialect that cannot list foreign keys would abort."""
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
        deadline = time.monotonic() + self.server.patience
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
        if not self._rolls_back():
            raise DestinationError(
                f"{self.location} cannot roll back CREATE TABLE, so a load that fails could show in part. "
                "Load into the destination 'filesystem', and have this database read its Parquet files."
            )
        exact = [carriers.family(carrier) for carrier in _TRIALS if self._keeps(carrier)]
        if "VARCHAR" not in exact:
            raise DestinationError(
                f"{self.location} does not give text back as it was written. Check that it stores UTF-8."
            )
        return {**super()._header(), "types": exact}

    def _rolls_back(self) -> bool:
        name = self.scratch()
        with self.server.transaction("try a transaction") as connection:
            self.writer(self, connection).create(self.label(name), [Carried("v", "BIGINT", "BIGINT")])
            connection.rollback()
            if survived := name in self.catalog.names(connection):
                run(connection, f"DROP TABLE {self.label(name)}")
        return not survived

    def _keeps(self, carrier: str) -> bool:
        table = StoredTable(self.scratch(), (Carried("v", carrier, carrier),))
        target = self.label(table.name)
        sent = duck.values([Column("v", carrier)], [[value] for value in (*_TRIALS[carrier][1], None)])
        with suppress(DestinationError), self.cursor() as db:
            with self.server.transaction("try a type") as connection:
                writer = self.writer(self, connection)
                writer.create(target, table.columns)
                writer.insert(target, table.columns, sent)
            try:
                with lending.lent(self, table) as returned:
                    return not duck.count(db, f"(FROM {sent} EXCEPT ALL FROM {returned})")
            finally:
                with self.server.transaction("try a type") as connection:
                    run(connection, f"DROP TABLE {target}")
        return False


STORE = AnyDialectStore

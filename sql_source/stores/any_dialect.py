"""Any other SQLAlchemy dialect. Nothing is taken on trust: a new dataset first tries what the database can do."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa

from sql_source.core import duck, types
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column
from sql_source.stores import carriers, catalog, lending
from sql_source.stores.carriers import Carried
from sql_source.stores.catalog import StoredTable
from sql_source.stores.server import run
from sql_source.stores.sql_store import SqlStore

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
_TYPES = {carriers.family(carrier): type_ for carrier, (type_, _) in _TRIALS.items()}
_ODD_YEARS = (
    "infinite dates, or years outside 1 to 9999",
    "NOT isfinite({0}) OR year({0}) NOT BETWEEN 1 AND 9999",
)


class AnyDialectStore(SqlStore):
    lacks: ClassVar[Any] = {
        "VARCHAR": ("the character NUL in text", "contains({0}, chr(0))"),
        "DOUBLE": ("NaN, infinity or -0.0", "NOT isfinite({0}) OR ({0} = 0 AND signbit({0}))"),
        "DATE": _ODD_YEARS,
        "TIMESTAMP": _ODD_YEARS,
    }
    temporary_table = "CREATE TABLE"
    knows_types = False

    @cached_property
    def declared(self) -> Any:  # type: ignore[override]
        with self.server.transaction("read its catalog") as connection:
            return dict.fromkeys(self.catalog.notes(connection)[catalog.HEADER]["types"], "")

    def column_clause(self, column: Carried) -> sa.ColumnClause[Any]:
        return sa.column(sa.quoted_name(column.name, True), _type(column.carrier))

    def parameter(self, column: Carried) -> str:
        return duck.quote(column.name)

    def _name_problem(self, name: str) -> str | None:
        most = self.server.engine.dialect.max_identifier_length
        return f"it is over {most} characters long" if len(name) > most else None

    def _note_type(self) -> Any:
        return sa.UnicodeText

    def _header(self) -> dict[str, Any]:
        if not self._rolls_back():
            raise DestinationError(
                f"{self.location} cannot roll back CREATE TABLE, so a load that fails could show in part. "
                "Load into the destination 'filesystem', and have this database read its Parquet files."
            )
        exact = [carriers.family(carrier) for carrier in _TRIALS if self._keeps(carrier)]
        if "VARCHAR" not in exact:
            raise DestinationError(
                f"{self.location} does not give text back as it was written. Check that its encoding is UTF-8."
            )
        return {**super()._header(), "types": exact}

    def _rolls_back(self) -> bool:
        name = self.scratch()
        with self.server.transaction("try a transaction") as connection:
            self._create(connection, "CREATE TABLE", self.label(name), [Carried("v", "BIGINT", "BIGINT")])
            connection.rollback()
            if survived := name in self.catalog.names(connection):
                run(connection, f"DROP TABLE {self.label(name)}")
        return not survived

    def _keeps(self, carrier: str) -> bool:
        table = StoredTable(self.scratch(), (Carried("v", carrier, carrier),))
        sent = duck.values([Column("v", carrier)], [[value] for value in (*_TRIALS[carrier][1], None)])
        with suppress(DestinationError):
            with self.server.transaction("try a type") as connection:
                self._create(connection, "CREATE TABLE", self.label(table.name), table.columns)
                self._insert(connection, self.label(table.name), table.columns, sent)
            try:
                with self.cursor() as db:
                    return not duck.count(
                        db, f"(FROM {sent} EXCEPT ALL FROM {lending.lend(self, table, None)})"
                    )
            finally:
                with self.server.transaction("try a type") as connection:
                    run(connection, f"DROP TABLE {self.label(table.name)}")
        return False

    def _temporary_name(self) -> str:
        return self.label(self.scratch())

    def _definition(self, column: Carried) -> str:
        return f"{self.quote(column.name)} {_type(column.carrier).compile(self.server.engine.dialect)}"

    def _insert(self, connection: sa.Connection, target: str, columns: Sequence[Carried], rows: str) -> None:
        marks = [sa.bindparam(f"v{place}", type_=_type(c.carrier)) for place, c in enumerate(columns)]
        start = f"INSERT INTO {target} ({', '.join(self.quote(column.name) for column in columns)})"
        values = ", ".join(f":{mark.key}" for mark in marks)
        statement = sa.text(start.replace(":", r"\:") + f" VALUES ({values})").bindparams(*marks)
        for batch in lending.tuples(self, columns, rows):
            connection.execute(
                statement, [{m.key: v for m, v in zip(marks, row, strict=True)} for row in batch]
            )

    def _index_parts(self, columns: Sequence[Carried]) -> list[str]:
        return []  # a warehouse has no indexes


def _type(carrier: str) -> Any:
    if carrier.startswith("DECIMAL") and (size := types.digits(carrier)):
        return sa.Numeric(sum(size), size[1])
    return _TYPES.get(carrier, sa.types.NullType())


STORE = AnyDialectStore

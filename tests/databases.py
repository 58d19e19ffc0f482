"""A database that a test fills and inspects with plain SQL, apart from the code under test."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

_DRIVERS = {"postgres": "postgresql+psycopg2", "mysql": "mysql+pymysql", "sqlite": "sqlite"}

Row = Mapping[str, Any] | Sequence[Any]


class Database:
    def __init__(self, kind: str, url: str) -> None:
        self.kind = kind
        self.url = url
        # With no pool, a test leaves no connection open unless it holds one itself.
        self.engine = sa.create_engine(sa.make_url(url).set(drivername=_DRIVERS[kind]), poolclass=sa.NullPool)

    def run(self, *statements: str) -> None:
        """Run statements on one connection, committing each. `%` and `:` mean nothing special."""
        with self._connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._connect() as connection:
            return [tuple(row) for row in connection.exec_driver_sql(query)]

    def insert(self, table: str, rows: Iterable[Row]) -> None:
        """Insert dicts, or tuples in the order of the table's columns. `table` may be `schema.table`."""
        schema, _, name = table.rpartition(".")
        with self.engine.begin() as connection:
            columns = sa.inspect(connection).get_columns(name, schema or None)
            names = [column["name"] for column in columns]
            records = [
                row if isinstance(row, Mapping) else dict(zip(names, row, strict=True)) for row in rows
            ]
            if not records:
                return
            typed = [sa.column(column["name"], _bind_type(column, records)) for column in columns]
            connection.execute(sa.table(name, *typed, schema=schema or None).insert(), records)

    def _connect(self) -> sa.Connection:
        return self.engine.connect().execution_options(isolation_level="AUTOCOMMIT", no_parameters=True)


def _bind_type(column: Mapping[str, Any], records: list[Mapping[str, Any]]) -> Any:
    """Text goes to the database as written, so that a test can spell dates and JSON its own way."""
    values = [record.get(column["name"]) for record in records]
    if all(isinstance(value, str | None) for value in values):
        return None
    return sa.JSON(none_as_null=True) if isinstance(column["type"], sa.JSON) else column["type"]

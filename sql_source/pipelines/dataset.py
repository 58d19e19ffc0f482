"""Read what was loaded: `pipeline.sql_client()` and `pipeline.dataset()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import duckdb
import pyarrow as pa

from sql_source.core import duck
from sql_source.core.errors import DestinationError, require, unknown
from sql_source.destinations.store import Store

Opener = Callable[[], AbstractContextManager[Store]]


class SqlClient:
    """Runs your SQL in the destination, with the dataset as the default schema. Use it in a `with` block."""

    def __init__(self, open_store: Opener) -> None:
        self._open_store, self._cleanup = open_store, ExitStack()

    def __enter__(self) -> SqlClient:
        self._store = self._cleanup.enter_context(self._open_store())
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def execute_query(self, query: str, *parameters: Any) -> Iterator[Any]:
        """A cursor over the result."""
        yield self._store.query(query, parameters)

    def execute_sql(self, sql: str, *parameters: Any) -> list[Any]:
        """All rows of the result."""
        with self.execute_query(sql, *parameters) as cursor:
            return list(cursor.fetchall())

    def make_qualified_table_name(self, table: str) -> str:
        return self._store.label(table)


@dataclass(frozen=True)
class Relation:
    """Rows that are fetched only when asked for. The destination is open only for that moment."""

    _open_store: Opener
    _query: Callable[[Store, duck.Connection], str]
    _table: str | None = None  # if these are all of a table's rows

    def select(self, *columns: str) -> Relation:
        return self._wrapped(duck.names(columns), "")

    def where(self, condition: str) -> Relation:
        return self._wrapped("*", f"WHERE {condition}")

    def limit(self, rows: int) -> Relation:
        if table := self._table:  # the destination need not send the others
            return self._with(lambda store, _: f"FROM {store.head(_known(store, table), int(rows))}")
        return self._wrapped("*", f"LIMIT {int(rows)}")

    def head(self, rows: int = 5) -> Relation:
        return self.limit(rows)

    def arrow(self) -> pa.Table:
        return self._fetch(duck.to_arrow)

    def df(self) -> Any:
        require("pandas", "pandas", "df()")
        return self._fetch(lambda db, query: db.sql(query).df())

    def fetchall(self) -> list[Any]:
        return list(self._fetch(duck.rows))

    def fetchone(self) -> Any:
        return next(iter(self.limit(1).fetchall()), None)

    def __repr__(self) -> str:
        return str(self._fetch(lambda db, query: str(db.sql(query))))

    def _wrapped(self, columns: str, clause: str) -> Relation:
        return self._with(lambda store, db: f"SELECT {columns} FROM ({self._query(store, db)}) {clause}")

    def _with(self, query: Callable[[Store, duck.Connection], str]) -> Relation:
        return replace(self, _query=query, _table=None)

    def _fetch(self, fetch: Callable[[duck.Connection, str], Any]) -> Any:
        with self._open_store() as store, store.cursor() as db:
            try:
                return fetch(db, self._query(store, db))
            except duckdb.Error as error:
                raise DestinationError(str(error)) from None


class Dataset:
    """`dataset.orders` or `dataset["orders"]` is a table, and `dataset("SELECT ...")` a DuckDB query."""

    _relation = Relation

    def __init__(self, open_store: Opener) -> None:
        self._open_store = open_store

    @property
    def tables(self) -> list[str]:
        with self._open_store() as store:
            return sorted(table.name for table in store.tables().values())

    def table(self, name: str) -> Relation:
        return self._relation(
            self._open_store, lambda store, _: f"FROM {store.relation(_known(store, name))}", name
        )

    __getitem__ = table

    def __getattr__(self, name: str) -> Relation:
        if name.startswith("_") and not name.startswith(("_sql_source_", "_dlt_")):
            raise AttributeError(name)
        return self.table(name)

    def __call__(self, query: str) -> Relation:
        def with_tables(store: Store, db: duck.Connection) -> str:
            for name, table in store.tables().items():
                if name in query.lower():
                    view, rows = duck.quote(table.name), store.relation(table.name)
                    db.execute(f"CREATE OR REPLACE TEMP VIEW {view} AS FROM {rows}")
            return query.rstrip("; \n") + "\n"

        return self._relation(self._open_store, with_tables)

    def row_counts(self) -> Relation:
        def query(store: Store, db: duck.Connection) -> str:
            names = sorted(
                table.name
                for table in store.tables().values()
                if not table.name.startswith(("_sql_source_", "_dlt_"))
            )
            counts = [f"({duck.literal(name)}, {n}::BIGINT)" for name, n in store.counts(db, names).items()]
            rows = ", ".join(counts) or "(NULL, NULL)"
            return f"FROM (VALUES {rows}) t(table_name, row_count) LIMIT {len(counts)}"

        return self._relation(self._open_store, query)


def _known(store: Store, table: str) -> str:
    if table.lower() not in store.tables():
        raise unknown("table", table, store.tables(), "the dataset")
    return table

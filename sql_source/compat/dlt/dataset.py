"""`pipeline.dataset()` and `pipeline.sql_client()`, with the methods and arguments of dlt's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from sql_source.compat.dlt import left_out
from sql_source.compat.dlt.arguments import translated
from sql_source.core import duck
from sql_source.core.errors import ConfigError, require, unknown
from sql_source.pipelines.dataset import Dataset, Opener, Relation, SqlClient

_OPERATORS = {"eq": "=", "ne": "!=", "gt": ">", "lt": "<", "gte": ">=", "lte": "<="}
_OPERATORS |= {"in": "IN", "not_in": "NOT IN"}
_QUOTED_OR_PLACEHOLDER = re.compile(r"""'[^']*'|"[^"]*"|%s""")


class DltRelation(Relation):
    def __getattr__(self, name: str) -> Any:
        return left_out.attribute(self, name, left_out.RELATION)

    def __getitem__(self, columns: str | Sequence[str]) -> Relation:
        return self.select(*([columns] if isinstance(columns, str) else columns))

    @property
    def columns(self) -> list[str]:
        return list(self.limit(0).arrow().column_names)

    def where(self, column_or_expr: str, operator: str | None = None, value: Any = None) -> Relation:
        """The rows that meet a condition in SQL, or one such as `where("total", "gt", 100)`."""
        if operator is None:
            return super().where(column_or_expr)
        if operator not in _OPERATORS:
            raise unknown("operator", operator, _OPERATORS)
        column = duck.quote(column_or_expr)
        if value is None and operator in ("eq", "ne"):
            return super().where(f"{column} IS {'NULL' if operator == 'eq' else 'NOT NULL'}")
        operand = duck.literal(list(value) if operator in ("in", "not_in") else value)
        return super().where(f"{column} {_OPERATORS[operator]} {operand}")

    filter = where

    def order_by(self, column_name: str, direction: str = "asc") -> Relation:
        if direction not in ("asc", "desc"):
            raise unknown("direction", direction, ("asc", "desc"))
        return self._wrapped("*", f"ORDER BY {duck.quote(column_name)} {direction}")

    def max(self) -> Relation:
        return self._wrapped("max(COLUMNS(*))", "")

    def min(self) -> Relation:
        return self._wrapped("min(COLUMNS(*))", "")

    def fetchscalar(self) -> Any:
        """The only value, or None if there is no row."""
        rows = self.limit(2).fetchall()
        if len(values := [value for row in rows for value in row]) > 1:
            raise ConfigError("fetchscalar needs one row with one column. Use fetchone or fetchall.")
        return values[0] if values else None

    @translated("chunk_size")
    def arrow(self) -> pa.Table:
        return super().arrow()

    @translated("chunk_size")
    def df(self) -> Any:
        return super().df()


class DltDataset(Dataset):
    _relation = DltRelation

    def __getattr__(self, name: str) -> Relation:
        """A table goes before an attribute of dlt's with the same name."""
        if name in left_out.DATASET and name not in self.tables:
            left_out.attribute(self, name, left_out.DATASET)
        return super().__getattr__(name)

    @translated("query_dialect")
    def query(self, query: str) -> Relation:
        return super().__call__(query)

    __call__ = query

    @translated("load_ids")
    def table(self, table_name: str) -> Relation:
        return super().table(table_name)

    @translated("data_tables", "dlt_tables", "load_id")
    def row_counts(self, table_names: Sequence[str] | None = None) -> Relation:
        counts = super().row_counts()
        return counts.where(f"table_name IN {duck.literal(list(table_names))}") if table_names else counts


class DltCursor:
    """The rows of a query, in whichever form is asked for."""

    def __init__(self, cursor: Any) -> None:
        self.description, self.fetchone, self.fetchall = cursor.description, cursor.fetchone, cursor.fetchall
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        """DuckDB's cursor has `df` and many more. Another database's has none."""
        if hasattr(self._cursor, name):
            return getattr(self._cursor, name)
        return self._df if name == "df" else left_out.attribute(self, name, left_out.CURSOR)

    def _df(self) -> Any:
        names = [column[0] for column in self.description]
        return require("pandas", "pandas", "df()").DataFrame(self.fetchall(), columns=names)


class DltSqlClient(SqlClient):
    def __init__(self, open_store: Opener, dataset_name: str, is_duckdb: bool) -> None:
        super().__init__(open_store)
        self.dataset_name, self._is_duckdb = dataset_name, is_duckdb

    def __getattr__(self, name: str) -> Any:
        return left_out.attribute(self, name, left_out.SQL_CLIENT)

    @contextmanager
    def execute_query(self, query: str, *parameters: Any) -> Iterator[DltCursor]:
        """A cursor over the result. As in dlt, `%s` stands for a parameter in DuckDB too."""
        if parameters and self._is_duckdb:
            query = _QUOTED_OR_PLACEHOLDER.sub(lambda found: "?" if found[0] == "%s" else found[0], query)
        with super().execute_query(query, *parameters) as cursor:
            yield DltCursor(cursor)

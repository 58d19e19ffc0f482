"""Load through the public API, and see what the DuckDB file holds."""

from __future__ import annotations

from typing import Any

import sql_source
from sql_source.core import duck
from sql_source.core.info import LoadInfo


def load(data: Any, **options: Any) -> LoadInfo:
    return sql_source.pipeline("copy", dataset_name="data").run(data, **options)


def ask(*queries: str) -> list[list[tuple[Any, ...]]]:
    with duck.connect() as db:
        db.execute("ATTACH 'copy.duckdb' (READ_ONLY); USE copy.data")
        return [duck.rows(db, query) for query in queries]


def rows(table: str) -> list[tuple[Any, ...]]:
    return ask(f"FROM {duck.quote(table)} ORDER BY ALL")[0]


def texts(table: str) -> list[tuple[Any, ...]]:
    return ask(f"SELECT COLUMNS(*)::VARCHAR FROM (FROM {duck.quote(table)} ORDER BY ALL)")[0]


def column_types(table: str) -> dict[str, str]:
    return {name: type_ for name, type_, *_ in ask(f"DESCRIBE {duck.quote(table)}")[0]}


def copied(credentials: Any, table: str = "t", **options: Any) -> list[tuple[Any, ...]]:
    (name,) = load(sql_source.sql_table(credentials, table, **options)).tables
    return rows(name)

"""Keep the short row groups of a table with large values, which DuckDB's vacuum would join.

The vacuum can only be turned off for a whole database. So where it is off, we compact the other tables.
"""

from __future__ import annotations

from sql_source.core import duck
from sql_source.core.chunk import ROW_GROUP
from sql_source.core.duck import literal

COMMENT = "sql-source keeps the large values of this table in short row groups"

_SPARE_ROW_GROUPS = 32


def protect(db: duck.Connection, table: str) -> None:
    """Mark a table, so that later runs leave its row groups alone too."""
    db.execute(f"COMMENT ON TABLE {table} IS {literal(COMMENT)}")


def tables(db: duck.Connection, catalog: str) -> set[tuple[str, str]]:
    """The schema and name of each marked table, in lower case."""
    marked = f"database_name = {literal(catalog)} AND comment = {literal(COMMENT)}"
    return set(
        duck.rows(db, f"SELECT lower(schema_name), lower(table_name) FROM duckdb_tables() WHERE {marked}")
    )


def is_fragmented(db: duck.Connection, table: str) -> bool:
    """Whether it has far more row groups than its rows need. With no vacuum, each run adds one."""
    groups = duck.scalar(
        db, f"SELECT count(DISTINCT row_group_id) FROM pragma_storage_info({literal(table)})"
    )
    return bool(groups > 2 * duck.count(db, table) // ROW_GROUP + _SPARE_ROW_GROUPS)

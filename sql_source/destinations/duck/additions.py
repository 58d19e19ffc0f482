"""Keep what users have added to a DuckDB table: indexes, constraints, defaults, triggers and comments.

DuckDB alters no column of a table that has an index, so such a table is made again from its own definition.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import duckdb

from sql_source.core import duck
from sql_source.core.duck import literal, quote
from sql_source.core.errors import DestinationError
from sql_source.core.schema import TableSchema
from sql_source.destinations import ddl
from sql_source.destinations.duck import short_row_groups

_NAME = r'(?:"[^"]*"|[^"\s(])+'  # perhaps dotted, and perhaps quoted
_HAS_TRIGGERS = int(duckdb.__version__.partition(".")[0]) >= 2


class Additions:
    def __init__(self, db: duck.Connection, catalog: str, dataset: str) -> None:
        self._db, self._dataset = db, (catalog, dataset)

    def tables(self) -> set[str]:
        """The names of the tables that have additions, in lower case."""
        columns = "comment NOTNULL OR column_default NOTNULL OR NOT is_nullable"
        tables = (
            f"comment != {literal(short_row_groups.COMMENT)} OR index_count > 0 "
            "OR check_constraint_count > 0 OR contains(sql, ' COLLATE ')"
        )
        found = (
            *self._select("table_name", "duckdb_columns()", columns),
            *self._select("table_name", "duckdb_tables()", tables),
            *self._triggers("table_name"),
        )
        return {name.lower() for (name,) in found}

    def defaults(self, table: str) -> set[str]:
        """The columns that are generated or have a default, which only a user gives them."""
        its = f"lower(table_name) = lower({literal(table)}) AND column_default NOTNULL"
        return {name for (name,) in self._select("column_name", "duckdb_columns()", its)}

    def reshape(self, old: TableSchema, new: TableSchema, backup: str | None) -> None:
        """Change a table's columns. Its rows are kept in `backup` meanwhile, or deleted if that is None."""
        name, mine = quote(*self._dataset, old.name), f"lower(table_name) = lower({literal(old.name)})"
        wanted = {column.name.lower(): column for column in new.columns}
        staying = [(c, wanted[c.name.lower()]) for c in old.columns if c.name.lower() in wanted]
        ((definition, comment),) = self._select("sql, comment", "duckdb_tables()", mine)
        comments = self._select("column_name, comment", "duckdb_columns()", f"{mine} AND comment NOTNULL")
        indexes = self._select("index_name, sql, comment", "duckdb_indexes()", mine)
        triggers = self._triggers("sql", mine)
        definition = re.sub(r" USING COMPRESSION \w+", "", definition)  # it may not suit a new type
        for was, now in staying:
            if was.type != now.type:
                definition = ddl.retyped(definition, was.name, was.type, now.type)
        definition = re.sub(f"^CREATE TABLE {_NAME}", lambda _: f"CREATE TABLE {name}", definition)

        values = ", ".join(f"{duck.converted(was, now.type)} AS {quote(was.name)}" for was, now in staying)
        steps = [f"CREATE TABLE {backup} AS SELECT {values} FROM {name}"] if backup else []
        steps += [f"DROP TABLE {name}", definition, f"COMMENT ON TABLE {name} IS {literal(comment)}"]
        steps += [f"COMMENT ON COLUMN {name}.{quote(column)} IS {literal(text)}" for column, text in comments]
        steps += duck.alterations(name, [now for _, now in staying], new.columns)
        steps += [f"ALTER TABLE {name} DROP {quote(c)}" for c in old.names if c.lower() not in wanted]
        steps += [f"INSERT INTO {name} BY NAME FROM {backup}", f"DROP TABLE {backup}"] if backup else []
        for index, sql, text in indexes:
            on = re.sub(f"(INDEX {_NAME} ON ){_NAME}", lambda found: found[1] + name, sql, count=1)
            steps += [on, f"COMMENT ON INDEX {quote(*self._dataset, index)} IS {literal(text)}"]
        try:
            for step in (*steps, *(sql for (sql,) in triggers)):
                self._db.execute(step)
        except (duckdb.BinderException, duckdb.CatalogException, duckdb.DependencyException) as error:
            raise DestinationError(
                f"This load must change the columns of {old.name}, which would lose an index, a constraint "
                f"or a trigger: {str(error).splitlines()[0].rstrip('.')}. Drop that and run again, or drop "
                "the whole table with pipeline.drop_all()."
            ) from None

    def _select(self, columns: str, function: str, condition: str = "true") -> Sequence[Any]:
        catalog, dataset = map(literal, self._dataset)
        mine = f"database_name = {catalog} AND lower(schema_name) = lower({dataset})"
        return duck.rows(self._db, f"SELECT {columns} FROM {function} WHERE {mine} AND ({condition})")

    def _triggers(self, columns: str, condition: str = "true") -> Sequence[Any]:
        return self._select(columns, "duckdb_triggers()", condition) if _HAS_TRIGGERS else []

"""Find a source's tables, and describe a table or a query as a selection."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from sql_source.core.errors import ConfigError, SourceError, unknown
from sql_source.core.schema import TableSchema
from sql_source.extract.database import Database
from sql_source.extract.dialects.base import UNSIZED
from sql_source.extract.selection import Selection

_END = re.compile(r";[\s;]*(--[^\n'\"]*\s*)*$")  # a closing semicolon, and any comments after it


def table_names(database: Database, schema: str | None, views: bool = False) -> list[str]:
    with database.connect("list its tables") as connection:
        names = database.dialect.table_names(connection, schema)
        if not names and schema and schema not in (schemas := sa.inspect(connection).get_schema_names()):
            raise unknown("schema", schema, schemas, str(database))
        return sorted(names + (database.dialect.view_names(connection, schema) if views else []))


def resolve(database: Database, schema: str | None, wanted: Iterable[str]) -> list[str]:
    """The source's own spelling of each table or view. Another letter case is accepted."""
    with database.connect("list its tables") as connection:
        known = database.dialect.readable_names(connection, schema)
    exact = set(known)

    def spell(name: str) -> str:
        matches = [name] if name in exact else [other for other in known if other.lower() == name.lower()]
        if len(matches) != 1:
            raise unknown("table", name, known, f"schema {schema} of {database}" if schema else str(database))
        return matches[0]

    return list(map(spell, wanted))


def reflect(database: Database, schema: str | None, names: list[str]) -> dict[str, sa.Table]:
    """Reflect tables together, which costs far less than one at a time."""
    metadata = sa.MetaData(schema=schema)
    with database.connect(f"describe {', '.join(names[:3])}") as connection, _unknown_types_allowed():
        database.dialect.reflect(connection, metadata, names)
    tables = {table.name: table for table in metadata.tables.values()}
    if missing := set(names) - tables.keys():
        raise SourceError(
            f"Source {database}: could not describe {min(missing)}. Check that it can be queried."
        )
    return tables


def retype(table: sa.Table, adapter: Callable[[Any], Any]) -> None:
    for column in table.columns:
        if (changed := adapter(column.type)) is not None and changed is not column.type:
            column.type = sa.types.to_instance(changed)
            column.info.pop("declared", None)


def select_table(database: Database, table: sa.Table) -> Selection:
    present = {column.name for column in table.columns}
    key = tuple(str(column.name) for column in table.primary_key)
    is_unique = present.issuperset(key) and not table.info.get("repeats_key")
    return _selection(database, table, table.name, list(table.columns), key if is_unique else ())


def refuse_hidden_columns(table: Selection) -> None:
    """MySQL lists only the columns that the login may read, so the copy would quietly lack the others."""
    if isinstance(table.source, sa.Table) and table.source.info.get("hides_columns"):
        raise SourceError(
            f"Not every column of {table.schema.name} may be read. Grant this login SELECT on it, "
            f"or name the columns to load in included_columns. It can see: {', '.join(table.schema.names)}."
        )


def select_query(database: Database, name: str, query: str) -> Selection:
    """The user's SELECT, taken as it is written: a colon in it is not a parameter."""
    query = _END.sub("", query).replace(":", r"\:")
    with database.connect(f"run the query for {name}") as connection, _unknown_types_allowed():
        columns = database.dialect.describe_query(connection, query)
    if len({column.name for column in columns}) < len(columns):
        raise ConfigError(f"The query for {name} returns two columns with one name. Give them aliases.")
    source = sa.text(f"{query}\n").columns(*(sa.column(c.name, c.type) for c in columns)).subquery("q")
    return _selection(database, source, name, columns, ())


def select_statement(database: Database, name: str, statement: Any) -> Selection:
    """What a `query_adapter_callback` made of a table's SELECT."""
    if not isinstance(statement, sa.Select):
        plain = type(database.engine.dialect)(paramstyle="named")  # type: ignore[call-arg]
        text = statement.compile(dialect=plain, compile_kwargs={"literal_binds": True})
        return select_query(database, name, str(text))
    source = statement.subquery("q")
    with (
        database.connect(f"run the query for {name}") as connection,
        connection.execute(sa.select(source).where(sa.false())) as result,
    ):
        reported = database.dialect.describe_result(connection, result.cursor)
    return _selection(
        database, source, name, list(map(_column, source.c, statement.selected_columns, reported)), ()
    )


def _column(selected: Any, original: Any, reported: sa.Column[Any]) -> sa.Column[Any]:
    """SQLAlchemy only guesses the type of a computed value, so the database's word comes first."""
    if isinstance(original, sa.Column) or isinstance(reported.type, sa.types.NullType):
        return sa.Column(selected.name, selected.type, info=getattr(original, "info", {}))
    return sa.Column(selected.name, reported.type, info=reported.info)


def _selection(
    database: Database, source: sa.FromClause, name: str, columns: list[sa.Column[Any]], key: tuple[str, ...]
) -> Selection:
    if not columns:
        raise ConfigError(f"{name} has no columns to read. Keep at least one.")
    described = tuple(database.dialect.describe(database.engine.dialect, column) for column in columns)
    unsized = frozenset(column.name for column in described if column.type.startswith(UNSIZED))
    return Selection(source, TableSchema(str(name), described, key), unsized)


@contextmanager
def _unknown_types_allowed() -> Iterator[None]:
    """SQLAlchemy warns of types that it does not know. We read those too."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sa.exc.SAWarning)
        yield

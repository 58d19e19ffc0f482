"""Find a source's tables, and describe a table or a query as a selection."""

from __future__ import annotations

import copy
import datetime as dt
import numbers
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from sql_source.core.errors import ConfigError, MissingTable, SourceError, unknown
from sql_source.core.quiet import ignoring_warnings
from sql_source.core.schema import TableSchema
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import UNSIZED
from sql_source.sources.sql.selection import Selection

_UNKNOWN_TYPE = sa.exc.SAWarning  # SQLAlchemy warns of types that it does not know. We read those too.
_END = re.compile(r";[\s;]*(--[^\n'\"]*\s*)*$")  # a closing semicolon, and any comments after it
_PARAMETER_TYPES: dict[type, sa.types.TypeEngine[Any]] = {
    dt.datetime: sa.DateTime(),
    dt.date: sa.Date(),
    dt.time: sa.Time(),
    numbers.Integral: sa.Integer(),
    float: sa.Float(),
}


def table_names(database: Database, schema: str | None, views: bool = False) -> list[str]:
    with database.connect("list its tables") as connection:
        names = database.dialect.table_names(connection, schema)
        if not names and schema and schema not in (schemas := sa.inspect(connection).get_schema_names()):
            raise unknown("schema", schema, schemas, str(database))
        return sorted(names + (database.dialect.view_names(connection, schema) if views else []))


def resolve(
    database: Database,
    schema: str | None,
    wanted: Iterable[str],
    may_lack: Callable[[str], bool] = lambda name: False,
) -> list[str]:
    """Return the source's own name for each table or view. Another letter case is accepted.

    A name that the source lacks is refused, unless `may_lack` says that it is to stay as it is.
    """
    with database.connect("list its tables") as connection:
        known = database.dialect.readable_names(connection, schema)
    exact = set(known)

    def source_name(name: str) -> str:
        matches = [name] if name in exact else [other for other in known if other.lower() == name.lower()]
        if len(matches) == 1:
            return matches[0]
        if not matches and may_lack(name):
            return name
        where = f"schema {schema} of {database}" if schema else str(database)
        raise MissingTable(*unknown("table", name, known, where).args)

    return list(map(source_name, wanted))


def lacking(database: Database, schema: str | None, names: Iterable[str]) -> set[str]:
    """Those of these names that no table or view has."""
    with database.connect("list its tables") as connection:
        return set(names) - set(database.dialect.readable_names(connection, schema))


def reflect(database: Database, schema: str | None, names: list[str]) -> dict[str, sa.Table]:
    """Reflect tables together, which costs far less than one at a time."""
    metadata = sa.MetaData(schema=schema)
    with database.connect(f"describe {', '.join(names[:3])}") as connection, ignoring_warnings(_UNKNOWN_TYPE):
        database.dialect.reflect(connection, metadata, names)
        if undecided := [table for table in metadata.tables.values() if "is_table" not in table.info]:
            real = set(database.dialect.table_names(connection, schema))
            for table in undecided:
                table.info["is_table"] = table.name in real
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
    rows = _selection(database, table, table.name, list(table.columns), key if is_unique else ())
    return replace(rows, definition=table.info.get("definition"))


def refuse_hidden_columns(table: Selection) -> None:
    """MySQL lists only the columns that the login may read, so the copy would quietly lack the others."""
    if isinstance(table.source, sa.Table) and table.source.info.get("hides_columns"):
        raise SourceError(
            f"Not every column of {table.schema.name} may be read. Grant this login SELECT on it, "
            f"or name the columns to load in included_columns. It can see: {', '.join(table.schema.names)}."
        )


def select_query(database: Database, name: str, query: str) -> Selection:
    """Describe the user's SELECT, which is taken as it is written: a colon in it is not a parameter."""
    query = _END.sub("", query).replace(":", r"\:")
    with database.connect(f"run the query for {name}") as connection, ignoring_warnings(_UNKNOWN_TYPE):
        columns = database.dialect.describe_query(connection, query)
    if len({column.name for column in columns}) < len(columns):
        raise ConfigError(f"The query for {name} returns two columns with one name. Give them aliases.")
    source = database.dialect.subquery(query, [sa.column(c.name, c.type) for c in columns])
    return replace(_selection(database, source, name, columns, ()), definition=_definition(columns))


def select_statement(database: Database, name: str, statement: Any) -> Selection:
    """Describe the statement that a `query_adapter_callback` made of a table's SELECT."""
    if not isinstance(statement, sa.Select):
        with database.connect(f"run the query for {name}") as connection:
            dialect = connection.dialect  # once connected, it knows how this server reads a backslash
        return select_query(database, name, as_typed(statement, dialect))
    source = statement.subquery("q")
    with (
        database.connect(f"run the query for {name}") as connection,
        connection.execute(sa.select(source).where(sa.false())) as result,
    ):
        reported = database.dialect.describe_result(connection, result.cursor)
    columns = list(map(_column, source.c, statement.selected_columns, reported))
    return replace(_selection(database, source, name, columns, ()), definition=_definition(reported))


def as_typed(statement: sa.ClauseElement, dialect: Any) -> str:
    """The statement as a person would type it: with its values, and no `%` doubled for a driver."""
    plain = copy.copy(dialect)
    plain.paramstyle, plain.positional = "named", False
    plain.identifier_preparer = plain.preparer(plain)
    typed = visitors.cloned_traverse(statement, {"maintain_key": True}, {"bindparam": _type_parameter})
    try:
        return str(typed.compile(dialect=plain, compile_kwargs={"literal_binds": True}))
    except sa.exc.CompileError:  # its message has the value
        raise ConfigError(
            "The query cannot be written as SQL. Give each parameter as text, a number, a date or a time."
        ) from None


def _type_parameter(parameter: sa.BindParameter[Any]) -> None:
    """SQLAlchemy gives no type to a subclass, such as a time from pendulum or pandas."""
    if parameter.required:  # it would be written as NULL, and match no row
        raise ConfigError(f"The query has no value for :{parameter.key}. Give it one with bindparams().")
    if isinstance(parameter.type, sa.types.NullType):
        value = next(iter(parameter.value), None) if parameter.expanding else parameter.value  # type: ignore[arg-type]
        parameter.type = next(
            (type_ for kind, type_ in _PARAMETER_TYPES.items() if isinstance(value, kind)), parameter.type
        )


def _definition(reported: list[sa.Column[Any]]) -> tuple[Any, ...]:
    return tuple(column.info["definition"] for column in reported if "definition" in column.info)


def _column(selected: Any, original: Any, reported: sa.Column[Any]) -> sa.Column[Any]:
    """Prefer the type that the database reports for a computed value, since SQLAlchemy only guesses it."""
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

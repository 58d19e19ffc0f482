"""Look over a source database: its tables, their indexes, and how each is best loaded."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.naming import snake_case
from sql_source.core.schema import TableSchema
from sql_source.explore.sql_rows import SqlRows
from sql_source.extract import catalog
from sql_source.extract.database import Database
from sql_source.extract.reader import Reader
from sql_source.flow.feeds.reflection import Reflection
from sql_source.flow.hints import Hints

# The whole name, so that `password_changed_at`, which follows one column only, is not taken for a cursor.
_LAST_CHANGE = re.compile(
    r"_?(row_|sys_|date_|time_)?(last_?)?(updated?|modified|modification|changed|edited|write)"
    r"(_?(at|on|date|time|datetime|timestamp|ts|dt|utc))*"
)


class Index(NamedTuple):
    columns: tuple[str, ...]
    is_unique: bool


class Proposal(NamedTuple):
    cursor: str | None
    key: Sequence[str]
    is_own_key: bool  # the table's primary key, which needs no hint
    reason: str


def tables(
    database: Database, schema: str | None, wanted: Sequence[str]
) -> tuple[dict[str, SqlRows], dict[str, SourceError]]:
    """The rows of the `wanted` tables. With none: of all that the login may read, and why not the others."""
    names = catalog.resolve(database, schema, wanted) if wanted else catalog.table_names(database, schema)
    reflection, readable, refused = Reflection(database, schema), {}, {}
    for name in names:
        reflection.expect(name)
    for name in names:
        try:
            rows = reflection.select(name, Hints())
            catalog.refuse_hidden_columns(rows)
            with database.connect(f"read {name}") as connection:
                connection.execute(rows.first(0).select(*rows.source.c)).all()
            readable[name] = SqlRows(Reader(database), rows)
        except SourceError as error:
            if wanted:
                raise
            refused[name] = error
    if not readable:
        empty = ConfigError(f"{database} has no tables. Check the database in the URL, or give --schema.")
        raise next(iter(refused.values()), empty)
    return readable, refused


def indexes(database: Database, schema: str | None, names: Sequence[str]) -> dict[str, list[Index]]:
    """Those that cover every row, with the primary key first. Views are left out."""
    if not names:
        return {}
    with database.connect("list its indexes") as connection, warnings.catch_warnings():
        warnings.simplefilter("ignore", sa.exc.SAWarning)  # about indexes on expressions
        inspector = sa.inspect(connection)
        keys = inspector.get_multi_pk_constraint(schema, names)
        others = inspector.get_multi_indexes(schema, names, include_auto_indexes=True)
    return {
        table[1]: [
            *([Index(tuple(key["constrained_columns"]), True)] if key["constrained_columns"] else []),
            *(_index(each) for each in others.get(table, ()) if not _is_partial(each)),
        ]
        for table, key in keys.items()
    }


def is_indexed(column: str, found: Sequence[Index]) -> bool:
    return any(index.columns[0].lower() == column.lower() for index in found)


def propose(table: TableSchema, found: Sequence[Index]) -> Proposal:
    """A cursor only where it will see updates, since a full copy is slower but never wrong."""
    required = {column.name for column in table.columns if not column.nullable}
    unique = (index.columns for index in found if index.is_unique and required.issuperset(index.columns))
    key = table.key or min(unique, key=len, default=())
    moments = [column.name for column in table.columns if column.type in types.MOMENTS]
    changes = [name for name in moments if _LAST_CHANGE.fullmatch(snake_case(name))]
    cursor = max(changes, key=lambda name: is_indexed(name, found), default=None)
    if cursor and key:
        reason = f"{cursor} is named for the last change{'' if is_indexed(cursor, found) else ' (no index)'}"
        reason += f", and {', '.join(key)} is {'the primary key' if table.key else 'unique and never null'}"
        return Proposal(cursor, key, bool(table.key), reason)
    if cursor:
        return Proposal(None, key, False, f"copied whole: no key tells which row {cursor} has updated")
    reason = "copied whole: no column tells when a row changed"
    if len(key) == 1 and table.column(key[0]).type in types.INTEGERS:
        reason += f" (if rows are only added, use {key[0]})"
    return Proposal(None, key, bool(table.key), reason)


def _index(found: Any) -> Index:
    return Index(tuple(name or "" for name in found["column_names"] or [""]), bool(found["unique"]))


def _is_partial(found: Any) -> bool:
    return any(option.endswith("_where") for option in found.get("dialect_options", {}))

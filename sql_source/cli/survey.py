"""Inspect a source database: its tables, their indexes, and how each is best loaded."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from sql_source.core import types
from sql_source.core.config import Config
from sql_source.core.errors import SqlSourceError
from sql_source.core.naming import snake_case
from sql_source.core.quiet import ignoring_warnings
from sql_source.core.schema import TableSchema
from sql_source.explore.sql_rows import SqlRows
from sql_source.sources.hints import Hints, Incremental
from sql_source.sources.resource import Resource
from sql_source.sources.source import ScanOptions
from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import SourceIndex
from sql_source.sources.sql.reflection import Reflection
from sql_source.sources.sql.resources import allows_hidden_rows
from sql_source.sources.sql.schemas import Schemas

# The whole name must match: `password_changed_at` tracks only one column, and is no cursor.
_LAST_CHANGE = re.compile(
    r"_?(row_|sys_|date_|time_)?(last_?)?(updated?|modified|modification|changed|edited|write)"
    r"(_?(at|on|date|time|datetime|timestamp|ts|dt|utc))*"
)


class Proposal(NamedTuple):
    """The hints that `init` proposes for a table, and why."""

    hints: Hints
    key: Sequence[str]  # shown to the user even where it needs no hint
    reason: str

    @property
    def cursor(self) -> str | None:
        return self.hints.incremental.cursor_path if self.hints.incremental else None


def tables(schemas: Schemas, wanted: Sequence[str]) -> tuple[dict[str, SqlRows], dict[str, SqlSourceError]]:
    """The readable tables, and the error for each of the others. A `wanted` table must be readable."""
    database, found = (
        schemas.database,
        schemas.by_name(schemas.resolve(wanted) if wanted else schemas.tables()),
    )
    reflections = {schema: Reflection(database, schema) for schema, _ in found.values()}
    readable: dict[str, Resource] = {}
    refused: dict[str, SqlSourceError] = {}
    for schema, table in found.values():
        reflections[schema].expect(table)
    selections = {}
    for name, (schema, table) in found.items():
        try:
            selections[name] = rows = reflections[schema].select(table, Hints())
            catalog.refuse_hidden_columns(rows)
            rows = replace(rows, must_be_complete=not allows_hidden_rows(name, table))
            readable[name] = Resource(name, SqlRows(database, rows))
        except SqlSourceError as error:
            refused[name] = error
    tries = side_by_side(_read_no_rows, list(readable.values()))
    refused |= {name: error for name, error in zip(readable, tries, strict=True) if error}
    if (wanted and refused) or len(refused) == len(found):
        raise next(iter(refused.values()), None) or schemas.no_tables()
    return {name: SqlRows(database, selections[name]) for name in found if name not in refused}, refused


def side_by_side(
    attempt: Callable[[Resource], object], resources: Sequence[Resource]
) -> list[SqlSourceError | None]:
    """Make an attempt on each table, and return its error. A distant source gets several threads."""

    def error_of(resource: Resource) -> SqlSourceError | None:
        try:
            attempt(resource)
        except SqlSourceError as error:
            return error
        return None

    pool = ThreadPoolExecutor(max((each.source.max_parallel for each in resources), default=1))
    try:
        started = [
            pool.submit(error_of, each)
            if not each.hints.steps and each.source.gains_from_threads()  # maps stay on this thread
            else error_of(each)
            for each in resources
        ]
        return [each.result() if isinstance(each, Future) else each for each in started]
    finally:
        pool.shutdown(cancel_futures=True)


def _read_no_rows(table: Resource) -> None:
    list(table.source.changes(ScanOptions(Hints(limit=0), Config())).chunks)


def indexes(database: Database, schema: str | None, names: list[str]) -> dict[str, list[SourceIndex]]:
    # SQLAlchemy warns of indexes on expressions.
    with database.connect("list its indexes") as connection, ignoring_warnings(sa.exc.SAWarning):
        return database.dialect.indexes(connection, schema, names)


def proposals(database: Database, found: Mapping[str, SqlRows], changes: str | None) -> dict[str, Proposal]:
    origins = [rows.origin for rows in found.values()]
    by_schema = {
        schema: indexes(database, schema or None, [each.table for each in origins if each.schema == schema])
        for schema in {origin.schema for origin in origins}
    }
    return {
        name: propose(rows.schema, by_schema[rows.origin.schema].get(rows.origin.table, []), changes)
        for name, rows in found.items()
    }


def is_indexed(column: str, found: Sequence[SourceIndex]) -> bool:
    return any(index.columns[0].lower() == column.lower() for index in found)


def propose(table: TableSchema, found: Sequence[SourceIndex], way: str | None = None) -> Proposal:
    """Propose a cursor only if it will see updates, and otherwise a scan. Both need a key.

    `way` is the `changes` that the user asked for, which takes the place of a cursor. The script gives
    that, or "scan", to the whole source, so the hints hold only what differs.
    """
    required = {column.name for column in table.columns if not column.nullable}
    unique = (index.columns for index in found if index.is_unique and required.issuperset(index.columns))
    key = table.key or min(unique, key=len, default=())
    moments = [column.name for column in table.columns if column.type in types.MOMENTS]
    changes = [name for name in moments if _LAST_CHANGE.fullmatch(snake_case(name))]
    cursor = max(changes, key=lambda name: is_indexed(name, found), default=None)
    if not key:
        return Proposal(Hints(), key, "copied whole: no key tells its rows apart")
    hints = Hints(primary_key=None if table.key else key)
    about_key = f"{', '.join(key)} is {'the primary key' if table.key else 'unique and never null'}"
    if way == "log" and table.key:
        return Proposal(hints, key, f"changes come from the server's log, and {about_key}")
    if way:
        hints = replace(hints, changes="scan") if way == "log" else hints
        return Proposal(hints, key, f"scanned for changes, and {about_key}")
    if not cursor:
        return Proposal(
            hints, key, f"scanned for changes: no column tells when a row changed, and {about_key}"
        )
    reason = f"{cursor} is named for the last change{'' if is_indexed(cursor, found) else ' (no index)'}"
    return Proposal(replace(hints, incremental=Incremental(cursor)), key, f"{reason}, and {about_key}")

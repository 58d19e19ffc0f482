"""`sql_database` and `sql_table`: resources from a database's tables."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from sql_source.core.attempt import AttemptHooks
from sql_source.core.audit import OnDelete
from sql_source.core.change_set import Origin
from sql_source.core.config import Config, flag, strings, variable
from sql_source.core.errors import ConfigError, SourceError
from sql_source.sources.hints import SECTION, SETTINGS, Hints, Incremental, WriteDisposition, hints_among
from sql_source.sources.resource import Resource, Source
from sql_source.sources.sql import catalog, schemas
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.dialects.base import Timeouts
from sql_source.sources.sql.reflection import Reflection
from sql_source.sources.sql.schemas import SchemaChoice, Schemas, SourceTable
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.source import SqlTableSource

_LONGEST_TIMEOUT = 1_000_000  # seconds. Servers count milliseconds in 32 bits.
_COLUMN_CHOICES = {"included_columns", "excluded_columns"}
_OTHER_ORIGIN = {"query", "credentials", "schema"}  # a section with one of these is for another source


def sql_database(
    credentials: Any = None,
    schema: SchemaChoice = None,
    metadata: sa.MetaData | None = None,
    table_names: Sequence[str] | None = None,
    chunk_size: int | None = None,
    detect_precision_hints: bool | None = None,
    defer_table_reflect: bool | None = None,
    table_adapter_callback: Callable[[sa.Table], Any] | None = None,
    *,
    backend: str | None = None,
    include_views: bool | None = None,
    type_adapter_callback: Callable[[Any], Any] | None = None,
    query_adapter_callback: Callable[..., Any] | None = None,
    engine_kwargs: dict[str, Any] | None = None,
    max_connections: int | None = None,
    changes: str | None = None,
    on_delete: OnDelete | None = None,
    audit_rows: int | None = None,
    engine_adapter_callback: Callable[[sa.Engine], sa.Engine] | None = None,
    section: str = "sql_database",
) -> Source:
    """A source with a resource for each table of a database.

    Args:
        credentials: A URL, `ConnectionStringCredentials`, a dict or an `Engine`. Left out, it is configured.
        schema: The schema to read, if not the login's default. With a list, or "*" for all, tables are
            named `<schema>__<table>`.
        metadata: Tables that you have declared yourself. Its schema wins over `schema`.
        table_names: The tables and views to load. By default, every table.
        chunk_size: The most rows that a map or a hook is given at once.
        detect_precision_hints: Accepted from dlt scripts. Precision is always kept.
        defer_table_reflect: Connect only when a run starts. It needs `table_names`.
        table_adapter_callback: Gets each reflected `Table`, and may remove columns from it.
        backend: What maps get: a dict ("sqlalchemy"), an Arrow table ("pyarrow") or a DataFrame ("pandas").
        include_views: Load every view too.
        type_adapter_callback: Gets each column's SQLAlchemy type, and may return another.
        query_adapter_callback: Gets a table's SELECT and the table, and returns the query to read instead.
        engine_kwargs: For SQLAlchemy's `create_engine`.
        max_connections: The most connections that are open at once.
        changes: "scan" finds the changes of each table that has a key and no cursor, and merges them.
            "log" takes them from the log of PostgreSQL, MySQL or MariaDB.
        on_delete: What becomes of a row that has left the source: "archive", "remove" or "keep".
        audit_rows: The most rows of a table whose keys one run compares. 0 turns the audit off.
        engine_adapter_callback: Gets the `Engine`, and returns the one to read with.
        section: Take the settings from `[sources.<section>]`, as for a second database.
    """
    hints = hints_among(locals())
    settings = _Settings(Config(), ("sources", *section.split(".")))
    schema = settings.schema(schema, metadata)
    database = settings.database(credentials, engine_kwargs, max_connections, engine_adapter_callback)
    adapters = table_adapter_callback, type_adapter_callback, query_adapter_callback
    chosen = Schemas(database, schema)
    names = table_names if table_names is not None else settings.get("table_names", strings)
    names = [names] if isinstance(names, str) else names
    among = chosen if names is None and chosen.are_several else None
    reflection_of = functools.cache(
        lambda schema: Reflection(database, schema, metadata, *adapters, names is None, among)
    )
    if settings.get("defer_table_reflect", flag, defer_table_reflect):
        if names is None:
            raise ConfigError(
                "defer_table_reflect needs table_names, since listing the tables would connect."
            )
        tables = list(map(chosen.assumed, names))
    elif names is None:
        views = bool(settings.get("include_views", flag, include_views))
        with _reporting_failure(database):
            tables = chosen.tables(views)
        for each in {found.schema for found in tables}:
            reflection_of(each).listed = frozenset(found.table for found in tables if found.schema == each)
    else:
        tables = _resolve(chosen, names, reflection_of)
    spellings = {name for found in tables for name in (chosen.name_of(found), found.table)}
    settings.refuse_unread(hints, spellings, is_every_table=names is None)
    hints["may_lack_key"] = True

    def resource(found: SourceTable) -> Resource:
        name, prefix = chosen.name_of(found), {"schema_prefix": found.schema} if chosen.are_several else {}
        made = settings.of(name, found.table).resource(
            reflection_of(found.schema), found.table, hints | prefix
        )
        made.name = name
        return made

    def departed(name: str) -> Resource | None:
        readings = chosen.readings(name) if names is None else []
        return next((resource(t) for t in readings if _was_loaded(reflection_of(t.schema), t.table)), None)

    return Source(map(resource, chosen.by_name(tables).values()), departed)


def sql_table(
    credentials: Any = None,
    table: str | None = None,
    schema: str | None = None,
    metadata: sa.MetaData | None = None,
    incremental: Incremental[Any] | None = None,
    chunk_size: int | None = None,
    detect_precision_hints: bool | None = None,
    defer_table_reflect: bool | None = None,
    table_adapter_callback: Callable[[sa.Table], Any] | None = None,
    *,
    backend: str | None = None,
    include_views: bool | None = None,
    type_adapter_callback: Callable[[Any], Any] | None = None,
    query_adapter_callback: Callable[..., Any] | None = None,
    engine_kwargs: dict[str, Any] | None = None,
    max_connections: int | None = None,
    write_disposition: WriteDisposition | None = None,
    primary_key: str | Sequence[str] | None = None,
    included_columns: Sequence[str] | None = None,
    excluded_columns: Sequence[str] | None = None,
    query: str | sa.ClauseElement | None = None,
    changes: str | None = None,
    on_delete: OnDelete | None = None,
    audit_rows: int | None = None,
    merge_key: str | Sequence[str] | None = None,
    engine_adapter_callback: Callable[[sa.Engine], sa.Engine] | None = None,
    section: str = "sql_database",
) -> Resource:
    """A resource for one table, view or query. It takes the arguments of `sql_database`, and these.

    Args:
        table: The table's name. With `query`, the name to load it as.
        incremental: The cursor, from `incremental(...)`.
        write_disposition: "replace", "append" or "merge". By default, what keeps the copy true.
        primary_key: The key, if not the table's own.
        merge_key: In a stated merge, the rows with one value of it replace all the table's that have it.
        included_columns: Read only these.
        excluded_columns: Read all but these.
        query: A SELECT to read instead of a table, as text or from SQLAlchemy.
    """
    hints = hints_among(locals())
    settings = _Settings(Config(), ("sources", *section.split(".")))
    if not (name := settings.get("table", str, table)):
        raise ConfigError('sql_table needs a table. Pass table="orders", or set sources.sql_database.table.')
    settings = settings.of(name)
    if schemas.is_several(schema := settings.schema(schema, metadata)):
        raise ConfigError(f'sql_table reads from one schema. Name that of {name}, as in schema="sales".')
    database = settings.database(credentials, engine_kwargs, max_connections, engine_adapter_callback)
    query = settings.query() if query is None else query
    adapters = table_adapter_callback, type_adapter_callback, query_adapter_callback
    reflection = Reflection(database, schema, metadata, *adapters)
    if query is None and not settings.get("defer_table_reflect", flag, defer_table_reflect):
        ((_, name),) = _resolve(Schemas(database, schema), [name], lambda _: reflection)
    settings.refuse_unread(hints, {name}, is_every_table=False)
    return settings.resource(reflection, name, hints, query)


def allows_hidden_rows(*names: str) -> bool:
    """Whether the settings accept that row-level security hides some of a table's rows."""
    return bool(_Settings(Config(), SECTION, *names).get("row_security", flag))


def _resolve(
    chosen: Schemas, names: Sequence[str], reflection_of: Callable[[str | None], Reflection]
) -> list[SourceTable]:
    """A mistyped name is refused now. A table that has left the source fails alone, when it is run."""
    with _reporting_failure(chosen.database):
        return chosen.resolve(names, lambda found: _was_loaded(reflection_of(found.schema), found.table))


@contextmanager
def _reporting_failure(database: Database) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        AttemptHooks.source_failed(error, database.address)
        raise


def _was_loaded(reflection: Reflection, name: str) -> bool:
    """Whether a table that the source lacks was loaded once."""
    if AttemptHooks.was_loaded(_origin(reflection, name)):
        reflection.missing.add(name)
    return name in reflection.missing


def _origin(reflection: Reflection, name: str) -> Origin:
    return Origin(reflection.database.address, reflection.origin_schema, name)


def _table_source(reflection: Reflection, name: str, query: Any, row_security: bool) -> SqlTableSource:
    database = reflection.database

    def select(hints: Hints) -> Selection:
        if query is None:
            rows = reflection.select(name, hints)
        else:
            describe = catalog.select_query if isinstance(query, str) else catalog.select_statement
            rows = describe(database, name, query)
        return replace(rows, must_be_complete=not row_security)

    if query is not None:
        return SqlTableSource(database, Origin(database.address, "", name), select)
    expect = functools.partial(reflection.expect, name)
    return SqlTableSource(
        database,
        _origin(reflection, name),
        select,
        expect,
        reflection.forget,
        reflection.departed,
        is_adapted=reflection.is_adapted,
    )


def _sections_with_columns(found: Any, *path: str) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """The sections that choose columns, at any depth, since TOML nests a name such as `sales.orders`."""
    if isinstance(found, dict) and not (path and found.keys() & _OTHER_ORIGIN):
        if _COLUMN_CHOICES & found.keys():
            yield path, found
        for name, inner in found.items():
            yield from _sections_with_columns(inner, *path, name)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


class _Settings:
    """Looks up the source's settings: an argument wins, then a table's section, then the source's."""

    def __init__(self, config: Config, section: tuple[str, ...], *tables: str) -> None:
        self._config, self._section = config, section
        self._sections = [*((*section, table) for table in tables if table != "credentials"), section]

    def of(self, *names: str) -> _Settings:
        return _Settings(self._config, self._section, *names)

    def get(self, name: str, kind: Callable[[Any], Any], given: Any = None) -> Any:
        if given is not None:
            return given
        for section in self._sections:
            found = self._config.get(*section, name)
            # A table may be named like a setting, and then this is its section.
            if found is not None and (
                name in ("credentials", "engine_kwargs") or not isinstance(found, dict)
            ):
                return self._config.value(*section, name, kind=kind, default=None)
        return None

    def schema(self, given: SchemaChoice, metadata: sa.MetaData | None) -> Any:
        declared = metadata.schema if metadata else None
        return declared or self.get("schema", schemas.from_setting, None if given == "" else given)

    def query(self) -> Any:
        """The configured query, which only a table's own section can have."""
        return next(
            filter(None, (self._config.get(*section, "query") for section in self._sections[:-1])), None
        )

    def refuse_unread(self, hints: Mapping[str, Any], tables: Collection[str], is_every_table: bool) -> None:
        """Refuse a choice of columns that no table would read, since the others would load unnoticed."""
        found, place = self._config.as_written(*self._section), ".".join(self._section)
        for path, section in _sections_with_columns(found):
            if not path and (keys := (_COLUMN_CHOICES & section.keys()) - hints.keys()):
                raise ConfigError(
                    f"{min(keys)} is for one table. Move it from [{place}] to [{place}.<table>]."
                )
            written = ".".join(path)
            if not path or written in tables:
                continue
            by_letters = {_letters(table): table for table in tables}
            # Among only some of the tables, a name that is merely similar may be that of another.
            near = difflib.get_close_matches(_letters(written), by_letters, 1, 0.9 if is_every_table else 1)
            meant = by_letters[near[0]] if near else path[-1]
            if meant in tables and self._config.as_written(*self._section, meant) is None:
                raise ConfigError(
                    f"No table reads [{place}.{written}]. If it is for {meant}, rename it "
                    f'[{place}."{meant}"]. If not, add an empty section of that name.'
                )

    def resource(
        self, reflection: Reflection, name: str, hints: dict[str, Any], query: Any = None
    ) -> Resource:
        """Shared hints are read now. The rest of a table's section is read when a run starts."""
        shared = {
            field: self.get(setting.key, setting.read, hints.get(field))
            for field, setting in SETTINGS.items()
            if setting.is_shared
        }
        query = self.query() if query is None else query
        source = _table_source(reflection, name, query, bool(self.get("row_security", flag)))
        return Resource(name, source, Hints(section=self._section).updated(**hints | shared))

    def database(
        self,
        credentials: Any,
        options: dict[str, Any] | None,
        max_connections: int | None,
        adapter: Callable[[sa.Engine], sa.Engine] | None,
    ) -> Database:
        if (found := self.get("credentials", lambda value: value, credentials)) is None:
            path = (*self._section, "credentials")
            raise ConfigError(
                "No credentials for the source database were found. We looked at:\n"
                f"{self._config.places(*path)}\n"
                f"Set {variable(path)}, or write this in {self._config.secrets_file}:\n"
                f'  {".".join(path)} = "postgresql://user:password@host:5432/database"'
            )
        limit = self.get("max_connections", int, max_connections)
        if limit is not None and limit < 1:
            raise ConfigError("max_connections must be 1 or more.")
        database = Database.of(found, self.get("engine_kwargs", dict, options), limit or 4, self._timeouts())
        return database.adapted(adapter) if adapter else database

    def _timeouts(self) -> Timeouts:
        found = {wait: self.get(f"{wait}_timeout", float) for wait in ("lock", "read")}
        for wait, seconds in found.items():
            if seconds is not None and not 0 < seconds <= _LONGEST_TIMEOUT:
                raise ConfigError(
                    f"{wait}_timeout must be a number of seconds above 0, and at most {_LONGEST_TIMEOUT:,}."
                )
        return Timeouts(**{wait: seconds for wait, seconds in found.items() if seconds is not None})

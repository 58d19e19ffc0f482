"""`sql_database` and `sql_table`: resources from a database's tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from sql_source.core.config import Config, flag, strings, variable
from sql_source.core.errors import ConfigError
from sql_source.extract import catalog
from sql_source.extract.database import Database
from sql_source.extract.incremental import Incremental
from sql_source.flow.feeds.feed import Origin
from sql_source.flow.feeds.reflection import Reflection
from sql_source.flow.feeds.sql_feed import SqlFeed
from sql_source.flow.hints import SECTION, Hints, WriteDisposition
from sql_source.flow.resource import Resource, Source


def sql_database(
    credentials: Any = None,
    schema: str | None = None,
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
) -> Source:
    """A source with a resource for each table of a database.

    Args:
        credentials: A URL, `ConnectionStringCredentials`, a dict or an `Engine`. Left out, it is configured.
        schema: The schema to read, if not the login's default.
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
    """
    settings = _Settings(Config())
    schema = settings.schema(schema, metadata)
    database = settings.database(credentials, engine_kwargs, max_connections)
    adapters = table_adapter_callback, type_adapter_callback, query_adapter_callback
    reflection = Reflection(database, schema, metadata, *adapters)
    names = table_names if table_names is not None else settings.get("table_names", strings)
    names = [names] if isinstance(names, str) else names
    if settings.get("defer_table_reflect", flag, defer_table_reflect):
        if names is None:
            raise ConfigError(
                "defer_table_reflect needs table_names, since listing the tables would connect."
            )
    elif names is None:
        views = bool(settings.get("include_views", flag, include_views))
        names = catalog.table_names(database, schema, views)
    else:
        names = catalog.resolve(database, schema, names)
    return Source(settings.of(name).resource(reflection, name, chunk_size, backend) for name in names)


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
) -> Resource:
    """A resource for one table, view or query. It takes the arguments of `sql_database`, and these.

    Args:
        table: The table's name. With `query`, the name to load it as.
        incremental: The cursor, from `incremental(...)`.
        write_disposition: "replace", "append" or "merge". By default, what keeps the copy true.
        primary_key: The key, if not the table's own.
        included_columns: Read only these.
        excluded_columns: Read all but these.
        query: A SELECT to read instead of a table, as text or from SQLAlchemy.
    """
    settings = _Settings(Config())
    if not (name := settings.get("table", str, table)):
        raise ConfigError('sql_table needs a table. Pass table="orders", or set sources.sql_database.table.')
    settings = settings.of(name)
    schema = settings.schema(schema, metadata)
    database = settings.database(credentials, engine_kwargs, max_connections)
    query = settings.query() if query is None else query
    if query is None and not settings.get("defer_table_reflect", flag, defer_table_reflect):
        (name,) = catalog.resolve(database, schema, [name])
    adapters = table_adapter_callback, type_adapter_callback, query_adapter_callback
    reflection = Reflection(database, schema, metadata, *adapters)
    return settings.resource(
        reflection,
        name,
        chunk_size,
        backend,
        query,
        incremental=incremental,
        write_disposition=write_disposition,
        primary_key=primary_key,
        included_columns=included_columns,
        excluded_columns=excluded_columns,
    )


def _feed(reflection: Reflection, name: str, query: Any) -> SqlFeed:
    database = reflection.database
    if query is not None:
        describe = catalog.select_query if isinstance(query, str) else catalog.select_statement
        return SqlFeed(
            database, Origin(database.address, "", name), lambda _: describe(database, name, query)
        )
    is_default = reflection.schema == database.dialect.default_schema
    origin = Origin(database.address, "" if is_default else reflection.schema or "", name)
    select, expect = functools.partial(reflection.select, name), functools.partial(reflection.expect, name)
    return SqlFeed(database, origin, select, expect, reflection.forget)


class _Settings:
    """An argument wins over a table's own section, and that over the source's."""

    def __init__(self, config: Config, *tables: str) -> None:
        self._config = config
        self._sections = [*((*SECTION, table) for table in tables if table != "credentials"), SECTION]

    def of(self, table: str) -> _Settings:
        return _Settings(self._config, table)

    def get(self, name: str, kind: Callable[[Any], Any], given: Any = None) -> Any:
        if given is not None:
            return given
        for section in self._sections:
            found = self._config.get(*section, name)
            # A table may be named like a setting, and then this is its section.
            if found is not None and (name == "credentials" or not isinstance(found, dict)):
                return self._config.value(*section, name, kind=kind, default=None)
        return None

    def schema(self, given: str | None, metadata: sa.MetaData | None) -> Any:
        return (metadata.schema if metadata else None) or given or self.get("schema", str)

    def query(self) -> Any:
        """Only a table's own section can hold one."""
        return next((self._config.get(*section, "query") for section in self._sections[:-1]), None)

    def resource(
        self,
        reflection: Reflection,
        name: str,
        chunk_size: int | None,
        backend: str | None,
        query: Any = None,
        **hints: Any,
    ) -> Resource:
        hints |= {
            "chunk_size": self.get("chunk_size", int, chunk_size),
            "backend": self.get("backend", str, backend),
        }
        return Resource(
            name, _feed(reflection, name, self.query() if query is None else query), Hints().updated(**hints)
        )

    def database(
        self, credentials: Any, options: dict[str, Any] | None, max_connections: int | None
    ) -> Database:
        if (found := self.get("credentials", lambda value: value, credentials)) is None:
            path = (*SECTION, "credentials")
            raise ConfigError(
                "No credentials for the source database were found. We looked at:\n"
                f"{self._config.places(*path)}\n"
                f"Set {variable(path)}, or write this in {self._config.secrets_file}:\n"
                f'  {".".join(path)} = "postgresql://user:password@host:5432/database"'
            )
        limit = self.get("max_connections", int, max_connections)
        if limit is not None and limit < 1:
            raise ConfigError("max_connections must be 1 or more.")
        return Database.of(found, options, limit or 4)

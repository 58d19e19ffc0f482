"""Show the profiler a table as the project loads it, so that what a script excludes or masks stays out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sql_source.cli import places
from sql_source.cli.script import SCRIPT, can_import, import_source
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.naming import snake_case
from sql_source.destinations import state
from sql_source.destinations.state import TableState
from sql_source.explore.assets.base import Asset, Batch
from sql_source.explore.sql_rows import SqlRows
from sql_source.pipelines import last_run
from sql_source.pipelines.gathering import gather
from sql_source.sources.resource import Resource
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.schemas import SchemaChoice
from sql_source.sources.sql.source import SqlTableSource


class ProjectLoads:
    """What the project's scripts load, and what its pipelines have loaded."""

    def __init__(self, config: Config) -> None:
        self._runs = {name: run for name in last_run.names(config) if (run := last_run.read(config, name))}
        scripts = {SCRIPT, *(_script(note) for run in self._runs.values() for note in run.tables.values())}
        self._importable = {name for name in scripts if name and can_import(config.folder / name)}
        sources = [import_source(config.folder / name) for name in sorted(self._importable)]
        self._resources = gather(sources, None)

    def schemas(self, database: Database) -> SchemaChoice:
        """The schemas that the scripts read of a database, as they choose them."""
        sources = ((each, each.source) for each in self._resources if isinstance(each.source, SqlTableSource))
        tables = [each for each, source in sources if source.database.address == database.address]
        if prefixes := {each.hints.schema_prefix for each in tables if each.hints.schema_prefix}:
            return sorted(prefixes)
        schemas = {each.source.origin.schema for each in tables}
        return (schemas.pop() or None) if len(schemas) == 1 else None

    def as_loaded(self, data: Mapping[str, SqlRows | Asset | Batch]) -> dict[str, Any]:
        """Each table with its script's columns and maps, or else with those that last loaded unchanged."""
        tables = {snake_case(each.asset.name if isinstance(each, Batch) else n) for n, each in data.items()}
        states: list[TableState] = []
        for pipeline, run in self._runs.items():
            unavailable = {
                t for t, note in run.tables.items() if note["rules"] and _script(note) not in self._importable
            }
            states += _states(pipeline, unavailable, needed=bool(unavailable & tables))
        if not (self._resources or states):
            return dict(data)
        for resource in self._resources:
            resource.source.announce()
        return {name: _table(name, rows, self._resources, states) for name, rows in data.items()}


class _Described(SqlRows):
    """A script's table, described once. Its connections stay open for the next table."""

    def close(self) -> None:
        pass


def _table(
    name: str, rows: SqlRows | Asset | Batch, resources: list[Resource], states: list[TableState]
) -> Any:
    plain = Resource(name, rows) if isinstance(rows, SqlRows) else rows.as_resource()
    address, schema, table = plain.source.origin
    is_default = (
        isinstance(plain.source, SqlTableSource) and schema == plain.source.database.dialect.default_schema
    )
    origins = [(address, schema, table), (address, "" if is_default else schema, table)]
    loaders = [each for each in resources if each.source.origin in origins]
    if with_steps := [each for each in loaders if each.hints.step_names]:
        whole = _whole(with_steps[0])
        return whole.with_source(plain.source) if isinstance(rows, Batch) else whole
    for saved in states:
        if saved.origin in origins and (kept := _unchanged_columns(saved)) is not None:
            if not kept:
                raise ConfigError(f"Maps change every column of {name}. Call profile() on its resource.")
            plain.hints = plain.hints.updated(included_columns=kept)
            return plain
    # A script's callback may remove columns too. An asset stays as it is, to keep its sampler.
    return _whole(loaders[0]) if loaders and isinstance(rows, SqlRows) else rows


def _whole(resource: Resource) -> Resource:
    """A copy that reads every row."""
    whole = resource.copy()
    whole.hints = replace(resource.hints, incremental=None, write_disposition="replace", limit=None)
    if isinstance(source := resource.source, SqlTableSource):
        whole.source = _Described(source.database, source.described(whole.hints))
    return whole


def _unchanged_columns(saved: TableState) -> list[str] | None:
    """The source's columns that last loaded as they were, or None if the table had no step but checks."""
    if not saved.shape or all(step.kind == "check" for step in saved.step_names):
        return None
    unchanged = (saved.shape.columns.keys() & saved.shape.from_source) - set(saved.shape.altered or ())
    return [source for source, ours in saved.names.items() if ours in unchanged]


def _script(note: dict[str, Any]) -> str | None:
    script: str | None = note["made_by"].get("script")
    return script


def _states(pipeline: str, tables: set[str], needed: bool) -> list[TableState]:
    """The saved state of these tables. An unreachable destination is an error only if they are `needed`."""
    if not tables:
        return []
    try:
        with places.find(pipeline).open() as store:
            return [saved for table, saved in state.read(store, pipeline).items() if table in tables]
    except SqlSourceError as error:
        if needed:
            raise ConfigError(f"Cannot tell which columns the pipeline {pipeline} masks. {error}") from None
        return []

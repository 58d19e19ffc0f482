"""Find a command's source, destination and pipeline from flags, settings and the last-run note."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sql_source.core.config import Config, variable
from sql_source.core.credentials import to_url
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.naming import snake_case
from sql_source.destinations import incidents, journal, registry, state
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Destination, Store
from sql_source.pipelines import attempts, last_run
from sql_source.pipelines.pipeline import Pipeline
from sql_source.sources.hints import SECTION
from sql_source.sources.sql.schemas import SchemaChoice, from_setting
from sql_source.staging.deletes import ARCHIVE_SUFFIX

CREDENTIALS = (*SECTION, "credentials")

_BY_SCHEME = {
    **{name: name for name in ("duckdb", "mysql", "sqlite", "postgres")},
    "postgresql": "postgres",
    "mariadb": "mysql",
    "file": "filesystem",
    "s3": "filesystem",
}


class Opened(NamedTuple):
    pipeline: Pipeline
    store: Store
    states: dict[str, TableState]  # of the tables that the command was given, or of all


def credentials(given: str | None, config: Config) -> Any:
    if found := given or config.get(*CREDENTIALS):
        return found
    raise ConfigError(
        f"No source database is set. Give its URL, set {variable(CREDENTIALS)}, "
        f"or add {'.'.join(CREDENTIALS)} to {config.secrets_file}."
    )


def database_name(credentials: Any) -> str:
    return snake_case(Path(to_url(credentials).database or "sql_database").stem)


def destination(text: str | None) -> str | Destination | None:
    """Parse a destination that is given as a name, a URL or a DuckDB file."""
    if not text or text.isidentifier():
        return text
    scheme, is_url, _ = text.partition("://")
    if is_url:
        return registry.BY_NAME[_BY_SCHEME.get(scheme.partition("+")[0], "sqlalchemy")](text)
    if Path(text).suffix not in (".duckdb", ".ddb", ".db"):
        raise ConfigError(
            f"A destination is a name ({', '.join(registry.BY_NAME)}), a .duckdb file, "
            "or a URL such as postgresql://host/database, sqlite:///out.db or file:///folder."
        )
    return registry.BY_NAME["duckdb"](text)


def find(name: str, given: str | None = None, dataset: str | None = None) -> Pipeline:
    """The pipeline with this name. Flags win over its last-run note, and that over the settings."""
    config = Config()
    if not (last := last_run.read(config, name)):
        return Pipeline(name, destination(given), dataset)
    return attempts.as_last_run(config, name, last, destination(given), dataset)


@contextmanager
def opened(args: Namespace, *, with_failed: bool = False) -> Iterator[Opened]:
    """The pipeline that a command names, open for reading. `with_failed` adds tables that never loaded."""
    pipeline = find(args.name, args.destination, args.dataset)
    with pipeline.open() as store:
        last, states = last_run.read(pipeline.config, args.name), state.read(store, args.name)
        if last and not args.destination:
            refuse_other_place(pipeline, last, store.location)
        has_run_here = last and not (args.destination or args.dataset)
        if not (has_run_here or states or journal.LOADS.name in store.tables()):
            raise ConfigError(nothing_loaded(pipeline, store.location))
        if with_failed:
            failed = [
                name for name, each in incidents.read(store, args.name).items() if name and each.failure
            ]
            states = dict.fromkeys(failed, TableState()) | states
        chosen = [_table(name, states, args.name) for name in getattr(args, "tables", ())] or sorted(states)
        yield Opened(pipeline, store, {name: states[name] for name in chosen})


def refuse_other_place(pipeline: Pipeline, last: last_run.LastRun, location: str) -> None:
    if last.location != pipeline.config.portable(location):
        raise ConfigError(
            f"Pipeline {pipeline.pipeline_name} last loaded into {last.location}, but the settings lead to "
            f"{location}. Say which you mean with --destination."
        )


def schema(given: SchemaChoice, config: Config) -> SchemaChoice:
    return given or config.value(*SECTION, "schema", kind=from_setting, default=None)


def nothing_loaded(pipeline: Pipeline, location: str) -> str:
    others = ", ".join(last_run.names(pipeline.config))
    return (
        f"Pipeline {pipeline.pipeline_name} has loaded nothing into {pipeline.dataset_name} in {location}. "
        "Run it first, or give --destination and --dataset."
        + (f" These have run here: {others}." if others else "")
    )


def _table(name: str, states: dict[str, TableState], pipeline: str) -> str:
    """Find a loaded table by its name in the destination, or by its name in the source."""
    if name in states:
        return name
    namesakes = sorted(table for table, saved in states.items() if saved.origin.table == name)
    if len(namesakes) > 1:
        raise ConfigError(f"Several tables are named {name}. Say which you mean: {', '.join(namesakes)}.")
    if namesakes:
        return namesakes[0]
    if (table := name.removesuffix(ARCHIVE_SUFFIX)) in states:
        raise ConfigError(
            f"{name} is the name of {table}'s archive. See its rows with `show {table}`, "
            f"or drop it with `purge {table}`."
        )
    raise unknown("table", name, states, f"pipeline {pipeline}")

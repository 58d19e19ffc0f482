"""From flags, configuration and the last run's note to a source, a destination and a pipeline."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sql_source.core.config import Config, variable
from sql_source.core.credentials import to_url
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.naming import snake_case
from sql_source.flow import last_run
from sql_source.flow.hints import SECTION
from sql_source.flow.pipeline import Pipeline
from sql_source.load import journal, state
from sql_source.load.state import TableState
from sql_source.load.store import Destination, Store
from sql_source.stores import destinations

CREDENTIALS = (*SECTION, "credentials")
SCRIPT = "sql_database_pipeline.py"

_NAME_IN_SCRIPT = re.compile(r'\.pipeline\("([\w -]+)"(?: if IS_DEMO else "(\w+)")?')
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


def scripts_pipelines(project: Path) -> list[str]:
    """The pipeline's name in the script that `init` wrote. The demo's has a second, for a real source."""
    script = project / SCRIPT
    found = _NAME_IN_SCRIPT.search(script.read_text("utf-8", "replace")) if script.exists() else None
    return list(filter(None, found.groups())) if found else []


def destination(text: str | None) -> str | Destination | None:
    """A name, a URL or a DuckDB file."""
    if not text or text.isidentifier():
        return text
    scheme, is_url, _ = text.partition("://")
    if is_url:
        return destinations.BY_NAME[_BY_SCHEME.get(scheme.partition("+")[0], "sqlalchemy")](text)
    if Path(text).suffix not in (".duckdb", ".ddb", ".db"):
        raise ConfigError(
            f"A destination is a name ({', '.join(destinations.BY_NAME)}), a .duckdb file, "
            "or a URL such as postgresql://host/database, sqlite:///out.db or file:///folder."
        )
    return destinations.BY_NAME["duckdb"](text)


def find(name: str, given: str | None = None, dataset: str | None = None) -> Pipeline:
    """Flags win, then the note of its last run here, then configuration."""
    config = Config()
    if not (last := last_run.read(config, name)):
        return Pipeline(name, destination(given), dataset)
    where = destination(given) or _last_destination(config, name, last)
    return Pipeline(name, where, dataset or last.dataset_name, config.folder / last.pipelines_dir)


@contextmanager
def opened(args: Namespace) -> Iterator[Opened]:
    """The pipeline that a command names, open for reading."""
    pipeline = find(args.name, args.destination, args.dataset)
    with pipeline.open() as store:
        last, states = last_run.read(pipeline.config, args.name), state.read(store, args.name)
        if last and not args.destination and last.location != pipeline.config.portable(store.location):
            raise ConfigError(
                f"Pipeline {args.name} last loaded into {last.location}, but the settings lead to "
                f"{store.location}. Say which you mean with --destination."
            )
        has_run_here = last and not (args.destination or args.dataset)
        if not (has_run_here or states or journal.LOADS.name in store.tables()):
            others = ", ".join(last_run.names(pipeline.config))
            raise ConfigError(
                f"Pipeline {args.name} has loaded nothing into {pipeline.dataset_name} in {store.location}. "
                "Run it first, or give --destination and --dataset."
                + (f" These have run here: {others}." if others else "")
            )
        chosen = [_table(name, states, args.name) for name in getattr(args, "tables", ())] or sorted(states)
        yield Opened(pipeline, store, {name: states[name] for name in chosen})


def _last_destination(config: Config, name: str, last: last_run.LastRun) -> str | Destination:
    """Files are found by their path. A server may need a secret, which only the settings have."""
    kind, place = last.destination, last.location
    if kind and (place.startswith("./") or Path(place).is_absolute()):
        return destinations.BY_NAME["sqlite" if kind == "sqlalchemy" else kind](config.folder / place)
    if kind == "filesystem":
        return destinations.BY_NAME[kind](place)
    if kind and config.get("destination", kind, "credentials"):
        return kind
    setting = f", or set {variable(('destination', kind, 'credentials'))}" if kind else ""
    raise ConfigError(
        f"Pipeline {name} loads into {place}, and no credentials are kept. Give --destination{setting}."
    )


def _table(name: str, states: dict[str, TableState], pipeline: str) -> str:
    """By its name in the destination, or in the source."""
    if name in states:
        return name
    for table, saved in states.items():
        if saved.origin[2:] == [name]:
            return table
    raise unknown("table", name, states, f"pipeline {pipeline}")

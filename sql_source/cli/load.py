"""`sql-source load`: a pipeline with no script."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sql_source.cli import places
from sql_source.cli.outcome import Outcome
from sql_source.core.config import Config, locate
from sql_source.core.credentials import redact, to_url
from sql_source.core.errors import ConfigError
from sql_source.core.results import OnFail
from sql_source.extract.incremental import Incremental
from sql_source.flow import last_run
from sql_source.flow.pipeline import Pipeline
from sql_source.flow.resource import Source
from sql_source.flow.sql import sql_database
from sql_source.load import state


@dataclass(frozen=True)
class Recipe:
    """What the flags say about the tables. It is kept, so that `replay` and `reconcile` can follow it too."""

    url: str | None  # None if it is configured, or holds a secret
    schema: str | None
    cursors: dict[str, str]  # by table; under "" for all
    start: str | None
    end: str | None
    primary_key: list[str] | None
    write_disposition: str | None
    suites: list[str]
    on_fail: OnFail | None

    def source(self, credentials: Any, tables: list[str], config: Config) -> Source:
        source = sql_database(credentials, self.schema, table_names=tables or None)
        if not source.resources:
            raise ConfigError("The source has no tables. Check the database in the URL, or give --schema.")
        for name, resource in source.resources.items():
            column = self.cursors.get(name) or self.cursors.get("")
            resource.apply_hints(
                incremental=Incremental(column, self.start, end_value=self.end) if column else None,
                primary_key=self.primary_key,
                write_disposition=self.write_disposition,
            )
        for path in (config.folder / suite for suite in self.suites):
            if path.is_dir():
                source.add_suites(path, self.on_fail)
            else:
                for resource in source.resources.values():
                    resource.add_suite(path, self.on_fail)
        return source


def load(args: Namespace) -> Outcome:
    config = Config()
    credentials = places.credentials(args.source, config)
    name = args.pipeline or places.database_name(credentials)
    pipeline = Pipeline(name, places.destination(args.destination), args.dataset)
    recipe = _recipe(args, config)
    source = recipe.source(credentials, args.table, config)
    for table in recipe.cursors.keys() - {"", *source.resources}:
        raise ConfigError(f"--incremental names {table}, which is not among {', '.join(source.resources)}.")
    if (args.start or args.end) and not all(each.hints.incremental for each in source.resources.values()):
        raise ConfigError(
            "--from and --to need a cursor for every table. Give one with --incremental COLUMN."
        )
    if not args.dry_run:
        _spare_a_scripts_tables(pipeline)
    pipeline.made_by = {"load": asdict(replace(recipe, url=_without_secret(args.source, config)))}
    return Outcome.of_load(
        pipeline.run(source, dry_run=args.dry_run, refresh=args.refresh, source_moved=args.source_moved)
    )


def _recipe(args: Namespace, config: Config) -> Recipe:
    cursors = {table: column for table, _, column in (text.rpartition("=") for text in args.incremental)}
    suites = [config.portable(Path(suite).resolve()) for suite in args.suite]
    if args.on_fail and not suites:
        raise ConfigError("--on-fail says what a suite's checks do. Give the suite with --suite.")
    key = args.primary_key or None
    return Recipe(
        None, args.schema, cursors, args.start, args.end, key, args.write_disposition, suites, args.on_fail
    )


def _without_secret(given: str | None, config: Config) -> str | None:
    if not given:
        return None
    url = to_url(given)
    if url.get_backend_name() == "sqlite" and not url.query:
        return f"sqlite:///{config.portable(locate(url.database or ''))}"
    is_open = not url.password and not url.query and redact(given, url) == given
    return given if is_open else None


def _spare_a_scripts_tables(pipeline: Pipeline) -> None:
    """A script may mask columns, and a load under its pipeline's name would write them in the clear."""
    name, last = pipeline.pipeline_name, last_run.read(pipeline.config, pipeline.pipeline_name)
    has_rules = last and any(each["rules"] and "load" not in each["made_by"] for each in last.tables.values())
    if has_rules or name in places.scripts_pipelines(pipeline.config.folder) or _has_maps(pipeline):
        raise ConfigError(
            f"Pipeline {name} belongs to a script, whose maps and checks this load would skip. "
            "Run the script, or load under another name with --pipeline."
        )


def _has_maps(pipeline: Pipeline) -> bool:
    """The script may have run on another machine."""
    with pipeline.open() as store:
        return any(saved.is_mapped for saved in state.read(store, pipeline.pipeline_name).values())

"""`sql-source load`: a pipeline with no script."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sql_source.cli import places
from sql_source.cli.result import CommandResult, warning_with_flags
from sql_source.cli.script import SCRIPT, pipeline_names
from sql_source.core.config import Config, locate
from sql_source.core.credentials import redact, to_url
from sql_source.core.errors import ConfigError
from sql_source.core.naming import snake_case
from sql_source.core.results import OnFail
from sql_source.destinations import state
from sql_source.pipelines import last_run
from sql_source.pipelines.pipeline import Pipeline
from sql_source.sources.hints import Hints, Incremental, hints_among
from sql_source.sources.resource import Resource, Source
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.resources import sql_database
from sql_source.sources.sql.schemas import SchemaChoice, Schemas, is_several

_EVERY_TABLE = ""


@dataclass(frozen=True)
class LoadCommand:
    """What one `sql-source load` was told. The last-run note keeps it, for `replay` and `reconcile`."""

    url: str | None  # None if it is configured, or holds a secret
    schema: SchemaChoice
    hints: dict[str, Hints]  # by table, and under `_EVERY_TABLE` for the others
    suites: list[str]
    on_fail: OnFail | None

    def to_json(self) -> dict[str, Any]:
        return {
            "url": self.url,
            "schema": self.schema,
            "hints": {table: hints.to_settings() for table, hints in self.hints.items()},
            "suites": self.suites,
            "on_fail": self.on_fail,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> LoadCommand:
        if "hints" in data:
            hints = {table: Hints.from_settings(settings) for table, settings in data["hints"].items()}
        else:  # an older note, which holds the flags themselves
            common = Hints(write_disposition=data["write_disposition"], primary_key=data["primary_key"])
            hints = _with_cursors(common, data["cursors"], data["start"], data["end"])
        return cls(data["url"], data["schema"], hints, data["suites"], data["on_fail"])

    def source(self, credentials: Any, tables: list[str], config: Config) -> Source:
        source = sql_database(credentials, self.schema, table_names=tables or None)
        if not source.resources:
            raise Schemas(Database.of(credentials), places.schema(self.schema, config)).no_tables()
        for resource in source.resources.values():
            name = next((name for name in _names(resource) if name in self.hints), _EVERY_TABLE)
            given = self.hints[name].given()
            # --changes is for every table that has a key, as in `sql_database`.
            resource.hints = resource.hints.updated(
                **given, may_lack_key=True if "changes" in given else None
            )
        for path in (config.folder / suite for suite in self.suites):
            if path.is_dir():
                source.add_suites(path, self.on_fail)
            else:
                for resource in source.resources.values():
                    resource.add_suite(path, self.on_fail)
        return source


def load(args: Namespace) -> CommandResult:
    config = Config()
    credentials = places.credentials(args.source, config)
    name = args.pipeline or places.database_name(credentials)
    pipeline = Pipeline(name, places.destination(args.destination), args.dataset)
    command = _from_flags(args, config)
    pipeline.made_by = {"load": replace(command, url=_without_secret(args.source, config)).to_json()}
    try:
        source = command.source(credentials, args.table, config)
    except (Exception, KeyboardInterrupt) as error:
        if not (args.dry_run or args.end):
            pipeline.record_failure(error, _loaded_as(args.table, places.schema(args.schema, config)))
        raise
    for table in command.hints.keys() - {_EVERY_TABLE}.union(*map(_names, source.resources.values())):
        raise ConfigError(f"--incremental names {table}, which is not among {', '.join(source.resources)}.")
    if (args.start or args.end) and not all(each.hints.incremental for each in source.resources.values()):
        raise ConfigError(
            "--from and --to need a cursor for every table. Give one with --incremental COLUMN."
        )
    if not args.dry_run:
        _refuse_a_scripts_pipeline(pipeline)
    info = pipeline.run(source, dry_run=args.dry_run, refresh=args.refresh, source_moved=args.source_moved)
    return CommandResult.of_load(warning_with_flags(info))


def _names(resource: Resource) -> list[str]:
    """What a flag may call a table. With several schemas, its bare name stands for it in each of them."""
    table, schema = resource.source.origin.table, resource.hints.schema_prefix
    return [resource.name, f"{schema}.{table}", table] if schema else [resource.name]


def _loaded_as(tables: list[str], schema: SchemaChoice) -> list[str] | None:
    """The names of these tables in the destination, or None if only the source could tell."""
    if not is_several(schema):
        return [snake_case(table) for table in tables] or None
    names = [snake_case(table.replace(".", "__", 1)) for table in tables]
    return names if names and all("__" in name for name in names) else None


def _from_flags(args: Namespace, config: Config) -> LoadCommand:
    suites = [config.portable(Path(suite).resolve()) for suite in args.suite]
    if args.on_fail and not suites:
        raise ConfigError("--on-fail says what a suite's checks do. Give the suite with --suite.")
    common = Hints(**hints_among(vars(args) | {"incremental": None, "primary_key": args.primary_key or None}))
    cursors = {table: column for table, _, column in (text.rpartition("=") for text in args.incremental)}
    hints = _with_cursors(common, cursors, args.start, args.end)
    return LoadCommand(None, args.schema, hints, suites, args.on_fail)


def _with_cursors(
    common: Hints, cursors: dict[str, str], start: str | None, end: str | None
) -> dict[str, Hints]:
    """Each table's hints: the `common` ones, with the table's own cursor or else that of every table."""
    hints = {_EVERY_TABLE: common}
    for table, own in cursors.items():
        column = own or cursors.get(_EVERY_TABLE)
        hints[table] = common.updated(
            incremental=Incremental(column, start, end_value=end) if column else None
        )
    return hints


def _without_secret(given: str | None, config: Config) -> str | None:
    if not given:
        return None
    url = to_url(given)
    if url.get_backend_name() == "sqlite" and not url.query:
        return f"sqlite:///{config.portable(locate(url.database or ''))}"
    is_open = not url.password and not url.query and redact(given, url) == given
    return given if is_open else None


def _refuse_a_scripts_pipeline(pipeline: Pipeline) -> None:
    """A script may mask columns, and a load under its pipeline's name would write them in the clear."""
    name, last = pipeline.pipeline_name, last_run.read(pipeline.config, pipeline.pipeline_name)
    has_rules = last and any(each["rules"] and "load" not in each["made_by"] for each in last.tables.values())
    if has_rules or name in pipeline_names(pipeline.config.folder / SCRIPT) or _has_maps(pipeline):
        raise ConfigError(
            f"Pipeline {name} belongs to a script, whose maps and checks this load would skip. "
            "Run the script, or load under another name with --pipeline."
        )


def _has_maps(pipeline: Pipeline) -> bool:
    """Whether the destination's state shows maps. This detects a script that ran on another machine."""
    with pipeline.open() as store:
        return any(saved.is_mapped for saved in state.read(store, pipeline.pipeline_name).values())

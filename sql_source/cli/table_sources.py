"""Rebuild the resources that loaded a pipeline's tables, from its script or from the flags of `load`."""

from __future__ import annotations

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from sql_source.cli import places
from sql_source.cli.load import LoadCommand
from sql_source.cli.script import SCRIPT, import_source
from sql_source.core.change_set import Origin
from sql_source.core.errors import ConfigError
from sql_source.destinations.state import TableState
from sql_source.pipelines import last_run
from sql_source.pipelines.pipeline import Pipeline
from sql_source.sources.resource import Resource
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.schemas import is_several


def resources(pipeline: Pipeline, states: dict[str, TableState], args: Namespace) -> dict[str, Resource]:
    last = last_run.read(pipeline.config, pipeline.pipeline_name)
    notes = last.tables if last else {}
    by_loader: dict[str, list[str]] = {}
    for table in states:
        made_by = (
            {"script": Path(args.script).resolve()} if args.script else notes.get(table, {}).get("made_by")
        )
        by_loader.setdefault(json.dumps(made_by or {}, default=str), []).append(table)
    found: dict[str, Resource] = {}
    for loader, tables in by_loader.items():
        made = _rebuild(json.loads(loader), [states[table].origin for table in tables], pipeline, args.source)
        found |= {name: each for name, each in pipeline.by_table(made, states).items() if name in tables}
    for table in states.keys() - found.keys():
        raise ConfigError(
            f"The script's source() no longer gives {table}. Name the tables that you mean, or drop that one."
        )
    return found


def _rebuild(made_by: dict[str, Any], origins: list[Origin], pipeline: Pipeline, url: str | None) -> Any:
    config = pipeline.config
    if "load" not in made_by:
        if url:
            raise ConfigError(
                "These tables come from a script, which has its own source. Leave out --source."
            )
        return import_source(config.folder / (made_by.get("script") or SCRIPT))
    command = LoadCommand.from_json(made_by["load"])
    if not (credentials := url or command.url or config.get(*places.CREDENTIALS)):
        raise ConfigError("The source's URL was not kept, since it may hold a secret. Give it with --source.")
    tables = [origin.table for origin in origins]
    if is_several(places.schema(command.schema, config)):
        default = Database.of(credentials).dialect.default_schema
        tables = [f"{origin.schema or default}.{origin.table}" for origin in origins]
    return command.source(credentials, tables, config)

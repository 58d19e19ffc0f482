"""Get back the resources that loaded a pipeline's tables, with their maps and checks."""

from __future__ import annotations

import ast
import json
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from sql_source.cli import places
from sql_source.cli.load import Recipe
from sql_source.core.errors import ConfigError
from sql_source.flow import last_run
from sql_source.flow.pipeline import Pipeline
from sql_source.flow.resource import Resource
from sql_source.load.state import TableState


def resources(pipeline: Pipeline, states: dict[str, TableState], args: Namespace) -> dict[str, Resource]:
    last = last_run.read(pipeline.config, pipeline.pipeline_name)
    notes = last.tables if last else {}
    by_maker: dict[str, list[str]] = {}
    for table in states:
        made_by = (
            {"script": Path(args.script).resolve()} if args.script else notes.get(table, {}).get("made_by")
        )
        by_maker.setdefault(json.dumps(made_by or {}, default=str), []).append(table)
    found: dict[str, Resource] = {}
    for maker, tables in by_maker.items():
        made = _made(json.loads(maker), [states[table].origin[2] for table in tables], pipeline, args.source)
        found |= {name: each for name, each in pipeline.by_table(made, states).items() if name in tables}
    for table in states.keys() - found.keys():
        raise ConfigError(f"The script's source() no longer gives {table}. Name the tables that you mean.")
    return found


def from_script(script: Path) -> Any:
    """What the script's `source()` returns. A script with none is not run, since running it may load."""
    try:
        statements = ast.parse(script.read_bytes(), script.name).body
    except OSError as error:
        raise ConfigError(f"{script} cannot be read: {error.strerror}. Name one with --script.") from None
    except SyntaxError as error:
        raise ConfigError(f"{script} is not valid Python at line {error.lineno}: {error.msg}.") from None
    if not any(isinstance(each, ast.FunctionDef) and each.name == "source" for each in statements):
        raise ConfigError(
            f"{script} needs a function source() that returns its tables, with their maps and checks. "
            'Add one, and run the pipeline only under `if __name__ == "__main__":`.'
        )
    sys.path.insert(0, str(script.parent))
    try:
        return runpy.run_path(str(script))["source"]()
    finally:
        sys.path.remove(str(script.parent))


def _made(made_by: dict[str, Any], tables: list[str], pipeline: Pipeline, url: str | None) -> Any:
    config = pipeline.config
    if "load" not in made_by:
        if url:
            raise ConfigError(
                "These tables come from a script, which has its own source. Leave out --source."
            )
        return from_script(config.folder / (made_by.get("script") or places.SCRIPT))
    recipe = Recipe(**made_by["load"])
    if not (credentials := url or recipe.url or config.get(*places.CREDENTIALS)):
        raise ConfigError("The source's URL was not kept, since it may hold a secret. Give it with --source.")
    return recipe.source(credentials, tables, config)

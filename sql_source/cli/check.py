"""`sql-source check`: find what would stop or slow a load, without loading a row."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.cli import origin, places, survey
from sql_source.cli.outcome import GOOD, Outcome, exit_code
from sql_source.core.config import Config, read_toml
from sql_source.core.errors import SqlSourceError
from sql_source.core.info import count
from sql_source.explore import suites
from sql_source.extract.database import Database
from sql_source.flow import last_run
from sql_source.flow.feeds.sql_feed import SqlFeed
from sql_source.flow.pipeline import Pipeline
from sql_source.flow.resource import Resource
from sql_source.flow.sql import sql_database
from sql_source.load import state


class Findings:
    def __init__(self) -> None:
        self.found: list[dict[str, str]] = []
        self.code = GOOD

    def add(self, status: str, about: str, message: str) -> None:
        self.found.append({"status": status, "about": about, "message": message})

    @contextmanager
    def trying(self, about: str) -> Iterator[None]:
        """One failure does not hide the next."""
        try:
            yield
        except SqlSourceError as error:
            self.add("failed", about, str(error))
            self.code = max(self.code, exit_code(error))


def check(args: Namespace) -> Outcome:
    config, findings = Config(), Findings()
    _settings(config, findings)
    for name in suites.names(config.folder):
        with findings.trying("suite"):
            suites.load(config.folder, name).checks()
    with findings.trying("source"):
        _tables(list(Pipeline("check").by_table(_source(args, config), {}).values()), findings)
    known = last_run.names(config) or places.scripts_pipelines(config.folder)[:1] or ["pipeline"]
    for name in [args.pipeline] if args.pipeline else known:
        with findings.trying("destination"), places.find(name).open() as store:
            state.read(store, name)
            findings.add("ok", "destination", f"{store.location} can be opened.")
    lines = [f"{each['status']:<8}{each['about']}: {each['message']}" for each in findings.found]
    has_warnings = any(each["status"] == "warning" for each in findings.found)
    return Outcome("\n".join(lines), {"findings": findings.found}, findings.code, has_warnings)


def _settings(config: Config, findings: Findings) -> None:
    """Broken TOML ends the command, since all that follows would only say the same."""
    for file in (config.config_file, config.secrets_file):
        if file.exists():
            read_toml(file)
            findings.add("ok", "settings", f"{file} is valid TOML.")
    if config.secrets_file.exists() and config.secrets_file.stat().st_mode & 0o077:
        findings.add("warning", "settings", f"Others can read it. Run: chmod 600 {config.secrets_file}")


def _source(args: Namespace, config: Config) -> Any:
    script = Path(args.script).resolve() if args.script else config.folder / places.SCRIPT
    if args.script or (script.exists() and not (args.source or args.schema)):
        return origin.from_script(script)
    return sql_database(places.credentials(args.source, config), args.schema)


def _tables(resources: list[Resource], findings: Findings) -> None:
    cursors: dict[tuple[Database, str], dict[str, str]] = {}
    readable = 0
    with ExitStack() as cleanup:
        for resource in resources:
            resource.feed.announce()
            cleanup.callback(resource.feed.close)
        for resource in resources:
            with findings.trying(resource.name):
                cursor, feed = _try_out(resource), resource.feed
                readable += 1
                if cursor and isinstance(feed, SqlFeed):
                    cursors.setdefault((feed.database, feed.origin.schema), {})[feed.origin.table] = cursor
        status = "ok" if resources and readable == len(resources) else "warning"
        findings.add(status, "source", f"{readable:,} of {count(len(resources), 'table')} can be read.")
        for (database, schema), by_table in cursors.items():
            for table, found in survey.indexes(database, schema or None, list(by_table)).items():
                if not survey.is_indexed(column := by_table[table], found):
                    slow = f"The cursor {column} has no index, so each run scans the table. Add one."
                    findings.add("warning", table, slow)


def _try_out(resource: Resource) -> str | None:
    """Run a load's query for no rows, which tests its hints and privileges. Returns the cursor."""
    resource.hints = replace(resource.hints, limit=0)
    list(resource.read().chunks)
    return resource.hints.incremental.cursor_path if resource.hints.incremental else None

"""`sql-source check`: find what would stop or slow a load, without loading a row."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.cli import places, survey
from sql_source.cli.result import SUCCESS, CommandResult, exit_code
from sql_source.cli.script import SCRIPT, import_source, pipeline_names
from sql_source.core.config import Config, read_toml
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.info import count
from sql_source.destinations import state
from sql_source.explore import suites
from sql_source.pipelines import last_run
from sql_source.pipelines.pipeline import Pipeline
from sql_source.sources.resource import Resource
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log.base import LoggedTable
from sql_source.sources.sql.log.subscriber import Subscriber, identity_of
from sql_source.sources.sql.resources import sql_database
from sql_source.sources.sql.source import SqlTableSource


class Findings:
    """The lines that `check` prints, and its exit code so far."""

    def __init__(self) -> None:
        self.found: list[dict[str, str]] = []
        self.code = SUCCESS

    def add(self, status: str, about: str, message: str) -> None:
        self.found.append({"status": status, "about": about, "message": message})

    @contextmanager
    def trying(self, about: str) -> Iterator[None]:
        """Record an error in this block as a finding, and go on to the next test."""
        try:
            yield
        except SqlSourceError as error:
            self.fail(about, error)

    def fail(self, about: str, error: SqlSourceError) -> None:
        self.add("failed", about, str(error))
        self.code = max(self.code, exit_code(error))


def check(args: Namespace) -> CommandResult:
    config, findings = Config(), Findings()
    _settings(config, findings)
    for name in suites.names(config.folder):
        with findings.trying("suite"):
            suites.load(config.folder, name).checks()
    logged: dict[Database, list[LoggedTable]] = {}
    with findings.trying("source"):
        _tables(list(Pipeline("check").by_table(_source(args, config), {}).values()), findings, logged)
    subscribers = []
    known = last_run.names(config) or pipeline_names(config.folder / SCRIPT)[:1] or ["pipeline"]
    for name in [args.pipeline] if args.pipeline else known:
        with findings.trying("destination"), (pipeline := places.find(name)).open() as store:
            positions = {table: saved.position for table, saved in state.read(store, name).items()}
            identity = identity_of(name, pipeline.dataset_name, store.location)
            subscribers.append(Subscriber(identity, positions, store, may_write=False))
            store.probe_writing()
            findings.add("ok", "destination", f"{store.location} can be read and written.")
    # Of several pipelines, those that follow a log already are the ones to ask about.
    for subscriber in [each for each in subscribers if each.is_following] or subscribers[:1]:
        for database, tables in logged.items():
            _log(subscriber, database, tables, findings)
    lines = [f"{each['status']:<8}{each['about']}: {each['message']}" for each in findings.found]
    has_warnings = any(each["status"] == "warning" for each in findings.found)
    return CommandResult("\n".join(lines), {"findings": findings.found}, findings.code, has_warnings)


def _settings(config: Config, findings: Findings) -> None:
    """Test the settings files. Invalid TOML ends the command, since every later test would repeat it."""
    for file in (config.config_file, config.secrets_file):
        if file.exists():
            read_toml(file)
            findings.add("ok", "settings", f"{file} is valid TOML.")
    if config.secrets_file.exists() and config.secrets_file.stat().st_mode & 0o077:
        findings.add("warning", "settings", f"Others can read it. Run: chmod 600 {config.secrets_file}")


def _source(args: Namespace, config: Config) -> Any:
    script = Path(args.script).resolve() if args.script else config.folder / SCRIPT
    if args.script or (script.exists() and not (args.source or args.schema)):
        return import_source(script)
    return sql_database(places.credentials(args.source, config), args.schema)


def _tables(resources: list[Resource], findings: Findings, logged: dict[Database, list[LoggedTable]]) -> None:
    """Try each table. Those whose changes come from a log are added to `logged`."""
    cursors: dict[tuple[Database, str], dict[str, str]] = {}
    readable = []
    with ExitStack() as cleanup:
        for resource in resources:
            resource.source.announce()
            cleanup.callback(resource.source.close)
        for resource, error in zip(resources, survey.side_by_side(_try_out, resources), strict=True):
            if error:
                findings.fail(resource.name, error)
            else:
                readable.append(resource)
                resource.source.announce()  # so that the log's tables are described together, too
        for resource in readable:
            if not isinstance(source := resource.source, SqlTableSource):
                continue
            with findings.trying(resource.name):
                if followed := source.logged_table(resource.hints):
                    logged.setdefault(source.database, []).append(followed)
            if cursor := resource.hints.incremental:
                in_schema = cursors.setdefault((source.database, source.origin.schema), {})
                in_schema[source.origin.table] = cursor.cursor_path
        status = "ok" if resources and len(readable) == len(resources) else "warning"
        findings.add(status, "source", f"{len(readable):,} of {count(len(resources), 'table')} can be read.")
        for (database, schema), by_table in cursors.items():
            for table, found in survey.indexes(database, schema or None, list(by_table)).items():
                if not survey.is_indexed(column := by_table[table], found):
                    slow = f"The cursor {column} has no index, so each run scans the table. Add one."
                    findings.add("warning", table, slow)


def _log(subscriber: Subscriber, database: Database, tables: list[LoggedTable], findings: Findings) -> None:
    with findings.trying("log"), closing(database):
        requirements = subscriber.requirements(database, tables)
        for status, message in requirements:
            findings.add(status, "log", message)
        if any(status == "failed" for status, _ in requirements):
            findings.code = max(findings.code, exit_code(ConfigError()))
        else:
            findings.add("ok", "log", f"{count(len(tables), 'table')} can be followed in the server's log.")


def _try_out(resource: Resource) -> None:
    """Run a load's query for no rows, which tests its hints and privileges."""
    resource.hints = replace(resource.hints, limit=0)
    list(resource.read().chunks)

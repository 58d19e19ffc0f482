"""What `init` needs to know. Answers come from flags, then from prompts on a terminal, then from defaults."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sql_source.cli import places
from sql_source.cli.init.project import Project
from sql_source.cli.script import SCRIPT, pipeline_names, reads_database
from sql_source.cli.terminal import ask, can_ask, choose, confirm
from sql_source.core.credentials import to_url
from sql_source.core.errors import ConfigError, unknown
from sql_source.core.naming import snake_case
from sql_source.destinations import registry
from sql_source.report.slack import WEBHOOK
from sql_source.sources.sql.schemas import SchemaChoice

_DATASOURCES = {
    "sql": "A SQL database",
    "files": "Files: CSV, JSON Lines or Parquet",
    "spark": "Spark DataFrames, and their files",
    "skip": "Skip this, and try a demo shop",
}
_DATABASES = {
    "postgresql": "PostgreSQL",
    "mysql": "MySQL or MariaDB",
    "sqlite": "SQLite",
    "": "Another, by its URL",
}


@dataclass(frozen=True)
class Answers:
    destination: str
    name: str
    url: str | None  # to be saved as a secret
    credentials: Any  # that URL, or those that are configured already
    schema: SchemaChoice
    tables: list[str]
    changes: str | None
    folder: str | None
    spark: bool
    slack_webhook: str | None
    profile: bool
    docs: bool


def answers(args: Namespace, project: Project) -> Answers:
    config, destination = project.config, _destination(args.words)
    asks, configured = can_ask() and not (args.yes or args.json), config.get(*places.CREDENTIALS)
    script = project.folder / SCRIPT
    source, folder, spark = args.source, args.files or args.spark, bool(args.spark)
    if (given := sum(map(bool, (source, args.files, args.spark, args.skip_datasource)))) > 1:
        raise ConfigError("Give only one of --source, --files, --spark and --skip-datasource.")
    # A teammate's clone has the script, and lacks only the secret that it reads.
    reads_sql = reads_database(script)
    if asks and not (given or configured) and (reads_sql or not script.exists()):
        kinds = {
            kind: text for kind, text in _DATASOURCES.items() if kind in ("sql", "skip") or not reads_sql
        }
        kind = choose("Where is your data?", kinds)
        source, spark = _ask_credentials() if kind == "sql" else None, kind == "spark"
        folder = ask("Folder of the data files", "data") if kind in ("files", "spark") else None
    url = to_url(source).render_as_string(hide_password=False) if source else None
    credentials = url or (None if folder or args.skip_datasource or script.exists() else configured)
    has_data = bool(credentials or folder)
    if args.changes and not credentials:
        raise ConfigError("--changes is for a database. Give its URL with --source.")
    if (args.table or args.schema) and not has_data:
        raise ConfigError("--table and --schema choose from a database. Give its URL with --source.")

    name = args.name or _name(project.folder, credentials or (script.exists() and configured), folder)
    if asks and has_data and not (args.name or script.exists()):
        name = ask("A short name for this source and its pipeline", name)
    webhook = args.slack_webhook
    if asks and webhook is None and not config.get(WEBHOOK):
        webhook = ask("Slack webhook for failures (hidden; Enter for none)", hidden=True).strip()
    if webhook and not webhook.startswith(("https://", "http://")):
        raise ConfigError("The Slack webhook must be a URL that starts with https://.")

    def wants(flag: bool | None, question: str) -> bool:
        return flag if flag is not None else has_data and (not asks or confirm(question, default=True))

    return Answers(
        destination or config.get("destination_name") or "duckdb",
        name if script.exists() else snake_case(name),
        url,
        credentials,
        places.schema(args.schema, config),
        args.table,
        args.changes,
        folder,
        spark,
        webhook,
        wants(args.profile, "Profile a sample of each table, and propose checks?"),
        wants(args.docs, "Build Data Docs?"),
    )


def _destination(words: list[str]) -> str | None:
    words = words[words[:1] == ["sql_database"] :]
    if len(words) > 1 or any("://" in word for word in words):
        raise ConfigError(
            "init takes a destination's name, and a URL after --source: init duckdb --source URL"
        )
    if words and words[0] not in registry.BY_NAME:
        raise unknown("destination", words[0], registry.BY_NAME)
    return next(iter(words), None)


def _name(project: Path, credentials: Any, folder: str | None) -> str:
    if names := pipeline_names(project / SCRIPT):
        return names[-1 if credentials else 0]
    return places.database_name(credentials) if credentials else Path(folder or "demo_shop").resolve().name


def _ask_credentials() -> str | dict[str, str | None]:
    driver = choose("Which database?", _DATABASES)
    if not driver:
        return ask("Its SQLAlchemy URL (hidden)", hidden=True) or _ask_credentials()
    if driver == "sqlite":
        return {"drivername": driver, "database": ask("Path of its file")}
    return {
        "drivername": driver,
        "host": ask("Host", "localhost"),
        "port": ask("Port", "5432" if driver == "postgresql" else "3306"),
        "username": ask("User name") or None,
        "password": ask("Password (hidden)", hidden=True) or None,
        "database": ask("Database") or None,
    }

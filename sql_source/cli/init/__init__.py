"""`sql-source init`: write a project that runs as it is, or add what one lacks."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from sql_source.cli import explore, places, survey, terminal
from sql_source.cli.as_loaded import ProjectLoads
from sql_source.cli.init import generated, questions
from sql_source.cli.init.project import Project
from sql_source.cli.init.questions import Answers
from sql_source.cli.result import SUCCESS, CommandResult
from sql_source.cli.script import SCRIPT
from sql_source.core.config import Config, variable
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.core.info import count
from sql_source.explore.context import DataContext
from sql_source.explore.datasources import FileDatasource
from sql_source.explore.profile import Profile, privacy
from sql_source.pipelines import last_run
from sql_source.report import archive
from sql_source.report.record import ColumnProfile
from sql_source.report.slack import WEBHOOK
from sql_source.sources.hints import Hints
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log.servers import log_class
from sql_source.sources.sql.schemas import Schemas, is_several

_SAMPLE = 10_000  # rows of each table
_IGNORED = (".dlt/secrets.toml", ".dlt/pipelines/", "uncommitted/", "*.duckdb*", "*_dataset.sqlite*", "*.pyc")


def init(args: Namespace) -> CommandResult:
    project = Project(Path(os.environ.get("DLT_PROJECT_DIR") or ".").expanduser().resolve())
    answers = questions.answers(args, project)
    # The source is read before anything is written, so that a mistyped URL leaves nothing behind.
    answers = _with_schemas(answers, project) if answers.credentials else answers
    data, proposals = _survey(answers, project) if answers.credentials else ({}, {})
    if answers.folder and not FileDatasource("", {"folder": answers.folder}).add_file_asset("any").files():
        raise ConfigError(f"{answers.folder} holds no CSV, JSON Lines or Parquet files. Name another folder.")

    project.ignore(_IGNORED)
    _configure(project, answers)
    if answers.folder:
        files = DataContext(project.folder).get_datasource(answers.name)
        data = {name: files.get_asset(name) for name in answers.tables or files.get_asset_names()}
    names_tables = bool(answers.tables or project.warnings)
    script = project.render("script.py", **vars(answers), proposals=proposals, names_tables=names_tables)
    if not project.add(SCRIPT, script) and data:
        project.notes.append(f"{SCRIPT} was kept. To have it written anew, delete it and run this again.")
    project.add("requirements.txt", generated.requirements(answers))
    project.add("expectations/.gitkeep", "")
    project.add("uncommitted/.gitignore", "*\n")
    table = next(iter(data), None)
    asset = ".".join(data[table].origin[1:]) if table and proposals and is_several(answers.schema) else table
    for name, text in generated.notebooks(project, answers, table, asset).items():
        project.add(f"notebooks/{name}.ipynb", text)
    suites = _propose_suites(project, data) if answers.profile else []
    docs = DataContext(project.folder).build_data_docs()["local_site"] if answers.docs else None
    return _result(project, answers, proposals, suites, docs)


def _with_schemas(answers: Answers, project: Project) -> Answers:
    """If the login's own schema is empty and none was chosen, take those that have tables."""
    own = Schemas(Database.of(answers.credentials), None)
    if answers.schema or not (others := own.others_with_tables()):
        return answers
    if own.tables(views=bool(answers.tables)):
        project.notes.append(f"These schemas have tables too, and --schema adds them: {', '.join(others)}.")
        return answers
    project.notes.append(f"The login's own schema has no tables, so these are read: {', '.join(others)}.")
    return replace(answers, schema=others)


def _survey(answers: Answers, project: Project) -> tuple[dict[str, Any], dict[str, survey.Proposal]]:
    """Each table's rows, and how it is best loaded."""
    database = Database.of(answers.credentials)
    if Hints(changes=answers.changes).changes == "log":
        log_class(database.url.get_backend_name())  # it refuses a database that has no log
    tables, refused = survey.tables(Schemas(database, answers.schema), answers.tables)
    project.warnings += [f"{name} is left out. {error}" for name, error in refused.items()]
    return tables, survey.proposals(database, tables, answers.changes)


def _configure(project: Project, answers: Answers) -> None:
    config, secrets = ".dlt/config.toml", ".dlt/secrets.toml"
    project.add(config, project.render("config.toml", **vars(answers)))
    project.add(secrets, project.render("secrets.toml", **vars(answers)), mode=0o600)
    project.set(config, ("destination_name",), answers.destination)
    project.set(secrets, (WEBHOOK,), answers.slack_webhook)
    project.set(secrets, places.CREDENTIALS, answers.url)
    if answers.url and os.environ.get(name := variable(places.CREDENTIALS)):
        project.notes.append(f"{name} is set, and wins over {secrets}.")
    context = DataContext(project.folder)
    if answers.name in context.list_datasource_names():
        return
    if answers.folder:
        context.add_files(answers.name, answers.folder)
    elif answers.credentials:
        chosen = {"schema": answers.schema, "include_schema_name": is_several(answers.schema)}
        infer = chosen if answers.schema else {"views": True}
        reference = "${" + ".".join(places.CREDENTIALS) + "}"
        project.set(config, ("datasources", answers.name), {"credentials": reference, "infer": infer})


def _propose_suites(project: Project, data: dict[str, Any]) -> list[str]:
    config, written = project.config, []
    data = {name: rows for name, rows in data.items() if not explore.suite_file(config, name).exists()}
    if data and (project.changes[SCRIPT] == "kept" or last_run.names(config)):
        try:
            data = ProjectLoads(config).as_loaded(data)
        except SqlSourceError as error:
            project.warnings.append(f"No checks were proposed. {error}")
            return []
    for name, job in explore.profiled(data, _SAMPLE):
        if terminal.can_ask():
            terminal.echo(f"Profiling {terminal.one_line(name)}")
        try:
            written += _save_proposal(config, name, job.result())
        except SqlSourceError as error:
            project.warnings.append(f"{name} has no proposed checks. {error}")
    return written


def _save_proposal(config: Config, name: str, found: Profile) -> list[str]:
    """Save a profile and its suite, unless a similarly named table has just used the suite's file name."""
    if (file := explore.suite_file(config, name)).exists():
        return []
    columns = {column.name: _without_personal_values(column) for column in found.columns.values()}
    archive.save_profile(config, replace(found, columns=columns))
    found.suite.save(file)
    return [file.relative_to(config.folder).as_posix()]


def _without_personal_values(column: ColumnProfile) -> ColumnProfile:
    """A new project has no maps yet, so keep values that look personal out of Data Docs."""
    texts = [value for value, _ in column.top_values if isinstance(value, str)]
    is_personal = privacy.is_personal(column.name) or privacy.look_personal(column.name, texts)
    return column.without_values() if is_personal else column


def _result(
    project: Project,
    answers: Answers,
    proposals: dict[str, survey.Proposal],
    suites: list[str],
    docs: str | None,
) -> CommandResult:
    rows = [(name, each.cursor, ", ".join(each.key) or None, each.reason) for name, each in proposals.items()]
    changes = [f"  {what:<8}{name}" for name, what in project.changes.items()]
    if suites:
        changes.append(
            f"  {'created':<8}{count(len(suites), 'suite')} in expectations/. "
            'A check only warns, until you change its "severity" to "critical".'
        )
    steps = [
        "pip install -r requirements.txt",
        f"python {SCRIPT}",
        f"sql-source pipeline {answers.name} show",
    ]
    if answers.changes == "log":
        steps.insert(1, "sql-source check  # names the settings and grants that the log needs")
    if answers.destination not in ("duckdb", "sqlite") and not project.config.get(
        "destination", answers.destination
    ):
        steps.insert(0, f"set up destination.{answers.destination} in .dlt/secrets.toml")
    parts = [
        terminal.table(("table", "cursor", "key", "why"), rows) if rows else "",
        "\n".join([f"In {project.folder}:", *changes]),
        "\n".join([*project.warnings, *project.notes, *([f"Data Docs: {docs}"] if docs else [])]),
        "\n  ".join(["Next:", *steps, "sql-source docs --open"]),
        "To write checks of your own: jupyter lab notebooks/create_expectations.ipynb",
    ]
    facts = {
        "pipeline_name": answers.name,
        "files": {**project.changes, **dict.fromkeys(suites, "created")},
        "tables": {
            name: {"cursor": p.cursor, "key": p.key, "reason": p.reason} for name, p in proposals.items()
        },
        "warnings": project.warnings,
        "notes": project.notes,
        "docs": docs,
    }
    return CommandResult("\n\n".join(filter(None, parts)), facts, SUCCESS, bool(project.warnings))

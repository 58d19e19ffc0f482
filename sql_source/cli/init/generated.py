"""The files that `init` generates beside the script: two notebooks and `requirements.txt`."""

from __future__ import annotations

import json
import re
from importlib import metadata
from typing import Any

from sql_source.cli.explore import suite_file
from sql_source.cli.init.project import Project
from sql_source.cli.init.questions import Answers
from sql_source.explore.context import DataContext
from sql_source.sources.sql.database import Database

_NAME = "sql-source"
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebooks(project: Project, answers: Answers, table: str | None, asset: str | None) -> dict[str, str]:
    values = {
        **vars(answers),
        "is_demo": answers.name not in DataContext(project.folder).list_datasource_names(),
        "table": asset,
        "suite": table and suite_file(project.config, table).stem,
    }
    names = ("create_expectations", "integrate_validation_into_pipeline")
    return {name: _notebook(project.render(name, **values)) for name in names}


def _notebook(text: str) -> str:
    """A notebook's JSON, from text in which `# %%` starts a code cell and `# %% [markdown]` a prose cell."""
    cells = []
    for number, cell in enumerate(re.split(r"^# %%", text, flags=re.MULTILINE)[1:]):
        kind, _, source = cell.partition("\n")
        code: dict[str, Any] = {"cell_type": "code", "execution_count": None, "outputs": []}
        common: dict[str, Any] = {
            "id": f"cell-{number}",
            "metadata": {},
            "source": source.strip().splitlines(keepends=True),
        }
        cells.append(({"cell_type": "markdown"} if kind else code) | common)
    notebook = {"cells": cells, "metadata": {"kernelspec": _KERNEL}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


def requirements(answers: Answers) -> str:
    """The text of `requirements.txt`. sql-source is not on PyPI, so it names where this copy came from."""
    ours = metadata.distribution(_NAME)
    may_use_s3 = answers.destination == "filesystem" or (answers.folder or "").startswith("s3://")
    wanted = {answers.destination, "spark" if answers.spark else "", "s3" if may_use_s3 else ""}
    extras = ",".join(sorted(wanted.intersection(ours.metadata.get_all("Provides-Extra", ()))))
    name = f"{_NAME}[{extras}]" if extras else _NAME
    return "".join(f"{line}\n" for line in [_requirement(name, ours), *_drivers(answers)])


def _requirement(name: str, ours: metadata.Distribution) -> str:
    """See https://packaging.python.org/en/latest/specifications/direct-url-data-structure/."""
    if not (recorded := ours.read_text("direct_url.json")):
        return f"# Give pip the index or the --find-links folder that this came from.\n{name}=={ours.version}"
    origin = json.loads(recorded)
    url = re.sub(r"^(https?://)[^/@$]*@", r"\1", origin["url"])  # leave out an access token
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def _drivers(answers: Answers) -> list[str]:
    """The driver packages for this database that sql-source does not install itself."""
    if not answers.credentials:
        return []
    dialect = Database.of(answers.credentials).engine.dialect
    modules = {name.partition(".")[0] for name in (type(dialect).__module__, dialect.loaded_dbapi.__name__)}
    modules -= {"sqlalchemy", "psycopg2", "pymysql", "sqlite3"}
    packages = metadata.packages_distributions() if modules else {}
    found = {package for module in modules for package in packages.get(module, ())}
    return sorted("psycopg[binary]" if package == "psycopg" else package for package in found)

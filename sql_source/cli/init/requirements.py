"""`requirements.txt`. We are not on PyPI, so it names the place that this copy was installed from."""

from __future__ import annotations

import json
import re
from importlib import metadata

from sql_source.cli.init.questions import Answers
from sql_source.extract.database import Database

_NAME = "sql-source"


def text(answers: Answers) -> str:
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
    url = re.sub(r"^(https?://)[^/@$]*@", r"\1", origin["url"])  # a token is no part of the place
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def _drivers(answers: Answers) -> list[str]:
    """The packages that reach this database, where they do not come with ours."""
    if not answers.credentials:
        return []
    dialect = Database.of(answers.credentials).engine.dialect
    modules = {name.partition(".")[0] for name in (type(dialect).__module__, dialect.loaded_dbapi.__name__)}
    modules -= {"sqlalchemy", "psycopg2", "pymysql", "sqlite3"}
    packages = metadata.packages_distributions() if modules else {}
    found = {package for module in modules for package in packages.get(module, ())}
    return sorted("psycopg[binary]" if package == "psycopg" else package for package in found)

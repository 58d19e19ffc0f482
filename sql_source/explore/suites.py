"""The project's suites, each in `expectations/<name>.json`."""

from __future__ import annotations

from pathlib import Path

from sql_source.checks import Suite
from sql_source.core.errors import ConfigError, unknown


def path(project: Path, name: str) -> Path:
    if not name or name.startswith("/") or ".." in Path(name).parts:
        raise ConfigError(f"{name!r} cannot name a file in expectations/. Give the suite a plain name.")
    return project / "expectations" / f"{name}.json"


def names(project: Path) -> list[str]:
    folder = project / "expectations"
    return sorted(file.relative_to(folder).with_suffix("").as_posix() for file in folder.rglob("*.json"))


def load(project: Path, name: str) -> Suite:
    if not path(project, name).exists():
        raise unknown("suite", name, names(project), str(project / "expectations"))
    suite = Suite.load(path(project, name))
    suite.name = name
    return suite

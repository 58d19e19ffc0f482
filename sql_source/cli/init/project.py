"""A project's files, which `init` may add to and never overwrites."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from sql_source.cli.terminal import one_line
from sql_source.core.config import Config, read_toml
from sql_source.explore.toml_edit import edited
from sql_source.sources.hints import Hints


class Project:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changes: dict[str, str] = {}  # by file: created, updated or kept
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        # A user's text reaches a template through one of these, so it cannot end a string or a comment.
        self._templates.filters.update(literal=_literal, arguments=_arguments, comment=one_line)

    @property
    def config(self) -> Config:
        return Config(self.folder)

    def render(self, template: str, **values: Any) -> str:
        return self._templates.get_template(f"{template}.jinja").render(values)

    def add(self, name: str, text: str, mode: int = 0o666) -> bool:
        file = self.folder / name
        if file.exists() or file.is_symlink():
            self.changes[name] = "kept"
            return False
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(mode)
        file.write_text(text, encoding="utf-8")
        self.changes[name] = "created"
        return True

    def ignore(self, patterns: Iterable[str]) -> None:
        self.add(".gitignore", "")
        text = (self.folder / ".gitignore").read_text(encoding="utf-8", errors="replace")
        if missing := [pattern for pattern in patterns if pattern not in text.splitlines()]:
            with (self.folder / ".gitignore").open("a", encoding="utf-8") as file:
                file.write("\n" * bool(text) + "".join(f"{pattern}\n" for pattern in missing))
            self._updated(".gitignore")

    def set(self, name: str, path: tuple[str, ...], value: Any) -> None:
        """Add a setting to a TOML file, unless it has one there."""
        if not value:
            return
        file, (*section, key) = self.folder / name, path
        document = read_toml(file)
        table = functools.reduce(lambda outer, inner: outer.get(inner, {}), section, document.unwrap())
        if key in table:
            if table[key] != value:
                self.notes.append(f"{name} has its own {'.'.join(path)}, which was kept.")
        elif text := edited(document.as_string(), tuple(section), {key: value}, keep=tuple(table)):
            if file == self.config.secrets_file:
                file.chmod(0o600)
            file.write_text(text, encoding="utf-8")
            self._updated(name)
        else:
            self.warnings.append(f"{'.'.join(path)} does not fit the layout of {name}. Add it there by hand.")

    def _updated(self, name: str) -> None:
        if self.changes[name] == "kept":
            self.changes[name] = "updated"


def _arguments(hints: Hints) -> str:
    """Proposed hints as the arguments of `apply_hints`, with the cursor first."""
    settings = hints.to_settings()
    cursor = settings.pop("incremental", None)
    arguments = [f"incremental=dlt.incremental({_literal(cursor)})"] if cursor else []
    return ", ".join([*arguments, *(f"{name}={_literal(value)}" for name, value in settings.items())])


def _literal(value: str | list[str]) -> str:
    """A string, or a list of strings, as a Python literal."""
    return one_line(json.dumps(value, ensure_ascii=False))

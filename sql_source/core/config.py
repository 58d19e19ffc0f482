"""Settings. The first hit wins: environment, `.dlt/secrets.toml`, `.dlt/config.toml`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from sql_source.core.errors import ConfigError

T = TypeVar("T")

_REFERENCE = re.compile(r"\$\{([A-Za-z_][\w.]*)\}|\$(\$\{)")  # $${ stands for a plain ${
# These limits are far above real use. They keep a mistake from costing minutes, or all the memory.
_MAX_LEVELS, _MAX_REFERENCES, _MAX_CHARACTERS = 32, 10_000, 1_000_000
ASSIGNED: dict[str, Any] = {}  # the settings that the script itself has made, which go before the files


def project_folder() -> Path:
    """The nearest folder with `.dlt/`, above the script or else the working directory."""
    if chosen := os.environ.get("DLT_PROJECT_DIR"):
        return Path(chosen).expanduser().resolve()
    starts = [Path.cwd()]
    if script := running_script():
        starts.insert(0, script.parent)
    for start in starts:
        for folder in (start, *start.parents):
            # dlt keeps its own working files in ~/.dlt, which does not make the home folder a project.
            if (folder / ".dlt").is_dir() and (folder != Path.home() or folder == start):
                return folder
    return Path.cwd()


def locate(path: str) -> Path:
    """Resolve a path against the working directory if the file is there, or else against the project."""
    given = Path(path).expanduser()
    return (given if given.is_absolute() or given.exists() else project_folder() / given).resolve()


def running_script() -> Path | None:
    """The user's script, unless the program is an installed tool such as pytest or our own command."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) or not getattr(main, "__file__", None):
        return None
    path = Path(str(main.__file__)).resolve()
    return path if path.suffix == ".py" and "site-packages" not in path.parts else None


class Config:
    """One project's settings, addressed by paths such as `("sources", "sql_database", "schema")`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or project_folder()
        self.secrets_file = self.folder / ".dlt" / "secrets.toml"
        self.config_file = self.folder / ".dlt" / "config.toml"

    def get(self, *path: str) -> Any:
        """The value at a path, or None. A table gathers its keys from every place."""
        return self.expand(self._raw(path))

    def as_written(self, *path: str) -> Any:
        """Like `get`, but with its `${name}` references left in."""
        return self._raw(path)

    def expand(self, value: Any, variables: Mapping[str, Any] | None = None) -> Any:
        """A value with each `${name}` filled in, from the settings or else from `variables`."""

        def look_up(path: tuple[str, ...]) -> Any:
            found = self._raw(path)
            return (variables or {}).get(".".join(path)) if found is None else found

        return _Expansion(look_up, self.secrets_file).expand(value)

    def value(self, *path: str, kind: Callable[[Any], T], default: T) -> T:
        """A setting as the given kind, such as `int`, `flag` or `strings`."""
        found = self.get(*path)
        return default if found is None else converted(found, kind, path)

    def path(self, given: str | Path, *, is_argument: bool) -> Path:
        """Resolve an argument against the working directory, and a setting against the project folder."""
        return ((Path.cwd() if is_argument else self.folder) / Path(given).expanduser()).resolve()

    def places(self, *path: str) -> str:
        """Where `get` looks, for an error message."""
        lines = [f"  environment variable {variable(path)}"]
        for file in (self.secrets_file, self.config_file):
            lines.append(f"  {'.'.join(path)} in {file}{'' if file.exists() else ' (no such file)'}")
        return "\n".join(lines)

    def portable(self, place: str | Path) -> str:
        """Make a path inside the project relative, so that a copied project never writes to the original."""
        if not Path(place).is_relative_to(self.folder):
            return str(place)
        return f"./{Path(place).relative_to(self.folder).as_posix()}"

    def _raw(self, path: tuple[str, ...]) -> Any:
        merged = None
        for value in self._hits(path):
            if merged is not None and not isinstance(value, dict):
                # A URL in a file, with its password from the environment.
                return {"url": value, **merged} if path[-1] == "credentials" else merged
            if not isinstance(value, dict):
                return value
            merged = _merge(merged or {}, value)
        return merged

    def _hits(self, path: tuple[str, ...]) -> Iterator[Any]:
        name = variable(path)
        if value := self._environment.get(name):
            yield value
        table: dict[str, Any] = {}
        for key in self._nested_variables:
            if key.startswith(f"{name}__"):
                nested: Any = self._environment[key]
                for part in reversed(key.removeprefix(f"{name}__").lower().split("__")):
                    nested = {part: nested}
                table = _merge(table, nested)
        if table:
            yield table
        for found in self._documents:
            for part in path:
                found = found.get(part) if isinstance(found, dict) else None
            if found is not None:
                yield found

    @cached_property
    def _environment(self) -> dict[str, str]:
        return dict(os.environ)

    @cached_property
    def _nested_variables(self) -> list[str]:
        """An empty variable counts as unset, but a blank TLS option asks for TLS."""
        found = self._environment.items()
        return [key for key, value in found if "__" in key and (value or "__QUERY__SSL" in key)]

    @cached_property
    def _documents(self) -> list[Any]:
        files = (self.secrets_file, self.config_file)
        return [ASSIGNED, *(read_toml(file).unwrap() for file in files if file.exists())]


@dataclass
class _Expansion:
    """Fills in the `${name}` references of one setting, and counts the work that this takes."""

    look_up: Callable[[tuple[str, ...]], Any]
    secrets_file: Path
    references: int = 0
    characters: int = 0

    def expand(self, value: Any, seen: tuple[str, ...] = (), key: str = "", level: int = 0) -> Any:
        if level > _MAX_LEVELS:
            raise ConfigError(
                f"A setting has more than {_MAX_LEVELS} levels of tables and ${{}} references. Flatten it."
            )
        if isinstance(value, dict):
            return {name: self.expand(item, seen, name, level + 1) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        if (whole := _REFERENCE.fullmatch(value)) and whole[1]:
            return self._read(whole[1], seen, level)
        if str(key).endswith("password"):  # it may hold any characters, and an error would show them
            return value
        return _REFERENCE.sub(lambda match: match[2] or str(self._read(match[1], seen, level)), value)

    def _read(self, name: str, seen: tuple[str, ...], level: int) -> Any:
        text = os.environ.get(name)
        found = text or (None if name in seen else self.look_up(tuple(name.split("."))))
        if found is None:
            raise ConfigError(
                f"A setting refers to ${{{name}}}, which has no value. "
                f"Set that environment variable, or add it to {self.secrets_file}."
            )
        self.references += 1
        self.characters += len(str(found))
        if self.references > _MAX_REFERENCES or self.characters > _MAX_CHARACTERS:
            raise ConfigError(
                f"A setting that refers to ${{{(*seen, name)[0]}}} grows past the limit of "
                f"{_MAX_REFERENCES:,} references or {_MAX_CHARACTERS:,} characters. Use fewer references."
            )
        return text or self.expand(found, (*seen, name), name, level + 1)


def read_toml(file: Path) -> Any:
    """Parse a TOML file. An error gives the line number but never its text, which may be a secret."""
    import tomlkit

    too_deep = ConfigError(f"{file} nests more than {_MAX_LEVELS} levels deep. Flatten it.")
    try:
        document = tomlkit.parse(file.read_text(encoding="utf-8-sig"))
        if _levels(document.unwrap()) > _MAX_LEVELS:
            raise too_deep
        return document
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from None
    except tomlkit.exceptions.TOMLKitError as error:
        if re.search(r"nested (more|too)", str(error)):  # newer versions have a higher limit of their own
            raise too_deep from None
        place = f" at line {error.line}" if isinstance(error, tomlkit.exceptions.ParseError) else ""
        raise ConfigError(
            f"{file} is not valid TOML{place}. Put text in quotes, and write each key and table once."
        ) from None


def _levels(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_levels, value.values() if isinstance(value, dict) else value), default=0)


def converted(found: Any, kind: Callable[[Any], T], path: tuple[str, ...]) -> T:
    """Apply `kind` to a setting's value, and name the setting if the value does not fit."""
    try:
        return kind(found)
    except ConfigError:
        raise
    except (TypeError, ValueError, RecursionError):
        expected = {int: "a whole number", float: "a number", flag: "true or false", strings: "a list"}
        wanted = next((text for known, text in expected.items() if known is kind), "text")
        raise ConfigError(f"The setting {'.'.join(path)} must be {wanted}, not {found!r}.") from None


def variable(path: tuple[str, ...]) -> str:
    return "__".join(path).upper()


def flag(value: Any) -> bool:
    words = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    if str(value).lower() not in words:
        raise ValueError(value)
    return words[str(value).lower()]


def strings(value: Any) -> tuple[str, ...]:
    """A list of names, which an environment variable gives as JSON or with commas."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith("[") else [name.strip() for name in value.split(",")]
    return tuple(map(str, value))


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = {**second, **first}
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            merged[key] = _merge(first[key], second[key])
    return merged

"""Keep datasources and checkpoints in `.dlt/config.toml`, with its comments, and their secrets apart."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from sql_source.core import tagged
from sql_source.core.config import Config, read_toml
from sql_source.core.errors import ConfigError

log = logging.getLogger("sql_source")

_SECRETS = ("credentials", "connect_args", "s3_options")
# A reference, or a URL with no options whose password, if any, is a reference.
_NO_SECRET = re.compile(r"\$\{[\w.]+\}|[\w+]+://([^:@/]*(:\$\{[\w.]+\})?@)?[^@?]*")
_NULL = {"$null": True}  # TOML has no such value


@dataclass(frozen=True)
class Definitions:
    folder: Path

    def names(self, section: str) -> list[str]:
        config = Config(self.folder)
        files = [file for file in (config.config_file, config.secrets_file) if file.exists()]
        return sorted(
            {name for file in files for name in _from_toml(read_toml(file).unwrap().get(section, {}))}
        )

    def get(self, *path: str) -> dict[str, Any]:
        """A definition with its secrets, or an empty one."""
        found = _from_toml(Config(self.folder).get(*path) or {})
        if not isinstance(found, dict):
            raise ConfigError(
                f"The setting {'.'.join(path)} must be a table. Put its keys under a [heading]."
            )
        return found

    def save(self, path: tuple[str, ...], definition: Mapping[str, Any], keep: tuple[str, ...] = ()) -> bool:
        """Make a table equal to the definition, but for the keys to `keep`. False if TOML cannot hold it."""
        try:
            public, secret = _parted(_to_toml(json.loads(tagged.dumps(definition))))
        except TypeError as error:
            log.warning("%s lasts only as long as this process, because %s.", ".".join(path), error)
            return False
        config = Config(self.folder)
        ignore = config.secrets_file.with_name(".gitignore")
        _write(config.secrets_file, path, secret, keep, 0o600)
        _write(config.config_file, path, public, keep, 0o666)
        if secret and not ignore.exists():
            ignore.write_text("secrets.toml\n")
        return True


def _parted(definition: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    public, secret = {}, {}
    for key, value in definition.items():
        if key in _SECRETS and not _NO_SECRET.fullmatch(str(value)):
            secret[key] = value
        elif isinstance(value, dict):
            public[key], secret[key] = _parted(value)
        else:
            public[key] = value
    return {k: v for k, v in public.items() if v != {}}, {k: v for k, v in secret.items() if v != {}}


def _write(
    file: Path, path: tuple[str, ...], values: dict[str, Any], keep: tuple[str, ...], mode: int
) -> None:
    document = read_toml(file) if file.exists() else tomlkit.document()
    before = tomlkit.dumps(document)
    if (text := _edited(document, path, values, keep)) == before:
        return
    if text is None:
        raise ConfigError(
            f"{'.'.join(path)} cannot be saved in {file}. Write {path[0]} there under [headings]."
        )
    file = file.resolve()
    draft = file.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(mode)
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise ConfigError(f"{file} cannot be written: {error.strerror}. Check its permissions.") from None


def _edited(
    document: Any, path: tuple[str, ...], values: dict[str, Any], keep: tuple[str, ...]
) -> str | None:
    """The new text. tomlkit can misplace dotted keys, so a text counts only if it reads back as intended."""
    appended = f"{tomlkit.dumps(document).rstrip()}\n\n{tomlkit.dumps(_nested(path, values))}".lstrip()
    intended = document.unwrap()
    is_new = _put(intended, path, values, keep)
    _put(document, path, values, keep)
    for text in [appended] * (is_new and bool(values)) + [tomlkit.dumps(document)]:
        with suppress(tomlkit.exceptions.TOMLKitError):
            if _from_toml(tomlkit.parse(text).unwrap()) == _from_toml(intended):
                return text
    return None


def _put(table: Any, path: tuple[str, ...], values: dict[str, Any], keep: tuple[str, ...]) -> bool:
    """Set the table at a path, and tell whether it is a new one."""
    if not path:
        _update(table, values, keep)
        return False
    if path[0] in table:
        return _put(table[path[0]], path[1:], values, keep)
    if values:
        table[path[0]] = _nested(path[1:], values)
    return True


def _nested(path: tuple[str, ...], values: dict[str, Any]) -> dict[str, Any]:
    return {path[0]: _nested(path[1:], values)} if path else values


def _update(table: MutableMapping[str, Any], values: Mapping[str, Any], keep: tuple[str, ...] = ()) -> None:
    for key in [key for key in table if key not in values and key not in keep]:
        # A table owns the comments up to the next heading, so one that has any is emptied instead.
        if isinstance(table[key], MutableMapping) and "#" in tomlkit.dumps({key: table[key]}):
            _update(table[key], {})
        else:
            del table[key]
    for key, value in values.items():
        if isinstance(value, dict) and isinstance(table.get(key), MutableMapping):
            _update(table[key], value)
        elif table.get(key) != value:
            table[key] = value


def _to_toml(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_toml(item) for key, item in value.items()}
    return list(map(_to_toml, value)) if isinstance(value, list) else _NULL if value is None else value


def _from_toml(value: Any) -> Any:
    """An empty table counts as absent."""
    if not isinstance(value, dict):
        return list(map(_from_toml, value)) if isinstance(value, list) else value
    if len(value) == 1 and next(iter(value)).startswith("$"):
        return None if value == _NULL else tagged.loads(json.dumps(value))
    return {key: found for key, item in value.items() if (found := _from_toml(item)) != {}}

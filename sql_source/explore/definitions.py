"""Keep datasources and checkpoints in `.dlt/config.toml`, with its comments, and their secrets apart."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sql_source.core import tagged
from sql_source.core.config import Config, read_toml
from sql_source.core.errors import ConfigError
from sql_source.explore.toml_edit import edited, pruned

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
    return pruned(public), pruned(secret)


def _write(
    file: Path, path: tuple[str, ...], values: dict[str, Any], keep: tuple[str, ...], mode: int
) -> None:
    before = read_toml(file).as_string() if file.exists() else ""
    if (text := edited(before, path, values, keep)) == before:
        return
    if text is None:
        raise ConfigError(
            f"{'.'.join(path)} cannot be saved in {file}. Keep its tables together, under [headings]."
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


def _to_toml(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_toml(item) for key, item in value.items()}
    return list(map(_to_toml, value)) if isinstance(value, list) else _NULL if value is None else value


def _from_toml(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_from_toml, value)) if isinstance(value, list) else value
    if len(value) == 1 and next(iter(value)).startswith("$"):
        return None if value == _NULL else tagged.loads(json.dumps(value))
    return pruned({key: _from_toml(item) for key, item in value.items()})

"""Save datasources and checkpoints in `.dlt/config.toml`, and their secrets in `.dlt/secrets.toml`."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sql_source.core import tagged
from sql_source.core.atomic import write_atomically
from sql_source.core.config import Config, read_toml
from sql_source.core.errors import ConfigError
from sql_source.explore.toml_edit import edited, pruned

log = logging.getLogger("sql_source")

_SECRETS = ("credentials", "connect_args", "s3_options", "storage_options", "file_url")
_REFERENCE = r"\$\{[\w.]+\}"
# A reference, or a URL with no options whose password, if any, is a reference.
_NO_SECRET = re.compile(rf"{_REFERENCE}|[\w+]+://([^:@/]*(:{_REFERENCE})?@)?[^@?]*")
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
        return _table(path, Config(self.folder).get(*path))

    def as_written(self, *path: str) -> dict[str, Any]:
        """Like `get`, but with its `${name}` references left in, so that it can be saved again."""
        return _table(path, Config(self.folder).as_written(*path))

    def save(self, path: tuple[str, ...], definition: Mapping[str, Any], keep: tuple[str, ...] = ()) -> bool:
        """Replace a TOML table, except the keys in `keep`. Returns False if TOML cannot hold a value."""
        try:
            public, secret = _split_secrets(_to_toml(json.loads(tagged.dumps(definition))))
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


def is_reference(value: Any) -> bool:
    """Whether a value is only a `${name}`, and so holds no secret itself."""
    return isinstance(value, str) and re.fullmatch(_REFERENCE, value) is not None


def _table(path: tuple[str, ...], setting: Any) -> dict[str, Any]:
    if not isinstance(found := _from_toml(setting or {}), dict):
        raise ConfigError(f"The setting {'.'.join(path)} must be a table. Put its keys under a [heading].")
    return found


def _split_secrets(definition: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    public, secret = {}, {}
    for key, value in definition.items():
        if key in _SECRETS and not _NO_SECRET.fullmatch(str(value)):
            secret[key] = value
        elif isinstance(value, dict):
            public[key], secret[key] = _split_secrets(value)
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
    try:
        write_atomically(file, text.encode(), mode=mode)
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

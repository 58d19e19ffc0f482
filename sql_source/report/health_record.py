"""The local record of each pipeline's health. It can be read while the destination cannot."""

from __future__ import annotations

import datetime as dt
import json
import logging
import os
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.file_lock import locked
from sql_source.core.health import Alert, PipelineHealth
from sql_source.report import archive

log = logging.getLogger("sql_source")

FOLDER = Path("uncommitted", "health")


def save(config: Config, health: PipelineHealth) -> None:
    """Replace a pipeline's record. If it cannot be written, that is logged."""
    try:
        kept = health if archive.shows_samples(config) else health.without_values()
        archive.write(config, _path(health.pipeline_name), json.dumps(kept.asdict()))
    except (OSError, ConfigError) as error:
        log.warning("The pipeline's health was not kept for Data Docs: %s", error)


def read(config: Config, pipeline: str) -> PipelineHealth | None:
    """A pipeline's health as this machine knows it, with any run that is going or was killed."""
    health = read_as_saved(config, pipeline)
    return health and _with_attempts(config, health)


def read_as_saved(config: Config, pipeline: str) -> PipelineHealth | None:
    return _read(config, config.folder / _path(pipeline))


def read_all(config: Config) -> list[PipelineHealth]:
    """The health of every pipeline that has run here, by name."""
    found = filter(None, (_read(config, file) for file in (config.folder / FOLDER).glob("*.json")))
    return [_with_attempts(config, each) for each in sorted(found, key=lambda health: health.pipeline_name)]


class Marker:
    """A file that says that a run is going, and a lock, which the system releases if the run is killed."""

    def __init__(self, config: Config, pipeline: str, started_at: dt.datetime) -> None:
        self._config, self.started_at, self._cleanup = config, started_at, ExitStack()
        self._path = FOLDER / archive.slug(pipeline) / f"{os.urandom(8).hex()}.run"
        file, self._is_held = config.folder / self._path, False
        with suppress(OSError):  # a project that is read-only can still load
            file.parent.mkdir(parents=True, exist_ok=True)
            self._cleanup.callback(_remove, file.with_suffix(".lock"))
            self._cleanup.enter_context(locked(file.with_suffix(".lock"), 0))
            self._cleanup.callback(_remove, file)
            self._is_held = True
            self.cover((), None)

    def cover(self, tables: Collection[str], alert: Alert | None) -> None:
        """Say what is to be shown of these tables if the run is killed."""
        data = {
            "started_at": self.started_at.isoformat(),
            "tables": list(tables),
            "alert": alert and alert.asdict(),
        }
        if self._is_held:
            with suppress(OSError):
                archive.write(self._config, self._path, json.dumps(data))

    def close(self) -> None:
        self._cleanup.close()


@dataclass(frozen=True)
class Attempt:
    """What a `Marker` says."""

    file: Path
    started_at: dt.datetime
    tables: list[str]
    alert: Alert | None
    is_running: bool

    def remove(self) -> None:
        _remove(self.file)
        _remove(self.file.with_suffix(".lock"))


def attempts(config: Config, pipeline: str) -> list[Attempt]:
    """The runs on this machine that are going, and those that were killed since the record was saved."""
    found = []
    for file in (config.folder / FOLDER / archive.slug(pipeline)).glob("*.run"):
        with suppress(OSError, ValueError):
            is_running = _is_locked(file.with_suffix(".lock"))
            data = json.loads(file.read_bytes())  # read last, since a run that ends well removes it
            started_at, alert = dt.datetime.fromisoformat(data["started_at"]), data["alert"]
            found.append(
                Attempt(file, started_at, data["tables"], alert and Alert.from_json(alert), is_running)
            )
    return sorted(found, key=lambda attempt: attempt.started_at)


def _with_attempts(config: Config, health: PipelineHealth) -> PipelineHealth:
    for attempt in reversed(attempts(config, health.pipeline_name)):
        if attempt.is_running:
            health = replace(health, running_since=attempt.started_at)
        elif attempt.alert:
            failed = {name for name, table in health.tables.items() if table.state == "failed"}
            health = health.with_alert(attempt.alert, set(attempt.tables) - failed)
    return health


def _is_locked(file: Path) -> bool:
    try:
        with locked(file, 0):
            return False
    except TimeoutError:
        return True


def _remove(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def _read(config: Config, file: Path) -> PipelineHealth | None:
    try:
        health = PipelineHealth.from_json(json.loads(file.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return health if archive.shows_samples(config) else health.without_values()


def _path(pipeline: str) -> Path:
    return FOLDER / f"{archive.slug(pipeline)}.json"

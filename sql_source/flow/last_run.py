"""A note of where a pipeline last loaded, and through what, so that the command line can find both again."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sql_source.core.config import Config
from sql_source.core.info import LoadInfo
from sql_source.flow import rules
from sql_source.flow.resource import Resource
from sql_source.report import archive
from sql_source.stores import destinations

if TYPE_CHECKING:
    from sql_source.flow.pipeline import Pipeline

FOLDER = Path("uncommitted", "pipelines")


@dataclass(frozen=True)
class LastRun:
    """It holds no secret, and its paths are portable."""

    destination: str  # its name, or "" for one of the user's own making
    location: str
    dataset_name: str
    pipelines_dir: str
    tables: dict[str, dict[str, Any]] = field(
        default_factory=dict
    )  # each one's `made_by`, and if it has `rules`


def names(config: Config) -> list[str]:
    return sorted(file.stem for file in (config.folder / FOLDER).glob("*.json"))


def read(config: Config, name: str) -> LastRun | None:
    try:
        return LastRun(**json.loads((config.folder / FOLDER / f"{name}.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def save(pipeline: Pipeline, info: LoadInfo, resources: Mapping[str, Resource]) -> None:
    config, name = pipeline.config, pipeline.pipeline_name
    kinds = (kind for kind, made in destinations.BY_NAME.items() if made is type(pipeline.destination))
    place = next(kinds, ""), config.portable(info.destination), pipeline.dataset_name
    before = read(config, name)
    is_same_place = before and (before.destination, before.location, before.dataset_name) == place
    tables = before.tables if before and is_same_place else {}
    for table, resource in resources.items():
        is_backfill = getattr(resource.hints.incremental, "end_value", None) is not None
        if table not in tables or (info.tables[table].status in ("loaded", "extracted") and not is_backfill):
            tables[table] = {"made_by": pipeline.made_by, "rules": bool(rules.of(resource))}
    note = LastRun(*place, config.portable(pipeline.pipelines_dir), tables)
    with suppress(OSError):  # a project that is read-only can still load
        archive.write(config, FOLDER / f"{name}.json", json.dumps(asdict(note)))

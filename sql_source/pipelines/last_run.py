"""The last-run note: where a pipeline last loaded, and by which script or command. The CLI reads it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sql_source.core.change_set import Origin
from sql_source.core.config import Config
from sql_source.report import archive

FOLDER = Path("uncommitted", "pipelines")


@dataclass(frozen=True)
class LastRun:
    """One pipeline's note. It holds no secret, and paths inside the project are relative."""

    destination: str  # its name, or "" for a custom destination
    location: str
    dataset_name: str
    pipelines_dir: str
    # For each table: what it was `made_by`, the digest of its `origin`, and whether it has `rules`, which are
    # maps, filters or checks.
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    dropped: tuple[str, ...] = ()  # the digests of dropped tables' origins, which a script may still name

    def has_loaded(self, origin: Origin) -> bool:
        return digest(origin) in {*self.dropped, *(note.get("origin") for note in self.tables.values())}

    def made_by(self, maker: Mapping[str, Any]) -> set[str]:
        """The tables that this script loads, or that any `sql-source load` does."""
        return {
            name
            for name, note in self.tables.items()
            if note["made_by"] == maker or "load" in note["made_by"].keys() & maker.keys()
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "destination": self.destination,
            "location": self.location,
            "dataset_name": self.dataset_name,
            "pipelines_dir": self.pipelines_dir,
            "tables": self.tables,
            "dropped": self.dropped,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> LastRun:
        place = data["destination"], data["location"], data["dataset_name"]
        return cls(*place, data["pipelines_dir"], data.get("tables", {}), tuple(data.get("dropped", ())))


def digest(origin: Origin) -> str:
    return f"{zlib.crc32(ascii(tuple(origin)).encode()):08x}"


def names(config: Config) -> list[str]:
    return sorted(file.stem for file in (config.folder / FOLDER).glob("*.json"))


def read(config: Config, name: str) -> LastRun | None:
    try:
        return LastRun.from_json(json.loads((config.folder / FOLDER / f"{name}.json").read_bytes()))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def save(config: Config, name: str, run: LastRun, loaded: Collection[str]) -> None:
    """Write the note. Tables that the run has not `loaded` keep their earlier entries."""
    before, tables = read(config, name), run.tables
    if before and replace(before, pipelines_dir=run.pipelines_dir, tables=tables, dropped=()) == run:
        run = replace(run, dropped=before.dropped)
        tables = tables | {table: note for table, note in before.tables.items() if table not in loaded}
    _write(config, name, replace(run, tables=tables))


def forget(config: Config, name: str, dropped: Collection[str]) -> None:
    if last := read(config, name):
        origins = {note.get("origin", "") for table, note in last.tables.items() if table in dropped}
        tables = {table: note for table, note in last.tables.items() if table not in dropped}
        _write(config, name, replace(last, tables=tables, dropped=tuple(sorted({*last.dropped, *origins}))))


def _write(config: Config, name: str, run: LastRun) -> None:
    with suppress(OSError):  # a project that is read-only can still load
        archive.write(config, FOLDER / f"{name}.json", json.dumps(run.to_json()))

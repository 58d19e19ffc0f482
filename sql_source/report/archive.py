"""Keep results as JSON files under `uncommitted/`, so that Data Docs can be built with no database open."""

from __future__ import annotations

import json
import logging
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from sql_source.core.atomic import write_atomically
from sql_source.core.config import Config, flag
from sql_source.core.errors import ConfigError
from sql_source.core.info import LoadInfo
from sql_source.report.record import Batch, Record

log = logging.getLogger("sql_source")

RESULTS = Path("uncommitted", "results")
SITE = Path("uncommitted", "data_docs", "local_site")

STAMP = "%Y%m%dT%H%M%S%fZ"  # leads each file's name, so that names sort by age


class Profiled(Protocol):
    """A profile, which this layer cannot import."""

    def to_record(self) -> Record: ...


def save_run(config: Config, info: LoadInfo) -> Path | None:
    """Archive a run, and read no other file. If it cannot be written, that is logged and None is returned."""
    return save_record(config, Record.of_run(info))


def save_validation(config: Config, name: str, batches: Iterable[Batch]) -> Path | None:
    """Archive one run of a checkpoint. Each batch is `(asset name, batch identifiers, validation)`."""
    return save_record(config, Record.of_validation(name, batches))


def save_profile(config: Config, profile: Profiled) -> Path | None:
    """Archive what `profile(data)` returned."""
    return save_record(config, profile.to_record())


def keys(config: Config) -> list[str]:
    """The name of each archived result, oldest first. No file is opened."""
    folder = config.folder / RESULTS
    files = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (far quicker than Path for 10,000)
    return sorted(file.removesuffix(".json") for file in files if file.endswith(".json"))


def read(config: Config, key: str) -> Record:
    record = read_unfiltered(config, key)
    return record if shows_samples(config) else record.without_values()


def shows_samples(config: Config) -> bool:
    return config.value("data_docs", "show_samples", kind=flag, default=True)


def slug(name: str) -> str:
    """A name made safe for a file on any system. The checksum keeps `a/b` apart from `A b`."""
    return f"{re.sub(r'[^a-z0-9]+', '_', name.lower())[:40]}_{zlib.crc32(ascii(name).encode()):08x}"


def write(config: Config, path: Path, text: str) -> Path:
    """Write a file under `uncommitted/`, which git ignores. A reader never sees half of it."""
    file, ignore = config.folder / path, config.folder / "uncommitted" / ".gitignore"
    file.parent.mkdir(parents=True, exist_ok=True)
    if not ignore.exists():
        ignore.write_text("*\n")
    write_atomically(file, text.encode(errors="replace"))
    return file


def read_unfiltered(config: Config, key: str) -> Record:
    """A result as it was saved, with its row values even if `show_samples` is now false."""
    return Record.from_json_dict(json.loads((config.folder / RESULTS / f"{key}.json").read_bytes()))


def store(config: Config, key: str, record: Record) -> Path:
    return write(config, RESULTS / f"{key}.json", json.dumps(record.to_json_dict(), default=str))


def save_record(config: Config, record: Record) -> Path | None:
    key = f"{record.at.strftime(STAMP)}-{record.kind}-{slug(record.name)}-{os.urandom(2).hex()}"
    try:
        return store(config, key, record if shows_samples(config) else record.without_values())
    except (OSError, ConfigError) as error:
        log.warning("The results were not kept for Data Docs: %s", error)
        return None

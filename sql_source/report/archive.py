"""Keep results as JSON files under `uncommitted/`, so that Data Docs can be built with no database open."""

from __future__ import annotations

import datetime as dt
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from sql_source.core.config import Config, flag
from sql_source.core.errors import ConfigError
from sql_source.core.info import LoadInfo
from sql_source.report.record import Batch, Record

log = logging.getLogger("sql_source")

RESULTS = Path("uncommitted", "results")
SITE = Path("uncommitted", "data_docs", "local_site")

_STAMP = "%Y%m%dT%H%M%S%fZ"  # leads each file's name, so that names sort by age


class Profiled(Protocol):
    def to_record(self) -> Record: ...


def save_run(config: Config, info: LoadInfo) -> Path | None:
    """Write one file and read none. If it cannot be written, that is logged and None is returned."""
    return _save(config, Record.of_run(info))


def save_validation(config: Config, name: str, batches: Iterable[Batch]) -> Path | None:
    """Keep one run of a checkpoint. Each batch is `(asset name, batch identifiers, validation)`."""
    return _save(config, Record.of_validation(name, batches))


def save_profile(config: Config, profile: Profiled) -> Path | None:
    """Keep what `profile(data)` returned."""
    return _save(config, profile.to_record())


def prune(config: Config, older_than: dt.timedelta, name: str | None = None) -> int:
    """Remove old results and their pages, of one pipeline or checkpoint or of all. Returns how many."""
    limit = (dt.datetime.now(dt.timezone.utc) - older_than).strftime(_STAMP)
    old = [key for key in keys(config) if key < limit and (name is None or f"-{slug(name)}-" in key)]
    for key in old:
        (config.folder / RESULTS / f"{key}.json").unlink(missing_ok=True)
    if old and (config.folder / SITE).exists():
        from sql_source.report.site import build

        build(config)
    return len(old)


def keys(config: Config) -> list[str]:
    """The name of each kept result, oldest first. No file is opened."""
    folder = config.folder / RESULTS
    files = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (far quicker than Path for 10,000)
    return sorted(file.removesuffix(".json") for file in files if file.endswith(".json"))


def read(config: Config, key: str) -> Record:
    record = Record.from_json_dict(json.loads((config.folder / RESULTS / f"{key}.json").read_bytes()))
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
    draft = file.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="replace")
        return draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _save(config: Config, record: Record) -> Path | None:
    key = f"{record.at.strftime(_STAMP)}-{record.kind}-{slug(record.name)}-{os.urandom(2).hex()}"
    try:
        kept = record if shows_samples(config) else record.without_values()
        return write(config, RESULTS / f"{key}.json", json.dumps(kept.to_json_dict(), default=str))
    except (OSError, ConfigError) as error:
        log.warning("The results were not kept for Data Docs: %s", error)
        return None

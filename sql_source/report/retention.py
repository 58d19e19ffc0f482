"""Remove old results, or the row values in them, from the archive and from Data Docs."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection
from dataclasses import replace

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.naming import snake_case
from sql_source.report import site
from sql_source.report.archive import RESULTS, SITE, STAMP, keys, read_unfiltered, slug, store
from sql_source.report.record import Record, table_without_values


def prune(config: Config, older_than: dt.timedelta, name: str | None = None) -> int:
    """Remove old results and their pages, of one pipeline or checkpoint or of all. Returns how many."""
    limit = (dt.datetime.now(dt.timezone.utc) - older_than).strftime(STAMP)
    old = [key for key in keys(config) if key < limit and (name is None or f"-{slug(name)}-" in key)]
    for key in old:
        (config.folder / RESULTS / f"{key}.json").unlink(missing_ok=True)
    if old:
        _update_site(config)
    return len(old)


def forget_samples(config: Config, pipeline: str, tables: Collection[str]) -> None:
    """Remove these tables' row values from archived results and their pages. Counts and verdicts stay.

    That covers the pipeline's runs, and every profile and checkpoint run. Name each table both as the source
    and as the destination does. It opens all those files, and raises ConfigError if it cannot change one.
    """
    names, is_changed = set(map(snake_case, tables)), False
    for key in keys(config):
        if key.split("-")[1:2] == ["run"] and f"-{slug(pipeline)}-" not in key:
            continue
        try:
            record = read_unfiltered(config, key)
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            continue  # Data Docs leave it out too
        if (bare := _without_samples(record, names)) != record:
            try:
                (config.folder / SITE / "results" / f"{key}.html").unlink(missing_ok=True)
                store(config, key, bare)
            except OSError as error:
                file = config.folder / RESULTS / f"{key}.json"
                raise ConfigError(f"{file} holds old samples: {error.strerror}. Delete it.") from None
            is_changed = True
    if is_changed:
        _update_site(config)


def _without_samples(record: Record, names: set[str]) -> Record:
    """Remove the row values of the tables with these names. An asset's name may start with its schema."""
    found = {
        heading: table_without_values(table)
        for heading, table in record.tables.items()
        if names & {snake_case(table.name), snake_case(table.name.rpartition(".")[2])}
    }
    return replace(record.without_values(), tables=record.tables | found) if found else record


def _update_site(config: Config) -> None:
    if (config.folder / SITE).exists():
        site.build(config)

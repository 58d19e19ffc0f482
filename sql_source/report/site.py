"""Data Docs: a static site that opens from disk. A build renders only the results that are new to it."""

from __future__ import annotations

import json
import logging
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.results import CheckResult
from sql_source.report import archive
from sql_source.report.archive import SITE
from sql_source.report.html import TEMPLATES, render
from sql_source.report.record import Record, table_verdict, worst

log = logging.getLogger("sql_source")

_TREND = 24  # results of each table that the index draws
_RECENT = 10  # results that the index lists


class SuitePage(NamedTuple):
    name: str
    meta: dict[str, Any]
    checks: list[CheckResult]  # not run: only their expectations and descriptions are shown


@dataclass
class _Contents:
    """What the site holds, saved beside it so that no old result has to be read again."""

    edition: int  # changes with whatever makes old pages wrong
    pages: dict[str, dict[str, Any]] = field(default_factory=dict)  # a line for each result, by its key
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)  # each table's latest results
    suites: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the name of the page

    def add(self, key: str, record: Record) -> None:
        tables, at = list(record.tables.values()), record.at.isoformat(timespec="seconds")
        self.pages[key] = {
            "kind": record.kind,
            "name": record.name,
            "at": at,
            "verdict": record.verdict,
            "parts": len(record.columns or tables),
            "rows": sum(table.rows_loaded if record.kind == "run" else table.rows_read for table in tables),
        }
        if record.kind == "profile":
            return  # it says nothing of how a table stands
        places: dict[str, list[int]] = {}
        for place, table in enumerate(tables):
            places.setdefault(table.name, []).append(place)
        for name, found in places.items():
            batches = [tables[place] for place in found]
            checks = [check.success for batch in batches for check in batch.validation.results]
            point: dict[str, Any] = {
                "key": key,
                "place": found[0] + 1,
                "at": at,
                "verdict": worst(map(table_verdict, batches)),
                "rows": sum(b.rows_loaded if record.kind == "run" else b.rows_read for b in batches),
                "passed": sum(checks),
                "checks": len(checks),
            }
            line = self.tables.setdefault(
                json.dumps([record.kind, record.name, name]),
                {"name": name, "kind": record.kind, "owner": record.name, "fresh": "", "trend": []},
            )
            line["trend"] = sorted([*line["trend"], point], key=lambda each: each["key"])[-_TREND:]
            if all(batch.status in ("loaded", "checked") for batch in batches):
                line["fresh"] = max(line["fresh"], at)

    def forget(self, keys: set[str]) -> None:
        self.pages = {key: page for key, page in self.pages.items() if key not in keys}
        for line in self.tables.values():
            line["trend"] = [point for point in line["trend"] if point["key"] not in keys]
        self.tables = {name: line for name, line in self.tables.items() if line["trend"]}

    def standing(self) -> list[dict[str, Any]]:
        """Each table with its latest result. A later run that failed before any table counts against it."""
        latest = {(page["kind"], page["name"]): key for key, page in sorted(self.pages.items())}
        lines = []
        for line in self.tables.values():
            now, key = line["trend"][-1], latest[line["kind"], line["owner"]]
            if self.pages[key]["verdict"] == "failed" and not self.pages[key]["parts"]:
                now = {"key": key, "place": 0, "verdict": "failed", "rows": 0, "checks": 0}
            lines.append({**line, **now})
        return lines


def build(config: Config, suites: Sequence[SuitePage] | None = None) -> Path:
    """Bring the site up to date, and return its `index.html`. Without `suites`, their pages stay as they are.

    `explore.data_docs.build_data_docs` calls this with the suites in `expectations/`.
    """
    try:
        contents = _open(config)
        changed = _update_results(config, contents)
        days: dict[str, list[str]] = {}
        for key in sorted(contents.pages, reverse=True):
            days.setdefault(key[:8], []).append(key)
        for day in {key[:8] for key in changed}:
            if day in days:
                _page(config, f"days/{day}", "day", keys=days[day], pages=contents.pages)
            else:
                _remove(config, f"days/{day}")
        if suites is not None:
            _update_suites(config, contents, suites)
        index = _index(config, contents, days)
        archive.write(config, SITE / "contents.json", json.dumps(vars(contents)))
        return index
    except OSError as error:
        raise ConfigError(
            f"Data Docs cannot be written to {config.folder / SITE}: {error.strerror}."
        ) from None


def _open(config: Config) -> _Contents:
    """The saved contents, unless the templates or the setting for samples have changed since."""
    sources = b"".join(file.read_bytes() for file in sorted(TEMPLATES.iterdir()))
    edition = zlib.crc32(sources, archive.shows_samples(config))
    try:
        saved = _Contents(**json.loads((config.folder / SITE / "contents.json").read_bytes()))
        if saved.edition == edition:
            return saved
    except (OSError, ValueError, TypeError):
        pass
    for part in ("results", "days", "suites"):
        shutil.rmtree(config.folder / SITE / part, ignore_errors=True)
    return _Contents(edition)


def _update_results(config: Config, contents: _Contents) -> set[str]:
    """Add a page for each new result and remove those of pruned ones. Returns the keys of both."""
    kept = set(archive.keys(config))
    new, gone = kept - contents.pages.keys(), contents.pages.keys() - kept
    contents.forget(gone)
    for key in gone:
        _remove(config, f"results/{key}")
    for key in sorted(new):
        try:
            record = archive.read(config, key)
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("Data Docs leave out the result %s, which cannot be read: %s", key, error)
            continue
        _page(config, f"results/{key}", "profile" if record.kind == "profile" else "result", record=record)
        contents.add(key, record)
    return new | gone


def _update_suites(config: Config, contents: _Contents, suites: Sequence[SuitePage]) -> None:
    before, contents.suites = contents.suites, {}
    for suite in suites:
        page = f"suites/{archive.slug(suite.name)}"
        checksum = zlib.crc32(ascii([suite.meta, *map(vars, suite.checks)]).encode())
        line = {"name": suite.name, "checks": len(suite.checks), "checksum": checksum}
        if before.pop(page, None) != line:
            _page(config, page, "suite", suite=suite)
        contents.suites[page] = line
    for page in before:
        _remove(config, page)


def _index(config: Config, contents: _Contents, days: dict[str, list[str]]) -> Path:
    pages = contents.pages
    newest_first = [key for keys in days.values() for key in keys]
    profiles = {pages[key]["name"]: key for key in reversed(newest_first) if pages[key]["kind"] == "profile"}
    return _page(
        config,
        "index",
        "index",
        project=config.folder.name,
        tables=contents.standing(),
        pages=pages,
        recent=[key for key in newest_first if pages[key]["kind"] != "profile"][:_RECENT],
        profiles=profiles,
        suites=contents.suites,
        days=days,
    )


def _page(config: Config, page: str, template: str, **values: Any) -> Path:
    text = render(template, root="../" * page.count("/"), **values)
    return archive.write(config, SITE / f"{page}.html", text)


def _remove(config: Config, page: str) -> None:
    (config.folder / SITE / f"{page}.html").unlink(missing_ok=True)

"""Data Docs: a static site that opens from disk. A build writes only the pages that have changed."""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sql_source.core.config import Config
from sql_source.core.errors import ConfigError
from sql_source.core.file_lock import locked
from sql_source.core.health import PipelineHealth, TableHealth
from sql_source.core.naming import snake_case
from sql_source.core.results import CheckResult
from sql_source.report import archive, health_record
from sql_source.report.archive import SITE
from sql_source.report.html import TEMPLATES, render
from sql_source.report.record import Record, check_without_values
from sql_source.report.site_contents import Contents, SiteTable, checksum
from sql_source.report.site_history import History

log = logging.getLogger("sql_source")

_RENDER_VERSION = 3  # raise it when a change in code, not in a template, outdates old pages
_SECONDS_AFTER_A_RUN = 2.0  # for catching up on results, and for waiting on another build
_STATES = ("failed", "warning", "unknown", "ok")  # in the order of the index


class SuitePage(NamedTuple):
    name: str
    meta: dict[str, Any]
    checks: list[CheckResult]  # not run: only their expectations and descriptions are shown


class _Shown(NamedTuple):
    """A table with its condition now, and the other pages that are about it."""

    table: SiteTable
    state: str  # a state of health, or "unknown" or "dropped"
    health: TableHealth | None
    profiles: list[str]  # keys, the newest first
    suite_file: str | None  # a page


def build(config: Config, suites: Sequence[SuitePage] | None = None) -> Path:
    """Bring the site up to date, and return its `index.html`. Without `suites`, their pages stay as they are.

    `explore.data_docs.build_data_docs` calls this with the suites in `expectations/`.
    """
    return _build(config, suites, None)


def keep_current(config: Config) -> None:
    """Update the site after a run, if there is one. Its time is bounded, and a failure is only logged."""
    try:
        if (config.folder / SITE).is_dir():
            _build(config, None, _SECONDS_AFTER_A_RUN)
    except Exception as error:  # the rows are committed, so a report must not fail the run
        log.warning("Data Docs are out of date. %s", error)


def _build(config: Config, suites: Sequence[SuitePage] | None, seconds: float | None) -> Path:
    folder = config.folder / SITE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder.with_suffix(".lock"), seconds):
            return _Build(config).run(suites, seconds or math.inf)
    except TimeoutError:
        raise ConfigError("Another process is building Data Docs. Run `sql-source docs` after it.") from None
    except OSError as error:
        raise ConfigError(f"Data Docs cannot be written to {folder}: {error.strerror}.") from None


class _Build:
    def __init__(self, config: Config) -> None:
        self.config, self.folder = config, config.folder / SITE
        self.contents = self._open()
        self.read = functools.lru_cache(4)(self._read)  # most tables were last checked in the same run

    def run(self, suites: Sequence[SuitePage] | None, seconds: float) -> Path:
        contents, kept, rendered = self.contents, set(archive.keys(self.config)), self._rendered_results()
        if pruned := rendered - kept:
            contents.forget(pruned)
        new = sorted(key for key in kept if key not in rendered or key > contents.newest)
        waiting = self._add_results(new, time.monotonic() + seconds)
        pipelines = health_record.read_all(self.config)
        for pipeline in pipelines:
            for name in pipeline.tables:
                contents.table("run", pipeline.pipeline_name, name)
        if suites is not None:
            self._update_suites(suites)
        tables = self._update_tables(pipelines)
        self._write_older("history", "History", contents.results)
        self._write("history", "history", history=contents.results)
        index = self._write_index(pipelines, tables, waiting)
        contents.save()
        for key in pruned:
            self._remove(f"results/{key}")
        return index

    def _open(self) -> Contents:
        """The saved contents, unless the templates or the setting for samples have changed since."""
        templates = [file.read_bytes() for file in sorted(TEMPLATES.iterdir())]
        edition = checksum(templates, _RENDER_VERSION, archive.shows_samples(self.config))
        if (saved := Contents.read(self.folder)) and saved.edition == edition:
            return saved
        (self.folder / "contents.json").unlink(missing_ok=True)
        for part in ("results", "tables", "history", "suites", "days"):
            shutil.rmtree(self.folder / part, ignore_errors=True)
        return Contents.empty(self.folder, edition)

    def _rendered_results(self) -> set[str]:
        folder = self.folder / "results"
        files = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 (far quicker than Path for 10,000)
        return {file.removesuffix(".html") for file in files if file.endswith(".html")}

    def _read(self, key: str) -> Record | None:
        try:
            return archive.read(self.config, key)
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning("Data Docs leave out the result %s, which cannot be read: %s", key, error)
            return None

    def _add_results(self, keys: list[str], deadline: float) -> int:
        """Give each result its page, the oldest first. Returns how many there was no time for."""
        for done, key in enumerate(keys):
            if done and time.monotonic() > deadline:
                return len(keys) - done
            if record := self.read(key):
                self._write(
                    f"results/{key}", "profile" if record.kind == "profile" else "result", record=record
                )
                self.contents.add(key, record)
        return 0

    def _update_suites(self, suites: Sequence[SuitePage]) -> None:
        before, self.contents.suites = self.contents.suites, {}
        for suite in suites:
            if not archive.shows_samples(self.config):
                suite = suite._replace(checks=list(map(check_without_values, suite.checks)))
            page = f"suites/{archive.slug(suite.name)}"
            shown = checksum(suite.meta, *map(vars, suite.checks))
            line = {"name": suite.name, "checks": len(suite.checks), "checksum": shown}
            if before.pop(page, None) != line:
                self._write(page, "suite", suite=suite)
            self.contents.suites[page] = line
        for page in before:
            self._remove(page)

    def _update_tables(self, pipelines: Sequence[PipelineHealth]) -> list[_Shown]:
        """Write the tables' pages that have changed. Returns the tables for the index, the worst first."""
        contents, by_name = self.contents, {pipeline.pipeline_name: pipeline for pipeline in pipelines}
        suite_files = {_plain(suite["name"]): page for page, suite in contents.suites.items()}
        profiles: dict[str, list[str]] = {}
        for key in sorted(contents.profiles, reverse=True):
            profiles.setdefault(_plain(contents.profiles[key]), []).append(key)
        listed = []
        for page, table in sorted(contents.tables.items(), key=lambda pair: pair[1].checked):
            pipeline = by_name.get(table.owner) if table.kind == "run" else None
            health, name = pipeline.tables.get(table.name) if pipeline else None, _plain(table.name)
            state = health.state if health else "dropped" if pipeline else _state_without_health(table)
            table.is_dropped = state == "dropped"
            if table.is_dropped and not table.latest:  # no result links to it any more
                del contents.tables[page]
                self._remove(page)
                (self.folder / f"{page}.json").unlink(missing_ok=True)
                shutil.rmtree(self.folder / page, ignore_errors=True)
                continue
            shown = _Shown(table, state, health, profiles.get(name, []), suite_files.get(name))
            self._update_table(shown)
            listed += [] if table.is_dropped else [shown]
        # Every run moves these times. They are in one file, so that an idle run rewrites no table's page.
        times = {
            each.table.page: {"success": each.health.last_success, "compared": each.health.compared_at}
            for each in listed
            if each.health
        }
        text = json.dumps(times, default=lambda moment: moment.isoformat(timespec="seconds"))
        archive.write(self.config, SITE / "times.js", f"var latestTimes = {text};\n")
        return sorted(listed, key=lambda each: (_STATES.index(each.state), each.table.name, each.table.owner))

    def _update_table(self, shown: _Shown) -> None:
        table, health = shown.table, shown.health
        timeless = health and (
            replace(health, last_success=None, compared_at=None, log_bytes=None),
            bool(health.last_success),
            bool(health.compared_at),
        )
        keys = [entry["key"] for entry in table.trend]
        showing = checksum(shown.state, timeless, shown.profiles, shown.suite_file, keys, table.suite)
        if showing == table.rendered and table.page not in self.contents.histories:
            return
        record = self.read(table.checked) if table.checked else None
        batches = [each for each in record.tables.values() if each.name == table.name] if record else []
        checks = {check.name: check for batch in batches for check in batch.validation.results}
        history = self.contents.history(table)
        self._write_older(table.page, table.name, history)
        has_failed = table.kind == "run" and any(batch.status == "failed" for batch in batches)
        self._write(
            table.page,
            "table",
            **shown._asdict(),
            history=history,
            checks=checks.values(),
            has_failed=has_failed,
        )
        table.rendered = showing

    def _write_older(self, page: str, title: str, history: History) -> None:
        for number, entries in history.changed_pages.items():
            if entries:
                self._write(f"{page}/{number}", "older", parent=page, title=title, entries=entries)
            else:
                self._remove(f"{page}/{number}")

    def _write_index(self, pipelines: Sequence[PipelineHealth], tables: list[_Shown], waiting: int) -> Path:
        contents, ran = self.contents, {each.suite_file for each in tables if each.table.checks}
        return self._write(
            "index",
            "index",
            project=self.config.folder.name,
            pipelines=pipelines,
            tables=tables,
            waiting=waiting,
            recent=[each for each in contents.results.recent if each["key"] not in contents.profiles][-5:],
            profiles={name: key for key, name in sorted(contents.profiles.items())},
            suite_files={page: suite for page, suite in contents.suites.items() if page not in ran},
        )

    def _write(self, page: str, template: str, **values: Any) -> Path:
        text = render(template, root="../" * page.count("/"), **values)
        return archive.write(self.config, SITE / f"{page}.html", text)

    def _remove(self, page: str) -> None:
        (self.folder / f"{page}.html").unlink(missing_ok=True)


def _state_without_health(table: SiteTable) -> str:
    """A checkpoint judges its whole batch, so its last result stands. A run's says nothing of older rows."""
    if table.kind == "run" or not table.trend:
        return "unknown"
    return {"failed": "failed", "warned": "warning"}.get(table.trend[-1]["verdict"], "ok")


def _plain(name: str) -> str:
    """The name by which a table, its suite's file and its profiles find each other."""
    return snake_case(name.rpartition(".")[2] or name)

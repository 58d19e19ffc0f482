"""What Data Docs hold, saved beside the pages so that no old result has to be read again."""

from __future__ import annotations

import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sql_source.core.atomic import write_atomically
from sql_source.core.info import TableInfo
from sql_source.report.archive import slug
from sql_source.report.record import Record, check_verdict, table_verdict, worst
from sql_source.report.site_history import RECENT, Entry, History


def checksum(*values: Any) -> int:
    return zlib.crc32(ascii(values).encode())


def table_page(kind: str, owner: str, name: str) -> str:
    return f"tables/{slug(name)}-{kind}-{slug(owner)}"


@dataclass
class SiteTable:
    """A table of a pipeline, or an asset of a checkpoint."""

    kind: str  # of its results: "run" or "validation"
    owner: str  # the pipeline or checkpoint
    name: str
    trend: list[Entry] = field(default_factory=list)  # only the last one has its `parts`
    latest: str = ""  # the key of the latest result that has it, though nothing may have happened there
    checked: str = ""  # the key of the latest result in which its checks ran
    suite: int = 0  # a checksum of those checks
    checks: int = 0
    error: int = 0  # a checksum of the latest error
    rendered: int = 0  # a checksum of what its page shows
    is_dropped: bool = False

    @property
    def page(self) -> str:
        return table_page(self.kind, self.owner, self.name)

    def to_json(self) -> dict[str, Any]:
        return {
            "names": [self.kind, self.owner, self.name],
            "trend": self.trend,
            "latest": self.latest,
            "checked": self.checked,
            "suite": self.suite,
            "checks": self.checks,
            "error": self.error,
            "rendered": self.rendered,
            "is_dropped": self.is_dropped,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> SiteTable:
        kind, owner, name = data["names"]
        keys = "trend", "latest", "checked", "suite", "checks", "error", "rendered", "is_dropped"
        return cls(kind, owner, name, *(data[key] for key in keys))

    def note(self, entry: Entry, batches: Sequence[TableInfo], error: str | None) -> bool:
        """Take in a result, and say whether it tells anything new, so that it belongs in the history."""
        key, before = entry["key"], (self.suite, self.error)
        if key > self.latest:
            self.latest, self.error = key, checksum(error)
        checks = [check for batch in batches for check in batch.validation.results]
        if key > self.checked and (checks or any(batch.status == "loaded" for batch in batches)):
            self.checked, self.checks = key, len({check.name for check in checks})
            self.suite = checksum([(c.description, c.expectation_config.on_fail, c.meta) for c in checks])
        if self.trend and before == (self.suite, self.error) and _repeats(entry, self.trend[-1]):
            return False
        *earlier, last = sorted([*self.trend, entry], key=lambda each: each["key"])[-RECENT:]
        self.trend = [*(each | {"parts": {}} for each in earlier), last]
        return True


@dataclass
class Contents:
    folder: Path
    edition: int  # a checksum of the templates and settings that the pages were rendered with
    results: History
    newest: str = ""  # the key of the newest result. A page of a later one is from a build that was stopped
    tables: dict[str, SiteTable] = field(default_factory=dict)  # by page
    profiles: dict[str, str] = field(default_factory=dict)  # the name that each profile has, by key
    suites: dict[str, dict[str, Any]] = field(default_factory=dict)  # the files in `expectations/`, by page
    histories: dict[str, History] = field(default_factory=dict)  # the tables' that are open, by page

    @classmethod
    def empty(cls, folder: Path, edition: int) -> Contents:
        return cls(folder, edition, History(folder / "history"))

    @classmethod
    def read(cls, folder: Path) -> Contents | None:
        try:
            data = json.loads((folder / "contents.json").read_bytes())
            results = History.from_json(folder / "history", data["results"])
            tables = {page: SiteTable.from_json(table) for page, table in data["tables"].items()}
            return cls(
                folder, data["edition"], results, data["newest"], tables, data["profiles"], data["suites"]
            )
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def save(self) -> None:
        for page, history in self.histories.items():
            if page in self.tables:
                write_atomically(self.folder / f"{page}.json", json.dumps(history.to_json()).encode())
        data = {
            "edition": self.edition,
            "results": self.results.to_json(),
            "newest": self.newest,
            "tables": {page: table.to_json() for page, table in self.tables.items()},
            "profiles": self.profiles,
            "suites": self.suites,
        }
        write_atomically(self.folder / "contents.json", json.dumps(data).encode())

    def table(self, kind: str, owner: str, name: str) -> SiteTable:
        return self.tables.setdefault(table_page(kind, owner, name), SiteTable(kind, owner, name))

    def history(self, table: SiteTable) -> History:
        """A table's history is a file of its own, which is read only when its page changes."""
        if (page := table.page) not in self.histories:
            try:
                saved = json.loads((self.folder / f"{page}.json").read_bytes())
                self.histories[page] = History.from_json(self.folder / page, saved)
            except (OSError, ValueError, LookupError, TypeError):
                self.histories[page] = History(self.folder / page)
        return self.histories[page]

    def add(self, key: str, record: Record) -> None:
        if key in self.results:  # its row values were removed, and a check's sentence may have listed some
            for table in self.tables.values():
                table.rendered = 0 if table.checked == key else table.rendered
            return
        if record.kind == "profile":
            self.profiles[key], tables = record.name, {}
        else:
            tables = self._add_to_tables(key, record)
        title = {"run": "Pipeline", "validation": "Checkpoint", "profile": "Profile of"}[record.kind]
        whole = _entry(key, 0, record, list(record.tables.values()))
        self.results.add(whole | {"title": f"{title} {record.name}", "parts": tables})
        self.newest = max(self.newest, key)

    def forget(self, keys: Collection[str]) -> None:
        self.results.forget(keys)
        self.profiles = {key: name for key, name in self.profiles.items() if key not in keys}
        for table in self.tables.values():
            self.history(table).forget(keys)
            table.trend = [entry for entry in table.trend if entry["key"] not in keys]
            table.rendered = 0
            if table.latest in keys:
                table.latest = ""
            if table.checked in keys:
                table.checked, table.checks = "", 0

    def _add_to_tables(self, key: str, record: Record) -> dict[str, str]:
        """Returns the verdict of each table in which something happened."""
        places, batches, verdicts = dict[str, int](), dict[str, list[TableInfo]](), {}
        for place, batch in enumerate(record.tables.values(), 1):
            places.setdefault(batch.name, place)
            batches.setdefault(batch.name, []).append(batch)
        if record.error and not batches:  # it failed before it knew its tables, so it failed them all
            its = (
                each for each in self.tables.values() if (each.kind, each.owner) == (record.kind, record.name)
            )
            batches = {each.name: [] for each in its if not each.is_dropped}
        for name, found in batches.items():
            table = self.table(record.kind, record.name, name)
            entry = _entry(key, places.get(name, 0), record, found) | {"parts": _check_verdicts(found)}
            if table.note(entry, found, found[0].error if found else record.error):
                self.history(table).add(entry)
            if entry["verdict"] != "idle":
                verdicts[name] = entry["verdict"]
        return verdicts


def _entry(key: str, place: int, record: Record, tables: Sequence[TableInfo]) -> Entry:
    return Entry(
        key=key,
        place=place,
        verdict=worst(map(table_verdict, tables)) if place else record.verdict,
        rows=sum(table.rows_loaded if record.kind == "run" else table.rows_read for table in tables),
        quarantined=sum(table.rows_quarantined for table in tables),
        deleted=sum(table.rows_deleted for table in tables),
        found=sum(table.rows_found_by_audit for table in tables),
        title="",
        parts={},
    )


def _check_verdicts(batches: Sequence[TableInfo]) -> dict[str, str]:
    verdicts: dict[str, str] = {}
    for batch in batches:
        for check in batch.validation.results:
            verdict = check_verdict(check, batch)
            verdicts[check.name] = worst([verdict, verdicts.get(check.name, verdict)])
    return verdicts


def _repeats(entry: Entry, last: Entry) -> bool:
    """Whether a result moved no row, and ended as the one before it did."""
    if entry["rows"] or entry["quarantined"] or entry["deleted"]:
        return False
    if entry["verdict"] == "idle":
        return last["verdict"] not in ("failed", "skipped")
    judged = {name: verdict for name, verdict in entry["parts"].items() if verdict != "unjudged"}
    return entry["verdict"] == last["verdict"] and judged.items() <= last["parts"].items()

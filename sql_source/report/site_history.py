"""A list of results in pages, so that adding one costs the same however many came before."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from sql_source.core.atomic import write_atomically

RECENT = 20  # entries that always stay out of the older pages
_PAGE = 40


class Entry(TypedDict):
    """One result, for a whole run or for one table of it. It holds no value from any row."""

    key: str  # the result's name in the archive, which starts with its time
    place: int  # of the table on the result's page, or 0 for the whole page
    verdict: str
    rows: int
    quarantined: int
    deleted: int
    found: int  # by the audit
    title: str  # a run's: "Pipeline shop"
    parts: dict[str, str]  # verdicts: a table's by check, and a run's by table


class Span(TypedDict):
    """A page of older entries."""

    number: int
    first: str
    last: str
    entries: int
    failed: int


@dataclass
class History:
    folder: Path  # of the older pages
    recent: list[Entry] = field(default_factory=list)  # oldest first
    older: list[Span] = field(default_factory=list)
    changed_pages: dict[int, list[Entry]] = field(default_factory=dict)  # those still to be rendered

    def to_json(self) -> dict[str, Any]:
        return {"recent": self.recent, "older": self.older}

    @classmethod
    def from_json(cls, folder: Path, data: Mapping[str, Any]) -> History:
        return cls(folder, data["recent"], data["older"])

    def __contains__(self, key: str) -> bool:
        pages = (self._read(span) for span in self.older if span["first"] <= key <= span["last"])
        return any(entry["key"] == key for page in (self.recent, *pages) for entry in page)

    def add(self, entry: Entry) -> None:
        if entry["key"] in self:
            return
        self.recent = sorted([*self.recent, entry], key=lambda each: each["key"])
        if len(self.recent) >= RECENT + _PAGE:
            number = self.older[-1]["number"] + 1 if self.older else 1
            self.older += self._write(number, self.recent[:_PAGE])
            del self.recent[:_PAGE]

    def forget(self, keys: Collection[str]) -> None:
        self.recent = [entry for entry in self.recent if entry["key"] not in keys]
        spans, self.older, newest = self.older, [], max(keys)
        for span in spans:
            entries = self._read(span) if span["first"] <= newest else []
            kept = [entry for entry in entries if entry["key"] not in keys]
            self.older += [span] if kept == entries else self._write(span["number"], kept)

    def _read(self, span: Span) -> list[Entry]:
        try:
            return list(json.loads((self.folder / f"{span['number']}.json").read_bytes()))
        except (OSError, ValueError):
            return []

    def _write(self, number: int, entries: list[Entry]) -> Iterator[Span]:
        """Save a page, and yield its span unless it is now empty."""
        file, self.changed_pages[number] = self.folder / f"{number}.json", entries
        if not entries:
            file.unlink(missing_ok=True)
            return
        write_atomically(file, json.dumps(entries).encode())
        failed = sum(entry["verdict"] == "failed" for entry in entries)
        first, last = entries[0]["key"], entries[-1]["key"]
        yield Span(number=number, first=first, last=last, entries=len(entries), failed=failed)

"""What a run did."""

from __future__ import annotations

import datetime as dt
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from sql_source.core.results import Validation

# "extracted" waits in a package; "checked" was a dry run; "skipped" was held back by another table's failure.
Status = Literal["loaded", "extracted", "checked", "failed", "skipped"]


@dataclass
class TableInfo:
    name: str
    status: Status = "failed"
    disposition: str = ""
    rows_read: int = 0
    rows_loaded: int = 0
    rows_quarantined: int = 0
    rows_filtered: int = 0
    rows_held: int = 0  # read again, or an older version of a key
    rows_deleted: int = 0
    unfit_values: int = 0
    cursor: str | None = None
    mark: Any = None
    seconds: float = 0.0
    validation: Validation = field(default_factory=Validation)
    warnings: list[str] = field(default_factory=list)
    error: str | None = None

    def asdict(self) -> dict[str, Any]:
        plain = {item.name: getattr(self, item.name) for item in fields(self)}
        mark = self.mark if isinstance(self.mark, int | None) else str(self.mark)
        return {**plain, "mark": mark, "validation": self.validation.to_json_dict()}


@dataclass(repr=False)
class LoadInfo:
    pipeline_name: str
    dataset_name: str
    destination: str  # where the data is, with no secret
    load_id: str
    started_at: dt.datetime
    seconds: float = 0.0
    tables: dict[str, TableInfo] = field(default_factory=dict)
    error: str | None = None  # why the run as a whole failed, such as a locked destination
    tables_in_run: int = 0  # more than `tables` holds, if the run was stopped

    @property
    def success(self) -> bool:
        return not self.error and all(
            table.status not in ("failed", "skipped") for table in self.tables.values()
        )

    def asdict(self) -> dict[str, Any]:
        """The same facts, ready for `json.dumps`."""
        plain = {item.name: getattr(self, item.name) for item in fields(self)}
        tables = {name: table.asdict() for name, table in self.tables.items()}
        return {**plain, "started_at": self.started_at.isoformat(), "success": self.success, "tables": tables}

    def __repr__(self) -> str:
        tables = self.tables.values()
        rows = [("table", "status", "rows", "quarantined", "time", "cursor", "checks"), *map(_row, tables)]
        notes = [f"{table.name}: {note}" for table in tables for note in _notes(table)]
        return "\n".join([self._headline(), *(align(rows) if tables else []), *notes])

    def _headline(self) -> str:
        statuses = {table.status for table in self.tables.values()}
        place = f"dataset {self.dataset_name} in {self.destination}"
        if "extracted" in statuses:
            return f"Pipeline {self.pipeline_name}: nothing is loaded yet. load() commits this to {place}."
        if "checked" in statuses:
            return f"Pipeline {self.pipeline_name}: a dry run. Nothing was written to {place}."
        rows = sum(table.rows_loaded for table in self.tables.values())
        return (
            f"Pipeline {self.pipeline_name} loaded {count(rows, 'row')} into {place} ({self.seconds:.1f} s)."
        )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def align(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(table: TableInfo) -> tuple[str, ...]:
    results = table.validation.results
    checks = f"{sum(result.success for result in results)} of {len(results)} passed" if results else "-"
    cursor = " = ".join(str(part) for part in (table.cursor, table.mark) if part is not None) or "-"
    status = table.disposition if table.status == "loaded" else table.status
    counts = f"{table.rows_loaded:,}", f"{table.rows_quarantined:,}"
    return table.name, status, *counts, f"{table.seconds:.2f} s", cursor, checks


def _notes(table: TableInfo) -> list[str]:
    tolerated = [result for result in table.validation.results if result.action in ("warn", "quarantine")]
    notes = [f"{result.action}: {result.description} {result.finding}" for result in tolerated]
    return notes + table.warnings + ([table.error] if table.error else [])

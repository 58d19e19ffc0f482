"""What a run did."""

from __future__ import annotations

import datetime as dt
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    rows_kept: int = 0  # that the source lacks, and that stay in the table
    rows_audited: int = 0  # that the audit read and compared, beyond those that the cursor did
    rows_found_by_audit: int = 0  # changed, missed or deleted, and found by nothing else
    unfit_values: int = 0
    cursor: str | None = None
    mark: Any = None
    seconds: float = 0.0
    validation: Validation = field(default_factory=Validation)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # facts for the summary that call for no action
    error: str | None = None
    broken_checks: list[str] = field(default_factory=list)  # by rows of the table, new or old

    def asdict(self) -> dict[str, Any]:
        """The JSON form, which `--json` prints and the archive stores."""
        return {
            "name": self.name,
            "status": self.status,
            "disposition": self.disposition,
            "rows_read": self.rows_read,
            "rows_loaded": self.rows_loaded,
            "rows_quarantined": self.rows_quarantined,
            "rows_filtered": self.rows_filtered,
            "rows_held": self.rows_held,
            "rows_deleted": self.rows_deleted,
            "rows_kept": self.rows_kept,
            "rows_audited": self.rows_audited,
            "rows_found_by_audit": self.rows_found_by_audit,
            "unfit_values": self.unfit_values,
            "cursor": self.cursor,
            "mark": self.mark if isinstance(self.mark, int | None) else str(self.mark),
            "seconds": self.seconds,
            "validation": self.validation.to_json_dict(),
            "warnings": self.warnings,
            "notes": self.notes,
            "error": self.error,
            "broken_checks": self.broken_checks,
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> TableInfo:
        """The inverse of `asdict`. Keys that an older file lacks get their defaults."""
        return cls(
            name=data["name"],
            status=data["status"],
            disposition=data.get("disposition", ""),
            rows_read=data.get("rows_read", 0),
            rows_loaded=data.get("rows_loaded", 0),
            rows_quarantined=data.get("rows_quarantined", 0),
            rows_filtered=data.get("rows_filtered", 0),
            rows_held=data.get("rows_held", 0),
            rows_deleted=data.get("rows_deleted", 0),
            rows_kept=data.get("rows_kept", 0),
            rows_audited=data.get("rows_audited", 0),
            rows_found_by_audit=data.get("rows_found_by_audit", 0),
            notes=list(data.get("notes", ())),
            unfit_values=data.get("unfit_values", 0),
            cursor=data.get("cursor"),
            mark=data.get("mark"),
            seconds=data.get("seconds", 0.0),
            validation=Validation.from_json_dict(data.get("validation", {"results": []})),
            warnings=data.get("warnings", []),
            error=data.get("error"),
            broken_checks=data.get("broken_checks", []),
        )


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
    def dlt_load_id(self) -> str:
        """The run in `_dlt_load_id` and `_dlt_loads`. As in dlt, it is the Unix time of its start."""
        return f"{self.started_at.timestamp():.6f}"

    @property
    def success(self) -> bool:
        return not self.error and all(
            table.status not in ("failed", "skipped") for table in self.tables.values()
        )

    def asdict(self) -> dict[str, Any]:
        """The same facts, ready for `json.dumps`."""
        return {
            "pipeline_name": self.pipeline_name,
            "dataset_name": self.dataset_name,
            "destination": self.destination,
            "load_id": self.load_id,
            "started_at": self.started_at.isoformat(),
            "seconds": self.seconds,
            "tables": {name: table.asdict() for name, table in self.tables.items()},
            "error": self.error,
            "tables_in_run": self.tables_in_run,
            "success": self.success,
        }

    def __repr__(self) -> str:
        tables = self.tables.values()
        rows = [
            ("table", "status", "rows", "quarantined", "time", "written by", "cursor", "checks"),
            *map(_row, tables),
        ]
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


def megabytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MB"


def align(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(table: TableInfo) -> tuple[str, ...]:
    cursor = " = ".join(str(part) for part in (table.cursor, table.mark) if part is not None) or "-"
    counts = f"{table.rows_loaded:,}", f"{table.rows_quarantined:,}"
    return (
        table.name,
        table.status,
        *counts,
        f"{table.seconds:.2f} s",
        table.disposition or "-",
        cursor,
        _checks(table),
    )


def _checks(table: TableInfo) -> str:
    if not (results := table.validation.results):
        return "-"
    passed = sum(result.success and result.name not in table.broken_checks for result in results)
    if (
        passed == len(results)
        and table.status == "loaded"
        and not (table.rows_loaded or table.rows_quarantined)
    ):
        return "no new rows"
    return f"{passed} of {len(results)} passed"


def _notes(table: TableInfo) -> list[str]:
    tolerated = [result for result in table.validation.results if result.action in ("warn", "quarantine")]
    notes = [f"{result.action}: {result.description} {result.finding}" for result in tolerated]
    return notes + table.notes + table.warnings + ([table.error] if table.error else [])

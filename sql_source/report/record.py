"""One shape for what a run, a checkpoint or the profiler found, which Data Docs and Slack both read."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.results import CheckResult, Validation, jsonable

VERSION = 1  # of the JSON. Raise it when older code would misread a record
VERDICTS = ("failed", "skipped", "quarantined", "warned", "passed")  # the worst comes first

Batch = tuple[str, Mapping[str, Any], Validation]  # the asset's name, the batch's identifiers, its results

_HIDDEN = "The text is hidden, as it may hold row values."


@dataclass(frozen=True)
class ColumnProfile:
    """What one column holds. NaN counts as null, and infinities stay out of the range and the histogram."""

    name: str
    type: str
    count: int  # of values that are not null
    nulls: int
    distinct: int
    min: Any = None
    max: Any = None
    mean: float | None = None
    quantiles: dict[str, Any] = field(default_factory=dict)  # such as {"50%": 19.9}
    lengths: tuple[int, int] | None = None  # of the shortest and the longest text
    top_values: list[tuple[Any, int]] = field(default_factory=list)
    histogram: list[tuple[Any, int]] = field(default_factory=list)  # each bin's start and count

    @property
    def null_share(self) -> float:
        return self.nulls / (self.count + self.nulls) if self.nulls else 0.0

    def without_values(self) -> ColumnProfile:
        return ColumnProfile(
            self.name, self.type, self.count, self.nulls, self.distinct, lengths=self.lengths
        )


@dataclass(frozen=True)
class Record:
    kind: Literal["run", "validation", "profile"]
    name: str  # of the pipeline, the checkpoint or the profiled table
    tables: dict[str, TableInfo]  # by heading, as one asset may have many batches
    about: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    columns: list[ColumnProfile] = field(default_factory=list)
    at: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.timezone.utc))

    @classmethod
    def of_run(cls, info: LoadInfo) -> Record:
        about = {
            "Destination": info.destination,
            "Dataset": info.dataset_name,
            "Load": info.load_id,
            "Duration": f"{info.seconds:.1f} s",
        }
        at = info.started_at.astimezone(dt.timezone.utc)
        return cls("run", info.pipeline_name, info.tables, about, info.error, at=at)

    @classmethod
    def of_validation(cls, name: str, batches: Iterable[Batch]) -> Record:
        tables: dict[str, TableInfo] = {}
        for asset, identifiers, validation in batches:
            heading = " ".join([asset, *(f"{key}={value}" for key, value in identifiers.items())])
            if heading in tables:
                heading += f" #{len(tables) + 1}"
            failed = any(not each.success and each.action != "warn" for each in validation.results)
            rows = max((each.result.get("element_count") or 0 for each in validation.results), default=0)
            status: Any = "failed" if failed else "checked"
            tables[heading] = TableInfo(asset, status, rows_read=rows, validation=validation)
        return cls("validation", name, tables)

    @property
    def verdict(self) -> str:
        return "failed" if self.error else worst(map(table_verdict, self.tables.values()))

    def without_values(self) -> Record:
        """Only names and counts. Findings, errors and warnings go too, because they quote rows."""
        tables = {heading: _table_without_values(table) for heading, table in self.tables.items()}
        columns = [column.without_values() for column in self.columns]
        return replace(self, tables=tables, columns=columns, error=self.error and _HIDDEN)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **vars(self),
            "at": self.at.isoformat(),
            "tables": {heading: table.asdict() for heading, table in self.tables.items()},
            "columns": [jsonable(vars(column)) for column in self.columns],
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> Record:
        if data["version"] > VERSION:
            raise ValueError("a newer sql-source wrote it")
        tables = {heading: _table_from_json(table) for heading, table in data["tables"].items()}
        columns = [ColumnProfile(**column) for column in data["columns"]]
        at = dt.datetime.fromisoformat(data["at"])
        return cls(data["kind"], data["name"], tables, data["about"], data["error"], columns, at)


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index, default="passed")


def check_verdict(result: CheckResult) -> str:
    by_action = {"quarantine": "quarantined", "warn": "warned"}
    return by_action.get(result.action, "passed" if result.success else "failed")


def table_verdict(table: TableInfo) -> str:
    if table.status in ("failed", "skipped"):
        return table.status
    if table.rows_quarantined:
        return "quarantined"
    return "warned" if table.warnings or not table.validation.success else "passed"


def counts_of(result: CheckResult) -> str:
    """What a check found, with no value from any row."""
    if result.error:
        return "It could not run."
    if (unexpected := result.result.get("unexpected_count")) is None:
        return ""
    total = result.result.get("element_count")
    return f"{unexpected:,} unexpected" + (f" of {total:,}." if total else ".")


def _table_without_values(table: TableInfo) -> TableInfo:
    def bare(check: CheckResult) -> CheckResult:
        counts = {key: value for key, value in check.result.items() if key.endswith(("_count", "_percent"))}
        return replace(check, result=counts, finding=counts_of(check), error=check.error and _HIDDEN)

    validation = replace(table.validation, results=tuple(map(bare, table.validation.results)))
    warnings = [_HIDDEN] * len(table.warnings)
    return replace(table, mark=None, validation=validation, warnings=warnings, error=table.error and _HIDDEN)


def _table_from_json(data: Mapping[str, Any]) -> TableInfo:
    known = {item.name: data[item.name] for item in fields(TableInfo) if item.name in data}
    return replace(TableInfo(**known), validation=Validation.from_json_dict(data["validation"]))

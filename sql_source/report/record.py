"""The record of a run, a checkpoint run or a profile. Data Docs and Slack both read it."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.results import CheckResult, Validation, jsonable

VERSION = 1  # of the JSON. Raise it when older code would misread a record
# The worst comes first. The last two prove nothing: a table had nothing new, or a check had no rows to judge.
VERDICTS = ("failed", "skipped", "quarantined", "warned", "passed", "idle", "unjudged")
NO_FAULT = ("passed", "idle", "unjudged")

Batch = tuple[str, Mapping[str, Any], Validation]  # the asset's name, the batch's identifiers, its results

_HIDDEN = "The text is hidden, as it may hold row values."
# The arguments of a check that list a column's values, as a proposed set does.
_LISTS_OF_VALUES = ("value_set", "value_pairs_set", "partition_object")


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

    def to_json_dict(self) -> dict[str, Any]:
        facts = {
            "name": self.name,
            "type": self.type,
            "count": self.count,
            "nulls": self.nulls,
            "distinct": self.distinct,
            "min": self.min,
            "max": self.max,
            "mean": self.mean,
            "quantiles": self.quantiles,
            "lengths": self.lengths,
            "top_values": self.top_values,
            "histogram": self.histogram,
        }
        return dict(jsonable(facts))

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> ColumnProfile:
        return cls(
            name=data["name"],
            type=data["type"],
            count=data["count"],
            nulls=data["nulls"],
            distinct=data["distinct"],
            min=data.get("min"),
            max=data.get("max"),
            mean=data.get("mean"),
            quantiles=data.get("quantiles", {}),
            lengths=data.get("lengths"),
            top_values=data.get("top_values", []),
            histogram=data.get("histogram", []),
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
        """Keep only names and counts. Findings, errors and warnings are removed, since they quote rows."""
        tables = {heading: table_without_values(table) for heading, table in self.tables.items()}
        columns = [column.without_values() for column in self.columns]
        return replace(self, tables=tables, columns=columns, error=self.error and _HIDDEN)

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "kind": self.kind,
            "name": self.name,
            "tables": {heading: table.asdict() for heading, table in self.tables.items()},
            "about": self.about,
            "error": self.error,
            "columns": [column.to_json_dict() for column in self.columns],
            "at": self.at.isoformat(),
        }

    @classmethod
    def from_json_dict(cls, data: Mapping[str, Any]) -> Record:
        """Read an archived result. Keys that an older file lacks get their defaults."""
        if data["version"] > VERSION:
            raise ValueError("a newer sql-source wrote it")
        return cls(
            kind=data["kind"],
            name=data["name"],
            tables={heading: TableInfo.from_json_dict(table) for heading, table in data["tables"].items()},
            about=data.get("about", {}),
            error=data.get("error"),
            columns=[ColumnProfile.from_json_dict(column) for column in data.get("columns", ())],
            at=dt.datetime.fromisoformat(data["at"]),
        )


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index, default="passed")


def check_verdict(result: CheckResult, table: TableInfo) -> str:
    """What a check did. One that would quarantine rows has moved none unless the load went through."""
    if result.action == "quarantine":
        return (
            "quarantined" if table.rows_quarantined else "warned" if table.status == "skipped" else "failed"
        )
    if result.action == "warn":
        return "warned"
    if not result.success:
        return "failed"
    return "unjudged" if _judged_nothing(result) else "passed"


def table_verdict(table: TableInfo) -> str:
    if table.status in ("failed", "skipped"):
        return table.status
    if table.rows_quarantined:
        return "quarantined"
    if table.warnings or not table.validation.success:
        return "warned"
    return "idle" if table.status == "loaded" and not (table.rows_loaded or table.rows_deleted) else "passed"


def _judged_nothing(result: CheckResult) -> bool:
    counts = result.result
    return result.finding.endswith("rows to judge.") or (
        counts.get("element_count") == (counts.get("missing_count") or 0)
    )


def counts_of(result: CheckResult) -> str:
    """What a check found, with no value from any row."""
    if result.success and _judged_nothing(result):
        return "There were no rows to judge."
    if result.error:
        return "It could not run."
    if (unexpected := result.result.get("unexpected_count")) is None:
        return ""
    total = result.result.get("element_count")
    return f"{unexpected:,} unexpected" + (f" of {total:,}." if total else ".")


def check_without_values(check: CheckResult) -> CheckResult:
    """A result with only its counts, and with no list of the values that the check allows."""
    counts = {key: value for key, value in check.result.items() if key.endswith(("_count", "_percent"))}
    bare = replace(check, result=counts, finding=counts_of(check), error=check.error and _HIDDEN)
    expectation = check.expectation_config
    kwargs = {name: value for name, value in expectation.kwargs.items() if name not in _LISTS_OF_VALUES}
    if len(kwargs) == len(expectation.kwargs):
        return bare
    description = f"{check.name or expectation.type}, whose values are hidden."
    return replace(bare, expectation_config=replace(expectation, kwargs=kwargs), description=description)


def table_without_values(table: TableInfo) -> TableInfo:
    """A table's names and counts."""
    validation = replace(table.validation, results=tuple(map(check_without_values, table.validation.results)))
    warnings = [_HIDDEN] * len(table.warnings)
    return replace(table, mark=None, validation=validation, warnings=warnings, error=table.error and _HIDDEN)

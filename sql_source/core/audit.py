"""What an audit reports, and the problems that stand for a table until something ends them."""

from __future__ import annotations

import datetime as dt
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

OnDelete = Literal["archive", "remove", "keep"]
MASS_DELETE_ROWS = 1000  # the audit deletes more than this only if it is no more than half of the table
_MUCH_LOG = 2**30  # bytes


class StepName(NamedTuple):
    """One thing that stands between a source's rows and their table, by name."""

    kind: Literal["map", "filter", "exclusion", "inclusion", "check"]
    name: str

    def __str__(self) -> str:
        words = {"exclusion": "the exclusion of", "inclusion": "only the columns"}
        return f"{words.get(self.kind, f'the {self.kind}')} {self.name}"

    def to_json(self) -> dict[str, str]:
        return {"kind": self.kind, "name": self.name}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> StepName:
        return cls(data["kind"], data["name"])


class Coverage(enum.Enum):
    """How much of a table one run compared with its source."""

    NONE = "none"
    SLICE = "slice"  # a range of keys
    KEYS = "keys"  # every key, and some rows
    ROWS = "rows"  # every row. So a row that the change set lacks has left the source


class ProblemKind(enum.Enum):
    # The source's audit holds back.
    SOURCE_BEHIND = "source_behind"
    TOO_LARGE_TO_MAP = "too_large_to_map"
    AUDIT_CANCELLED = "audit_cancelled"
    UNREPEATABLE_MAP = "unrepeatable_map"
    # The source is at risk.
    LOG_RETAINED = "log_retained"
    # Rows that have left the source are still in the table.
    MASS_DELETE = "mass_delete"
    ON_DELETE_UNSET = "on_delete_unset"
    SHARED_TABLE = "shared_table"
    NO_ARCHIVE = "no_archive"
    # Other differences.
    UNFIT_VALUES = "unfit_values"
    STEP_REMOVED = "step_removed"
    APPENDED_ROWS_DIFFER = "appended_rows_differ"
    UNMASKED_ROWS = "unmasked_rows"
    UNMASKED_ARCHIVE = "unmasked_archive"


# While one of these stands, rows that have left the source wait to be deleted.
DELETE_HOLDS = frozenset(
    {ProblemKind.MASS_DELETE, ProblemKind.ON_DELETE_UNSET, ProblemKind.SHARED_TABLE, ProblemKind.NO_ARCHIVE}
)


class LogRetention(NamedTuple):
    """The log that a server keeps on its disk for one pipeline alone."""

    size: int  # bytes
    limit: int | None  # beyond this the server gives it up

    @property
    def is_much(self) -> bool:
        return self.size > (_MUCH_LOG if self.limit is None else self.limit // 2)

    def to_json(self) -> dict[str, int | None]:
        return {"size": self.size, "limit": self.limit}

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | None) -> LogRetention | None:
        return cls(data["size"], data["limit"]) if data else None


@dataclass(frozen=True)
class AuditReport:
    coverage: Coverage = Coverage.NONE
    compared_at: dt.datetime | None = None  # every row has now been compared at this time or later
    hold: ProblemKind | None = None  # why the audit did less than it should
    has_new_maps: bool = False  # a map or a filter differs from the last run's, in its code or its constants
    was_truncated: bool = False  # the server's log says so. Then no number of deletes is in doubt
    log_retention: LogRetention | None = None
    is_bounded: bool = False  # it stayed within the cursor's bounds, and a backfill may have gone beyond them

    def to_json(self) -> dict[str, Any]:
        return {
            "coverage": self.coverage.value,
            "compared_at": self.compared_at,
            "hold": self.hold and self.hold.value,
            "has_new_maps": self.has_new_maps,
            "was_truncated": self.was_truncated,
            "log_retention": self.log_retention and self.log_retention.to_json(),
            "is_bounded": self.is_bounded,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> AuditReport:
        hold = data["hold"] and ProblemKind(data["hold"])
        log = data.get("was_truncated", False), LogRetention.from_json(data.get("log_retention"))
        found = Coverage(data["coverage"]), data["compared_at"], hold, data["has_new_maps"]
        return cls(*found, *log, data.get("is_bounded", False))


@dataclass(frozen=True)
class Problem:
    """A way in which the copy differs from its source, or may."""

    kind: ProblemKind
    since: dt.datetime
    rows: int = 0
    columns: tuple[str, ...] = ()
    steps: tuple[StepName, ...] = ()

    def sentence(self, pipeline: str, table: str) -> str:
        """What is wrong, and what ends it."""
        command = f"sql-source pipeline {pipeline}"
        return _SENTENCES[self.kind].format(
            rows=f"{self.rows:,} row{'' if self.rows == 1 else 's'}",
            values=f"{self.rows:,} unfit value{'' if self.rows == 1 else 's'}",
            table=table,
            columns=", ".join(self.columns),
            removed=next(map(str, self.steps), f"the mask on {', '.join(self.columns)}"),
            command=command,
            repair=f"{command} reconcile {table} --repair",
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind.value,
            "since": self.since,
            "rows": self.rows,
            "columns": self.columns,
            "steps": [step.to_json() for step in self.steps],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Problem:
        steps = tuple(map(StepName.from_json, data["steps"]))
        return cls(ProblemKind(data["kind"]), data["since"], data["rows"], tuple(data["columns"]), steps)


_SENTENCES = {
    ProblemKind.SOURCE_BEHIND: (
        "The source has gone back in time, as a lagging replica or a restored server does, so nothing is "
        "deleted or reverted. If the source is right, run: {repair}"
    ),
    ProblemKind.TOO_LARGE_TO_MAP: (
        "The table is not audited. Finding its deletes means mapping every row, and it has more rows than "
        "audit_rows. Raise audit_rows, or set it to 0 and schedule: {repair}"
    ),
    ProblemKind.AUDIT_CANCELLED: (
        "The source cancelled the audit's query for taking too long, so deletes and silent updates may be "
        "missing. Lower audit_rows, or allow longer statements."
    ),
    ProblemKind.UNREPEATABLE_MAP: (
        "A map gives two answers for one row, so the audit compares only keys, and misses silent updates. "
        "Make the map repeatable."
    ),
    ProblemKind.LOG_RETAINED: (
        "The source was keeping much log for this pipeline: over half of max_slot_wal_keep_size, or over "
        "1 GB with no limit. Run it more often, end the source's long transactions, or set that limit to "
        "what the disk can spare."
    ),
    ProblemKind.MASS_DELETE: (
        "The source has lost {rows}, too many to delete here unasked. If that is meant, run: "
        "{repair} --allow-empty"
    ),
    ProblemKind.ON_DELETE_UNSET: (
        "The table has {rows} that the source lacks, and that may exist nowhere else. "
        "Set on_delete to 'archive', 'remove' or 'keep'."
    ),
    ProblemKind.SHARED_TABLE: (
        "The table has {rows} that the source lacks. Another pipeline also loads it, so none is deleted. Set "
        "on_delete='keep', or release a retired pipeline's claim with: sql-source pipeline NAME drop {table}"
    ),
    ProblemKind.NO_ARCHIVE: (
        "The table has {rows} that the source lacks. None is deleted, as the name {table}__deleted is taken "
        "or too long. Rename the table with with_name(...), or set on_delete to 'remove' or 'keep'."
    ),
    ProblemKind.UNFIT_VALUES: (
        "The copy has NULL for {values} of {columns}, listed in _sql_source_unfit. Correct the source, or "
        "read such a column as text with type_adapter_callback or a query. If the next run does not end "
        "this, run: {repair}"
    ),
    ProblemKind.STEP_REMOVED: (
        "The table was loaded with {removed}, which its source now lacks, so old rows are not rewritten. "
        "Put that back. If you removed it on purpose, run: {repair}"
    ),
    ProblemKind.APPENDED_ROWS_DIFFER: (
        "The source now has other values for {rows}, and an append changes none. "
        "To overwrite them, and delete the rows that the source lacks, run: {repair}"
    ),
    ProblemKind.UNMASKED_ROWS: (
        "The values of {columns} from before they were masked or left out remain in {rows} of the table, its "
        "history or its quarantine. To purge them, load the table again with refresh='drop_data'."
    ),
    ProblemKind.UNMASKED_ARCHIVE: (
        "The values of {columns} from before they were masked or left out remain in {rows} of "
        "{table}__deleted. To purge them, run: {command} purge {table}"
    ),
}

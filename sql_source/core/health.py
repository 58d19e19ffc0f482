"""The one model of health: whether each table is right now, and if not, since when, why, and what to do.

`pipelines/health.py` computes it. The terminal, Data Docs and Slack only show it.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

State = Literal["ok", "warning", "failed"]
STATES: tuple[State, ...] = ("failed", "warning", "ok")  # the worst comes first

EventKind = Literal["new_table", "new_column", "column_left", "new_type"]

_EVENTS = {
    "new_table": "The table is new.",
    "new_column": "Column {column} is new.",
    "column_left": "Column {column} has left the source.",
    "new_type": "Column {column} has changed from {old_type} to {new_type}.",
}


@dataclass(frozen=True)
class Alert:
    """A standing problem, in words."""

    kind: str  # such as "source_failure", "quarantine" or "broken_check"
    state: State
    since: dt.datetime
    summary: str  # what is wrong, with its count. It holds no value from any row
    next_step: str  # the command or step that ends it
    rows: int = 0
    check: str = ""  # the name of the check that it is about
    detail: str = ""  # an error's text, which may quote rows

    def __str__(self) -> str:
        return " ".join(
            filter(None, (self.summary, self.detail, f"Since {when(self.since)}.", self.next_step))
        )

    def without_values(self) -> Alert:
        return replace(self, detail="")

    def asdict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "state": self.state,
            "since": _text(self.since),
            "summary": self.summary,
            "next_step": self.next_step,
            "rows": self.rows,
            "check": self.check,
            "detail": self.detail,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Alert:
        words = data["summary"], data["next_step"]
        since = dt.datetime.fromisoformat(data["since"])
        return cls(data["kind"], data["state"], since, *words, data["rows"], data["check"], data["detail"])


@dataclass(frozen=True)
class Event:
    """Something that happened in one run, and that calls for no action."""

    kind: EventKind
    at: dt.datetime
    load_id: str = ""
    column: str = ""
    old_type: str = ""
    new_type: str = ""

    def __str__(self) -> str:
        return _EVENTS[self.kind].format(column=self.column, old_type=self.old_type, new_type=self.new_type)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "at": _text(self.at),
            "load_id": self.load_id,
            "column": self.column,
            "old_type": self.old_type,
            "new_type": self.new_type,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Event:
        at = dt.datetime.fromisoformat(data["at"])
        return cls(data["kind"], at, data["load_id"], data["column"], data["old_type"], data["new_type"])


@dataclass(frozen=True)
class TableHealth:
    name: str
    alerts: tuple[Alert, ...] = ()  # the worst comes first
    ok_since: dt.datetime | None = None  # when its last problem ended, or it was first loaded
    last_success: dt.datetime | None = None  # of a load, and not of a replay, a repair or a backfill
    rows_quarantined: int = 0  # all that wait
    quarantine_reasons: Mapping[str, int] = field(default_factory=dict)  # by check. A row may have several
    compared_at: dt.datetime | None = None  # every row has been compared with the source since then
    rows_kept: int = 0  # that the source lacks
    log_bytes: int | None = None  # that the source was keeping for the pipeline when the last load began
    log_limit: int | None = None  # the most that it would keep
    events: tuple[Event, ...] = ()  # the latest few, oldest first

    @property
    def state(self) -> State:
        return worst(alert.state for alert in self.alerts)

    @property
    def since(self) -> dt.datetime | None:
        """When the table came to be in its state."""
        return min((each.since for each in self.alerts if each.state == self.state), default=self.ok_since)

    @property
    def problems(self) -> list[str]:
        """A sentence for each problem, with its count, since when it stands, and what ends it."""
        return [str(alert) for alert in self.alerts]

    def without_values(self) -> TableHealth:
        return replace(self, alerts=tuple(alert.without_values() for alert in self.alerts))

    def asdict(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "since": _text(self.since),
            "last_success": _text(self.last_success),
            "rows_quarantined": self.rows_quarantined,
            "quarantine_reasons": dict(self.quarantine_reasons),
            "problems": self.problems,
            "alerts": [alert.asdict() for alert in self.alerts],
            "compared_at": _text(self.compared_at),
            "rows_kept": self.rows_kept,
            "log_bytes": self.log_bytes,
            "log_limit": self.log_limit,
            "events": [{**event.to_json(), "summary": str(event)} for event in self.events],
        }

    @classmethod
    def from_json(cls, name: str, data: Mapping[str, Any]) -> TableHealth:
        return cls(
            name,
            alerts=tuple(map(Alert.from_json, data["alerts"])),
            ok_since=None if data["alerts"] else _time(data["since"]),
            last_success=_time(data["last_success"]),
            rows_quarantined=data["rows_quarantined"],
            quarantine_reasons=data["quarantine_reasons"],
            compared_at=_time(data["compared_at"]),
            rows_kept=data["rows_kept"],
            log_bytes=data.get("log_bytes"),
            log_limit=data.get("log_limit"),
            events=tuple(map(Event.from_json, data["events"])),
        )


@dataclass(frozen=True)
class PipelineHealth:
    """What `pipeline.status()` returns."""

    pipeline_name: str
    dataset_name: str
    destination: str  # where the data is, with no secret
    as_of: dt.datetime
    tables: Mapping[str, TableHealth] = field(default_factory=dict)
    alerts: tuple[Alert, ...] = ()  # those of no one table, such as the failure of a first run
    running_since: dt.datetime | None = None  # set while a run is going

    @property
    def state(self) -> State:
        return worst([*(each.state for each in self.alerts), *(each.state for each in self.tables.values())])

    @property
    def problems(self) -> list[str]:
        return [str(alert) for alert in self.alerts]

    def with_alert(self, alert: Alert, tables: Iterable[str]) -> PipelineHealth:
        """With this problem first in each of these tables."""
        known = {name: self.tables.get(name, TableHealth(name)) for name in tables}
        marked = {name: replace(table, alerts=(alert, *table.alerts)) for name, table in known.items()}
        return replace(self, tables={**self.tables, **marked})

    def without_values(self) -> PipelineHealth:
        tables = {name: table.without_values() for name, table in self.tables.items()}
        return replace(self, tables=tables, alerts=tuple(alert.without_values() for alert in self.alerts))

    def asdict(self) -> dict[str, Any]:
        """The JSON form, which `--json` prints and the local record stores."""
        return {
            "pipeline_name": self.pipeline_name,
            "dataset_name": self.dataset_name,
            "destination": self.destination,
            "as_of": _text(self.as_of),
            "state": self.state,
            "running_since": _text(self.running_since),
            "problems": self.problems,
            "alerts": [alert.asdict() for alert in self.alerts],
            "tables": {name: table.asdict() for name, table in self.tables.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> PipelineHealth:
        return cls(
            data["pipeline_name"],
            data["dataset_name"],
            data["destination"],
            dt.datetime.fromisoformat(data["as_of"]),
            {name: TableHealth.from_json(name, table) for name, table in data["tables"].items()},
            tuple(map(Alert.from_json, data["alerts"])),
            _time(data["running_since"]),
        )


def worst(states: Iterable[State]) -> State:
    return min(states, key=STATES.index, default="ok")


def when(moment: dt.datetime) -> str:
    return f"{moment.astimezone(dt.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _text(moment: dt.datetime | None) -> str | None:
    return moment.isoformat() if moment else None


def _time(text: str | None) -> dt.datetime | None:
    return dt.datetime.fromisoformat(text) if text else None

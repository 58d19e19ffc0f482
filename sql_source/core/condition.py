"""The stored facts from which health is computed. They hold no English, and no value from any row."""

from __future__ import annotations

import datetime as dt
import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sql_source.core.health import Event


@dataclass(frozen=True)
class Breach:
    """The loaded rows that a check finds unexpected."""

    since: dt.datetime | None  # None while `mostly` tolerates them
    rows: int = 0  # 0 for a check of the table as a whole
    judged: int = 0
    could_not_run: bool = False  # as when its column has left the source

    def to_json(self) -> dict[str, Any]:
        found = {"since": self.since, "rows": self.rows, "judged": self.judged}
        return {**found, "could_not_run": True} if self.could_not_run else found

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Breach:
        return cls(data["since"], data["rows"], data["judged"], data.get("could_not_run", False))


@dataclass(frozen=True)
class Waiting:
    """The rows in a table's quarantine."""

    since: dt.datetime
    rows: int
    reasons: Mapping[str, int]

    def to_json(self) -> dict[str, Any]:
        return {"since": self.since, "rows": self.rows, "reasons": self.reasons}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Waiting:
        return cls(data["since"], data["rows"], data["reasons"])


class ScriptId(NamedTuple):
    """A user's script, as two checksums."""

    call: str  # of its path and its arguments
    edition: str  # of its code and its settings


@dataclass(frozen=True)
class Routine:
    """How a table has been loaded so far, by which to tell that it no longer is."""

    since: dt.datetime
    longest_gap: dt.timedelta = dt.timedelta()  # between two loads
    script: ScriptId | None = None  # of the last load
    shared_at: dt.datetime | None = None  # when another script last loaded it

    def to_json(self) -> dict[str, Any]:
        return {
            "since": self.since,
            "longest_gap": int(self.longest_gap.total_seconds()),
            "script": self.script and {"call": self.script.call, "edition": self.script.edition},
            "shared_at": self.shared_at,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Routine:
        script = data["script"] and ScriptId(data["script"]["call"], data["script"]["edition"])
        return cls(data["since"], dt.timedelta(seconds=data["longest_gap"]), script, data["shared_at"])


@dataclass(frozen=True)
class Condition:
    """What a table's loads have found. It is a part of the table's state, and so commits with the rows."""

    loaded_at: dt.datetime | None = None  # by a load, and not by a replay, a repair or a backfill
    mended_at: dt.datetime | None = None  # when the last of the problems in its state ended
    is_catalogued: bool = False  # the source lists it, as it does a table and not a query
    has_rows: bool = False  # as the last commit left it, so that a table emptied by hand is noticed
    # The last load that changed rows, and the last that removed any. Checks of other tables go by these.
    changed_by: str = ""
    shrunk_by: str = ""
    counted: tuple[str, ...] = ()  # the checksums of the checks that every loaded row has met
    breaches: Mapping[str, Breach] = field(default_factory=dict)  # by check
    waiting: Waiting | None = None
    created: Event | None = None
    changes: tuple[Event, ...] = ()  # the latest changes of schema
    routine: Routine | None = None

    @property
    def broken_checks(self) -> list[str]:
        return [name for name, breach in self.breaches.items() if breach.since]

    def to_json(self) -> dict[str, Any]:
        parts = {
            "loaded_at": self.loaded_at and self.loaded_at.isoformat(),
            "mended_at": self.mended_at and self.mended_at.isoformat(),
            "is_catalogued": self.is_catalogued,
            "has_rows": self.has_rows,
            "changed_by": self.changed_by,
            "shrunk_by": self.shrunk_by,
            "counted": self.counted,
            "breaches": {name: breach.to_json() for name, breach in self.breaches.items()},
            "waiting": self.waiting and self.waiting.to_json(),
            "created": self.created and [self.created.at.isoformat(), self.created.load_id],
            "changes": [event.to_json() for event in self.changes],
            "routine": self.routine and self.routine.to_json(),
        }
        return {name: part for name, part in parts.items() if part}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Condition:
        time, created = dt.datetime.fromisoformat, data.get("created")
        return cls(
            loaded_at=time(data["loaded_at"]) if "loaded_at" in data else None,
            mended_at=time(data["mended_at"]) if "mended_at" in data else None,
            is_catalogued=data.get("is_catalogued", False),
            has_rows=data.get("has_rows", False),
            changed_by=data.get("changed_by", ""),
            shrunk_by=data.get("shrunk_by", ""),
            counted=tuple(data.get("counted", ())),
            breaches={name: Breach.from_json(each) for name, each in data.get("breaches", {}).items()},
            waiting=Waiting.from_json(data["waiting"]) if "waiting" in data else None,
            created=Event("new_table", time(created[0]), created[1]) if created else None,
            changes=tuple(map(Event.from_json, data.get("changes", ()))),
            routine=Routine.from_json(data["routine"]) if "routine" in data else None,
        )


class Cause(enum.Enum):
    """Why an attempt did not load a table."""

    SOURCE = "source"
    TABLE_LEFT = "table_left"
    DESTINATION = "destination"
    CHECK = "check"
    CONFIG = "config"
    SCRIPT = "script"
    OTHER_TABLE = "other_table"
    STOPPED = "stopped"
    KILLED = "killed"


@dataclass(frozen=True)
class Failure:
    cause: Cause
    since: dt.datetime  # of the first failure in a row
    at: dt.datetime  # of the latest. A load that succeeds after this ends it
    checks: tuple[str, ...] = ()  # those that stopped the load

    def to_json(self) -> dict[str, Any]:
        return {"cause": self.cause.value, "since": self.since, "at": self.at, "checks": self.checks}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Failure:
        return cls(Cause(data["cause"]), data["since"], data["at"], tuple(data["checks"]))


@dataclass(frozen=True)
class Mismatch:
    """What `reconcile` last found."""

    since: dt.datetime
    at: dt.datetime
    missing: int = 0
    extra: int = 0
    changed: int = 0

    @property
    def rows(self) -> int:
        return self.missing + self.extra + self.changed

    def to_json(self) -> dict[str, Any]:
        counts = {"missing": self.missing, "extra": self.extra, "changed": self.changed}
        return {"since": self.since, "at": self.at, **counts}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Mismatch:
        return cls(data["since"], data["at"], data["missing"], data["extra"], data["changed"])


@dataclass(frozen=True)
class Incidents:
    """What is known of a table apart from its loads, and so is stored apart from its state."""

    updated_at: dt.datetime | None = None
    failure: Failure | None = None
    mismatch: Mismatch | None = None
    ended_at: dt.datetime | None = None  # when the last of those ended
    posted: Mapping[str, int] = field(default_factory=dict)  # the problems that Slack knows, with their rows
    unposted_loads: tuple[str, ...] = ()  # whose events did not reach Slack
    left_out_at: dt.datetime | None = None  # since when nothing loads the table. A later attempt ends it
    is_occasional: bool = False  # its script loads it only in some runs

    def merged(self, other: Incidents) -> Incidents:
        """Join what two machines know. Time tells whether a failure or a mismatch has ended since."""
        older, newer = sorted(
            (self, other), key=lambda each: each.updated_at.timestamp() if each.updated_at else 0
        )
        return replace(
            newer,
            failure=newer.failure or older.failure,
            mismatch=newer.mismatch or older.mismatch,
            left_out_at=newer.left_out_at or older.left_out_at,
            is_occasional=newer.is_occasional or older.is_occasional,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "updated_at": self.updated_at,
            "failure": self.failure and self.failure.to_json(),
            "mismatch": self.mismatch and self.mismatch.to_json(),
            "ended_at": self.ended_at,
            "posted": self.posted,
            "unposted_loads": self.unposted_loads,
            "left_out_at": self.left_out_at,
            "is_occasional": self.is_occasional,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Incidents:
        return cls(
            data["updated_at"],
            data["failure"] and Failure.from_json(data["failure"]),
            data["mismatch"] and Mismatch.from_json(data["mismatch"]),
            data["ended_at"],
            data["posted"],
            tuple(data["unposted_loads"]),
            data.get("left_out_at"),
            data.get("is_occasional", False),
        )

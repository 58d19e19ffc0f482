"""What a pipeline remembers of each table. It lives in the destination, and commits with the rows."""

from __future__ import annotations

import datetime as dt
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sql_source.core import duck, tagged
from sql_source.core.audit import LogRetention, OnDelete, Problem, ProblemKind, StepName
from sql_source.core.change_set import Direction, Origin, Position
from sql_source.core.condition import Condition
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations import journal
from sql_source.destinations.dlt_tables import Adoption
from sql_source.destinations.store import Conflict, Guard, RowSet, Store, Write

FORMAT_VERSION = 3  # of every table that we keep in a dataset

TABLE = TableSchema(
    "_sql_source_state",
    (
        Column("pipeline_name", "VARCHAR"),
        Column("table_name", "VARCHAR"),
        Column("format_version", "INTEGER"),
        Column("version", "BIGINT"),
        Column("updated_at", TIMESTAMPTZ),
        Column("state", "JSON"),
    ),
    key=("pipeline_name", "table_name"),
)


@dataclass(frozen=True)
class Shape:
    """The columns at the last load."""

    columns: dict[str, str]  # with the types that they arrived in
    steady: list[str]  # those that every row was loaded with, in today's form. They identify a keyless row
    from_source: list[str]  # all that the source has ever had
    altered: list[str] | None = None  # those that maps have changed, or None if there are no maps
    padded: Sequence[str] = ()  # those of char(n), whose padding a replay's checks must ignore too

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "steady": self.steady,
            "from_source": self.from_source,
            "altered": self.altered,
            "padded": self.padded,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Shape:
        return cls(data["columns"], data["steady"], data["from_source"], data["altered"], data["padded"])


@dataclass(frozen=True)
class TableState:
    version: int = 0  # grows with each commit; 0 before the first
    origin: Origin = field(default_factory=lambda: Origin("", "", ""))
    is_ours: bool = False  # this pipeline created or replaced the table
    is_named_by_hand: bool = False
    is_emptied: bool = False  # by the source's deletes, and not by hand
    disposition: str = ""
    key: list[str] = field(default_factory=list)
    cursor: str | None = None  # the column that tells the newer of two rows, if the table has one
    direction: Direction = "rising"
    validity: list[str] = field(default_factory=list)  # scd2's two columns
    names: dict[str, str] = field(default_factory=dict)  # each column's name in the source -> its name here
    shape: Shape | None = None  # None while no row has shown which columns the maps leave
    position: Position = field(default_factory=Position)
    checks: dict[str, Any] = field(default_factory=dict)  # the checks' memory
    read_at: dt.datetime | None = None
    step_names: list[StepName] = field(default_factory=list)  # of the last run
    on_delete: OnDelete | None = None  # None if the table may hold rows that exist nowhere else
    rows_kept: int = 0  # that the source lacks
    compared_at: dt.datetime | None = None  # every row has been compared with the source since then
    log_retention: LogRetention | None = None  # as the last load found it
    problems: list[Problem] = field(default_factory=list)
    counts_unfit: bool = True  # False if an earlier release loaded it last, so that `problems` lacks them
    condition: Condition = field(default_factory=Condition)
    load_columns: list[str] = field(default_factory=list)  # the columns that say which run wrote a row
    adoption: Adoption | None = None  # if the table was taken over from dlt

    @property
    def is_mapped(self) -> bool:
        return bool(self.shape and self.shape.altered is not None)

    @property
    def is_from_earlier_release(self) -> bool:
        return not self.counts_unfit

    @property
    def write_disposition(self) -> str | dict[str, Any]:
        """The hint that would load the table as it was last loaded."""
        if self.validity:
            return {"disposition": "merge", "strategy": "scd2", "validity_column_names": self.validity}
        return self.disposition

    @property
    def merged_on(self) -> list[str]:
        return self.key if self.disposition in ("merge", "scd2") else []

    def problem(self, kind: ProblemKind) -> Problem | None:
        return next((problem for problem in self.problems if problem.kind is kind), None)

    def in_source_names(self, columns: Iterable[str]) -> list[str]:
        source_names = {ours: source for source, ours in self.names.items()}
        return [source_names[name] for name in columns if name in source_names]

    def to_json(self) -> dict[str, Any]:
        return {
            "origin": self.origin.to_json(),
            "is_ours": self.is_ours,
            "is_named_by_hand": self.is_named_by_hand,
            "is_emptied": self.is_emptied,
            "disposition": self.disposition,
            "key": self.key,
            "cursor": self.cursor,
            "direction": self.direction,
            "validity": self.validity,
            "names": self.names,
            "shape": self.shape and self.shape.to_json(),
            "position": self.position.to_json(),
            "checks": self.checks,
            "read_at": self.read_at,
            "steps": [step.to_json() for step in self.step_names],
            "on_delete": self.on_delete,
            "rows_kept": self.rows_kept,
            "compared_at": self.compared_at,
            "log_retention": self.log_retention and self.log_retention.to_json(),
            "problems": [problem.to_json() for problem in self.problems],
            "counts_unfit": self.counts_unfit,
            "condition": self.condition.to_json(),
            "load_columns": self.load_columns,
            "adoption": self.adoption and self.adoption.to_json(),
        }

    @classmethod
    def from_json(cls, version: int, data: Mapping[str, Any]) -> TableState:
        return cls(
            version=version,
            origin=Origin.from_json(data["origin"]),
            is_ours=data["is_ours"],
            is_named_by_hand=data["is_named_by_hand"],
            is_emptied=data["is_emptied"],
            disposition=data["disposition"],
            key=data["key"],
            cursor=data["cursor"],
            direction=data["direction"],
            validity=data["validity"],
            names=data["names"],
            shape=data["shape"] and Shape.from_json(data["shape"]),
            position=Position.from_json(data["position"]),
            checks=data["checks"],
            read_at=data["read_at"],
            step_names=[StepName.from_json(step) for step in data["steps"]],
            on_delete=data["on_delete"],
            rows_kept=data["rows_kept"],
            compared_at=data["compared_at"],
            log_retention=LogRetention.from_json(data.get("log_retention")),
            problems=[Problem.from_json(problem) for problem in data["problems"]],
            counts_unfit=data.get("counts_unfit", False),
            condition=Condition.from_json(data["condition"]),
            load_columns=data.get("load_columns", []),
            adoption=Adoption.from_json(data["adoption"]) if data.get("adoption") else None,
        )


def read(store: Store, pipeline: str) -> dict[str, TableState]:
    """A pipeline's states, by table."""
    return read_all(store).get(pipeline, {})


def read_all(store: Store) -> dict[str, dict[str, TableState]]:
    """The dataset's states, by pipeline and table."""
    if TABLE.name not in store.tables():
        return {}
    columns = "pipeline_name, table_name, format_version, version, state"
    with store.cursor() as db:
        rows = duck.rows(db, f"SELECT {columns} FROM {store.relation(TABLE.name)}")
    states: dict[str, dict[str, TableState]] = {}
    for pipeline, table, format_version, version, text in rows:
        if format_version > FORMAT_VERSION:
            raise DestinationError(
                f"The dataset in {store.location} was written by a newer sql-source, in format "
                f"{format_version}. This one reads format {FORMAT_VERSION}. Upgrade sql-source."
            )
        data = tagged.loads(text)
        current = data if format_version == FORMAT_VERSION else _from_format_2(data)
        states.setdefault(pipeline, {})[table] = TableState.from_json(version, current)
    return states


def verify(db: duck.Connection, relation: str | None, guard: Guard) -> None:
    """Raise `Conflict` unless the state table, as it is inside the commit, is what the guard assumes."""
    rows = duck.rows(db, f"SELECT pipeline_name, table_name, version FROM {relation}") if relation else []
    versions = {table: version for pipeline, table, version in rows if pipeline == guard.pipeline}
    claimed = {table.lower() for pipeline, table, _ in rows if pipeline != guard.pipeline}
    moved = [table for table, version in guard.versions.items() if versions.get(table, 0) != version]
    if moved := moved or [table for table in guard.unclaimed if table.lower() in claimed]:
        raise Conflict(f"Another run loaded {', '.join(moved)} at the same time. Run this one again.")


def write(pipeline: str, states: Mapping[str, TableState], now: dt.datetime) -> Write:
    rows = [
        (pipeline, table, FORMAT_VERSION, state.version, now, tagged.dumps(state.to_json()))
        for table, state in states.items()
    ]
    return Write(TABLE, RowSet(journal.relation(TABLE.columns, rows), TABLE.names), _keys(pipeline, states))


def release(pipeline: str, tables: Iterable[str]) -> Write:
    """Delete one pipeline's state of these tables."""
    return Write(TABLE, delete=_keys(pipeline, tables))


def forget(table: TableSchema, names: Sequence[str]) -> Write:
    """Delete what one of our own tables says of these tables, whichever pipeline wrote it."""
    rows = journal.relation([table.column("table_name")], [[name] for name in names])
    return Write(table, delete=RowSet(rows, ["table_name"]))


def _keys(pipeline: str, tables: Iterable[str]) -> RowSet:
    return RowSet(journal.relation(TABLE.columns[:2], [(pipeline, table) for table in tables]), TABLE.key)


# Migrations. Format 1 is format 2 without `rules`.


def _from_format_2(data: Mapping[str, Any]) -> dict[str, Any]:
    is_falling = data["progress"].get("cursor", {}).get("of", {}).get("falling")
    return {
        **data,
        "origin": Origin(*data["origin"] or ("", "", "")).to_json(),
        "is_emptied": False,
        "shape": data["shape"] and {**data["shape"], "padded": []},
        "direction": "falling" if is_falling else "rising",
        "position": position_from_format_2(data["progress"]),
        "steps": steps_from_format_2(data.get("rules", ())),
        "on_delete": None,
        "rows_kept": 0,
        "compared_at": None,
        "problems": [],
        "condition": {},
    }


def position_from_format_2(progress: Mapping[str, Any]) -> dict[str, Any]:
    cursor = progress.get("cursor", {})
    return Position(progress, cursor.get("of", {}).get("column"), cursor.get("mark")).to_json()


def steps_from_format_2(sentences: Iterable[str]) -> list[dict[str, str]]:
    """Steps were phrases, such as "the map mask"."""
    phrase = re.compile(
        r"(?:the (map|filter|check|exclusion)(?:(?<=exclusion) of)?|only the columns) (.*)", re.DOTALL
    )
    matches = filter(None, map(phrase.fullmatch, sentences))
    return [{"kind": match[1] or "inclusion", "name": match[2]} for match in matches]

"""What a pipeline remembers of each table. It lives in the destination, and commits with the rows."""

from __future__ import annotations

import datetime as dt
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sql_source.core import duck, tagged
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.load import journal
from sql_source.load.store import Conflict, Guard, Rows, Store, Write

FORMAT_VERSION = 2  # of every table that we keep in a dataset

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
    steady: list[str]  # those that every row was loaded with, in today's form. They tell a keyless row
    from_source: list[str]  # all that the source has ever had
    altered: list[str] | None = None  # those that maps have changed, or None if there are no maps


@dataclass(frozen=True)
class TableState:
    version: int = 0  # grows with each commit; 0 before the first
    origin: list[str] = field(default_factory=list)  # the source's address, schema and table
    is_ours: bool = False  # this pipeline created or replaced the table
    is_named_by_hand: bool = False
    disposition: str = ""
    key: list[str] = field(default_factory=list)
    cursor: str | None = None  # the column that tells the newer of two rows, if the table has one
    validity: list[str] = field(default_factory=list)  # scd2's two columns
    names: dict[str, str] = field(default_factory=dict)  # each column's name in the source -> its name here
    shape: Shape | None = None  # None while no row has shown which columns the maps leave
    progress: dict[str, Any] = field(default_factory=dict)  # the reader's marks
    checks: dict[str, Any] = field(default_factory=dict)  # the checks' memory
    read_at: dt.datetime | None = None
    rules: list[str] = field(default_factory=list)  # the names of its maps, filters, exclusions and checks

    @property
    def mark(self) -> Any:
        return self.progress.get("cursor", {}).get("mark")

    @property
    def is_mapped(self) -> bool:
        return bool(self.shape and self.shape.altered is not None)


def read(store: Store, pipeline: str) -> dict[str, TableState]:
    if TABLE.name not in store.tables():
        return {}
    with store.cursor() as db:
        relation = store.relation(TABLE.name)
        if (found := duck.scalar(db, f"SELECT max(format_version) FROM {relation}") or 0) > FORMAT_VERSION:
            raise DestinationError(
                f"The dataset in {store.location} was written by a newer sql-source, in format {found}. "
                f"This one reads format {FORMAT_VERSION}. Upgrade sql-source."
            )
        mine = f"pipeline_name = {duck.literal(pipeline)}"
        rows = db.execute(f"SELECT table_name, version, state FROM {relation} WHERE {mine}").fetchall()
    return {table: _parse(version, text) for table, version, text in rows}


def validity(store: Store, table: str) -> list[str]:
    """A table's scd2 columns, whichever pipeline loads it."""
    if TABLE.name not in store.tables():
        return []
    with store.cursor() as db:
        its = f"table_name = {duck.literal(table)}"
        query = f"SELECT version, state FROM {store.relation(TABLE.name)} WHERE {its}"
        return max((_parse(*row).validity for row in duck.rows(db, query)), default=[])


def _parse(version: int, text: str) -> TableState:
    fields = tagged.loads(text)
    return TableState(version, **{**fields, "shape": fields["shape"] and Shape(**fields["shape"])})


def verify(db: duck.Connection, relation: str | None, guard: Guard) -> None:
    """Raise `Conflict` unless the state table, as it is inside the commit, is what the guard assumes."""
    query = f"SELECT table_name, version FROM {relation} WHERE pipeline_name = {duck.literal(guard.pipeline)}"
    versions = dict(db.execute(query).fetchall()) if relation else {}
    if moved := [table for table, version in guard.versions.items() if versions.get(table, 0) != version]:
        raise Conflict(f"Another run loaded {', '.join(moved)} at the same time. Run this one again.")


def write(pipeline: str, states: dict[str, TableState], now: dt.datetime) -> Write:
    rows = []
    for table, state in states.items():
        fields = {**vars(state), "shape": state.shape and vars(state.shape)}
        rows.append((pipeline, table, FORMAT_VERSION, fields.pop("version"), now, tagged.dumps(fields)))
    keys = journal.relation(TABLE.columns[:2], [row[:2] for row in rows])
    return Write(TABLE, Rows(journal.relation(TABLE.columns, rows), TABLE.names), Rows(keys, TABLE.key))


def forget(table: TableSchema, names: Sequence[str]) -> Write:
    """Delete what one of our own tables says of these tables, whichever pipeline wrote it."""
    rows = journal.relation([table.column("table_name")], [[name] for name in names])
    return Write(table, delete=Rows(rows, ["table_name"]))

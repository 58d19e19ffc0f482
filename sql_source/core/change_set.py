"""The unit of work: rows to upsert, keys to delete, and the position in the source that they reach."""

from __future__ import annotations

import datetime as dt
import enum
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from sql_source.core.audit import AuditReport, OnDelete
from sql_source.core.chunk import Chunk
from sql_source.core.schema import TableSchema

Disposition = Literal["replace", "append", "merge", "scd2"]
Direction = Literal["rising", "falling"]
# A unique key has one row in the source. Under a versioned one, several rows are versions of one.
KeyKind = Literal["unique", "versioned"]
# Given old and new spellings of keys, row by row, it returns the old ones that the source has respelled.
KeyLookUp = Callable[[pa.Table, pa.Table], list[str]]


class Origin(NamedTuple):
    """Where a table comes from."""

    address: str  # tells one database or folder from another; empty if that does not matter
    schema: str
    table: str

    def to_json(self) -> dict[str, str]:
        return {"address": self.address, "schema": self.schema, "table": self.table}

    @classmethod
    def from_json(cls, data: Mapping[str, str]) -> Origin:
        return cls(data["address"], data["schema"], data["table"])


class Mode(enum.Enum):
    """How a change set's rows relate to those that the table has."""

    FULL = "full"  # every row of the source
    BATCH = "batch"  # some rows, none of which was read before
    INCREMENT = "increment"  # the rows that may have changed. Some are loaded already
    BACKFILL = "backfill"  # an old range. Some rows are loaded already, and some in a newer version
    REPLAY = "replay"  # the table's quarantine. Some rows are loaded in an older version
    RESYNC = "resync"  # every row of the source, to mend the table. Rows that the source lacks are deleted

    @property
    def overlaps(self) -> bool:
        """Whether some rows may be loaded already, and must not be added again."""
        return self in (Mode.INCREMENT, Mode.BACKFILL, Mode.RESYNC)

    @property
    def is_whole(self) -> bool:
        return self in (Mode.FULL, Mode.RESYNC)

    @property
    def mends(self) -> bool:
        """Whether it only mends a table, and leaves its position and the way it is loaded alone."""
        return self in (Mode.REPLAY, Mode.RESYNC)


@dataclass(frozen=True)
class Plan:
    """How a change set's rows are to join their table."""

    disposition: Disposition
    mode: Mode
    key: tuple[str, ...] = ()
    key_kind: KeyKind = "versioned"
    may_fold_keys: bool = False  # two keys of the source can load as one. It is for the read, and not stored
    cursor: str | None = None  # the column that tells which of two versions is the newer
    direction: Direction = "rising"
    row_order: str | None = None  # "asc" or "desc", if the user asked for one
    order_by: str | None = None  # the column of that order
    is_mapped: bool = False
    frozen: tuple[str, ...] = ()  # what the schema contract forbids: "tables", "columns", "data_type"
    validity: tuple[str, ...] = ()  # scd2's two columns
    on_delete: OnDelete = "remove"  # the default for a new table of this kind
    merge_key: tuple[str, ...] = ()  # rows that are equal in these form a group, which is replaced whole
    delete_marker: str | None = None  # a row with a value in it, other than false or 0, deletes its key

    @property
    def merges(self) -> bool:
        return self.disposition in ("merge", "scd2")

    @property
    def has_unique_key(self) -> bool:
        return self.key_kind == "unique"

    @property
    def has_versions(self) -> bool:
        """Whether several of the rows may be versions of one, of which only the newest is to be loaded."""
        return self.merges and not self.has_unique_key

    @property
    def matches_rows(self) -> bool:
        """Whether arriving rows must be matched with those that the table has."""
        return self.merges or self.mode.overlaps

    @property
    def deletes_absent_rows(self) -> bool:
        return self.mode is Mode.RESYNC or (self.mode is Mode.FULL and self.disposition == "scd2")

    @property
    def order(self) -> tuple[tuple[str, bool], ...]:
        """The user's order of rows, as pairs of a column and whether it descends."""
        return ((self.order_by, self.row_order == "desc"),) if self.order_by else ()

    @property
    def arrives_newest_first(self) -> bool:
        return self.row_order == ("desc" if self.direction == "rising" else "asc")

    @property
    def index_columns(self) -> tuple[str, ...]:
        """The columns by which later runs will find rows."""
        if not (self.merges or self.merge_key or (self.cursor and self.disposition == "append")):
            return ()
        return tuple(self.key or self.merge_key or filter(None, [self.cursor]))

    @property
    def key_and_cursor(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.key, *filter(None, [self.cursor])]))

    def renamed(self, names: Mapping[str, str]) -> Plan:
        """The same plan in other column names. A key, cursor or order that `names` lacks is left out."""
        return replace(
            self,
            key=tuple(names[name] for name in self.key) if set(self.key) <= names.keys() else (),
            cursor=names.get(self.cursor or ""),
            order_by=names.get(self.order_by or ""),
            merge_key=tuple(names[name] for name in self.merge_key if name in names),
            delete_marker=names.get(self.delete_marker or ""),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "disposition": self.disposition,
            "mode": self.mode.value,
            "key": self.key,
            "key_kind": self.key_kind,
            "cursor": self.cursor,
            "direction": self.direction,
            "row_order": self.row_order,
            "order_by": self.order_by,
            "is_mapped": self.is_mapped,
            "frozen": self.frozen,
            "validity": self.validity,
            "on_delete": self.on_delete,
            "merge_key": self.merge_key,
            "delete_marker": self.delete_marker,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Plan:
        return cls(
            disposition=data["disposition"],
            mode=Mode(data["mode"]),
            key=tuple(data["key"]),
            key_kind=data["key_kind"],
            cursor=data["cursor"],
            direction=data["direction"],
            row_order=data["row_order"],
            order_by=data["order_by"],
            is_mapped=data["is_mapped"],
            frozen=tuple(data["frozen"]),
            validity=tuple(data["validity"]),
            on_delete=data["on_delete"],
            merge_key=tuple(data.get("merge_key", ())),
            delete_marker=data.get("delete_marker"),
        )


@dataclass(frozen=True)
class Position:
    """How far a source has got. It commits with the rows, and the next read starts from it."""

    data: Mapping[str, Any] = field(default_factory=dict)  # only the source that wrote it reads it
    # For people to read:
    cursor: str | None = None
    mark: Any = None

    def to_json(self) -> dict[str, Any]:
        return {"data": self.data, "cursor": self.cursor, "mark": self.mark}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Position:
        return cls(data["data"], data["cursor"], data["mark"])


@dataclass(frozen=True)
class ChangeSet:
    """What a source found for one table. No row is fetched until `chunks` is iterated."""

    schema: TableSchema  # before maps, in the source's names
    plan: Plan
    chunks: Generator[Chunk, None, None]  # after maps. At least one is to upsert, though it may be empty
    position: Callable[[list[Any]], Position] = lambda marks: Position()  # given the chunks' marks
    acknowledge: Callable[[], None] = lambda: None  # called once that position is committed
    read_at: dt.datetime = field(default_factory=lambda: dt.datetime.now(dt.timezone.utc))
    audit: Callable[[], AuditReport] | None = None  # what was compared, once the chunks are read
    notes: Sequence[str] = ()  # for the summary
    rows_excluded: int = 0  # left in the source for having no cursor value. They count as filtered
    is_redefined: bool = False  # the saved position was of another query, key or disposition
    is_in_order: bool = True  # False if `plan.order` holds only within each piece
    look_up: KeyLookUp | None = None  # if the source takes several spellings of a key for one

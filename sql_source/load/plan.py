"""How a read's rows are to join a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Disposition = Literal["replace", "append", "merge", "scd2"]


@dataclass(frozen=True)
class Plan:
    disposition: Disposition
    key: Sequence[str] = ()
    key_is_enforced: bool = False  # the source holds one row for each key
    cursor: str | None = None  # the column that tells which of two versions is the newer
    falling: bool = False
    rereads: bool = False  # some of the rows may be held already
    may_be_stale: bool = False  # a backfill or a replay, which must not overwrite a newer row
    is_whole: bool = False  # every row of the source is here, so scd2 can close the others
    is_mapped: bool = False
    order: Sequence[tuple[str, bool]] = ()  # (column, descending), if the user asked for one
    newest_first: bool = False  # that order goes against the cursor
    frozen: Sequence[str] = ()  # what the schema contract forbids: "tables", "columns", "data_type"
    validity: Sequence[str] = ()  # scd2's two columns
    # Known once the rows are read:
    source_columns: Sequence[str] = ()
    altered: Sequence[str] = ()  # those of them that were changed or dropped on the way

    @property
    def merges(self) -> bool:
        return self.disposition in ("merge", "scd2")

    @property
    def lookup(self) -> tuple[str, ...]:
        """The columns by which later runs will find rows, and which are therefore worth an index."""
        if not (self.merges or (self.cursor and self.disposition == "append")):
            return ()
        return tuple(self.key or filter(None, [self.cursor]))

    @property
    def key_and_cursor(self) -> list[str]:
        return list(dict.fromkeys([*self.key, *filter(None, [self.cursor])]))

    def renamed(self, names: Mapping[str, str]) -> Plan:
        """The same plan in the destination's names, without a cursor or an order that is not among them."""
        order = tuple((names[name], descending) for name, descending in self.order if name in names)
        key = tuple(names[name] for name in self.key) if set(self.key) <= names.keys() else ()
        return replace(self, key=key, cursor=names.get(self.cursor or ""), order=order)

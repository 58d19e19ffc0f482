"""Columns that say which run wrote a row. They are added last, so no comparison or check sees them."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Sequence
from dataclasses import replace

from sql_source.core.duck import literal, quote
from sql_source.core.schema import Column
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations.dlt_tables import DLT_ID, DLT_LOAD_ID
from sql_source.destinations.store import RowSet, Write

LOADED_AT = Column("_loaded_at", TIMESTAMPTZ)
ON_REQUEST = (DLT_LOAD_ID, LOADED_AT)  # what `load_columns=True` adds
_USUAL = (DLT_LOAD_ID, DLT_ID, LOADED_AT)
NEW_ROW_ID = "left(to_base64(unhex(md5(uuid()::VARCHAR))), 14)"  # random, in the form of dlt's
_NEW_ROW_HASH = "(hash(uuid()) >> 1)::BIGINT"  # it only has to tell a row's versions apart


def named(names: Collection[str]) -> tuple[Column, ...]:
    """The load columns with these names. One that is not in `_USUAL` is the row hash of dlt's scd2."""
    others = sorted(set(names) - {column.name for column in _USUAL})
    return (*(each for each in _USUAL if each.name in names), *(Column(name, "BIGINT") for name in others))


def stamped(write: Write, columns: Sequence[Column], load_id: str, now: dt.datetime) -> Write:
    """Fill the load columns that a write's rows lack. Rows that are only put back have theirs already."""
    rows, values = write.insert, {DLT_LOAD_ID: literal(load_id), DLT_ID: NEW_ROW_ID, LOADED_AT: literal(now)}
    if not rows or not (
        lacking := {c: values.get(c, _NEW_ROW_HASH) for c in columns if c.name not in rows.columns}
    ):
        return write
    names = [*rows.columns, *(column.name for column in lacking)]
    if rows.stage and rows.stage.can_become_table:  # it is still published without a second copy
        rows.stage.add_for_publishing(lacking)
        return replace(write, insert=RowSet.of(rows.stage, names))
    added = ", ".join(f"{value} AS {quote(column.name)}" for column, value in lacking.items())
    return replace(write, insert=RowSet(f"(SELECT *, {added} FROM {rows.relation})", names))

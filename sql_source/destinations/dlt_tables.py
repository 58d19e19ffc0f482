"""The columns and tables that dlt keeps in a dataset, and that queries downstream rely on."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sql_source.core import duck
from sql_source.core.change_set import Disposition
from sql_source.core.info import LoadInfo
from sql_source.core.schema import Column, TableSchema
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations import journal
from sql_source.destinations.store import RowSet, Store, Write

DLT_LOAD_ID = Column("_dlt_load_id", "VARCHAR")
DLT_ID = Column("_dlt_id", "VARCHAR")

SCHEMAS = "_dlt_version"  # each version of each of dlt's schemas, as JSON
LOADS = TableSchema(
    "_dlt_loads",
    (
        Column("load_id", "VARCHAR"),
        Column("schema_name", "VARCHAR"),
        Column("status", "BIGINT"),
        Column("inserted_at", TIMESTAMPTZ),
        Column("schema_version_hash", "VARCHAR"),
    ),
)
_COMPLETE = 0  # the only status that dlt writes


@dataclass(frozen=True)
class Adoption:
    """What stays true of a table that was taken over from dlt."""

    schema_name: str  # these two go on into `_dlt_loads`
    schema_hash: str
    has_stable_ids: bool  # a key keeps its `_dlt_id`, as under dlt's upsert

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_name": self.schema_name,
            "schema_hash": self.schema_hash,
            "has_stable_ids": self.has_stable_ids,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Adoption:
        return cls(data["schema_name"], data["schema_hash"], data["has_stable_ids"])


@dataclass(frozen=True)
class DltTable:
    """How dlt loaded a table. It names only the columns and tables that still exist."""

    adoption: Adoption
    disposition: Disposition
    validity: list[str]  # scd2's two columns
    open_until: str | None  # the time that marks a current version in place of NULL
    load_columns: list[str]
    row_hashes: list[str]  # the column by which scd2 told versions apart. It must have a value
    variants: list[str]  # columns for the values that did not fit another's type
    nested: list[str]  # tables for the items of its lists


def read(store: Store) -> dict[str, DltTable]:
    """The tables that dlt loaded into the dataset, by their names in lower case."""
    present = store.tables()
    if SCHEMAS not in present:
        return {}
    is_latest = "row_number() OVER (PARTITION BY schema_name ORDER BY inserted_at DESC) = 1"
    latest = f"FROM {store.relation(SCHEMAS)} QUALIFY {is_latest} ORDER BY inserted_at"
    with store.cursor() as db:
        schemas = duck.rows(db, f'SELECT schema_name, version_hash, "schema" {latest}')
    found = {}
    for schema_name, schema_hash, text in schemas:
        tables = {name: each for name, each in json.loads(text)["tables"].items() if name.lower() in present}
        for name, hints in tables.items():
            nested = [child for child, each in tables.items() if each.get("parent") == name]
            adoption = Adoption(schema_name, schema_hash, hints.get("x-merge-strategy") == "upsert")
            found[name.lower()] = _table(hints, present[name.lower()], adoption, nested)
    return found


def _table(hints: Mapping[str, Any], table: TableSchema, adoption: Adoption, nested: list[str]) -> DltTable:
    columns = {name: each for name, each in hints.get("columns", {}).items() if name in table.names}

    def marked(hint: str) -> list[str]:
        return [name for name, each in columns.items() if each.get(hint)]

    stated, validity = hints.get("write_disposition"), marked("x-valid-from") + marked("x-valid-to")
    is_scd2 = stated == "merge" and hints.get("x-merge-strategy") == "scd2" and len(validity) == 2
    return DltTable(
        adoption,
        disposition="scd2" if is_scd2 else stated if stated in ("merge", "replace") else "append",
        validity=validity if is_scd2 else [],
        open_until=columns[validity[1]].get("x-active-record-timestamp") if is_scd2 else None,
        load_columns=[column.name for column in (DLT_LOAD_ID, DLT_ID) if column.name in table.names],
        row_hashes=[name for name in marked("x-row-version") if table.column(name).type == "BIGINT"],
        variants=marked("variant"),
        nested=nested,
    )


def unfinished_load(store: Store, table: str) -> str | None:
    """The id of the table's last load, if dlt stopped in the middle of it and has completed none since."""
    if DLT_LOAD_ID.name not in store.tables()[table.lower()].names or LOADS.name not in store.tables():
        return None
    complete = (
        f"SELECT coalesce(max(load_id), '') FROM {store.relation(LOADS.name)} WHERE status = {_COMPLETE}"
    )
    rows, load_id = store.projection(table, [DLT_LOAD_ID.name]), DLT_LOAD_ID.name
    with store.cursor() as db:
        found: str | None = duck.scalar(
            db, f"SELECT max({load_id}) FROM {rows} WHERE {load_id} > ({complete})"
        )
    return found


def record_load(run: LoadInfo, adoption: Adoption | None) -> Write:
    """The run's row of `_dlt_loads`. Each of its commits writes it, so no row is ever without its load."""
    name, schema_hash = (
        (adoption.schema_name, adoption.schema_hash) if adoption else (run.pipeline_name, None)
    )
    row = (run.dlt_load_id, name, _COMPLETE, dt.datetime.now(dt.timezone.utc), schema_hash)
    rows = journal.relation(LOADS.columns, [row])
    return Write(LOADS, insert=RowSet(rows, LOADS.names), delete=RowSet(rows, ["load_id"]))

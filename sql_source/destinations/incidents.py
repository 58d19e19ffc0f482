"""The table of each pipeline's failures, differences and Slack posts. It is created when there is one."""

from __future__ import annotations

from collections.abc import Mapping

from sql_source.core import duck, tagged
from sql_source.core.condition import Incidents
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import journal
from sql_source.destinations.store import Guard, RowSet, Store, Write

TABLE = TableSchema(
    "_sql_source_incidents",
    (Column("pipeline_name", "VARCHAR"), Column("table_name", "VARCHAR"), Column("incidents", "JSON")),
    key=("pipeline_name", "table_name"),
)


def read(store: Store, pipeline: str) -> dict[str, Incidents]:
    if TABLE.name not in store.tables():
        return {}
    rows = f"{store.relation(TABLE.name)} WHERE pipeline_name = {duck.literal(pipeline)}"
    with store.cursor() as db:
        found = duck.rows(db, f"SELECT table_name, incidents FROM {rows}")
    return {table: Incidents.from_json(tagged.loads(text)) for table, text in found}


def write(store: Store, pipeline: str, changed: Mapping[str, Incidents | None]) -> None:
    """Replace these tables' rows. None deletes one."""
    rows = [(pipeline, table, tagged.dumps(each.to_json())) for table, each in changed.items() if each]
    insert = RowSet(journal.relation(TABLE.columns, rows), TABLE.names) if rows else None
    keys = RowSet(journal.relation(TABLE.columns[:2], [(pipeline, table) for table in changed]), TABLE.key)
    store.commit([Write(TABLE, insert, keys)], Guard(pipeline, {}))

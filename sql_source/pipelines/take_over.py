"""Take over a table that dlt loaded.

dlt's record of the table becomes its first state. The load is then an ordinary one, which compares the whole
source with the table. So none of dlt's marks is needed, and what dlt missed is found.
"""

from __future__ import annotations

from collections.abc import Iterator

from sql_source.core import duck
from sql_source.core.change_set import Mode
from sql_source.core.chunk import AUDITED
from sql_source.core.duck import literal, quote, same
from sql_source.core.errors import ConfigError
from sql_source.core.info import count
from sql_source.core.types import TIMESTAMPTZ
from sql_source.destinations import dlt_tables
from sql_source.destinations.dlt_tables import DltTable
from sql_source.destinations.state import TableState
from sql_source.pipelines.context import TableLoad
from sql_source.sources.resource import Resource
from sql_source.staging.diff import Diff
from sql_source.staging.ingest import Staged
from sql_source.workspace import sets

_ANEW = "load the table anew with refresh='drop_data', which drops the rows that only it has"
_FEWEST_REPEATS = 3  # fewer unmatched rows than this may simply have committed late


def first_state(table: DltTable) -> TableState:
    return TableState(
        disposition=table.disposition,
        validity=table.validity,
        load_columns=table.load_columns,
        adoption=table.adoption,
    )


def with_disposition(resource: Resource, state: TableState) -> Resource:
    """An adopted table keeps its disposition until the script states another.

    dlt's default is to append, and ours would merge away the versions that it has kept.
    """
    hints = resource.hints
    may_scan = hints.scans and state.disposition in ("replace", "merge")
    if not state.adoption or hints.write_disposition or may_scan:
        return resource
    return resource.copy().apply_hints(write_disposition=state.write_disposition)


def refuse_layout(load: TableLoad) -> None:
    """Refuse what dlt's own tables show that we could not keep up."""
    store, table = load.run.store, load.dlt_table
    if not table:
        return
    if table.nested:
        raise _refusal(
            f"dlt moved its lists into {', '.join(table.nested)}, which would no longer be filled. Here a "
            "list stays in its column. Load into another table or dataset, or drop those tables first."
        )
    if load.run.options.refresh:
        return
    store.admit_adoption(load.name)
    if table.variants:
        raise _refusal(
            f"dlt put values of another type into {', '.join(table.variants)}. Here a column widens to hold "
            f"them. Move those values and drop that column, or {_ANEW}."
        )
    if table.disposition != "replace":  # every row will be compared, so one read serves better than look-ups
        store.relation(load.name)
    if table.open_until and _has_value(load, table.validity[1], table.open_until):
        raise _refusal(
            f"Its current versions end at {table.open_until}, and here they end at NULL. "
            f"Set {table.validity[1]} to NULL in those rows, and take active_record_timestamp out."
        )
    if unfinished := dlt_tables.unfinished_load(store, load.name):
        raise _refusal(
            f"It has rows of dlt's load {unfinished}, which _dlt_loads does not list as complete. "
            "Run dlt until that load is complete, or delete those rows."
        )


def refuse_local_times(load: TableLoad, staged: Staged) -> None:
    """dlt loads MySQL's TIMESTAMP in the server's time zone, and drops the zone. Ours are in UTC."""
    stage, key, table = staged.upserts, staged.plan.key, load.existing
    if not (load.dlt_table and table and key and {*key} <= {*table.names}) or load.run.options.refresh:
        return
    naive = {column.name for column in table.columns if column.type == "TIMESTAMP"}
    same_key = " AND ".join(f"{quote('a', name)}::VARCHAR = {quote('b', name)}::VARCHAR" for name in key)
    for name in (c.name for c in stage.user_columns if c.type == TIMESTAMPTZ and c.name in naive):
        shift = f"abs(epoch({quote('a', name)}) - epoch({quote('b', name)}))"
        stored = load.run.store.projection(load.name, {*key, name})
        shifts = f"SELECT {shift} AS shift FROM {stage.name} a JOIN {stored} b ON {same_key}"
        is_offset = "shift > 0 AND shift <= 14 * 3600 AND shift % 900 = 0"
        counts = f"SELECT count(*) FILTER ({is_offset}) > count(*) FILTER (shift = 0) FROM ({shifts})"
        if duck.scalar(stage.db, counts):
            raise _refusal(
                f"dlt loaded {name} in the source's local time, and new rows would be in UTC. Convert the "
                f"column to TIMESTAMPTZ, with AT TIME ZONE and the source's zone, or {_ANEW}."
            )


def refuse_rows(load: TableLoad, staged: Staged, diff: Diff) -> None:
    """Refuse what the comparison shows: that columns would go stale, or rows would be lost or repeated."""
    if not load.dlt_table or load.run.options.refresh:
        return
    stage, plan, read = diff.stage, diff.plan, diff.schema.names
    documents = tuple(f"{column.name}__" for column in stage.user_columns if column.type == "JSON")
    stored = load.existing.names if load.existing else []
    if fields := [name for name in stored if name.startswith(documents) and name not in read]:
        raise _refusal(
            f"dlt spread JSON over the columns {', '.join(fields)}, which would no longer be filled. "
            f"Make them with add_map, or drop them, or {_ANEW}."
        )
    if diff.copy.is_replaced:
        return
    if plan.disposition == "merge" and plan.mode is not Mode.RESYNC:
        repeated = sets.repeated(diff.existing(), plan.key)
        if keys := duck.count(stage.db, repeated):
            raise _refusal(
                f"It has several rows for {count(keys, 'value')} of the key ({', '.join(plan.key)}), and a "
                "merge would keep only one of each. Delete the others, or set write_disposition='append'."
            )
    if staged.rows_audited and stage.has(AUDITED):
        old = stage.found_by_audit
        unknown = duck.count(stage.db, sets.without(old, diff.existing(), plan.key) if plan.merges else old)
        comparable = min(staged.rows_audited, duck.count(stage.db, diff.existing()))
        if unknown >= _FEWEST_REPEATS and 2 * (staged.rows_audited - unknown) < comparable:
            identity = ", ".join(plan.key if plan.merges else plan.key_and_cursor)
            raise _refusal(
                f"{count(unknown, 'row')} from before dlt's last load match none in the table by "
                f"{identity or 'their values'}, so they might be loaded twice. Use the maps that dlt "
                f"ran with, or set initial_value to the table's last cursor value, or {_ANEW}."
            )


def notes(load: TableLoad, diff: Diff) -> Iterator[str]:
    """What the take-over changes. A dry run gives the same sentences."""
    if not load.dlt_table:
        return
    stage, plan = diff.stage, diff.plan
    had = f"Take-over from dlt, by {plan.disposition}. The table has "
    had += count(load.run.store.count(stage.db, load.name), "row")
    if diff.copy.is_replaced:
        yield f"{had}, to be replaced by {stage.rows:,}."
        return
    changed, columns = _changed_rows(diff) if plan.merges else (0, [])
    verb = "to get a new version" if plan.validity else "to overwrite"
    gone = f", {diff.rows_deleted:,} to {'close' if plan.validity else 'delete'}" if diff.rows_deleted else ""
    yield f"{had}: {stage.rows - changed:,} to add, {changed:,} {verb}{gone}."
    if columns:
        yield f"The source's values differ from the table's in {', '.join(columns)}."


def warnings(load: TableLoad, diff: Diff) -> Iterator[str]:
    if load.dlt_table and diff.plan.disposition == "append" and diff.plan.mode is Mode.FULL:
        yield (
            "The table has no cursor, so each run appends all of the source's rows again, as dlt did. "
            "For one copy of each row, set write_disposition='replace'."
        )


def _has_value(load: TableLoad, column: str, text: str) -> bool:
    store = load.run.store
    with store.cursor() as db:
        return bool(duck.count(db, f"{store.relation(load.name)} WHERE {quote(column)} = {literal(text)}"))


def _changed_rows(diff: Diff) -> tuple[int, list[str]]:
    """How many of the rows to write have a key that the table has, and in which columns they differ."""
    stage, key, columns = diff.stage, diff.plan.key, diff.schema.names
    differs = ", ".join(f"bool_or({quote('a', c)} IS DISTINCT FROM {quote('b', c)})" for c in columns)
    (found,) = duck.rows(
        stage.db, f"SELECT {differs} FROM {stage.name} a JOIN {diff.existing()} b ON {same(key, 'a', 'b')}"
    )
    rows = duck.count(stage.db, sets.among(stage.name, diff.existing(), key))
    return rows, [name for name, is_different in zip(columns, found, strict=True) if is_different]


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"This table cannot be taken over from dlt. {reason}")

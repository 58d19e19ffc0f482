"""Turn a validated diff into the writes that a destination commits."""

from __future__ import annotations

import datetime as dt
from dataclasses import replace

from sql_source.core import duck
from sql_source.core.duck import literal, names, quote, same
from sql_source.core.errors import ConfigError
from sql_source.core.info import LoadInfo, count
from sql_source.core.schema import TableSchema
from sql_source.destinations.dlt_tables import DLT_ID
from sql_source.destinations.store import Parts, RowSet, Write
from sql_source.staging import versions
from sql_source.staging.deletes import archive_write
from sql_source.staging.diff import Diff
from sql_source.staging.load_columns import LOADED_AT, NEW_ROW_ID, stamped
from sql_source.workspace import evolve, large_values, sets
from sql_source.workspace.stage import Stage


def writes_for(diff: Diff, run: LoadInfo) -> list[Write]:
    # The time is that of this step, and not of the run's start, so it rises with each commit of the table.
    load_id, now = run.load_id, dt.datetime.now(dt.timezone.utc)
    table = TableSchema(diff.copy.name, diff.schema_change.columns, diff.plan.index_columns)
    rows = _history(diff, table, literal(now)) if diff.plan.disposition == "scd2" else _rows(diff, table)
    rows = [stamped(write, diff.schema_change.load_columns, run.dlt_load_id, now) for write in rows]
    rows = [replace(write, is_adopted=bool(diff.copy.state.adoption)) for write in rows]
    rows = [replace(write, parts=_parts(write.insert, diff.stage)) for write in rows]
    return _archive(diff, load_id) + rows + diff.unfit.writes(load_id, now) + diff.quarantine.writes(load_id)


def _parts(rows: RowSet | None, stage: Stage) -> Parts | None:
    """Large rows in slices of the stage. A relation that names the stage only adds columns to it."""
    at_once = stage.large.rows_at_once
    if not (
        rows and stage.name in rows.relation and stage.is_large and large_values.can_slice(stage.columns)
    ):
        return None
    slices = large_values.slices(stage.db, stage.name, at_once)
    return Parts([rows.relation.replace(stage.name, f"(FROM {part})") for part in slices], at_once)


def _archive(diff: Diff, load_id: str) -> list[Write]:
    if not (diff.departures.are_archived and (gone := diff.departures.rows)):
        return []
    columns, now = diff.schema_change.columns, literal(dt.datetime.now(dt.timezone.utc))
    if diff.delete_key:
        rows = sets.among(_stored(diff, gone), gone.relation, gone.columns)
    else:
        rows = evolve.reshaped(gone.relation, diff.stage.user_columns, columns)
    return [archive_write(diff.stage, diff.copy, rows, columns, load_id, now)]


def _rows(diff: Diff, table: TableSchema) -> list[Write]:
    stage, staged = diff.stage, RowSet.of(diff.stage, diff.schema.names)
    if diff.copy.is_replaced:
        return [Write(table, insert=staged, replace=True)]
    writes = _one_row_for_each_key(diff, table) if diff.may_repeat_keys else []
    if diff.deletes:
        writes.append(_deletion(diff, table, diff.deletes))
    if stage.rows and diff.plan.merges:
        writes.append(
            Write(table, insert=_with_retired_columns(diff), delete=RowSet(stage.name, diff.plan.key))
        )
    elif stage.rows:
        writes.append(Write(table, insert=staged))
    return writes or [Write(table)]  # the schema may have changed all the same


def _history(diff: Diff, table: TableSchema, now: str) -> list[Write]:
    """Slowly changing dimensions: a changed or deleted row is closed, and a new version opens."""
    stage, key, (opened, closed) = diff.stage, diff.plan.key, diff.plan.validity
    opening = RowSet(f"(SELECT *, {now} AS {quote(opened)} FROM {stage.name})", [*diff.schema.names, opened])
    if diff.copy.is_replaced:
        return [Write(table, insert=opening, replace=True)]
    ending = sets.together(sets.only(stage.name, key), *([diff.deletes.relation] if diff.deletes else []))
    ended, rows = stage.table(sets.among(_stored(diff, RowSet(ending, key)), ending, key))
    # A version keeps the id of the load that opened it, as in dlt.
    times = [closed, *([LOADED_AT.name] if LOADED_AT in diff.schema_change.load_columns else [])]
    replaced = ", ".join(f"{now} AS {quote(name)}" for name in times)
    closing = RowSet(f"(SELECT * REPLACE ({replaced}) FROM {ended})", table.names)
    writes = [Write(table, insert=closing, delete=RowSet(ended, [*key, closed]))] if rows else []
    return [*writes, Write(table, insert=opening if stage.rows else None)]


def _stored(diff: Diff, matching: RowSet | None = None) -> str:
    """The table's current rows, in all of the columns that it will have."""
    return diff.copy.rows(diff.schema_change.columns, diff.plan.validity, matching)


def _deletion(diff: Diff, table: TableSchema, gone: RowSet) -> Write:
    if diff.plan.key:
        return Write(table, delete=gone)
    # A delete takes all equal rows, so those that are to stay go back in.
    equal = sets.among(_stored(diff, gone), gone.relation, gone.columns)
    staying, _ = diff.stage.table(diff.not_deleted(equal))
    return Write(table, insert=RowSet(staying, table.names), delete=gone)


def _one_row_for_each_key(diff: Diff, table: TableSchema) -> list[Write]:
    """Where the table has several rows for a key, keep only the newest. It fails if none is the newest."""
    stage, key = diff.stage, diff.plan.key
    by_key = f"PARTITION BY {names(key)}"
    by_age = f"{by_key} ORDER BY {versions.newest_first(diff.plan)}"
    latest, found = stage.table(
        f"(FROM {_stored(diff)} QUALIFY count(*) OVER ({by_key}) > 1 AND rank() OVER ({by_age}) = 1)"
    )
    if not found:
        return []
    staying = diff.not_deleted(sets.without(latest, stage.name, key))
    distinct = f"(SELECT DISTINCT {names(diff.schema.names)} FROM {staying})"
    if tied := duck.count(stage.db, sets.repeated(distinct, key)):
        raise ConfigError(
            f"The table has different rows for {count(tied, 'value')} of the key ({', '.join(key)}), and no "
            "time or number as a cursor tells which is the newest, so a merge would lose one. Delete the "
            "others, go on appending, or start again with refresh='drop_data'."
        )
    newest, _ = stage.table(f"(SELECT DISTINCT ON ({names(key)}) * FROM {latest})")
    return [Write(table, insert=RowSet(newest, table.names), delete=RowSet(newest, key))]


def _with_retired_columns(diff: Diff) -> RowSet:
    """An updated row keeps its old values in columns that have left the source, and a stable `_dlt_id`."""
    stage, key, adoption = diff.stage, diff.plan.key, diff.copy.state.adoption
    retired = {name: quote("b", name) for name in diff.schema_change.retired}
    if adoption and adoption.has_stable_ids and DLT_ID in diff.schema_change.load_columns:
        retired[DLT_ID.name] = f"coalesce(b.{DLT_ID.name}, {NEW_ROW_ID})"
    if not retired:
        return RowSet.of(stage, diff.schema.names)
    old = f"(SELECT DISTINCT ON ({names(key)}) * FROM {_stored(diff, RowSet(stage.name, key))})"
    kept = ", ".join(f"{value} AS {quote(name)}" for name, value in retired.items())
    joined = f"(SELECT a.*, {kept} FROM {stage.name} a LEFT JOIN {old} b ON {same(key, 'a', 'b')})"
    return RowSet(stage.table(joined)[0], [*diff.schema.names, *retired])

"""Rows of one read that share a key: versions of one row, or different rows that must not be merged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from sql_source.core import duck
from sql_source.core.audit import Coverage
from sql_source.core.change_set import Mode, Plan
from sql_source.core.chunk import AUDITED, ORIGIN, POSITION, UNFIT
from sql_source.core.duck import names, quote
from sql_source.core.errors import CheckFailed
from sql_source.core.info import count
from sql_source.staging.ingest import Staged
from sql_source.workspace import sets
from sql_source.workspace.stage import Stage


def keep_newest(stage: Stage, plan: Plan, *, may_be_read_twice: bool) -> list[str]:
    """In a merge, leave only the newest row of each key. Returns any warning.

    An audit's statements have snapshots of their own, so a row `may_be_read_twice` though its key is unique.
    """
    if may_be_read_twice and plan.has_unique_key:
        plan = replace(plan, disposition="merge", key_kind="versioned")
    could_clash = (plan.is_mapped or plan.may_fold_keys) and (plan.has_unique_key or stage.has(ORIGIN))
    is_needed = plan.key and stage.rows and (plan.has_versions or could_clash)
    if not (is_needed and _count_repeated_keys(stage, plan) and plan.merges):
        return []
    keyless, newest = lacks_key(stage, plan), newest_first(plan)
    by_key = f"PARTITION BY {names(plan.key)}, {keyless}"
    # With a cursor that is gone or is text, the source sent the rows in its order.
    tied = (
        0
        if plan.mode.overlaps and not plan.cursor
        else _count_ties(stage, plan, f"{by_key} ORDER BY {newest}")
    )
    last_read = (
        f", {quote(POSITION.name)} {'ASC' if plan.arrives_newest_first else 'DESC'}"
        if stage.has(POSITION)
        else ""
    )
    by_cursor_first = f", {quote(AUDITED.name)}" if stage.has(AUDITED) else ""
    place = f"row_number() OVER ({by_key} ORDER BY {newest}{by_cursor_first}{last_read})"
    stage.keep(f"(FROM {stage.name} QUALIFY {place} = 1 OR {keyless})")
    if not tied:
        return []
    return [f"For {count(tied, 'key')}, no cursor tells which row is the newest. The last one read is kept."]


def doubtful_keys(staged: Staged) -> str | None:
    """The keys with a row that has no cursor, and of which the read may lack a later version.

    Every run reads such a row, long after the others of its key. The audit reads all of a key's rows.
    """
    stage, plan = staged.upserts, staged.plan
    is_whole = plan.mode.is_whole or staged.audit.coverage is Coverage.ROWS
    if is_whole or plan.mode is Mode.REPLAY or not (plan.has_versions and plan.cursor and stage.rows):
        return None
    keys = f"SELECT {names(plan.key)} FROM {stage.name} WHERE {quote(plan.cursor)} ISNULL GROUP BY ALL"
    table, found = stage.table(f"({keys} HAVING max({quote(AUDITED.name) if stage.has(AUDITED) else 0}) = 0)")
    return table if found else None


def drop_superseded(stage: Stage, plan: Plan, doubtful: str | None, existing: Callable[[], str]) -> None:
    """Drop the staged rows that the table has in a later version. Usually the read has that one too."""
    if plan.cursor and plan.mode is Mode.BACKFILL:
        stage.keep(
            sets.not_superseded(stage.name, existing(), plan.key, plan.cursor, plan.direction == "falling")
        )
    elif plan.mode is Mode.BACKFILL and not plan.has_unique_key:  # it cannot tell which is later
        stage.keep(sets.without(stage.name, existing(), plan.key))
    elif plan.cursor and doubtful:
        cursor = quote(plan.cursor)
        later = sets.among(f"(FROM {existing()} WHERE {cursor} NOTNULL)", doubtful, plan.key)
        first = sets.without(f"(FROM {stage.name} WHERE {cursor} ISNULL)", later, plan.key)
        stage.keep(sets.together(f"(FROM {stage.name} WHERE {cursor} NOTNULL)", first))


def newest_first(plan: Plan) -> str:
    order = "ASC" if plan.direction == "falling" else "DESC"
    return f"{quote(plan.cursor)} {order} NULLS LAST" if plan.cursor else "1"


def lacks_key(stage: Stage, plan: Plan) -> str:
    """The condition that part of a staged row's key is unfit."""
    if not stage.has(UNFIT):
        return "false"
    return f"coalesce(list_has_any(json_keys({quote(UNFIT.name)}), {duck.literal(plan.key)}), false)"


def _count_repeated_keys(stage: Stage, plan: Plan) -> int:
    """Fails if the rows of such a key are different rows of the source, and not versions of one."""
    if stage.has(ORIGIN):
        is_clash = f"min({quote(ORIGIN.name)}) != max({quote(ORIGIN.name)})"
    else:
        is_clash = duck.literal(plan.has_unique_key)
    repeated = f"""
        SELECT {is_clash} AS is_clash FROM {stage.name} WHERE NOT {lacks_key(stage, plan)}
        GROUP BY {names(plan.key)} HAVING count(*) > 1
    """
    ((keys, clashes),) = duck.rows(stage.db, f"SELECT count(*), count(*) FILTER (is_clash) FROM ({repeated})")
    if clashes:
        remedy = (
            "Make the maps keep distinct keys distinct"
            if plan.is_mapped
            else "Mend those rows, or choose another primary_key"
        )
        raise CheckFailed(
            f"Different rows of the source share {count(clashes, 'value')} of the key "
            f"({', '.join(plan.key)}), so a row would be lost. {remedy}."
        )
    return int(keys)


def _count_ties(stage: Stage, plan: Plan, window: str) -> int:
    newest = f"""
        SELECT DISTINCT {names(column.name for column in stage.user_columns)} FROM {stage.name}
        WHERE NOT {lacks_key(stage, plan)} QUALIFY rank() OVER ({window}) = 1
    """
    return duck.count(stage.db, sets.repeated(f"({newest})", plan.key))

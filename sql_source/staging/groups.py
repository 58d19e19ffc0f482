"""Rows that share a `merge_key`. A group is replaced whole or not at all, however it was found."""

from __future__ import annotations

from sql_source.core import duck
from sql_source.core.audit import Coverage, ProblemKind
from sql_source.core.chunk import AUDITED
from sql_source.core.duck import quote
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.workspace import evolve, sets


def keep_one_read(staged: Staged) -> None:
    """Where the audit had a statement of its own, drop its copy of each group that the cursor read too."""
    stage, by = staged.upserts, staged.plan.merge_key
    if not (by and staged.rows_audited) or staged.audit.coverage is Coverage.ROWS:
        return
    found, audited = stage.found_by_cursor, stage.found_by_audit
    if staged.audit.hold is ProblemKind.AUDIT_CANCELLED:  # it may have stopped within a group
        stage.keep(found)
    else:
        stage.keep(sets.together(found, sets.without(audited, found, by)))


def leave_to_cursor(staged: Staged) -> None:
    """Keep only the groups in which the cursor found a row, each with all of its rows."""
    stage = staged.upserts
    if stage.has(AUDITED):
        rows = sets.among(stage.name, stage.found_by_cursor, staged.plan.merge_key)
        stage.keep(f"(SELECT * REPLACE (0::BIGINT AS {quote(AUDITED.name)}) FROM {rows})")


def drop_old_versions(staged: Staged, copy: Copy) -> None:
    """A slice of groups may hold an old version of a key, whose newest is in another group."""
    stage, plan = staged.upserts, staged.plan
    if plan.has_versions and plan.cursor and staged.rows_audited and staged.audit.coverage is Coverage.SLICE:
        loaded = copy.rows(stage.user_columns, plan.validity, read=plan.key_and_cursor)
        audited, is_falling = stage.found_by_audit, plan.direction == "falling"
        current = sets.not_superseded(audited, loaded, plan.key, plan.cursor, is_falling)
        stage.keep(sets.together(stage.found_by_cursor, current))


def those_read(staged: Staged, *, with_emptied: bool) -> str:
    """The groups that were read. `with_emptied` adds those of which the maps may have left no row."""
    stage, plan = staged.upserts, staged.plan
    groups = sets.only(stage.name, plan.merge_key)
    if with_emptied and staged.deletes and not plan.key:
        typed = [column for name in plan.merge_key for column in stage.user_columns if column.name == name]
        return sets.together(groups, evolve.reshaped(staged.deletes.name, staged.deletes.columns, typed))
    return groups


def rows_lost(staged: Staged, copy: Copy) -> int:
    """How many rows fewer the groups have that only the audit read."""
    stage, plan, by = staged.upserts, staged.plan, staged.plan.merge_key
    if not staged.rows_audited:
        return 0
    groups = sets.without(those_read(staged, with_emptied=True), stage.found_by_cursor, by)
    loaded = copy.rows(stage.user_columns, plan.validity, read=by)
    before, after = (duck.count(stage.db, sets.among(rows, groups, by)) for rows in (loaded, stage.name))
    return before - after

"""The limits on what a load may do to the rows that a table has already."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from sql_source.core import duck
from sql_source.core.audit import Coverage, OnDelete, ProblemKind, StepName
from sql_source.core.change_set import Plan
from sql_source.core.chunk import AUDITED
from sql_source.core.duck import quote, same
from sql_source.core.schema import Column
from sql_source.staging.copy import Copy
from sql_source.staging.ingest import Staged
from sql_source.workspace import evolve
from sql_source.workspace.stage import Stage

_FEWEST_IN_A_TABLE, _FEWEST_IN_A_PART = 3, 1000  # changed values that show a mask to have gone


@dataclass(frozen=True)
class RemovedSteps:
    """Maps, filters or exclusions that a table was loaded with, and that its resource now lacks."""

    steps: tuple[StepName, ...]  # all that the table was loaded with, the removed ones first
    columns: tuple[str, ...]  # that maps changed then, and no longer do


@dataclass(frozen=True)
class Safeguards:
    on_delete: OnDelete
    delete_hold: ProblemKind | None = None  # why no row may be deleted, whatever `on_delete` says
    removed: RemovedSteps | None = None
    masked_columns: tuple[str, ...] = ()  # whose values from before a mask are to be counted
    is_newly_masked: bool = False


def is_mostly_rewritten(staged: Staged, copy: Copy, column: str) -> bool:
    """Whether most of a column's values would change, in the rows whose cursor has not moved.

    That shows a mask which something outside its code has turned off. A few rows prove it only if they are
    the whole table, since an audit may have read them just because they had changed.
    """
    stage, plan = staged.upserts, staged.plan
    fewest = _FEWEST_IN_A_TABLE if staged.audit.coverage is Coverage.ROWS else _FEWEST_IN_A_PART
    if not plan.merges or stage.rows < fewest:
        return False
    ours, theirs = quote("a", column), quote("b", column)
    ((filled, changed),) = duck.rows(
        stage.db,
        f"SELECT count({ours}), count({ours}) FILTER ({ours} IS DISTINCT FROM {theirs}) "
        f"FROM {_unmoved_rows(staged, copy, column)}",
    )
    return bool(changed >= fewest and 2 * changed > filled)


def share_rewritten(staged: Staged, copy: Copy, column: str) -> float | None:
    """The share of a column's loaded values that give way to others or to NULL, though no cursor has moved.

    It is None if the rows that were read cannot tell.
    """
    copy = replace(copy, is_replaced=False)  # until the commit, a table that is replaced has its old rows
    stored = {each.name: each.type for each in copy.kept_columns}
    if column not in stored:
        return None
    ours, theirs = quote("a", column), quote("b", column)
    # The type that a map gives varies with its values, and with it their text.
    is_other = f"TRY_CAST({ours} AS {stored[column]})::VARCHAR IS DISTINCT FROM {theirs}"
    ((filled, changed),) = duck.rows(
        staged.upserts.db,
        f"SELECT count({theirs}), count({theirs}) FILTER ({is_other}) "
        f"FROM {_unmoved_rows(staged, copy, column)}",
    )
    return changed / filled if filled else None


def _unmoved_rows(staged: Staged, copy: Copy, column: str) -> str:
    """A join of the staged rows `a` to the loaded rows `b` with their key and cursor, all as text."""
    stage, plan = staged.upserts, staged.plan
    texts = [Column(name, "VARCHAR") for name in dict.fromkeys([*plan.key_and_cursor, column])]
    new = evolve.reshaped(stage.name, stage.columns, texts)
    old = copy.rows(texts, plan.validity, read=[each.name for each in texts])
    return f"{new} a JOIN {old} b ON {same(plan.key_and_cursor, 'a', 'b')}"


def drop_audited_versions(stage: Stage, plan: Plan, places: Iterable[str]) -> None:
    """Of the audit's rows, keep only those whose key is in none of these places."""
    for rows in places:
        is_known = f"{quote('a', AUDITED.name)} = 1 AND {same(plan.key, 'a', 'b')}"
        stage.keep(f"(SELECT a.* FROM {stage.name} a ANTI JOIN {rows} b ON {is_known})")


def keep_later_versions(stage: Stage, plan: Plan, places: Iterable[str]) -> None:
    """Keep a row only if its key is new, or its cursor has moved on from the version in these places."""
    is_known = same(plan.key, "a", "b")
    if plan.cursor:
        ours, theirs = quote("a", plan.cursor), quote("b", plan.cursor)
        is_later = f"{ours} {'<' if plan.direction == 'falling' else '>'} {theirs}"
        is_known += f" AND NOT coalesce({is_later}, {ours} IS NOT NULL)"
    for rows in places:
        stage.keep(f"(SELECT a.* FROM {stage.name} a ANTI JOIN {rows} b ON {is_known})")

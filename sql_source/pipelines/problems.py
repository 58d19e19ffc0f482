"""Decide where a load must hold back, and list the ways in which the copy differs from its source."""

from __future__ import annotations

import datetime as dt
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from sql_source.core import duck
from sql_source.core.audit import DELETE_HOLDS, Coverage, OnDelete, Problem, ProblemKind, StepName
from sql_source.core.change_set import Mode
from sql_source.core.duck import literal, quote
from sql_source.pipelines.context import TableLoad
from sql_source.staging.copy import Copy
from sql_source.staging.deletes import ARCHIVE_SUFFIX, DELETED_AT
from sql_source.staging.diff import Diff
from sql_source.staging.ingest import Staged
from sql_source.staging.safeguards import RemovedSteps, Safeguards, is_mostly_rewritten, share_rewritten
from sql_source.workspace import sets

_FOUND_IN_EACH_RUN = {
    ProblemKind.SOURCE_BEHIND,
    ProblemKind.TOO_LARGE_TO_MAP,
    ProblemKind.AUDIT_CANCELLED,
    ProblemKind.STEP_REMOVED,
    ProblemKind.LOG_RETAINED,
}
_FOUND_BY_ROWS = {ProblemKind.UNREPEATABLE_MAP, ProblemKind.APPENDED_ROWS_DIFFER, ProblemKind.UNMASKED_ROWS}


def safeguards_for(load: TableLoad, staged: Staged, copy: Copy) -> Safeguards:
    on_delete, hold = on_delete_of(load, staged, copy), None
    if on_delete is None:
        hold = ProblemKind.ON_DELETE_UNSET
    elif on_delete != "keep" and load.sharers and staged.plan.mode is Mode.INCREMENT:
        hold = ProblemKind.SHARED_TABLE
    elif staged.audit.hold is ProblemKind.UNREPEATABLE_MAP and _count_of(load.resource.step_names, "filter"):
        hold = ProblemKind.UNREPEATABLE_MAP  # it may be the filter that answers in two ways
    new = _newly_masked(load, staged, copy)
    standing = load.state.problem(ProblemKind.UNMASKED_ROWS)
    return Safeguards(
        on_delete or "keep",
        hold,
        _removed_steps(load, staged, copy)
        if staged.plan.mode is Mode.INCREMENT and not copy.is_replaced
        else None,
        masked_columns=tuple(sorted({*new, *(standing.columns if standing else ())})),
        is_newly_masked=bool(new),
    )


def on_delete_of(load: TableLoad, staged: Staged, copy: Copy) -> OnDelete | None:
    """What becomes of a row that has left the source, or None if the user must choose."""
    plan, state, asked = staged.plan, load.state, load.resource.hints.on_delete
    if plan.mode is Mode.RESYNC:  # the user has asked for the copy to equal the source
        return asked or ("archive" if state.on_delete == "archive" else "remove")
    if plan.disposition == "append":
        return "keep"
    if asked or plan.deletes_absent_rows:
        return asked or "remove"
    # A table may hold rows that exist nowhere else if it was merged by an earlier release, made by others,
    # or appended. An append keeps them whatever the user wants, so its "keep" is no choice.
    last = None if state.disposition == "append" else state.on_delete
    mirrors_source = copy.is_replaced or (state.is_ours and state.disposition == "replace")
    return last or (plan.on_delete if mirrors_source or plan.on_delete == "keep" else None)


def standing_problems(load: TableLoad, staged: Staged, diff: Diff) -> list[Problem]:
    """Those that this load found, and the earlier ones that it could not have found again."""
    now, safeguards, departures = dt.datetime.now(dt.timezone.utc), diff.safeguards, diff.departures
    found: list[Problem] = []

    def note(kind: ProblemKind | None, rows: int | None = None, columns: tuple[str, ...] = ()) -> None:
        if kind and rows != 0:
            found.append(Problem(kind, now, rows or 0, columns))

    note(departures.hold, departures.count)
    note(staged.audit.hold if staged.audit.hold is not ProblemKind.MASS_DELETE else None)
    if (kept := staged.audit.log_retention) and kept.is_much:
        note(ProblemKind.LOG_RETAINED)
    note(ProblemKind.APPENDED_ROWS_DIFFER, diff.rows_that_differ)
    if removed := safeguards.removed:
        found.append(Problem(ProblemKind.STEP_REMOVED, now, 0, removed.columns, removed.steps))
    if diff.masked_values:
        rows = _count_unmasked(load, diff, now)
        note(ProblemKind.UNMASKED_ROWS, rows, columns=safeguards.masked_columns)

    earlier = {problem.kind: problem for problem in load.state.problems if not diff.copy.is_replaced}
    settled = _settled_kinds(load, staged, diff) | {ProblemKind.UNMASKED_ARCHIVE, ProblemKind.UNFIT_VALUES}
    problems = {kind: problem for kind, problem in earlier.items() if kind not in settled}
    for problem in found:
        problems[problem.kind] = replace(problem, since=earlier.get(problem.kind, problem).since)
    return [*problems.values(), *_unfit_values(load, diff), *_unmasked_archive(load, diff, now)]


def _settled_kinds(load: TableLoad, staged: Staged, diff: Diff) -> set[ProblemKind]:
    """The kinds of problem that are over if this load did not find them."""
    mode, coverage = staged.plan.mode, staged.audit.coverage
    if mode.is_whole or coverage is Coverage.ROWS:
        # A removed step keeps old rows as they are, whatever was read.
        return _FOUND_IN_EACH_RUN | DELETE_HOLDS | (set() if diff.safeguards.removed else _FOUND_BY_ROWS)
    if mode is not Mode.INCREMENT:
        return set()
    may_hold = diff.safeguards.delete_hold or staged.plan.merge_key  # a group loses rows under "keep" too
    is_kept = diff.safeguards.on_delete == "keep" and not may_hold
    # The source still has the key of a row that a filter rejects.
    has_every_departure = coverage is Coverage.KEYS and not _count_of(load.resource.step_names, "filter")
    return _FOUND_IN_EACH_RUN | (DELETE_HOLDS if has_every_departure or is_kept else set())


def _unfit_values(load: TableLoad, diff: Diff) -> list[Problem]:
    """A replace finds them anew in each run, and they are the same problem still."""
    found, earlier = diff.unfit.problem, load.saved.problem(ProblemKind.UNFIT_VALUES)
    return [replace(found, since=(earlier or found).since)] if found else []


def _count_of(steps: Iterable[StepName], kind: str) -> int:
    return sum(step.kind == kind for step in steps)


# Maps, filters and exclusions that have gone


def _removed_steps(load: TableLoad, staged: Staged, copy: Copy) -> RemovedSteps | None:
    """A map that was only renamed or changed does not count, unless it no longer changes some column."""
    state, now = load.state, load.resource.step_names
    standing = state.problem(ProblemKind.STEP_REMOVED)
    before = list(standing.steps) if standing and standing.steps else state.step_names
    removed = [step for step in Counter(before) - Counter(now) if _is_removed(step, before, now, staged)]
    unmasked = set(standing.columns if standing else ())
    if staged.upserts.rows and state.shape:
        untouched = set(state.shape.altered or ()) & set(staged.source_columns) - set(staged.altered)
        unmasked |= {
            name
            for name in untouched - unmasked
            if staged.audit.has_new_maps or is_mostly_rewritten(staged, copy, name)
        }
    unmasked -= set(staged.altered)
    if not (removed or unmasked):
        return None
    steps = (*removed, *(Counter(before) - Counter(removed)).elements()) if removed else ()
    return RemovedSteps(steps, tuple(sorted(unmasked)))


def _is_removed(step: StepName, before: Sequence[StepName], now: Sequence[StepName], staged: Staged) -> bool:
    if step.kind in ("map", "filter"):
        return _count_of(now, step.kind) < _count_of(before, step.kind)
    if step.kind == "check":
        return False
    # A column choice has gone only if a column that it hid is now read.
    named = {name.casefold() for name in step.name.split(", ")}
    read = {name.casefold() for name, ours in staged.names.items() if ours in staged.source_columns}
    return bool(read & named if step.kind == "exclusion" else read - named)


# Masks that have come


def _newly_masked(load: TableLoad, staged: Staged, copy: Copy) -> set[str]:
    """The loaded columns whose values new maps change, or a new choice leaves out."""
    saved, now = load.saved, load.resource.step_names
    if load.dlt_table:  # dlt recorded no maps, so only the values can tell
        stored = {column.name for column in copy.kept_columns} & {c.name for c in staged.upserts.columns}
        return {name for name in staged.altered if name in stored and is_mostly_rewritten(staged, copy, name)}
    if not saved.shape or staged.plan.mode is Mode.REPLAY:
        return set()
    added = Counter(now) - Counter(saved.step_names)
    adds_map, was_altered = bool(_count_of(added, "map")), set(saved.shape.altered or ())

    def is_masked(name: str) -> bool:
        """A column that had a map already may be as it was, as after most edits of a map."""
        if name not in was_altered:
            return True
        plan, is_repeatable = staged.plan, staged.audit.hold is not ProblemKind.UNREPEATABLE_MAP
        can_match = plan.key and (plan.merges or plan.cursor) and is_repeatable
        if (share := share_rewritten(staged, copy, name) if can_match else None) is None:
            return adds_map or name in plan.key  # under a new mask on the key, no row matches
        return share > (0 if _count_of(now, "map") > _count_of(saved.step_names, "map") else 0.5)

    masked: set[str] = set()
    if staged.audit.has_new_maps or adds_map:
        masked.update(filter(is_masked, saved.shape.columns.keys() & staged.altered))
    elif copy.is_replaced and load.name.lower() + ARCHIVE_SUFFIX in load.run.store.tables():
        masked.update(set(staged.altered) - was_altered)  # a replace has no audit to tell of changed maps
    if _count_of(added, "exclusion") or _count_of(added, "inclusion"):
        masked |= set(saved.shape.from_source) - set(staged.source_columns)
    return masked & saved.shape.columns.keys()


def _count_unmasked(load: TableLoad, diff: Diff, now: dt.datetime) -> int:
    """The rows that stay with a value in a masked column that this read did not give."""
    assert diff.masked_values
    stored, db, read = diff.schema_change.columns, diff.stage.db, diff.masked_values
    masked = [name for name in diff.safeguards.masked_columns if name in {c.name for c in stored}]
    standing = load.state.problem(ProblemKind.UNMASKED_ROWS)
    if not masked:
        return 0

    def count(rows: str, *, can_confirm: bool = True) -> int:
        filled = f"(FROM {rows} WHERE {_has_value(masked)})"
        can_confirm &= set(masked) <= set(read.columns)
        return duck.count(db, sets.without(filled, read.relation, read.columns) if can_confirm else filled)

    current = diff.copy.rows(stored, diff.plan.validity)
    if diff.plan.validity:  # each version from before the mask is clear, unless it is as the maps give it now
        opened, since = quote(diff.plan.validity[0]), literal(standing.since if standing else now)
        rows = count(f"(FROM {diff.copy.rows(stored, ())} WHERE {opened} < {since})")
    else:
        staying = diff.not_deleted(current)
        is_rewritten = diff.plan.merges and not set(masked) & set(diff.schema_change.retired)
        rows = count(sets.without(staying, diff.stage.name, diff.plan.key) if is_rewritten else staying)
    if entries := diff.quarantine.remaining_entries(stored):
        rows += count(entries)
    return rows if diff.safeguards.is_newly_masked or not standing else min(rows, standing.rows)


def _unmasked_archive(load: TableLoad, diff: Diff, now: dt.datetime) -> list[Problem]:
    """A refresh leaves the archive alone, so this problem outlives one."""
    store, departures = load.run.store, diff.departures
    problem, masked = load.saved.problem(ProblemKind.UNMASKED_ARCHIVE), diff.safeguards.masked_columns
    is_growing = diff.safeguards.is_newly_masked or bool(masked and departures.are_archived)
    if not is_growing:
        return [problem] if problem and load.name.lower() + ARCHIVE_SUFFIX in store.tables() else []
    columns, rows = tuple(sorted({*masked, *(problem.columns if problem else ())})), 0
    archive = store.tables().get(load.name.lower() + ARCHIVE_SUFFIX)
    if archive and DELETED_AT.name in archive.names and (present := set(columns) & set(archive.names)):
        rows += duck.count(
            diff.stage.db, f"{store.projection(archive.name, present)} WHERE {_has_value(present)}"
        )
    stored = diff.schema_change.columns
    if departures.rows and departures.are_archived and (present := set(columns) & {c.name for c in stored}):
        keys = departures.rows
        leaving = sets.among(diff.copy.rows(stored, (), keys), keys.relation, keys.columns)
        rows += duck.count(diff.stage.db, f"{leaving} WHERE {_has_value(present)}")
    return (
        [Problem(ProblemKind.UNMASKED_ARCHIVE, problem.since if problem else now, rows, columns)]
        if rows
        else []
    )


def _has_value(columns: Iterable[str]) -> str:
    return " OR ".join(f"{quote(name)} IS NOT NULL" for name in sorted(columns))

"""Compare a staged change set with its table, and keep only what changes the table."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from sql_source.core import duck, types
from sql_source.core.audit import Coverage, ProblemKind
from sql_source.core.change_set import KeyLookUp, Mode, Plan
from sql_source.core.chunk import AUDITED, ORIGIN, POSITION
from sql_source.core.duck import names, quote
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations.store import RowSet
from sql_source.staging import groups, rekeyed, versions
from sql_source.staging.copy import Copy
from sql_source.staging.deletes import Departures, find_departures, is_mass_delete
from sql_source.staging.ingest import Staged
from sql_source.staging.quarantine import Quarantine, may_hold_old_versions, not_superseded
from sql_source.staging.safeguards import Safeguards, drop_audited_versions, keep_later_versions
from sql_source.staging.schema_change import SchemaChange, evolve_schema
from sql_source.staging.unfit import UnfitValues
from sql_source.workspace import large_values, sets
from sql_source.workspace.stage import Stage


@dataclass(frozen=True)
class Diff:
    """What a load changes: rows to write, rows to delete, the schema, the quarantine and the unfit values."""

    copy: Copy
    plan: Plan
    stage: Stage  # the rows to write. A check may yet take some out
    schema_change: SchemaChange
    quarantine: Quarantine
    unfit: UnfitValues
    warnings: list[str]
    delete_key: tuple[str, ...]  # the table's key. A repair of an append writes by another, in `plan`
    may_repeat_keys: bool  # the table may have several rows for one key
    safeguards: Safeguards
    doubtful_keys: str | None  # a row of theirs that has no cursor may be an old version
    departures: Departures = field(default_factory=Departures)
    rows_that_differ: int = 0  # in an append, which leaves them as they are
    masked_values: RowSet | None = None  # the keys and the masked columns of all the rows that were read
    deletes: RowSet | None = None  # keys; or with no key, one row for each that is to go
    rows_deleted: int = 0
    digested: tuple[Column, ...] = ()  # columns in which the stage and the existing rows have digests

    @property
    def schema(self) -> TableSchema:
        """Of the rows as the source has them now."""
        return TableSchema(self.copy.name, self.stage.user_columns, self.plan.key)

    @property
    def compared(self) -> list[Column]:
        """The stage's columns, with the types in which their values are compared."""
        return [replace(c, type="VARCHAR") if c in self.digested else c for c in self.stage.user_columns]

    def existing(self, matching: Sequence[str] = (), read: Collection[str] | None = None) -> str:
        """The table's rows before the load: at least those that match a staged one in these columns."""
        staged = RowSet(self.stage.name, matching)
        columns, validity = self.stage.user_columns, self.plan.validity
        if self.digested:
            parts = self.copy.parts(columns, validity, staged, self.stage.large.rows_at_once)
            return self.stage.digests(parts, self.digested)
        return self.copy.rows(columns, validity, staged, read)

    def untouched(self, read: Collection[str] | None = None) -> str:
        """The rows that stay. If a check takes a row out of the stage, its older version is back in here."""
        if read is not None:
            read = {*read, *self.plan.key, *(self.deletes.columns if self.deletes else ())}
        rows = self.not_deleted(self.existing(read=read))
        return sets.without(rows, self.stage.name, self.plan.key) if self.plan.merges else rows

    def after_commit(self, read: Collection[str] | None = None) -> str:
        """The table's current rows as they will be."""
        rows = sets.only(self.stage.name, self.schema.names)
        return rows if self.copy.is_replaced else sets.together(rows, self.untouched(read))

    def not_deleted(self, rows: str) -> str:
        if not self.deletes:
            return rows
        if self.plan.key:
            return sets.without(rows, self.deletes.relation, self.deletes.columns)
        return sets.surplus(rows, self.deletes.relation, self.stage.user_columns, self.stage.user_columns)


def compare(staged: Staged, copy: Copy, safeguards: Safeguards, look_up: KeyLookUp | None) -> Diff:
    """Narrow the stage to the rows that change the table, and find the table's rows that are to go."""
    diff = _newest_versions(staged, copy, safeguards)
    if not copy.is_replaced:
        diff = _with_departures(diff, staged)
        diff = _replacing_groups(diff, staged)
        diff = _with_masked_values(diff, staged)
        _hold_back(diff, staged)
    diff = _deleting_marked_rows(diff)
    is_held = _is_held(diff, staged)
    _note_unfit_values(diff, staged, is_held)
    diff = _as_repair_of_append(diff)
    diff = _settle_quarantine(diff)
    diff.unfit.reject_unfit_keys(diff.quarantine)
    diff = _without_loaded_rows(diff, staged)
    _tidy(diff)
    diff = _with_old_spellings(diff, staged, look_up)
    diff.unfit.settle(diff.deletes, is_held=is_held)
    return diff


def _newest_versions(staged: Staged, copy: Copy, safeguards: Safeguards) -> Diff:
    """A first diff: every staged row, except those that a later one with the same key replaces."""
    stage, plan = staged.upserts, staged.plan
    change = evolve_schema(staged, copy)
    groups.keep_one_read(staged)
    is_in_parts = stage.has(AUDITED) and staged.audit.coverage is not Coverage.ROWS
    if staged.rows_audited and plan.has_versions and staged.audit.hold is ProblemKind.AUDIT_CANCELLED:
        stage.keep(stage.found_by_cursor)  # the read may have stopped before a key's newest version
    doubtful_keys = versions.doubtful_keys(staged)
    warnings = change.warnings + versions.keep_newest(stage, plan, may_be_read_twice=is_in_parts)
    return Diff(
        copy=copy,
        plan=plan,
        stage=stage,
        schema_change=change,
        quarantine=Quarantine(staged, copy),
        unfit=UnfitValues(staged, copy, is_newly_masked=safeguards.is_newly_masked),
        warnings=warnings,
        delete_key=plan.key,
        may_repeat_keys=plan.merges and _may_repeat_keys(staged, copy, safeguards),
        safeguards=safeguards,
        doubtful_keys=doubtful_keys,
    )


def _may_repeat_keys(staged: Staged, copy: Copy, safeguards: Safeguards) -> bool:
    """A merge on this key leaves one row for each. Only a whole comparison looks for rows added by hand."""
    stage, plan = staged.upserts, staged.plan
    if copy.state.merged_on != list(plan.key):
        return True
    is_whole = plan.mode is Mode.RESYNC or staged.audit.coverage is Coverage.ROWS
    if not (is_whole and copy.kept_columns) or safeguards.delete_hold:
        return False
    keys = copy.rows(stage.user_columns, plan.validity, read=plan.key)
    return bool(duck.count(stage.db, sets.repeated(keys, plan.key)))


def _with_departures(diff: Diff, staged: Staged) -> Diff:
    """With the rows that have left the source, and those whose key is now spelled in another type."""
    last, shape, respelled = diff.copy.state.shape, diff.schema_change.shape, None
    if not diff.plan.mode.mends:
        rekeyed.refuse_other_mask(staged, shape, diff.existing, diff.quarantine)
    if last and diff.plan.merges:
        respelled = rekeyed.retyped_keys(staged, last, shape, diff.existing, diff.quarantine)
    departures = find_departures(staged, diff.copy, diff.quarantine, diff.safeguards, respelled)
    diff = replace(diff, departures=departures)
    if departures.are_deleted:
        diff = replace(diff, deletes=departures.rows, rows_deleted=departures.count)
    return _deleting(diff, respelled)


def _replacing_groups(diff: Diff, staged: Staged) -> Diff:
    """Delete the rows that have the merge key of a row that was read, and are not among the staged ones."""
    stage, plan, columns = diff.stage, diff.plan, diff.stage.user_columns
    if not plan.merge_key or plan.mode.mends:
        return diff
    if is_mass_delete(staged, diff.copy, lost := groups.rows_lost(staged, diff.copy)):
        diff = replace(diff, departures=Departures(count=lost, hold=ProblemKind.MASS_DELETE))
    is_held = _is_held(diff, staged)
    if is_held:
        groups.leave_to_cursor(staged)
    read = RowSet(groups.those_read(staged, with_emptied=not is_held), plan.merge_key)
    diff.quarantine.keep_only(stage.name, read)
    old = sets.among(diff.copy.rows(columns, plan.validity, read), read.relation, read.columns)
    if not plan.key:
        table, count = stage.table(sets.surplus(old, stage.name, columns, columns))
        return replace(diff, deletes=RowSet(table, diff.schema.names), rows_deleted=count) if count else diff
    diff = _deleting(diff, sets.without(old, stage.name, plan.key))
    groups.drop_old_versions(staged, diff.copy)
    if not (left := diff.departures.rows) or diff.departures.are_deleted:
        return diff
    table, count = stage.table(diff.not_deleted(left.relation))  # only the rows of a lost group are kept
    return replace(diff, departures=replace(diff.departures, rows=RowSet(table, plan.key), count=count))


def _is_held(diff: Diff, staged: Staged) -> bool:
    """Whether the load must leave some of what it has found."""
    return bool(diff.safeguards.removed or staged.audit.hold or diff.departures.hold)


def _drop_superseded(diff: Diff) -> None:
    versions.drop_superseded(diff.stage, diff.plan, diff.doubtful_keys, lambda: diff.existing(diff.plan.key))


def _deleting_marked_rows(diff: Diff) -> Diff:
    """A row that is marked as deleted is not loaded, and takes the table's row of its key with it."""
    stage, plan, marker = diff.stage, diff.plan, diff.plan.delete_marker
    if not (marker and stage.rows):
        return diff
    # MySQL and SQLite keep a flag as 0 or 1, and 0 must not delete every row.
    is_flag = diff.schema.column(marker).type in ("BOOLEAN", *types.INTEGERS)
    is_marked = f"{quote(marker)}::BOOLEAN IS TRUE" if is_flag else f"{quote(marker)} IS NOT NULL"
    if plan.key and not diff.copy.is_replaced:
        _drop_superseded(diff)
        marked, count = stage.table(sets.only(f"(FROM {stage.name} WHERE {is_marked})", plan.key))
        if count:
            diff.quarantine.clear_keys(marked)
            diff = _deleting(diff, sets.among(diff.existing(plan.key), marked, plan.key))
    stage.keep(f"(FROM {stage.name} WHERE NOT ({is_marked}))")
    return diff


def _with_old_spellings(diff: Diff, staged: Staged, look_up: KeyLookUp | None) -> Diff:
    """With the loaded keys deleted that the source counts as equal to a staged one, as 'a' to 'A'."""
    keeps_rows = diff.safeguards.on_delete == "keep" or diff.departures.hold
    # Where every key was compared, an old spelling has gone as a delete.
    has_all_deletes = staged.audit.coverage in (Coverage.KEYS, Coverage.ROWS) and not keeps_rows
    is_settled = diff.copy.is_replaced or has_all_deletes or diff.plan.deletes_absent_rows
    if is_settled or not (look_up and diff.stage.rows):
        return diff
    shape = diff.schema_change.shape
    return _deleting(diff, rekeyed.old_spellings(staged, shape, diff.existing, diff.quarantine, look_up))


def _deleting(diff: Diff, keys: str | None) -> Diff:
    """With these keys among the deletes too."""
    if keys is None:
        return diff
    key = diff.plan.key
    new = sets.only(diff.not_deleted(keys), key)
    table, count = diff.stage.table(
        sets.together(new, *([sets.only(diff.deletes.relation, key)] if diff.deletes else []))
    )
    return replace(diff, deletes=RowSet(table, key), rows_deleted=count) if count else diff


def _with_masked_values(diff: Diff, staged: Staged) -> Diff:
    """Keep the masked values of the rows that were read, to tell later which loaded rows predate a mask."""
    is_whole = staged.audit.coverage is Coverage.ROWS or diff.plan.mode.is_whole
    if not (diff.safeguards.masked_columns and (is_whole or diff.safeguards.is_newly_masked)):
        return diff
    wanted = {*diff.plan.key, *diff.safeguards.masked_columns}
    columns = [name for name in diff.schema.names if name in wanted] or diff.schema.names[:1]
    return replace(
        diff, masked_values=RowSet(diff.stage.table(sets.only(diff.stage.name, columns))[0], columns)
    )


def _hold_back(diff: Diff, staged: Staged) -> None:
    """Drop the staged rows that would unmask or revert old ones, or that differ only by chance."""
    stage, plan, hold = diff.stage, diff.plan, staged.audit.hold
    if not stage.rows:
        return

    def places() -> list[str]:
        return [rows for rows in (diff.existing(plan.key), diff.quarantine.entries()) if rows]

    if diff.safeguards.removed and staged.rows_audited:
        stage.keep(stage.found_by_cursor)
    if plan.merges and (diff.safeguards.removed or hold is ProblemKind.SOURCE_BEHIND):
        keep_later_versions(stage, plan, places())
    if plan.key and hold is ProblemKind.UNREPEATABLE_MAP:
        drop_audited_versions(stage, plan, places())


def _note_unfit_values(diff: Diff, staged: Staged, is_held: bool) -> None:
    plan = diff.plan
    # A slice may have ended the last unfit value, and left its row in quarantine for a repair.
    if (diff.unfit.is_needed or plan.mode is Mode.RESYNC) and not diff.copy.is_replaced:
        if plan.merges:  # an old version says nothing of the values that its row has now
            _drop_superseded(diff)
        if plan.key and not is_held:
            diff.quarantine.clear_mended_keys(staged)
    diff.unfit.note_rows_read()


@contextmanager
def _by_digests(diff: Diff) -> Iterator[Diff]:
    """Compare large values by their digests, unless rows are looked up or deleted by those values."""
    stage, plan = diff.stage, diff.plan
    large = tuple(c for c in stage.user_columns if c.name in stage.large.columns - set(plan.key_and_cursor))
    if large and (plan.key or not diff.deletes) and large_values.can_slice(stage.columns):
        with stage.as_digests(large):
            yield replace(diff, digested=large)
    else:
        yield diff


def _as_repair_of_append(diff: Diff) -> Diff:
    """An appended table keeps a key's versions. So a repair writes over only one with the same cursor."""
    plan = diff.plan
    if plan.mode is not Mode.RESYNC or plan.disposition != "append":
        return diff
    if plan.has_unique_key and plan.cursor:
        return replace(diff, plan=replace(plan, disposition="merge", key=plan.key_and_cursor))
    return replace(diff, plan=replace(plan, cursor=None))


def _settle_quarantine(diff: Diff) -> Diff:
    """A replay takes its rows out of the quarantine. Any other load skips those that wait there unchanged."""
    if diff.plan.mode is Mode.REPLAY:
        diff.quarantine.release()
        if may_hold_old_versions(diff.plan, diff.copy):
            diff.stage.keep(not_superseded(diff.stage.name, diff.stage, diff.plan, diff.copy))
        return replace(diff, warnings=[])  # the source was not looked at, so nothing is known of its changes
    diff.quarantine.clear_old_versions(diff.plan, diff.copy)
    if diff.stage.rows:
        diff.quarantine.drop_waiting_rows(diff.plan, _steady_columns(diff), diff.doubtful_keys)
    return diff


def _without_loaded_rows(diff: Diff, staged: Staged) -> Diff:
    stage, plan = diff.stage, diff.plan
    if not stage.rows or not plan.matches_rows or diff.copy.is_replaced:
        return diff
    with _by_digests(diff) as compared:
        if plan.disposition == "append" and stage.has(AUDITED) and not (plan.mode.mends or plan.merge_key):
            return replace(diff, rows_that_differ=_drop_audited_appends(compared, staged))
        _drop_unchanged_rows(compared)
    return diff


def _tidy(diff: Diff) -> None:
    """Put the rows back in the source's order, and drop the columns that only the comparison needed."""
    if diff.stage.has(POSITION) and not diff.copy.is_replaced:
        diff.stage.sort([(POSITION.name, False)])
    diff.stage.drop_columns(POSITION, ORIGIN)


def _drop_audited_appends(diff: Diff, staged: Staged) -> int:
    """Drop the rows that an audited append has already. Returns how many of those have other values now.

    Unless a unique key and a cursor identify a row, the audit adds only as many rows as the source has more
    for a key and cursor. By their values, its changed rows would look new.
    """
    stage, plan, steady = diff.stage, diff.plan, _steady_columns(diff)
    near = diff.existing([name for name in plan.key_and_cursor if name in diff.schema_change.shape.steady])
    # Of a column that came later or changed its type, only this is sure to compare: whether it has a value.
    others = [Column(column.name, "BOOLEAN") for column in diff.compared if column not in steady]
    flags, compared = [f"{quote(c.name)} ISNULL AS {quote(c.name)}" for c in others], [*steady, *others]

    def comparable(rows: str) -> str:
        return f"(SELECT * REPLACE ({', '.join(flags)}) FROM {rows})" if flags else rows

    if plan.has_unique_key and plan.key and plan.cursor:
        known = sets.among(stage.name, near, plan.key_and_cursor)
        differing = duck.count(stage.db, sets.unlike(comparable(known), comparable(near), compared))
        _drop_unchanged_rows(diff)
    elif staged.rows_audited and plan.key_and_cursor:
        loaded, audited = stage.table(near)[0], stage.found_by_audit
        identity = [column for column in stage.user_columns if column.name in plan.key_and_cursor]
        unmatched = duck.count(
            stage.db, sets.surplus(comparable(audited), comparable(loaded), compared, compared)
        )
        missing, count = stage.table(sets.surplus(audited, loaded, identity, steady))
        stage.keep(stage.found_by_cursor)
        _drop_unchanged_rows(diff)
        stage.keep(sets.together(stage.name, missing))
        differing = max(unmatched - count, 0)
    else:
        differing = 0
        _drop_unchanged_rows(diff)
    return 0 if diff.safeguards.removed or staged.audit.hold else differing


def _steady_columns(diff: Diff) -> list[Column]:
    """The columns by which a row with no key is recognised."""
    columns = diff.compared
    return [column for column in columns if column.name in diff.schema_change.shape.steady] or columns


def _drop_unchanged_rows(diff: Diff) -> None:
    """Drop the staged rows that the table has already."""
    if diff.plan.merges:
        _drop_unchanged_merges(diff)
    else:
        _drop_unchanged_appends(diff)


def _drop_unchanged_merges(diff: Diff) -> None:
    stage, plan = diff.stage, diff.plan
    _drop_superseded(diff)
    if diff.may_repeat_keys:  # a key with several rows must be written again, to leave one
        is_alone = f"count(*) OVER (PARTITION BY {names(plan.key)}) = 1"
        loaded = f"(FROM {diff.existing(plan.key)} QUALIFY {is_alone})"
    else:  # only rows with a staged key and cursor can be copies, and the destination finds those quickly
        loaded = diff.not_deleted(diff.existing(plan.key_and_cursor))
    stage.keep(sets.unlike(stage.name, loaded, diff.compared))


def _drop_unchanged_appends(diff: Diff) -> None:
    stage, plan, columns = diff.stage, diff.plan, diff.compared
    lookup = [name for name in plan.key_and_cursor if name in diff.schema_change.shape.steady]
    near = diff.not_deleted(diff.existing(lookup))
    if not (plan.key and plan.cursor):
        stage.keep(sets.surplus(stage.name, stage.table(near)[0], _steady_columns(diff), columns))
        return
    if plan.has_unique_key:
        stage.keep(sets.without(stage.name, near, plan.key_and_cursor))
    else:
        identity = [column for column in columns if column.name in plan.key_and_cursor]
        stage.keep(sets.surplus(stage.name, stage.table(near)[0], identity, columns))
    if plan.cursor not in lookup:  # older rows came without this cursor
        older = f"(FROM {diff.existing(plan.key)} WHERE {quote(plan.cursor)} IS NULL)"
        stage.keep(sets.unlike(stage.name, older, _steady_columns(diff)))

"""The one path from a source to a table. Loads, backfills, repairs, replays and packages all take it."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sql_source.core.audit import Coverage, ProblemKind
from sql_source.core.change_set import ChangeSet, Mode
from sql_source.core.duck import literal, quote
from sql_source.core.info import count
from sql_source.destinations import journal
from sql_source.destinations.state import TableState
from sql_source.destinations.store import RowSet, Write
from sql_source.pipelines import guards, health, take_over
from sql_source.pipelines.condition import with_condition
from sql_source.pipelines.context import TableLoad
from sql_source.pipelines.problems import on_delete_of, safeguards_for, standing_problems
from sql_source.pipelines.validation import Checked, check_changes
from sql_source.sources.column_names import ColumnNames
from sql_source.sources.source import TableSource
from sql_source.staging import load_columns, stored_types
from sql_source.staging.copy import Copy
from sql_source.staging.deletes import ARCHIVE_SUFFIX
from sql_source.staging.diff import Diff, compare
from sql_source.staging.ingest import Ingestion, Staged, ingest
from sql_source.staging.writes import writes_for


@dataclass(frozen=True)
class Commit:
    """One table's part of a transaction."""

    diff: Diff
    writes: list[Write]
    state: TableState
    acknowledge: Callable[[], None]  # tells the source, afterwards, that its position is committed

    @property
    def is_in_dlt_loads(self) -> bool:
        """Whether `_dlt_loads` must list the run. As in dlt, it lists none that changed no row."""
        return bool(
            (self.state.load_columns or self.state.adoption)
            and (self.diff.stage.rows or self.diff.rows_deleted)
        )


def load_table(load: TableLoad, source: TableSource, commit: Callable[[Commit], None]) -> None:
    """Bring one table up to date with its source. If a step raises, the table stays as it was."""
    guards.refuse_other_origin(load)
    take_over.refuse_layout(load)
    # 1. Find what has changed since the last commit: by the cursor, and by the audit.
    changes = source.changes(load.scan_options)
    copy = _copy_to_load(load, changes)
    # 2. Read and map those rows, a chunk at a time, into a stage in DuckDB.
    staged = _stage(load, changes, copy)
    # 3. Keep the rows that differ from the table's, and find those to delete.
    diff = compare(staged, copy, safeguards_for(load, staged, copy), changes.look_up)
    take_over.refuse_rows(load, staged, diff)
    # 4. Run the checks. Bad rows move from the stage to the quarantine, or fail the load.
    checked = check_changes(load, staged, diff)
    # 5. Commit the rows with the position that they reach, and then acknowledge it.
    state = with_condition(load, diff, _next_state(load, changes, staged, diff, checked))
    _summarize(load, changes, staged, diff, checked, state)
    writes = writes_for(diff, load.run.info) + _forgetting_old_values(load, diff)
    writes = [replace(write, erases=_erases(load, diff, state)) for write in writes]
    commit(Commit(diff, writes, state, changes.acknowledge))


def _copy_to_load(load: TableLoad, changes: ChangeSet) -> Copy:
    plan, info, state = changes.plan, load.info, load.state
    cursor = load.resource.hints.incremental
    info.cursor = plan.cursor or (cursor.cursor_path if cursor else None)
    info.disposition = (plan.mode.mends and state.disposition) or plan.disposition
    if plan.merge_key and not plan.key:
        info.disposition = "merge"
    guards.refuse_loss(load, plan)
    # While no row has come through the maps, the table's columns are only a guess.
    is_placeholder = state.is_ours and state.shape is None and load.is_empty
    schema = None if is_placeholder else load.existing
    is_replaced = plan.disposition == "replace" or load.run.options.refresh or schema is None
    requested = [column.name for column in load_columns.ON_REQUEST if load.run.adds_load_columns]
    row_hashes = load.dlt_table.row_hashes if load.dlt_table else []
    filled = load_columns.named({*load.load_columns, *requested, *row_hashes})
    return Copy(load.run.store, load.run.info.pipeline_name, load.name, schema, state, is_replaced, filled)


def _stage(load: TableLoad, changes: ChangeSet, copy: Copy) -> Staged:
    run, resource, plan = load.run, load.resource, changes.plan
    names = ColumnNames(load.naming, load.state.names, [*plan.validity, *load.load_columns])
    names.follow_letter_case(_plain_columns(load), changes.schema.names)
    names.learn(changes.schema.names)
    guards.refuse_names(load, () if plan.is_mapped else names.given.values())
    job = Ingestion(names, resource.suite, resource.hooks, run.info.load_id, load.note_chunk, load.cleanup)
    staged = ingest(changes, copy, job)
    take_over.refuse_local_times(load, staged)
    stored_types.conform(staged, copy)
    has_no_rows = load.info.rows_read == load.info.rows_filtered
    if plan.disposition == "replace" and copy.schema and has_no_rows and not load.is_empty:
        lacking = "no rows that pass the filters" if load.info.rows_filtered else "no rows"
        load.info.warnings.append(f"The source has {lacking}, so the table is now empty.")
    return staged


def _plain_columns(load: TableLoad) -> list[str]:
    """The source's names for the columns that were last loaded as they are, and are not excluded now.

    A map may miss a masked column under another spelling, and clear values must not take its place.
    """
    if not (shape := load.state.shape):
        return []
    plain = shape.columns.keys() & set(shape.from_source) - set(shape.altered or ())
    excluded = load.resource.hints.excluded_columns or ()
    return [name for name in load.state.in_source_names(plain) if name not in excluded]


def _summarize(
    load: TableLoad, changes: ChangeSet, staged: Staged, diff: Diff, checked: Checked, state: TableState
) -> None:
    """An audited row counts as read only if it differed, so that an idle run shows as one."""
    info, departures = load.info, diff.departures
    info.rows_loaded, info.rows_quarantined = diff.stage.rows, diff.quarantine.added
    info.rows_filtered += changes.rows_excluded
    accounted = info.rows_filtered + info.rows_loaded + info.rows_quarantined
    info.rows_read = max(info.rows_read + changes.rows_excluded + checked.rows_found_by_audit, accounted)
    info.rows_held = info.rows_read - accounted
    info.rows_deleted, info.rows_kept, info.unfit_values = (
        diff.rows_deleted,
        state.rows_kept,
        diff.unfit.count,
    )
    if diff.plan.mode is Mode.INCREMENT and info.cursor and changes.audit:
        info.rows_audited = staged.rows_audited
        info.rows_found_by_audit = checked.rows_found_by_audit + departures.count * departures.are_deleted
    info.notes += [*changes.notes, *take_over.notes(load, diff), *_notes(load, diff, checked)]
    info.warnings += take_over.warnings(load, diff)
    _add_standing_problems(load, state)


def _add_standing_problems(load: TableLoad, state: TableState) -> None:
    """Repeat in the summary what health says, unless this load's own results say it already."""
    info = load.info
    warned = {result.name for result in info.validation.results if result.action == "warn"}
    info.broken_checks = state.condition.broken_checks
    for alert in health.of_state(load.run.info.pipeline_name, load.name, state).alerts:
        sentence = f"{alert.summary} {alert.next_step}"
        if alert.kind == "quarantine":  # --strict is about the rows that this run has quarantined
            info.notes += [sentence] if alert.rows > info.rows_quarantined else []
        elif alert.check not in warned:
            info.warnings.append(sentence)


def _notes(load: TableLoad, diff: Diff, checked: Checked) -> Iterator[str]:
    if load.run.has_loaded_before and not (load.saved.version or load.dlt_table):
        yield "The table is new."
    for column in load_columns.ON_REQUEST if load.run.adds_load_columns else ():
        if column not in diff.schema_change.load_columns and diff.stage.rows:
            yield f"{column.name} is the source's own column, so it does not say when a row was loaded here."
    if diff.unfit.count and diff.plan.is_mapped:
        yield "The text of an unfit value is withheld from _sql_source_unfit, as a map might mask it."
    if found := checked.rows_found_by_audit:
        yield f"The audit found {count(found, 'row')} that the cursor did not see."
    if diff.departures.are_deleted:
        fate = f"moved to {load.name}{ARCHIVE_SUFFIX}" if diff.departures.are_archived else "deleted"
        fate = "closed" if diff.plan.disposition == "scd2" else fate
        yield f"{count(diff.departures.count, 'row')} left the source: {fate}."
    elif load.info.rows_kept and not diff.departures.hold:
        yield f"{count(load.info.rows_kept, 'row')} that the source lacks: kept."


def _forgetting_old_values(load: TableLoad, diff: Diff) -> list[Write]:
    """After a new mask, or a refresh that may follow one, old records lose the values that they quote."""
    store, writes = load.run.store, []
    for ours, quoting in journal.QUOTING_COLUMNS.items() if forgets_old_values(load, diff) else ():
        if table := store.tables().get(ours):
            blanked = ", ".join(f"NULL::{table.column(name).type} AS {quote(name)}" for name in quoting)
            its = f"table_name = {literal(load.name)}"
            rows, found = diff.stage.table(
                f"(SELECT * REPLACE ({blanked}) FROM {store.relation(ours)} WHERE {its})"
            )
            writes += [Write(table, RowSet(rows, table.names), RowSet(rows, ["table_name"]))] if found else []
    return writes


def forgets_old_values(load: TableLoad, diff: Diff) -> bool:
    return load.run.options.refresh or diff.safeguards.is_newly_masked


def _erases(load: TableLoad, diff: Diff, state: TableState) -> bool:
    """Whether this load removes values from before a mask: it brings the mask, or ends their problem."""
    remain = any(problem.kind is ProblemKind.UNMASKED_ROWS for problem in state.problems)
    return forgets_old_values(load, diff) or (bool(diff.safeguards.masked_columns) and not remain)


def _next_state(
    load: TableLoad, changes: ChangeSet, staged: Staged, diff: Diff, checked: Checked
) -> TableState:
    plan, last, shape = diff.plan, load.state, diff.schema_change.shape
    state = replace(
        last,
        version=last.version + 1,
        names=staged.names,
        checks=checked.memory,
        is_emptied=_empties(diff),
        problems=standing_problems(load, staged, diff),
        load_columns=[column.name for column in diff.schema_change.load_columns],
    )
    if plan.mode is Mode.REPLAY:  # if the table was emptied by hand, its position is lost still
        return replace(state, position=load.scan_options.position)
    has_every_key = plan.mode.is_whole or staged.audit.coverage in (Coverage.KEYS, Coverage.ROWS)
    kept = 0 if diff.departures.are_deleted else diff.departures.count
    state = replace(
        state,
        counts_unfit=True,
        shape=None if staged.is_guess else shape,
        position=changes.position(staged.marks) if changes.audit or not plan.mode.mends else last.position,
        rows_kept=kept if has_every_key else max(kept, last.rows_kept),
        compared_at=_compared_at(changes, staged, diff) or last.compared_at,
    )
    if plan.mode is Mode.RESYNC:
        return replace(state, read_at=changes.read_at)
    is_backfill = plan.mode is Mode.BACKFILL
    return replace(
        state,
        origin=load.resource.source.origin,
        is_ours=last.is_ours or diff.copy.is_replaced,
        is_named_by_hand=bool(load.resource.hints.table_name),
        disposition=plan.disposition,
        key=list(plan.key),
        cursor=None if plan.cursor in (shape.altered or ()) else plan.cursor,
        direction=plan.direction,
        validity=list(plan.validity),
        on_delete=None if plan.disposition == "replace" else on_delete_of(load, staged, diff.copy),
        read_at=load.saved.read_at if is_backfill else changes.read_at,
        log_retention=staged.audit.log_retention,
        step_names=(is_backfill and last.step_names) or load.resource.step_names,
    )


def _compared_at(changes: ChangeSet, staged: Staged, diff: Diff) -> dt.datetime | None:
    """When every row was compared with the source, if this load has completed that."""
    if diff.safeguards.removed or staged.audit.hold:
        return None
    is_whole = diff.plan.mode is Mode.RESYNC or (
        diff.plan.mode is Mode.FULL and diff.plan.disposition != "append"
    )
    return changes.read_at if is_whole else staged.audit.compared_at


def _empties(diff: Diff) -> bool:
    """Whether deletes leave the table empty."""
    copy = diff.copy
    if diff.stage.rows or copy.is_replaced:
        return False
    if diff.rows_deleted:
        return copy.store.count(diff.stage.db, copy.name) == diff.rows_deleted
    return copy.state.is_emptied

"""Carry a table's condition from one load to the next, at a cost that follows the changes."""

from __future__ import annotations

import datetime as dt
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from sql_source.checks import Check, Lookups, NewRows, Target, columns_read, count_unexpected, within
from sql_source.core.change_set import Mode
from sql_source.core.chunk import Count
from sql_source.core.condition import Breach, Condition, Waiting
from sql_source.core.health import Event
from sql_source.core.results import CheckResult
from sql_source.destinations.state import TableState
from sql_source.pipelines import routine
from sql_source.pipelines.context import TableLoad
from sql_source.staging.diff import Diff
from sql_source.workspace import sets

_CHANGES_KEPT = 20


def with_condition(load: TableLoad, diff: Diff, state: TableState) -> TableState:
    """The state that a load will commit, with the condition in which it leaves the table."""
    last, now, load_id = load.saved.condition, dt.datetime.now(dt.timezone.utc), load.run.info.load_id
    if diff.copy.is_replaced or diff.rows_deleted:
        last = replace(last, changed_by=load_id, shrunk_by=load_id)
    elif diff.stage.rows:
        last = replace(last, changed_by=load_id)
    counted, breaches = _breaches(load, diff, replace(state, condition=last), now)
    rows, reasons = diff.quarantine.totals(last.waiting)
    events = [] if diff.plan.mode is Mode.REPLAY else diff.schema_change.events
    changes = [replace(each, load_id=load_id) for each in events]
    condition = replace(
        last,
        is_catalogued=last.is_catalogued or load.resource.source.is_catalogued,
        has_rows=_has_rows(load, diff, state),
        counted=counted,
        breaches=breaches,
        waiting=Waiting(last.waiting.since if last.waiting else now, rows, reasons) if rows else None,
        created=last.created if load.saved.version or load.dlt_table else Event("new_table", now, load_id),
        changes=(*last.changes, *changes)[-max(_CHANGES_KEPT, len(changes)) :],
    )
    if not (diff.plan.mode.mends or diff.plan.mode is Mode.BACKFILL):
        condition = replace(condition, loaded_at=now, routine=routine.after_load(last, load.run.script, now))
    elif not last.loaded_at:  # an earlier release loaded it
        condition = replace(condition, loaded_at=load.saved.read_at)
    if _has_problems(load.saved, last) and not _has_problems(state, condition):
        condition = replace(condition, mended_at=now)
    return replace(state, condition=condition)


def _has_rows(load: TableLoad, diff: Diff, state: TableState) -> bool:
    """Whether the table ought to have rows. A backfill or a replay does not refill one emptied by hand."""
    if diff.stage.rows or diff.copy.is_replaced or state.is_emptied:
        return bool(diff.stage.rows)
    is_partial = diff.plan.mode in (Mode.BACKFILL, Mode.REPLAY)
    return (is_partial and load.saved.condition.has_rows) or not load.is_empty


def _has_problems(state: TableState, condition: Condition) -> bool:
    return bool(state.problems or condition.waiting or condition.broken_checks)


def _breaches(
    load: TableLoad, diff: Diff, state: TableState, now: dt.datetime
) -> tuple[tuple[str, ...], dict[str, Breach]]:
    """The checksums of the row checks whose counts are now known, and what breaks each check."""
    last, results = load.saved.condition.breaches, {each.name: each for each in load.info.validation.results}
    checks = {check.name: check for check in load.resource.suite.checks() if check.name in results}
    row_checks = [
        check
        for check in checks.values()
        if check.among == "none" and check.sees_existing_rows and not results[check.name].error
    ]
    checksums = {check.name: _checksum(check, diff, _losses(load, state, check)) for check in row_checks}
    counts, breaches = _count_rows(load, diff, row_checks, checksums, results), {}
    for name, result in results.items():
        since = (name in last and last[name].since) or now
        is_of_new_rows = name not in checks or not checks[name].sees_existing_rows  # a hook, or scope="load"
        if name in counts:
            judged, unexpected = counts[name].judged, counts[name].unexpected
            is_tolerated = within(checks[name].mostly, max(judged, unexpected), unexpected)
            if unexpected:
                breaches[name] = Breach(None if is_tolerated else since, unexpected, judged)
        elif result.action == "warn":
            breaches[name] = Breach(
                since, result.result.get("unexpected_count") or 0, could_not_run=bool(result.error)
            )
        elif is_of_new_rows and name in last and not (diff.stage.rows or diff.copy.is_replaced):
            breaches[name] = last[name]  # to judge no rows proves nothing
    return tuple(checksum for name, checksum in checksums.items() if name in counts), breaches


def _count_rows(
    load: TableLoad,
    diff: Diff,
    checks: Sequence[Check],
    checksums: dict[str, str],
    results: dict[str, CheckResult],
) -> dict[str, Count]:
    """Each check's unexpected rows in the table as it will be. Most checks need no query at all."""
    last, known = load.saved.condition, set(load.saved.condition.counted)
    has_changed = bool(diff.stage.rows or diff.rows_deleted)
    # The table may have been changed by hand, or its values by a new type.
    is_doubted = diff.plan.mode.is_whole or diff.may_repeat_keys or not load.scan_options.position.data
    counts, to_scan, to_adjust = {}, [], []
    for check in checks:
        before = Breach(None) if diff.copy.is_replaced else last.breaches.get(check.name, Breach(None))
        has_arrivals = bool(diff.stage.rows) and _may_have_let_in(check, results[check.name])
        is_row_by_row = not (check.rule.tables or check.reads.existing_rows or check.reads.anything)
        is_known = checksums[check.name] in known and not check.reads_clock
        if not (diff.copy.is_replaced or is_known):
            to_scan.append(check)
        elif not (before.rows or has_arrivals):
            counts[check.name] = Count()
        elif diff.copy.is_replaced or is_doubted or _other_tables_may_differ(load, check):
            to_scan.append(check)
        elif has_changed and not (is_row_by_row and (before.rows or check.mostly is None)):
            to_scan.append(check)  # its verdict on a row, or its share of the table, depends on the others
        else:
            counts[check.name] = Count(0, before.judged, before.rows)
            to_adjust += [check] if has_changed else []
    arriving = _count(load, diff, to_adjust, lambda read: sets.only(diff.stage.name, diff.schema.names))
    leaving = _count(load, diff, to_adjust, lambda read: _leaving(diff))
    for check in to_adjust:
        old, new, gone = counts.pop(check.name), arriving.get(check.name), leaving.get(check.name)
        if new and gone and (unexpected := old.unexpected + new.unexpected - gone.unexpected) > 0:
            counts[check.name] = Count(0, old.judged + new.judged - gone.judged, unexpected)
        elif new and gone and not (old.unexpected or gone.unexpected):
            counts[check.name] = Count()
        else:  # an edit by hand can put the count out, so only a scan ends a problem
            to_scan.append(check)
    return counts | _count(load, diff, to_scan, diff.after_commit)


def _may_have_let_in(check: Check, result: CheckResult) -> bool:
    """Whether some of the rows to write may be unexpected."""
    if check.mostly is None:
        return result.action == "warn"
    return result.result.get("unexpected_count") != 0


def _other_tables_may_differ(load: TableLoad, check: Check) -> bool:
    run = load.run
    names = {run.naming(name) for name in check.rule.tables} - {load.name}
    others = [run.info.tables.get(name) for name in names]
    return any(not other or other.rows_loaded or other.rows_deleted for other in others)


def _leaving(diff: Diff) -> str:
    """The current rows that this load deletes or overwrites."""
    key, columns = diff.plan.key, diff.stage.user_columns
    parts = [f"(SELECT * FROM {sets.only(diff.stage.name, diff.schema.names)} LIMIT 0)"]
    if diff.plan.merges and diff.stage.rows:
        parts.append(diff.not_deleted(sets.among(diff.existing(key), diff.stage.name, key)))
    if gone := diff.deletes:
        stored = diff.copy.rows(columns, diff.plan.validity, gone)
        parts.append(sets.among(stored, gone.relation, gone.columns) if key else gone.relation)
    return sets.together(*(sets.only(part, diff.schema.names) for part in parts))


def _count(
    load: TableLoad, diff: Diff, checks: Sequence[Check], rows: Callable[[Collection[str]], str]
) -> dict[str, Count]:
    """`rows` gives a relation, given the columns that will be read of it."""
    if not checks:
        return {}

    def other_table(name: str) -> str:
        return load.run.other_table(name, None)

    read = set(diff.plan.key).union(*(columns_read(check, diff.schema, "BASIC") for check in checks))
    target = Target(diff.stage.db, diff.schema, NewRows(rows(read)), lookups=Lookups(other_table))
    if any(diff.schema.name in check.rule.tables for check in checks):
        target = replace(target, new=NewRows(rows(diff.schema.names)))
    return count_unexpected(checks, target)


def _losses(load: TableLoad, state: TableState, check: Check) -> list[str]:
    """For each table that a check refers to, the last load that may have taken a value from it.

    That can break rows which passed before. An update takes no key away, but may any other value.
    """
    run, loads = load.run, []
    for table in check.rule.tables:
        read = set(map(run.naming, check.reads.other_columns.get(table, ())))
        for other in [state] if run.naming(table) == load.name else run.states_of(table):
            reads_only_key = read and read <= set(other.key)
            loads.append(other.condition.shrunk_by if reads_only_key else other.condition.changed_by)
    return loads


def _checksum(check: Check, diff: Diff, losses: list[str]) -> str:
    """It changes with the check, with the types of the columns that the check reads, and with `losses`."""
    named = set(check.expectation.columns)
    types = [c.type for c in diff.stage.user_columns if c.name in named or c.source_name in named]
    return f"{zlib.crc32(ascii((check.fingerprint, types, *losses)).encode()):08x}"

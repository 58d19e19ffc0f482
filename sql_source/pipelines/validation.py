"""Run a table's checks on what a load changes, and move the rows that they reject to the quarantine."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sql_source.checks import (
    Hook,
    LoadContext,
    Lookups,
    Memory,
    NewRows,
    Presentation,
    Rows,
    Suite,
    Target,
    Verdict,
    existing_columns,
    other_columns,
    validate,
)
from sql_source.core import duck
from sql_source.core.chunk import AUDITED, FAILED, UNFIT
from sql_source.core.duck import literal, quote
from sql_source.core.errors import CheckFailed, ConfigError
from sql_source.core.info import count
from sql_source.core.results import CheckResult, Validation
from sql_source.pipelines.context import TableLoad
from sql_source.staging.diff import Diff
from sql_source.staging.ingest import Staged
from sql_source.workspace import sets

# Stands for existing rows that no check needs. One that read them after all would fail, and not see too few.
_NOT_FETCHED = '"the existing rows, which were not fetched"'


@dataclass(frozen=True)
class Checked:
    memory: dict[str, Any]  # what the checks remember, to commit with the load
    rows_found_by_audit: int


def check_changes(load: TableLoad, staged: Staged, diff: Diff) -> Checked:
    """Afterwards the stage holds only the rows to write. Raises `CheckFailed` if a check stops the load."""
    stage, suite, hooks = diff.stage, _suite_for(load, staged), load.resource.hooks
    audited = _set_audited_rows_apart(diff, are_checked=bool(suite.expectations or hooks))
    memory, audit_results = load.state.checks, dict[str, CheckResult]()
    if audited.count and (suite.expectations or hooks):
        verdict = _check_audited_rows(load, diff, suite, audited)
        memory = replace(
            Memory.from_json(memory), hook_states=Memory.from_json(verdict.memory).hook_states
        ).to_json()
        audit_results = {result.name: result for result in verdict.validation.results}
    kept = audited.count - (verdict.rejected if audit_results else 0)

    increment = NewRows(stage.name, stage.rows, has_rowid=stage.is_table, has_unfit=stage.has(UNFIT))
    context = replace(
        _context(load, diff, memory),
        changed=bool(
            stage.rows or audited.count or diff.rows_deleted or diff.warnings or diff.copy.is_replaced
        ),
        evaluation=staged.evaluation,
        rejected=NewRows(staged.rejected.name, staged.rejected.rows) if staged.rejected else None,
    )
    verdict = _validate(
        load, diff, suite, hooks, increment, context, _existing(diff, audited.sql if kept else None)
    )
    results = tuple(
        _combined(result, audit_results.get(result.name)) for result in verdict.validation.results
    )
    load.info.validation = Validation(verdict.validation.suite_name, results)
    load.info.warnings += diff.warnings + verdict.warnings
    failures = [f"\n  {r.description} {r.error or r.finding}" for r in verdict.validation.blocking]
    if failures or staged.evaluation.is_fatal:
        raise CheckFailed(
            f"{count(len(failures) or 1, 'check')} failed, so nothing was loaded.{''.join(failures)}"
        )

    stage.rows += kept - verdict.rejected
    if kept and audited.sql:
        stage.db.execute(f"INSERT INTO {stage.name} FROM {audited.sql}")
    stage.drop_columns(UNFIT)
    return Checked(verdict.memory, audited.count)


def _suite_for(load: TableLoad, staged: Staged) -> Suite:
    suite = load.resource.suite
    if not staged.is_guess:
        return suite
    # No row came through the maps, which might make the columns that some checks name.
    names = {name for column in staged.upserts.columns for name in (column.name, column.source_name)}
    return Suite(suite.name, [check for check in suite.expectations if names >= {*check.columns}])


def _set_audited_rows_apart(diff: Diff, *, are_checked: bool) -> NewRows:
    """Take the rows that only the audit found out of the stage; with no checks, only out of its count."""
    stage, marker, rows = diff.stage, quote(AUDITED.name), NewRows("")
    if stage.rows and stage.has(AUDITED) and not are_checked:
        rows = NewRows("", duck.count(stage.db, stage.found_by_audit))
        stage.rows -= rows.count
    elif stage.rows and stage.has(AUDITED):
        table, found = stage.table(f"(SELECT * EXCLUDE ({marker}) FROM {stage.found_by_audit})")
        rows = NewRows(table, found, has_rowid=True, has_unfit=stage.has(UNFIT))
        if found:
            stage.keep(stage.found_by_cursor)
    stage.drop_columns(AUDITED)
    return rows


def _check_audited_rows(load: TableLoad, diff: Diff, suite: Suite, rows: NewRows) -> Verdict:
    """An old row must not block today's load. So here a row check that would fail it quarantines instead."""
    lenient = [
        replace(
            check.expectation,
            kwargs={name: value for name, value in check.expectation.kwargs.items() if name != "mostly"},
            on_fail="warn" if check.expectation.on_fail == "warn" else "quarantine",
        )
        for check in suite.checks()
        if isinstance(check.rule, Rows)
    ]
    hooks = [
        hook if hook.on_fail == "warn" else replace(hook, on_fail="quarantine")
        for hook in load.resource.hooks
    ]
    context = _context(
        load, diff, Memory(hook_states=Memory.from_json(load.state.checks).hook_states).to_json()
    )

    def existing(read: Collection[str]) -> str:
        return (
            sets.without(diff.after_commit(read), rows.sql, diff.plan.key)
            if diff.plan.merges
            else diff.after_commit(read)
        )

    verdict = _validate(load, diff, Suite(suite.name, lenient), hooks, rows, context, existing)
    if not (blocking := [result.name for result in verdict.validation.blocking]):
        return verdict
    # A hook has refused whole chunks, or a check could not run. No row is known to be good.
    table, refused = diff.stage.table(f"(SELECT *, {literal(blocking)} AS {FAILED.name} FROM {rows.sql})")
    diff.quarantine.add(table, refused)
    results = [
        replace(r, action="quarantine") if r.action == "fail" else r for r in verdict.validation.results
    ]
    return replace(verdict, validation=Validation(suite.name, tuple(results)), rejected=rows.count)


def _context(load: TableLoad, diff: Diff, memory: dict[str, Any]) -> LoadContext:
    return LoadContext(
        quarantine=diff.stage.spare_name(),
        existing=None if diff.copy.is_replaced else _NOT_FETCHED,
        memory=memory,
        replaces=diff.plan.disposition == "replace",
        order=diff.plan.order,
        chunk_size=load.resource.hints.chunk_size,
    )


def _existing(diff: Diff, audited: str | None) -> Callable[[Collection[str]], str]:
    """The rows that stay, as the audit's rows leave them."""

    def existing(read: Collection[str]) -> str:
        rows = diff.untouched(read)
        if not audited:
            return rows
        others = sets.without(rows, audited, diff.plan.key) if diff.plan.merges else rows
        return sets.together(others, sets.only(audited, diff.schema.names))

    return existing


def _validate(
    load: TableLoad,
    diff: Diff,
    suite: Suite,
    hooks: Sequence[Hook],
    rows: NewRows,
    context: LoadContext,
    existing: Callable[[Collection[str]], str],
) -> Verdict:
    def query_source(name: str, query: str) -> pa.Table:
        if name != "source":
            raise ConfigError(f"In a pipeline, a query runs in 'source' or 'destination', not in {name!r}.")
        return load.resource.source.query(query)

    lookups = Lookups(lambda name: load.run.other_table(name, other_columns(suite, name)), query_source)
    target = Target(
        diff.stage.db, diff.schema, rows, context, lookups, Presentation(load.run.store.label(load.name))
    )
    if context.existing and (read := existing_columns(suite, target)) is not None:
        target = replace(target, load=replace(context, existing=existing(read)))
    verdict = validate(suite, target, hooks)
    diff.quarantine.add(context.quarantine, verdict.rejected)
    return verdict


def _combined(result: CheckResult, audited: CheckResult | None) -> CheckResult:
    """A check's result for the increment, with what it found among the audit's rows."""
    if not audited or audited.success or (result.error and audited.error == result.error):
        return result
    finding = f"Among the rows that only the audit found: {audited.finding}"
    if result.action != "none":
        return replace(result, finding=f"{result.finding} {finding}")
    return replace(result, success=False, result=audited.result, finding=finding, action=audited.action)

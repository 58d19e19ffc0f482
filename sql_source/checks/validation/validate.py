"""Validate one table: row checks and hooks, then uniqueness, then the checks of the whole table."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from sql_source.checks.check import Check
from sql_source.checks.rules import Whole, within
from sql_source.checks.rules.table import CANNOT_RUN, ENGINE_FAILURES, Scratch, Table, measure_together
from sql_source.checks.suite import Suite
from sql_source.checks.target import Target
from sql_source.checks.validation import rows
from sql_source.checks.validation.evidence import describe
from sql_source.checks.validation.history import compare_with_history
from sql_source.checks.validation.hooks import Hook, run_hook
from sql_source.checks.validation.memory import Memory, SavedResult
from sql_source.checks.validation.projection import in_groups
from sql_source.checks.validation.quarantine import move_rows, steady_row_numbers
from sql_source.checks.validation.rows import RowTest
from sql_source.core import duck
from sql_source.core.chunk import Count
from sql_source.core.errors import CheckFailed
from sql_source.core.info import count
from sql_source.core.results import CheckResult, Validation, jsonable

_REUSABLE_SIZE = 2000  # characters. A larger result is worked out again, to keep the memory small

# For each check that found unexpected new rows, by name: SQL that is true for those rows.
_FailingRows = dict[str, str]


@dataclass(frozen=True)
class Verdict:
    validation: Validation
    rejected: int  # how many of the new rows were moved to the quarantine
    memory: dict[str, Any]  # JSON to commit with the load, and pass to the next as `LoadContext.memory`
    warnings: list[str]


def validate(suite: Suite, target: Target, hooks: Sequence[Hook] = ()) -> Verdict:
    """Run a suite and hooks, and move the rows that they quarantine. Call it outside any transaction."""
    checks = suite.checks()
    numbers_rows = hooks or suite.quarantines
    steady = steady_row_numbers(target) if numbers_rows and target.load else nullcontext()
    with closing(Scratch(target.db)) as scratch, steady:
        run = _CheckRun(target, scratch)
        if target.is_complete:
            run.run_all(checks, hooks)
        else:
            run.check_rows(target.with_rejected(), [check for check in checks if check.among == "none"])
    in_order = [run.results.pop(check.name) for check in checks if check.name in run.results]
    validation = Validation(suite.name, (*in_order, *run.results.values()))
    warnings = []
    if target.is_complete and target.load:
        run.memory.history = run.earlier.history
        warnings = compare_with_history(target, target.new.count - run.rejected, run.memory.history)
    return Verdict(validation, run.rejected, run.memory.to_json(), warnings)


class _CheckRun:
    """One validation in progress."""

    def __init__(self, target: Target, scratch: Scratch) -> None:
        self.target = target
        self.scratch = scratch
        self.results: dict[str, CheckResult] = {}
        self.earlier = Memory.from_json(target.load.memory if target.load else {})
        self.memory = Memory()  # it starts empty, so what a removed check stored is dropped
        self.with_failing_rows: set[str] = set()  # the checks that found unexpected new rows
        self.rejected = 0

    def run_all(self, checks: list[Check], hooks: Sequence[Hook]) -> None:
        due = [check for check in checks if not self.reuse_result(check)]
        row_checks = [check for check in due if check.among in ("none", "neighbours")]
        failing = self.check_rows(self.target.with_rejected(), row_checks) | self.run_hooks(hooks)
        moved = self.quarantine(failing)
        self.check_uniqueness([check for check in due if check.among == "all"], row_checks, moved)
        for target, group in in_groups(self.target, [check for check in due if check.among is None]):
            self.check_table(target, group)
        if self.target.load and self.target.load.replaces and self.target.new.count == self.rejected:
            for name, result in self.results.items():
                if result.action == "quarantine":
                    finding = f"{result.finding} No row would be left to replace the table with."
                    self.results[name] = replace(result, success=False, action="fail", finding=finding)
        for check in checks:
            self.save_result(check)

    @contextmanager
    def guarded(self, check: Check) -> Iterator[None]:
        """A check that cannot run fails with the reason, and does not hide the others."""
        try:
            yield
        except ENGINE_FAILURES:
            raise
        except CANNOT_RUN as error:
            result = self.results[check.name] = check.could_not_run(error)
            if not self.target.load and check.expectation.kwargs.get("catch_exceptions") is False:
                raise CheckFailed(f"{check.name} could not run: {result.error}") from error

    def evaluated(self, target: Target, check: Check) -> Count | None:
        """The chunk evaluator's count, if it counted exactly the rows that the target has now."""
        if not target.load or self.rejected:
            return None
        evaluation = target.load.evaluation
        if target.is_complete and evaluation.rows != target.new.count:
            return None
        return evaluation.counts.get(check.name)

    def check_rows(self, whole: Target, checks: list[Check]) -> _FailingRows:
        """Record the result of each check. The failing rows are returned in the order of the checks."""
        failing: _FailingRows = {}
        for target, group in in_groups(whole, checks):
            failing |= self.check_group(target, group)
        self.with_failing_rows.update(failing)
        return {check.name: failing[check.name] for check in checks if check.name in failing}

    def check_group(self, target: Target, checks: list[Check]) -> _FailingRows:
        tests, failing = [], {}
        for check in checks:
            with self.guarded(check):
                tests.append(RowTest.of(check, target, self.scratch))
        counts = rows.count(target, [test for test in tests if not self.evaluated(target, test.check)])
        for test in tests:
            with self.guarded(test.check):
                found = self.evaluated(target, test.check) or counts[test.check.name]
                if isinstance(found, Exception):
                    raise found
                self.results[test.check.name] = self.row_result(test, found)
                if found.unexpected > found.old:
                    failing[test.check.name] = test.failing
        return failing

    def row_result(self, test: RowTest, found: Count) -> CheckResult:
        check = test.check
        finding, result = describe(test, found)
        success = within(check.mostly, found.judged, found.unexpected)
        if check.mostly is not None and check.among == "none":
            earlier = None if self.target.existing is None else self.earlier.pools.get(check.name)
            pool = self.memory.pools[check.name] = rows.pooled(earlier, found)
            if not success and self.target.new.count < rows.POOL_ROWS and within(check.mostly, *pool):
                success, finding = True, f"{finding} Together with earlier runs, that is tolerated."
        return check.result(success, finding, result, rows.action_for(check, found, success))

    def run_hooks(self, hooks: Sequence[Hook]) -> _FailingRows:
        failing = {}
        for place, hook in enumerate(hooks):
            namesakes = sum(other.name == hook.name for other in hooks[:place])
            name = f"{hook.name} #{namesakes + 1}" if namesakes else hook.name
            before = self.earlier.hook_states.get(name, {})
            state = copy.deepcopy(before)
            self.results[name], failing[name] = run_hook(hook, name, state, self.target, self.scratch)
            self.memory.hook_states[name] = before if self.results[name].error else state
        return failing

    def quarantine(self, failing: _FailingRows) -> int:
        """Move the failing rows of the checks whose action is to quarantine, and count them."""
        rejecting = [name for name in failing if self.results[name].action == "quarantine"]
        if not rejecting or not self.target.load:
            return 0
        moved = move_rows(self.target, self.scratch, failing, rejecting)
        self.rejected += moved
        return moved

    def check_uniqueness(self, unique: list[Check], row_checks: list[Check], moved: int) -> None:
        """Run the uniqueness checks, and repeat them for as long as rows are rejected.

        Rejecting an update brings its older version back, which may clash in turn. Rejecting a row also
        orphans those that refer to it from the same table.
        """
        self_references = [check for check in row_checks if self.target.schema.name in check.rule.tables]
        checks = unique + self_references if moved else unique
        while checks:
            before = {c.name: self.results[c.name] for c in checks if c.name in self.results}
            failing = self.check_rows(self.target, checks)
            moved = self.quarantine(failing)
            for name, first in before.items():
                self.results[name] = _combined(first, self.results[name], name in failing)
            checks = unique + self_references if moved else []

    def check_table(self, target: Target, checks: list[Check]) -> None:
        ready, wanted = [], []
        for check in checks:
            with self.guarded(check):
                assert isinstance(check.rule, Whole)
                history = list(self.earlier.metrics.get(check.name, ()))
                table = replace(check.table(target, self.scratch), history=history)
                wanted.append((check.name, table.sql, check.rule.measures(table)))
                ready.append((check, table))
        measured = measure_together(self.target.db, wanted)
        for check, table in ready:
            with self.guarded(check):
                self.results[check.name] = self.table_result(check, table, measured[check.name])

    def table_result(self, check: Check, table: Table, values: list[Any] | Exception) -> CheckResult:
        assert isinstance(check.rule, Whole)
        if isinstance(values, Exception):
            raise values
        success, finding, result = check.rule.decide(table, *values)
        if table.history:
            self.memory.metrics[check.name] = table.history
        idle = self.target.existing is not None and self.target.new.count == self.rejected
        if idle and not check.sees_existing_rows and check.expectation.columns and not check.rule.volatile:
            success, finding = True, "There were no new rows to judge."
        if unfit := self.count_unfit(check, table):
            success, finding = False, f"{finding} It leaves out {count(unfit, 'row')} with an unfit value."
        if table.result_format == "BOOLEAN_ONLY":
            result = {}
        return check.result(success, finding, result, "none" if success else check.on_failure)

    def count_unfit(self, check: Check, table: Table) -> int:
        """Count the new rows that an aggregate left out, because a value that it needs was unfit."""
        assert isinstance(check.rule, Whole)
        if not self.target.new.has_unfit or check.rule.volatile or check.reads.schema_only:
            return 0
        is_unfit = f"{table.condition} IS TRUE AND {self.target.is_unfit(check.expectation.columns)}"
        return duck.count(self.target.db, f"{self.target.new.sql} WHERE {is_unfit}")

    def reuse_result(self, check: Check) -> bool:
        """Take the last load's result, if neither the table nor the check has changed."""
        saved = None if self.target.changed else self.earlier.results.get(check.fingerprint)
        if saved:
            self.results[check.name] = check.result(*saved)
            if history := self.earlier.metrics.get(check.name):
                self.memory.metrics[check.name] = history
        return bool(saved)

    def save_result(self, check: Check) -> None:
        """Store a result for `reuse_result`, if it depends on nothing but the table's rows."""
        result, rule = self.results[check.name], check.rule
        if check.among == "none" or rule.tables or not check.sees_existing_rows or not self.target.load:
            return
        # The user's own SQL or Python may read the clock.
        if "row_condition" in check.expectation.kwargs or check.reads.anything:
            return
        # What a result says of new rows is no longer true once they are loaded or moved.
        of_new_rows = check.name in self.with_failing_rows or (self.rejected and check.among == "neighbours")
        if result.error or of_new_rows or (isinstance(rule, Whole) and rule.volatile):
            return
        saved = SavedResult(result.success, result.finding, jsonable(result.result), result.action)
        if len(json.dumps(saved.to_json())) <= _REUSABLE_SIZE:
            self.memory.results[check.fingerprint] = saved


def _combined(first: CheckResult, later: CheckResult, found_more: bool) -> CheckResult:
    """A check that quarantined rows keeps that result, although a later round finds the rest in order."""
    if first.action != "quarantine" or later.action == "fail":
        return later
    note = " Rejecting rows made more of them unexpected, and those were rejected too."
    return replace(first, finding=first.finding.removesuffix(note) + note) if found_more else first

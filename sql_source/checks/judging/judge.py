"""Reach the verdict on one table: row checks and hooks, then uniqueness, then the table as it would stand."""

from __future__ import annotations

import copy
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from sql_source.checks.check import Check
from sql_source.checks.expectations import is_built_in
from sql_source.checks.judging import rows
from sql_source.checks.judging.evidence import describe
from sql_source.checks.judging.groups import in_groups
from sql_source.checks.judging.history import compare_with_history
from sql_source.checks.judging.hooks import Hook, run_hook
from sql_source.checks.judging.quarantine import move_rows, steady_row_numbers
from sql_source.checks.judging.rows import RowTest
from sql_source.checks.rules import Whole, within
from sql_source.checks.rules.table import CANNOT_RUN, NOT_ITS_FAULT, Scratch, Table, measure_together
from sql_source.checks.subject import Count, Subject
from sql_source.checks.suite import Suite
from sql_source.core.errors import CheckFailed
from sql_source.core.results import CheckResult, Validation, jsonable

_REUSABLE_SIZE = 2000  # characters. A larger result is worked out again, to keep the memory small


@dataclass(frozen=True)
class Verdict:
    validation: Validation
    rejected: int  # rows moved from `new` to `rejects`
    memory: dict[str, Any]  # to commit with the load, and hand back next time
    warnings: list[str]


def judge(suite: Suite, subject: Subject, hooks: Sequence[Hook] = ()) -> Verdict:
    """Run a suite and hooks, and move the rows that they quarantine. Call it outside any transaction."""
    checks = suite.checks()
    numbers_rows = hooks or any(each.on_fail == "quarantine" for each in suite.expectations)
    steady = steady_row_numbers(subject) if numbers_rows and not subject.read_only else nullcontext()
    with closing(Scratch(subject.db)) as scratch, steady:
        trial = _Trial(subject, scratch)
        if subject.complete:
            trial.run(checks, hooks)
        else:
            trial.judge_rows(subject.with_aside(), [check for check in checks if check.among == "none"])
    in_order = [trial.results.pop(check.name) for check in checks if check.name in trial.results]
    validation = Validation(suite.name, (*in_order, *trial.results.values()))
    warnings = []
    if subject.complete and not subject.read_only:
        history = trial.memory["history"] = copy.deepcopy(subject.memory.get("history", {}))
        warnings = compare_with_history(subject, subject.new_rows - trial.rejected, history)
    return Verdict(validation, trial.rejected, {k: v for k, v in trial.memory.items() if v}, warnings)


class _Trial:
    """The work in progress. The new memory holds only what today's checks put there, so it stays small."""

    def __init__(self, subject: Subject, scratch: Scratch) -> None:
        self.subject = subject
        self.scratch = scratch
        self.results: dict[str, CheckResult] = {}
        self.memory: dict[str, Any] = {"pools": {}, "hooks": {}, "metrics": {}, "verdicts": {}}
        self.blamed: set[str] = set()  # the checks that found unexpected new rows
        self.rejected = 0

    def run(self, checks: list[Check], hooks: Sequence[Hook]) -> None:
        fresh = [check for check in checks if not self.reuse(check)]
        row_checks = [check for check in fresh if check.among in ("none", "neighbours")]
        moved = self.quarantine(
            self.judge_rows(self.subject.with_aside(), row_checks) | self.judge_hooks(hooks)
        )
        self.settle([check for check in fresh if check.among == "all"], row_checks, moved)
        for subject, group in in_groups(self.subject, [check for check in fresh if check.among is None]):
            self.judge_table(subject, group)
        if self.subject.replace and self.subject.new_rows == self.rejected:
            for name, result in self.results.items():
                if result.action == "quarantine":
                    finding = f"{result.finding} No row would be left to replace the table with."
                    self.results[name] = replace(result, success=False, action="fail", finding=finding)
        for check in checks:
            self.remember(check)

    def recall(self, part: str, name: str) -> Any:
        return copy.deepcopy(self.subject.memory.get(part, {}).get(name))

    @contextmanager
    def guarded(self, check: Check) -> Iterator[None]:
        """A check that cannot run fails with the reason, and does not hide the others."""
        try:
            yield
        except NOT_ITS_FAULT:
            raise
        except CANNOT_RUN as error:
            result = self.results[check.name] = check.could_not_run(error)
            if self.subject.read_only and check.expectation.kwargs.get("catch_exceptions") is False:
                raise CheckFailed(f"{check.name} could not run: {result.error}") from error

    def tallied(self, subject: Subject, check: Check) -> Count | None:
        """The Screen's count, as long as it is of the rows that are here now."""
        tally = subject.tally
        if tally is None or self.rejected or (subject.complete and tally.rows != subject.new_rows):
            return None
        return tally.counts.get(check.name)

    def judge_rows(self, whole: Subject, checks: list[Check]) -> dict[str, str]:
        """Record each result, and return the blame of the checks that found unexpected new rows."""
        blames: dict[str, str] = {}
        for subject, group in in_groups(whole, checks):
            blames |= self.judge_group(subject, group)
        self.blamed.update(blames)
        return {check.name: blames[check.name] for check in checks if check.name in blames}

    def judge_group(self, subject: Subject, checks: list[Check]) -> dict[str, str]:
        tests, blames = [], {}
        for check in checks:
            with self.guarded(check):
                tests.append(RowTest.of(check, subject, self.scratch))
        counts = rows.count(subject, [test for test in tests if not self.tallied(subject, test.check)])
        for test in tests:
            with self.guarded(test.check):
                found = self.tallied(subject, test.check) or counts[test.check.name]
                if isinstance(found, Exception):
                    raise found
                self.results[test.check.name] = self.decide(test, found)
                if found.unexpected > found.old:
                    blames[test.check.name] = test.blame
        return blames

    def decide(self, test: RowTest, found: Count) -> CheckResult:
        check = test.check
        finding, result = describe(test, found)
        success = within(check.mostly, found.judged, found.unexpected)
        if check.mostly is not None and check.among == "none":
            earlier = None if self.subject.held is None else self.recall("pools", check.name)
            pool = self.memory["pools"][check.name] = rows.pooled(earlier, found)
            if not success and self.subject.new_rows < rows.POOL_ROWS and within(check.mostly, *pool):
                success, finding = True, f"{finding} Together with earlier runs, that is tolerated."
        return check.result(success, finding, result, rows.action_for(check, found, success))

    def judge_hooks(self, hooks: Sequence[Hook]) -> dict[str, str]:
        blames = {}
        for place, hook in enumerate(hooks):
            namesakes = sum(other.name == hook.name for other in hooks[:place])
            name = f"{hook.name} #{namesakes + 1}" if namesakes else hook.name
            state = self.recall("hooks", name) or {}
            self.results[name], blames[name] = run_hook(hook, name, state, self.subject, self.scratch)
            self.memory["hooks"][name] = self.recall("hooks", name) if self.results[name].error else state
        return blames

    def quarantine(self, blames: dict[str, str]) -> int:
        rejecting = [name for name in blames if self.results[name].action == "quarantine"]
        if not rejecting or self.subject.read_only:
            return 0
        moved = move_rows(self.subject, self.scratch, blames, rejecting)
        self.rejected += moved
        return moved

    def settle(self, unique: list[Check], row_checks: list[Check], moved: int) -> None:
        """Judge uniqueness, and again for as long as rows are rejected.

        Rejecting an update brings its older version back, which may clash in turn. Rejecting a row also
        orphans those that refer to it from the same table.
        """
        inward = [check for check in row_checks if self.subject.schema.name in check.rule.tables]
        checks = unique + inward if moved else unique
        while checks:
            before = {c.name: self.results[c.name] for c in checks if c.name in self.results}
            blames = self.judge_rows(self.subject, checks)
            moved = self.quarantine(blames)
            for name, first in before.items():
                self.results[name] = _combined(first, self.results[name], name in blames)
            checks = unique + inward if moved else []

    def judge_table(self, subject: Subject, checks: list[Check]) -> None:
        ready, wanted = [], []
        for check in checks:
            with self.guarded(check):
                assert isinstance(check.rule, Whole)
                history = self.recall("metrics", check.name) or []
                table = replace(check.table(subject, self.scratch), history=history)
                wanted.append((check.name, table.sql, check.rule.measures(table)))
                ready.append((check, table))
        measured = measure_together(self.subject.db, wanted)
        for check, table in ready:
            with self.guarded(check):
                self.results[check.name] = self.decide_table(check, table, measured[check.name])

    def decide_table(self, check: Check, table: Table, values: list[Any] | Exception) -> CheckResult:
        assert isinstance(check.rule, Whole)
        if isinstance(values, Exception):
            raise values
        success, finding, result = check.rule.decide(table, *values)
        if table.history:
            self.memory["metrics"][check.name] = table.history
        idle = self.subject.held is not None and self.subject.new_rows == self.rejected
        if idle and not check.sees_held_rows and check.expectation.columns and not check.rule.volatile:
            success, finding = True, "There were no new rows to judge."
        if table.result_format == "BOOLEAN_ONLY":
            result = {}
        return check.result(success, finding, result, "none" if success else check.on_failure)

    def reuse(self, check: Check) -> bool:
        """Take the last run's verdict on the table, if neither the table nor the check has changed."""
        saved = None if self.subject.changed else self.recall("verdicts", fingerprint(check))
        if saved:
            self.results[check.name] = check.result(*saved)
            if history := self.recall("metrics", check.name):
                self.memory["metrics"][check.name] = history
        return bool(saved)

    def remember(self, check: Check) -> None:
        result, rule = self.results[check.name], check.rule
        if check.among == "none" or rule.tables or not check.sees_held_rows or self.subject.read_only:
            return
        # The user's own SQL or Python may read the clock.
        if "row_condition" in check.expectation.kwargs or not is_built_in(check.expectation.type):
            return
        # What is said of new rows is no longer true once they are loaded or moved.
        about_new_rows = check.name in self.blamed or (self.rejected and check.among == "neighbours")
        if result.error or about_new_rows or (isinstance(rule, Whole) and rule.volatile):
            return
        saved = [result.success, result.finding, jsonable(result.result), result.action]
        if len(json.dumps(saved)) <= _REUSABLE_SIZE:
            self.memory["verdicts"][fingerprint(check)] = saved


def fingerprint(check: Check) -> str:
    text = json.dumps(check.expectation.to_json_dict(), sort_keys=True)
    return f"{check.name} {zlib.crc32(text.encode()):08x}"


def _combined(first: CheckResult, later: CheckResult, found_more: bool) -> CheckResult:
    """A check that quarantined rows keeps that result, although a later round finds the rest in order."""
    if first.action != "quarantine" or later.action == "fail":
        return later
    note = " Rejecting rows made more of them unexpected, and those were rejected too."
    return replace(first, finding=first.finding.removesuffix(note) + note) if found_more else first

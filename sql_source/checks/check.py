"""An expectation made ready to run: its rule, its options, and what its failure does to the load."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from sql_source.checks.declare import result_format
from sql_source.checks.rules import Rows, Rule
from sql_source.checks.rules.conditions import parse_condition
from sql_source.checks.rules.table import Scratch, Table
from sql_source.checks.subject import Subject
from sql_source.core.results import Action, CheckResult, Expectation


@dataclass(frozen=True)
class Check:
    name: str
    expectation: Expectation
    rule: Rule

    @property
    def mostly(self) -> float | None:
        return self.expectation.kwargs.get("mostly")

    @property
    def among(self) -> str | None:
        """What each row is compared with, or None if the rule blames no rows."""
        return self.rule.among if isinstance(self.rule, Rows) else None

    @property
    def sees_held_rows(self) -> bool:
        return self.expectation.kwargs.get("scope") != "load"

    @property
    def on_failure(self) -> Action:
        """The action for a failure that quarantine cannot mend."""
        return "warn" if self.expectation.on_fail == "warn" else "fail"

    def result_format(self, default: str | dict[str, Any]) -> dict[str, Any]:
        return result_format(self.expectation.kwargs.get("result_format") or default)

    def table(self, subject: Subject, scratch: Scratch) -> Table:
        kwargs = self.expectation.kwargs
        condition = parse_condition(kwargs.get("row_condition"), kwargs.get("condition_parser"))
        relation = subject.whole if self.sees_held_rows else subject.arriving
        level = self.result_format(subject.result_format)["result_format"]
        return Table(subject, scratch, relation, condition(subject.schema), self.mostly, level)

    def result(self, success: bool, finding: str, result: dict[str, Any], action: Action) -> CheckResult:
        return CheckResult(
            self.expectation, success, result, self.description, finding, action, name=self.name
        )

    def could_not_run(self, error: Exception) -> CheckResult:
        # DuckDB goes on to quote our query, which the user did not write.
        reason = " ".join(re.split(r"\n\s*(?:LINE \d+:|Candidate functions)", str(error))[0].split())
        finding = f"It could not run: {reason}"
        return CheckResult(
            self.expectation, False, {}, self.description, finding, self.on_failure, reason, self.name
        )

    @property
    def description(self) -> str:
        words = [self.rule.sentence]
        if self.mostly is not None and self.mostly < 1 and self.among:
            words.append(f"in at least {self.mostly * 100:.10g}% of rows")
        if condition := self.expectation.kwargs.get("row_condition"):
            words.append(
                f"where {condition}" if isinstance(condition, str) else "where its row_condition holds"
            )
        if not self.sees_held_rows:
            words.append("in this load")
        return ", ".join(words) + "."

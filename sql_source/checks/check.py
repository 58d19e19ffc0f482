"""An expectation made ready to run: its rule, its options, and what its failure does to the load."""

from __future__ import annotations

import datetime as dt
import json
import re
import zlib
from dataclasses import dataclass
from typing import Any

from sql_source.checks.declare import result_format
from sql_source.checks.rules import Reads, Rows, Rule
from sql_source.checks.rules.conditions import parse_condition
from sql_source.checks.rules.table import Scratch, Table
from sql_source.checks.target import Target
from sql_source.core.results import Action, CheckResult, Expectation

# The keys of a result that hold values from the data.
_VALUES = ("observed_value", "partial_unexpected_list", "unexpected_list")
_DEFAULT_READS = Reads()
_CLOCK = re.compile(
    r"(?i)\b(?:(?:now|today|age|ago|transaction_timestamp)\s*\(|(?:get_)?current_(?:date|time|localtime)|localtime)"
)


@dataclass(frozen=True)
class Check:
    name: str
    expectation: Expectation
    rule: Rule

    @property
    def mostly(self) -> float | None:
        return self.expectation.kwargs.get("mostly")

    @property
    def reads(self) -> Reads:
        return self.rule.reads or _DEFAULT_READS

    @property
    def users_sql(self) -> str:
        """Its row condition, and any SQL that its rule was given."""
        return f"{self.expectation.kwargs.get('row_condition', '')} {self.reads.sql}".strip()

    @property
    def reads_clock(self) -> bool:
        """Whether its verdict on a row can change while the row does not."""
        return bool(_CLOCK.search(self.users_sql))

    @property
    def fingerprint(self) -> str:
        """The name, with a checksum that changes when an argument does."""
        text = json.dumps(self.expectation.to_json_dict(), sort_keys=True)
        return f"{self.name} {zlib.crc32(text.encode()):08x}"

    @property
    def among(self) -> str | None:
        """What each row is compared with, or None for a rule about the whole table."""
        return self.rule.among if isinstance(self.rule, Rows) else None

    @property
    def sees_existing_rows(self) -> bool:
        return self.expectation.kwargs.get("scope") != "load"

    @property
    def on_failure(self) -> Action:
        """The action for a failure that quarantine cannot mend."""
        return "warn" if self.expectation.on_fail == "warn" else "fail"

    def result_format(self, default: str | dict[str, Any]) -> dict[str, Any]:
        return result_format(self.expectation.kwargs.get("result_format") or default)

    def table(self, target: Target, scratch: Scratch) -> Table:
        kwargs = self.expectation.kwargs
        condition = parse_condition(kwargs.get("row_condition"), kwargs.get("condition_parser"))
        relation = target.whole if self.sees_existing_rows else target.incoming
        level = self.result_format(target.presentation.result_format)["result_format"]
        moves = self.expectation.on_fail == "quarantine" and target.new.has_rowid
        table = Table(
            target, scratch, relation, condition(target.schema), self.mostly, level, quarantines=moves
        )
        if not kwargs.get("parse_strings_as_datetimes"):
            return table
        rows = target.new.sql if self.among == "none" else relation
        return table.with_times(self.expectation.columns, rows, strict=self.among is None)

    def result(self, success: bool, finding: str, result: dict[str, Any], action: Action) -> CheckResult:
        if form := self.expectation.kwargs.get("output_strftime_format"):
            result = result | {key: _formatted(result[key], form) for key in _VALUES if key in result}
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
        if not self.sees_existing_rows:
            words.append("in this load")
        return ", ".join(words) + "."


def _formatted(value: Any, form: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_formatted(item, form) for item in value)
    return value.strftime(form) if isinstance(value, dt.date) else value

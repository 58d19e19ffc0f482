"""Run the checks that blame rows: write their SQL, count what they find, and decide what follows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sql_source.checks.check import Check
from sql_source.checks.rules import Rows
from sql_source.checks.rules.table import Scratch, Table, measure_together
from sql_source.checks.subject import NEW, ROW, Count, Subject
from sql_source.core.duck import literal
from sql_source.core.results import Action

POOL_ROWS = 1000  # a smaller increment shares its `mostly` with up to this many earlier rows
_SAMPLE_ROWS = 2048
_FEW_VALUES = 12


@dataclass(frozen=True)
class RowTest:
    """A row check as SQL. Its predicates are over `source`, and `bad` is never NULL."""

    check: Check
    table: Table
    source: str
    judged: str
    good: str
    passes: str  # `good` in the form that runs fastest over `source`

    @classmethod
    def of(cls, check: Check, subject: Subject, scratch: Scratch, sample: str | None = None) -> RowTest:
        """`sample` is a relation from which to learn the common values. It defaults to the new rows."""
        rule = check.rule
        assert isinstance(rule, Rows)
        table = check.table(subject, scratch)
        judged = table.present(rule.columns, rule.skip)
        if table.condition != "true":
            judged = f"({table.condition} IS TRUE AND {judged})"
        good = quick = rule.good(table)
        source = subject.new if rule.among == "none" else subject.marked(check.sees_held_rows)
        if rule.among == "neighbours":
            source, quick = f'(SELECT *, {good} AS "#good" FROM {source})', '"#good"'
        elif rule.costly and (sample or subject.new_rows > 10 * _SAMPLE_ROWS):
            quick = _with_shortcut(good, table, rule.columns[0], sample or subject.new)
        return cls(check, table, source, judged, good, quick)

    @property
    def bad(self) -> str:
        return f"({self.judged} AND ({self.passes}) IS NOT TRUE)"

    @property
    def aggregates(self) -> list[str]:
        """Rows, judged rows, passes and perhaps old failures. Passes are cheaper to count than failures."""
        passing = self.passes if self.judged == "true" else f"{self.judged} AND ({self.passes})"
        predicates = [self.table.condition, self.judged, passing]
        if self.check.among != "none" and self.table.subject.held is not None:
            predicates.append(f"{self.bad} AND NOT {NEW}")
        return list(map(_count_if, predicates))

    @property
    def marked(self) -> str:
        """`source`, with the columns ROW and NEW."""
        return self.table.subject.marked() if self.check.among == "none" else self.source

    @property
    def blame(self) -> str:
        """A predicate over the marked new rows that is true for the unexpected ones."""
        if self.check.among != "neighbours":
            return self.bad
        return f"({ROW} IN (SELECT {ROW} FROM {self.source} WHERE {self.bad} AND {NEW}))"


def _count_if(predicate: str) -> str:
    """In the form that DuckDB plans fastest."""
    if present := re.fullmatch(r'\(?("[^"]+") IS NOT NULL\)?', predicate):
        return f"count({present[1]})"
    return "count(*)" if predicate == "true" else f"count_if({predicate})"


def _with_shortcut(good: str, table: Table, column: str, sample: str) -> str:
    """Where a column has few values, comparing with the good ones is far cheaper than a regex."""
    first = f"(FROM {sample} LIMIT {_SAMPLE_ROWS})"
    common = table.fetch(f"SELECT DISTINCT {table[column].text}, {good} FROM {first} LIMIT {_FEW_VALUES + 1}")
    known = [
        f"{table[column].text} = {literal(value)}" for value, passes in common if passes and value is not None
    ]
    if not known or len(common) > _FEW_VALUES:
        return good
    return f"CASE WHEN {' OR '.join(known)} THEN true ELSE {good} END"


def count(subject: Subject, tests: Iterable[RowTest]) -> dict[str, Count | Exception]:
    """Count by check name, in one scan for all tests of one source."""
    measured = measure_together(subject.db, [(t.check.name, t.source, t.aggregates) for t in tests])
    return {
        name: values if isinstance(values, Exception) else _count(*(value or 0 for value in values))
        for name, values in measured.items()
    }


def _count(rows: int, judged: int, passing: int, old: int = 0) -> Count:
    return Count(rows, judged, judged - passing, old)


def pooled(earlier: list[float] | None, found: Count) -> list[Any]:
    """Judged and unexpected rows with those of earlier runs, which weigh as POOL_ROWS rows at most."""
    judged, unexpected = earlier or (0, 0)
    weight = min(1, POOL_ROWS / judged) if judged else 0
    return [found.judged + judged * weight, found.unexpected + unexpected * weight]


def action_for(check: Check, found: Count, success: bool) -> Action:
    if found.unexpected == found.old:
        return "none" if success else "warn"  # refusing this load would not mend the rows already held
    if check.expectation.on_fail == "quarantine" and (success or check.mostly is None):
        return "quarantine"
    return "none" if success else check.on_failure

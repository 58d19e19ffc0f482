"""Run the checks that identify rows: write their SQL, count what they find, and decide what follows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sql_source.checks.check import Check
from sql_source.checks.rules import Rows
from sql_source.checks.rules.table import Scratch, Table, measure_together
from sql_source.checks.target import NEW, ROW, Target
from sql_source.checks.validation.memory import Pool
from sql_source.core.chunk import Count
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
    tested: str  # true for a row that meets the row_condition and is not skipped as missing
    good: str
    passes: str  # `good` in the form that runs fastest over `source`
    unfit: str  # true for a row that is unexpected because its value was unfit, whatever `good` says of NULL

    @classmethod
    def of(cls, check: Check, target: Target, scratch: Scratch, sample: str | None = None) -> RowTest:
        """`sample` is a relation from which to learn the common values. It defaults to the new rows."""
        rule = check.rule
        assert isinstance(rule, Rows)
        table = check.table(target, scratch)
        tested = table.present(rule.columns, rule.skip)
        if table.condition != "true":
            tested = f"({table.condition} IS TRUE AND {tested})"
        good = quick = rule.good(table)
        source = target.new.sql if rule.among == "none" else target.numbered(check.sees_existing_rows)
        if rule.among == "neighbours":
            source, quick = f'(SELECT *, {good} AS "#good" FROM {source})', '"#good"'
        elif rule.costly and (sample or target.new.count > 10 * _SAMPLE_ROWS):
            quick = _with_shortcut(good, table, rule.columns[0], sample or target.new.sql)
        if (unfit := target.is_unfit(rule.columns)) != "false":
            unfit = f"({table.condition} IS TRUE AND {unfit})"
        return cls(check, table, source, tested, good, quick, unfit)

    @property
    def bad(self) -> str:
        fails = f"({self.tested} AND ({self.passes}) IS NOT TRUE)"
        return fails if self.unfit == "false" else f"({fails} OR {self.unfit})"

    @property
    def aggregates(self) -> list[str]:
        """SQL that counts all rows, tested rows, passing rows and, where it applies, failing existing rows.

        Passing rows are cheaper to count than failing ones.
        """
        passing = self.passes if self.tested == "true" else f"{self.tested} AND ({self.passes})"
        predicates = [self.table.condition, self.tested, passing]
        if self.unfit != "false":
            predicates[1:] = f"{self.tested} OR {self.unfit}", f"({passing}) AND NOT {self.unfit}"
        if self.check.among != "none" and self.table.target.existing is not None:
            predicates.append(f"{self.bad} AND NOT {NEW}")
        return list(map(_count_if, predicates))

    @property
    def numbered(self) -> str:
        """`source`, with the columns ROW and NEW."""
        return self.table.target.numbered() if self.check.among == "none" else self.source

    @property
    def failing(self) -> str:
        """A predicate over the numbered new rows that is true for the unexpected ones."""
        if self.check.among != "neighbours":
            return self.bad
        return f"({ROW} IN (SELECT {ROW} FROM {self.source} WHERE {self.bad} AND {NEW}))"


def _count_if(predicate: str) -> str:
    """SQL that counts the rows where a predicate is true, in the form that DuckDB plans fastest."""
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


def count(target: Target, tests: Iterable[RowTest]) -> dict[str, Count | Exception]:
    """Count by check name, in one scan for all tests of one source."""
    measured = measure_together(target.db, [(t.check.name, t.source, t.aggregates) for t in tests])
    return {
        name: values if isinstance(values, Exception) else _count(*(value or 0 for value in values))
        for name, values in measured.items()
    }


def _count(rows: int, tested: int, passing: int, old: int = 0) -> Count:
    return Count(rows, tested, tested - passing, old)


def pooled(earlier: Pool | None, found: Count) -> Pool:
    """Add a load's counts to those of earlier loads, which weigh as POOL_ROWS rows at most."""
    tested, unexpected = earlier or (0, 0)
    weight = min(1, POOL_ROWS / tested) if tested else 0
    return Pool(found.judged + tested * weight, found.unexpected + unexpected * weight)


def action_for(check: Check, found: Count, success: bool) -> Action:
    if found.unexpected == found.old:
        return "none" if success else "warn"  # refusing this load would not mend the existing rows
    if check.expectation.on_fail == "quarantine" and (success or check.mostly is None):
        return "quarantine"
    return "none" if success else check.on_failure

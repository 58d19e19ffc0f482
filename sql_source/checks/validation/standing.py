"""Count the unexpected rows among rows that are loaded already. Nothing is moved, and no value is kept."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from sql_source.checks.check import Check
from sql_source.checks.rules.table import CANNOT_RUN, ENGINE_FAILURES, Scratch
from sql_source.checks.target import Target
from sql_source.checks.validation import rows
from sql_source.checks.validation.projection import in_groups
from sql_source.core.chunk import Count


def count_unexpected(checks: Sequence[Check], whole: Target) -> dict[str, Count]:
    """Count by check name. A check that cannot run on these rows is left out."""
    found: dict[str, Count | Exception] = {}
    with closing(Scratch(whole.db)) as scratch:
        for target, group in in_groups(whole, checks):
            tests = []
            for check in group:
                try:
                    tests.append(rows.RowTest.of(check, target, scratch))
                except ENGINE_FAILURES:
                    raise
                except CANNOT_RUN:
                    continue
            found |= rows.count(target, tests)
    return {name: each for name, each in found.items() if isinstance(each, Count)}

"""Run the row checks on each chunk as it arrives, here or in a worker.

An evaluation has three uses: it stops a read that is bound to fail, sends bad rows straight to the
quarantine, and saves counting them again. Checks that need other rows, and any that cannot run here, are
left for `validate`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from sql_source.checks.check import Check
from sql_source.checks.rules.table import CANNOT_RUN, Scratch
from sql_source.checks.suite import Suite
from sql_source.checks.target import NewRows, Target
from sql_source.checks.validation import quarantine
from sql_source.checks.validation.projection import in_groups
from sql_source.checks.validation.rows import RowTest, count
from sql_source.core import duck
from sql_source.core.chunk import UNFIT, Chunk, Count, Evaluation
from sql_source.core.schema import Column, TableSchema

_CHUNK = "evaluated_chunk"
_LONG_CHUNK = 10_000  # rows. On fewer, planning a check costs more than running it
_MANY_CHECKS = 100

_Group = tuple[Target, list[RowTest]]  # the tests of one query, and the columns that they read


class ChunkEvaluator:
    """Runs a suite's row checks on chunks. Use it from one thread, and close it after the last chunk."""

    def __init__(self, suite: Suite) -> None:
        row_checks = [check for check in suite.checks() if check.among in ("none", "neighbours")]
        self._checks = [check for check in row_checks if check.among == "none" and not check.rule.tables]
        self._row_checks = len(row_checks)
        self._groups: dict[tuple[Column, ...], list[_Group]] = {}  # a map may change the columns as it goes
        self._chunks = 0

    def evaluate(self, chunk: Chunk) -> Evaluation:
        columns, data = chunk.user_columns, chunk.data
        if chunk.evaluation and chunk.evaluation.columns == columns:
            return chunk.evaluation
        if not self._is_worth_evaluating(chunk):
            return Evaluation(columns, len(data))
        if columns not in self._groups:
            self._groups[columns] = self._write_tests(columns, data)
        groups, counts = self._groups[columns], dict[str, Count]()
        for group in groups:
            counts |= self._count(group, data)
        failed = [check for check in self._checks if counts.get(check.name, Count()).unexpected]
        # A quarantined row lists every check that it fails, so one query must be able to run them all.
        can_mark = len(groups) == 1 and len(counts) == self._row_checks
        reasons = self._reasons(groups[0], data, failed) if can_mark else None
        return Evaluation(columns, len(data), counts, any(map(_is_fatal, failed)), reasons)

    def close(self) -> None:
        if "_db" in vars(self):
            self._db.close()

    @functools.cached_property
    def _db(self) -> duck.Connection:
        return duck.calculator()

    def _is_worth_evaluating(self, chunk: Chunk) -> bool:
        self._chunks += 1
        if UNFIT in chunk.columns:  # a row with an unfit key must not reach the checks
            return False
        # A large suite on short chunks is cheaper to count once, on the stage, so it sees only a few.
        if len(self._checks) > _MANY_CHECKS and len(chunk.data) < _LONG_CHUNK and self._chunks % 20 != 1:
            return False
        return bool(self._checks and len(chunk.data))

    def _count(self, group: _Group, data: pa.Table) -> dict[str, Count]:
        """Count each test's rows in a chunk. A test that cannot run is removed from its group."""
        target, tests = group
        with self._registered(target, data):
            found = count(target, tests)
        counts = {name: each for name, each in found.items() if isinstance(each, Count)}
        tests[:] = [test for test in tests if test.check.name in counts]
        return counts

    def _reasons(self, group: _Group, data: pa.Table, failed: list[Check]) -> pa.ChunkedArray | None:
        target, tests = group
        is_bad = {test.check.name: test.bad for test in tests}
        if not (rejecting := [is_bad[check.name] for check in failed if _always_quarantines(check)]):
            return None
        reasons = quarantine.reasons({check.name: is_bad[check.name] for check in failed})
        query = f"SELECT CASE WHEN {' OR '.join(rejecting)} THEN {reasons} END FROM {target.new.sql}"
        with self._registered(target, data), suppress(*CANNOT_RUN):
            return duck.to_arrow(self._db, query)[0]
        return None

    @contextmanager
    def _registered(self, target: Target, data: pa.Table) -> Iterator[None]:
        self._db.register(_CHUNK, data.select(target.names))
        try:
            yield
        finally:
            self._db.unregister(_CHUNK)

    def _write_tests(self, columns: tuple[Column, ...], first: pa.Table) -> list[_Group]:
        def typed(relation: str, names: list[str]) -> str:
            wanted = set(names)
            return duck.typed(relation, [column for column in columns if column.name in wanted])

        # No chunk is registered yet, so a rule that looks at the data to write its SQL drops out here.
        # Its answer for one chunk would not hold for the next.
        schema, narrow = TableSchema(_CHUNK, columns), functools.partial(typed, _CHUNK)
        whole = Target(self._db, schema, NewRows(narrow(schema.names), narrow=narrow))
        groups = []
        for target, checks in in_groups(whole, self._checks):
            tests = []
            with duck.registered(self._db, first.select(target.names)) as rows:
                sample = typed(rows, target.names) if len(first) > _LONG_CHUNK else None
                for check in checks:
                    with suppress(*CANNOT_RUN):
                        tests.append(RowTest.of(check, target, Scratch(self._db), sample))
            groups.append((target, tests))
        return groups


def _always_quarantines(check: Check) -> bool:
    return check.expectation.on_fail == "quarantine" and check.mostly is None


def _is_fatal(check: Check) -> bool:
    """Whether one unexpected row fails the load. Under a lower `mostly`, enough good rows may follow."""
    is_strict = check.mostly == 1 or (check.mostly is None and check.expectation.on_fail == "fail")
    return is_strict and check.on_failure == "fail"

"""Judge each chunk as it arrives, so that a read which is bound to fail can stop."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from sql_source.checks.check import Check
from sql_source.checks.judging import quarantine
from sql_source.checks.judging.groups import in_groups
from sql_source.checks.judging.rows import RowTest, count
from sql_source.checks.rules.table import CANNOT_RUN, Scratch
from sql_source.checks.subject import Count, Subject, Tally
from sql_source.checks.suite import Suite
from sql_source.core.duck import Connection, registered, to_arrow, typed
from sql_source.core.schema import TableSchema

_CHUNK = "screened_chunk"
_LONG_CHUNK = 10_000  # rows. On fewer, planning a check costs more than running it
_MANY_CHECKS = 100


class Screen:
    """Counts, in `tally`, what the checks that need only the row itself find in each chunk.

    The other checks, and any that cannot run, are left for `judge`.
    """

    def __init__(self, suite: Suite, schema: TableSchema, db: Connection) -> None:
        self.tally = Tally()
        checks = suite.checks()
        self._checks = [check for check in checks if check.among == "none"]
        self._row_checks = sum(check.among in ("none", "neighbours") for check in checks)
        self._schema, self._db = schema, db
        self._groups: list[tuple[Subject, list[RowTest]]] | None = None
        self._chunks = 0

    def add(self, chunk: pa.Table) -> bool:
        """Count a chunk. False means that the load will fail, whatever follows."""
        # A large suite on short chunks is cheaper to count once, by `judge`, so only a few are screened.
        is_passed_over = len(self._checks) > _MANY_CHECKS and len(chunk) < _LONG_CHUNK and self._chunks % 20
        self._chunks += 1
        counts: dict[str, Count] = {}
        if len(chunk) and self._checks and not is_passed_over:
            self._groups = self._groups or self._write_tests(chunk)
            for subject, tests in self._groups:
                counts |= self._count(subject, tests, chunk)
        self.tally += Tally(len(chunk), counts)
        return not any(_is_fatal(check, counts[check.name]) for check in self._checks if check.name in counts)

    def reasons(self, chunk: pa.Table) -> pa.ChunkedArray | None:
        """For each row that is sure to be quarantined, every check that it fails. For other rows, NULL.

        It is None unless one query on a chunk can run all of the row checks.
        """
        if not self._checks:
            return None
        self._groups = self._groups or self._write_tests(chunk)
        subject, tests = self._groups[0]
        sure = [
            t.bad for t in tests if t.check.expectation.on_fail == "quarantine" and t.check.mostly is None
        ]
        if not sure or len(tests) < self._row_checks:
            return None
        by_name = {test.check.name: test.bad for test in tests}
        failed = quarantine.reasons({check.name: by_name[check.name] for check in self._checks})
        query = f"SELECT CASE WHEN {' OR '.join(sure)} THEN {failed} END FROM {subject.new}"
        with self._lent(subject, chunk), suppress(*CANNOT_RUN):
            return to_arrow(self._db, query)[0]
        return None

    def _count(self, subject: Subject, tests: list[RowTest], chunk: pa.Table) -> dict[str, Count]:
        with self._lent(subject, chunk):
            counts = {
                name: found for name, found in count(subject, tests).items() if isinstance(found, Count)
            }
        tests[:] = [test for test in tests if test.check.name in counts]
        return counts

    @contextmanager
    def _lent(self, subject: Subject, chunk: pa.Table) -> Iterator[None]:
        self._db.register(_CHUNK, chunk.select(subject.names))
        try:
            yield
        finally:
            self._db.unregister(_CHUNK)

    def _write_tests(self, first_chunk: pa.Table) -> list[tuple[Subject, list[RowTest]]]:
        # No chunk is registered yet, so a rule that looks at the data to write its SQL drops out here.
        # Its answer for one chunk would not hold for the next.
        narrow = functools.partial(self._typed, _CHUNK)
        whole = Subject(self._db, self._schema, narrow(self._schema.names), read_only=True, narrow=narrow)
        groups = []
        for subject, checks in in_groups(whole, self._checks):
            tests = []
            with registered(self._db, first_chunk.select(subject.names)) as lent:
                sample = self._typed(lent, subject.names) if len(first_chunk) > _LONG_CHUNK else None
                for check in checks:
                    with suppress(*CANNOT_RUN):
                        tests.append(RowTest.of(check, subject, Scratch(self._db), sample))
            groups.append((subject, tests))
        return groups

    def _typed(self, relation: str, names: list[str]) -> str:
        wanted = set(names)
        return typed(relation, [column for column in self._schema.columns if column.name in wanted])


def _is_fatal(check: Check, found: Count) -> bool:
    # Under any lower `mostly`, enough good rows could still follow.
    strict = check.mostly == 1 or (check.mostly is None and check.expectation.on_fail == "fail")
    return strict and check.on_failure == "fail" and found.unexpected > 0

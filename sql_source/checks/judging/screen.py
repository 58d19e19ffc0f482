"""Judge each chunk as it arrives, so that a read which is bound to fail can stop."""

from __future__ import annotations

from contextlib import suppress

import pyarrow as pa

from sql_source.checks.judging.rows import RowTest, count
from sql_source.checks.rules.table import CANNOT_RUN, Scratch
from sql_source.checks.subject import Count, Subject, Tally
from sql_source.checks.suite import Suite
from sql_source.core.duck import Connection, typed
from sql_source.core.schema import TableSchema

_CHUNK = "screened_chunk"


class Screen:
    """Counts, in `tally`, what the checks that need only the row itself find in each chunk.

    The other checks, and any that cannot run, are left for `judge`.
    """

    def __init__(self, suite: Suite, schema: TableSchema, db: Connection) -> None:
        self.tally = Tally()
        self._checks = [check for check in suite.checks() if check.among == "none"]
        self._subject = Subject(db, schema, typed(_CHUNK, schema.columns), read_only=True)
        self._tests: list[RowTest] | None = None

    def add(self, chunk: pa.Table) -> bool:
        """Count a chunk with one query. False means that the load will fail, whatever follows."""
        counts: dict[str, Count] = {}
        if len(chunk) and self._checks and self._tests != []:
            counts = self._count(chunk)
        self.tally += Tally(len(chunk), counts)
        return not any(self._is_fatal(test) for test in self._tests or ())

    def _count(self, chunk: pa.Table) -> dict[str, Count]:
        db = self._subject.db
        if self._tests is None:
            self._tests = self._write_tests(chunk)
        db.register(_CHUNK, chunk)
        try:
            counts = {
                name: c for name, c in count(self._subject, self._tests).items() if isinstance(c, Count)
            }
        finally:
            db.unregister(_CHUNK)
        self._tests = [test for test in self._tests if test.check.name in counts]
        return counts

    def _write_tests(self, first_chunk: pa.Table) -> list[RowTest]:
        # No chunk is registered yet, so a rule that looks at the data to write its SQL drops out here.
        # Its answer for one chunk would not hold for the next.
        db, tests = self._subject.db, []
        db.register("first_chunk", first_chunk)
        sample = typed("first_chunk", self._subject.schema.columns) if len(first_chunk) > 10_000 else None
        for check in self._checks:
            with suppress(*CANNOT_RUN):
                tests.append(RowTest.of(check, self._subject, Scratch(db), sample))
        db.unregister("first_chunk")
        return tests

    def _is_fatal(self, test: RowTest) -> bool:
        # Under any lower `mostly`, enough good rows could still follow.
        check = test.check
        strict = check.mostly == 1 or (check.mostly is None and check.expectation.on_fail == "fail")
        found = self.tally.counts.get(check.name, Count())
        return strict and check.on_failure == "fail" and found.unexpected > 0

"""The two forms of an expectation's rule: a test of each row, or a test of the whole table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sql_source.checks.rules.predicates import InRange, InSet, IsNull, IsUnique, Predicate
from sql_source.checks.rules.table import Skip, Table


@dataclass(frozen=True)
class Reads:
    """What a rule reads, so that a source or a destination is asked for no more than that.

    The defaults fit most rules: the columns that the expectation's arguments name, in the new rows. A rule
    that compares rows with each other, or tests the whole table, reads the existing rows as well.
    """

    columns: Literal["named", "none", "any"] = "named"
    sql: str = ""  # the user's own SQL. The rule also reads each column that it mentions
    existing_rows: bool = False  # it tests one row at a time, but against figures of the whole table
    schema_only: bool = False  # it reads names and types, and no rows
    # The columns that it reads of its `tables`. Of a table that is not listed, it may read any.
    other_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    anything: bool = False  # nothing is known, so it may read any row of any table, and the clock


@dataclass(frozen=True)
class Rows:
    """A rule that identifies bad rows, and so can quarantine them. `good` writes SQL for a good row."""

    sentence: str
    columns: Sequence[str]
    good: Callable[[Table], str]
    skip: Skip = "any"
    # What a row is compared with: nothing, all other rows, or its neighbours (`good` may then use windows).
    among: Literal["none", "all", "neighbours"] = "none"
    tables: Sequence[str] = ()  # the other tables that it reads
    costly: bool = False  # slow enough to be worth running once for each value that repeats
    reads: Reads | None = None  # None is `Reads()` in a built-in expectation, and anything in a user's
    compares: bool = False  # it compares values, so `parse_strings_as_datetimes` applies
    predicate: Predicate | None = None  # `good` in a form that a source database can run too

    @classmethod
    def of(cls, sentence: str, column: str, predicate: Predicate) -> Rows:
        """The rule that each value of a column meets a predicate."""
        return cls(
            sentence,
            [column],
            lambda table: predicate.sql(table, column),
            skip="never" if isinstance(predicate, IsNull) else "any",
            among="all" if isinstance(predicate, IsUnique) else "none",
            compares=isinstance(predicate, InRange | InSet),
            predicate=predicate,
        )

    @property
    def tests_nulls(self) -> bool:
        """Whether missing values are what it tests, so that its result does not count them apart."""
        return isinstance(self.predicate, IsNull)


class Outcome(NamedTuple):
    success: bool
    finding: str
    result: dict[str, Any]  # Great Expectations' keys, such as observed_value


@dataclass(frozen=True)
class Whole:
    """A rule about the table. `decide` gets the table, then the value of each aggregate in `measures`.

    The measures of all rules are taken in one scan. `tables`, `reads` and `compares` are as in `Rows`.
    """

    sentence: str
    decide: Callable[..., Outcome]
    measures: Callable[[Table], list[str]] = lambda table: []
    tables: Sequence[str] = ()
    volatile: bool = False  # its verdict can change while the table does not
    reads: Reads | None = None
    compares: bool = False


Rule = Rows | Whole


def within(mostly: float | None, tested: float, unexpected: float) -> bool:
    """Whether few enough of the tested rows are unexpected."""
    return not unexpected or (mostly is not None and (tested - unexpected) / tested >= mostly)

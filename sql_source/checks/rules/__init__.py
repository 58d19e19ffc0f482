"""The two forms that an expectation takes: a test of each row, or a judgement of the whole table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sql_source.checks.rules.table import Skip, Table


@dataclass(frozen=True)
class Rows:
    """A rule that blames rows, and so can quarantine them. `good` writes SQL that is true for a good row."""

    sentence: str
    columns: Sequence[str]
    good: Callable[[Table], str]
    skip: Skip = "any"
    # What a row is compared with: nothing, all other rows, or its neighbours (`good` may then use windows).
    among: Literal["none", "all", "neighbours"] = "none"
    tables: Sequence[str] = ()  # the other tables that it reads
    costly: bool = False  # worth deciding once for each value that repeats


class Outcome(NamedTuple):
    success: bool
    finding: str
    result: dict[str, Any]  # Great Expectations' keys, such as observed_value


@dataclass(frozen=True)
class Whole:
    """A rule about the table. `decide` gets the table, then the value of each aggregate in `measures`.

    The measures of all rules are taken in one scan.
    """

    sentence: str
    decide: Callable[..., Outcome]
    measures: Callable[[Table], list[str]] = lambda table: []
    tables: Sequence[str] = ()
    volatile: bool = False  # its verdict can change while the table does not


Rule = Rows | Whole


def within(mostly: float | None, judged: float, unexpected: float) -> bool:
    """Whether few enough rows are unexpected."""
    return not unexpected or (mostly is not None and (judged - unexpected) / judged >= mostly)

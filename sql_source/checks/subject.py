"""The rows that are up for judgement, and what is known about them already."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from sql_source.core.duck import Connection, names, quote
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation
from sql_source.core.schema import TableSchema

# Two columns that `Subject.marked` adds: a row's number, and whether this run brought it.
ROW = '"#row"'
NEW = '"#new"'


class Count(NamedTuple):
    """What a row check found."""

    rows: int = 0  # that meet its row_condition
    judged: int = 0  # of those, the ones not skipped as missing
    unexpected: int = 0
    old: int = 0  # of the unexpected rows, the ones that were loaded before


@dataclass(frozen=True)
class Tally:
    """The counts of row checks over some chunks, by the name of the check."""

    rows: int = 0
    counts: dict[str, Count] = field(default_factory=dict)

    def __add__(self, other: Tally) -> Tally:
        if not (self.rows and other.rows):
            return self if self.rows else other
        # A check that one side could not run has no total, so `judge` counts it afresh.
        both = {
            name: (count, other.counts[name]) for name, count in self.counts.items() if name in other.counts
        }
        totals = {name: Count(*map(sum, zip(*pair, strict=True))) for name, pair in both.items()}
        return Tally(self.rows + other.rows, totals)


def _no_table(name: str) -> str:
    raise ConfigError(f"The table {name!r} is out of reach here. Run this check on a batch, or in a load.")


def _no_source(name: str, query: str) -> pa.Table:
    raise ConfigError(f"The data source {name!r} is out of reach here. Use 'destination' to query this one.")


@dataclass(frozen=True)
class Subject:
    """One table during one run. `new`, `held`, `rejects` and `label` are SQL."""

    db: Connection
    schema: TableSchema
    new: str  # a table of this run's rows; any relation if `read_only`
    held: str | None = None  # the rows that stay. Deleting from `new` may bring an older version back here
    new_rows: int = 0
    has_rowid: bool = True  # False if `new` is not a table after all, so that no row can be moved
    aside: str = ""  # a table of further new rows, which a Screen found sure to be quarantined
    aside_rows: int = 0
    tally: Tally | None = None  # from a Screen that saw exactly the rows of those two
    complete: bool = True  # False when the read was stopped early
    replace: bool = False
    order: tuple[tuple[str, bool], ...] = ()  # (column, descending)
    other_table: Callable[[str], str] = _no_table  # a table's name -> its relation, as it will stand
    other_source: Callable[[str, str], pa.Table] = _no_source  # a data source's name and a query -> its rows
    memory: dict[str, Any] = field(default_factory=dict)  # of the last verdict that was committed
    changed: bool = True  # False when no row or column has changed since then
    rejects: str = "rejects"  # the table to create for quarantined rows
    label: str = ""  # what the user calls the table
    chunk_size: int = 100_000  # rows for each call of a hook
    read_only: bool = False  # nothing is being loaded, so nothing is moved or remembered
    # What rows are called, if they are known by position, as in a DataFrame.
    row_labels: Callable[[list[int]], list[Any]] | None = None
    # The source's own query for some columns of a check's unexpected rows, if it can have one.
    source_query: Callable[[Expectation, list[str]], str | None] = lambda expectation, columns: None
    result_format: str | dict[str, Any] = "BASIC"  # for checks that name none
    columns: list[str] | None = None  # those of the schema that may be read, if not all
    narrow: Callable[[list[str]], str] | None = None  # some columns -> a cheaper `new` that has only those

    @property
    def names(self) -> list[str]:
        return self.columns or self.schema.names

    def only(self, columns: list[str]) -> Subject:
        return replace(self, columns=columns, new=self.narrow(columns) if self.narrow else self.new)

    def with_aside(self) -> Subject:
        """For the row checks, which judge every new row."""
        if not self.aside_rows:
            return self
        both = " UNION ALL ".join(
            f"SELECT {names(self.names)} FROM {rows}" for rows in (self.aside, self.new)
        )
        return replace(self, new=f"({both})", new_rows=self.new_rows + self.aside_rows, has_rowid=False)

    @cached_property
    def arriving(self) -> str:
        """The new rows."""
        return f"(SELECT {names(self.columns)} FROM {self.new})" if self.columns else self.new

    @cached_property
    def whole(self) -> str:
        """The table as it would stand after the commit."""
        if self.held is None:
            return self.arriving
        columns = names(self.names)
        return f"(SELECT {columns} FROM {self.held} UNION ALL SELECT {columns} FROM {self.new})"

    def table(self, name: str) -> str:
        """Any table of the dataset as it will stand, this one included."""
        return self.whole if name == self.schema.name else self.other_table(name)

    def marked(self, with_held: bool = False) -> str:
        """The new rows, and the held ones if asked, with the columns ROW and NEW."""
        columns = names(self.names)
        if self.read_only or not self.has_rowid:
            new = f"SELECT {columns}, row_number() OVER () - 1 AS {ROW}, true AS {NEW} FROM {self.new}"
        elif "rowid" not in map(str.lower, self.schema.names):
            new = f"SELECT {columns}, rowid AS {ROW}, true AS {NEW} FROM {self.new}"
        else:  # aliases uncover DuckDB's own
            aliases = {name: f"c{place}" for place, name in enumerate(self.schema.names)}
            restored = ", ".join(f"{aliases[name]} AS {quote(name)}" for name in self.names)
            aliased = f"{self.new} t({', '.join(aliases.values())})"
            new = f"SELECT {restored}, rowid AS {ROW}, true AS {NEW} FROM {aliased}"
        if self.held is None or not with_held:
            return f"({new})"
        return f"({new} UNION ALL SELECT {columns}, row_number() OVER (), false FROM {self.held})"

"""What a validation runs on: one table's new rows, and what surrounds them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from sql_source.core.chunk import UNFIT, Evaluation
from sql_source.core.duck import Connection, literal, names, quote
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation
from sql_source.core.schema import TableSchema

# The columns that `Target.numbered` adds: a row's number, and whether the row is new.
ROW = '"#row"'
NEW = '"#new"'


@dataclass(frozen=True)
class NewRows:
    """The rows to validate: a load's stage, or all the data of a read-only validation."""

    sql: str  # a DuckDB relation
    count: int = 0
    has_rowid: bool = False  # the relation is a table, so rows can be deleted from it
    has_unfit: bool = False  # the relation also has the column UNFIT
    columns: list[str] | None = None  # the columns that may be read, if not all of the schema's
    narrow: Callable[[list[str]], str] | None = None  # gives a cheaper relation with only these columns


@dataclass(frozen=True)
class LoadContext:
    """What a load adds to a validation. `existing`, `quarantine` and `rejected` are DuckDB relations."""

    quarantine: str  # the table to create for the rows that the validation quarantines
    # The existing rows that the load leaves in place, or None if it starts the table anew.
    # Deleting an update from the new rows brings the row's older version back into this relation.
    existing: str | None = None
    memory: dict[str, Any] = field(default_factory=dict)  # what the last committed validation stored
    changed: bool = True  # False when no row or column has changed since that validation
    replaces: bool = False  # the write disposition is "replace"
    order: tuple[tuple[str, bool], ...] = ()  # the order of the rows, as (column, descending)
    chunk_size: int = 100_000  # rows for each call of a hook
    evaluation: Evaluation = field(default_factory=Evaluation)  # what the chunk evaluator found
    rejected: NewRows | None = None  # further new rows, which the chunk evaluator has already rejected


def _no_table(name: str) -> str:
    raise ConfigError(f"The table {name!r} is out of reach here. Run this check on a batch, or in a load.")


def _no_source(name: str, query: str) -> pa.Table:
    raise ConfigError(f"The data source {name!r} is out of reach here. Use 'destination' to query this one.")


@dataclass(frozen=True)
class Lookups:
    """How a check reaches data outside its own table."""

    table: Callable[[str], str] = _no_table  # gives the relation of a table as it will be after the commit
    query: Callable[[str, str], pa.Table] = _no_source  # runs a query in the data source of this name


@dataclass(frozen=True)
class Presentation:
    """How results refer to the table and to its rows."""

    label: str = ""  # the table's name in the user's own SQL
    result_format: str | dict[str, Any] = "BASIC"  # for checks that name none
    # Turns row numbers into labels, for data whose rows are known by position, as in a DataFrame.
    row_labels: Callable[[list[int]], list[Any]] | None = None
    # Writes a query in the source's SQL for these columns of a check's unexpected rows, where it can.
    source_query: Callable[[Expectation, list[str]], str | None] = lambda expectation, columns: None


@dataclass(frozen=True)
class Target:
    """One table during one validation. Without a `load`, no row is moved and nothing is remembered."""

    db: Connection
    schema: TableSchema
    new: NewRows
    load: LoadContext | None = None
    lookups: Lookups = Lookups()
    presentation: Presentation = Presentation()

    @property
    def names(self) -> list[str]:
        """The columns that may be read."""
        return self.new.columns or self.schema.names

    @property
    def existing(self) -> str | None:
        return self.load.existing if self.load else None

    @property
    def order(self) -> tuple[tuple[str, bool], ...]:
        return self.load.order if self.load else ()

    @property
    def changed(self) -> bool:
        return not self.load or self.load.changed

    @property
    def is_complete(self) -> bool:
        """False when the read stopped early, because a chunk was bound to fail the load."""
        return not (self.load and self.load.evaluation.is_fatal)

    def only(self, columns: list[str]) -> Target:
        """The same rows with only these columns."""
        sql = self.new.narrow(columns) if self.new.narrow else self.new.sql
        return replace(self, new=replace(self.new, sql=sql, columns=columns))

    def with_rejected(self) -> Target:
        """Add the rows that the chunk evaluator rejected, since a row check reports on every new row."""
        if not (self.load and (rejected := self.load.rejected) and rejected.count):
            return self
        columns, new = names(self.names), self.new
        both = (
            f"(SELECT {columns}{self._null_unfit} FROM {rejected.sql} "
            f"UNION ALL SELECT {columns}{self._unfit} FROM {new.sql})"
        )
        return replace(self, new=replace(new, sql=both, count=new.count + rejected.count, has_rowid=False))

    @cached_property
    def incoming(self) -> str:
        """The new rows, with only the columns in `names`."""
        new = self.new
        return f"(SELECT {names(self.names)} FROM {new.sql})" if new.columns or new.has_unfit else new.sql

    @cached_property
    def whole(self) -> str:
        """The table as it would be after the commit."""
        if self.existing is None:
            return self.incoming
        columns = names(self.names)
        return f"(SELECT {columns} FROM {self.existing} UNION ALL SELECT {columns} FROM {self.new.sql})"

    def table(self, name: str) -> str:
        """Any table of the dataset as it would be after the commit, this one included."""
        return self.whole if name == self.schema.name else self.lookups.table(name)

    def numbered(self, with_existing: bool = False) -> str:
        """The new rows, and the existing ones if asked, with the columns ROW and NEW."""
        columns, rows = names(self.names), self.new.sql
        if not self.new.has_rowid:
            new = (
                f"SELECT {columns}{self._unfit}, row_number() OVER () - 1 AS {ROW}, true AS {NEW} FROM {rows}"
            )
        elif "rowid" not in map(str.lower, self.schema.names):
            new = f"SELECT {columns}{self._unfit}, rowid AS {ROW}, true AS {NEW} FROM {rows}"
        else:  # the user's column `rowid` hides DuckDB's own, unless the columns get aliases
            aliases = {name: f"c{place}" for place, name in enumerate(self.schema.names)}
            restored = ", ".join(f"{aliases[name]} AS {quote(name)}" for name in self.names)
            aliased = f"{rows} t({', '.join(aliases.values())})"
            new = f"SELECT {restored}{self._unfit}, rowid AS {ROW}, true AS {NEW} FROM {aliased}"
        if self.existing is None or not with_existing:
            return f"({new})"
        existing = f"SELECT {columns}{self._null_unfit}, row_number() OVER (), false FROM {self.existing}"
        return f"({new} UNION ALL {existing})"

    def is_unfit(self, columns: Sequence[str]) -> str:
        """SQL that is true for a new row in which one of these columns became NULL because it was unfit."""
        if not (self.new.has_unfit and columns):
            return "false"
        wanted = literal([self.schema.column(name).name for name in columns])
        return f"coalesce(list_has_any(json_keys({quote(UNFIT.name)}), {wanted}), false)"

    @property
    def _unfit(self) -> str:
        return f", {quote(UNFIT.name)}" if self.new.has_unfit else ""

    @property
    def _null_unfit(self) -> str:
        return f", NULL AS {quote(UNFIT.name)}" if self.new.has_unfit else ""

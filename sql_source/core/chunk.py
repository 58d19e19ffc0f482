"""The unit that flows from a source to the stage: some rows in Arrow, and what is known about them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from sql_source.core import buffers, types
from sql_source.core.schema import Column

# Working columns, which travel with the rows and never reach a user's table.
UNFIT = Column("_sql_source_unfit", "VARCHAR")  # JSON: the original text of each value that became NULL
POSITION = Column("_sql_source_position", "BIGINT")  # the order of arrival
ORIGIN = Column("_sql_source_origin", "BLOB")  # tells apart the keys that rows had before maps
AUDITED = Column("_sql_source_audited", "BIGINT")  # 1 for a row that only the audit read, else 0
WORKING = {column.name for column in (UNFIT, POSITION, ORIGIN, AUDITED)}

# A quarantined row has two more columns: the run that rejected it, and the checks that it failed.
LOAD_ID, FAILED = Column("_load_id", "VARCHAR"), Column("_failed", "VARCHAR[]")

CHUNK_BYTES = 8 * 2**20
VECTOR_ROWS = 2048  # DuckDB holds this many at a time, in each thread
VECTOR_BYTES = 8 * CHUNK_BYTES  # the most that we let them take
ROW_GROUP = 122_880  # DuckDB's. Chunks that end where one does are written without a copy


class Role(enum.Enum):
    """What a chunk's rows are for."""

    UPSERT = "upsert"
    AUDITED = "audited"  # rows to upsert that the cursor would not have read
    UNREPEATABLE = (
        "unrepeatable"  # the same, from maps that give two answers. Only their keys can be compared
    )
    DELETE = "delete"  # keys that have left the source. One that is also upserted stays
    LISTING = "listing"  # together, every key that the source has; or every row, if there is no key


class Count(NamedTuple):
    """What one row check found."""

    rows: int = 0  # that meet its row_condition
    judged: int = 0  # of those, the ones not skipped as missing
    unexpected: int = 0
    old: int = 0  # of the unexpected rows, the ones that were loaded before


@dataclass(frozen=True)
class Evaluation:
    """What the row checks found in a chunk. Those of several chunks add up."""

    columns: tuple[Column, ...] = ()  # under the names that the checks saw
    rows: int = 0
    counts: dict[str, Count] = field(default_factory=dict)  # by the name of the check
    is_fatal: bool = False  # the load will fail, whatever rows follow
    # For each row that is sure to be quarantined, every check that it fails. For other rows, NULL.
    reasons: pa.ChunkedArray | None = None

    def __add__(self, other: Evaluation) -> Evaluation:
        if not (self.rows and other.rows):
            return replace(self if self.rows else other, reasons=None)
        # A check that did not run alike on both sides has no total, and is counted later on the stage.
        names = self.counts.keys() & other.counts.keys() if self.columns == other.columns else ()
        totals = {
            name: Count(*map(sum, zip(self.counts[name], other.counts[name], strict=True))) for name in names
        }
        return Evaluation(self.columns, self.rows + other.rows, totals, self.is_fatal or other.is_fatal)


@dataclass(frozen=True)
class Chunk:
    data: pa.Table
    columns: tuple[Column, ...]  # describes `data`; a column of Arrow's null type has only a guessed type
    rows_read: int  # from the source, before filters
    mark: Any = None  # the furthest cursor value among those rows
    altered: Sequence[str] = ()  # columns that were read, and then changed or dropped
    role: Role = Role.UPSERT
    evaluation: Evaluation | None = None  # if a worker has run the row checks

    @classmethod
    def empty(cls, columns: Sequence[Column]) -> Chunk:
        schema = pa.schema([(column.name, types.to_arrow(column.type)) for column in columns])
        return cls(pa.Table.from_batches([], schema), tuple(columns), 0)

    @property
    def user_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.name not in WORKING)

    def numbered(self, column: Column, numbers: Any) -> Chunk:
        """With one more column, from a NumPy array of 64-bit integers. `pa.array` would import pandas."""
        values = buffers.numbers(numbers, None)
        return replace(
            self, data=self.data.append_column(column.name, values), columns=(*self.columns, column)
        )

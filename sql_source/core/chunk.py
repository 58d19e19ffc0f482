"""The unit that flows from a reader to the stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sql_source.core.schema import Column

# Working columns, which travel with the rows and never reach a user's table.
UNFIT = Column("_sql_source_unfit", "VARCHAR")  # JSON: the original text of each value that became NULL
POSITION = Column("_sql_source_position", "BIGINT")  # the order of arrival
ORIGIN = Column("_sql_source_origin", "BLOB")  # tells apart the keys that rows had before maps
WORKING = {column.name for column in (UNFIT, POSITION, ORIGIN)}

CHUNK_BYTES = 8 * 2**20
ROW_GROUP = 122_880  # DuckDB's. Chunks that end where one does are written without a copy


@dataclass(frozen=True)
class Chunk:
    data: pa.Table
    columns: tuple[Column, ...]  # describes `data`; a column of Arrow's null type has only a guessed type
    rows_read: int  # from the source, before filters
    mark: Any = None  # the furthest cursor value among those rows
    altered: Sequence[str] = ()  # columns that were read, and then changed or dropped
    screened: Any = None  # what the row checks found, if a worker has run them

    def numbered(self, column: Column, numbers: Any) -> Chunk:
        """With one more column, from a NumPy array of 64-bit integers. `pa.array` would import pandas."""
        values = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
        return replace(
            self, data=self.data.append_column(column.name, values), columns=(*self.columns, column)
        )

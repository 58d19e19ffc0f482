"""Keep memory flat for rows of over 32 KB, though DuckDB works on vectors of 2,048 rows whatever their size.

A vector ends where its row group does, so such rows are written in short row groups. A join would gather full
vectors again, so they are compared by digests.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from sql_source.core import duck
from sql_source.core.chunk import VECTOR_BYTES, VECTOR_ROWS
from sql_source.core.duck import quote
from sql_source.core.schema import Column

_LARGE_VALUE = 1024  # bytes, on average in a chunk


@dataclass
class LargeValues:
    """What a stage has seen of them."""

    columns: set[str] = field(default_factory=set)  # none, until they have filled a row group
    _rows: int = 0
    _bytes: int = 0
    _open_bytes: int = 0  # of large values in the open row group

    @property
    def rows_at_once(self) -> int:
        """How many average rows take VECTOR_BYTES."""
        return max(1, self._rows * VECTOR_BYTES // max(self._bytes, 1))

    def fill_row_group(self, chunk: pa.Table) -> bool:
        """Note a chunk. Returns whether its row group should end with it."""
        rows, size = len(chunk), chunk.nbytes
        self._rows, self._bytes = self._rows + rows, self._bytes + size
        large = {}
        if size * VECTOR_ROWS > rows * VECTOR_BYTES:
            sizes = {name: chunk[name].nbytes for name in chunk.column_names}
            large = {name: size for name, size in sizes.items() if size > _LARGE_VALUE * rows}
            self._open_bytes += sum(large.values())
        elif rows >= VECTOR_ROWS:  # the next large rows are in another vector
            self._open_bytes = 0
        if self._open_bytes < VECTOR_BYTES:
            return False
        self.columns |= large.keys()
        self._open_bytes = 0
        return True


def can_slice(columns: Iterable[Column]) -> bool:
    """A column named `rowid` hides DuckDB's own."""
    return all(column.name.lower() != "rowid" for column in columns)


def slices(db: duck.Connection, table: str, rows: int, needed: str | None = None) -> list[str]:
    """Cut a table into `FROM` clauses of at most so many rows. DuckDB reads no value outside one.

    With `needed`, a relation of some of the table's `rowid`s, other rows may be left out.
    """
    ids = needed or f"(SELECT rowid FROM {table})"
    bounds = f"SELECT min(id), max(id) FROM {ids} r(id) GROUP BY id // {rows} ORDER BY 1"
    found = duck.rows(db, bounds) or [(0, -1)]
    return [f"{table} WHERE rowid BETWEEN {first} AND {last}" for first, last in found]


def digested(rows: str, columns: Iterable[Column]) -> str:
    """A relation with a digest in place of each value of these columns."""

    def digest(column: Column) -> str:
        value = quote(column.name) + ("" if column.type == "BLOB" else "::VARCHAR")
        # Two values with one MD5 can be made on purpose, and SHA-256 takes twice as long as these two.
        return f"md5({value}) || hash({value}) AS {quote(column.name)}"

    return f"(SELECT * REPLACE ({', '.join(map(digest, columns))}) FROM {rows})"

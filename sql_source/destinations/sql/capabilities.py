"""What a SQL database can hold. A value that it would change is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sql_source.core import duck
from sql_source.core.errors import DestinationError
from sql_source.destinations import storage_types
from sql_source.destinations.storage_types import StoredColumn


class Unsupported(NamedTuple):
    """A kind of value that a database cannot hold."""

    words: str
    condition: str  # in DuckDB, on the value `{0}`


NUL = Unsupported("the character NUL in text", "contains({0}, chr(0))")
ODD_FLOATS = Unsupported("NaN, infinity or -0.0", "NOT isfinite({0}) OR ({0} = 0 AND signbit({0}))")
ODD_YEARS = Unsupported(
    "infinite dates, or years outside 1 to 9999", "NOT isfinite({0}) OR year({0}) NOT BETWEEN 1 AND 9999"
)
_SIZED_TEXT = re.compile(r"N?VARCHAR\((\d+)\)")


@dataclass(frozen=True)
class Capabilities:
    declared: Mapping[str, str]  # how each storage type is declared, without a decimal's precision
    unsupported: Mapping[str, Unsupported]  # by storage type
    lossy: str  # a pattern for the types, declared by others, that round or pad what is put into them

    def declaration(self, storage_type: str) -> str:
        family = storage_types.family(storage_type)
        return self.declared[family] + storage_type.removeprefix(family)

    def checked(self, db: duck.Connection, table: str, columns: Sequence[StoredColumn], rows: str) -> str:
        """Convert rows to their storage types. Raises if the database would change a value."""
        for column in columns:
            if not self.is_exact(column):
                raise DestinationError(
                    f"{table}.{column.name} has the type {column.database_type or 'of an extension'}, which "
                    "may change the values put into it. Change its type, or load the table anew with "
                    "refresh='drop_data'."
                )
        rows = storage_types.encoded(rows, columns)
        kinds = [(column.name, kind) for column in columns for kind in self._unsupported_in(column)]
        counts = ", ".join(f"count_if({kind.condition.format(duck.quote(name))})" for name, kind in kinds)
        found = duck.rows(db, f"SELECT {counts} FROM {rows}")[0] if kinds else ()
        for (name, kind), count in zip(kinds, found, strict=True):
            if count:
                raise DestinationError(
                    f"The destination cannot hold {kind.words}, which {table}.{name} has in {count:,} of its "
                    "rows. Change those values with add_map, or leave the column out."
                )
        return rows

    def distinct(self, columns: Sequence[StoredColumn], rows: str) -> str:
        """The distinct values of these columns in their storage types, less any that cannot be stored."""
        is_unsupported = " OR ".join(
            kind.condition.format(duck.quote(column.name))
            for column in columns
            for kind in self._unsupported_in(column)
        )
        rows = storage_types.encoded(rows, columns)
        return f"(SELECT DISTINCT * FROM {rows} WHERE ({is_unsupported or False}) IS NOT TRUE)"

    def narrows(self, database_type: str) -> bool:
        """Whether the type may round, pad or cut a value."""
        return bool(re.search(self.lossy, database_type) or _SIZED_TEXT.match(database_type))

    def is_exact(self, column: StoredColumn) -> bool:
        if column.foreign_type is None:
            return not (column.narrowed_type and re.search(self.lossy, column.narrowed_type))
        if column.is_adopted and column.foreign_type == "JSONB":  # loads compare its values by their meaning
            return True
        is_known = (
            storage_types.family(column.storage_type) in self.declared and not column.is_only_read_as_text
        )
        return is_known and not re.search(self.lossy, column.foreign_type)

    def _unsupported_in(self, column: StoredColumn) -> list[Unsupported]:
        kinds = [self.unsupported[column.storage_type]] if column.storage_type in self.unsupported else []
        # The server would refuse most such text itself, but cut off spaces without a word.
        if size := _SIZED_TEXT.match(column.database_type):
            kinds.append(Unsupported(f"text of over {size[1]} characters", f"length({{0}}) > {size[1]}"))
        return kinds

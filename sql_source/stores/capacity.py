"""What a SQL database can hold. A value that it would change is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sql_source.core import duck
from sql_source.core.errors import DestinationError
from sql_source.stores import carriers
from sql_source.stores.carriers import Carried


class Lack(NamedTuple):
    words: str
    condition: str  # in DuckDB, on the value `{0}`


NUL = Lack("the character NUL in text", "contains({0}, chr(0))")
ODD_FLOATS = Lack("NaN, infinity or -0.0", "NOT isfinite({0}) OR ({0} = 0 AND signbit({0}))")
ODD_YEARS = Lack(
    "infinite dates, or years outside 1 to 9999", "NOT isfinite({0}) OR year({0}) NOT BETWEEN 1 AND 9999"
)


@dataclass(frozen=True)
class Capacity:
    declared: Mapping[str, str]  # how each carrier is declared, without a decimal's precision
    lacks: Mapping[str, Lack]  # the values of each carrier that the database does not have
    lossy: str  # a pattern for the types, in others' tables, that round or pad what is put into them

    def spell(self, carrier: str) -> str:
        family = carriers.family(carrier)
        return self.declared[family] + carrier.removeprefix(family)

    def checked(self, db: duck.Connection, table: str, columns: Sequence[Carried], rows: str) -> str:
        """The rows in their carriers, if every value will come back as it is."""
        for column in columns:
            if column.foreign_type is not None and not self._is_exact(column):
                raise DestinationError(
                    f"{table}.{column.name} has the type {column.foreign_type or 'of an extension'}, which "
                    "may change the values put into it. Change its type, or have the table made anew with "
                    "refresh='drop_data'."
                )
        rows = carriers.encoded(rows, columns)
        lacks = [(column.name, lack) for column in columns for lack in self._lacks(column)]
        counts = ", ".join(f"count_if({lack.condition.format(duck.quote(name))})" for name, lack in lacks)
        found = duck.rows(db, f"SELECT {counts} FROM {rows}")[0] if lacks else ()
        for (name, lack), count in zip(lacks, found, strict=True):
            if count:
                raise DestinationError(
                    f"The destination cannot hold {lack.words}, which {table}.{name} has in {count:,} of its "
                    "rows. Change those values with add_map, or leave the column out."
                )
        return rows

    def distinct(self, columns: Sequence[Carried], rows: str) -> str:
        """The different values of these columns, in their carriers, less those that no stored row has."""
        lacking = " OR ".join(
            lack.condition.format(duck.quote(column.name))
            for column in columns
            for lack in self._lacks(column)
        )
        rows = carriers.encoded(rows, columns)
        return f"(SELECT DISTINCT * FROM {rows} WHERE ({lacking or False}) IS NOT TRUE)"

    def _is_exact(self, column: Carried) -> bool:
        is_known = carriers.family(column.carrier) in self.declared and not column.is_only_read_as_text
        return is_known and not re.search(self.lossy, column.foreign_type or "")

    def _lacks(self, column: Carried) -> list[Lack]:
        lacks = [self.lacks[column.carrier]] if column.carrier in self.lacks else []
        # The server would refuse most such text itself, but cut off spaces without a word.
        if size := re.match(r"N?VARCHAR\((\d+)\)", column.foreign_type or ""):
            lacks.append(Lack(f"text of over {size[1]} characters", f"length({{0}}) > {size[1]}"))
        return lacks

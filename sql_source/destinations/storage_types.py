"""A column's storage type: the type in which a destination holds its values without changing them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from sql_source.core import types
from sql_source.core.duck import quote

# What to try, in order, where a destination lacks the type itself. Text is the last resort for all.
_WIDER = {
    "BOOLEAN": ("TINYINT", "BIGINT"),
    "TINYINT": ("SMALLINT", "BIGINT"),
    "UTINYINT": ("SMALLINT", "BIGINT"),
    "SMALLINT": ("BIGINT",),
    "USMALLINT": ("INTEGER", "BIGINT"),
    "INTEGER": ("BIGINT",),
    "UINTEGER": ("BIGINT",),
    "UBIGINT": ("DECIMAL(20,0)",),
    "FLOAT": ("DOUBLE",),
    types.TIMESTAMPTZ: ("TIMESTAMP",),  # in UTC
}


@dataclass(frozen=True)
class StoredColumn:
    name: str
    type: str  # in DuckDB, as users see it
    storage_type: str  # the DuckDB type that matches the destination's own
    foreign_type: str | None = None  # the database's own type, if someone else created the column
    has_any_scale: bool = field(default=False, compare=False)  # it is a NUMERIC with no precision
    is_adopted: bool = field(default=False, compare=False)  # someone else created it, and it is now ours
    narrowed_type: str = ""  # the database's own type, if someone has narrowed a column of ours

    @property
    def database_type(self) -> str:
        """The database's own type, if a load did not declare it."""
        return self.foreign_type or self.narrowed_type

    def widens_to(self, other: StoredColumn) -> bool:
        """Whether every database converts its values to the other's type just as DuckDB would."""
        involved = (self.type, self.storage_type, other.type, other.storage_type)
        return all(types.digits(type_) and type_ != "BOOLEAN" for type_ in involved)

    @property
    def is_only_read_as_text(self) -> bool:
        """Whether it has a database's special type, such as an address, that may change or refuse text."""
        declared = self.foreign_type
        return (
            self.storage_type == "VARCHAR"
            and declared is not None
            and not re.match(r"\w*(CHAR|TEXT|CLOB)", declared)
        )

    @property
    def encoded(self) -> str:
        """SQL that converts the column to its storage type."""
        value = f"CAST({quote(self.name)} AS {self.type})"
        if self._is_list_as_json:
            # JSON's numbers cannot represent every decimal or float.
            is_plain = self.type.rstrip("[]") in (*types.INTEGERS, "BOOLEAN")
            value = f"to_json({value if is_plain else f'CAST({value} AS {self._list_of_text})'})"
        return f"CAST({value} AS {self.storage_type})"

    @property
    def decoded(self) -> str:
        """SQL that converts the column back from its storage type."""
        value = quote(self.name)
        if self._is_list_as_json:
            value = f"CAST(CAST({value} AS JSON) AS {self._list_of_text})"
        return f"CAST({value} AS {self.type})"

    @property
    def _is_list_as_json(self) -> bool:
        return self.type.endswith("[]") and not self.storage_type.endswith("[]")

    @property
    def _list_of_text(self) -> str:
        return "VARCHAR" + "[]" * self.type.count("[")


def family(type_: str) -> str:
    """A type without its precision."""
    return type_ if type_.endswith("]") else type_.partition("(")[0]


def choose(type_: str, native: Collection[str]) -> str:
    """The storage type for a type, in a destination that has the `native` types."""
    candidates = (type_, *(("JSON",) if type_.endswith("[]") else _WIDER.get(type_, ())))
    return next((candidate for candidate in candidates if family(candidate) in native), "VARCHAR")


def encoded(relation: str, columns: Iterable[StoredColumn]) -> str:
    return f"(SELECT {', '.join(f'{c.encoded} AS {quote(c.name)}' for c in columns)} FROM {relation})"


def decoded(relation: str, columns: Iterable[StoredColumn]) -> str:
    return f"(SELECT {', '.join(f'{c.decoded} AS {quote(c.name)}' for c in columns)} FROM {relation})"

"""A carrier is the type in which a destination holds a column. Values go into it and come back unchanged."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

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
class Carried:
    name: str
    type: str
    carrier: str
    foreign_type: str | None = None  # as the database spells it, if someone else made the column

    @property
    def is_only_read_as_text(self) -> bool:
        """It has a type of the database's own, such as an address, which may respell text or refuse it."""
        spelled = self.foreign_type
        return (
            self.carrier == "VARCHAR"
            and spelled is not None
            and not re.match(r"\w*(CHAR|TEXT|CLOB)", spelled)
        )

    @property
    def encoded(self) -> str:
        """The column in a workspace relation, as the carrier."""
        value = f"CAST({quote(self.name)} AS {self.type})"
        if self._is_list_as_json:
            # JSON's numbers cannot spell every decimal or float.
            is_plain = self.type.rstrip("[]") in (*types.INTEGERS, "BOOLEAN")
            value = f"to_json({value if is_plain else f'CAST({value} AS {self._list_of_text})'})"
        return f"CAST({value} AS {self.carrier})"

    @property
    def decoded(self) -> str:
        """The carrier in a workspace relation, as the column."""
        value = quote(self.name)
        if self._is_list_as_json:
            value = f"CAST(CAST({value} AS JSON) AS {self._list_of_text})"
        return f"CAST({value} AS {self.type})"

    @property
    def _is_list_as_json(self) -> bool:
        return self.type.endswith("[]") and self.carrier != self.type

    @property
    def _list_of_text(self) -> str:
        return "VARCHAR" + "[]" * self.type.count("[")


def family(type_: str) -> str:
    """A type without its precision."""
    return type_ if type_.endswith("]") else type_.partition("(")[0]


def choose(type_: str, native: Collection[str]) -> str:
    candidates = (type_, *(("JSON",) if type_.endswith("[]") else _WIDER.get(type_, ())))
    return next((candidate for candidate in candidates if family(candidate) in native), "VARCHAR")


def encoded(relation: str, columns: Iterable[Carried]) -> str:
    return f"(SELECT {', '.join(f'{c.encoded} AS {quote(c.name)}' for c in columns)} FROM {relation})"


def decoded(relation: str, columns: Iterable[Carried]) -> str:
    return f"(SELECT {', '.join(f'{c.decoded} AS {quote(c.name)}' for c in columns)} FROM {relation})"

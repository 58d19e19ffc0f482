"""Schema evolution: the columns that hold both a table's rows and new ones without loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from sql_source.core import duck, types
from sql_source.core.duck import quote
from sql_source.core.schema import Column


def union(
    db: duck.Connection,
    old: Sequence[Column],
    old_rows: Callable[[], str],
    new: Sequence[Column],
    new_rows: str,
) -> tuple[Column, ...]:
    """The old columns, widened where the new values need it, and then the added ones."""
    arriving = {column.name.lower(): column for column in new}
    columns = []
    for column in old:
        if (other := arriving.pop(column.name.lower(), None)) is None:
            columns.append(column)
            continue
        *candidates, certain = types.unions(column.type, other.type)
        fitting = (
            t
            for t in candidates
            if _is_lossless(db, t, other, new_rows) and _is_lossless(db, t, column, old_rows())
        )
        columns.append(replace(other, type=next(fitting, certain)))
    return (*columns, *arriving.values())


def reshaped(relation: str, has: Iterable[Column], wanted: Iterable[Column]) -> str:
    """A relation with the wanted columns: widened, or NULL where it has none."""
    present = {column.name.lower(): column for column in has}

    def value(column: Column) -> str:
        old = present.get(column.name.lower())
        return duck.converted(old, column.type) if old else f"CAST(NULL AS {column.type})"

    select = ", ".join(f"{value(column)} AS {quote(column.name)}" for column in wanted)
    return f"(SELECT {select} FROM {relation})"


def _is_lossless(db: duck.Connection, type_: str, column: Column, rows: str) -> bool:
    """Whether every value of the column survives a cast to this type and back."""
    name = quote(column.name)
    changed = f"TRY_CAST(TRY_CAST({name} AS {type_}) AS {column.type}) IS DISTINCT FROM {name}"
    return type_ == column.type or not duck.count(db, f"(FROM {rows} WHERE {changed} LIMIT 1)")

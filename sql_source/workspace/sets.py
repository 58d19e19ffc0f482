"""SQL for rows as sets and multisets. Each function takes relations and returns one. NULL matches NULL."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sql_source.core import types
from sql_source.core.duck import names, quote, same
from sql_source.core.schema import Column


def among(rows: str, other: str, columns: Iterable[str]) -> str:
    """Semi join: the rows that match one of `other` in these columns."""
    return f"(SELECT a.* FROM {rows} a SEMI JOIN {other} b ON {same(columns, 'a', 'b')})"


def without(rows: str, other: str, columns: Iterable[str]) -> str:
    """Anti join: the rows that match none of `other` in these columns."""
    return f"(SELECT a.* FROM {rows} a ANTI JOIN {other} b ON {same(columns, 'a', 'b')})"


def unlike(rows: str, other: str, columns: Iterable[Column]) -> str:
    """The rows of which `other` has no exact copy."""
    return f"(SELECT a.* FROM {rows} a ANTI JOIN {other} b ON {_identical(columns, 'a', 'b')})"


def surplus(rows: str, other: str, identity: Sequence[Column], columns: Sequence[Column]) -> str:
    """Multiset difference, as `EXCEPT ALL`, of rows that are compared on `identity`.

    Among rows with the same identity, those that `other` has in all `columns` are removed first.
    """
    listed = [column.name for column in identity]
    counts = f'(SELECT {names(listed)}, count(*) AS "#count" FROM {other} GROUP BY ALL)'
    is_copy = f"EXISTS (FROM {other} c WHERE {_identical(columns, 'a', 'c')})"
    order = f"ORDER BY {is_copy} DESC" if len(identity) < len(columns) else ""
    place = f"row_number() OVER (PARTITION BY {', '.join(quote('a', name) for name in listed)} {order})"
    beyond = (
        f'SELECT a.* FROM {rows} a JOIN {counts} b ON {same(listed, "a", "b")} QUALIFY {place} > "#count"'
    )
    return together(without(rows, other, listed), f"({beyond})")


def not_superseded(rows: str, other: str, key: Sequence[str], cursor: str, falling: bool) -> str:
    """The rows whose key `other` does not have with a later cursor."""
    ours, theirs = quote("a", cursor), quote("b", cursor)
    is_later = f"{theirs} {'<' if falling else '>'} {ours} OR ({ours} IS NULL AND {theirs} IS NOT NULL)"
    return f"(SELECT a.* FROM {rows} a ANTI JOIN {other} b ON {same(key, 'a', 'b')} AND ({is_later}))"


def repeated(rows: str, key: Iterable[str]) -> str:
    """One row for each value of the key that several rows have."""
    return f"(SELECT 1 FROM {rows} GROUP BY {names(key)} HAVING count(*) > 1)"


def only(rows: str, columns: Iterable[str]) -> str:
    return f"(SELECT {names(columns)} FROM {rows})"


def together(*relations: str) -> str:
    return f"({' UNION ALL '.join(f'FROM {relation}' for relation in relations)})"


def _identical(columns: Iterable[Column], left: str, right: str) -> str:
    """A condition stricter than `=`, which takes a month for 30 days and -0.0 for 0.0."""
    conditions = []
    for column in columns:
        a, b = quote(left, column.name), quote(right, column.name)
        item, depth = column.type.replace("[]", ""), column.type.count("[]")
        cast = "::VARCHAR" if item == "INTERVAL" else ""
        conditions.append(f"{a}{cast} IS NOT DISTINCT FROM {b}{cast}")
        if item in types.FLOATS:
            conditions.append(f"{_is_minus_zero(a, depth)} IS NOT DISTINCT FROM {_is_minus_zero(b, depth)}")
    return " AND ".join(conditions)


def _is_minus_zero(value: str, depth: int) -> str:
    """For a float, or for each one in an array of this depth."""
    if not depth:
        return f"(signbit({value}) AND {value} = 0)"
    item = quote(f"#item{depth}")
    return f"[{_is_minus_zero(item, depth - 1)} FOR {item} IN {value}]"

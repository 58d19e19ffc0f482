"""Keep some of a batch's rows. A sampler narrows the query, so the other rows are never fetched."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from sql_source.explore.assets.keys import SourceField, digest
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.selection import Selection


def limit(database: Database, rows: Selection, n: int) -> Selection:
    return rows.ordered(*map(rows.column, rows.schema.key)).first(n)


def random(database: Database, rows: Selection, p: float) -> Selection:
    """Shuffled by the hash of the key where there is one, so that the sample can be drawn again."""
    with database.connect(f"count {rows.schema.name}") as connection:
        count = connection.scalar(rows.select(sa.func.count())) or 0
    hashes = [SourceField(database, rows, name).digest() for name in rows.schema.key]
    order = digest(database, functools.reduce(operator.add, hashes)) if hashes else sa.func.random()
    return rows.ordered(order).first(round(p * count))


def mod(database: Database, rows: Selection, column_name: str, mod: int, value: int = 0) -> Selection:
    rest = SourceField(database, rows, column_name).whole_number() % mod
    return rows.where(rest.in_([value % mod, value % mod - mod]))  # SQL's remainder takes the number's sign


def a_list(database: Database, rows: Selection, column_name: str, value_list: Sequence[Any]) -> Selection:
    return rows.where(SourceField(database, rows, column_name).is_in(value_list))


def hashed(
    database: Database, rows: Selection, column_name: str, hash_digits: int = 1, hash_value: str = "f"
) -> Selection:
    return rows.where(SourceField(database, rows, column_name).hash(hash_digits) == str(hash_value).lower())


SAMPLERS: dict[str, Callable[..., Selection]] = {
    "limit": limit,
    "random": random,
    "mod": mod,
    "a_list": a_list,
    "hash": hashed,
}

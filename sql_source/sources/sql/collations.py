"""Keys under a loose collation. There `bob` and `Bob ` are one key, and an update may change its text."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.errors import SourceError
from sql_source.sources.sql.database import Database, Interrupted
from sql_source.sources.sql.reader import Reader
from sql_source.sources.sql.selection import Selection, bound, raw
from sql_source.sources.values import objects

_ALIKE = ("a", "A", "a ", "á")
_MOST_LISTED = 1000  # keys in one query


def is_loose(database: Database, keys: Selection) -> bool:
    """Whether a column's collation ignores letter case, accents or trailing spaces."""
    return any(_is_loose(database, keys, name) for name in _texts(keys))


def sorts_across_cases(database: Database, table: Selection, name: str) -> bool:
    """Whether a column's collation puts `a` before `B`, as a dictionary does and bytes do not."""
    if name not in _texts(table) or table.schema.column(name).type != "VARCHAR":
        return False
    none = table.where(sa.false()).select(raw(table.column(name)).label("v"))
    samples = (sa.select(sa.literal_column(f"'{text}'", sa.String)) for text in "aB")
    value = sa.union_all(none, *samples).subquery().c.v
    with database.connect(f"read {table.schema.name}") as connection:
        return bool(connection.scalar(sa.select(sa.func.min(value))) == "a")


def respelled(database: Database, keys: Selection, old: pa.Table, new: pa.Table) -> list[str]:
    """Find the old keys whose text has changed, and return their `identities`.

    Such a key is no longer in the source, which takes it as equal to the key in the same row of `new`.
    """
    present = _equal_to(database, keys, old)
    is_gone = [key not in present for key in identities(old)]
    old, new = old.filter(is_gone), new.filter(is_gone)
    matching = _equal_to(database, keys, old)
    return [key for key, new_key in zip(identities(old), identities(new), strict=True) if new_key in matching]


def identities(keys: pa.Table) -> list[str]:
    """Return a text for each row. Two rows have the same text only if their values are identical."""
    columns: list[Any] = [objects.to_objects(column.combine_chunks(), "") for column in keys.columns]
    return list(map(repr, zip(*columns, strict=True)))


def _texts(keys: Selection) -> list[str]:
    declared = {name: keys.column(name).type for name in keys.schema.names}
    return [name for name, t in declared.items() if isinstance(t, sa.String) and not isinstance(t, sa.Enum)]


def _is_loose(database: Database, keys: Selection, name: str) -> bool:
    # A union takes the column's collation, and keeps one of the values that are equal under it.
    none = keys.where(sa.false()).select(raw(keys.column(name)).label("v"))
    for alike in (_ALIKE, _ALIKE[:-1]):
        samples = (sa.select(sa.literal_column(f"'{text}'", sa.String)) for text in alike)
        try:
            with database.connect(f"read {keys.schema.name}") as connection:
                return len(connection.execute(sa.union(none, *samples)).all()) < len(alike)
        except Interrupted:
            raise
        except SourceError:  # a character set without that accent, or a type that only looks like text
            continue
    return False


def _equal_to(database: Database, keys: Selection, wanted: pa.Table) -> set[str]:
    """Return the `identities` of the source's keys that equal a wanted key under its collation."""
    found: set[str] = set()
    for batch in wanted.to_batches(_MOST_LISTED) if len(wanted) else ():
        listed = (raw(keys.column(n)).in_(map(bound, batch[n].unique().to_pylist())) for n in _texts(keys))
        reader, rows = Reader(database), keys.where(*listed)
        with closing(reader.chunks(reader.sized(rows, database.dialect.doubtful(rows)))) as chunks:
            for chunk in chunks:
                found.update(identities(chunk.data.select(wanted.column_names)))
    return found

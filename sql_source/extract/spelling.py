"""Keys that a source compares loosely. There `bob` and `Bob ` are one key, which an update may spell anew."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from sql_source.core.errors import SourceError
from sql_source.extract import objects
from sql_source.extract.database import Database, Interrupted
from sql_source.extract.reader import Reader
from sql_source.extract.selection import Selection, bound, raw

_ALIKE = ("a", "A", "a ", "á")
_MOST_LISTED = 1000  # values in one query. Beyond that, every key is read


def loose_column(database: Database, keys: Selection) -> str | None:
    """The first column whose collation ignores letter case, accents or trailing spaces."""
    for name in keys.schema.names:
        column = keys.column(name)
        if not isinstance(column.type, sa.String) or isinstance(column.type, sa.Enum):
            continue
        # A union takes the column's collation, and keeps one of the values that are equal under it.
        samples = (sa.select(sa.literal_column(f"'{text}'", sa.String)) for text in _ALIKE)
        distinct = sa.union(keys.where(sa.false()).select(raw(column).label("v")), *samples)
        try:
            with database.connect(f"read {keys.schema.name}") as connection:
                if len(connection.execute(distinct).all()) < len(_ALIKE):
                    return name
        except Interrupted:
            raise
        except SourceError:  # a type that only looks like text
            continue
    return None


def present(database: Database, keys: Selection, loose: str, wanted: pa.Table) -> dict[str, bool]:
    """Whether the source has each wanted key in that very spelling, by `identities`."""
    found = dict.fromkeys(identities(wanted), False)
    values = wanted[loose].unique().drop_null().to_pylist()
    if len(values) <= _MOST_LISTED:
        keys = keys.where(raw(keys.column(loose)).in_(map(bound, values)))
    reader = Reader(database)
    with closing(reader.chunks(reader.sized(keys, database.dialect.doubtful(keys)))) as chunks:
        for chunk in chunks:
            found |= dict.fromkeys(found.keys() & identities(chunk.data.select(wanted.column_names)), True)
    return found


def identities(keys: pa.Table) -> list[str]:
    """A text for each row, which equals only that of the same values."""
    columns: list[Any] = [objects.to_objects(column.combine_chunks(), "") for column in keys.columns]
    return list(map(repr, zip(*columns, strict=True)))

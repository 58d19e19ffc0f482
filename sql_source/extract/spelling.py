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
_MOST_LISTED = 1000  # keys in one query


def is_loose(database: Database, keys: Selection) -> bool:
    """Whether a column's collation ignores letter case, accents or trailing spaces."""
    return any(_is_loose(database, keys, name) for name in _texts(keys))


def respelled(database: Database, keys: Selection, old: pa.Table, new: pa.Table) -> list[str]:
    """The `identities` of the old keys that the source lacks, and takes for the new key in the same row."""
    present = _equal_to(database, keys, old)
    is_gone = [key not in present for key in identities(old)]
    old, new = old.filter(is_gone), new.filter(is_gone)
    heirs = _equal_to(database, keys, old)
    return [key for key, heir in zip(identities(old), identities(new), strict=True) if heir in heirs]


def identities(keys: pa.Table) -> list[str]:
    """A text for each row, which equals only that of the same values."""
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
    """The `identities` of the source's keys whose texts it takes for wanted ones."""
    found: set[str] = set()
    for batch in wanted.to_batches(_MOST_LISTED) if len(wanted) else ():
        listed = (raw(keys.column(n)).in_(map(bound, batch[n].unique().to_pylist())) for n in _texts(keys))
        reader, rows = Reader(database), keys.where(*listed)
        with closing(reader.chunks(reader.sized(rows, database.dialect.doubtful(rows)))) as chunks:
            for chunk in chunks:
                found.update(identities(chunk.data.select(wanted.column_names)))
    return found

"""From a selection to mapped chunks. The same code runs here and, pickled, in a worker."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from sql_source.core.chunk import Chunk
from sql_source.extract.cursor import Cursor
from sql_source.extract.reader import Reader, empty
from sql_source.extract.selection import Selection
from sql_source.flow.feeds.maps import Mapper


@dataclass(frozen=True)
class SqlRead:
    reader: Reader
    cursor: Cursor | None
    mapper: Mapper
    columns: frozenset[str]  # those that the user chose

    def chunks(self, rows: Selection, snapshot: str | None = None) -> Generator[Chunk, None, None]:
        """At least one chunk, in the types that the reader knows so far. May raise `TooNarrow`."""
        database, sized = self.reader.database, self.reader.sized(rows, ())
        with database.connect(f"read {rows.schema.name}") as connection:
            if snapshot:
                database.dialect.join_snapshot(connection, snapshot)
            with closing(self.reader.chunks_on(connection, sized)) as chunks:
                yield from self.mapper.apply(map(self._observed, _at_least_one(chunks, sized)))

    def _observed(self, chunk: Chunk) -> Chunk:
        """Note the cursor's mark. Its column is read for that even when the user leaves it out."""
        if not self.cursor:
            return chunk
        chunk, name = self.cursor.observe(chunk), self.cursor.column.name
        if name in self.columns:
            return chunk
        columns = tuple(column for column in chunk.columns if column.name != name)
        return replace(chunk, data=chunk.data.drop_columns(name), columns=columns, altered=[name])


def _at_least_one(chunks: Iterator[Chunk], rows: Selection) -> Iterator[Chunk]:
    yield next(chunks, None) or Chunk(empty(rows.schema.columns), rows.schema.columns, 0)
    yield from chunks

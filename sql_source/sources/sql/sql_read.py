"""From a selection to mapped chunks. The same code runs here and, pickled, in a worker."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core.chunk import Chunk, Role
from sql_source.sources.maps import Mapper
from sql_source.sources.sql.cursor import Cursor
from sql_source.sources.sql.reader import Reader
from sql_source.sources.sql.selection import Selection

_MOST_RUNS = 3  # rows with no cursor, settled rows and unsettled ones


@dataclass(frozen=True)
class SqlRead:
    reader: Reader
    cursor: Cursor | None
    mapper: Mapper
    columns: frozenset[str]  # those that the user chose
    role: Role = Role.UPSERT  # with a cursor, that of the rows behind its floor. Others are to upsert

    def without_maps(self) -> SqlRead:
        return replace(self, mapper=Mapper(replace(self.mapper.hints, steps=()), self.mapper.plan))

    def chunks(self, rows: Selection, snapshot: str | None = None) -> Generator[Chunk, None, None]:
        """At least one chunk, in the types that the reader knows so far. May raise `TooNarrow`."""
        return self._mapped(rows, lambda sized: self.reader.chunks(sized, snapshot))

    def chunks_on(self, connection: sa.Connection, rows: Selection) -> Generator[Chunk, None, None]:
        """The same, in a session that is open and stays so."""
        return self._mapped(rows, lambda sized: self.reader.chunks_on(connection, sized))

    def _mapped(
        self, rows: Selection, read: Callable[[Selection], Generator[Chunk, None, None]]
    ) -> Generator[Chunk, None, None]:
        sized = self.reader.sized(rows, ())
        with closing(read(sized)) as chunks:
            parts = (part for chunk in _at_least_one(chunks, sized) for part in self._by_role(chunk))
            yield from self.mapper.apply(map(self._observed, parts))

    def _by_role(self, chunk: Chunk) -> Iterator[Chunk]:
        if self.role is Role.UPSERT or not (self.cursor and chunk.rows_read):
            yield replace(chunk, role=self.role if not self.cursor else Role.UPSERT)
            return
        are_settled = self.cursor.are_settled(chunk)
        runs = pc.run_end_encode(are_settled.combine_chunks())
        if len(runs.values) <= _MOST_RUNS:  # rows that come in the cursor's order keep it
            ends = runs.run_ends.to_pylist()
            slices = (chunk.data[start:end] for start, end in zip([0, *ends], ends, strict=False))
            parts = list(zip(slices, runs.values.to_pylist(), strict=True))
        else:
            parts = [
                (chunk.data.filter(are_settled), True),
                (chunk.data.filter(pc.invert(are_settled)), False),
            ]
        for data, is_settled in parts:
            yield replace(
                chunk, data=data, rows_read=len(data), role=self.role if is_settled else Role.UPSERT
            )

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
    yield next(chunks, None) or Chunk.empty(rows.schema.columns)
    yield from chunks

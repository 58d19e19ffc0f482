"""Files read as one table, with every column that any of them has, in a type that holds all its values."""

from __future__ import annotations

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sql_source.core import types
from sql_source.core.chunk import Chunk
from sql_source.core.errors import SourceError
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.files.folder import File, Folder
from sql_source.extract.files.options import ReaderOptions
from sql_source.extract.files.reader import NO_VALUES, FileReader

# Readers are kept, each with its copy of a file, up to this size in all. Further files are fetched again.
_KEPT_BYTES = 2**30


@dataclass
class FileSet:
    name: str
    files: Sequence[File]
    options: ReaderOptions = field(default_factory=ReaderOptions)
    known: Mapping[str, str] = field(default_factory=dict)  # the types of the files that came before

    @classmethod
    def at(cls, address: str | os.PathLike[str], options: ReaderOptions | None = None) -> FileSet:
        """One file, by its path or its address on S3."""
        path = address if isinstance(address, str) else Path(address).as_posix()
        folder, slash, name = path.rpartition("/")
        file = File(Folder(folder or slash or "."), name)
        return cls(name.partition(".")[0], [file], options or ReaderOptions())

    @cached_property
    def schema(self) -> TableSchema:
        """For text, this costs a scan of each file."""
        if not (self.files or self.known):
            raise SourceError(f"No file belongs to {self.name}. Check its folder and its pattern.")
        found = [column for reader in self._readers() for column in reader.columns]
        return TableSchema(self.name, holding_all([*(Column(*each) for each in self.known.items()), *found]))

    def chunks(self, columns: Sequence[str], limit: int | None = None) -> Generator[Chunk, None, None]:
        wanted, rows = tuple(map(self.schema.column, columns)), 0
        for reader in self._readers():
            for data in reader.tables(wanted):
                data = data if limit is None else data[: limit - rows]
                yield Chunk(data, wanted, len(data))
                if (rows := rows + len(data)) == limit:
                    return

    @cached_property
    def _first_readers(self) -> list[FileReader]:
        before = itertools.accumulate((file.size for file in self.files), initial=0)
        kept = [file for file, size in zip(self.files, before, strict=False) if size < _KEPT_BYTES]
        return [FileReader(file, self.options) for file in kept]

    def _readers(self) -> Iterator[FileReader]:
        yield from self._first_readers
        yield from (FileReader(file, self.options) for file in self.files[len(self._first_readers) :])


def guessed(schema: TableSchema) -> TableSchema:
    """A column with no values yet is created as text. Its chunks hold Arrow's null type, which says so."""
    columns = (replace(c, type="VARCHAR") if c.type == NO_VALUES else c for c in schema.columns)
    return replace(schema, columns=tuple(columns))


def holding_all(columns: Iterable[Column]) -> tuple[Column, ...]:
    """One column for each name, of a type that holds the values of all that have it."""
    found: dict[str, Column] = {}
    for column in columns:
        first = found.setdefault(column.name, column)
        if known := sorted({first.type, column.type} - {NO_VALUES}):
            found[column.name] = replace(first, type=types.unions(known[0], known[-1])[0])
    return tuple(found.values())

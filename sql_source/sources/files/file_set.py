"""Files read as one table, with every column that any of them has, in a type that holds all its values."""

from __future__ import annotations

import functools
import itertools
import logging
import os
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sql_source.core import types
from sql_source.core.change_set import ChangeSet, Origin
from sql_source.core.chunk import Chunk
from sql_source.core.errors import SourceError, unknown
from sql_source.core.schema import Column, TableSchema
from sql_source.sources.files.folder import File, Folder
from sql_source.sources.files.notation import CONVENTIONS
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.reader import FileReader, column_key
from sql_source.sources.files.text_types import NO_VALUES, EmptyFile, FileColumn
from sql_source.sources.hints import Hints
from sql_source.sources.maps import Mapper
from sql_source.sources.source import ScanOptions, TableSource

log = logging.getLogger("sql_source")

# Readers are kept, each with its copy of a file, up to this size in all. Further files are fetched again.
_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class Earlier:
    """What the files of earlier runs have shown."""

    types: Mapping[str, str] = field(default_factory=dict)  # of the columns whose rows stay
    names: Sequence[str] = ()  # as the table spells them
    conventions: Mapping[str, list[str]] = field(default_factory=dict)


@dataclass
class FileSet(TableSource):
    """A fixed list of files, read whole each time. `FileSource` picks the files that a run needs."""

    name: str
    files: Sequence[File]
    options: ReaderOptions = field(default_factory=ReaderOptions)
    earlier: Earlier = field(default_factory=Earlier)

    def __post_init__(self) -> None:
        self.origin = Origin("", "", self.name)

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
        if not (self.files or self.earlier.types):
            raise SourceError(f"No file belongs to {self.name}. Check its folder and its pattern.")
        names = dict.fromkeys(itertools.chain(self.earlier.types, *self._columns.values()))
        for name in self.options.dtype:
            if column_key(name) not in map(column_key, names):
                raise unknown("column", name, names, self.name)
        return TableSchema(self.name, tuple(Column(name, self._type(name)) for name in names))

    @cached_property
    def conventions(self) -> dict[str, list[str]]:
        """For each column, the ways of writing numbers or dates that some file has proved."""
        found = dict(self.earlier.conventions)
        for own in self._columns_alone.values():
            for name, column in own.items():
                if column.convention:
                    found[name] = sorted({*found.get(name, ()), column.convention})
        return found

    def changes(self, options: ScanOptions) -> ChangeSet:
        hints = options.hints
        plan = hints.plan(self.schema)
        return ChangeSet(self.schema, plan, Mapper(hints, plan).apply(self.scan(hints)))

    def scan(self, hints: Hints) -> Iterator[Chunk]:
        """At least one chunk of the columns that the hints choose, before maps."""
        names = hints.chosen(self.schema)
        columns = tuple(map(guessed(self.schema).column, names))
        is_empty = True
        for chunk in self.chunks(names, hints.limit):
            is_empty = False
            yield replace(chunk, columns=columns)
        if is_empty:
            yield Chunk.empty(columns)

    def chunks(self, columns: Sequence[str], limit: int | None = None) -> Generator[Chunk, None, None]:
        wanted, rows = tuple(map(self.schema.column, columns)), 0
        for file, own in self._columns.items():
            for data in self._reader(file).tables({column: own.get(column.name) for column in wanted}):
                data = data if limit is None else data[: limit - rows]
                yield Chunk(data, wanted, len(data))
                if (rows := rows + len(data)) == limit:
                    return

    @cached_property
    def _columns_alone(self) -> dict[File, dict[str, FileColumn]]:
        """The columns that each file shows by itself, under the table's names. Empty files are left out."""
        names, found, empty = dict.fromkeys(self.earlier.names), {}, {}
        for file in self.files:
            try:
                found[file] = _named(self._reader(file).columns, names)
                names |= dict.fromkeys(found[file])
            except EmptyFile as error:
                empty[file] = error
        for file, reason in empty.items():
            if not (found or self.earlier.types):
                raise SourceError(f"Could not read {file}: {reason}.")
            log.warning("%s is empty, and is skipped.", file)
        return found

    @cached_property
    def _columns(self) -> dict[File, dict[str, FileColumn]]:
        """A column with two readings takes the one that other files have proved, if they agree.

        So does one with only the likes of NA, which are NULL if the other files have numbers or dates.
        """
        found = {file: dict(own) for file, own in self._columns_alone.items()}
        for name, (convention, *rivals) in self.conventions.items():
            for file, own in found.items():
                column = own.get(name)
                if column and not (rivals or column.convention) and _may_follow(column, convention):
                    own[name] = self._reader(file).reread(column, CONVENTIONS[convention])
        for name in {name for own in found.values() for name, c in own.items() if c.is_all_missing}:
            having = [own for own in found.values() if name in own]
            shown = [own[name].type for own in having if not own[name].is_all_missing]
            others = sorted({*shown, self.earlier.types.get(name, NO_VALUES)} - {NO_VALUES})
            if others and _unions(others)[0] != "VARCHAR":
                for own in having:
                    own[name] = FileColumn(name, NO_VALUES) if own[name].is_all_missing else own[name]
        return found

    def _type(self, name: str) -> str:
        """A type that holds the column's values in every file."""
        columns = {file: own[name] for file, own in self._columns.items() if name in own}
        if doubtful := next((file for file, column in columns.items() if column.doubt), None):
            log.warning("The column %s is read as text in %s. %s", name, doubtful, columns[doubtful].doubt)
        found = {self.earlier.types.get(name, NO_VALUES), *(column.type for column in columns.values())}
        *candidates, certain = _unions(sorted(found - {NO_VALUES}) or [NO_VALUES])
        for type_ in candidates:
            others = {file: c for file, c in columns.items() if c.type not in (type_, NO_VALUES)}
            if all(self._reader(file).holds(column, type_) for file, column in others.items()):
                return type_
        return certain

    @cached_property
    def _kept_readers(self) -> dict[File, FileReader]:
        before = itertools.accumulate((file.size for file in self.files), initial=0)
        kept = [file for file, size in zip(self.files, before, strict=False) if size < _KEPT_BYTES]
        return {file: FileReader(file, self.options) for file in kept}

    def _reader(self, file: File) -> FileReader:
        return self._kept_readers.get(file) or FileReader(file, self.options)


def guessed(schema: TableSchema) -> TableSchema:
    """A column with no values yet is created as text. Its chunks hold Arrow's null type, which says so."""
    columns = (replace(c, type="VARCHAR") if c.type == NO_VALUES else c for c in schema.columns)
    return replace(schema, columns=tuple(columns))


def _named(columns: Sequence[FileColumn], names: Collection[str]) -> dict[str, FileColumn]:
    """A file's columns under the names that other files gave them, where those differ only in case."""
    own = {column.name for column in columns}
    free = {column_key(name): name for name in names if name not in own}
    return {c.name if c.name in names else free.pop(column_key(c.name), c.name): c for c in columns}


def _may_follow(column: FileColumn, convention: str) -> bool:
    """Whether the convention could change its reading. 1.234 passes for a fraction by itself."""
    return bool(column.doubt) or (column.type == "DOUBLE" and convention == "decimal_comma")


def _unions(found: Sequence[str]) -> list[str]:
    """Types that may hold the values of all these, best first. Only the last is sure to."""
    best = functools.reduce(lambda a, b: types.unions(a, b)[0], found)
    certain = functools.reduce(lambda a, b: types.unions(a, b)[-1], found)
    if best == certain:
        return [best]
    scales = [size[1] for type_ in found if type_.startswith("DECIMAL") and (size := types.digits(type_))]
    exact = [types.decimal(types.MAX_DIGITS - max(scales), max(scales))] if scales else []
    return [*exact, best, *({"TIMESTAMP_NS"} & set(found)), certain]

"""Between exploring and loading: a batch's rows as a resource, and a resource's rows as data to check."""

from __future__ import annotations

import functools
import shutil
import tempfile
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sql_source.core.chunk import WORKING, Chunk
from sql_source.core.schema import Column, TableSchema
from sql_source.explore.sql_rows import SqlRows, without_unsized
from sql_source.extract.files import NO_VALUES, File, FileSet, holding_all
from sql_source.flow.feeds.data_feed import DataFeed
from sql_source.flow.feeds.file_feed import FileFeed
from sql_source.flow.feeds.sql_feed import SqlFeed
from sql_source.flow.resource import Resource


def resource_of(name: str, rows: Any) -> Resource:
    """One batch's rows."""
    if isinstance(rows, SqlRows):
        return Resource(name, SqlFeed(rows.reader.database, rows.origin, lambda _: rows.selection))
    if isinstance(rows, FileSet):
        (file,) = rows.files
        unlisted = [File(file.folder, file.name)]  # it may have changed since it was listed
        return Resource(name, FileFeed(name, file.folder, lambda: replace(rows, files=unlisted)))
    return Resource(name, DataFeed(name, rows))


@dataclass
class ResourceRows:
    """A resource as a `data.Stream`: the rows that a first load would check, in the source's names."""

    resource: Resource

    @functools.cached_property
    def schema(self) -> TableSchema:
        hints = self.resource.hints
        with closing(self.resource.feed):
            reading = self.resource.read()
        columns = without_unsized(reading.schema).columns
        if hints.steps:
            columns = holding_all(column for found in self._mapped.values() for column in found)
        has_key = set(reading.plan.key) <= {column.name for column in columns}
        return TableSchema(self.resource.name, columns, tuple(reading.plan.key) if has_key else ())

    def chunks(self, columns: Sequence[str], limit: int | None) -> Generator[Chunk, None, None]:
        if self.resource.hints.steps:
            for file in self._mapped:
                with pa.OSFile(file) as stored:
                    data = pa.ipc.open_stream(stored).read_all()
                yield Chunk(data, self.schema.columns, len(data))
            return
        narrow, own = self.resource.copy(), self.resource.hints.limit
        narrow.hints = narrow.hints.updated(included_columns=columns, limit=limit if own is None else own)
        yield from _chunks(narrow)

    @functools.cached_property
    def _mapped(self) -> dict[str, tuple[Column, ...]]:
        """Only the last row tells which columns the maps make, so each chunk waits in a file. By its path."""
        folder = tempfile.mkdtemp(prefix="sql_source_")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        files: dict[str, tuple[Column, ...]] = {}
        for number, chunk in enumerate(_chunks(self.resource)):
            with pa.ipc.new_stream(file := f"{folder}/{number}", chunk.data.schema) as writer:
                writer.write_table(chunk.data)
            files[file] = tuple(
                replace(column, type=NO_VALUES) if chunk.data[column.name].type == "null" else column
                for column in chunk.columns
                if column.name not in WORKING
            )
        return files


def _chunks(resource: Resource) -> Generator[Chunk, None, None]:
    with closing(resource.feed), closing(resource.read().chunks) as chunks:
        yield from chunks

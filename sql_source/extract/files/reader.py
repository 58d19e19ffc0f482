"""Read one file: Parquet in place, and text from a private copy, so that it is fetched once."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import duckdb
import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.chunk import Chunk
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError, SourceError, unknown
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.files import delimited, json_lines, text_types
from sql_source.extract.files.folder import File, Folder
from sql_source.extract.files.options import ReaderOptions

SUFFIXES = {
    **dict.fromkeys(("csv", "tsv", "tab", "psv", "txt"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}
_ROWS = 100_000
_REMEDIES = {
    "Expected Number of Columns": "Mend that line, or give sep, skiprows or escapechar if they were misjudged",
    "unterminated quote": "Close the quote, or give quotechar or escapechar",
    "Could not convert": "Mend the value, or change dtype or na_values",
    "Malformed JSON": "Write one JSON object on each line",
    "Parquet": "Check that it is a whole Parquet file",
}


@dataclass
class FileReader:
    file: File
    options: ReaderOptions = field(default_factory=ReaderOptions)

    @classmethod
    def at(cls, address: str | os.PathLike[str], options: ReaderOptions | None = None) -> FileReader:
        text = address if isinstance(address, str) else Path(address).as_posix()
        folder, slash, name = text.rpartition("/")
        return cls(File(Folder(folder or slash or "."), name), options or ReaderOptions())

    @cached_property
    def format(self) -> str:
        suffix = re.sub(r"\.(gz|bz2|zst)$", "", self.file.name.lower()).rpartition(".")[2]
        if found := self.options.format or SUFFIXES.get(suffix):
            return found
        raise SourceError(
            f"Could not read {self.file}: its name does not show it to be CSV, JSON Lines or Parquet. "
            "Save it as one of those, or give the reader option format."
        )

    @cached_property
    def schema(self) -> TableSchema:
        """For text, this costs a scan: a type must hold every value."""
        with self._explained():
            if self.format == "parquet":
                with self._parquet() as file:
                    columns = arrow_columns(file.schema_arrow)
            else:
                columns = tuple(self._text)
        return TableSchema(Path(self.file.name).name.partition(".")[0], columns)

    def chunks(self, columns: Sequence[str], limit: int | None = None) -> Generator[Chunk, None, None]:
        described, rows = tuple(map(self.schema.column, columns)), 0
        with self._explained():
            for batch in self._batches(described):
                data = pa.table(batch if limit is None else batch[: limit - rows])
                yield Chunk(data, described, len(data))
                if (rows := rows + len(data)) == limit:
                    return

    def _batches(self, columns: Sequence[Column]) -> Iterable[pa.RecordBatch]:
        if self.format == "parquet":
            with self._parquet() as file:
                yield from file.iter_batches(_ROWS, columns=[column.name for column in columns])
        else:
            values = ", ".join(f"{self._text[column]} AS {quote(column.name)}" for column in columns)
            with self._db.cursor() as db:
                yield from duck.stream(db, f"SELECT {values} FROM cells")

    @contextmanager
    def _parquet(self) -> Iterator[pa.parquet.ParquetFile]:
        from pyarrow import parquet

        with self.file.folder.filesystem.open_input_file(self.file.path) as file:
            yield parquet.ParquetFile(file)

    @cached_property
    def _db(self) -> duck.Connection:
        return duck.connect()

    @cached_property
    def _copy(self) -> Path:
        """The file's text, unpacked and in UTF-8."""
        folder = tempfile.mkdtemp(prefix="sql_source_")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder, "text")
        stream = self.file.folder.filesystem.open_input_stream(self.file.path)
        with io.TextIOWrapper(stream, self.options.encoding, newline="") as text, path.open("wb") as copy:
            copy.write(text.read(1).lstrip("\ufeff").encode())
            while block := text.read(2**20):
                copy.write(block.encode())
        return path

    @cached_property
    def _text(self) -> dict[Column, str]:
        """Make the view `cells`, which holds text, and give the SQL for each column's values."""
        view = json_lines.view if self.format == "jsonl" else delimited.view
        found, spelling = view(self._db, self._copy, self.options)
        for name, wanted in self.options.dtype.items():
            if name not in found:
                raise unknown("column", name, found, str(self.file))
            found[name] = str(self._db.dtype(wanted))
        columns = [Column(name, type_ or "VARCHAR") for name, type_ in found.items()]
        return {column: text_types.convert(column.name, column.type, spelling) for column in columns}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self.file.folder.explained(f"read {self.file}"):
                yield
        except ConfigError:
            raise
        except UnicodeError:
            raise SourceError(
                f"Could not read {self.file}: it is not {self.options.encoding} text. Save it as UTF-8, "
                "or give the reader option encoding, such as 'cp1252' or 'utf-16'."
            ) from None
        except (ValueError, csv.Error, duckdb.Error, pa.ArrowException) as error:
            raise SourceError(f"Could not read {self.file}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """DuckDB goes on to quote the row and our query, and to suggest options that are not ours."""
    text = re.sub(r"(?s)Original Line:.*\n(?=Expected Number|Value with)", "", str(error))
    text = re.split(r"Original Line|Possible (?:fix|Solution)|The search space|LINE \d+:", text)[0]
    text = " ".join(re.sub(r'^[\w ]+ Error: | in file "[^"]*"', "", text).split()).rstrip(".")
    remedies = (remedy for words, remedy in _REMEDIES.items() if words in text)
    return ". ".join([text, *itertools.islice(remedies, 1)]) + "."


def arrow_columns(schema: pa.Schema) -> tuple[Column, ...]:
    return tuple(Column(field.name, types.from_arrow(field.type)) for field in schema)

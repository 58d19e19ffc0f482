"""Read one file: Parquet in place, and text from a private copy, so that it is fetched once."""

from __future__ import annotations

import csv
import io
import itertools
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import duckdb
import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.duck import quote
from sql_source.core.errors import ConfigError, SourceError, unknown
from sql_source.core.schema import Column
from sql_source.extract import fit
from sql_source.extract.files import delimited, json_lines, text_types
from sql_source.extract.files.folder import File
from sql_source.extract.files.options import ReaderOptions

SUFFIXES = {
    **dict.fromkeys(("csv", "tsv", "tab", "psv", "txt"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}
NO_VALUES = '"NULL"'  # the type of a column that is empty throughout

_ROWS = 100_000
_SMALL_BYTES = 2**20
_BLANK_LINE = re.compile(r"\n[ \t]+[\r\n]")
_REMEDIES = {
    "Expected Number of Columns": "Mend that line, or give sep, skiprows or escapechar",
    "unterminated quote": "Close the quote, or give quotechar or escapechar",
    "invalid state": "Save it with one kind of line ending, and with each quote closed",
    "Could not convert": "Mend the value, or change dtype or na_values",
    "not in range": "Give that column a dtype, such as VARCHAR",
    "Malformed JSON": "Write one JSON object on each line",
    "Parquet": "Check that it is a whole Parquet file",
}


@dataclass
class FileReader:
    file: File
    options: ReaderOptions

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
    def columns(self) -> tuple[Column, ...]:
        with self._explained():
            if self.format != "parquet":
                return tuple(Column(name, type_ or NO_VALUES) for name, type_ in self._cells.types.items())
            with self._parquet() as file:
                return arrow_columns(file.schema_arrow)

    def tables(self, columns: Sequence[Column]) -> Iterator[pa.Table]:
        """The rows, with these columns in these types. One that the file lacks is NULL."""
        names = [column.name for column in columns]
        with self._explained():
            for batch in self._batches(columns):
                found = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield pa.table([_as(found.get(c.name, pa.nulls(len(batch))), c.type) for c in columns], names)

    def _batches(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        wanted = {column.name: column.type for column in columns}
        own = [c for c in self.columns if c.name in wanted and c.type != NO_VALUES] or self.columns[:1]
        if self.format == "parquet":
            with self._parquet() as file:
                yield from file.iter_batches(_ROWS, columns=[column.name for column in own])
            return
        # A column that is text in another file is taken as it is written here.
        own = [
            replace(c, type="VARCHAR") if wanted.get(c.name) in ("VARCHAR", NO_VALUES, None) else c
            for c in own
        ]
        values = ", ".join(
            f"{text_types.convert(c.name, c.type, self._cells.spelling)} AS {quote(c.name)}" for c in own
        )
        with self._connect() as db:
            for batch in duck.stream(db, f"SELECT {values} FROM {self._cells.sql}"):
                yield from (batch[start : start + _ROWS] for start in range(0, len(batch), _ROWS))

    @contextmanager
    def _parquet(self) -> Iterator[pa.parquet.ParquetFile]:
        from pyarrow import parquet

        with self.file.folder.filesystem.open_input_file(self.file.path) as file:
            yield parquet.ParquetFile(file)

    def _connect(self) -> duck.Connection:
        """Starting a database takes longer than reading a small file."""
        return duck.calculator() if self._copy[0].stat().st_size < _SMALL_BYTES else duck.connect()

    @cached_property
    def _copy(self) -> tuple[Path, bool]:
        """The file's text, unpacked and in UTF-8, and whether it has mixed endings or lines of spaces."""
        folder = tempfile.mkdtemp(prefix="sql_source_")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder, "text")
        stream = self.file.folder.filesystem.open_input_stream(self.file.path)
        with io.TextIOWrapper(stream, self.options.encoding, newline="") as text, path.open("wb") as copy:
            copy.write(text.read(1).lstrip("\ufeff").encode())
            has_blanks = False
            while block := text.read(2**20) + text.readline():
                has_blanks = has_blanks or bool(_BLANK_LINE.search(f"\n{block}\n"))
                copy.write(block.encode())
            return path, has_blanks or isinstance(text.newlines, tuple)

    @cached_property
    def _cells(self) -> text_types.Cells:
        path, is_untidy = self._copy
        with self._connect() as db:
            if self.format == "jsonl":
                cells = json_lines.cells(db, path, self.options)
            else:
                cells = delimited.cells(db, path, self.options, is_untidy)
            for name, wanted in self.options.dtype.items():
                if name not in cells.types:
                    raise unknown("column", name, cells.types, str(self.file))
                cells.types[name] = str(db.dtype(wanted))
        return cells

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
    return tuple(
        Column(f.name, NO_VALUES if f.type == pa.null() else types.from_arrow(f.type)) for f in schema
    )


def _as(values: pa.Array, type_: str) -> pa.Array:
    """Arrow's cast raises where a value would change. DuckDB makes JSON and intervals, which Arrow cannot."""
    if type_ == NO_VALUES:
        return pa.nulls(len(values))
    if values.type == pa.string():
        fitted = fit.fit(values, type_)
        if lost := values.filter(fitted.is_null()).drop_null()[:1].to_pylist():
            raise ValueError(f"Could not convert {lost[0]!r} to {type_} exactly")
        return fitted
    if type_ in ("JSON", "INTERVAL") or (
        type_ == "VARCHAR" and isinstance(values.type, pa.BaseExtensionType)
    ):
        values = duck.compute(f"CAST(v AS {type_})", v=values).column(0).combine_chunks()
    return values.cast(types.to_arrow(type_))

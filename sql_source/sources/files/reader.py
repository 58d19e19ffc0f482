"""Read one file: Parquet in place, and text from a private copy, so that it is fetched once."""

from __future__ import annotations

import csv
import io
import itertools
import re
import shutil
import tempfile
import unicodedata
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import duckdb
import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.duck import quote
from sql_source.core.errors import SourceError, SqlSourceError
from sql_source.core.schema import Column
from sql_source.sources.files import delimited, json_lines, text_types
from sql_source.sources.files.folder import File, partitions
from sql_source.sources.files.notation import Notation
from sql_source.sources.files.options import ReaderOptions
from sql_source.sources.files.parquet import ParquetTable
from sql_source.sources.files.text_types import NO_VALUES, EmptyFile, FileColumn
from sql_source.sources.values import fit

SUFFIXES = {
    **dict.fromkeys(("csv", "tsv", "tab", "psv", "txt"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
}

_ROWS = 100_000
_SMALL_BYTES = 2**20
_BLANK_LINE = re.compile(r"\n[ \t]+[\r\n]")
_SHORTEN = "Check its line endings, or save it as Parquet"
_REMEDIES = {
    "Maximum line size": _SHORTEN,
    "maximum_object_size": _SHORTEN,
    "Expected Number of Columns": "Mend that line, or give sep, skiprows or escapechar",
    "unterminated quote": "Close the quote, or give quotechar or escapechar",
    "invalid state": "Save it with one kind of line ending, and with each quote closed",
    "Could not convert": "Mend the value, or change dtype or na_values",
    "not in range": "Give that column a dtype, such as VARCHAR",
    "Malformed JSON": "Write one JSON object on each line",
    "Parquet": "Check that it is a whole Parquet file",
}


class _Inexact(SourceError):
    """A value does not fit the type that its column is to have."""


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
    def columns(self) -> list[FileColumn]:
        """The file's own columns, and then those of its folders. Raises EmptyFile if it names none."""
        with self._explained():
            if self.format == "parquet":
                own = [FileColumn(c.name, c.type) for c in arrow_columns(self._parquet.schema)]
            else:
                own = list(self._cells.columns.values())
            own += [FileColumn(name, _type_of_partition(value)) for name, value in self._partitions.items()]
            return [self._as_declared(column) for column in own]

    def reread(self, column: FileColumn, convention: Notation) -> FileColumn:
        """The column in a convention that other files have shown, if all its values fit that."""
        if self.format == "parquet" or column.name in self._partitions:
            return column
        with self._explained(), self._connect() as db:
            found = text_types.reread(db, self._cells.sql, column, convention)
        return self._as_declared(found) if found else column

    def holds(self, column: FileColumn, type_: str) -> bool:
        """Whether the type holds each of the column's values exactly. It costs a scan."""
        try:
            for _ in self.tables({Column(column.name, type_): column}):
                pass
        except _Inexact:
            return False
        return True

    def tables(self, wanted: Mapping[Column, FileColumn | None]) -> Iterator[pa.Table]:
        """The rows, given the file's own column for each that is wanted. One that the file lacks is NULL."""
        # A column that is text in another file is taken as it is written here.
        own = {
            column: replace(mine, type="VARCHAR") if column.type == "VARCHAR" else mine
            for column, mine in wanted.items()
            if mine and mine.type != NO_VALUES
        }
        stored = [mine for mine in own.values() if mine.name not in self._partitions]
        with self._explained():
            for batch in self._batches(stored or [replace(self.columns[0], type="VARCHAR")]):
                arrays = [self._values(batch, own.get(column), column.type) for column in wanted]
                yield pa.table(arrays, [column.name for column in wanted])

    def _values(self, batch: pa.RecordBatch, column: FileColumn | None, type_: str) -> pa.Array:
        if column is None:
            return pa.nulls(len(batch), None if type_ == NO_VALUES else types.to_arrow(type_))
        is_stored = column.name not in self._partitions
        values = batch[column.name] if is_stored else pa.repeat(self._partitions[column.name], len(batch))
        try:
            return _as(_as(values, column.type), type_)
        except (ValueError, pa.ArrowException) as error:
            raise _Inexact(f"Could not read {self.file}, column {column.name}: {_reason(error)}") from None

    def _batches(self, columns: Sequence[FileColumn]) -> Iterator[pa.RecordBatch]:
        if self.format == "parquet":
            yield from self._parquet.batches([column.name for column in columns])
            return
        values = ", ".join(f"{self._converted(column)} AS {quote(column.name)}" for column in columns)
        with self._connect() as db:
            for batch in duck.stream(db, f"SELECT {values} FROM {self._cells.sql}"):
                yield from (batch[start : start + _ROWS] for start in range(0, len(batch), _ROWS))

    def _converted(self, column: FileColumn) -> str:
        """DuckDB would round to fit a decimal, or a type that the user chose, so those stay text here."""
        is_safe = column.type in types.NATIVE and not self._declared(column.name)
        return f"CAST({text_types.convert(column)} AS {column.type if is_safe else 'VARCHAR'})"

    def _declared(self, name: str) -> str | None:
        alike = (
            type_ for given, type_ in self.options.dtype.items() if column_key(given) == column_key(name)
        )
        return self.options.dtype.get(name) or next(alike, None)

    def _as_declared(self, column: FileColumn) -> FileColumn:
        type_ = self._declared(column.name)
        if not type_ or (self.format == "parquet" and column.name not in self._partitions):
            return column
        with duck.calculator() as db:
            return replace(column, type=str(db.dtype(type_)), doubt="", is_all_missing=False)

    @cached_property
    def _partitions(self) -> dict[str, str | None]:
        """Where the file has a column of the same name, that counts."""
        found = partitions(self.file.name)
        if not found:
            return {}
        own = set(
            map(column_key, self._parquet.schema.names if self.format == "parquet" else self._cells.columns)
        )
        return {name: value for name, value in found.items() if column_key(name) not in own}

    @cached_property
    def _parquet(self) -> ParquetTable:
        return ParquetTable(self.file)

    def _connect(self) -> duck.Connection:
        """A connection. A small file uses the shared one, as starting a database would take longer."""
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
            while block := text.read(2**20) + (rest := text.readline(delimited.LONGEST_ROW)):
                # DuckDB refuses a longer line, but drops a far longer one in silence.
                if self.format == "csv" and len(rest) == delimited.LONGEST_ROW:
                    raise ValueError(f"it has a line of over {delimited.LONGEST_ROW >> 20} MB. {_SHORTEN}")
                has_blanks = has_blanks or bool(_BLANK_LINE.search(f"\n{block}\n"))
                copy.write(block.encode())
            return path, has_blanks or isinstance(text.newlines, tuple)

    @cached_property
    def _cells(self) -> text_types.Cells:
        path, is_untidy = self._copy
        with self._connect() as db:
            if self.format == "jsonl":
                return json_lines.cells(db, path, self.options)
            return delimited.cells(db, path, str(self.file), self.options, is_untidy)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self.file.folder.explained(f"read {self.file}"):
                yield
        except (SqlSourceError, EmptyFile):
            raise
        except UnicodeError:
            raise SourceError(
                f"Could not read {self.file}: it is not {self.options.encoding} text. Save it as UTF-8, "
                "or give the reader option encoding, such as 'cp1252' or 'utf-16'."
            ) from None
        except (ValueError, csv.Error, duckdb.Error, pa.ArrowException) as error:
            raise SourceError(f"Could not read {self.file}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """An error's cause, without DuckDB's quotation of the row and the query, or its advice on options."""
    text = re.sub(r"(?s)Original Line:.*\n(?=Expected Number|Value with|Maximum line)", "", str(error))
    text = re.split(r"Original Line|Possible (?:fix|Solution)|The search space|LINE \d+:", text)[0]
    text = " ".join(re.sub(r'^[\w ]+ Error: | in file "[^"]*"', "", text).split()).rstrip(".")
    remedies = (remedy for words, remedy in _REMEDIES.items() if words in text)
    return ". ".join([text, *itertools.islice(remedies, 1)]) + "."


def arrow_columns(schema: pa.Schema) -> tuple[Column, ...]:
    return tuple(
        Column(f.name, NO_VALUES if f.type == pa.null() else types.from_arrow(f.type)) for f in schema
    )


def column_key(name: str) -> str:
    """The same for the names that files give to one column."""
    return unicodedata.normalize("NFC", name).strip().casefold().replace(" ", "_")


def _type_of_partition(value: str | None) -> str:
    """A type in which the value is written just so. `month=01` stays text."""
    if value is None:
        return NO_VALUES
    for type_ in ("BIGINT", "DATE", "BOOLEAN"):
        with suppress(pa.ArrowInvalid):
            if pa.scalar(value).cast(types.to_arrow(type_)).cast(pa.string()).as_py() == value:
                return type_
    return "VARCHAR"


def _as(values: pa.Array, type_: str) -> pa.Array:
    """Cast, and raise ValueError if a value would change."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type == types.to_arrow(type_) and type_ not in ("JSON", "UUID"):
        return values
    if pa.types.is_decimal(values.type) and type_ == "DOUBLE":
        doubles = values.cast(pa.string()).cast(pa.float64())
        if not _as(doubles, types.from_arrow(values.type)).equals(values):
            raise ValueError(f"Could not convert {values.type} to {type_} exactly")
        return doubles
    if pa.types.is_floating(values.type) and type_.startswith("DECIMAL"):
        values = values.cast(pa.string())  # Arrow's own cast rounds
    if values.type == pa.string():
        fitted = fit.fit(values, type_)
        if lost := values.filter(fitted.is_null()).drop_null()[:1].to_pylist():
            raise ValueError(f"Could not convert {lost[0]!r} to {type_} exactly")
        return fitted
    needs_duckdb = isinstance(values.type, pa.BaseExtensionType) or pa.types.is_nested(values.type)
    if type_.startswith(("JSON", "INTERVAL")) or (type_ == "VARCHAR" and needs_duckdb):
        values = duck.compute(f"CAST(v AS {type_})", v=values).column(0).combine_chunks()
    return values.cast(types.to_arrow(type_))

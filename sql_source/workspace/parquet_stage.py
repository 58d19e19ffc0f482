"""A large read, staged as Parquet files. They cost less than a table, and can be published as they are."""

from __future__ import annotations

import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sql_source.core import duck, types
from sql_source.core.chunk import CHUNK_BYTES, ROW_GROUP, WORKING, Chunk
from sql_source.workspace.stage import Stage
from sql_source.workspace.workspace import Workspace

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetWriter

FILE_BYTES = 32 * 2**20  # a merge rewrites each file that it touches

# A row group is written once it has enough rows and bytes, or so many bytes that its rows do not matter.
_GROUP_ROWS, _GROUP_BYTES, _MOST_BYTES = 30_000, CHUNK_BYTES // 2, 4 * CHUNK_BYTES
_SAMPLE_ROWS = 2048
# The types that Arrow writes as DuckDB does.
_PLAIN = (*types.INTEGERS, *types.FLOATS, *types.MOMENTS, "BOOLEAN", "VARCHAR", "BLOB")


class ParquetStage(Stage):
    """A stage whose rows are in `files`, so that only `keep` can change them.

    It falls back to an ordinary stage, with no files, if the rows are few, if the chunks differ in their
    columns, or if Arrow would write one of their types differently from DuckDB.
    """

    def __init__(self, workspace: Workspace, may_become_table: bool, compression: str) -> None:
        super().__init__(workspace, may_become_table)
        self.files: list[Path] = []
        self._folder = workspace.folder / uuid.uuid4().hex
        self._compression = compression
        self._waiting: list[Chunk] = []  # for the next row group
        self._waiting_rows = self._waiting_bytes = 0
        self._file: ParquetWriter | None = None
        self._uses_table = False

    def add(self, chunk: Chunk) -> None:
        self.columns = self.columns or chunk.columns
        if not (self._uses_table or (chunk.columns == self.columns and _is_plain(chunk))):
            self._fall_back_to_table()
        if self._uses_table:
            super().add(chunk)
            return
        self.rows += len(chunk.data)
        self._waiting.append(chunk)
        self._waiting_rows += len(chunk.data)
        self._waiting_bytes += chunk.data.nbytes
        if self._waiting_bytes >= (_GROUP_BYTES if self._waiting_rows >= _GROUP_ROWS else _MOST_BYTES):
            self._write_waiting()

    def finish(self) -> None:
        if not (self.files or self._uses_table):
            self._fall_back_to_table()
        if self._uses_table:
            super().finish()
            return
        if self._waiting:
            self._write_waiting()
        self._end_file()
        self.name = duck.typed(scan(self.files), self.columns)

    def keep(self, rows: str) -> None:
        super().keep(rows)
        self._remove_files()

    def close(self) -> None:
        self._remove_files()
        super().close()

    def _write_waiting(self) -> None:
        names = [column.name for column in self.columns]  # the files get no field metadata
        rows = pa.concat_tables(pa.Table.from_arrays(chunk.data.columns, names) for chunk in self._waiting)
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0
        self.workspace.memory.cover(rows)
        for start in range(0, len(rows), ROW_GROUP):
            self._write_row_group(rows.slice(start, ROW_GROUP))

    def _write_row_group(self, rows: pa.Table) -> None:
        import pyarrow.parquet as pq

        if not self._file:
            self._folder.mkdir(exist_ok=True)
            self.files.append(self._folder / f"{len(self.files)}.parquet")
            self._file = pq.ParquetWriter(
                self.files[-1], rows.schema, compression=self._compression, **_encodings(rows)
            )
        self._file.write_table(rows)
        if self.files[-1].stat().st_size >= FILE_BYTES:
            self._end_file()

    def _end_file(self) -> None:
        writer, self._file = self._file, None
        if writer:
            writer.close()

    def _remove_files(self) -> None:
        self._end_file()
        if self.files:
            shutil.rmtree(self._folder, ignore_errors=True)
        self.files = []

    def _fall_back_to_table(self) -> None:
        """Move the rows so far into an ordinary stage, which counts them again."""
        self._uses_table, self.rows, columns = True, 0, self.columns
        self._end_file()
        for path in self.files:
            import pyarrow.parquet as pq

            with pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    super().add(Chunk(file.read_row_group(group, use_threads=False), columns, 0))
        self._remove_files()
        while self._waiting:
            super().add(self._waiting.pop(0))


def scan(files: Sequence[Path]) -> str:
    # DuckDB takes a path for a pattern.
    paths = [re.sub(r"([*?[])", r"[\1]", str(file)) for file in files]
    return f"read_parquet({duck.literal(paths)}, union_by_name = true, hive_partitioning = false)"


def _is_plain(chunk: Chunk) -> bool:
    return chunk.data.column_names == [column.name for column in chunk.columns] and all(
        (column.type in _PLAIN or types.is_number(column.type))
        and column.name not in WORKING
        and type_ == types.to_arrow(column.type)
        for column, type_ in zip(chunk.columns, chunk.data.schema.types, strict=True)
    )


def _encodings(rows: pa.Table) -> dict[str, Any]:
    """Options for Arrow's writer, which would spend a quarter of its time on dictionaries that it drops.

    Floats get no statistics: Arrow leaves NaN out of their bounds, and DuckDB would then skip such rows.
    """
    sample = rows.slice(0, _SAMPLE_ROWS)
    exact = [field.name for field in rows.schema if not pa.types.is_floating(field.type)]
    return {
        "use_dictionary": [name for name in exact if len(sample[name].unique()) < len(sample) / 10],
        "write_statistics": exact,
        "store_decimal_as_integer": True,
        "store_schema": False,
    }

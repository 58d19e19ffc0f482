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
from sql_source.core.schema import Column
from sql_source.load.stage import Stage

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetWriter

FILE_BYTES = 32 * 2**20  # a merge rewrites each file that it touches

# A row group is written once it has enough rows and bytes, or so many bytes that its rows do not matter.
_GROUP_ROWS, _GROUP_BYTES, _MOST_BYTES = 30_000, CHUNK_BYTES // 2, 4 * CHUNK_BYTES
_SAMPLE_ROWS = 2048
# Those that Arrow writes as DuckDB does.
_PLAIN = (*types.INTEGERS, *types.FLOATS, *types.MOMENTS, "BOOLEAN", "VARCHAR", "BLOB")


class Draft:
    """Takes chunks in a stage's place. If they are few, or not all plain and alike, the stage gets them."""

    def __init__(self, stage: Stage, folder: Path, compression: str) -> None:
        self.files: list[Path] = []
        self.columns: tuple[Column, ...] = ()
        self.relation: str | None = None  # once the files hold all of the rows
        self._stage, self._folder, self._compression = stage, folder / uuid.uuid4().hex, compression
        self._waiting: list[Chunk] = []
        self._writer: ParquetWriter | None = None
        self._rows = self._waiting_rows = self._waiting_bytes = 0
        self._has_given_up = False

    def add(self, chunk: Chunk) -> None:
        self.columns = self.columns or chunk.columns
        if not (self._has_given_up or (chunk.columns == self.columns and _is_plain(chunk))):
            self._give_up()
        if self._has_given_up:
            self._stage.add(chunk)
            return
        self._waiting.append(chunk)
        self._waiting_rows += len(chunk.data)
        self._waiting_bytes += chunk.data.nbytes
        if self._waiting_bytes >= (_GROUP_BYTES if self._waiting_rows >= _GROUP_ROWS else _MOST_BYTES):
            self._flush()

    def finish(self) -> None:
        if not self.files:
            self._give_up()
            self._stage.finish()
            return
        if self._waiting:
            self._flush()
        self._end_file()
        self.relation = duck.typed(scan(self.files), self.columns)
        self._stage.adopt(self.relation, self.columns, self._rows)

    def close(self) -> None:
        self._end_file()
        shutil.rmtree(self._folder, ignore_errors=True)
        self.files, self.relation = [], None

    def _flush(self) -> None:
        names = [column.name for column in self.columns]  # with no other marks on the fields
        rows = pa.concat_tables(pa.Table.from_arrays(chunk.data.columns, names) for chunk in self._waiting)
        self._waiting, self._waiting_rows, self._waiting_bytes = [], 0, 0
        self._rows += len(rows)
        self._stage.store.memory.cover(rows)
        for start in range(0, len(rows), ROW_GROUP):
            self._write(rows.slice(start, ROW_GROUP))

    def _write(self, rows: pa.Table) -> None:
        import pyarrow.parquet as pq

        if not self._writer:
            self._folder.mkdir(exist_ok=True)
            self.files.append(self._folder / f"{len(self.files)}.parquet")
            self._writer = pq.ParquetWriter(
                self.files[-1], rows.schema, compression=self._compression, **_encodings(rows)
            )
        self._writer.write_table(rows)
        if self.files[-1].stat().st_size >= FILE_BYTES:
            self._end_file()

    def _end_file(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _give_up(self) -> None:
        self._has_given_up = True
        self._end_file()
        for path in self.files:
            import pyarrow.parquet as pq

            with pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    self._stage.add(Chunk(file.read_row_group(group, use_threads=False), self.columns, 0))
        self.close()
        while self._waiting:
            self._stage.add(self._waiting.pop(0))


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
    """Arrow would spend a quarter of its time on dictionaries that it then drops.

    It leaves NaN out of a float's bounds, so that DuckDB would skip such rows.
    """
    sample = rows.slice(0, _SAMPLE_ROWS)
    exact = [field.name for field in rows.schema if not pa.types.is_floating(field.type)]
    return {
        "use_dictionary": [name for name in exact if len(sample[name].unique()) < len(sample) / 10],
        "write_statistics": exact,
        "store_decimal_as_integer": True,
        "store_schema": False,
    }

"""Chunks at rest, as Parquet files. Pending packages and the pieces of a long read are made of them."""

from __future__ import annotations

import os
import uuid
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sql_source.core import tagged
from sql_source.core.chunk import Chunk
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column

if TYPE_CHECKING:
    from pyarrow import fs

FORMAT_VERSION = 1

_MANIFEST = "manifest.json"
_FAST = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}  # a part is read once
# Parquet's intervals count only milliseconds, so ours are stored as their 16 bytes.
_INTERVAL, _INTERVAL_BYTES = pa.month_day_nano_interval(), pa.binary(16)


def write(folder: Path | str, chunk: Chunk, filesystem: fs.FileSystem | None = None) -> str:
    """Returns the part's name. A part counts only once a manifest lists it."""
    import pyarrow.parquet as pq

    arrays = [_viewed(column, _INTERVAL, _INTERVAL_BYTES) for column in chunk.data.columns]
    facts = [list(map(astuple, chunk.columns)), chunk.rows_read, chunk.mark, chunk.altered]
    table = pa.Table.from_arrays(
        arrays, chunk.data.column_names, metadata={"sql_source": tagged.dumps(facts)}
    )
    name = f"{uuid.uuid4().hex}.parquet"
    if filesystem is None or filesystem.type_name == "local":  # S3 has no folders to make
        Path(folder).mkdir(parents=True, exist_ok=True)
    pq.write_table(table, f"{folder}/{name}", filesystem=filesystem, **_FAST)
    return name


def read(folder: Path, name: str) -> Chunk:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(folder / name) as file:
            table = file.read(use_threads=False)
    except (OSError, pa.ArrowInvalid) as error:
        raise DestinationError(
            f"A part in {folder} is damaged: {error}. Delete that folder, and run again."
        ) from None
    columns, *facts = tagged.loads(table.schema.metadata[b"sql_source"].decode())
    arrays = [_viewed(column, _INTERVAL_BYTES, _INTERVAL) for column in table.columns]
    return Chunk(pa.Table.from_arrays(arrays, table.column_names), tuple(Column(*c) for c in columns), *facts)


def _viewed(column: pa.ChunkedArray, old: pa.DataType, new: pa.DataType) -> pa.ChunkedArray | pa.Array:
    """The same bytes with one type in place of another, inside lists too."""

    def swap(type_: pa.DataType) -> pa.DataType:
        return pa.list_(swap(type_.value_type)) if pa.types.is_list(type_) else new if type_ == old else type_

    return column if swap(column.type) == column.type else column.combine_chunks().view(swap(column.type))


def write_manifest(folder: Path, facts: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"{_MANIFEST}.{os.getpid()}"
    draft.write_text(tagged.dumps({"format_version": FORMAT_VERSION, **facts}), encoding="utf-8")
    draft.replace(folder / _MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / _MANIFEST).exists():
        return None
    facts: dict[str, Any] = tagged.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
    if facts["format_version"] > FORMAT_VERSION:
        raise DestinationError(f"{folder} was written by a newer sql-source. Upgrade sql-source.")
    return facts

"""Store chunks as Parquet files, called parts. Pending packages and a long read's pieces are made of them."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sql_source.core import tagged
from sql_source.core.atomic import write_atomically
from sql_source.core.chunk import Chunk, Role
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column

if TYPE_CHECKING:
    from pyarrow import fs

FORMAT_VERSION = 2

_MANIFEST = "manifest.json"
_FAST = {"compression": "lz4", "use_dictionary": False, "write_statistics": False}  # a part is read once
# Parquet's intervals count only milliseconds, so ours are stored as their 16 bytes.
_INTERVAL, _INTERVAL_BYTES = pa.month_day_nano_interval(), pa.binary(16)


def write(folder: Path | str, chunk: Chunk, filesystem: fs.FileSystem | None = None) -> str:
    """Write a chunk as a part, and return the part's name. A part counts only once a manifest lists it."""
    import pyarrow.parquet as pq

    arrays = [_viewed(column, _INTERVAL, _INTERVAL_BYTES) for column in chunk.data.columns]
    facts = {
        "columns": [column.to_json() for column in chunk.columns],
        "rows_read": chunk.rows_read,
        "mark": chunk.mark,
        "altered": chunk.altered,
        "role": chunk.role.value,
    }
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
    facts = tagged.loads(table.schema.metadata[b"sql_source"].decode())
    arrays = [_viewed(column, _INTERVAL_BYTES, _INTERVAL) for column in table.columns]
    data = pa.Table.from_arrays(arrays, table.column_names)
    if isinstance(facts, list):  # format 1
        return Chunk(data, tuple(Column(*column) for column in facts[0]), *facts[1:])
    columns = tuple(map(Column.from_json, facts["columns"]))
    return Chunk(data, columns, facts["rows_read"], facts["mark"], facts["altered"], Role(facts["role"]))


def _viewed(column: pa.ChunkedArray, old: pa.DataType, new: pa.DataType) -> pa.ChunkedArray | pa.Array:
    """View a column's bytes with one type in place of another, also inside lists."""

    def swap(type_: pa.DataType) -> pa.DataType:
        return pa.list_(swap(type_.value_type)) if pa.types.is_list(type_) else new if type_ == old else type_

    return column if swap(column.type) == column.type else column.combine_chunks().view(swap(column.type))


def write_manifest(folder: Path, facts: dict[str, Any]) -> None:
    write_atomically(folder / _MANIFEST, tagged.dumps({"format_version": FORMAT_VERSION, **facts}).encode())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if not (folder / _MANIFEST).exists():
        return None
    facts: dict[str, Any] = tagged.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
    if facts["format_version"] > FORMAT_VERSION:
        raise DestinationError(f"{folder} was written by a newer sql-source. Upgrade sql-source.")
    return facts

"""Look at the lake as other tools do, and see what a kill would leave of it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from deltalake.transaction import create_table_with_add_actions

from sql_source.destinations.lake import buckets


def place(target, table: str) -> tuple[str, dict[str, str] | None]:
    """A table's address, and the options that a reader needs beside the AWS_* variables."""
    uri = f"{os.environ['DESTINATION__FILESYSTEM__BUCKET_URL']}/{target.dataset}/{table}"
    return uri, {"aws_allow_http": "true"} if target.kind == "s3" else None


def delta(target, table: str) -> DeltaTable:
    uri, options = place(target, table)
    return DeltaTable(uri, storage_options=options)


def by_deltalake(target, table: str) -> pa.Table:
    return pa.table(delta(target, table).scan())


def by_polars(target, table: str) -> polars.LazyFrame:
    uri, options = place(target, table)
    return polars.scan_delta(uri, storage_options=options)


def outside(target, table: str, columns: str = "id total") -> list[tuple] | None:
    """A table's sorted rows as `deltalake` reads them, or None if there is no such table."""
    if not DeltaTable.is_deltatable(*place(target, table)):
        return None
    return sorted(tuple(map(row.get, columns.split())) for row in by_deltalake(target, table).to_pylist())


def listed(folder: Path) -> set[Path]:
    return set(map(Path, DeltaTable(folder).file_uris()))


def has_text(folder: Path, text: str) -> bool:
    """Whether any file holds the text: rows, logs, checkpoints or the catalog."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return any(
        text
        in (str(pq.ParquetFile(file).read().to_pylist()) if file.suffix == ".parquet" else file.read_text())
        for file in files
    )


@contextmanager
def moments(lake: Path) -> Iterator[list[Path]]:
    """Copy the lake between the block's writes. Each copy is what a kill at that moment would leave."""
    copies: list[Path] = []

    def copying(write):
        def copy_and_write(*arguments, **options):
            copies.append(shutil.copytree(lake, lake.with_name(f"moment-{len(copies)}")))
            return write(*arguments, **options)

        return copy_and_write

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "_REQUESTS_AT_ONCE", 1)
        for name in ("swap", "delete"):
            patch.setattr(buckets.Disk, name, copying(getattr(buckets.Disk, name)))
        patch.setattr(DeltaTable, "create_write_transaction", copying(DeltaTable.create_write_transaction))
        create = "sql_source.destinations.lake.delta.create_table_with_add_actions"
        patch.setattr(create, copying(create_table_with_add_actions))
        yield copies


def restore(lake: Path, copy: Path) -> None:
    shutil.rmtree(lake)
    copy.rename(lake)

"""Read a dataset from before Delta Lake, whose `manifest.json` listed each table's Parquet files."""

from __future__ import annotations

import json
import re
from collections.abc import Set
from typing import Any

from sql_source.core.errors import DestinationError
from sql_source.destinations.lake.buckets import Bucket
from sql_source.destinations.lake.table import DataFile, LakeTable
from sql_source.destinations.storage_types import StoredColumn

NAME = "manifest.json"

_WAS_TEXT = re.compile("INTERVAL|U?HUGEINT")


def read(bucket: Bucket, present: Set[str]) -> tuple[dict[str, LakeTable], dict[str, float]]:
    """The tables, less those whose files were deleted by hand, and when each replaced file was replaced."""
    if not (found := bucket.read(NAME)):  # another run has just converted the dataset
        return {}, {}
    try:
        data = json.loads(found[0])
        tables = [_table(name, entry) for name, entry in data["tables"].items()]
        return {t.name.lower(): t for t in tables if present & t.files.keys()}, data["retired"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DestinationError(
            f"The dataset's {NAME} in {bucket.location} is damaged, or not one that sql-source wrote. "
            "Restore it, or choose another dataset."
        ) from None


def _table(name: str, entry: dict[str, Any]) -> LakeTable:
    columns = [
        StoredColumn(n, t, "VARCHAR" if _WAS_TEXT.match(t) else t) for n, t in entry["columns"].items()
    ]
    files = {path: DataFile(f["rows"], f["bytes"], f["ranges"]) for path, f in entry["files"].items()}
    return LakeTable(name, tuple(columns), tuple(entry["key"]), files)

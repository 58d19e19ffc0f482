"""One version of a table in the lake: its columns, and the Parquet files that hold its rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from sql_source.core import naming, types
from sql_source.core.schema import Column, TableSchema
from sql_source.destinations import storage_types
from sql_source.destinations.storage_types import StoredColumn

# The types that Delta has, with its names for them. Its times stop at microseconds.
DELTA_TYPES = {
    "BOOLEAN": "boolean",
    "TINYINT": "byte",
    "SMALLINT": "short",
    "INTEGER": "integer",
    "BIGINT": "long",
    "DECIMAL": "decimal",
    "FLOAT": "float",
    "DOUBLE": "double",
    "VARCHAR": "string",
    "BLOB": "binary",
    "DATE": "date",
    "TIMESTAMP": "timestamp_ntz",
    types.TIMESTAMPTZ: "timestamp",
}


@dataclass(frozen=True)
class DataFile:
    rows: int
    size: int  # in bytes
    # Of each key column: the least and the greatest value as text, and how many are NULL.
    ranges: dict[str, list[str]] = field(default_factory=dict)
    nulls: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> DataFile:
        return cls(data["rows"], data["bytes"], data["ranges"], data["nulls"])

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "bytes": self.size, "ranges": self.ranges, "nulls": self.nulls}


@dataclass(frozen=True)
class LakeTable:
    name: str
    columns: tuple[StoredColumn, ...]  # none, if the table is dropped
    key: tuple[str, ...]
    files: dict[str, DataFile]  # by their paths in the dataset's folder
    version: int | None = field(default=None, compare=False)  # of the Delta log, if that is known to match

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> LakeTable:
        columns = tuple(StoredColumn(*column) for column in data["columns"])
        files = {path: DataFile.from_json(file) for path, file in data["files"].items()}
        return cls(data["name"], columns, tuple(data["key"]), files, data["version"])

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "columns": [[column.name, column.type, column.storage_type] for column in self.columns],
            "key": self.key,
            "files": {path: file.to_json() for path, file in self.files.items()},
            "version": self.version,
        }

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(c.name, c.type) for c in self.columns), self.key)

    @property
    def folder(self) -> str:
        return folder_of(self.name)


def folder_of(table: str) -> str:
    """Letters outside ASCII stay, so that readers find the table under its name."""
    return "".join(naming.file_name(c) if c.isascii() or not c.isprintable() else c for c in table)


def stored(name: str, type_: str) -> StoredColumn:
    """A column in the Delta type that holds its values exactly. A list stays a list."""
    item = type_.rstrip("[]")
    return StoredColumn(name, type_, storage_types.choose(item, DELTA_TYPES) + type_.removeprefix(item))

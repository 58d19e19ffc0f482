"""The list of a dataset's Parquet files. A file counts only while it is here."""

from __future__ import annotations

import json
import re
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.stores.buckets import MANIFEST, Bucket
from sql_source.stores.carriers import Carried

# Parquet's intervals count only milliseconds, and its widest integers have 64 bits.
_INEXACT = re.compile("INTERVAL|U?HUGEINT")


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, str]
    key: list[str] = field(default_factory=list)
    # By name: `rows`, `bytes`, and in `ranges` the least and greatest value of each column of the key.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(*c) for c in self.columns.items()), tuple(self.key))

    @property
    def carried(self) -> list[Carried]:
        return [Carried(n, t, "VARCHAR" if _INEXACT.match(t) else t) for n, t in self.columns.items()]


@dataclass(frozen=True)
class Manifest:
    tables: dict[str, Table]  # by their names in lower case
    retired: dict[str, float]  # files that have been replaced, and when
    tag: str | None = None  # of the version that was read

    @classmethod
    def read(cls, bucket: Bucket) -> Manifest:
        if not (found := bucket.manifest()):
            return cls({}, {})
        try:
            facts = json.loads(found[0])
            tables = [Table(name, **entry) for name, entry in facts["tables"].items()]
        except (ValueError, KeyError, TypeError):
            raise DestinationError(
                f"The dataset's {MANIFEST} in {bucket.location} is damaged, or not one that this version of "
                "sql-source wrote. Restore it, or choose another dataset."
            ) from None
        present = bucket.files().keys()
        # A table with none of its files was deleted by hand. Unless the manifest has moved on meanwhile.
        kept = {table.name.lower(): table for table in tables if present & table.files.keys()}
        if len(kept) < len(tables) and bucket.manifest() != found:
            return cls.read(bucket)
        return cls(kept, {name: at for name, at in facts["retired"].items() if name in present}, found[1])

    @property
    def files(self) -> set[str]:
        return {name for table in self.tables.values() for name in table.files}

    def after(self, written: dict[str, Table]) -> Manifest:
        """With these tables in place of its own. One with no columns is dropped."""
        tables = {name: table for name, table in (self.tables | written).items() if table.columns}
        gone = self.files - Manifest(tables, {}).files
        return Manifest(tables, self.retired | dict.fromkeys(gone, time.time()), self.tag)

    def swap_in(self, bucket: Bucket) -> bool:
        """False if another run has written one since this was read."""
        entries = {entry.pop("name"): entry for entry in map(asdict, self.tables.values())}
        return bucket.swap_manifest(
            json.dumps({"tables": entries, "retired": self.retired}).encode(), self.tag
        )

"""Read and write a table's Delta log, through `deltalake`.

The library is handed finished Parquet files. Its own writer is slower, and its merge rewrites more.
See https://github.com/delta-io/delta/blob/master/PROTOCOL.md for the format.
"""

from __future__ import annotations

import json
import re
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, TableFeatures, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from sql_source.core import s3, types
from sql_source.core.errors import DestinationError
from sql_source.destinations.lake.buckets import Bucket
from sql_source.destinations.lake.table import DELTA_TYPES, DataFile, LakeTable, folder_of, stored
from sql_source.destinations.storage_types import StoredColumn

LOG_ENTRY = re.compile(r"([^/]+)/_delta_log/(\d{20})\.json")

_APPLICATION = "sql-source"  # under this name the log records the number of our last commit
_TYPE = "sql_source.type"  # in a column's metadata, where Delta lacks the type
_DUCKDB_TYPES = {theirs: ours for ours, theirs in DELTA_TYPES.items()}
_HARMLESS_FEATURES = {"timestampNtz", "appendOnly", "invariants"}  # the last two while they are not in use
_TRIES = 10
_LONGEST_BOUND = 100  # characters in a file's statistics
_MISREADS_PERCENT = sys.version_info < (3, 11)  # the last `deltalake` for Python 3.10 decodes a path twice


class UnsupportedTable(Exception):
    """Another tool has given the table something that we would misread or break."""


def refuse_unreadable_path(bucket: Bucket, table: str) -> None:
    """A commit of such a table could never be published, and would hold back the whole dataset."""
    if _MISREADS_PERCENT and "%25" in bucket.uri(folder_of(table)):
        raise DestinationError(
            f"On Python 3.10, deltalake cannot open the folder {folder_of(table)} in {bucket.location}, as "
            "its path has a %. Use Python 3.11 or newer, or names made of letters, digits and underscores."
        )


class DeltaLog:
    def __init__(self, bucket: Bucket, table: str) -> None:
        self._bucket, self._name, self._folder = bucket, table, folder_of(table)
        self._uri, self._options = bucket.uri(self._folder), bucket.storage_options()

    def read(self, version: int, known: LakeTable | None) -> LakeTable:
        """The table at this version. The key, and the ranges of files that are still there, are `known`'s."""
        with self._explained():
            delta = DeltaTable(self._uri, version, self._options)
            fields = json.loads(delta.schema().to_json())["fields"]
            _refuse_features(delta, fields)
            files = self._files(delta)
        columns = tuple(map(_column, fields))
        if any(file.rows is None or not re.fullmatch(r"[^/]+/[\w.-]+", path) for path, file in files.items()):
            raise UnsupportedTable("files in other folders, or with no row count")
        if not (known and set(known.columns) <= set(columns)):
            return LakeTable(self._name, columns, (), files, version)
        files = {path: known.files.get(path, file) for path, file in files.items()}
        return LakeTable(self._name, columns, known.key, files, version)

    def create(self, table: LakeTable, commit: int, keep_seconds: float) -> int | None:
        """Start the log, unless another run has. Returns what `update` does."""
        settings = {
            # Each commit reads the log from its last checkpoint, and each run lists all of it.
            "delta.checkpointInterval": "10",
            "delta.logRetentionDuration": f"interval {max(keep_seconds, 3600):.0f} seconds",
        }
        # In the bucket, `deltalake` would read the new log back twice, at three requests each.
        with self._explained(), tempfile.TemporaryDirectory() as folder:
            draft = Path(folder).resolve()
            create_table_with_add_actions(
                str(draft),
                _schema(table.columns),
                [_addition(table, path) for path in table.files],
                configuration=settings,
                commit_properties=_properties(commit),
            )
            first = self._entry(0, ".json")
            content = (draft / first.partition("/")[2]).read_bytes()
            content = content.replace(draft.as_uri().encode(), self._uri.encode())  # it notes its location
            # The first version may be gone from a log that goes on.
            has_log = any(map(LOG_ENTRY.fullmatch, self._bucket.files(f"{self._folder}/_delta_log/")))
            if not has_log and self._bucket.create(first, content):
                return 0
        return self.update(None, table, commit)

    def update(self, before: LakeTable | None, after: LakeTable, commit: int) -> int | None:
        """Record our commit of this number, unless the log has it already.

        Returns the version that equals `after`, or None if someone else has written to the log as well.
        """
        with self._explained():
            for _ in range(_TRIES - 1):
                with suppress(CommitFailedError):
                    return self._update(before, after, commit)
            return self._update(before, after, commit)

    def forget_history(self) -> None:
        """Leave only the current version in the log, since the statistics of earlier ones quote keys."""
        with self._explained():
            delta = self._open()
            delta.create_checkpoint()
            self._bucket.sync(self._entry(delta.version(), ".checkpoint.parquet"))
        for name in sorted(self._bucket.files(f"{self._folder}/_delta_log/")):
            if name < self._entry(delta.version(), ""):
                self._bucket.delete(name)

    def _update(self, before: LakeTable | None, after: LakeTable, commit: int) -> int | None:
        delta = self._open()
        is_as_expected = before is not None and delta.version() == before.version
        if not is_as_expected and (delta.transaction_version(_APPLICATION) or 0) >= commit:
            return None
        # A change of the protocol or an added column is a version of its own, with the same rows.
        schema, first = _schema(after.columns), CommitProperties(max_commit_retries=0)
        if any(column.storage_type.rstrip("[]") == "TIMESTAMP" for column in after.columns) and (
            "timestampNtz" not in (delta.protocol().reader_features or ())
        ):
            delta.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True, commit_properties=first)
        old: dict[str, DataFile] = {}
        if not before or (before.columns != after.columns and not before.files.keys() & after.files.keys()):
            mode = "overwrite"
        else:
            present = {field.name.lower() for field in delta.schema().fields}
            if added := [field for field in schema.fields if field.name.lower() not in present]:
                delta.alter.add_columns(added, commit_properties=first)
            mode, old, live = "append", before.files, before.files if is_as_expected else self._files(delta)
            if old.keys() - after.files.keys() - live.keys():
                old = live  # another tool has rewritten rows that we replace, so its change is undone
        new = [path for path in after.files if path not in old]
        if not is_as_expected:
            self._refuse_missing(new)
        actions: list[AddAction | RemoveAction] = [_addition(after, path) for path in new]
        actions += [_removal(path, file) for path, file in old.items() if path not in after.files]
        version = delta.version() + 1
        delta.create_write_transaction(actions, mode, schema, commit_properties=_properties(commit))
        self._sync(version)
        return version if is_as_expected else None

    def _refuse_missing(self, files: Iterable[str]) -> None:
        """Until the log lists a file, another tool's VACUUM takes it for waste."""
        if missing := set(files) - self._bucket.files(f"{self._folder}/").keys():
            raise DestinationError(
                f"The last load of {self._name} in {self._bucket.location} cannot be published, since "
                f"{min(missing)} has been deleted, perhaps by a VACUUM. Restore the deleted files, or move "
                "the table's folder away to load it anew."
            )

    def _open(self) -> DeltaTable:
        return DeltaTable(self._uri, storage_options=self._options)

    def _files(self, delta: DeltaTable) -> dict[str, DataFile]:
        actions = pa.table(delta.get_add_actions()).select(["path", "num_records", "size_bytes"])
        return {
            f"{self._folder}/{action['path']}": DataFile(action["num_records"], action["size_bytes"])
            for action in actions.to_pylist()
        }

    def _sync(self, version: int) -> None:
        self._bucket.sync(self._entry(version, ".json"))

    def _entry(self, version: int, suffix: str) -> str:
        return f"{self._folder}/_delta_log/{version:020}{suffix}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, OSError) as error:
            reason = " ".join(re.sub(r"\x1b\[\d+m|↳", "", s3.redacted(error, self._options)).split())
            raise DestinationError(
                f"Could not use the Delta log of {self._name} in {self._bucket.location}: {reason}."
            ) from None


def _properties(commit: int) -> CommitProperties:
    """With no retries, a commit lands on the version that was read, or fails."""
    return CommitProperties(max_commit_retries=0, app_transactions=[Transaction(_APPLICATION, commit)])


def _addition(table: LakeTable, path: str) -> AddAction:
    file = table.files[path]
    statistics: dict[str, Any] = {"minValues": {}, "maxValues": {}}
    for column in table.columns:
        # Readers round the bounds of decimals and times, and would then skip rows.
        parse = int if column.storage_type in types.INTEGERS else str if column.type == "VARCHAR" else None
        bounds = file.ranges.get(column.name, ())
        if parse and bounds and all(bound and len(bound) <= _LONGEST_BOUND for bound in bounds):
            statistics["minValues"][column.name], statistics["maxValues"][column.name] = map(parse, bounds)
    statistics |= {"numRecords": file.rows, "nullCount": file.nulls}
    return AddAction(path.partition("/")[2], file.size, {}, _now(), True, json.dumps(statistics))


def _removal(path: str, file: DataFile) -> RemoveAction:
    return RemoveAction(path.partition("/")[2], True, _now(), file.size, {})


def _now() -> int:
    return time.time_ns() // 1_000_000


def _schema(columns: Iterable[StoredColumn]) -> Schema:
    fields = [
        {
            "name": column.name,
            "type": _delta_type(column.storage_type),
            "nullable": True,
            "metadata": {} if column.type == column.storage_type else {_TYPE: column.type},
        }
        for column in columns
    ]
    return Schema.from_json(json.dumps({"type": "struct", "fields": fields}))


def _delta_type(type_: str) -> Any:
    if type_.endswith("[]"):
        return {"type": "array", "elementType": _delta_type(type_[:-2]), "containsNull": True}
    family, bracket, digits = type_.partition("(")
    return DELTA_TYPES[family] + bracket + digits


def _duckdb_type(type_: Any) -> str:
    if isinstance(type_, dict) and type_["type"] == "array":
        return f"{_duckdb_type(type_['elementType'])}[]"
    family, bracket, digits = (type_["type"] if isinstance(type_, dict) else type_).partition("(")
    if family not in _DUCKDB_TYPES:
        raise UnsupportedTable(f"a column of type {family}")
    return f"{_DUCKDB_TYPES[family]}{bracket}{digits}"


def _column(field: dict[str, Any]) -> StoredColumn:
    storage_type = _duckdb_type(field["type"])
    column = stored(field["name"], field["metadata"].get(_TYPE, storage_type))
    return column if column.storage_type == storage_type else stored(field["name"], storage_type)


def _refuse_features(delta: DeltaTable, fields: list[dict[str, Any]]) -> None:
    protocol, metadata = delta.protocol(), delta.metadata()
    if features := set(protocol.writer_features or ()) - _HARMLESS_FEATURES:
        raise UnsupportedTable(f"the feature {min(features)}")
    if protocol.min_writer_version not in (1, 2, 7):
        raise UnsupportedTable("constraints, a change data feed, generated columns or column mapping")
    if metadata.partition_columns:
        raise UnsupportedTable("partitions")
    if metadata.configuration.get("delta.appendOnly", "").lower() == "true":
        raise UnsupportedTable("the setting delta.appendOnly")
    if any(not field["nullable"] or "delta.invariants" in field["metadata"] for field in fields):
        raise UnsupportedTable("a NOT NULL column or an invariant")

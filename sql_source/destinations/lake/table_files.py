"""Read a table's Parquet files, and change it by writing others. A file is never changed."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from sql_source.core import duck, types
from sql_source.core.duck import literal, quote
from sql_source.destinations import storage_types
from sql_source.destinations.edits import Edit
from sql_source.destinations.lake.buckets import Bucket, in_parallel
from sql_source.destinations.lake.table import DataFile, LakeTable, stored
from sql_source.destinations.store import RowSet, Write
from sql_source.workspace import evolve, sets
from sql_source.workspace.parquet_stage import FILE_BYTES, ParquetStage, scan

_TINY_BYTES = 256 * 2**10  # such a file is joined with the next rows, since each file costs readers a request
_SMALL_BYTES, _MOST_SMALL_FILES = 4 * 2**20, 16
_RANGED = (*types.INTEGERS, *types.MOMENTS, "DECIMAL", "UUID", "VARCHAR")


class TableFiles:
    def __init__(self, bucket: Bucket, folder: Path, cursor: Callable[[], duck.Connection]) -> None:
        """`folder` is the workspace's, and `cursor` connects to it."""
        self.uploaded: set[str] = set()
        self._bucket, self._cursor = bucket, cursor
        self._downloads, self._drafts = folder / "downloads", folder / "drafts"
        self._waiting: dict[str, Path] = {}  # new files, until they are uploaded

    def rows(self, table: LakeTable, files: Iterable[str]) -> str:
        """The rows of some files. Older ones lack the columns that were added since."""
        nothing = ", ".join(
            f"NULL::{column.storage_type} AS {quote(column.name)}" for column in table.columns
        )
        rows = f"(SELECT {nothing} LIMIT 0)"
        if paths := self._local(files):
            rows = f"({rows} UNION ALL BY NAME FROM {scan(paths)})"
        return storage_types.decoded(rows, table.columns)

    def candidates(self, table: LakeTable, matching: RowSet) -> list[str]:
        """The files whose key ranges could hold one of these rows."""
        wanted = {name.lower() for name in matching.columns}
        type_of = {column.name: column.type for column in table.columns}

        def admits(ranges: dict[str, list[str]]) -> str:
            conditions = [
                f"({quote(name)} IS NULL OR {quote(name)} BETWEEN "
                + " AND ".join(f"CAST({literal(bound)} AS {type_of[name]})" for bound in bounds)
                + ")"
                for name, bounds in ranges.items()
                if name.lower() in wanted
            ]
            return f"bool_or({' AND '.join(conditions) or 'true'})"

        if not table.files:
            return []
        with self._cursor() as db:
            tests = ", ".join(admits(file.ranges) for file in table.files.values())
            found = duck.rows(db, f"SELECT {tests} FROM {matching.relation}")[0]
        return [name for name, may_match in zip(table.files, found, strict=True) if may_match]

    def edited(self, old: LakeTable | None, edit: Edit) -> LakeTable:
        """Write an edit's files, and return the table with them. Call `upload` before committing it."""
        if old and edit.changes_types:
            edit = edit.rewritten(self.rows(old, old.files))
        schema = edit.table
        files = {} if edit.replace or not old else dict(old.files)
        table = LakeTable(
            schema.name, tuple(stored(c.name, c.type) for c in schema.columns), schema.key, files
        )
        if not table.columns:
            return table
        for write in edit.writes:
            self._apply(table, write)
        small = [name for name, file in files.items() if file.size < _SMALL_BYTES]
        if len(small) > _MOST_SMALL_FILES:
            self._write(table, self.rows(table, small), in_place_of=small)
        # Small tables wait, to be uploaded side by side. A large one frees its room on the disk at once.
        if sum(files[name].size for name in files.keys() & self._waiting.keys()) > _SMALL_BYTES:
            self.upload()
        return table

    def upload(self) -> None:
        self.uploaded |= self._waiting.keys()
        in_parallel(lambda name: self._bucket.put(name, self._waiting[name]), self._waiting)
        self.delete_drafts()

    def delete_drafts(self) -> None:
        self._waiting.clear()
        shutil.rmtree(self._drafts, ignore_errors=True)

    def delete_downloads(self) -> None:
        """Free their room. The relations that `rows` has returned no longer work."""
        shutil.rmtree(self._downloads, ignore_errors=True)

    def _local(self, files: Iterable[str]) -> list[Path]:
        return in_parallel(lambda n: self._waiting.get(n) or self._bucket.get(n, self._downloads), files)

    def _apply(self, table: LakeTable, write: Write) -> None:
        gone, new = write.delete, write.insert
        ready = _staged_files(table, new) if new else []
        tiny = [name for name, file in table.files.items() if file.size < _TINY_BYTES and new and not ready]

        def staying(files: Sequence[str]) -> str:
            rows = self.rows(table, files)
            return sets.without(rows, gone.relation, gone.columns) if gone else rows

        if gone and (touched := self._holding(table, gone, tiny)):
            self._write(table, staying(touched), in_place_of=touched)
        if ready:
            self._add(table, ready)
        elif new:
            schema = table.schema
            given = [replace(schema.column(name), name=name) for name in new.columns]
            rows = evolve.reshaped(new.relation, given, schema.columns)
            self._write(table, sets.together(staying(tiny), rows) if tiny else rows, in_place_of=tiny)

    def _holding(self, table: LakeTable, wanted: RowSet, skipped: Sequence[str]) -> list[str]:
        """The files that hold one of these rows."""

        def holds_any(file: str) -> bool:
            found = sets.among(self.rows(table, [file]), wanted.relation, wanted.columns)
            with self._cursor() as db:
                return bool(duck.count(db, f"(FROM {found} LIMIT 1)"))

        others = {name: file for name, file in table.files.items() if name not in skipped}
        candidates = self.candidates(replace(table, files=others), wanted)
        self._local(candidates)  # downloads them side by side
        return list(filter(holds_any, candidates))

    def _write(self, table: LakeTable, rows: str, in_place_of: Sequence[str]) -> None:
        options = f"FORMAT parquet, FILE_SIZE_BYTES {FILE_BYTES}"
        (folder := self._drafts / uuid.uuid4().hex).mkdir(parents=True)
        with self._cursor() as db:
            if _may_have_negative_zero(db, table, rows):  # which the dictionaries of DuckDB 1.5 take for 0.0
                options += ", DICTIONARY_SIZE_LIMIT 0"
            db.execute(
                f"COPY {storage_types.encoded(rows, table.columns)} TO {literal(str(folder))} ({options})"
            )
        self._add(table, sorted(folder.iterdir(), key=lambda file: (len(file.name), file.name)))
        for name in in_place_of:
            del table.files[name]
            self._waiting.pop(name, None)

    def _add(self, table: LakeTable, files: Sequence[Path]) -> None:
        ranged = [c for c in table.columns if c.name in table.key and storage_types.family(c.type) in _RANGED]
        measures = "".join(
            f", [min({c.decoded}), max({c.decoded})]::VARCHAR[], count(*) - count({quote(c.name)})"
            for c in ranged
        )
        names = [column.name for column in ranged]
        for file in files:
            with self._cursor() as db:
                rows, *found = duck.rows(db, f"SELECT count(*){measures} FROM {scan([file])}")[0]
            if rows:
                ranges, nulls = (dict(zip(names, found[first::2], strict=True)) for first in (0, 1))
                name = f"{table.folder}/sql-source-{uuid.uuid4().hex}.parquet"
                table.files[name], self._waiting[name] = (
                    DataFile(rows, file.stat().st_size, ranges, nulls),
                    file,
                )


def _staged_files(table: LakeTable, rows: RowSet) -> list[Path]:
    """The Parquet files that hold these rows already, just as the table stores them."""
    if not isinstance(stage := rows.stage, ParquetStage):
        return []
    staged = [(column.name, column.type, column.type) for column in stage.columns]
    return stage.files if staged == [(c.name, c.type, c.storage_type) for c in table.columns] else []


def _may_have_negative_zero(db: duck.Connection, table: LakeTable, rows: str) -> bool:
    tests = [
        f"({quote(c.name)} = 0 AND signbit({quote(c.name)}))" if c.type in types.FLOATS else "true"
        for c in table.columns
        if c.type.rstrip("[]") in types.FLOATS
    ]
    return bool(tests and duck.count(db, f"(FROM {rows} WHERE {' OR '.join(tests)} LIMIT 1)"))

"""Read a table's Parquet files, and change it by writing others. A file is never changed."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sql_source.core import duck, naming, types
from sql_source.core.duck import literal, quote
from sql_source.load import evolve, sets
from sql_source.load.store import Rows
from sql_source.stores import carriers
from sql_source.stores.buckets import Bucket
from sql_source.stores.draft import FILE_BYTES, Draft, scan
from sql_source.stores.edits import Edit
from sql_source.stores.manifest import Table

_SMALL_BYTES, _MOST_SMALL_FILES = 4 * 2**20, 16
_RANGED = (*types.INTEGERS, *types.MOMENTS, "DECIMAL", "UUID", "VARCHAR")


class TableFiles:
    def __init__(self, bucket: Bucket, folder: Path, cursor: Callable[[], duck.Connection]) -> None:
        """`folder` is the workspace's, and `cursor` connects to it."""
        self.written: set[str] = set()  # the files put in the bucket
        self._bucket, self._folder, self._cursor = bucket, folder, cursor

    def rows(self, table: Table, files: Iterable[str]) -> str:
        """The rows of some files. Older ones lack the columns that were added since."""
        nothing = ", ".join(f"NULL::{column.carrier} AS {quote(column.name)}" for column in table.carried)
        rows = f"(SELECT {nothing} LIMIT 0)"
        if paths := [self._bucket.get(name, self._folder) for name in files]:
            rows = f"({rows} UNION ALL BY NAME FROM {scan(paths)})"
        return carriers.decoded(rows, table.carried)

    def near(self, table: Table, matching: Rows) -> list[str]:
        """The files whose ranges admit one of these rows."""
        wanted = {name.lower() for name in matching.columns}

        def admits(ranges: dict[str, list[str]]) -> str:
            conditions = [
                f"({quote(name)} IS NULL OR {quote(name)} BETWEEN "
                + " AND ".join(f"CAST({literal(bound)} AS {table.columns[name]})" for bound in bounds)
                + ")"
                for name, bounds in ranges.items()
                if name.lower() in wanted
            ]
            return f"bool_or({' AND '.join(conditions) or 'true'})"

        if not table.files:
            return []
        with self._cursor() as db:
            tests = ", ".join(admits(facts["ranges"]) for facts in table.files.values())
            found = duck.rows(db, f"SELECT {tests} FROM {matching.relation}")[0]
        return [name for name, is_near in zip(table.files, found, strict=True) if is_near]

    def edited(self, old: Table | None, edit: Edit, drafts: Mapping[str | None, Draft]) -> Table:
        """The table's next entry, with its files in the bucket. `drafts` go by their relations."""
        if old and edit.changes_types:
            edit = edit.rewritten(self.rows(old, old.files))
        schema = edit.table
        files = {} if edit.replace or not old else dict(old.files)
        table = Table(schema.name, {c.name: c.type for c in schema.columns}, list(schema.key), files)
        if not table.columns:
            return table
        for write in edit.writes:
            if write.delete:
                self._delete(table, write.delete)
            if write.insert:
                self._insert(table, write.insert, drafts.get(write.insert.relation))
        small = [name for name, facts in files.items() if facts["bytes"] < _SMALL_BYTES]
        if len(small) > _MOST_SMALL_FILES:
            self._write(table, self.rows(table, small), in_place_of=small)
        if not files or (old and old.columns != table.columns and files.keys() <= old.files.keys()):
            self._write_columns(table)
        return table

    def _delete(self, table: Table, gone: Rows) -> None:
        def holds_any(file: str) -> bool:
            found = sets.among(self.rows(table, [file]), gone.relation, gone.columns)
            with self._cursor() as db:
                return bool(duck.count(db, f"(FROM {found} LIMIT 1)"))

        if touched := list(filter(holds_any, self.near(table, gone))):
            staying = sets.without(self.rows(table, touched), gone.relation, gone.columns)
            self._write(table, staying, in_place_of=touched)

    def _insert(self, table: Table, rows: Rows, draft: Draft | None) -> None:
        schema = table.schema
        if draft and [(c.name, c.type) for c in draft.columns] == list(table.columns.items()):
            self._add(table, draft.files)
        else:
            given = [replace(schema.column(name), name=name) for name in rows.columns]
            self._write(table, evolve.reshaped(rows.relation, given, schema.columns))

    def _write(self, table: Table, rows: str, in_place_of: Sequence[str] = ()) -> None:
        options = f"FORMAT parquet, FILE_SIZE_BYTES {FILE_BYTES}"
        with TemporaryDirectory(dir=self._folder) as folder, self._cursor() as db:
            if _may_have_negative_zero(db, table, rows):  # which the dictionaries of DuckDB 1.4 take for 0.0
                options += ", DICTIONARY_SIZE_LIMIT 0"
            db.execute(f"COPY {carriers.encoded(rows, table.carried)} TO {literal(folder)} ({options})")
            self._add(table, sorted(Path(folder).iterdir(), key=lambda file: (len(file.name), file.name)))
        for name in in_place_of:
            del table.files[name]

    def _write_columns(self, table: Table) -> None:
        """A file with no rows, so that any reader sees all of the columns."""
        nothing = carriers.encoded(self.rows(table, []), table.carried)
        with TemporaryDirectory(dir=self._folder) as folder, self._cursor() as db:
            db.execute(f"COPY {nothing} TO {literal(str(file := Path(folder, 'empty.parquet')))}")
            self._add(table, [file], keep_empty=True)

    def _add(self, table: Table, files: Sequence[Path], keep_empty: bool = False) -> None:
        ranged = [c.name for c in table.carried if c.name in table.key and carriers.family(c.type) in _RANGED]
        measures = ["count(*)", *(f"[min({quote(name)}), max({quote(name)})]::VARCHAR[]" for name in ranged)]
        stem = f"{naming.file_name(table.name)}/{uuid.uuid4().hex}"
        for number, file in enumerate(files):
            with self._cursor() as db:
                rows, *ranges = duck.rows(db, f"SELECT {', '.join(measures)} FROM {scan([file])}")[0]
            if rows or keep_empty:
                self.written.add(name := f"{stem}_{number}.parquet")
                self._bucket.put(name, file)
                limits = dict(zip(ranged, ranges, strict=True))
                table.files[name] = {"rows": rows, "bytes": file.stat().st_size, "ranges": limits}


def _may_have_negative_zero(db: duck.Connection, table: Table, rows: str) -> bool:
    tests = [
        f"({quote(name)} = 0 AND signbit({quote(name)}))" if type_ in types.FLOATS else "true"
        for name, type_ in table.columns.items()
        if type_.rstrip("[]") in types.FLOATS
    ]
    return bool(tests and duck.count(db, f"(FROM {rows} WHERE {' OR '.join(tests)} LIMIT 1)"))

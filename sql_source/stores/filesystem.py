"""Parquet files. A file is never changed, and counts only while the dataset's manifest lists it."""

from __future__ import annotations

import json
import re
import shutil
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from sql_source.core import duck, naming, types
from sql_source.core.config import Config
from sql_source.core.duck import literal, quote
from sql_source.core.errors import DestinationError
from sql_source.core.schema import Column, TableSchema
from sql_source.load import evolve, state
from sql_source.load.store import Guard, Rows, Write
from sql_source.stores import carriers, edits
from sql_source.stores.buckets import MANIFEST, Bucket
from sql_source.stores.carriers import Carried
from sql_source.stores.draft import FILE_BYTES, scan
from sql_source.stores.edits import Edit
from sql_source.stores.remote import RemoteStore

_SMALL_BYTES, _MOST_SMALL_FILES = 4 * 2**20, 16
_ORPHAN_SECONDS = 24 * 3600  # a younger file that no manifest lists may be of a commit under way
_OUR_FILE = re.compile(r"[^/]+/[0-9a-f]{32}_\d+\.parquet")
_RANGED = (*types.INTEGERS, *types.MOMENTS, "DECIMAL", "UUID", "VARCHAR")


@dataclass(frozen=True)
class Table:
    """A table's entry in the manifest."""

    name: str
    columns: dict[str, str]
    key: list[str] = field(default_factory=list)
    # By name: `bytes`, and in `ranges` the least and greatest value of each column of the key.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def schema(self) -> TableSchema:
        return TableSchema(self.name, tuple(Column(*c) for c in self.columns.items()), tuple(self.key))

    @property
    def carried(self) -> list[Carried]:
        # Parquet's intervals count only milliseconds, and its widest integers have 64 bits.
        is_inexact = re.compile("INTERVAL|U?HUGEINT").match
        return [Carried(n, t, "VARCHAR" if is_inexact(t) else t) for n, t in self.columns.items()]


@dataclass(frozen=True)
class Manifest:
    tables: dict[str, Table]
    retired: dict[str, float]  # files that have been replaced, and when
    tag: str | None = None

    @property
    def files(self) -> set[str]:
        return {name for table in self.tables.values() for name in table.files}


class FilesystemStore(RemoteStore):
    compression = "snappy"

    def __init__(self, bucket: Bucket, keep_seconds: float, config: Config, write: bool) -> None:
        self._bucket, self._keep_seconds = bucket, keep_seconds
        self._seen: dict[str, Table] = {}
        self._written: set[str] = set()
        super().__init__(bucket.location, config, write)

    def _open(self, write: bool) -> None:
        if write:
            self._bucket.prepare()
            self._cleanup.callback(self._tidy)

    def _list(self) -> dict[str, TableSchema]:
        self._seen = self._manifest().tables
        return {name: table.schema for name, table in self._seen.items()}

    def _lend(self, table: str, matching: Rows | None) -> str:
        found = self._seen[table]
        return self._read(found, self._near(found, matching) if matching else list(found.files))

    def head(self, table: str, rows: int) -> str:
        found, first, total = self._table(table), [], 0
        for name, facts in found.files.items():
            first += [name] if total < rows else []
            total += facts["rows"]
        return f"(FROM {self._read(found, first)} LIMIT {rows})"

    def count(self, db: duck.Connection, table: str) -> int:
        return sum(facts["rows"] for facts in self._table(table).files.values())

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not self.count(db, table)

    def _table(self, name: str) -> Table:
        self.tables()
        return self._seen[name.lower()]

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        started = time.time()
        done: dict[str, tuple[Table | None, Table]] = {}  # each table before and after
        while True:  # until no other run has committed in the meantime
            old = self._manifest()
            with self.cursor() as db:
                saved = old.tables.get(state.TABLE.name)
                state.verify(db, self._read(saved, list(saved.files)) if saved else None, guard)
            for name, edit in edits.gather(writes, {n: t.schema for n, t in old.tables.items()}).items():
                if name not in done or done[name][0] != old.tables.get(name):
                    done[name] = old.tables.get(name), self._edited(old.tables.get(name), edit)
            if time.time() - started > _ORPHAN_SECONDS / 2:
                raise DestinationError("The commit took so long that its files may be gone. Load fewer rows.")
            written = {name: after for name, (_, after) in done.items()}
            if self._swap(old, {name: t for name, t in (old.tables | written).items() if t.columns}):
                self._seen |= written
                return {name: table.schema for name, table in written.items()}

    # The manifest

    def _manifest(self) -> Manifest:
        if not (found := self._bucket.manifest()):
            return Manifest({}, {})
        try:
            facts = json.loads(found[0])
            tables = [Table(name, **entry) for name, entry in facts["tables"].items()]
        except (ValueError, KeyError, TypeError):
            raise DestinationError(
                f"The dataset's {MANIFEST} in {self.location} is damaged, or not one that this version of "
                "sql-source wrote. Restore it, or choose another dataset."
            ) from None
        present = self._bucket.files().keys()
        # A table with none of its files was deleted by hand. Unless the manifest has moved on meanwhile.
        kept = {table.name.lower(): table for table in tables if present & table.files.keys()}
        if len(kept) < len(tables) and self._bucket.manifest() != found:
            return self._manifest()
        return Manifest(
            kept, {name: at for name, at in facts["retired"].items() if name in present}, found[1]
        )

    def _swap(self, old: Manifest, tables: dict[str, Table]) -> bool:
        listed = Manifest(tables, {}).files
        entries = {t.name: {k: v for k, v in asdict(t).items() if k != "name"} for t in tables.values()}
        retired = old.retired | dict.fromkeys(old.files - listed, time.time())
        content = json.dumps({"tables": entries, "retired": retired}).encode()
        ours, self._written = self._written, self._written - listed  # if the answer is lost, they may count
        if not (is_done := self._bucket.swap_manifest(content, old.tag)):
            self._written = ours
        return is_done

    def _tidy(self) -> None:
        """Delete the files that no one needs. What fails here is left to the next run."""
        with suppress(OSError, DestinationError):
            files, now = self._bucket.files(), time.time()
            manifest = self._manifest()
            for name in files.keys() - manifest.files:
                if name in manifest.retired:
                    is_due = now - manifest.retired[name] >= self._keep_seconds
                else:
                    is_due = name in self._written or now - files[name] > _ORPHAN_SECONDS
                if is_due and _OUR_FILE.fullmatch(name):
                    self._bucket.delete(name)

    # The files

    def _edited(self, old: Table | None, edit: Edit) -> Table:
        if old and edit.changes_types:
            edit = edit.rewritten(self._read(old, list(old.files)))
        schema = edit.table
        files = {} if edit.replace or not old else dict(old.files)
        table = Table(schema.name, {c.name: c.type for c in schema.columns}, list(schema.key), files)
        if not table.columns:
            return table
        for write in edit.writes:
            if write.delete and (touched := self._holding(table, write.delete)):
                match = duck.same(write.delete.columns, "t", "m")
                rows, gone = self._read(table, touched), write.delete.relation
                staying = f"(SELECT t.* FROM {rows} t ANTI JOIN {gone} m ON {match})"
                self._replace(table, touched, staying)
            if write.insert and (drafted := self._drafted(table, write.insert)):
                self._add(table, partial(_copy, drafted))
            elif write.insert:
                given = [replace(schema.column(name), name=name) for name in write.insert.columns]
                self._replace(table, [], evolve.reshaped(write.insert.relation, given, schema.columns))
        small = [name for name, facts in files.items() if facts["bytes"] < _SMALL_BYTES]
        if len(small) > _MOST_SMALL_FILES:
            self._replace(table, small, self._read(table, small))
        if not files or (old and old.columns != table.columns and files.keys() <= old.files.keys()):
            self._add(table, partial(self._write_empty, table), keep_empty=True)  # to show its columns
        return table

    def _replace(self, table: Table, old_files: Sequence[str], rows: str) -> None:
        self._add(table, partial(self._write, carriers.encoded(rows, table.carried)))
        for name in old_files:
            del table.files[name]

    def _drafted(self, table: Table, rows: Rows) -> list[Path]:
        """The files that hold these very rows, in the table's columns, if there are such."""
        for draft in list(self._drafts):
            columns = [(column.name, column.type) for column in draft.columns]
            if draft.relation == rows.relation and columns == list(table.columns.items()):
                return draft.files
        return []

    def _write(self, rows: str, folder: Path, stem: str) -> None:
        options = f"FILE_SIZE_BYTES {FILE_BYTES}, FILENAME_PATTERN '{stem}_{{i}}', OVERWRITE_OR_IGNORE"
        with self.cursor() as db:
            db.execute(f"COPY {rows} TO {literal(str(folder))} (FORMAT parquet, {options})")

    def _write_empty(self, table: Table, folder: Path, stem: str) -> None:
        rows = carriers.encoded(self._read(table, []), table.carried)
        with self.cursor() as db:
            db.execute(f"COPY {rows} TO {literal(str(folder / f'{stem}_0.parquet'))}")

    def _add(self, table: Table, write: Callable[[Path, str], None], keep_empty: bool = False) -> None:
        """Give the table the files that `write` makes in a folder, with names that start with a stem."""
        folder, stem = naming.file_name(table.name), uuid.uuid4().hex
        path = self._bucket.local(folder, self.folder)
        path.mkdir(parents=True, exist_ok=True)
        try:
            write(path, stem)
        finally:
            made = {f"{folder}/{file.name}": file for file in sorted(path.glob(f"{stem}_*"))}
            self._written |= made.keys()
        ranged = [c for c in table.carried if c.name in table.key and carriers.family(c.type) in _RANGED]
        bounds = [f"[min({quote(c.name)}), max({quote(c.name)})]::VARCHAR[]" for c in ranged]
        for name, file in made.items():
            with self.cursor() as db:
                count, *ranges = duck.rows(
                    db, f"SELECT {', '.join(['count(*)', *bounds])} FROM {scan([file])}"
                )[0]
            if count or keep_empty:
                self._bucket.put(name, self.folder)
                limits = {c.name: found for c, found in zip(ranged, ranges, strict=True)}
                table.files[name] = {"rows": count, "bytes": file.stat().st_size, "ranges": limits}

    def _read(self, table: Table, files: Sequence[str]) -> str:
        """The rows of some files. Older ones lack the columns that were added since."""
        nothing = ", ".join(f"NULL::{column.carrier} AS {quote(column.name)}" for column in table.carried)
        rows = f"(SELECT {nothing} LIMIT 0)"
        for name in files:
            self._bucket.get(name, self.folder)
        if files:
            paths = [self._bucket.local(name, self.folder) for name in files]
            rows = f"({rows} UNION ALL BY NAME FROM {scan(paths)})"
        return carriers.decoded(rows, table.carried)

    def _near(self, table: Table, matching: Rows) -> list[str]:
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
        with self.cursor() as db:
            tests = ", ".join(admits(facts["ranges"]) for facts in table.files.values())
            found = duck.rows(db, f"SELECT {tests} FROM {matching.relation}")[0]
        return [name for name, is_near in zip(table.files, found, strict=True) if is_near]

    def _holding(self, table: Table, rows: Rows) -> list[str]:
        match = duck.same(rows.columns, "t", "m")
        with self.cursor() as db:
            return [
                name
                for name in self._near(table, rows)
                if duck.count(
                    db, f"(FROM {self._read(table, [name])} t SEMI JOIN {rows.relation} m ON {match} LIMIT 1)"
                )
            ]


def _copy(files: Sequence[Path], folder: Path, stem: str) -> None:
    for number, file in enumerate(files):
        shutil.copyfile(file, folder / f"{stem}_{number}.parquet")

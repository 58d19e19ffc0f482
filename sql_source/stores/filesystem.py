"""A dataset of Parquet files. A commit writes new files, and then swaps the manifest that lists them."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import TableSchema
from sql_source.load import state
from sql_source.load.store import Guard, Rows, Write
from sql_source.stores import edits
from sql_source.stores.buckets import Bucket
from sql_source.stores.manifest import Manifest, Table
from sql_source.stores.remote import RemoteStore
from sql_source.stores.table_files import TableFiles

_ORPHAN_SECONDS = 24 * 3600  # a younger file that no manifest lists may be of a commit under way
_OUR_FILE = re.compile(r"[^/]+/[0-9a-f]{32}_\d+\.parquet")


class FilesystemStore(RemoteStore):
    compression = "snappy"

    def __init__(self, bucket: Bucket, keep_seconds: float, config: Config, write: bool) -> None:
        self._bucket, self._keep_seconds = bucket, keep_seconds
        self._seen: dict[str, Table] = {}
        super().__init__(bucket.location, config, write)

    def head(self, table: str, rows: int) -> str:
        found, first, total = self._table(table), [], 0
        for name, facts in found.files.items():
            first += [name] if total < rows else []
            total += facts["rows"]
        return f"(FROM {self._files.rows(found, first)} LIMIT {rows})"

    def count(self, db: duck.Connection, table: str) -> int:
        return sum(facts["rows"] for facts in self._table(table).files.values())

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not self.count(db, table)

    def _open(self, write: bool) -> None:
        self._files = TableFiles(self._bucket, self.folder, self.cursor)
        if write:
            self._bucket.prepare()
            self._cleanup.callback(self._tidy)

    def _list(self) -> dict[str, TableSchema]:
        self._seen = Manifest.read(self._bucket).tables
        return {name: table.schema for name, table in self._seen.items()}

    def _table(self, name: str) -> Table:
        self.tables()
        return self._seen[name.lower()]

    def _lend(self, table: str, matching: Rows | None) -> str:
        found = self._seen[table]
        return self._files.rows(found, self._files.near(found, matching) if matching else found.files)

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        started, drafts = time.time(), {draft.relation: draft for draft in list(self._drafts)}
        done: dict[str, tuple[Table | None, Table]] = {}  # each table before and after
        while True:  # until no other run has committed in the meantime
            old = Manifest.read(self._bucket)
            with self.cursor() as db:
                saved = old.tables.get(state.TABLE.name)
                state.verify(db, self._files.rows(saved, saved.files) if saved else None, guard)
            for name, edit in edits.gather(writes, {n: t.schema for n, t in old.tables.items()}).items():
                before = old.tables.get(name)
                if name not in done or done[name][0] != before:
                    done[name] = before, self._files.edited(before, edit, drafts)
            if time.time() - started > _ORPHAN_SECONDS / 2:
                raise DestinationError("The commit took so long that its files may be gone. Load fewer rows.")
            written = {name: after for name, (_, after) in done.items()}
            if self._swap(old.after(written)):
                self._seen |= written
                return {name: table.schema for name, table in written.items()}

    def _swap(self, manifest: Manifest) -> bool:
        listed = self._files.written & manifest.files
        self._files.written -= listed  # if the answer is lost, they may count, so `_tidy` must spare them
        if not (is_done := manifest.swap_in(self._bucket)):
            self._files.written |= listed
        return is_done

    def _tidy(self) -> None:
        """Delete the files that no one needs. What fails here is left to the next run."""
        with suppress(OSError, DestinationError):
            files, now = self._bucket.files(), time.time()
            manifest = Manifest.read(self._bucket)
            for name in files.keys() - manifest.files:
                if name in manifest.retired:
                    is_due = now - manifest.retired[name] >= self._keep_seconds
                else:
                    is_due = name in self._files.written or now - files[name] > _ORPHAN_SECONDS
                if is_due and _OUR_FILE.fullmatch(name):
                    self._bucket.delete(name)

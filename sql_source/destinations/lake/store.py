"""A dataset of Delta Lake tables. A commit writes files, enters the catalog, and is then published."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import duckdb

from sql_source.core import duck
from sql_source.core.config import Config
from sql_source.core.errors import DestinationError
from sql_source.core.schema import TableSchema
from sql_source.destinations import edits, state
from sql_source.destinations.edits import Edit
from sql_source.destinations.lake.buckets import Bucket, in_parallel
from sql_source.destinations.lake.catalog import LakeCatalog
from sql_source.destinations.lake.delta import refuse_unreadable_path
from sql_source.destinations.lake.publish import publish
from sql_source.destinations.lake.table import LakeTable
from sql_source.destinations.lake.table_files import TableFiles
from sql_source.destinations.remote import RemoteStore
from sql_source.destinations.store import Guard, RowSet, Write


class FilesystemStore(RemoteStore):
    compression = "snappy"

    def __init__(self, bucket: Bucket, keep_seconds: float, config: Config, write: bool) -> None:
        self._bucket, self._keep_seconds, self._may_write = bucket, keep_seconds, write
        self._seen: dict[str, LakeTable] = {}
        self._has_unpublished_commit = False
        super().__init__(bucket.location, config, write)

    def head(self, table: str, rows: int) -> str:
        found, first, total = self._table(table), [], 0
        for name, file in found.files.items():
            first += [name] if total < rows else []
            total += file.rows
        return f"(FROM {self._files.rows(found, first)} LIMIT {rows})"

    def count(self, db: duck.Connection, table: str) -> int:
        return sum(file.rows for file in self._table(table).files.values())

    def is_empty(self, db: duck.Connection, table: str) -> bool:
        return not self.count(db, table)

    def probe_writing(self) -> None:
        self._bucket.probe()

    def _open(self, write: bool) -> None:
        self._files = TableFiles(self._bucket, self.folder, self.cursor)
        if write:
            self.probe_writing()
            self._cleanup.callback(self._finish)
            self.tables()

    def _list_tables(self) -> dict[str, TableSchema]:
        catalog = self._settled() if self._may_write else LakeCatalog.read(self._bucket)
        self._seen, self.unpublished_since = catalog.tables, catalog.pending_since
        return {name: table.schema for name, table in self._seen.items()}

    def _table(self, name: str) -> LakeTable:
        self.tables()
        return self._seen[name.lower()]

    def _read_back(self, table: str, matching: RowSet | None) -> str:
        found = self._seen[table]
        return self._files.rows(found, self._files.candidates(found, matching) if matching else found.files)

    def _commit(self, writes: Sequence[Write], guard: Guard) -> Mapping[str, TableSchema]:
        erasing = {write.table.name.lower() for write in writes if write.erases}
        done: dict[str, tuple[LakeTable | None, LakeTable]] = {}  # each table before and after
        committed = None
        while not committed:  # until no other run has committed in the meantime
            catalog = self._settled()
            tables = catalog.tables
            self._refuse_unsupported(catalog, writes)
            with self.cursor() as db:
                saved = tables.get(state.TABLE.name)
                state.verify(db, self._files.rows(saved, saved.files) if saved else None, guard)
            for name, edit in edits.gather(writes, {n: t.schema for n, t in tables.items()}).items():
                before = tables.get(name)
                if name not in done or done[name][0] != before or not catalog.has_files(done[name][1]):
                    done[name] = before, self._files.edited(before, edit)
            written = {name: after for name, (_, after) in done.items()}
            committed = self._swap(catalog.with_commit(written, erasing))
        self._seen |= written
        # The commit stands, and an error here would load its rows again. `_finish` retries, and reports.
        self._has_unpublished_commit = True
        with suppress(OSError, DestinationError):
            self._publish(committed)
        return {name: table.schema for name, table in written.items()}

    def _forget(self) -> None:
        super()._forget()
        self._files.delete_drafts()

    def _refuse_unsupported(self, catalog: LakeCatalog, writes: Sequence[Write]) -> None:
        for table in (write.table.name for write in writes):
            if reason := catalog.unsupported.get(table.lower()):
                raise DestinationError(
                    f"The Delta table {table} in {self.location} has {reason}, which sql-source cannot keep. "
                    "Move its folder away to load the table anew, or choose another table name or dataset."
                )

    def _swap(self, catalog: LakeCatalog) -> LakeCatalog | None:
        for table in catalog.pending.values():
            refuse_unreadable_path(self._bucket, table.name)
        self._files.upload()
        listed = self._files.uploaded & {path for table in catalog.pending.values() for path in table.files}
        self._files.uploaded -= listed  # if the reply is lost they may be committed, so must not be deleted
        if not (committed := catalog.swap_in(self._bucket)):
            self._files.uploaded |= listed
        return committed

    def _publish(self, catalog: LakeCatalog) -> None:
        publish(self._bucket, catalog, self._keep_seconds)
        self._has_unpublished_commit = False

    def _settled(self) -> LakeCatalog:
        """The catalog, once every table is a Delta table and every commit is published."""
        while True:
            catalog = LakeCatalog.read(self._bucket)
            if catalog.needs_conversion:
                if committed := self._swap(catalog.with_conversion(self._converted(catalog.tables))):
                    self._publish(committed)
            elif catalog.pending:
                self._publish(catalog)
            else:
                return catalog

    def _converted(self, tables: Mapping[str, LakeTable]) -> dict[str, LakeTable]:
        """Write each table anew. An earlier release that ran again would delete files with its own names."""
        converted = {}
        for name, old in tables.items():
            try:
                copy = Edit(old.schema, old.schema).rewritten(self._files.rows(old, old.files))
                converted[name] = self._files.edited(None, copy)
            except (duckdb.Error, OSError) as error:
                raise DestinationError(
                    f"Could not convert {old.name} in {self.location} to Delta Lake, so the dataset is as it "
                    f"was: {str(error).splitlines()[0].rstrip('.')}. Mend that, or delete the table's folder "
                    "to load it anew."
                ) from None
            self._files.delete_downloads()
        return converted

    def _finish(self) -> None:
        """Delete replaced and abandoned files. If only that fails, the next run tries again."""
        try:
            catalog = LakeCatalog.read(self._bucket)
            if catalog.pending:  # its tables' logs still name the files that it replaces
                self._publish(catalog)
            self._has_unpublished_commit = False
            unused = catalog.unused_files(self._keep_seconds, self._files.uploaded)
            in_parallel(self._bucket.delete, unused)
        except (OSError, DestinationError) as error:
            if self._has_unpublished_commit:
                raise DestinationError(
                    f"The load is committed, but other readers do not see all of it yet. {error} "
                    "The next run publishes the rest."
                ) from None

"""The dataset's catalog: one file, which makes a commit to several Delta tables a single step.

Delta commits one table at a time. So a commit is first written here as pending, with a conditional write,
and is then published to each table's log. Any run can finish that, and our own reads include it meanwhile.

The catalog also caches what the logs say, so that one listing of the dataset confirms every table.
Where a log has moved on, the log is right.
"""

from __future__ import annotations

import datetime as dt
import json
import re
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from sql_source.core.errors import DestinationError
from sql_source.destinations import dlt_tables
from sql_source.destinations.lake import manifest
from sql_source.destinations.lake.buckets import Bucket, in_parallel
from sql_source.destinations.lake.delta import LOG_ENTRY, DeltaLog, UnsupportedTable
from sql_source.destinations.lake.table import LakeTable, folder_of

NAME = "_sql_source_catalog.json"

_FORMAT_VERSION = 1
_OUR_FILE = re.compile(r"[^/]+/(sql-source-[0-9a-f]{32}|[0-9a-f]{32}_\d+)\.parquet")
_ORPHAN_SECONDS = 24 * 3600  # a younger file that no table lists may belong to a running commit


@dataclass(frozen=True)
class LakeCatalog:
    """Tables are keyed by their names in lower case."""

    published: dict[str, LakeTable] = field(default_factory=dict)  # as their logs have them
    commit: int = 0  # the number of the last commit, which is about its time in milliseconds
    pending: dict[str, LakeTable] = field(default_factory=dict)  # its tables, until all are published
    erasing: tuple[str, ...] = ()  # those of them whose logs must lose their history
    retired: dict[str, float] = field(default_factory=dict)  # files that have been replaced, and when
    # The rest is not stored.
    tag: str | None = None  # of the version that was read
    listing: dict[str, float] = field(default_factory=dict)  # every file then, and when it was written
    logs: dict[str, int] = field(default_factory=dict)  # the last version in each folder that has a log
    unsupported: dict[str, str] = field(default_factory=dict)  # Delta tables that we leave alone, and why

    @classmethod
    def read(cls, bucket: Bucket) -> LakeCatalog:
        """The dataset at one moment. It costs two requests, unless someone else has changed a table."""
        while True:
            found = bucket.read(NAME)
            saved = (cls._parse(bucket, *found) if found else cls())._with_listing(bucket.files())
            saved._refuse_dlt_files(bucket)
            if not saved.pending and saved._is_current:
                return saved._with_tables(saved.published)
            # Another run's commit could move the logs while we look, but it would change the catalog first.
            try:
                current = saved._from_manifest(bucket) if saved.needs_conversion else saved._from_logs(bucket)
            except DestinationError:
                if bucket.read(NAME) == found:
                    raise
            else:
                if bucket.read(NAME) == found:
                    return current

    @property
    def tables(self) -> dict[str, LakeTable]:
        return {name: table for name, table in (self.published | self.pending).items() if table.columns}

    @property
    def pending_since(self) -> dt.datetime | None:
        return dt.datetime.fromtimestamp(self.commit / 1000, dt.timezone.utc) if self.pending else None

    @property
    def needs_conversion(self) -> bool:
        """Whether the tables are those of a manifest, and have no logs yet."""
        return manifest.NAME in self.listing and not self._is_ours

    def has_files(self, table: LakeTable) -> bool:
        """Whether all of a table's files are there, and none is about to be deleted."""
        return all(path in self.listing and path not in self.retired for path in table.files)

    def with_commit(self, written: Mapping[str, LakeTable], erasing: Collection[str]) -> LakeCatalog:
        """The next catalog, in which these tables are pending.

        With any `erasing`, all of the unused files are due at once, since our own tables quote values too.
        """
        now = time.time()
        changed = {n: t for n, t in written.items() if t != self.published.get(n) or n in erasing}
        # The number grows even if the catalog was deleted, since the logs remember the last one.
        after = replace(self, commit=max(self.commit + 1, int(now * 1000)), pending=changed)
        live = _files(after.tables.values())
        retired = self.retired | dict.fromkeys(_files(self.tables.values()) - live, now)
        # A run that was about to commit one of these sees that it is retired, and writes it again.
        orphans = {
            path for path in self._orphans() - live if erasing or now - self.listing[path] > _ORPHAN_SECONDS
        }
        due = orphans | (retired.keys() if erasing else set())
        return replace(after, erasing=tuple(erasing), retired=retired | dict.fromkeys(due, 0.0))

    def with_conversion(self, written: Mapping[str, LakeTable]) -> LakeCatalog:
        """The first catalog of a dataset that had a manifest."""
        after = self.with_commit(written, ())
        return replace(
            after, published={}, pending=dict(written), retired=after.retired | {manifest.NAME: 0.0}
        )

    def with_published(self, versions: Mapping[str, int | None]) -> LakeCatalog:
        tables = {n: replace(t, version=versions.get(n, t.version)) for n, t in self.tables.items()}
        return replace(self, published=tables, pending={}, erasing=())

    def unused_files(self, keep_seconds: float, abandoned: Collection[str]) -> set[str]:
        """The files to delete: those replaced that long ago, and those of our commits that failed."""
        due = {path for path, at in self.retired.items() if time.time() - at >= keep_seconds}
        return due | self._orphans().intersection(abandoned)

    def swap_in(self, bucket: Bucket) -> LakeCatalog | None:
        """Write the catalog, unless another run has written one since it was read."""
        data = {
            "format_version": _FORMAT_VERSION,
            "published": [table.to_json() for table in self.published.values()],
            "commit": self.commit,
            "pending": [table.to_json() for table in self.pending.values()],
            "erasing": self.erasing,
            "retired": self.retired,
        }
        tag = bucket.swap(NAME, json.dumps(data).encode(), self.tag)
        return replace(self, tag=tag) if tag else None

    @classmethod
    def _parse(cls, bucket: Bucket, content: bytes, tag: str) -> LakeCatalog:
        try:
            data = json.loads(content)
            if data["format_version"] > _FORMAT_VERSION:
                raise DestinationError(
                    f"The dataset in {bucket.location} was written by a newer sql-source. Upgrade sql-source."
                )
            published, pending = (
                {table.name.lower(): table for table in map(LakeTable.from_json, data[part])}
                for part in ("published", "pending")
            )
            return cls(published, data["commit"], pending, tuple(data["erasing"]), data["retired"], tag)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DestinationError(
                f"The dataset's {NAME} in {bucket.location} is damaged. Restore it. If the last run "
                "finished, you can delete it instead, and the next run makes it again."
            ) from None

    def _with_listing(self, listing: dict[str, float]) -> LakeCatalog:
        entries = filter(None, map(LOG_ENTRY.fullmatch, sorted(listing)))
        return replace(self, listing=listing, logs={entry[1]: int(entry[2]) for entry in entries})

    def _refuse_dlt_files(self, bucket: Bucket) -> None:
        """Our tables would lack dlt's rows, and a reader of their folders would see some rows twice."""
        is_new = not (self._is_ours or self.needs_conversion)
        if is_new and any(path.startswith(f"{dlt_tables.SCHEMAS}/") for path in self.listing):
            raise DestinationError(
                f"dlt wrote this dataset in {bucket.location}, and its files cannot be taken over. "
                "Load into another dataset, and keep dlt's files for the rows that only they have."
            )

    @property
    def _is_ours(self) -> bool:
        """Whether we have committed Delta tables here."""
        return bool(self.tag) or any(folder.startswith("_sql_source_") for folder in self.logs)

    @property
    def _is_current(self) -> bool:
        folders = {table.folder for table in self.published.values() if self._matches_log(table)}
        return len(folders) == len(self.published) == len(self.logs) and not self.needs_conversion

    def _matches_log(self, table: LakeTable) -> bool:
        return self.logs.get(table.folder, -1) == table.version and self.has_files(table)

    def _is_deleted(self, table: LakeTable) -> bool:
        return bool(table.files) and table.folder not in self.logs and not self.listing.keys() & table.files

    def _from_manifest(self, bucket: Bucket) -> LakeCatalog:
        tables, retired = manifest.read(bucket, self.listing.keys())
        return replace(self, retired=retired)._with_tables(tables)

    def _from_logs(self, bucket: Bucket) -> LakeCatalog:
        """Read the logs that differ from the cache. A table whose folder was deleted by hand is gone."""
        pending = {n: t for n, t in self.pending.items() if not self._is_deleted(t)}
        tables = {n: t for n, t in self.published.items() if n in pending or self._matches_log(t)}
        for name in tables.keys() & pending.keys():
            if not self.has_files(pending[name]):  # a VACUUM need not write to the log
                tables[name] = replace(tables[name], version=None)
        unsupported: dict[str, str] = {}

        def read(folder: str) -> None:
            name = unquote(folder)
            if folder == folder_of(name) and name.lower() not in tables and name.lower() not in pending:
                try:
                    known = self.published.get(name.lower())
                    tables[name.lower()] = DeltaLog(bucket, name).read(self.logs[folder], known)
                except UnsupportedTable as reason:
                    unsupported[name.lower()] = str(reason)

        in_parallel(read, self.logs)
        left = dict.fromkeys(_files(self.published.values()) - _files(tables.values()), time.time())
        after = replace(self, pending=pending, unsupported=unsupported, retired=left | self.retired)
        return after._with_tables(tables)

    def _with_tables(self, published: dict[str, LakeTable]) -> LakeCatalog:
        after = replace(self, published=published)
        unused = after._unused()
        return replace(after, retired={path: at for path, at in self.retired.items() if path in unused})

    def _unused(self) -> set[str]:
        """The files that no table has, outside the folders of the Delta tables that we leave alone."""
        others = self.logs.keys() - {table.folder for table in (self.published | self.pending).values()}
        unlisted = self.listing.keys() - _files(self.tables.values())
        return {path for path in unlisted if path.partition("/")[0] not in others}

    def _orphans(self) -> set[str]:
        """The files of commits that failed, were killed or are still running."""
        return set(filter(_OUR_FILE.fullmatch, self._unused() - self.retired.keys()))


def _files(tables: Iterable[LakeTable]) -> set[str]:
    return {path for table in tables for path in table.files}

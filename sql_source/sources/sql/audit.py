"""Find what a cursor cannot see: deletes, late and back-dated rows, and updates that leave the cursor alone.

A small table is read whole. A larger one has its keys compared, `audit_rows` at a time. Its changed rows are
found by their versions where the source has those, and otherwise by reading a slice of rows in each run.
Rows that a merge key replaces in groups are compared only in slices of whole groups.
Whatever is found is read again as ordinary rows, so finding too much costs only time.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from sql_source.core.audit import MASS_DELETE_ROWS, AuditReport, Coverage, ProblemKind
from sql_source.core.change_set import Plan
from sql_source.core.chunk import Chunk, Role
from sql_source.sources.source import ReadAgain, ScanOptions
from sql_source.sources.sql.cursor import Cursor
from sql_source.sources.sql.database import Cancelled
from sql_source.sources.sql.key_comparison import KeyComparison, KeyRange
from sql_source.sources.sql.partitioners import Boundary, ByKey
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.sql_read import SqlRead

ROWS_A_RUN = 100_000  # that are compared value by value, where there are no row versions
_ROWS_WITH_VERSIONS = 10_000  # up to here, reading a table costs no more than asking about it
_MOST_LOOKED_UP = 20_000  # missed keys. With more, their whole range is read
_OLDEST_VERSION = 1_000_000_000  # transactions. PostgreSQL's 32-bit ids compare only within twice that

Chunks = Generator[Chunk, None, None]


@dataclass(frozen=True)
class Rotation:
    """A walk over a table's keys, a slice in each run."""

    after: Boundary = None  # where the next slice starts
    began_at: dt.datetime | None = None
    began_version: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {"after": self.after, "began_at": self.began_at, "began_version": self.began_version}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Rotation:
        return cls(data["after"], data["began_at"], data["began_version"])


@dataclass(frozen=True)
class AuditPosition:
    """What the audit remembers. A boundary is saved only for a key that the maps leave as it is."""

    table: str | None = None  # a digest of its identity and its columns
    maps: str | None = None  # a digest of its maps and filters
    rows: int | None = None  # about how many the source has
    keys: int | None = None  # how many it had within the cursor's bounds, when all were last compared
    version: int | None = None  # every row that was written before this version has been compared
    server_progress: int | None = None
    timeline: int | None = None
    is_behind: bool = False
    key_rotation: Rotation = field(default_factory=Rotation)
    row_rotation: Rotation = field(default_factory=Rotation)

    def to_json(self) -> dict[str, Any]:
        return {
            "table": self.table,
            "maps": self.maps,
            "rows": self.rows,
            "keys": self.keys,
            "version": self.version,
            "server_progress": self.server_progress,
            "timeline": self.timeline,
            "is_behind": self.is_behind,
            "key_rotation": self.key_rotation.to_json(),
            "row_rotation": self.row_rotation.to_json(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> AuditPosition:
        return cls(
            table=data["table"],
            maps=data["maps"],
            rows=data["rows"],
            keys=data.get("keys"),
            version=data["version"],
            server_progress=data["server_progress"],
            timeline=data["timeline"],
            is_behind=data["is_behind"],
            key_rotation=Rotation.from_json(data["key_rotation"]),
            row_rotation=Rotation.from_json(data["row_rotation"]),
        )


@dataclass(frozen=True)
class AuditedTable:
    rows: Selection  # all that the source has, in the chosen columns
    plan: Plan
    cursor: Cursor | None  # with none, the audit is the only way in which changes are found
    identity: Callable[[], str]  # a digest of the table's identity and its columns, which a read may widen
    maps: str  # a digest of its maps and filters
    altered: set[str]  # columns that maps have changed in this run. It grows, and outlives a restart
    read: SqlRead
    stream: Callable[[SqlRead, Selection], Chunks]


def whole_groups(table: Selection, changed: Selection, merge_key: Sequence[str]) -> Selection:
    """Every row of each group that has a changed row. With several columns, other whole groups come too.

    The cursor's bounds do not apply, since a loaded row of the group that is not read would be deleted.
    """
    for column in map(table.column, merge_key):
        values = changed.ordered().select(column).correlate(None)
        has_null = values.where(column.is_(None)).exists()
        table = table.where(column.in_(values) | (column.is_(None) & has_null))
    return table


class Audit:
    """One table's audit in one run. Read `chunks` to the end, and then take `report` and `position`."""

    def __init__(self, table: AuditedTable, options: ScanOptions, saved: AuditPosition) -> None:
        self._table, self._options, self._database = table, options, table.read.reader.database
        self._now = dt.datetime.now(dt.timezone.utc)
        self._limit = options.hints.audit_limit if table.cursor else None
        self._has_new_maps = saved.maps not in (None, table.maps)
        self._identity = table.identity()
        is_changed = self._has_new_maps or saved.table not in (None, self._identity)
        self._version: int | None = None  # the oldest that was not yet committed when the audit began
        self.position = self._after_asking_server(saved)
        self._hold = ProblemKind.SOURCE_BEHIND if self.position.is_behind else None
        self.is_current = saved.table is not None and not (is_changed or self._hold)  # as last compared
        self._coverage = Coverage.NONE
        self._compared_at: dt.datetime | None = None
        try:
            self.is_whole = not self._hold and (is_changed or options.is_whole or self._chooses_whole())
        except Cancelled:
            self.is_whole, self._hold = False, ProblemKind.AUDIT_CANCELLED

    @property
    def report(self) -> AuditReport:
        found, cursor = (self._coverage, self._compared_at, self._hold), self._table.cursor
        return AuditReport(*found, self._has_new_maps, is_bounded=bool(cursor and cursor.is_bounded))

    @property
    def changed_rows(self) -> Selection:
        """What a table with no cursor reads."""
        rows = self._table.rows
        return rows if self.is_whole or self._hold else self._written_since_compared(rows)

    @property
    def rejects_keys(self) -> bool:
        """Whether a row that a filter rejects must be named as a delete, since not every row is read."""
        plan = self._table.plan
        if plan.merge_key:  # they name the groups that a filter has emptied
            return bool(self._options.loaded and not plan.key)
        return (
            not (self.is_whole or self.position.is_behind)
            and plan.merges
            and plan.has_unique_key
            and not self._must_map_every_row
        )

    def chunks(self, increment: Chunks) -> Chunks:
        """The increment's chunks, and then the audit's. If `is_whole`, the increment is every row."""
        with closing(increment):
            if self._hold:
                yield from increment
            elif self.is_whole:
                yield from self._whole(increment)
            else:
                yield from self._in_part(increment)

    def forget_versions(self) -> None:
        """Some rows were read by an earlier run, and may have changed since."""
        self._version = None

    # Deciding how much to compare

    def _after_asking_server(self, saved: AuditPosition) -> AuditPosition:
        server = self._database.server_position()
        if server and server.progress < (saved.server_progress or 0):  # another run may have asked later
            server = self._database.server_position(fresh=True)
        if not server:
            return replace(saved, version=None, is_behind=saved.is_behind and not self._options.is_whole)
        plan = self._table.plan
        if self._table.rows.has_row_versions and plan.has_unique_key and not plan.merge_key:
            self._version = server.oldest_open
        is_behind = saved.is_behind or server.progress < (saved.server_progress or 0)
        is_other_timeline = (
            None not in (server.timeline, saved.timeline) and server.timeline != saved.timeline
        )
        is_wrapped = saved.version is not None and server.progress - saved.version > _OLDEST_VERSION
        if is_behind or is_other_timeline or is_wrapped:
            saved = replace(saved, version=None, key_rotation=replace(saved.key_rotation, began_version=None))
        return replace(
            saved,
            server_progress=server.progress,
            timeline=server.timeline or saved.timeline,
            is_behind=is_behind and not self._options.is_whole,
        )

    def _chooses_whole(self) -> bool:
        cursor, loaded = self._table.cursor, self._options.loaded
        if not loaded or self._options.loaded_until or (cursor and not cursor.has_floor):
            return True  # the increment is every row anyway
        if not cursor:
            has_versions = None not in (self._version, self.position.version)
            return not has_versions or self._must_map_every_row or self._size() <= _ROWS_WITH_VERSIONS
        assert self._limit
        if self._must_map_every_row:
            self._hold = ProblemKind.TOO_LARGE_TO_MAP if self._size(recount=True) > self._limit else None
            return not self._hold
        small = ROWS_A_RUN if self._version is None else _ROWS_WITH_VERSIONS
        return self._size() <= min(small, self._limit)

    @property
    def _must_map_every_row(self) -> bool:
        """Whether the source's keys say nothing of the loaded ones."""
        plan, loaded = self._table.plan, self._options.loaded
        assert loaded
        filters_versions = plan.has_versions and self._is_filtered
        return (
            filters_versions
            or not set(self._key_names) <= set(loaded.unchanged_columns) - self._table.altered
        )

    @property
    def _is_filtered(self) -> bool:
        return any(step.is_filter for step in self._options.hints.steps)

    @property
    def _key_names(self) -> tuple[str, ...]:
        """What slices follow. Rows with no key are told apart by their cursor, and counted."""
        plan = self._table.plan
        return plan.merge_key or plan.key or plan.key_and_cursor

    def _size(self, *, recount: bool = False) -> int:
        """About how many rows the source has. Counting them stops just past `audit_rows`.

        A table that is too large to audit learns only by a `recount` that it has shrunk.
        """
        size, rows = self.position.rows, self._table.rows
        if size is None or (recount and size > (self._limit or 0)):
            with self._database.reading(rows) as connection:
                size = int(
                    connection.scalar(rows.first((self._limit or _ROWS_WITH_VERSIONS) + 1).count()) or 0
                )
            self.position = replace(self.position, rows=size)
        return size

    # Comparing every row

    def _whole(self, every_row: Chunks) -> Chunks:
        table, cursor = self._table, self._table.cursor
        is_bounded, counted = bool(cursor and cursor.is_bounded), {Role.LISTING: 0, Role.UPSERT: 0}
        # A loaded row outside the cursor's bounds has left only if the source lacks it altogether.
        is_listed = is_bounded and bool(self._options.loaded and (table.plan.key or self._options.is_whole))
        for chunks in (self._listing(), every_row) if is_listed else (every_row,):
            for chunk in chunks:
                counted[Role.LISTING if chunk.role is Role.LISTING else Role.UPSERT] += chunk.rows_read
                yield chunk
        if self._hold:
            return
        self._coverage, self._compared_at = Coverage.ROWS, self._now
        self.position = replace(
            self.position,
            table=table.identity(),
            maps=table.maps,
            rows=max(counted.values()) if is_listed or not is_bounded else None,
            keys=counted[Role.UPSERT],
            version=self._version,
            key_rotation=Rotation(),
            row_rotation=Rotation(),
        )

    def _listing(self) -> Chunks:
        table = self._table
        is_key_enough = (
            table.plan.key and not self._options.hints.steps and table.plan.disposition != "replace"
        )
        rows = table.rows.only(table.plan.key) if is_key_enough else table.rows
        try:
            yield from table.stream(replace(table.read, role=Role.LISTING), rows)
        except Cancelled:
            if self._options.is_whole:  # a repair would delete the rows that were not listed
                raise
            self._hold = ProblemKind.AUDIT_CANCELLED

    # Comparing a part

    def _in_part(self, increment: Chunks) -> Chunks:
        table, loaded = self._table, self._options.loaded
        assert loaded
        sized = table.read.reader.sized(table.rows, table.rows.unsized & set(self._key_names))
        key = [sized.schema.column(name) for name in self._key_names]

        def read_keys(rows: Selection) -> Chunks:
            return table.stream(table.read.without_maps(), rows)

        with closing(KeyComparison(self._database, table.rows, key, loaded, read_keys)) as keys:
            yield from map(keys.note, map(self._as_planned, increment))
            findings = self._next_groups(keys) if table.plan.merge_key else self._findings(keys)
            try:
                yield from map(self._as_planned, findings)
            except Cancelled:
                self._hold = ProblemKind.AUDIT_CANCELLED

    def _as_planned(self, chunk: Chunk) -> Chunk:
        """Start again if a chunk shows that every row must be compared after all.

        A value may have widened its column. Or a map that has never changed a key may do so now, and then
        the source's keys say nothing.
        """
        masked = set(chunk.altered) & set(self._key_names)
        if masked or self._table.identity() != self._identity:
            self._table.altered.update(masked)
            raise ReadAgain
        return chunk

    def _next_groups(self, keys: KeyComparison) -> Iterator[Chunk]:
        """Read the next slice of groups. A single row would replace all the others of its group."""
        table, cursor = self._table, self._table.cursor
        assert cursor
        span, position, compared_at = self._next_rows(self.position)
        rows = keys.in_range(table.rows, span)
        if cursor.is_bounded:
            rows = whole_groups(rows, cursor.within_bounds(rows), table.plan.merge_key)
        yield from self._read(cursor.in_order(rows) if table.plan.has_versions else rows)
        self.position = replace(position, table=self._identity, maps=table.maps)
        self._coverage, self._compared_at = Coverage.SLICE, compared_at

    def _findings(self, keys: KeyComparison) -> Iterator[Chunk]:
        """Read the rows that may have changed, and then compare the keys. The position moves only at the end.

        Keys have one rotation, which row versions follow too. Without those, rows have a slower one.
        """
        table, position = self._table, self.position
        is_sliced = self._limit is not None and self._size() > self._limit
        span = self._next_range(position.key_rotation, self._limit) if is_sliced else KeyRange()
        rotation, compared_at = self._advanced(position.key_rotation, span)
        position = replace(position, table=self._identity, maps=table.maps, key_rotation=rotation)
        others = self._behind_cursor  # the rows that have not been read yet
        if self._version is None:
            row_span, position, compared_at = self._next_rows(position)
            compared, others = keys.in_range(others, row_span), keys.outside(others, row_span)
        else:
            compared = self._written_since_compared(keys.in_range(others, span))
            if span.last is None:  # each slice has now been compared since the rotation began
                began = self._version if span.is_whole else self.position.key_rotation.began_version
                position = replace(position, version=began)

        if table.cursor:  # with none, the increment was these very rows
            yield from map(keys.note, self._read(compared))
        compare = self._compare_keys if table.plan.key else self._compare_counts
        rows = yield from compare(keys, span, others)
        if span.is_whole:
            is_bounded = table.cursor and table.cursor.is_bounded
            position = replace(position, rows=max(rows, (position.rows or 0) if is_bounded else 0), keys=rows)
        self._coverage = Coverage.KEYS if span.is_whole else Coverage.SLICE
        self.position, self._compared_at = position, compared_at

    def _compare_keys(
        self, keys: KeyComparison, span: KeyRange, others: Selection
    ) -> Generator[Chunk, None, int]:
        """Delete the keys that are gone, and read the missed rows. Returns the source's row count."""
        cursor = self._table.cursor
        rows = keys.in_range(cursor.within_bounds(self._table.rows) if cursor else self._table.rows, span)
        # Row versions have shown every insert, unless a policy hides rows and shows them again.
        has_every_insert = self._version is not None and rows.must_be_complete
        # Under a filter, most of the keys that are not loaded were rejected. In a count, each hides a delete.
        is_filtered = self._is_filtered
        # So does each row that was deleted from the copy by hand.
        by_count = has_every_insert and not is_filtered and span.is_whole and keys.had(self.position.keys)
        count, is_equal = keys.count_if_equal(rows, span, by_count=by_count)
        if count is not None and is_equal:
            return count
        count, missed, absent = keys.compare(rows, span)
        gone = keys.confirmed_gone(absent, span, was_bounded=bool(cursor and cursor.is_bounded))
        if not span.is_whole and keys.count(gone) > min(count, MASS_DELETE_ROWS) and keys.has_lost_half():
            self._hold = ProblemKind.MASS_DELETE  # one slice alone cannot show that
        yield from keys.deletes(gone)
        if not (has_every_insert and is_filtered) and (found := keys.count(missed)):
            is_few = found <= _MOST_LOOKED_UP and keys.can_look_up
            for selection in keys.matching(others, missed) if is_few else [keys.in_range(others, span)]:
                yield from self._read(selection)
        return count

    def _compare_counts(
        self, keys: KeyComparison, span: KeyRange, others: Selection
    ) -> Generator[Chunk, None, int]:
        """With no key, read the range if the source has more rows for a cursor value. Returns its count."""
        count, missed = keys.compare_counts(keys.in_range(self._behind_cursor, span))
        if keys.count(missed):
            yield from self._read(keys.in_range(others, span))
        return count

    @property
    def _behind_cursor(self) -> Selection:
        """The rows that the cursor does not read. A key's versions must be read together, oldest first."""
        cursor, rows = self._table.cursor, self._table.rows
        if not cursor:
            return rows
        return (
            cursor.in_order(cursor.within_bounds(rows))
            if self._table.plan.has_versions
            else cursor.settled(rows)
        )

    def _written_since_compared(self, rows: Selection) -> Selection:
        since = self.position.version
        return rows if since is None else rows.where(self._database.dialect.changed_since(since))

    def _read(self, rows: Selection) -> Chunks:
        table = self._table
        mapper = replace(table.read.mapper, rejects_keys=self.rejects_keys)
        return table.stream(
            replace(table.read, mapper=mapper, role=Role.AUDITED if table.cursor else Role.UPSERT), rows
        )

    def _next_rows(self, position: AuditPosition) -> tuple[KeyRange, AuditPosition, dt.datetime | None]:
        """The next slice to compare by value, the position after it, and when a complete rotation began."""
        span = self._next_range(position.row_rotation, min(ROWS_A_RUN, self._limit or ROWS_A_RUN))
        rotation, compared_at = self._advanced(position.row_rotation, span)
        return span, replace(position, row_rotation=rotation), compared_at

    def _next_range(self, rotation: Rotation, rows: int | None) -> KeyRange:
        assert rows
        table = self._table.rows
        partitioner = ByKey(
            self._database.dialect, table, [table.schema.column(name) for name in self._key_names]
        )
        with self._database.reading(table) as connection:
            return KeyRange(rotation.after, partitioner.boundary(connection, rotation.after, rows))

    def _advanced(self, rotation: Rotation, span: KeyRange) -> tuple[Rotation, dt.datetime | None]:
        """The rotation after this slice; and if it is now complete, when it began."""
        if span.after is None:
            rotation = Rotation(None, self._now, self._version)
        return (
            (Rotation(), rotation.began_at)
            if span.last is None
            else (replace(rotation, after=span.last), None)
        )

"""Choose between one statement and pieces, and choose again when a read is interrupted."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.sources.hints import SECTION
from sql_source.sources.source import ReadAgain, ScanOptions
from sql_source.sources.sql.checkpoint import ReadCheckpoint, can_write
from sql_source.sources.sql.database import Blocked, Cancelled, Changed, Database, Interrupted
from sql_source.sources.sql.partitioners import ByKey, ByPage, Partitioner
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.sql_read import SqlRead
from sql_source.sources.values.type_inference import TooNarrow

if TYPE_CHECKING:
    from sql_source.sources.sql.piecewise import Piecewise

log = logging.getLogger("sql_source")

_PIECES = 24  # at least, so that workers finish at about the same time
_SMALLEST_SHARE = 1_000  # rows that are worth sending to a worker
_LARGEST_PIECE = 125_000
# A link is slow for a table if it carries fewer bytes a second than this, and needs so many seconds for it.
_SLOW_LINK, _LONG_READ = 20e6, 3
_SMALLEST_SHARED = 4e6  # bytes of a table that are worth timing the link


@dataclass
class ReadStrategy:
    """What one run has learned about reading one table."""

    is_too_long: bool = False  # for one statement
    interruptions: int = 0
    snapshot_is_lost: bool = False

    def pieces(
        self,
        read: SqlRead,
        table: Selection,
        rows: Selection,
        options: ScanOptions,
        digest: Callable[[], str],
    ) -> Piecewise | None:
        """Return a read in pieces, if one is needed and possible. `digest` identifies the read."""
        database, folder = read.reader.database, options.folder
        if not folder or rows.limit is not None:
            return None
        if database.max_connections == 1 or not database.allows_threads:
            options = replace(options, executor=None)
        earlier = ReadCheckpoint.find(folder, digest()) if folder.exists() else None
        size = earlier.size if earlier else _configured_size(options)
        partitioner: Partitioner | None = None
        connections = 1  # on which we read ourselves, without an executor
        if size or self.is_too_long or options.executor:
            partitioner = _partitioner(read, table, rows)
        elif _waits_for_link(read, rows) and can_write(folder):
            partitioner, connections = ByPage.of(database, rows), database.open_connections()
        if not partitioner:
            return None
        if partitioner.needs_snapshot and self.snapshot_is_lost and not self.is_too_long:
            return None
        smallest = 1 if self.is_too_long else min(_SMALLEST_SHARE, options.hints.chunk_size)
        if not (size := size or _fair_size(database, partitioner, smallest)):
            return None
        from sql_source.sources.sql.piecewise import Piecewise  # most runs never need it

        may_share = bool(options.executor) and not (earlier or self.snapshot_is_lost)
        is_shared = partitioner.needs_snapshot or (may_share and database.dialect.shares_snapshots)
        checkpoint = ReadCheckpoint(digest(), size)
        return Piecewise(read, partitioner, options, folder, checkpoint, is_shared, connections)

    def in_pieces(self, piecewise: Piecewise) -> Generator[Chunk, None, None]:
        try:
            yield from piecewise.chunks()
        except Changed:
            raise
        except Interrupted as error:  # pieces get past all but the loss of their snapshot
            if piecewise.partitioner.needs_snapshot and self.is_too_long:
                raise error if isinstance(error, Blocked) else _needs_key(error) from None
            way = (
                "in one statement"
                if piecewise.partitioner.needs_snapshot
                else "each piece in a snapshot of its own"
            )
            log.warning("%s Reading it again, %s.", error, way)
            self.snapshot_is_lost = True
            raise ReadAgain from None

    def at_once(self, read: SqlRead, rows: Selection, options: ScanOptions) -> Generator[Chunk, None, None]:
        reader = read.reader
        try:
            reader.sized(rows, None if options.can_restart else reader.database.dialect.doubtful(rows))
            try:
                yield from read.chunks(rows)
            except TooNarrow as error:
                reader.widen(rows, error)
                raise ReadAgain from None
        except Interrupted as error:
            if self.is_too_long and isinstance(error, Cancelled) and not read.mapper.plan.key:
                raise _needs_key(error) from None
            self.interruptions += 1
            self.is_too_long |= isinstance(error, Cancelled) or self.interruptions > 1
            raise


def _partitioner(read: SqlRead, table: Selection, rows: Selection) -> Partitioner | None:
    database, plan = read.reader.database, read.mapper.plan
    # The source's own key has an index. But all versions of a row must meet in one piece, to stay in order.
    key = plan.key if plan.has_versions else table.schema.key or plan.key
    # A row that moves along the cursor may be read in two pieces. Only an append can take both versions.
    key = key or ((plan.cursor,) if plan.cursor and plan.disposition == "append" else ())
    if key:
        return ByKey(database.dialect, rows, [table.schema.column(name) for name in key])
    return ByPage.of(database, rows)


def _waits_for_link(read: SqlRead, rows: Selection) -> bool:
    """Whether several connections would read a whole table sooner. Maps must stay on the caller's thread."""
    database, size = read.reader.database, rows.bytes_on_disk
    is_plain_read = not (rows.filters or rows.order or read.mapper.plan.is_mapped)
    if not (is_plain_read and size > _SMALLEST_SHARED and database.has_own_pool):
        return False
    is_slow = database.max_connections > 1 and database.link_speed() < min(_SLOW_LINK, size / _LONG_READ)
    return is_slow and database.open_connections() > 1


def _configured_size(options: ScanOptions) -> int | None:
    size = options.config.value(*SECTION, "piece_rows", kind=int, default=None)
    if size is not None and size < 1:
        raise ConfigError(f"The setting {'.'.join(SECTION)}.piece_rows must be 1 or more.")
    return size


def _fair_size(database: Database, partitioner: Partitioner, smallest: int) -> int | None:
    """Choose the number of rows in a piece. None means that one piece would hold them all."""
    total = partitioner.count(database, at_most=_PIECES * _LARGEST_PIECE)
    return max(smallest, total // _PIECES) if total > smallest else None


def _needs_key(error: Interrupted) -> Interrupted:
    return Interrupted(f"{error} Give the table a primary_key, so that it can be read in short pieces.")

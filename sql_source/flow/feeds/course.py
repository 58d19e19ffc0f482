"""Choose between one statement and pieces, and change course when the source breaks off."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError
from sql_source.extract.database import Cancelled, Database, Interrupted
from sql_source.extract.pieces import ByKey, ByPage, Cutter
from sql_source.extract.selection import Selection
from sql_source.extract.sizing import TooNarrow
from sql_source.flow.feeds.bookmark import Bookmark
from sql_source.flow.feeds.feed import ReadAgain, Request
from sql_source.flow.feeds.sql_read import SqlRead
from sql_source.flow.hints import SECTION

if TYPE_CHECKING:
    from sql_source.flow.feeds.piecewise import Piecewise

log = logging.getLogger("sql_source")

_PIECES = 16  # at least, so that workers finish at about the same time
_SMALLEST_SHARE = 1_000  # rows that are worth sending to a worker
_LARGEST_PIECE = 125_000


@dataclass
class Course:
    """What one run has learned about reading one table."""

    is_too_long: bool = False  # for one statement
    interruptions: int = 0
    snapshot_is_lost: bool = False

    def pieces(
        self, read: SqlRead, table: Selection, rows: Selection, request: Request, digest: Callable[[], str]
    ) -> Piecewise | None:
        """The way to read in pieces, if that is called for and can be done. `digest` identifies the read."""
        database, folder = read.reader.database, request.folder
        if not folder or rows.limit is not None:
            return None
        if database.max_connections == 1 or not database.allows_threads:
            request = replace(request, executor=None)
        earlier = Bookmark.find(folder, digest()) if folder.exists() else None
        size = earlier.size if earlier else _configured_size(request)
        if not (size or self.is_too_long or request.executor) or not (cutter := _cutter(read, table, rows)):
            return None
        smallest = 1 if self.is_too_long else min(_SMALLEST_SHARE, request.hints.chunk_size)
        if not (size := size or _fair_size(database, cutter, smallest)):
            return None
        from sql_source.flow.feeds.piecewise import Piecewise  # most runs never need it

        may_share = bool(request.executor) and not (earlier or self.snapshot_is_lost)
        is_shared = cutter.needs_snapshot or (may_share and database.dialect.shares_snapshots)
        return Piecewise(read, cutter, request, folder, Bookmark(digest(), size), is_shared)

    def in_pieces(self, piecewise: Piecewise) -> Generator[Chunk, None, None]:
        try:
            yield from piecewise.chunks()
        except Interrupted as error:  # pieces get past all but the loss of their snapshot
            if piecewise.cutter.needs_snapshot:
                raise _needs_key(error) from None
            log.warning("%s Reading it again, each piece in a snapshot of its own.", error)
            self.snapshot_is_lost = True
            raise ReadAgain from None

    def at_once(self, read: SqlRead, rows: Selection, request: Request) -> Generator[Chunk, None, None]:
        reader = read.reader
        try:
            reader.sized(rows, None if request.can_restart else reader.database.dialect.doubtful(rows))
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


def _cutter(read: SqlRead, table: Selection, rows: Selection) -> Cutter | None:
    database, plan = read.reader.database, read.mapper.plan
    # The source's own key has an index. But all versions of a row must meet in one piece, to stay in order.
    key = plan.key if plan.merges and not plan.key_is_enforced else table.schema.key or plan.key
    # A row that moves along the cursor may be read in two pieces. Only an append can take both versions.
    key = key or ([plan.cursor] if plan.cursor and plan.disposition == "append" else [])
    if key:
        return ByKey(database.dialect, rows, [table.schema.column(name) for name in key])
    with database.connect(f"read {rows.schema.name}") as connection:
        has_pages = database.max_connections > 1 and database.dialect.pages(connection, rows)
    return ByPage(database.dialect, rows) if has_pages else None


def _configured_size(request: Request) -> int | None:
    size = request.config.value(*SECTION, "piece_rows", kind=int, default=None)
    if size is not None and size < 1:
        raise ConfigError(f"The setting {'.'.join(SECTION)}.piece_rows must be 1 or more.")
    return size


def _fair_size(database: Database, cutter: Cutter, smallest: int) -> int | None:
    """The rows in a piece, or None if one piece would hold them all."""
    total = _PIECES * _LARGEST_PIECE
    with suppress(Cancelled), database.connect(f"read {cutter.rows.schema.name}") as connection:
        total = cutter.count(connection, at_most=total)
    return max(smallest, total // _PIECES) if total > smallest else None


def _needs_key(error: Interrupted) -> Interrupted:
    return Interrupted(f"{error} Give the table a primary_key, so that it can be read in short pieces.")

"""Read a table in pieces: one after another, or several at once on an Executor.

Either all pieces are read in one snapshot, or each stands alone and is kept, so that a killed read resumes.
Then a row may change after its piece was read. So the cursor's mark is pinned to what the source had before
the first piece, and the next run finds the change.
"""

from __future__ import annotations

import functools
import hashlib
import platform
import shutil
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.extract.database import Cancelled, Database
from sql_source.extract.files import Folder
from sql_source.extract.pieces import Boundary, ByKey, Cutter
from sql_source.extract.selection import Selection
from sql_source.extract.sizing import TooNarrow
from sql_source.flow.feeds import parts
from sql_source.flow.feeds.bookmark import Bookmark, claimed, part_name
from sql_source.flow.feeds.feed import ReadAgain, Request
from sql_source.flow.feeds.retry import Retries
from sql_source.flow.feeds.sql_read import SqlRead
from sql_source.flow.feeds.workers import Job, Workers
from sql_source.flow.hints import SECTION

T = TypeVar("T")

_GROW_AFTER = 8  # pieces in a row that were not cancelled


@dataclass
class Piecewise:
    read: SqlRead
    cutter: Cutter
    request: Request
    folder: Path
    bookmark: Bookmark
    in_one_snapshot: bool

    def __post_init__(self) -> None:
        self._database: Database = self.read.reader.database
        self._doing = f"read {self.cutter.rows.schema.name}"
        self._holder: sa.Connection | None = None  # of the snapshot
        self._pace = _Pace(self.bookmark.size, Retries.configured(self.request.config))

    def chunks(self) -> Generator[Chunk, None, None]:
        """In the order of the pieces, whichever worker is done first."""
        with claimed(self.folder) as self.folder:
            if not self.in_one_snapshot and (
                earlier := Bookmark.find(self.folder, self.bookmark.fingerprint)
            ):
                self.bookmark = earlier
            else:
                shutil.rmtree(self.folder, ignore_errors=True)
            yield from self._chunks()

    def _chunks(self) -> Generator[Chunk, None, None]:
        try:
            self._begin()
            for number in range(self.bookmark.parts):
                yield parts.read(self.folder, part_name(number))
            if not self.bookmark.is_at_end:
                yield from self._read_on()
        except TooNarrow as error:  # every piece must have the same types, so all are read again
            shutil.rmtree(self.folder, ignore_errors=True)
            self.read.reader.widen(self.cutter.rows, error, self._measure)
            raise ReadAgain from None
        except ConfigError:  # the user will mend a map or a row, which may change the pieces that we have
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _begin(self) -> None:
        """Settle the types and the cursor's ceiling, or take them from the run that read the first pieces."""
        reader, cursor, bookmark, rows = self.read.reader, self.read.cursor, self.bookmark, self.cutter.rows
        if not bookmark.parts:
            self._measure(rows, rows.unsized)
            bookmark.extents = reader.remembered()
            if cursor and not cursor.is_backfill:
                marks = [mark for mark in self._survey(cursor.ask_mark) if mark is not None]
                bookmark.ceiling = (min if cursor.spec.falling else max)(marks, default=None)
                bookmark.settled = cursor.settled
        reader.recall(bookmark.extents)
        if cursor:
            cursor.pin(bookmark.ceiling)
            cursor.settled = bookmark.settled

    def _read_on(self) -> Generator[Chunk, None, None]:
        bookmark, executor = self.bookmark, self.request.executor
        at_once = self._database.max_connections - 1 if executor else 1  # one connection is ours
        with self._snapshot() as snapshot:
            screen = self.request.screen if executor else None
            job = Job(self.read, self.cutter, snapshot, screen, self._shared_folder())
            with (
                closing(Workers(job, executor)) as workers,
                closing(self._walk(workers.start, bookmark.last, at_once)) as pieces,
            ):
                for last, written in pieces:
                    names = [part_name(bookmark.parts + number) for number in range(len(written))]
                    for part, name in zip(written, names, strict=True):
                        workers.fetch(part, self.folder / name)
                    bookmark.last, bookmark.parts = last, bookmark.parts + len(names)
                    for part, name in zip(written, names, strict=True):
                        chunk = parts.read(self.folder, name)
                        if snapshot:  # it ends with this process, so nothing could resume from here
                            (self.folder / name).unlink()
                        elif part is written[0] and self._shows_key(chunk):
                            bookmark.save(self.folder)
                        yield replace(chunk, screened=part.screened)

    def _shows_key(self, chunk: Chunk) -> bool:
        """A bookmark holds a key as the source has it, so one that is masked or left out is not saved."""
        key = {column.name for column in self.cutter.key} if isinstance(self.cutter, ByKey) else set()
        is_known = len(chunk.data) or not self.read.mapper.plan.is_mapped
        return bool(is_known) and key <= {*chunk.data.column_names} - {*chunk.altered}

    def _walk(
        self, start: Callable[[Boundary, Boundary], Callable[[], T]], after: Boundary = None, at_once: int = 1
    ) -> Generator[tuple[Boundary, T], None, None]:
        """Each piece's end and outcome, in order. If one breaks off, the rest is cut anew from there."""
        while True:
            try:
                with closing(self._outcomes(start, after, at_once)) as outcomes:
                    for last, outcome in outcomes:
                        self._pace.succeeded()
                        after = last
                        yield last, outcome
                return
            except SourceError as error:
                self._pace.failed(error)

    def _outcomes(
        self, start: Callable[[Boundary, Boundary], Callable[[], T]], after: Boundary, at_once: int
    ) -> Generator[tuple[Boundary, T], None, None]:
        running: deque[tuple[Boundary, Callable[[], T]]] = deque()
        is_cut = False
        try:
            while running or not is_cut:
                while not is_cut and len(running) < at_once:
                    last = self._boundary(after)
                    running.append((last, start(after, last)))
                    after, is_cut = last, last is None
                last, outcome = running.popleft()
                yield last, outcome()
        except (Exception, GeneratorExit):
            # Not every executor can stop a task. One left running would hold a connection and write parts.
            for _, outcome in running:
                with suppress(Exception):
                    outcome()
            raise

    def _boundary(self, after: Boundary) -> Boundary:
        if self._holder:  # an error here ends the snapshot, and so comes out of `_snapshot`
            return self.cutter.boundary(self._holder, after, self._pace.size)
        with self._database.connect(self._doing) as connection:
            return self.cutter.boundary(connection, after, self._pace.size)

    @contextmanager
    def _snapshot(self) -> Iterator[str | None]:
        if not self.in_one_snapshot:
            yield None
            return
        # If several tables each held a connection while waiting for another, none might get it.
        with self._database.snapshot_lock, self._database.connect(self._doing) as self._holder:
            try:
                yield self._database.dialect.export_snapshot(self._holder)
            finally:
                self._holder = None

    def _survey(self, ask: Callable[[Selection], T]) -> list[T]:
        """Ask about all the rows at once, or piece by piece if the source finds that too long."""
        with suppress(Cancelled):
            return [ask(self.cutter.rows)]
        pieces = self._walk(lambda after, last: functools.partial(ask, self.cutter.piece(after, last)))
        return [answer for _, answer in pieces]

    def _measure(self, rows: Selection, names: Iterable[str]) -> None:
        self._survey(lambda piece: self.read.reader.sized(piece, names))

    def _shared_folder(self) -> Folder:
        shared = self.request.executor and self.request.config.get(*SECTION, "shared_folder")
        if not shared:
            return Folder(str(self.folder / "arriving"))
        # The same name on each run, so that what a killed run left there is removed by the next.
        ours = hashlib.sha256(f"{platform.node()} {self.folder}".encode()).hexdigest()[:16]
        return Folder(f"{str(shared).rstrip('/')}/sql-source-{ours}")


class _Pace:
    """The size of the next piece. It shrinks when the source cancels one, and slowly grows back."""

    def __init__(self, size: int, retries: Retries) -> None:
        self.size = self._usual = size
        self._retries, self._smooth = retries, 0

    def succeeded(self) -> None:
        self._retries.used, self._smooth = 0, self._smooth + 1
        if self._smooth % _GROW_AFTER == 0:
            self.size = min(self._usual, 2 * self.size)

    def failed(self, error: SourceError) -> None:
        if not isinstance(error, Cancelled):
            self._retries.wait(error)
        elif self.size > 1:
            self.size, self._smooth = max(1, self.size // 4), 0
        else:
            self._retries.wait(
                Cancelled(f"{error} Even one row takes too long: index its key, or allow longer statements.")
            )

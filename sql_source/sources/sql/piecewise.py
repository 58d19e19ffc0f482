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
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from sql_source.core.chunk import Chunk
from sql_source.core.errors import ConfigError, SourceError
from sql_source.sources import parts
from sql_source.sources.files import Folder
from sql_source.sources.hints import SECTION
from sql_source.sources.source import ReadAgain, ScanOptions
from sql_source.sources.sql.checkpoint import ReadCheckpoint, claimed, part_name
from sql_source.sources.sql.database import Blocked, Cancelled, Changed, Database
from sql_source.sources.sql.partitioners import Boundary, ByKey, Partitioner
from sql_source.sources.sql.retry import Retries
from sql_source.sources.sql.selection import Selection
from sql_source.sources.sql.sql_read import SqlRead
from sql_source.sources.sql.workers import OwnThreads, PieceJob, Workers
from sql_source.sources.values.type_inference import TooNarrow

T = TypeVar("T")

_GROW_AFTER = 8  # pieces in a row that were not cancelled


@dataclass
class Piecewise:
    read: SqlRead
    partitioner: Partitioner
    options: ScanOptions
    folder: Path
    checkpoint: ReadCheckpoint
    in_one_snapshot: bool
    connections: int = 1  # to read on with our own threads. More than one needs `in_one_snapshot`

    def __post_init__(self) -> None:
        self._database: Database = self.read.reader.database
        self._doing = f"read {self.partitioner.rows.schema.name}"
        self._snapshot_connection: sa.Connection | None = None
        self._piece_size = _PieceSize(self.checkpoint.size, Retries.configured(self.options.config))

    def chunks(self) -> Generator[Chunk, None, None]:
        """Yield the chunks in the order of the pieces, whichever worker finishes first."""
        with claimed(self.folder) as self.folder:
            if not self.in_one_snapshot and (
                earlier := ReadCheckpoint.find(self.folder, self.checkpoint.fingerprint)
            ):
                self.checkpoint = earlier
            else:
                shutil.rmtree(self.folder, ignore_errors=True)
            yield from self._chunks()

    def _chunks(self) -> Generator[Chunk, None, None]:
        try:
            self._begin()
            for number in range(self.checkpoint.parts):
                yield parts.read(self.folder, part_name(number))
            if not self.checkpoint.is_at_end:
                yield from self._read_remaining()
        except TooNarrow as error:  # every piece must have the same types, so all are read again
            shutil.rmtree(self.folder, ignore_errors=True)
            self.read.reader.widen(self.partitioner.rows, error, self._measure)
            raise ReadAgain from None
        except ConfigError:  # the user will mend a map or a row, which may change the pieces that we have
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    def _begin(self) -> None:
        """Settle the types and the cursor's ceiling, or take them from the run that read the first pieces."""
        reader, cursor, checkpoint, rows = (
            self.read.reader,
            self.read.cursor,
            self.checkpoint,
            self.partitioner.rows,
        )
        if not checkpoint.parts:
            self._measure(rows, rows.unsized)
            checkpoint.statistics = reader.remembered()
            if cursor and not cursor.is_backfill:
                marks = [mark for mark in self._ask_all(cursor.ask_mark) if mark is not None]
                checkpoint.ceiling = (min if cursor.spec.falling else max)(marks, default=None)
        reader.recall(checkpoint.statistics)
        if cursor:
            cursor.pin(checkpoint.ceiling)

    def _read_remaining(self) -> Generator[Chunk, None, None]:
        checkpoint, executor = self.checkpoint, self.options.executor
        # An executor's workers get all connections but ours.
        at_once = self._database.max_connections - 1 if executor else self.connections
        with self._snapshot() as snapshot:
            checks = self.options.worker_checks if executor or self.connections > 1 else None
            job = PieceJob(self.read, self.partitioner, snapshot, checks, self._shared_folder())
            with (
                closing(self._workers(job)) as workers,
                closing(self._walk(workers.start, checkpoint.last, at_once)) as pieces,
            ):
                for last, written in pieces:
                    names = [part_name(checkpoint.parts + number) for number in range(len(written))]
                    for part, name in zip(written, names, strict=True):
                        workers.fetch(part, self.folder / name)
                    checkpoint.last, checkpoint.parts = last, checkpoint.parts + len(names)
                    for part, name in zip(written, names, strict=True):
                        chunk = parts.read(self.folder, name)
                        if snapshot:  # it ends with this process, so nothing could resume from here
                            (self.folder / name).unlink()
                        elif part is written[0] and self._may_save_key(chunk):
                            checkpoint.save(self.folder)
                        yield replace(chunk, evaluation=part.evaluation)

    def _workers(self, job: PieceJob) -> Workers:
        if self._snapshot_connection and self.connections > 1:
            return OwnThreads(job, self._snapshot_connection, self.connections)
        return Workers(job, self.options.executor)

    def _may_save_key(self, chunk: Chunk) -> bool:
        """Whether the checkpoint may be saved.

        It holds the last key as the source has it, which must not reach the disk if the key is masked or left
        out.
        """
        key = (
            {column.name for column in self.partitioner.key} if isinstance(self.partitioner, ByKey) else set()
        )
        is_known = len(chunk.data) or not self.read.mapper.plan.is_mapped
        return bool(is_known) and key <= {*chunk.data.column_names} - {*chunk.altered}

    def _walk(
        self, start: Callable[[Boundary, Boundary], Callable[[], T]], after: Boundary = None, at_once: int = 1
    ) -> Generator[tuple[Boundary, T], None, None]:
        """Yield each piece's last boundary and result, in order.

        After a failure, the remaining rows are cut into pieces again.
        """
        while True:
            try:
                with closing(self._outcomes(start, after, at_once)) as outcomes:
                    for last, outcome in outcomes:
                        self._piece_size.succeeded()
                        after = last
                        yield last, outcome
                return
            except SourceError as error:
                # A piece that waits in a shared snapshot waits for DDL that our own lock is holding up.
                if isinstance(error, Changed) or (self._snapshot_connection and isinstance(error, Blocked)):
                    raise
                self._piece_size.failed(error)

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
                with (
                    self._database.idle(self._snapshot_connection)
                    if self._snapshot_connection
                    else nullcontext()
                ):
                    yield last, outcome()
        except KeyboardInterrupt:
            self._database.interrupt()  # or a stalled thread would keep the process alive
            raise
        except (Exception, GeneratorExit):
            # Not every executor can stop a task. One left running would hold a connection and write parts.
            for _, outcome in running:
                with suppress(Exception):
                    outcome()
            raise

    def _boundary(self, after: Boundary) -> Boundary:
        if self._snapshot_connection:  # an error here ends the snapshot, and so comes out of `_snapshot`
            return self.partitioner.boundary(self._snapshot_connection, after, self._piece_size.size)
        with self._database.connect(self._doing) as connection:
            return self.partitioner.boundary(connection, after, self._piece_size.size)

    @contextmanager
    def _snapshot(self) -> Iterator[str | None]:
        if not self.in_one_snapshot:
            yield None
            return
        # If several tables each held a connection while waiting for another, none might get it.
        with self._database.snapshot_lock, self._holder() as self._snapshot_connection:
            try:
                yield self._database.dialect.export_snapshot(self._snapshot_connection)
                self._database.dialect.end_read(self._snapshot_connection)
            finally:
                self._snapshot_connection = None

    @contextmanager
    def _holder(self) -> Iterator[sa.Connection]:
        """The session that holds the table's locks and exports the snapshot, until the last piece is read.

        A session that locks first has a new snapshot for each statement, so it cannot read pieces. One that
        imports a snapshot keeps it throughout. So a holder that is to read takes over from such a first one.
        """
        database, rows = self._database, self.partitioner.rows
        with ExitStack() as holding:
            with ExitStack() as locking:
                holder = locking.enter_context(database.reading(rows))
                if self.connections > 1:
                    snapshot = database.dialect.export_snapshot(holder)
                    holder = holding.enter_context(database.reading(rows, snapshot))
                else:
                    holding.enter_context(locking.pop_all())
            yield holder

    def _ask_all(self, ask: Callable[[Selection], T]) -> list[T]:
        """Run a query over all the rows at once, or piece by piece if the source cancels it as too long."""
        with suppress(Cancelled):
            return [ask(self.partitioner.rows)]
        pieces = self._walk(lambda after, last: functools.partial(ask, self.partitioner.piece(after, last)))
        return [answer for _, answer in pieces]

    def _measure(self, rows: Selection, names: Iterable[str]) -> None:
        self._ask_all(lambda piece: self.read.reader.sized(piece, names))

    def _shared_folder(self) -> Folder:
        shared = self.options.executor and self.options.config.get(*SECTION, "shared_folder")
        if not shared:
            return Folder(str(self.folder / "arriving"))
        # The same name on each run, so that what a killed run left there is removed by the next.
        ours = hashlib.sha256(f"{platform.node()} {self.folder}".encode()).hexdigest()[:16]
        return Folder(f"{str(shared).rstrip('/')}/sql-source-{ours}")


class _PieceSize:
    """The size of the next piece. It shrinks when the source cancels one, and slowly grows back."""

    def __init__(self, size: int, retries: Retries) -> None:
        self.size = self._usual = size
        self._retries, self._successes = retries, 0

    def succeeded(self) -> None:
        self._retries.used, self._successes = 0, self._successes + 1
        if self._successes % _GROW_AFTER == 0:
            self.size = min(self._usual, 2 * self.size)

    def failed(self, error: SourceError) -> None:
        if not isinstance(error, Cancelled):
            self._retries.wait(error)
        elif self.size > 1:
            self.size, self._successes = max(1, self.size // 4), 0
        else:
            self._retries.wait(
                Cancelled(f"{error} Even one row takes too long: index its key, or allow longer statements.")
            )

"""Choose the thread on which each table loads.

Reading a small table is mostly Python's work, and the rest of its load is DuckDB's. So a small table is
read into memory, and finished in a thread while the next is read. A distant source is read on several
threads. The user's code stays on the user's thread, unless they ask for more with `parallelize`.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace

from sql_source.core.change_set import ChangeSet
from sql_source.core.chunk import CHUNK_BYTES, Chunk
from sql_source.pipelines.context import TableLoad
from sql_source.sources.source import ScanOptions, TableSource, WrappedSource

Work = Callable[[TableLoad, TableSource], None]

_MOST_BEHIND = 16  # tables that are read, and not yet finished
# A read that goes past one of these is not a small one.
_MOST_SECONDS, _MOST_ROWS, _MOST_BYTES = 1, 100_000, 2 * CHUNK_BYTES


def schedule(
    loads: Sequence[TableLoad], work: Work, background: ThreadPoolExecutor
) -> Generator[TableLoad, None, None]:
    """Do the work on each load, and yield the loads in order as they finish."""
    threads = max((load.resource.source.max_parallel for load in loads), default=1)
    readers = ThreadPoolExecutor(threads, "sql-source table")
    backlog = _Backlog(work, background if len(loads) > 1 else None)
    begun = deque[_Task]()
    unfinished = set(loads)

    def finished(*, wait_for_all: bool) -> Generator[TableLoad, None, None]:
        while begun and (wait_for_all or begun[0].is_done):
            begun[0].wait()
            unfinished.remove(begun[0].load)
            yield begun.popleft().load

    try:
        for load in loads:
            if load.resource.suite.tables():  # its checks need the tables before it
                yield from finished(wait_for_all=True)
            task = _Task(load, backlog, readers if len(loads) > 1 and _may_run_in_parallel(load) else None)
            begun.append(task)
            # A large table is committed before the next begins, unless that is read beside it.
            yield from finished(wait_for_all=task.ran_here)
        yield from finished(wait_for_all=True)
    finally:
        for load in unfinished:
            load.run.stopping.set()
        for task in begun:
            task.stop_reading()
        readers.shutdown()
        wait([task.rest for task in begun if task.rest and not task.rest.cancel()])
        for load in unfinished:
            load.close(keep_pieces=True)


class _Task:
    """A table's load. It starts on one of the `readers`, or else here, and may end in the background."""

    def __init__(self, load: TableLoad, backlog: _Backlog, readers: ThreadPoolExecutor | None) -> None:
        self.load = load
        self.rest: Future[None] | None = None  # the background's part, known once the table is read
        self._read = readers.submit(self._start, backlog) if readers else None
        if not readers:
            self._start(backlog)

    @property
    def ran_here(self) -> bool:
        """Whether all of it ran on the caller's thread."""
        return not (self._read or self.rest)

    @property
    def is_done(self) -> bool:
        return all(step.done() for step in self._steps())

    def wait(self) -> None:
        """Wait in short spells, since a Ctrl-C that another thread receives does not end a wait."""
        for step in self._steps():
            while not step.done():
                wait([step], timeout=0.2)
            step.result()

    def stop_reading(self) -> None:
        if self._read and not (self._read.cancel() or self._read.done()):
            self.load.resource.source.interrupt()  # or it would wait for its server until a time-out

    def _start(self, backlog: _Backlog) -> None:
        self.rest = backlog.start(self.load)

    def _steps(self) -> Iterator[Future[None]]:
        """One at a time, since the first sets the second."""
        if self._read:
            yield self._read
        if self.rest:
            yield self.rest


class _Backlog:
    """The small tables that are read, and wait for a background thread."""

    def __init__(self, work: Work, background: ThreadPoolExecutor | None) -> None:
        self._work, self._background = work, background
        self._room = threading.Semaphore(_MOST_BEHIND)

    def start(self, load: TableLoad) -> Future[None] | None:
        """Hand a small table to the background once it is read. Load any other here and now."""
        source = load.resource.source
        with ExitStack() as reading:
            if self._background and _may_finish_in_background(load):
                source = _Prefetched(load, reading)
                if source.is_complete:
                    self._room.acquire()
                    rest = self._background.submit(self._work, load, source)
                    rest.add_done_callback(lambda _: self._room.release())
                    return rest
            self._work(load, source)
        return None


def _may_run_in_parallel(load: TableLoad) -> bool:
    """Not if its checks need other tables first, or an executor's workers use the connections."""
    resource, source = load.resource, load.resource.source
    if load.run.options.executor or resource.suite.tables() or source.max_parallel == 1:
        return False
    has_user_code = resource.hints.steps or resource.hooks
    return resource.hints.parallel or (not has_user_code and source.gains_from_threads())


def _may_finish_in_background(load: TableLoad) -> bool:
    resource = load.resource
    return resource.source.serves_any_thread and not (resource.hooks or resource.suite.tables())


class _Prefetched(WrappedSource):
    """A source whose first chunks, or its first error, are in memory already."""

    def __init__(self, load: TableLoad, reading: ExitStack) -> None:
        super().__init__(load.resource.source)
        self.is_complete = False
        self._changes: ChangeSet | None = None
        self._chunks: deque[Chunk] = deque()
        self._error: Exception | None = None
        load.begin()
        try:
            self._changes = self.inner.changes(load.scan_options)
            self._read(reading.enter_context(closing(self._changes.chunks)))
        except Exception as error:  # it is raised where the load would have met it
            self._error = error

    def changes(self, options: ScanOptions) -> ChangeSet:
        if self.is_complete and self._changes:  # a second attempt gets the same chunks, on whichever thread
            return replace(self._changes, chunks=(chunk for chunk in self._chunks))
        changes, error, self._changes, self._error = self._changes, self._error, None, None
        if changes:
            return replace(changes, chunks=self._resumed(changes.chunks, error))
        if error:
            raise error
        return self.inner.changes(options)

    def _read(self, chunks: Generator[Chunk, None, None]) -> None:
        deadline, rows, size = time.monotonic() + _MOST_SECONDS, 0, 0
        for chunk in chunks:
            self._chunks.append(chunk)
            rows, size = rows + chunk.rows_read, size + chunk.data.nbytes
            if rows > _MOST_ROWS or size > _MOST_BYTES or time.monotonic() > deadline:
                return
        self.is_complete = True

    def _resumed(
        self, rest: Generator[Chunk, None, None], error: Exception | None
    ) -> Generator[Chunk, None, None]:
        with closing(rest):
            while self._chunks:
                yield self._chunks.popleft()
            if error:
                raise error
            yield from rest

"""Prepare a run's tables in order, with as much of the work side by side as is safe.

Reading a small table is mostly Python's work, and judging it DuckDB's. So one is judged in a thread while the
next is read. The source is still read a table at a time, and the user's code stays on the user's thread,
unless they ask for more with `parallelize`.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

from sql_source.flow.resource import Resource
from sql_source.flow.running.context import Context
from sql_source.flow.running.table_load import TableLoad

# Prepares a table, and pauses after each read and before each further one. It yields the finished load last.
Steps = Generator[TableLoad, None, None]

_MOST_BEHIND = 16
_MOST_SECONDS = 1  # a read that took longer is worth committing before the next begins
_MOST_ROWS = 100_000  # judging more would leave too little of DuckDB's memory to the next read


def prepared(
    context: Context,
    tables: Mapping[str, Resource],
    steps_of: Callable[[str, Resource], Steps],
    judge: ThreadPoolExecutor,
) -> Generator[TableLoad, None, None]:
    ahead = {name: resource for name, resource in tables.items() if _may_run_ahead(context, resource)}
    readers = ThreadPoolExecutor(
        max((r.feed.max_parallel for r in ahead.values()), default=1), "sql-source table"
    )
    early = {name: _Begun(steps_of(name, resource)).in_full(readers) for name, resource in ahead.items()}
    begun: deque[_Begun] = deque()

    def finished(*, leave: int) -> Generator[TableLoad, None, None]:
        while len(begun) > leave or (begun and begun[0].is_due):
            load = begun[0].finish()
            begun.popleft()
            yield load

    try:
        for name, resource in tables.items():
            if resource.suite.tables():  # its checks need the tables before it
                yield from finished(leave=0)
            begun.append(table := early.pop(name, None) or _Begun(steps_of(name, resource)))
            is_behind = name not in ahead and len(tables) > 1 and table.read_and_hand_to(judge)
            yield from finished(leave=_MOST_BEHIND if is_behind else 0)
        yield from finished(leave=0)
    finally:
        if begun or early:
            context.stopping.set()
        with ExitStack() as cleanup:
            for table in (*begun, *early.values()):
                cleanup.enter_context(closing(table))
            readers.shutdown(cancel_futures=True)


class _Begun:
    """A table whose steps are under way."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._load: TableLoad | None = None
        self._elsewhere: Future[object] | None = None

    @property
    def is_due(self) -> bool:
        return self._elsewhere is None or self._elsewhere.done()

    def in_full(self, pool: ThreadPoolExecutor) -> _Begun:
        self._elsewhere = pool.submit(self._take_all)
        return self

    def read_and_hand_to(self, judge: ThreadPoolExecutor) -> bool:
        """False if the table must be judged here."""
        started = time.monotonic()
        self._take_one()
        is_quick = time.monotonic() - started < _MOST_SECONDS
        if is_quick and self._load and _may_be_judged_aside(self._load):
            self._elsewhere = judge.submit(self._take_one)
        return bool(self._elsewhere)

    def finish(self) -> TableLoad:
        if self._elsewhere:
            self._elsewhere.result()
        self._take_all()
        assert self._load
        return self._load

    def close(self) -> None:
        if self._elsewhere and not self._elsewhere.cancel():
            wait([self._elsewhere])
        self._steps.close()
        if self._load:
            self._load.close(keep_pieces=True)

    def _take_one(self) -> bool:
        load = next(self._steps, None)
        self._load = load or self._load
        return bool(load)

    def _take_all(self) -> None:
        while self._take_one():
            pass


def _may_run_ahead(context: Context, resource: Resource) -> bool:
    """Not if its checks need other tables first, or an executor's workers use the connections."""
    is_free = not (context.options.executor or resource.suite.tables())
    return resource.hints.parallel and resource.feed.max_parallel > 1 and is_free


def _may_be_judged_aside(load: TableLoad) -> bool:
    resource = load.resource
    is_free = resource.feed.serves_any_thread and not (resource.hooks or resource.suite.tables())
    return is_free and load.info.rows_read <= _MOST_ROWS

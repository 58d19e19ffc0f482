"""One run over some tables: prepare each, publish them, and report what failed."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Literal

from sql_source.core import errors
from sql_source.core.duck import quote
from sql_source.core.errors import DestinationError, SourceError, SqlSourceError, unknown
from sql_source.flow.resource import Resource
from sql_source.flow.running import commits, overlap
from sql_source.flow.running.context import Context
from sql_source.flow.running.table_load import TableLoad
from sql_source.flow.running.table_names import in_load_order, table_names
from sql_source.load import state
from sql_source.load.state import TableState
from sql_source.load.store import Conflict

# Reads a table. Returns the rest of the work, if some is left that needs no further read.
Begin = Callable[[TableLoad], Callable[[], None] | None]

# A commit costs more than a small table does, so small tables share one.
_BATCH_SECONDS = 2
_BATCH_ROWS = 100_000
_BATCH_TABLES = 50
_CONFLICT_TRIES = 3
# A broken source or destination says more about what to do next than a failed check does.
_WORST_FIRST = (DestinationError, SourceError, errors.ConfigError, errors.CheckFailed, SqlSourceError)


class Run:
    def __init__(self, context: Context, begin: Begin = TableLoad.begin) -> None:
        self.context, self.store, self.info = context, context.store, context.info
        self.store.memory.start()
        self.errors: dict[str, SqlSourceError] = {}
        self.states = state.read(self.store, self.info.pipeline_name)
        self._begin_table, self._options = begin, context.options
        self._waiting: dict[str, TableLoad] = {}
        context.other_table = self._other_table

    def load(self, resources: Sequence[Resource]) -> None:
        tables = in_load_order(table_names(resources, self.states, self.context.spell), self.context.spell)
        self.info.tables_in_run = len(tables)
        with ExitStack() as cleanup:
            for resource in tables.values():
                resource.feed.announce()
                cleanup.callback(resource.feed.close)
            cleanup.callback(self._abandon_waiting)
            aside = cleanup.enter_context(ThreadPoolExecutor(1, "sql-source judge"))
            loads = cleanup.enter_context(closing(overlap.prepared(self.context, tables, self._steps, aside)))
            since, rows = time.monotonic(), 0
            for load in loads:
                self._wait(load)
                rows += load.info.rows_read
                is_due = rows > _BATCH_ROWS or time.monotonic() - since > _BATCH_SECONDS
                is_due |= len(self._waiting) >= _BATCH_TABLES
                if is_due and not (self._options.atomic or self._options.dry_run):
                    self._publish(aside)
                    since, rows = time.monotonic(), 0
            self._publish(aside)

    def drop(self, tables: Sequence[str]) -> None:
        """Drop tables, with their quarantine and state."""
        if tables:
            commits.drop(self.context, {name: self.states[name].version for name in tables})

    def raise_errors(self) -> None:
        for kind in _WORST_FIRST:
            if any(isinstance(error, kind) for error in self.errors.values()):
                raise kind("\n".join(f"{table}: {error}" for table, error in self.errors.items()))

    def _steps(self, name: str, resource: Resource) -> overlap.Steps:
        started, saved = time.monotonic(), self.states.get(name, TableState())
        load = TableLoad(self.context, resource, name, saved)
        self.context.progress.advance(name, 0)
        try:
            for is_retry, attempt in enumerate(commits.attempts(self.context)):
                if is_retry:
                    yield load
                with attempt, ExitStack() as on_failure:
                    load = TableLoad(self.context, resource, name, saved)
                    on_failure.callback(load.close, keep_pieces=True)
                    if rest := self._begin_table(load):
                        yield load
                        rest()
                    on_failure.pop_all()
            load.info.status = "checked" if self._options.dry_run else "loaded"
        except SqlSourceError as error:
            self._fail(load, error)
        load.info.seconds = time.monotonic() - started
        yield load

    def _wait(self, load: TableLoad) -> None:
        self._waiting[load.name], self.info.tables[load.name] = load, load.info

    def _publish(self, aside: ThreadPoolExecutor) -> None:
        if self._waiting and not self._options.dry_run:
            self._commit(list(self._waiting))
        for name, load in self._waiting.items():
            # Pieces are worth keeping only if the rows in them are not at fault.
            aside.submit(
                load.close, keep_pieces=isinstance(self.errors.get(name), SourceError | DestinationError)
            )
            self.context.progress.finish(load.info)
        self._waiting = {}

    def _commit(self, tables: list[str], tries: int = _CONFLICT_TRIES) -> None:
        if self._options.atomic and self.errors:
            self._hold_back()
        loads = [self._waiting[name] for name in tables]
        good = [load for load in loads if load.info.status == "loaded"]
        # A check may have failed only because it saw a part of another run's work.
        doubted = [load for load in loads if isinstance(self.errors.get(load.name), errors.CheckFailed)]
        doubted = doubted if tries and not self._options.atomic else []
        try:
            commits.publish(self.context, loads, doubted)
            self.states |= {load.name: load.next_state for load in good}
        except DestinationError as error:
            if isinstance(error, Conflict) and tries:
                self._read_again([load for load in loads if load in good or load in doubted])
                self._commit(tables, tries - 1)
            elif len(good) > 1 and not self._options.atomic:
                for name in tables:  # find the table at fault, and let the others through
                    self._commit([name], tries)
            else:
                for load in good:
                    self._fail(load, error)
                with suppress(DestinationError):
                    commits.publish(self.context, loads)  # the record of the failure

    def _read_again(self, loads: list[TableLoad]) -> None:
        """Those whose state another run has moved."""
        self.states = state.read(self.store, self.info.pipeline_name)
        for load in loads:
            if self.states.get(load.name, TableState()).version != load.state.version:
                load.close()
                self.errors.pop(load.name, None)
                *_, again = self._steps(load.name, load.resource)
                self._wait(again)

    def _other_table(self, name: str, read: Collection[str] | None) -> str:
        for spelled in (name, self.context.spell(name)):
            if (load := self._waiting.get(spelled)) and load.change and spelled not in self.errors:
                return load.change.standing(read)
            if table := self.store.tables().get(spelled.lower()):
                closed = self.states.get(table.name, TableState()).validity[1:]
                rows = (
                    self.store.relation(table.name)
                    if read is None
                    else self.store.projection(table.name, {*read, *closed})
                )
                return f"(FROM {rows} WHERE {quote(*closed)} IS NULL)" if closed else rows
        raise unknown("table", name, [table.name for table in self.store.tables().values()], "the dataset")

    def _fail(self, load: TableLoad, error: SqlSourceError) -> None:
        self.errors[load.name], load.info.error = error, str(error)
        _withdraw(load, "failed")

    def _hold_back(self) -> None:
        for name, load in self._waiting.items():
            _withdraw(load, "failed" if name in self.errors else "skipped")

    def _abandon_waiting(self) -> None:
        self._hold_back()
        for load in self._waiting.values():
            load.close(keep_pieces=True)


def _withdraw(load: TableLoad, status: Literal["failed", "skipped"]) -> None:
    info = load.info
    info.status, info.mark = status, load.state.mark
    info.rows_loaded = info.rows_quarantined = info.rows_deleted = info.unfit_values = 0

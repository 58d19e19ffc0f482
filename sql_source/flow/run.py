"""One run over some tables: prepare each, commit them, and report what failed."""

from __future__ import annotations

import datetime as dt
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Literal, TypeVar

import duckdb

from sql_source.core.duck import quote
from sql_source.core.errors import (
    CheckFailed,
    ConfigError,
    DestinationError,
    SourceError,
    SqlSourceError,
    unknown,
)
from sql_source.core.schema import TableSchema
from sql_source.flow.resource import Resource
from sql_source.flow.table_load import Context, TableLoad
from sql_source.flow.table_names import in_load_order, table_names
from sql_source.load import journal, quarantine, state
from sql_source.load.state import TableState
from sql_source.load.store import Conflict, Guard, Write

T = TypeVar("T")

# A commit costs more than a small table does, so small tables share one.
_BATCH_SECONDS = 2
_BATCH_ROWS = 100_000
_CONFLICT_TRIES = 3


class Run:
    def __init__(
        self,
        context: Context,
        prepare: Callable[[TableLoad], None] = TableLoad.prepare,
        *,
        atomic: bool = False,
        dry_run: bool = False,
    ) -> None:
        self.context, self.store, self.info = context, context.store, context.info
        self.errors: dict[str, SqlSourceError] = {}
        self.states = state.read(self.store, self.info.pipeline_name)
        self._prepare_table, self._atomic, self._dry_run = prepare, atomic, dry_run
        self._waiting: list[TableLoad] = []
        self._last_commit = time.monotonic()
        context.other_table = self._other_table

    def load(self, resources: Sequence[Resource]) -> None:
        tables = in_load_order(table_names(resources, self.states, self.context.spell), self.context.spell)
        with ExitStack() as cleanup:
            for resource in tables.values():
                resource.feed.announce()
                cleanup.callback(resource.feed.close)
            cleanup.callback(self._discard_waiting)
            for load in cleanup.enter_context(closing(self._prepared(tables))):
                self.info.tables[load.name] = load.info
                self._waiting.append(load)
                is_due = time.monotonic() - self._last_commit > _BATCH_SECONDS
                is_full = sum(waiting.info.rows_read for waiting in self._waiting) > _BATCH_ROWS
                if (is_due or is_full) and not (self._atomic or self._dry_run):
                    self._publish()
            self._publish()

    def raise_errors(self) -> None:
        if not self.errors:
            return
        # A broken source or destination says more about what to do next than a failed check does.
        kinds = (DestinationError, SourceError, ConfigError, CheckFailed, SqlSourceError)
        kind = next(kind for kind in kinds if any(isinstance(error, kind) for error in self.errors.values()))
        raise kind("\n".join(f"{table}: {error}" for table, error in self.errors.items()))

    def _prepared(self, tables: dict[str, Resource]) -> Generator[TableLoad, None, None]:
        """The tables in order. Those that the user let run in parallel are begun ahead, in threads."""
        ahead = {
            name: r
            for name, r in tables.items()
            if r.hints.parallel and r.feed.max_parallel > 1 and not r.suite.tables()
            if not self.context.executor  # its workers use the connections already
        }
        pool = ThreadPoolExecutor(
            max((r.feed.max_parallel for r in ahead.values()), default=1), "sql-source table"
        )
        futures: dict[str, Future[TableLoad]] = {
            name: pool.submit(self._prepare, name, r) for name, r in ahead.items()
        }
        try:
            for name, resource in tables.items():
                yield futures.pop(name).result() if name in futures else self._prepare(name, resource)
        finally:
            if futures:
                self.context.stopping.set()
            pool.shutdown(cancel_futures=True)
            for future in futures.values():
                if not (future.cancelled() or future.exception()):
                    future.result().close(keep_pieces=True)

    def _prepare(self, name: str, resource: Resource) -> TableLoad:
        def attempt() -> None:
            nonlocal load
            load.close(keep_pieces=True)
            load = TableLoad(self.context, resource, name, load.state)
            self._prepare_table(load)

        load = TableLoad(self.context, resource, name, self.states.get(name, TableState()))
        self.context.progress.advance(name, 0)
        try:
            self._guarded(attempt)
            load.info.status = "checked" if self._dry_run else "loaded"
        except SqlSourceError as error:
            self._fail(load, error)
            load.close(keep_pieces=not isinstance(error, CheckFailed))
        except BaseException:
            load.close(keep_pieces=True)
            raise
        return load

    def _guarded(self, work: Callable[[], T]) -> T:
        """Do work in the destination, with more memory if it proves to need it."""
        while True:
            try:
                return work()
            except (duckdb.Error, OSError) as error:
                if "Out of Memory" in str(error) and self.store.allow_more_memory():
                    continue
                reason = str(error).splitlines()[0].rstrip(".")
                remedy = (
                    " Free some disk space, and run again."
                    if "space" in reason or "too large" in reason
                    else ""
                )
                raise DestinationError(
                    f"Could not write to {self.store.location}: {reason}.{remedy}"
                ) from None

    def _fail(self, load: TableLoad, error: SqlSourceError) -> None:
        self.errors[load.name] = error
        load.info.error = str(error)
        _withdraw(load, "failed")

    def _publish(self) -> None:
        if self._waiting and not self._dry_run:
            self._commit_or_fail(self._waiting)
        for load in self._waiting:
            load.close(keep_pieces=load.info.status in ("failed", "skipped"))
            self.context.progress.finish(load.info)
        self._waiting, self._last_commit = [], time.monotonic()

    def _commit_or_fail(self, loads: list[TableLoad], tries: int = _CONFLICT_TRIES) -> None:
        if self._atomic and self.errors:
            for load in loads:
                _withdraw(load, "failed" if load.name in self.errors else "skipped")
        try:
            self._guarded(lambda: self._commit(loads))
        except DestinationError as error:
            good = [load for load in loads if load.info.status == "loaded"]
            if isinstance(error, Conflict) and tries:
                self._read_again(loads)
                self._commit_or_fail(loads, tries - 1)
            elif len(good) > 1 and not self._atomic:  # find the table at fault, and let the others through
                for load in list(loads):
                    self._commit_or_fail([load], tries)
            else:
                for load in good:
                    self._fail(load, error)
                with suppress(DestinationError):
                    self._guarded(lambda: self._commit(loads))  # the record of the failure

    def _read_again(self, loads: list[TableLoad]) -> None:
        self.states = state.read(self.store, self.info.pipeline_name)
        for place, load in enumerate(loads):
            if (
                load.info.status == "loaded"
                and self.states.get(load.name, TableState()).version != load.state.version
            ):
                load.close()
                self._waiting[self._waiting.index(load)] = loads[place] = self._prepare(
                    load.name, load.resource
                )
                self.info.tables[load.name] = loads[place].info

    def _commit(self, loads: list[TableLoad]) -> None:
        good = [load for load in loads if load.info.status == "loaded"]
        pipeline, present = self.info.pipeline_name, self.store.tables()
        writes: list[Write] = []
        if replaced := [load.name for load in good if load.replaces]:
            # Whatever any pipeline knew of the old rows no longer holds.
            writes += [
                state.forget(table, replaced)
                for table in (state.TABLE, journal.UNFIT)
                if table.name in present
            ]
        writes += [write for load in good for write in load.writes]
        states = {load.name: load.next_state for load in good}
        if states:
            writes.append(state.write(pipeline, states, dt.datetime.now(dt.timezone.utc)))
        writes += journal.record(self.info, [load.info for load in loads])
        self.store.commit(writes, Guard(pipeline, {load.name: load.state.version for load in good}))
        self.states |= states

    def _other_table(self, name: str) -> str:
        for spelled in (name, self.context.spell(name)):
            for load in self._waiting:
                if load.name == spelled and load.standing and load.name not in self.errors:
                    return load.standing()
            if table := self.store.tables().get(spelled.lower()):
                rows, validity = (
                    self.store.relation(table.name),
                    self.states.get(table.name, TableState()).validity,
                )
                return f"(FROM {rows} WHERE {quote(validity[1])} IS NULL)" if validity else rows
        raise unknown("table", name, [table.name for table in self.store.tables().values()], "the dataset")

    def _discard_waiting(self) -> None:
        for load in self._waiting:
            load.close(keep_pieces=True)
            _withdraw(load, "failed" if load.name in self.errors else "skipped")

    def drop(self, tables: Sequence[str]) -> None:
        """Drop tables, with their quarantine and state."""
        present = self.store.tables()
        names = [name + suffix for name in tables for suffix in ("", quarantine.SUFFIX)]
        writes = [Write(TableSchema(name, ())) for name in names if name.lower() in present]
        writes += [
            state.forget(table, tables) for table in (state.TABLE, journal.UNFIT) if table.name in present
        ]
        versions = {name: self.states.get(name, TableState()).version for name in tables}
        if tables:
            self._guarded(lambda: self.store.commit(writes, Guard(self.info.pipeline_name, versions)))


def _withdraw(load: TableLoad, status: Literal["failed", "skipped"]) -> None:
    info = load.info
    info.status, info.mark = status, load.state.mark
    info.rows_loaded = info.rows_quarantined = info.rows_deleted = info.unfit_values = 0

"""One run over some tables. It wraps `load_table` in scheduling, retries and shared commits."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from sql_source.core import naming
from sql_source.core.change_set import Origin, Position
from sql_source.core.duck import quote
from sql_source.core.errors import (
    CheckFailed,
    ConfigError,
    DestinationError,
    SourceError,
    SqlSourceError,
    unknown,
)
from sql_source.destinations import dlt_tables, state
from sql_source.destinations.dlt_tables import DltTable
from sql_source.destinations.state import TableState
from sql_source.pipelines import committer, guards, take_over
from sql_source.pipelines.committer import Committer
from sql_source.pipelines.context import RunContext, TableLoad
from sql_source.pipelines.retries import retrying
from sql_source.pipelines.scheduler import schedule
from sql_source.pipelines.table_load import Commit, forgets_old_values, load_table
from sql_source.pipelines.table_names import in_load_order, table_names
from sql_source.sources.resource import Resource
from sql_source.sources.source import TableSource
from sql_source.sources.sql.log.subscriber import Subscriber, identity_of
from sql_source.workspace import sets

# It sees a table's commit while the stage still stands, in a dry run too.
Observer = Callable[[TableLoad, Commit], None]

# A broken source or destination says more about what to do next than a failed check does.
_WORST_FIRST = (DestinationError, SourceError, ConfigError, CheckFailed, SqlSourceError)


class Run:
    def __init__(self, context: RunContext) -> None:
        self.context, self.store, self.info = context, context.store, context.info
        self.store.memory.start()
        self.errors: dict[str, SqlSourceError] = {}  # by table
        self._forgetting: set[str] = set()
        self._lost_masks: list[Origin] = []
        self._read_states()
        context.has_loaded_before = bool(self.states)
        self.loads: dict[str, Resource] = {}  # all that it was asked for, reached or not
        self._committer = Committer(context, self._reload)
        self._observe: Observer = lambda load, commit: None
        context.other_table, context.states_of = self._other_table, self._states_of
        context.subscriber = self._subscriber = Subscriber(
            identity_of(self.info.pipeline_name, self.info.dataset_name, self.store.location),
            {name: saved.position for name, saved in self.states.items()},
            self.store,
            may_write=context.options.is_extract or not context.options.dry_run,
        )

    def tables(self, resources: Sequence[Resource]) -> dict[str, Resource]:
        """The resources by their tables' names in the destination."""
        spell, existing = self.context.naming, self.store.tables()
        if dlt_tables.SCHEMAS in existing:
            spell = naming.keeping_dlt_names(spell, existing)
        return table_names(resources, self.states, spell)

    def load(self, tables: Mapping[str, Resource], observe: Observer | None = None) -> None:
        """Load each table. One that fails is noted in `errors`, and the others go on."""
        self._observe, self.loads = observe or self._observe, dict(tables)
        self.context.on_start(tables)
        loads = [self._new_load(*table) for table in in_load_order(tables, self.context.naming).items()]
        self.info.tables_in_run = len(loads)
        if not self.context.has_loaded_before and any(load.dlt_table for load in loads):
            # After a refusal, dlt must be able to go on with every table.
            self.context.options = replace(self.context.options, atomic=True)
        if self.context.has_loaded_before and tables.keys() - self.states.keys():
            self._lost_masks = guards.lost_masks(tables)
        closings: list[Future[None]] = []
        with self._subscriber.loading(tables), ExitStack() as cleanup:
            for load in loads:
                load.resource.source.announce()
                cleanup.callback(load.resource.source.close)
            cleanup.callback(self._abandon_batch)
            background = cleanup.enter_context(ThreadPoolExecutor(2, "sql-source background"))
            for load in cleanup.enter_context(closing(schedule(loads, self._load_table, background))):
                self._committer.batch[load.name], self.info.tables[load.name] = load, load.info
                if self._committer.is_due:
                    closings += self._flush(background)
            closings += self._flush(background)
        for future in closings:
            future.result()

    def drop(self, tables: Sequence[str], *, with_archives: bool) -> list[str]:
        """Drop tables, with their quarantine and state. Returns those that stay for another pipeline."""
        shared = [name for name in tables if name.lower() in self._sharers]
        if tables:
            committer.drop(
                self.context, {name: self.states[name].version for name in tables}, shared, with_archives
            )
            self._read_states()
        for name in tables:
            self._subscriber.note(name, Position())
        return shared

    def release_logs(self) -> None:
        """Let the sources discard what is committed of their logs. It comes last, as tables share a log."""
        failed = [name for name, table in self.info.tables.items() if table.status in ("failed", "skipped")]
        self._subscriber.release(failed, self.context.config)

    def purge(self, tables: Sequence[str]) -> list[str]:
        """Drop these tables' archives of deleted rows. Returns the tables that had one."""
        purged = committer.purge(self.context, {name: self.states[name] for name in tables})
        self._read_states()
        return purged

    def departed(self) -> list[str]:
        """The loaded tables that this run was not asked for, and that have left its sources."""
        others: dict[tuple[str, ...], dict[str, str]] = {}  # by address and schema, and by the source's name
        for name, saved in self.committed.items():
            if name not in self.loads and saved.condition.is_catalogued:
                others.setdefault(saved.origin[:2], {})[saved.origin.table] = name
        sources = [each.source for each in self.loads.values() if each.source.is_catalogued]
        # A schema that has lost all its tables has no source of its own, so another of its database is asked.
        asked = {source.origin[:length]: source for source in sources for length in (1, 2)}
        gone = []
        for place, tables in others.items():
            if source := asked.get(place) or asked.get(place[:1]):
                with suppress(SourceError), closing(source):
                    gone += [tables[table] for table in source.departed(tables, place[1])]
        return gone

    def tables_to_forget(self) -> list[str]:
        """The tables whose old values must leave the kept results, by their names here and in the source."""
        loaded = [
            name
            for name in self._forgetting
            if name in self.info.tables and self.info.tables[name].status == "loaded"
        ]
        return [*loaded, *(self.states[name].origin.table for name in loaded if name in self.states)]

    def raise_errors(self) -> None:
        for kind in _WORST_FIRST:
            if any(isinstance(error, kind) for error in self.errors.values()):
                raise kind("\n".join(f"{table}: {error}" for table, error in self.errors.items()))

    def _load_table(self, load: TableLoad, source: TableSource) -> None:
        def commit(ready: Commit) -> None:
            self._observe(load, ready)
            self._committer.submit(ready)
            if forgets_old_values(load, ready.diff):
                self._forgetting.add(load.name)
            self.states[load.name] = load.next_state = ready.state
            load.info.mark = ready.state.position.mark

        def attempt() -> None:
            if self.context.stopping.is_set():
                raise SourceError("The run was stopped.")
            load.restart()
            guards.refuse_renamed(load, self._lost_masks)
            load_table(load, source, commit)

        load.begin()
        try:
            retrying(self.context, attempt)
            load.info.status = "checked" if self.context.options.dry_run else "loaded"
        except SqlSourceError as error:
            load.fail(error)
            load.close(keep_pieces=True)
        load.info.seconds = time.monotonic() - load.started

    def _flush(self, background: ThreadPoolExecutor) -> list[Future[None]]:
        """Commit the batch. Its stages are dropped in the background."""
        closings = []
        for load in self._committer.flush():
            self.info.tables[load.name] = load.info
            self.committed |= {load.name: load.next_state} if load.info.status == "loaded" else {}
            self.errors |= {load.name: load.error} if load.error else {}
            self.context.progress.finish(load.info)
            if load.info.status == "loaded":
                self._subscriber.note(load.name, load.next_state.position)
            elif load.info.status == "checked":
                self._subscriber.note_pending(load.next_state.position)
            # Pieces are worth keeping only if the rows in them are not at fault.
            keep_pieces = isinstance(load.error, SourceError | DestinationError)
            closings.append(background.submit(load.close, keep_pieces=keep_pieces))
        return closings

    def _abandon_batch(self) -> None:
        for load in self._committer.batch.values():
            load.withdraw()
            load.close(keep_pieces=True)

    def _reload(self, loads: Sequence[TableLoad]) -> list[TableLoad]:
        """Load again the tables that another run committed while this one was reading."""
        self._read_states()
        again = []
        for load in loads:
            is_claimed = load.name.lower() in self._sharers and not load.sharers
            if is_claimed or self.committed.get(load.name, TableState()).version != load.saved.version:
                load.close()
                self._committer.pending.pop(load.name, None)
                again.append(self._new_load(load.name, load.resource))
        self.states |= {name: commit.state for name, commit in list(self._committer.pending.items())}
        for load in again:
            self._load_table(load, load.resource.source)
        return again

    def _read_states(self) -> None:
        others = state.read_all(self.store)
        self.committed = others.pop(self.info.pipeline_name, {})
        self.states = dict(self.committed)  # with those that wait for their commit
        self._sharers: dict[str, dict[str, TableState]] = {}  # by table in lower case, and by pipeline
        for pipeline, states in others.items():
            for table, saved in states.items():
                self._sharers.setdefault(table.lower(), {})[pipeline] = saved

    def _new_load(self, name: str, resource: Resource) -> TableLoad:
        saved, sharers = self.states.get(name, TableState()), self._sharers.get(name.lower(), {})
        # dlt's record of a table that one of our pipelines has created anew is out of date.
        may_be_dlts = not saved.version and all(other.adoption for other in sharers.values())
        if dlt_table := self._dlt_tables.get(name.lower()) if may_be_dlts else None:
            saved = take_over.first_state(dlt_table)
        resource = take_over.with_disposition(resource, saved)
        return TableLoad(self.context, name, resource, saved, sharers, dlt_table)

    @functools.cached_property
    def _dlt_tables(self) -> dict[str, DltTable]:
        return dlt_tables.read(self.store)

    def _states_of(self, name: str) -> list[TableState]:
        spellings = sorted({name.lower(), self.context.naming(name).lower()})
        ours = [saved for table, saved in list(self.states.items()) if table.lower() in spellings]
        return ours + [saved for table in spellings for saved in self._sharers.get(table, {}).values()]

    def _other_table(self, name: str, read: Collection[str] | None) -> str:
        """The rows of a table that a check refers to, as they will be once this run has committed."""
        pending = {table.lower(): commit for table, commit in list(self._committer.pending.items())}
        for spelling in (name.lower(), self.context.naming(name).lower()):
            if commit := pending.get(spelling):
                return commit.diff.after_commit(read)
            if table := self.store.tables().get(spelling):
                saved = self.states.get(table.name, TableState())
                closed = saved.validity[1:]
                rows = (
                    self.store.relation(table.name)
                    if read is None
                    else self.store.projection(table.name, {*read, *closed})
                )
                rows = sets.only(rows, [name for name in table.names if name not in saved.load_columns])
                return f"(FROM {rows} WHERE {quote(*closed)} IS NULL)" if closed else rows
        raise unknown("table", name, [table.name for table in self.store.tables().values()], "the dataset")

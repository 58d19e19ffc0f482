"""What the tables of one run share, and what each table's load is given."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sql_source.core import duck, naming
from sql_source.core.audit import DELETE_HOLDS
from sql_source.core.change_set import Position
from sql_source.core.chunk import Chunk, Role
from sql_source.core.condition import ScriptId
from sql_source.core.config import Config
from sql_source.core.duck import quote
from sql_source.core.errors import SourceError, SqlSourceError
from sql_source.core.info import LoadInfo, TableInfo
from sql_source.core.schema import TableSchema
from sql_source.destinations.dlt_tables import DltTable
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Store
from sql_source.pipelines import routine
from sql_source.report.progress import Progress
from sql_source.sources.column_names import ColumnNames
from sql_source.sources.resource import Resource
from sql_source.sources.source import LoadedRows, ScanOptions, WorkerChecks
from sql_source.sources.sql import checkpoint
from sql_source.sources.sql.log.subscriber import Subscriber
from sql_source.staging import quarantine


@dataclass(frozen=True)
class RunOptions:
    atomic: bool = False
    dry_run: bool = False
    refresh: bool = False
    source_moved: bool = False
    executor: Executor | None = None
    is_extract: bool = False  # a dry run whose rows are kept, to be loaded later


@dataclass
class RunContext:
    store: Store
    config: Config
    options: RunOptions
    info: LoadInfo
    progress: Progress
    naming: naming.Convention
    folder: Path  # the pipeline's own, on this machine
    # Given a table's name, and the columns to be read if not all, it returns the rows as they will stand.
    other_table: Callable[[str, Collection[str] | None], str] = lambda name, read: name
    # Given a table's name, it returns the latest state of each pipeline that loads it.
    states_of: Callable[[str], list[TableState]] = lambda name: []
    on_start: Callable[[Mapping[str, Resource]], None] = lambda tables: None
    has_loaded_before: bool = False  # some table of this pipeline
    adds_load_columns: bool = False
    subscriber: Subscriber | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    @functools.cached_property
    def script(self) -> ScriptId | None:
        return routine.this_script(self.config)


class TableLoad:
    """One table in one run. Close it once it is committed, or has failed."""

    def __init__(
        self,
        run: RunContext,
        name: str,
        resource: Resource,
        saved: TableState,
        sharers: Mapping[str, TableState],
        dlt_table: DltTable | None = None,
    ) -> None:
        self.run, self.name, self.resource = run, name, resource
        self.saved = self.next_state = saved
        # What the load goes by. A refresh forgets all that was known of the rows.
        forgotten = TableState(saved.version, is_ours=saved.is_ours, adoption=saved.adoption)
        self.state = forgotten if run.options.refresh else saved
        self.dlt_table = dlt_table  # if this load takes the table over
        self.sharers = sharers  # the states of other pipelines that load this table, by pipeline
        self.info = TableInfo(name)
        self.error: SqlSourceError | None = None
        self.cleanup = ExitStack()  # holds the stages
        self.started = 0.0

    @property
    def existing(self) -> TableSchema | None:
        return self.run.store.tables().get(self.name.lower())

    @functools.cached_property
    def is_empty(self) -> bool:
        """Whether the table has no rows before this load."""
        if not self.existing:
            return True
        with self.run.store.cursor() as db:
            return self.run.store.is_empty(db, self.name)

    @property
    def naming(self) -> naming.Convention:
        """The convention for its columns."""
        existing = self.existing.names if self.existing and self.state.adoption else None
        return naming.keeping_dlt_names(self.run.naming, existing) if existing else self.run.naming

    @property
    def load_columns(self) -> set[str]:
        """Those that the table has. Every run fills them, whichever pipeline or command it belongs to."""
        return {name for state in (self.saved, *self.sharers.values()) for name in state.load_columns}

    @functools.cached_property
    def scan_options(self) -> ScanOptions:
        run, state, position = self.run, self.state, self._start_position()
        # Workers can run the row checks only on a whole table, since other rows are compared first.
        checks = WorkerChecks(self.resource.suite, ColumnNames(run.naming, state.names))
        return ScanOptions(
            self.resource.hints,
            run.config,
            position,
            discarded=self.saved.position,
            resource_name=self.resource.name,
            merged_on=state.in_source_names(state.merged_on),
            loaded=self._loaded_rows() if self.existing and not run.options.refresh else None,
            loaded_until=self._loaded_until() if state.adoption and position.mark is None else None,
            folder=self._pieces,
            subscriber=run.subscriber,
            executor=run.options.executor,
            worker_checks=None if position.data else checks,
        )

    def begin(self) -> None:
        """Start its clock and its line of progress, unless it has begun already."""
        self.started = self.started or time.monotonic()
        self.run.progress.advance(self.name, 0)

    def note_chunk(self, chunk: Chunk) -> None:
        if self.run.stopping.is_set():
            raise SourceError("The run was stopped.")
        if chunk.role is Role.UPSERT:
            self.info.rows_read += chunk.rows_read
            self.info.rows_filtered += chunk.rows_read - len(chunk.data)
            self.run.progress.advance(self.name, self.info.rows_read)

    def restart(self) -> None:
        """Forget an attempt that failed."""
        self.cleanup.close()
        self.info = TableInfo(self.name)

    def fail(self, error: SqlSourceError) -> None:
        self.error, self.info.error = error, str(error)
        self.withdraw()

    def withdraw(self) -> None:
        """Note that nothing of this load is committed."""
        info = self.info
        info.notes = []
        info.status, info.mark = "failed" if self.error else "skipped", self.saved.position.mark
        info.rows_loaded = info.rows_quarantined = info.rows_deleted = info.rows_found_by_audit = (
            info.unfit_values
        ) = 0

    def close(self, *, keep_pieces: bool = False) -> None:
        self.cleanup.close()
        if not keep_pieces:
            checkpoint.discard(self._pieces)

    @property
    def _pieces(self) -> Path:
        return self.run.folder / "pieces" / naming.file_name(self.name)

    def _loaded_rows(self) -> LoadedRows:
        store, state = self.run.store, self.state

        def select(table: str, columns: Sequence[str], *, open_only: bool) -> str:
            ours, closed = [state.names[name] for name in columns], state.validity[1:] if open_only else []
            listed = ", ".join(
                f"{quote(own)} AS {quote(name)}" for own, name in zip(ours, columns, strict=True)
            )
            rows = store.projection(table, {*ours, *closed})
            return f"(SELECT {listed} FROM {rows}{f' WHERE {quote(*closed)} IS NULL' if closed else ''})"

        def quarantined(columns: Sequence[str]) -> str | None:
            table = store.tables().get(self.name.lower() + quarantine.SUFFIX)
            has_columns = table and {state.names[name] for name in columns} <= set(table.names)
            return select(table.name, columns, open_only=False) if table and has_columns else None

        stored = set(self.existing.names if self.existing else ()) - set(
            (state.shape and state.shape.altered) or ()
        )
        return LoadedRows(
            store,
            functools.partial(select, self.name, open_only=True),
            quarantined,
            unchanged_columns=state.in_source_names(stored),
            has_one_row_for_each_key=bool(state.merged_on),
            has_held_deletes=any(problem.kind in DELETE_HOLDS for problem in state.problems),
        )

    def _loaded_until(self) -> str | None:
        """The furthest cursor value among the rows that stay."""
        hints, store, table = self.resource.hints, self.run.store, self.existing
        if not (hints.incremental and table) or self.run.options.refresh or hints.disposition == "replace":
            return None
        if (name := self.naming(hints.incremental.cursor_path)) not in table.names:
            return None
        furthest = f"{'min' if hints.incremental.falling else 'max'}({quote(name)})::VARCHAR"
        with store.cursor() as db:
            found: str | None = duck.scalar(
                db, f"SELECT {furthest} FROM {store.projection(self.name, [name])}"
            )
        return found

    def _start_position(self) -> Position:
        """A table that was dropped or emptied by hand is read from the start."""
        position = self.state.position
        has_moved = position != self.resource.source.rewind(position)
        is_cleared = not self.existing or (has_moved and not self.state.is_emptied and self.is_empty)
        return Position() if is_cleared else position

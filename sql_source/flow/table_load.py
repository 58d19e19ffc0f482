"""One table's way from its feed to the writes that publish it: read, stage, sift, judge."""

from __future__ import annotations

import datetime as dt
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sql_source.checks import Screen, Subject, Tally, judge
from sql_source.core import duck, naming
from sql_source.core.chunk import POSITION, UNFIT, WORKING, Chunk
from sql_source.core.config import Config
from sql_source.core.errors import CheckFailed, ConfigError, SourceError
from sql_source.core.info import LoadInfo, TableInfo, count
from sql_source.core.schema import Column, TableSchema
from sql_source.extract.reader import empty
from sql_source.flow import bookmark
from sql_source.flow.feed import ReadAgain, Reading, Request
from sql_source.flow.resource import Resource
from sql_source.flow.retry import Retries
from sql_source.flow.screening import EarlyScreen
from sql_source.load import quarantine
from sql_source.load.change import Change
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.state import TableState
from sql_source.load.store import Store, Write
from sql_source.report.progress import Progress


@dataclass
class Context:
    """What the tables of one run share."""

    store: Store
    config: Config
    info: LoadInfo
    progress: Progress
    spell: naming.Convention
    folder: Path  # the pipeline's own, on this machine
    refresh: bool = False
    source_moved: bool = False
    executor: Executor | None = None
    other_table: Callable[[str], str] = str  # a table's name -> its rows, as they will stand
    stopping: threading.Event = field(default_factory=threading.Event)


class TableLoad:
    """After `prepare`, `writes` and `next_state` are ready to commit. Close it once they are."""

    def __init__(self, context: Context, resource: Resource, name: str, state: TableState) -> None:
        self.context, self.resource, self.name, self.state = context, resource, name, state
        self.info = TableInfo(name)
        self.writes: list[Write] = []
        self.next_state = state
        self.standing: Callable[[], str] | None = (
            None  # the table's rows as they will be, for the checks of other tables
        )
        self.replaces = False
        self._cleanup = ExitStack()
        self._names = dict(state.names)
        self._tally: Tally | None = None
        self._is_complete = True
        self._marks: list[Any] = []

    def prepare(self) -> None:
        started = time.monotonic()
        try:
            reading, change = self.read()
            self.judge(change)
            self.next_state = replace(
                self.remembered(change),
                origin=list(self.resource.feed.origin),
                is_ours=self.state.is_ours or change.replaces,
                is_named_by_hand=bool(self.resource.hints.table_name),
                disposition=change.plan.disposition,
                key=list(change.plan.key),
                validity=list(change.plan.validity),
                progress=reading.progress(self._marks),
                read_at=self.state.read_at if change.plan.may_be_stale else reading.read_at,
            )
            self.info.mark = self.next_state.mark
        finally:
            self.info.seconds = time.monotonic() - started

    def read(
        self, request: Request | None = None, replan: Callable[[Plan], Plan] = lambda plan: plan
    ) -> tuple[Reading, Change]:
        """Stage the feed's rows, starting again if the source breaks off."""
        self._refuse_other_origin()
        retries = Retries.configured(self.context.config)
        while True:
            try:
                reading = self.resource.feed.open(request or self._request())
                return reading, self._stage(replace(reading, plan=replan(reading.plan)))
            except ReadAgain:
                self._cleanup.close()
            except SourceError as error:
                self._cleanup.close()
                retries.wait(error)

    def judge(self, change: Change) -> None:
        stage, info, store = change.stage, self.info, self.context.store
        staged = info.rows_read - info.rows_filtered
        change.sift()
        rejects = stage.spare_name()
        subject = Subject(
            stage.db,
            change.schema,
            stage.name,
            change.held(is_needed=bool(self.resource.suite.expectations)),
            stage.rows,
            tally=self._tally,
            complete=self._is_complete,
            replace=change.plan.disposition == "replace",
            order=tuple(change.plan.order),
            other_table=self.context.other_table,
            other_source=self._other_source,
            memory={} if self.context.refresh else self.state.checks,
            changed=bool(stage.rows or change.rows_removed or change.warnings or change.replaces),
            rejects=rejects,
            label=store.label(self.name),
            chunk_size=self.resource.hints.chunk_size,
        )
        verdict = judge(self.resource.suite, subject, self.resource.hooks)
        info.validation, info.warnings = (
            verdict.validation,
            [*info.warnings, *change.warnings, *verdict.warnings],
        )
        if failures := [
            f"{result.description} {result.error or result.finding}" for result in verdict.validation.blocking
        ]:
            raise CheckFailed(
                "\n  ".join([f"{count(len(failures), 'check')} failed, so nothing was loaded.", *failures])
            )
        if not self._is_complete:
            raise CheckFailed("A check failed on the first rows, so nothing was loaded.")
        change.quarantine.add(rejects, verdict.rejected)
        stage.rows -= verdict.rejected
        info.rows_loaded, info.rows_quarantined = stage.rows, change.quarantine.added
        info.rows_held = staged - info.rows_loaded - info.rows_quarantined
        info.rows_deleted, info.unfit_values = change.rows_removed, change.unfit_values
        if change.unfit_values:
            info.warnings.append(
                f"{count(change.unfit_values, 'unfit value')} became NULL. See _sql_source_unfit."
            )
        self.writes = change.writes(self.context.info.load_id, dt.datetime.now(dt.timezone.utc))
        self.standing, self.replaces = change.standing, change.replaces
        self.next_state = replace(self.state, checks=verdict.memory)

    def remembered(self, change: Change) -> TableState:
        """The state after a change, as far as its columns and checks go."""
        steady = [column.name for column in change.steady]
        version = self.state.version + 1
        return replace(
            self.next_state, version=version, names=self._names, columns=change.schema.names, steady=steady
        )

    def close(self, *, keep_pieces: bool = False) -> None:
        self._cleanup.close()
        if not keep_pieces:
            bookmark.discard(self._pieces)

    @property
    def _pieces(self) -> Path:
        return self.context.folder / "pieces" / naming.file_name(self.name)

    def _request(self) -> Request:
        context, store = self.context, self.context.store
        has_rows = False
        if self.state.progress and not context.refresh and self.name.lower() in store.tables():
            with store.cursor() as db:
                has_rows = not store.is_empty(db, self.name)  # if it was emptied by hand, read it all again
        progress = self.state.progress if has_rows else {}
        suite = self.resource.suite
        is_screened = suite.expectations and not progress
        screen = EarlyScreen(self.name, suite, context.spell, self.state.names) if is_screened else None
        return Request(self.resource.hints, context.config, progress, self._pieces, context.executor, screen)

    def _refuse_other_origin(self) -> None:
        before, now = self.state.origin, self.resource.feed.origin
        is_asked = self.context.refresh or self.context.source_moved
        is_gone = self.name.lower() not in self.context.store.tables()
        if before and before[0] and now.address and before != list(now) and not (is_asked or is_gone):
            was, is_now = (f"{'.'.join(filter(None, origin[1:]))} in {origin[0]}" for origin in (before, now))
            raise ConfigError(
                f"This table was loaded from {was}, and the source is now {is_now}. To start again, run with "
                "refresh='drop_data'. If it is the same data in a new place, run once with source_moved=True."
            )

    def _stage(self, reading: Reading) -> Change:
        context, plan, state = self.context, reading.plan, self.state
        previous = context.store.tables().get(self.name.lower())
        afresh = plan.disposition == "replace" or context.refresh or previous is None
        if previous and not context.refresh:
            self._refuse_loss(plan)
        self.info = TableInfo(self.name, disposition=plan.disposition, cursor=self._cursor_name(reading))
        stage = Stage(context.store, may_become_table=afresh and plan.disposition != "scd2")
        self._cleanup.callback(stage.close)
        self._names = self._assign(reading.schema.names, {} if context.refresh else state.names, plan)
        context.store.admit([self.name, *(() if plan.is_mapped else self._names.values())])
        if any(check.on_fail == "quarantine" for check in self.resource.suite.expectations):
            context.store.admit([self.name + quarantine.SUFFIX])
        shape, has_cursor = self._fill(
            stage, reading, can_screen=afresh and (not plan.merges or plan.key_is_enforced)
        )
        if not stage.rows:
            # With no row through the maps, only the table knows which columns they leave.
            known = (
                [c for c in previous.columns if c.name in state.columns]
                if previous and plan.is_mapped
                else []
            )
            stage.add(Chunk(empty(known), tuple(known), 0) if known else shape)
            if plan.disposition == "replace" and previous:
                self.info.warnings.append("The source has no rows, so the table is now empty.")
        stage.finish()
        change = Change(stage, self.name, self._final_plan(plan, stage, has_cursor), state, afresh=afresh)
        if change.plan.order and not reading.is_in_order:
            stage.sort(change.plan.order)
        return change

    def _fill(self, stage: Stage, reading: Reading, can_screen: bool) -> tuple[Chunk, bool]:
        """Returns the last chunk, for its shape, and whether the cursor's column came through unchanged."""
        plan, suite, info = reading.plan, self.resource.suite, self.info
        is_numbered = (plan.merges and not plan.key_is_enforced) or suite.needs_arrival_order
        self._marks, self._tally, self._is_complete = [], None, True
        screens: dict[tuple[Column, ...], Screen] = {}
        has_cursor = True
        with closing(reading.chunks) as chunks, ExitStack() as screening:
            for chunk in chunks:
                if self.context.stopping.is_set():
                    raise SourceError("The run was stopped.")
                chunk = self._renamed(chunk, plan)
                info.rows_read += chunk.rows_read
                info.rows_filtered += chunk.rows_read - len(chunk.data)
                self._marks.append(chunk.mark)
                has_cursor &= chunk.has_cursor
                self.context.progress.advance(self.name, info.rows_read)
                if not len(chunk.data):
                    continue
                stage.add(_numbered(chunk, stage.rows) if is_numbered else chunk)
                if can_screen and suite.expectations and UNFIT not in chunk.columns:
                    columns = tuple(column for column in chunk.columns if column.name not in WORKING)
                    if columns not in screens:
                        screens[columns] = Screen(
                            suite, TableSchema(self.name, columns), screening.enter_context(duck.calculator())
                        )
                    if chunk.screened and chunk.screened.columns == columns:
                        screens[columns].tally += chunk.screened.tally
                    elif not screens[columns].add(chunk.data):
                        self._is_complete = False
                        break
        if len(screens) == 1 and self._is_complete:
            self._tally = next(iter(screens.values())).tally
        return chunk, has_cursor

    def _cursor_name(self, reading: Reading) -> str | None:
        cursor = self.resource.hints.incremental
        return reading.plan.cursor or (cursor.cursor_path if cursor else None)

    def _refuse_loss(self, plan: Plan) -> None:
        if plan.disposition == "replace" and not (
            self.state.is_ours or self.resource.hints.write_disposition
        ):
            raise ConfigError(
                "The destination already has a table of this name, which this pipeline did not create. "
                "To overwrite it, set write_disposition='replace'. Or choose another dataset or table name."
            )
        is_asked = plan.disposition == "replace" and self.resource.hints.write_disposition
        if self.state.validity and list(plan.validity) != self.state.validity and not is_asked:
            raise ConfigError(
                "This table holds scd2 history, which a load of another kind would break. Keep its "
                "write_disposition, or drop the history with refresh='drop_data'."
            )

    def _final_plan(self, plan: Plan, stage: Stage, has_cursor: bool) -> Plan:
        staged = {column.name for column in stage.columns}
        present = {source: name for source, name in self._names.items() if name in staged}
        final = plan.renamed(present)
        if plan.merges and not final.key:
            raise ConfigError(
                f"The key ({', '.join(plan.key)}) is not among the loaded columns, so rows cannot be merged. "
                "Keep those columns, masked if need be, or name another primary_key."
            )
        if plan.rereads and plan.disposition == "append" and not (final.key or has_cursor):
            raise ConfigError(
                f"The cursor {plan.cursor} is dropped or changed on the way, and the table has no key, so a row "
                "that is read again could not be told from a new one. Keep the cursor, or name a primary_key."
            )
        return final if has_cursor else replace(final, cursor=None)

    def _assign(self, names: list[str], earlier: dict[str, str], plan: Plan) -> dict[str, str]:
        reserved = (quarantine.LOAD_ID.name, quarantine.FAILED.name, *plan.validity)
        return naming.assign(names, self.context.spell, earlier, reserved)

    def _renamed(self, chunk: Chunk, plan: Plan) -> Chunk:
        if unnamed := [c.name for c in chunk.columns if c.name not in self._names and c.name not in WORKING]:
            self._names = self._assign(unnamed, self._names, plan)
        names = self._names
        columns = tuple(
            c if c.name in WORKING else replace(c, name=names[c.name], source_name=c.source_name or c.name)
            for c in chunk.columns
        )
        data = chunk.data.rename_columns([column.name for column in columns])
        if UNFIT in columns:
            notes = (json.loads(note or "{}").items() for note in data[UNFIT.name].to_pylist())
            texts = [
                json.dumps({names[name]: text for name, text in note}) if note else None for note in notes
            ]
            data = data.set_column(columns.index(UNFIT), UNFIT.name, pa.array(texts, pa.string()))
        return replace(chunk, data=data, columns=columns)

    def _other_source(self, name: str, query: str) -> pa.Table:
        if name != "source":
            raise ConfigError(f"In a pipeline, a query runs in 'source' or 'destination', not in {name!r}.")
        return self.resource.feed.query(query)


def _numbered(chunk: Chunk, start: int) -> Chunk:
    rows = len(chunk.data)
    positions = pa.Array.from_buffers(
        pa.int64(), rows, [None, pa.py_buffer(np.arange(start, start + rows, dtype=np.int64))]
    )
    return replace(
        chunk, data=chunk.data.append_column(POSITION.name, positions), columns=(*chunk.columns, POSITION)
    )

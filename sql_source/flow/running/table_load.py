"""One table's way from its feed to the writes that publish it: read, stage, sift, judge."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from sql_source.checks import Subject, Suite, held_columns, judge, other_columns
from sql_source.core import naming
from sql_source.core.errors import CheckFailed, ConfigError, SourceError
from sql_source.core.info import TableInfo, count
from sql_source.core.schema import TableSchema
from sql_source.flow import rules
from sql_source.flow.feeds import bookmark
from sql_source.flow.feeds.column_names import ColumnNames
from sql_source.flow.feeds.feed import ReadAgain, Reading, Request
from sql_source.flow.feeds.retry import Retries
from sql_source.flow.feeds.screening import EarlyScreen
from sql_source.flow.resource import Resource
from sql_source.flow.running import rekeyed
from sql_source.flow.running.context import Context
from sql_source.flow.running.diversion import Diversion
from sql_source.flow.running.intake import Intake
from sql_source.load import quarantine, state
from sql_source.load.change import Change
from sql_source.load.plan import Plan
from sql_source.load.stage import Stage
from sql_source.load.state import TableState
from sql_source.load.store import Write

Staged = Callable[[], tuple[Intake, Change]]  # completes the stage of rows that have been read

# Held rows that no check needs. One that read them after all would fail, and not judge a part of the table.
_UNREAD = '"the held rows, which were not fetched"'


class TableLoad:
    """Makes `writes` and `next_state` ready to commit. Close it once they are committed."""

    def __init__(self, context: Context, resource: Resource, name: str, saved: TableState) -> None:
        self.context, self.resource, self.name, self.state = context, resource, name, saved
        self.info = TableInfo(name)
        self.change: Change | None = None  # once it has passed the checks
        self.writes: list[Write] = []
        self.next_state = saved
        self._cleanup = ExitStack()
        # With a refresh, nothing that was known of the table counts.
        self._known = TableState(saved.version) if context.options.refresh else saved

    @property
    def existing(self) -> TableSchema | None:
        return self.context.store.tables().get(self.name.lower())

    def begin(self) -> Callable[[], None]:
        """Read the table. Returns the rest of the work."""
        staged = self._fetch(self.request())
        return lambda: self._finish(*staged())

    def _finish(self, intake: Intake, change: Change) -> None:
        rekeyed.refuse_other_mask(change)
        self.judge(intake, change)
        plan, reading = change.plan, intake.reading
        self.next_state = replace(
            self.next_state,
            origin=list(self.resource.feed.origin),
            is_ours=self.state.is_ours or change.replaces,
            is_named_by_hand=bool(self.resource.hints.table_name),
            disposition=plan.disposition,
            key=list(plan.key),
            cursor=plan.cursor if plan.cursor not in (change.shape.altered or ()) else None,
            validity=list(plan.validity),
            progress=reading.progress(intake.marks),
            read_at=self.state.read_at if plan.may_be_stale else reading.read_at,
            rules=self._known.rules if plan.may_be_stale and self._known.rules else rules.of(self.resource),
        )
        self.info.mark = self.next_state.mark

    def request(self) -> Request:
        context, suite, known = self.context, self.resource.suite, self._known
        # A table that was dropped or emptied by hand is read again. With no marks, it is anyway.
        has_marks = known.progress.keys() - {"identity", "extents"}
        progress = known.progress if self.existing and not (has_marks and self._is_empty()) else {}
        names = ColumnNames(context.spell, known.names)
        screen = EarlyScreen(self.name, suite, names) if suite.expectations and not progress else None
        executor = context.options.executor
        return Request(self.resource.hints, context.config, progress, self._pieces, executor, screen)

    def read(
        self, request: Request, replan: Callable[[Plan], Plan] = lambda plan: plan
    ) -> tuple[Intake, Change]:
        return self._fetch(request, replan)()

    def _fetch(self, request: Request, replan: Callable[[Plan], Plan] = lambda plan: plan) -> Staged:
        """Take in the feed's rows, starting again if the source breaks off."""
        self._refuse_other_origin()
        retries = Retries.configured(self.context.config)
        while True:
            try:
                with ExitStack() as attempt:
                    reading = self.resource.feed.open(request)
                    staged = self._stage(replace(reading, plan=replan(reading.plan)), attempt)
                    self._cleanup.push(attempt.pop_all())
                    return staged
            except ReadAgain:
                continue
            except SourceError as error:
                retries.wait(error)

    def judge(self, intake: Intake, change: Change) -> None:
        """Sift the stage, run the checks, and get the writes ready."""
        stage, info, suite = change.stage, self.info, self.resource.suite
        if intake.is_guess:  # the maps might make the columns that these checks lack
            names = {name for column in stage.columns for name in (column.name, column.source_name)}
            suite = Suite(suite.name, [check for check in suite.expectations if names >= {*check.columns}])
        change.sift()
        if intake.reading.look_up:
            rekeyed.drop_old_spellings(change, intake.reading.look_up)
        rejects, aside = stage.spare_name(), change.quarantine.aside
        subject = Subject(
            stage.db,
            change.schema,
            stage.name,
            None if change.replaces else _UNREAD,
            stage.rows,
            has_rowid=stage.is_table,
            aside=aside.name if aside else "",
            aside_rows=aside.rows if aside else 0,
            tally=intake.tally,
            complete=intake.is_complete,
            replace=change.plan.disposition == "replace",
            order=tuple(change.plan.order),
            other_table=lambda name: self.context.other_table(name, other_columns(suite, name)),
            other_source=self._other_source,
            memory=self._known.checks,
            changed=bool(stage.rows or change.rows_removed or change.warnings or change.replaces),
            rejects=rejects,
            label=self.context.store.label(self.name),
            chunk_size=self.resource.hints.chunk_size,
        )
        if not change.replaces and (read := held_columns(suite, subject)) is not None:
            subject = replace(subject, held=change.held(read))
        verdict = judge(suite, subject, self.resource.hooks)
        info.validation = verdict.validation
        info.warnings += change.warnings + verdict.warnings
        failures = [f"\n  {r.description} {r.error or r.finding}" for r in verdict.validation.blocking]
        if failures or not intake.is_complete:
            failed = count(len(failures) or 1, "check")
            raise CheckFailed(f"{failed} failed, so nothing was loaded.{''.join(failures)}")
        change.quarantine.add(rejects, verdict.rejected)
        stage.rows -= verdict.rejected
        self._count(change)
        self.change = change
        self.writes = change.writes(self.context.info.load_id, dt.datetime.now(dt.timezone.utc))
        self.next_state = replace(
            self._known,
            version=self.state.version + 1,
            names=intake.names.given,
            shape=None if intake.is_guess else change.shape,
            checks=verdict.memory,
        )

    def close(self, *, keep_pieces: bool = False) -> None:
        self._cleanup.close()
        if not keep_pieces:
            bookmark.discard(self._pieces)

    @property
    def _pieces(self) -> Path:
        return self.context.folder / "pieces" / naming.file_name(self.name)

    @property
    def _quarantines(self) -> bool:
        return any(check.on_fail == "quarantine" for check in self.resource.suite.expectations)

    def _stage(self, reading: Reading, cleanup: ExitStack) -> Staged:
        context, plan, known, existing = self.context, reading.plan, self._known, self.existing
        cursor = self.resource.hints.incremental
        cursor_name = plan.cursor or (cursor.cursor_path if cursor else None)
        self.info = TableInfo(self.name, disposition=plan.disposition, cursor=cursor_name)
        names = ColumnNames(context.spell, known.names, plan.validity)
        names.learn(reading.schema.names)
        self._refuse_loss(plan, names)
        if known.is_ours and known.shape is None and self._is_empty():  # its columns were only a guess
            existing = None
        afresh = plan.disposition == "replace" or context.options.refresh or existing is None
        stage = Stage(context.store, may_become_table=afresh and plan.disposition != "scd2")
        cleanup.callback(stage.close)
        intake = Intake(context, reading, names, stage)
        last = (
            [c for c in existing.columns if c.name in known.shape.columns] if existing and known.shape else []
        )
        is_kept_whole = afresh and not (self._quarantines or self.resource.hooks)
        sink = context.store.sink(stage, cleanup) if is_kept_whole else stage
        if afresh and self._quarantines and not (self.resource.hooks or plan.is_mapped):
            sink = Diversion(stage, self.name, self.resource.suite, context.info.load_id, cleanup)
        intake.take(self.info, self.resource.suite, last, sink, afresh=afresh)

        def staged() -> tuple[Intake, Change]:
            sink.finish()
            if plan.disposition == "replace" and existing and self.info.rows_read == self.info.rows_filtered:
                self.info.warnings.append("The source has no rows, so the table is now empty.")
            change = Change(stage, self.name, intake.plan(), known, existing, afresh=afresh)
            if isinstance(sink, Diversion):
                change.quarantine.start_with(sink.aside)
            if change.plan.order and not reading.is_in_order:
                stage.sort(change.plan.order)
            return intake, change

        return staged

    def _is_empty(self) -> bool:
        with self.context.store.cursor() as db:
            return not self.existing or self.context.store.is_empty(db, self.name)

    def _count(self, change: Change) -> None:
        info = self.info
        info.rows_loaded, info.rows_quarantined = change.stage.rows, change.quarantine.added
        info.rows_held = info.rows_read - info.rows_filtered - info.rows_loaded - info.rows_quarantined
        info.rows_deleted, info.unfit_values = change.rows_removed, change.unfit.count
        if info.unfit_values:
            unfit = count(info.unfit_values, "unfit value")
            info.warnings.append(f"{unfit} became NULL. See _sql_source_unfit.")

    def _refuse_other_origin(self) -> None:
        before, now = self._known.origin, list(self.resource.feed.origin)
        is_other = before and before[0] and now[0] and before != now
        if is_other and self.existing and not self.context.options.source_moved:
            was, is_now = (f"{'.'.join(filter(None, origin[1:]))} in {origin[0]}" for origin in (before, now))
            raise ConfigError(
                f"This table was loaded from {was}, and the source is now {is_now}. To start again, run with "
                "refresh='drop_data'. If it is the same data in a new place, run once with source_moved=True."
            )

    def _refuse_loss(self, plan: Plan, names: ColumnNames) -> None:
        """Before any row is read, stop a load that the destination cannot take, or that destroys rows."""
        store, replaces = self.context.store, plan.disposition == "replace"
        store.admit([self.name, *(() if plan.is_mapped else names.given.values())])
        if self._quarantines:
            store.admit([self.name + quarantine.SUFFIX])
        is_asked = self.context.options.refresh or (replaces and self.resource.hints.write_disposition)
        if is_asked or not self.existing:
            return
        if replaces and not self.state.is_ours:
            raise ConfigError(
                "The destination already has a table of this name, which this pipeline did not create. "
                "To overwrite it, set write_disposition='replace'. Or choose another dataset or table name."
            )
        validity = self.state.validity if self.state.version else state.validity(store, self.name)
        if validity and list(plan.validity) != validity:
            raise ConfigError(
                "This table holds scd2 history, which a load of another kind would break. Keep its "
                "write_disposition, or drop the history with refresh='drop_data'."
            )

    def _other_source(self, name: str, query: str) -> pa.Table:
        if name != "source":
            raise ConfigError(f"In a pipeline, a query runs in 'source' or 'destination', not in {name!r}.")
        return self.resource.feed.query(query)

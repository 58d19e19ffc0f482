"""Say what a run, a failure or a comparison means for health, beyond what it committed."""

from __future__ import annotations

import datetime as dt
from collections.abc import Collection, Mapping

from sql_source.core.condition import Cause, Mismatch, Routine, ScriptId
from sql_source.core.errors import SqlSourceError
from sql_source.pipelines import routine
from sql_source.pipelines.health import cause_of
from sql_source.pipelines.monitor import PIPELINE, News
from sql_source.pipelines.reconcile import Difference
from sql_source.pipelines.run import Run
from sql_source.sources.resource import Resource


def due(tables: Mapping[str, Resource]) -> list[str]:
    """The tables for which a run is the scheduled load, which a backfill is not."""
    return [name for name, resource in tables.items() if not resource.hints.is_backfill]


def add_load(news: News, run: Run, error: BaseException | None = None) -> None:
    """Add the tables that a load did not commit. `error` is what ended it early."""
    info = run.info
    for name in due(run.loads):
        table = info.tables.get(name)
        if table and name in run.errors:
            cause, checks = cause_of(run.errors[name]), [each.name for each in table.validation.blocking]
            cause = Cause.CONFIG if cause is Cause.TABLE_LEFT and name not in run.committed else cause
            news.fail(name, cause, info.started_at, table.error or "", checks)
        elif error and not (table and table.status == "loaded"):
            news.fail(name, cause_of(error), info.started_at, text_of(error))
        elif table and table.status == "skipped":
            news.fail(name, Cause.OTHER_TABLE, info.started_at)
    for name in () if error else run.departed():
        news.fail(name, Cause.TABLE_LEFT, info.started_at)


def of_failure(error: BaseException, tables: Collection[str] | None) -> News:
    """An attempt that reached no table. It was meant for these loaded `tables`, or with None, for all."""
    news, cause = News(was_due=lambda table: tables is None or table in tables), cause_of(error)
    cause = Cause.CONFIG if cause is Cause.TABLE_LEFT else cause  # a name that was never loaded
    news.fail(PIPELINE, cause, dt.datetime.now(dt.timezone.utc), text_of(error))
    return news


def of_early_end(error: BaseException, tables: Collection[str]) -> News:
    """An error has ended a script after some of its runs, and before those of these tables."""
    news, now = News(), dt.datetime.now(dt.timezone.utc)
    is_of_a_run = isinstance(error, SqlSourceError) and error.info is not None
    cause, text = (Cause.OTHER_TABLE, "") if is_of_a_run else (cause_of(error), text_of(error))
    for name in tables:
        news.fail(name, Cause.CONFIG if cause is Cause.TABLE_LEFT else cause, now, text)
    news.unreached = set(tables)
    return news


def of_omission(script: ScriptId, started_at: dt.datetime, tables: Mapping[str, Routine]) -> News:
    """A script has ended well without these tables, which it was the last to load."""
    news = News(unreached=set(tables))
    for name, each in tables.items():
        if each.script == script:
            news.occasional.add(name)
        elif not routine.is_shared(each, started_at):
            news.left_out[name] = started_at
    return news


def of_differences(run: Run, found: Mapping[str, Difference], keys_only: bool) -> News:
    """What `reconcile` has found. Rows that the table was told to keep are no problem."""
    news, now = News(tables=set(found), is_keys_only=keys_only), dt.datetime.now(dt.timezone.utc)
    for name, each in found.items():
        if saved := run.committed.get(name):
            extra = 0 if saved.on_delete == "keep" else each.extra
            news.mismatches[name] = Mismatch(now, now, each.missing, extra, each.changed)
    return news


def text_of(error: BaseException) -> str:
    """An error's text for the record. Only our own messages are known to hold no secret."""
    if isinstance(error, SqlSourceError):
        return str(error)
    return "" if cause_of(error) is Cause.STOPPED else f"It raised {type(error).__name__}."

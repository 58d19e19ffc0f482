"""Watch each run from before it opens the destination, and the script around them. Record how they end."""

from __future__ import annotations

import atexit
import datetime as dt
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from sql_source.core.attempt import supervisor
from sql_source.core.condition import Routine, ScriptId
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, DestinationError
from sql_source.core.info import LoadInfo
from sql_source.core.naming import Convention
from sql_source.pipelines import news
from sql_source.pipelines.monitor import Monitor, News
from sql_source.pipelines.run import Run
from sql_source.pipelines.table_names import table_names
from sql_source.report import site
from sql_source.sources.resource import Resource


@dataclass
class _Progress:
    """How far the script has got with one dataset."""

    monitor: Monitor
    config: Config
    script: ScriptId
    started_at: dt.datetime
    reached: set[str] = field(default_factory=set)
    routines: dict[str, Routine] = field(default_factory=dict)  # of the tables that it was the last to load


class ScriptWatch:
    """A script may call `run` several times, so only its end shows which tables it has not loaded."""

    def __init__(self) -> None:
        self.begin()

    def begin(self) -> None:
        self._datasets: dict[tuple[str, str, str], _Progress] = {}
        self._process = os.getpid()  # a forked worker has a copy of all this
        self.has_failed = False  # somewhere, though it went on. It may have skipped tables for that

    def note(self, monitor: Monitor, run: Run) -> None:
        info, config = run.info, run.context.config
        script, told = run.context.script, supervisor.get()
        if not script or (told and told.refresh):  # it runs only the tables that were named
            return
        self.has_failed |= bool(run.errors)
        place = info.pipeline_name, info.dataset_name, info.destination
        if place not in self._datasets and not news.due(run.loads):
            return
        progress = self._datasets.setdefault(place, _Progress(monitor, config, script, info.started_at))
        progress.reached.update(run.loads)
        routines = {name: saved.condition.routine for name, saved in run.committed.items()}
        progress.routines = {
            name: each
            for name, each in routines.items()
            if each and each.script and each.script.call == script.call
        }
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def end(self, error: BaseException | None = None) -> None:
        """The script has ended, with this error or well."""
        datasets, self._datasets = self._datasets, {}
        for each in datasets.values():
            unreached = {name: usual for name, usual in each.routines.items() if name not in each.reached}
            if not unreached or (self.has_failed and not error):
                continue
            found = (
                news.of_early_end(error, unreached)
                if error
                else news.of_omission(each.script, each.started_at, unreached)
            )
            if each.monitor.record_if_new(found):
                site.keep_current(each.config)

    def _at_exit(self) -> None:
        """A plain script has no other end."""
        if os.getpid() == self._process:
            self.end(getattr(sys, "last_value", None))


script_watch = ScriptWatch()


class Watch:
    """Wraps one run. `loading` is None for a repair, a replay or a drop, whose failure is not recorded."""

    def __init__(
        self,
        monitor: Monitor,
        info: LoadInfo,
        loading: list[Resource] | None,
        naming: Convention,
        *,
        is_dry: bool,
    ) -> None:
        self._monitor, self._info, self._loading, self._naming = monitor, info, loading, naming
        self._is_dry, self.is_watched = is_dry, loading is not None or not is_dry
        self._run: Run | None = None
        self._is_finished = False
        self._cleanup = ExitStack()

    def __enter__(self) -> None:
        if self.is_watched:
            self._marker = self._cleanup.enter_context(self._monitor.marking(self._info.started_at))

    def follow(self, run: Run) -> Run:
        self._run, run.context.on_start = run, self._cover
        return run

    def finish(self, dropped: set[str]) -> None:
        """The run has ended by itself, though some tables may have failed. Its store is still open."""
        assert self._run
        if self.is_watched:
            found = News(self._info.load_id, {*self._run.loads, *dropped}, dropped=dropped)
            if self._loading is not None:
                news.add_load(found, self._run)
            self._monitor.record(found, self._run.store, self._run.committed, may_write=not self._is_dry)
        self._is_finished = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._cleanup:
            if self._run and self._loading is not None:
                script_watch.note(self._monitor, self._run)
            script_watch.has_failed |= bool(error)
            if error and self._loading is not None and (found := self._news_of(error)):
                is_out_of_reach = isinstance(error, DestinationError) and not self._run
                (self._monitor.record_locally if is_out_of_reach else self._monitor.record_alone)(found)

    def _cover(self, tables: Mapping[str, Resource]) -> None:
        if self._loading is not None:
            self._monitor.cover(self._marker, news.due(tables))

    def _news_of(self, error: BaseException) -> News | None:
        if self._is_finished:  # the rows are committed, but a copy was not published, say
            return news.of_failure(error, ())
        if self._run and self._run.loads:
            found = News(self._info.load_id, set(self._run.loads))
            news.add_load(found, self._run, error)
            return found
        tables = None
        with suppress(ConfigError):
            tables = news.due(table_names(self._loading, {}, self._naming)) if self._loading else None
        return None if tables == [] else news.of_failure(error, tables)

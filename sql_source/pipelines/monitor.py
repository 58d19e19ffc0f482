"""Keep one pipeline's health: in the destination, in the local record, and on Slack."""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import duckdb

from sql_source.core import tagged
from sql_source.core.condition import Cause, Failure, Incidents, Mismatch
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, DestinationError, SqlSourceError
from sql_source.core.file_lock import locked
from sql_source.core.health import PipelineHealth, TableHealth
from sql_source.destinations import incidents as incidents_table
from sql_source.destinations import journal, state
from sql_source.destinations.duck.store import DuckDb
from sql_source.destinations.state import TableState
from sql_source.destinations.store import Destination, Store
from sql_source.pipelines import health, routine
from sql_source.report import archive, health_record, slack
from sql_source.staging import unfit

PIPELINE = ""  # stands among the tables' names for what belongs to no one table
_FILE_PATIENCE = 0.1  # seconds to wait for a DuckDB file, before the local record answers instead
_RECORD_PATIENCE = 10
_OUT_OF_REACH = (SqlSourceError, duckdb.Error, OSError)  # none of these may hide how a run has ended


@dataclass
class News:
    """What an attempt or a command has found, beyond what it committed."""

    load_id: str = ""
    tables: set[str] = field(default_factory=set)  # those that it worked on
    failures: dict[str, Failure] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # the failures' texts, which stay on this machine
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    is_keys_only: bool = False  # the comparison read only keys, so it says nothing of changed rows
    dropped: set[str] = field(default_factory=set)
    unreached: set[str] = field(default_factory=set)  # the tables that their script has ended without
    left_out: dict[str, dt.datetime] = field(default_factory=dict)  # of those, the ones taken out, and when
    occasional: set[str] = field(default_factory=set)  # and the ones that it loads only in some runs
    # Whether the attempt was meant to load a table. If it failed before it reached any, those have failed.
    was_due: Callable[[str], bool] = lambda table: False

    def fail(
        self, table: str, cause: Cause, at: dt.datetime, error: str = "", checks: Collection[str] = ()
    ) -> None:
        self.failures[table], self.errors[table] = Failure(cause, at, at, tuple(checks)), error


@dataclass
class _Known:
    """All that health is computed from."""

    location: str
    as_of: dt.datetime
    tables: dict[str, TableHealth] = field(default_factory=dict)  # without their incidents
    incidents: dict[str, Incidents] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    unsaved: set[str] = field(default_factory=set)  # the tables whose incidents the destination lacks

    @classmethod
    def nothing(cls) -> _Known:
        return cls("the destination", _now())

    def table(self, name: str) -> TableHealth:
        if name == PIPELINE:  # any table's load ends a failure of the whole
            loads = [each.last_success for each in self.tables.values() if each.last_success]
            return TableHealth(name, last_success=max(loads, default=None))
        return self.tables.get(name, TableHealth(name))

    def standing(self, name: str) -> Incidents:
        return health.still_standing(self.incidents.get(name, Incidents()), self.table(name))

    def update(self, name: str, incidents: Incidents) -> None:
        if incidents != self.incidents.get(name, Incidents()):
            self.incidents[name] = replace(incidents, updated_at=_now())
            self.unsaved.add(name)

    def leave_out(self, name: str, since: dt.datetime) -> None:
        before = self.standing(name)
        if not before.left_out_at:
            self.update(name, health.still_standing(replace(before, left_out_at=since), self.table(name)))

    def add(self, news: News) -> None:
        for name in news.unreached:
            before = self.standing(name)
            is_expected = name in self.tables and not (before.is_occasional or before.left_out_at)
            if before.failure or not is_expected:
                news.failures.pop(name, None)
            if is_expected and name in news.occasional:
                self.update(name, replace(before, is_occasional=True))
            elif is_expected and name in news.left_out:
                self.leave_out(name, news.left_out[name])
        due = [name for name in self.tables if news.was_due(name) and not self.standing(name).left_out_at]
        if PIPELINE in news.failures and due:
            failure, error = news.failures.pop(PIPELINE), news.errors.pop(PIPELINE)
            news.failures |= dict.fromkeys(due, failure)
            news.errors |= dict.fromkeys(due, error)
        for name, failure in news.failures.items():
            before = self.standing(name)
            if not before.failure or before.failure.at <= failure.at:
                since = before.failure.since if before.failure else failure.since
                self.update(name, replace(before, failure=replace(failure, since=since)))
                self.errors[name] = news.errors.get(name, "")
        for name, found in news.mismatches.items():
            before = self.standing(name)
            if before.mismatch and before.mismatch.rows:
                changed = before.mismatch.changed if news.is_keys_only else found.changed
                found = replace(found, since=before.mismatch.since, changed=changed)
                self.update(name, replace(before, mismatch=found, ended_at=found.at))
            elif found.rows:
                self.update(name, replace(before, mismatch=found))
        for name in list(self.incidents):
            self.update(name, self.standing(name))


class Monitor:
    def __init__(self, config: Config, pipeline: str, dataset: str, destination: Destination) -> None:
        self._config, self._pipeline, self._dataset = config, pipeline, dataset
        self._destination = destination
        self._file = health_record.FOLDER / archive.slug(pipeline) / "incidents"

    def status(self) -> PipelineHealth:
        """From the destination, or from the local record while that cannot be read. Nothing is written."""
        attempts, known, alert = health_record.attempts(self._config, self._pipeline), self._local(), None
        running_since = min((each.started_at for each in attempts if each.is_running), default=None)
        try:
            with self._open(write=False) as store:
                states = self._states(store)
                local, known = known, self._read(store, states, known)
                for name in _emptied(store, states):
                    known.tables[name] = health.as_emptied(known.tables[name])
                if local and local.location == store.location and not store.tables():  # the dataset is gone
                    known.tables = {name: health.as_vanished(table) for name, table in local.tables.items()}
                alert = health.unpublished_alert(store.unpublished_since) if store.unpublished_since else None
        except DestinationError as error:
            if not (known or attempts):
                raise
            known = known or _Known.nothing()
            alert = health.unreachable_alert(known.as_of, error)
        for attempt in attempts:
            known.add(_killed(attempt))
        found = health.with_unread_log(replace(self._health(known), running_since=running_since), _now())
        # A run that is going holds the DuckDB file, and is about to publish its commit.
        return replace(found, alerts=(*found.alerts, alert)) if alert and not running_since else found

    def marking(self, started_at: dt.datetime) -> closing[health_record.Marker]:
        """Mark that a run is going, for a `with` block."""
        return closing(health_record.Marker(self._config, self._pipeline, started_at))

    def cover(self, marker: health_record.Marker, tables: Collection[str]) -> None:
        """If the process dies from now on, its mark tells that these tables were not loaded."""
        failure = Failure(Cause.KILLED, marker.started_at, marker.started_at)
        marker.cover(tables, health.failure_alert(self._pipeline, PIPELINE, failure))

    def record(self, news: News, store: Store, states: Mapping[str, TableState], *, may_write: bool) -> None:
        """Record what a run has found, in the store that it has open."""
        try:
            with self._one_at_a_time():
                known = self._read(store, states, self._local())
                self._settle(news, known, store if may_write else None)
        except _OUT_OF_REACH:
            self.record_locally(news)

    def record_alone(self, news: News) -> None:
        """Record news outside a run. If the dataset is out of reach or does not exist, record it locally."""
        with suppress(*_OUT_OF_REACH):
            with self._open(write=False) as store:
                is_in_use = journal.LOADS.name in store.tables()
            if is_in_use:
                with self._open(write=True) as store:
                    return self.record(news, store, state.read(store, self._pipeline), may_write=True)
        return self.record_locally(news)

    def record_if_new(self, news: News) -> bool:
        """Record a script's end. Most are like the last one, and then the destination is not opened."""
        if known := self._local():
            known.unsaved.clear()
            known.add(news)
            if not known.unsaved:
                return False
        try:
            self.record_alone(news)
        except RuntimeError:  # Python starts no thread once it is exiting
            self.record_locally(news)
        return True

    def record_locally(self, news: News) -> None:
        with self._one_at_a_time():
            self._settle(news, self._local() or _Known.nothing(), None)

    def _settle(self, news: News, known: _Known, store: Store | None) -> None:
        """Take in the news, tell Slack, and save. What the destination does not get waits here for it."""
        dead = [each for each in health_record.attempts(self._config, self._pipeline) if not each.is_running]
        for each in (*map(_killed, dead), news):
            known.add(each)
        for name in news.dropped & known.incidents.keys():
            known.update(name, replace(known.incidents[name], failure=None, mismatch=None, left_out_at=None))
        current = self._health(known)
        health_record.save(self._config, replace(current, as_of=known.as_of))
        self._post(news, known, current)
        for name in news.dropped & known.incidents.keys():
            del known.incidents[name]
            known.unsaved.add(name)
        if store and known.unsaved:
            with suppress(*_OUT_OF_REACH):
                changed = {name: known.incidents.get(name) for name in known.unsaved}
                incidents_table.write(store, self._pipeline, changed)
                known.unsaved.clear()
        self._save_locally(known)
        for attempt in dead:
            attempt.remove()

    def _post(self, news: News, known: _Known, current: PipelineHealth) -> None:
        """Post what has changed in the tables of this news. Other runs post for the other tables."""
        has_older_tables = any(
            not any(each.kind == "new_table" and each.load_id == news.load_id for each in table.events)
            for table in known.tables.values()
        )
        updates = {}
        for name in sorted({PIPELINE, *news.tables, *news.failures, *known.unsaved}):
            table = current.tables.get(name) or TableHealth(name, current.alerts if name == PIPELINE else ())
            incidents = known.incidents.get(name, Incidents())
            loads = {*incidents.unposted_loads, *([news.load_id] if has_older_tables else [])}
            events = tuple(event for event in table.events if event.load_id in loads)
            updates[name] = slack.Update(table, incidents.posted, events, name in news.dropped)
        was_posted = slack.notify_health(self._config, current, list(updates.values()))
        for name, update in updates.items() if was_posted is not None else ():
            before = known.incidents.get(name, Incidents())
            if was_posted:
                known.update(name, replace(before, posted=update.problems, unposted_loads=()))
            else:
                unposted = tuple(sorted({event.load_id for event in update.events}))
                known.update(name, replace(before, unposted_loads=unposted))

    def _health(self, known: _Known) -> PipelineHealth:
        tables = {}
        for name in sorted({PIPELINE, *known.tables, *known.incidents}):
            error = known.errors.get(name, "")
            tables[name] = health.with_incidents(
                self._pipeline, known.table(name), known.standing(name), error
            )
        whole = tables.pop(PIPELINE)
        tables = {name: table for name, table in tables.items() if name in known.tables or table.alerts}
        return PipelineHealth(
            self._pipeline, self._dataset, known.location, known.as_of, tables, whole.alerts
        )

    def _read(self, store: Store, states: Mapping[str, TableState], local: _Known | None) -> _Known:
        """Read the health in the destination, and add the incidents and error texts of the local record."""
        tables = {name: health.of_state(self._pipeline, name, saved) for name, saved in states.items()}
        present = store.tables()
        tables |= {
            name: health.as_vanished(table) for name, table in tables.items() if name.lower() not in present
        }
        known = _Known(store.location, _now(), tables, incidents_table.read(store, self._pipeline))
        local = local or _Known.nothing()
        for name, ours in local.incidents.items():
            if name in local.unsaved:
                known.update(name, ours.merged(known.incidents.get(name, Incidents())))
            if ours.failure and known.incidents.get(name, Incidents()).failure == ours.failure:
                known.errors[name] = local.errors.get(name, "")
        latest = known.table(PIPELINE).last_success
        for name, saved in states.items():
            failure = known.standing(name).failure
            overdue_at = routine.overdue_at(saved.condition, failure.at if failure else None)
            if overdue_at and latest and latest > overdue_at:
                known.leave_out(name, overdue_at)
        return known

    def _states(self, store: Store) -> dict[str, TableState]:
        """With the unfit values that an earlier release did not count. A table's next load stores them."""
        states = state.read(store, self._pipeline)
        for name, saved in states.items():
            if not saved.counts_unfit and (found := unfit.uncounted(store, self._pipeline, name, saved)):
                states[name] = replace(saved, problems=[*saved.problems, found])
        return states

    def _open(self, *, write: bool) -> closing[Store]:
        destination = self._destination
        if isinstance(destination, DuckDb):
            destination = replace(destination, lock_timeout=_FILE_PATIENCE)
        return closing(destination.open(self._pipeline, self._dataset, self._config, write=write))

    # What this machine knows

    @property
    def _place(self) -> list[str]:
        """The dataset and the DuckDB file, as one pipeline name may load into several. It opens neither."""
        destination, file = self._destination, ""
        if isinstance(destination, DuckDb):
            with suppress(ConfigError):
                is_path = isinstance(destination.credentials, str | Path | None)
                file = (
                    self._config.portable(destination.path(self._pipeline, self._config)) if is_path else ""
                )
        return [self._dataset, file]

    def _local(self) -> _Known | None:
        try:
            data = tagged.loads((self._config.folder / self._file).read_text(encoding="utf-8"))
            incidents = {name: Incidents.from_json(each) for name, each in data["incidents"].items()}
            shown = health_record.read_as_saved(self._config, self._pipeline)
            if not shown or data["place"] != self._place:
                return None
            tables = {name: health.without_incidents(shown.tables[name]) for name in data["loaded"]}
            return _Known(
                shown.destination, shown.as_of, tables, incidents, data["errors"], set(data["unsaved"])
            )
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def _save_locally(self, known: _Known) -> None:
        with suppress(OSError, ConfigError):  # a project that is read-only can still load
            failed = [name for name, each in known.incidents.items() if each.failure and name in known.errors]
            data = {
                "place": self._place,
                "loaded": list(known.tables),
                "incidents": {name: each.to_json() for name, each in known.incidents.items()},
                "errors": {
                    name: known.errors[name] for name in failed if archive.shows_samples(self._config)
                },
                "unsaved": sorted(known.unsaved),
            }
            archive.write(self._config, self._file, tagged.dumps(data))

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):
                lock = (self._config.folder / self._file).with_suffix(".lock")
                lock.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(lock, _RECORD_PATIENCE))
            yield


def _emptied(store: Store, states: Mapping[str, TableState]) -> list[str]:
    """The tables in which the last commit left rows, and which have none now."""
    present = store.tables()
    filled = [name for name, saved in states.items() if saved.condition.has_rows and name.lower() in present]
    with store.cursor() as db:
        return store.known_empty(db, filled)


def _killed(attempt: health_record.Attempt) -> News:
    news = News()
    for table in () if attempt.is_running else attempt.tables:
        news.fail(table, Cause.KILLED, attempt.started_at)
    return news


def _now() -> dt.datetime:
    return dt.datetime.now(dt.timezone.utc)

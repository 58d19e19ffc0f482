"""A pipeline as a reader of servers' logs: one read for all of a run's tables, and its release afterwards."""

from __future__ import annotations

import datetime as dt
import hashlib
import logging
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from sql_source.core.audit import LogRetention
from sql_source.core.change_set import Position
from sql_source.core.config import Config
from sql_source.core.errors import ConfigError, SqlSourceError
from sql_source.sources.hints import SECTION
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log.base import Gap, LoggedTable, LogPosition, Requirement, ServerLog
from sql_source.sources.sql.log.keys import ChangedKeys, LogFindings
from sql_source.sources.sql.log.servers import log_class
from sql_source.workspace.workspace import Workspace

logger = logging.getLogger("sql_source")

_LONGEST_WAIT = dt.timedelta(days=2)  # for a table that runs leave out
# The state holds no credentials. These let `load` and `drop` reach a server that this process has met.
_DATABASES: dict[str, Database] = {}


@dataclass(frozen=True)
class Subscription:
    """What a table's state says of the log."""

    reader: str  # the name of the slot
    backend: str
    address: str
    table: LoggedTable
    read_at: dt.datetime

    def to_json(self) -> dict[str, Any]:
        return {
            "reader": self.reader,
            "backend": self.backend,
            "address": self.address,
            "schema": self.table.schema,
            "table": self.table.name,
            "key": list(self.table.key),
            "since": self.table.since,
            "read_at": self.read_at,
        }

    @classmethod
    def of(cls, position: Position) -> Subscription | None:
        if not (data := position.data.get("log")):
            return None
        table = LoggedTable(data["schema"], data["table"], tuple(data["key"]), data["since"])
        return cls(data["reader"], data["backend"], data["address"], table, data["read_at"])


class LogReport(NamedTuple):
    """What the log says of one table."""

    log: ServerLog
    subscription: Subscription  # to commit with the rows
    keys: ChangedKeys | None
    gap: Gap | None
    retention: LogRetention | None


class Subscriber:
    """Load tables inside `loading`, `note` each one that is committed or dropped, and then `release`."""

    def __init__(
        self, identity: str, positions: Mapping[str, Position], workspace: Workspace, *, may_write: bool
    ) -> None:
        """`identity` tells this pipeline from any other. `positions` are those of all its tables."""
        self._identity, self._workspace, self._may_write = identity, workspace, may_write
        self._before = {name: found for name, each in positions.items() if (found := Subscription.of(each))}
        self._committed = dict(self._before)
        self._pending: list[Subscription] = []  # of the packages that this run has extracted
        self._in_run: set[str] = set()
        self._began = dt.datetime.now(dt.timezone.utc)
        self._logs: dict[str, ServerLog] = {}  # by the reader's name
        self._started: list[Subscription] = []
        self._read: dict[tuple[str, LoggedTable], tuple[LogFindings, LogPosition | None]] = {}
        self._lock, self._cleanup = threading.Lock(), ExitStack()

    @property
    def is_following(self) -> bool:
        return bool(self._before)

    def requirements(self, database: Database, tables: Sequence[LoggedTable]) -> list[Requirement]:
        return self._log(database, self._reader_name(database, None)).requirements(tables)

    @contextmanager
    def loading(self, tables: Collection[str]) -> Iterator[None]:
        """A first load that is stopped takes its new reader with it, since no state would tell of that."""
        self._in_run.update(tables)
        try:
            with self._cleanup:
                yield
        except BaseException:
            for reader in {each.reader for each in self._started} if self._may_write else ():
                if not self._staying(reader):
                    with suppress(SqlSourceError), closing(self._logs[reader].database):
                        self._logs[reader].remove([], is_last=True)
            raise

    def report(self, database: Database, table: LoggedTable, saved: Subscription | None) -> LogReport:
        """The changes since `saved`. The first call reads the log for all of the run's tables."""
        with self._lock:
            log = self._log(database, self._reader_name(database, saved))
            findings, position = None, None
            if saved and saved.table.since and replace(saved.table, since=None) == table:
                findings, position = self._findings(log, saved.table)
            keys = findings.keys.get(saved.table) if findings and saved else None
            gap = findings.gaps.get(saved.table) if findings and saved else Gap.LOST
            subscription = Subscription(
                log.name, database.url.get_backend_name(), database.address, table, self._began
            )
            if position is None:
                self._started.append(subscription)
                position, gap = log.start(table), gap or Gap.LOST
            subscription = replace(subscription, table=replace(table, since=position))
            return LogReport(log, subscription, keys, gap, log.retention())

    def note(self, table: str, position: Position) -> None:
        """A table's position is committed. That of a dropped table is empty."""
        self._committed.pop(table, None)
        if found := Subscription.of(position):
            self._committed[table] = found

    def note_pending(self, position: Position) -> None:
        """A position is in a package, and will be committed later."""
        self._pending += filter(None, [Subscription.of(position)])

    def release(self, failed: Collection[str], config: Config) -> None:
        """Let each server discard what is committed, and remove the readers that have no table left.

        The rows are safe by now, so a failure here is only logged. The next run tries again.
        """
        by_reader: dict[str, list[Subscription]] = {}
        for each in (*self._before.values(), *self._started, *self._committed.values()):
            by_reader.setdefault(each.reader, []).append(each)
        for reader, subscriptions in by_reader.items() if self._may_write else ():
            try:
                self._release(subscriptions, failed, config)
            except SqlSourceError as error:
                if self._staying(reader):
                    logger.warning("The source's log was not released. %s", error)
                elif any(each.reader == reader for each in self._before.values()):
                    _warn_of_reader(subscriptions[-1], str(error).rstrip("."))

    def _release(
        self, subscriptions: Sequence[Subscription], failed: Collection[str], config: Config
    ) -> None:
        """`subscriptions` are all that one reader has had in this run, with the newest last."""
        reader = subscriptions[-1].reader
        staying = self._staying(reader)
        leaving = {each.table.full_name: each.table for each in subscriptions}
        leaving = {name: table for name, table in leaving.items() if name not in staying}
        committed = {name: each for name, each in self._committed.items() if each.reader == reader}
        waiting = self._waiting(committed, failed)
        if not (leaving or self._in_run & committed.keys() or len(waiting) < len(committed)):
            return
        if not (log := self._logs.get(reader) or self._reopened(subscriptions[-1], config)):
            if not staying:
                raise ConfigError("no credentials for it were given")
            return  # a `load` may have none. The next `extract` releases what it has committed
        with closing(log.database):
            if staying:
                waiting += [each for each in self._pending if each.reader == reader]
                log.acknowledge(each.table.since for each in waiting if each.table.since)
            if leaving:
                log.remove(list(leaving.values()), is_last=not staying)

    def _staying(self, reader: str) -> set[tuple[str | None, str]]:
        """The source's tables that a reader still follows."""
        every = (*self._committed.values(), *self._pending)
        return {each.table.full_name for each in every if each.reader == reader}

    def _waiting(self, kept: Mapping[str, Subscription], failed: Collection[str]) -> list[Subscription]:
        """The tables for which the log is kept. Any other is compared whole when it is next loaded.

        A table that this run left out may be loaded by a run of its own. It is waited for as long as it is
        loaded in turn with the others: since their last load, or shortly before it, as a parallel task is.
        """
        earlier = [self._before[name].read_at for name in self._in_run & kept.keys() & self._before.keys()]
        oldest = max([self._began - _LONGEST_WAIT, *(last - (self._began - last) / 2 for last in earlier)])
        return [
            each
            for name, each in kept.items()
            if name not in failed and (name in self._in_run or each.read_at >= oldest)
        ]

    def _reader_name(self, database: Database, saved: Subscription | None) -> str:
        """A name that is in use stays, so that no reader is left behind when a project or a server moves."""
        known = (each for each in self._before.values() if each.address == database.address)
        found = saved or next(known, None)
        return found.reader if found else reader_name(self._identity, database)

    def _log(self, database: Database, name: str) -> ServerLog:
        if name not in self._logs:
            kind = log_class(database.url.get_backend_name())
            self._logs[name] = kind(database, name, may_write=self._may_write)
        return self._logs[name]

    def _findings(self, log: ServerLog, table: LoggedTable) -> tuple[LogFindings, LogPosition | None]:
        if (log.name, table) not in self._read:
            others = (each for name, each in self._before.items() if name in self._in_run)
            wanted = [table, *(each.table for each in others if each.reader == log.name and each.table.since)]
            tables = [each for each in dict.fromkeys(wanted) if (log.name, each) not in self._read]
            with ExitStack() as cleanup:
                findings = cleanup.enter_context(closing(LogFindings(self._workspace)))
                positions = log.read(tables, findings)
                findings.finish()
                self._cleanup.push(cleanup.pop_all())
            self._read |= {(log.name, each): (findings, positions.get(each)) for each in tables}
        return self._read[log.name, table]

    def _reopened(self, subscription: Subscription, config: Config) -> ServerLog | None:
        database = _DATABASES.get(subscription.address)
        if not database and (credentials := config.get(*SECTION, "credentials")):
            with suppress(SqlSourceError):
                database = Database.of(credentials)
        if not database or database.address != subscription.address:
            return None
        return self._log(database, subscription.reader)


def identity_of(pipeline: str, dataset: str, destination: str) -> str:
    return repr((pipeline, dataset, destination))


def reader_name(identity: str, database: Database) -> str:
    """It is the same in each run, so that a first run that was killed leaves no second slot behind."""
    return f"sql_source_{hashlib.sha256(f'{identity} {database.address}'.encode()).hexdigest()[:16]}"


def remember(database: Database) -> None:
    """Keep a way to this server, for when its log is to be released."""
    _DATABASES[database.address] = database


def _warn_of_reader(subscription: Subscription, reason: str) -> None:
    if statements := " ".join(log_class(subscription.backend).removal_sql(subscription.reader)):
        logger.warning(
            "This pipeline was not removed from %s: %s. A slot that stays fills the disk, so run there: %s",
            *(subscription.address, reason, statements),
        )

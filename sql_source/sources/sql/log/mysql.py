"""MySQL's and MariaDB's binary log. The server keeps nothing for us, so nothing is set up or removed."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pymysql
import sqlalchemy as sa

from sql_source.core.errors import ConfigError, SourceError
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log import mysql_catalog, mysql_events, mysql_keys, mysql_server
from sql_source.sources.sql.log.base import Gap, LoggedTable, LogPosition, LogSink, Requirement, ServerLog
from sql_source.sources.sql.log.mysql_catalog import DeclaredColumn, LogCatalog, TableName
from sql_source.sources.sql.log.mysql_changes import ChangeFinder, Prepared
from sql_source.sources.sql.log.mysql_events import FORMAT, ROTATE, Event
from sql_source.sources.sql.log.mysql_server import FileOffset, LoggingServer
from sql_source.sources.sql.selection import Selection, raw

_CANNOT_SEND = 1236  # the file is gone, is shorter than the offset, or is damaged


class _Lost(Exception):
    """The server does not have the log that we ask for."""


class _Denied(Exception):
    """The login may not ask for the log."""


class _Finished(Exception):
    """Ends a session that has streamed the log, so that its connection is discarded."""


@dataclass(frozen=True)
class _Position:
    history: str
    place: FileOffset
    stamp: str  # of the file
    prepared: Prepared = field(default_factory=dict)
    # Other XA transactions that were open. Their commits may lie before this place, and yet be unseen.
    undecided: frozenset[str] = frozenset()

    def to_text(self) -> LogPosition:
        stored = {"server": self.history, "file": self.place.file, "offset": self.place.offset}
        xa = {"prepared": self.prepared, "undecided": sorted(self.undecided)}
        return json.dumps({**stored, "stamp": self.stamp, **xa})

    @classmethod
    def from_text(cls, text: LogPosition | None) -> _Position | None:
        """None if it is not a position in a binary log."""
        with suppress(ValueError, TypeError, KeyError):
            stored = json.loads(text or "")
            prepared = {
                xid: [TableName(*name) for name in names] for xid, names in stored["prepared"].items()
            }
            place = FileOffset(stored["file"], stored["offset"])
            return cls(stored["server"], place, stored["stamp"], prepared, frozenset(stored["undecided"]))
        return None


@dataclass
class _Present:
    """The end of the log as this run sees it. Every table stops there, so that one read serves them all."""

    server: LoggingServer
    end: FileOffset
    database: str  # the login's default
    is_visible: bool  # whether every commit before the end is
    undecided_xids: frozenset[str]
    position: _Position | None = None  # known once the last file has been opened

    def reach(self, stamp: str, prepared: Prepared) -> _Position:
        undecided = self.undecided_xids - prepared.keys()
        self.position = _Position(self.server.history, self.end, stamp, prepared, frozenset(undecided))
        return self.position


class BinaryLog(ServerLog):
    keys_a_statement = 5_000  # with many more, MySQL runs out of memory for ranges and scans the table

    def __init__(self, database: Database, name: str, *, may_write: bool) -> None:
        super().__init__(database, name, may_write=may_write)
        self._present: _Present | None = None
        self._unlogged: dict[str, dict[str, str]] = {}
        self._columns: dict[TableName, dict[str, DeclaredColumn]] = {}

    def requirements(self, tables: Sequence[LoggedTable]) -> list[Requirement]:
        with self.database.connect("ask about its binary log") as connection:
            server = LoggingServer.ask(connection)
            names = {table: _name(table, _default_database(connection)) for table in tables}
            catalog = LogCatalog(connection, names.values(), server.ignores_case)
        found = [*self._of_driver(), *server.requirements()]
        if not any(self._of_driver()):
            try:
                self._stamp(server.end or FileOffset("", 4))
            except _Denied:
                found.append(server.grant("REPLICATION SLAVE"))
            except _Lost:  # the log is off, which is reported above
                pass
        for table, name in names.items():
            found += self._of_table(server, name)
            found += _of_key(table, catalog.columns.get(catalog.name(*name), {}))
        return found + list(_of_foreign_keys(catalog))

    def start(self, table: LoggedTable) -> LogPosition | None:
        present = self._present or self._look()
        _refuse(self._of_table(present.server, _name(table, present.database)))
        try:
            position = present.position or present.reach(self._stamp(present.end), {})
        except _Denied:
            raise ConfigError(present.server.grant("REPLICATION SLAVE").message) from None
        except _Lost:
            return None
        return position.to_text() if present.is_visible else None

    def read(self, tables: Sequence[LoggedTable], sink: LogSink) -> Mapping[LoggedTable, LogPosition]:
        present = self._look()
        by_position = defaultdict(list)
        for table in tables:
            by_position[table.since].append(table)
        reached = {}
        for text, group in by_position.items():
            since = _Position.from_text(text)
            if since and since.history == present.server.history:
                position, gaps = self._read_from(since, present, group, sink)
            else:
                position, gaps = None, dict.fromkeys(group, Gap.OTHER_SERVER)
            for table in group:
                if table in gaps:
                    sink.add_gap(table, gaps[table])
                elif position:
                    reached[table] = position.to_text()
        return reached

    def matching(self, rows: Selection, keys: pa.Table) -> Selection:
        assert self._present
        database = getattr(rows.source, "schema", None) or self._present.database
        columns = self._columns[TableName(database, rows.schema.name)]
        values = [mysql_keys.literals(columns[n.lower()], keys[n].to_pylist()) for n in keys.column_names]
        if len(values) == 1:
            key, listed = rows.column(keys.column_names[0]), ",".join(values[0])
        else:
            key = sa.tuple_(*map(rows.column, keys.column_names))
            listed = ",".join(f"({','.join(row)})" for row in zip(*values, strict=True))
        return rows.where(raw(key).bool_op("IN")(sa.literal_column(f"({listed})")))

    @contextmanager
    def reading(self, rows: Selection, statements: int) -> Iterator[sa.Connection]:
        with self.database.reading(rows) as connection:
            if self._present and mysql_server.identify(connection)[0] != self._present.server.identity:
                raise SourceError(
                    f"Source {self.database}: another server answered than the one whose log was read. "
                    "Run again after a failover. If the address balances load, give that of one server."
                )
            yield connection

    def _look(self) -> _Present:
        _refuse(self._of_driver())
        with self.database.connect("ask about its binary log") as connection:
            server = LoggingServer.ask(connection)
            _refuse(server.requirements())
            assert server.end
            is_visible = mysql_server.wait_for_commits(connection)
            undecided = mysql_server.undecided_xids(connection)
            self._present = _Present(server, server.end, _default_database(connection), is_visible, undecided)
        return self._present

    def _read_from(
        self, since: _Position, present: _Present, tables: Sequence[LoggedTable], sink: LogSink
    ) -> tuple[_Position, Mapping[LoggedTable, Gap]]:
        """Find the tables' changes up to the present. Returns the position reached, and the gaps."""
        server, names = present.server, {table: _name(table, present.database) for table in tables}
        is_idle = present.end.order <= since.place.order
        with self.database.connect("describe the tables in its binary log") as connection:
            catalog = LogCatalog(connection, () if is_idle else names.values(), server.ignores_case)
        for name in names.values():
            if columns := catalog.columns.get(catalog.name(*name)):
                self._columns[name] = columns
        logged_as = {table: catalog.name(*name) for table, name in names.items()}
        finder = ChangeFinder(logged_as, catalog, sink, since.prepared, since.undecided, server.is_mariadb)
        stamp = None
        try:
            stamp = self._feed(finder, since, present.end)
        except _Denied:
            raise ConfigError(server.grant("REPLICATION SLAVE").message) from None
        except _Lost:
            finder.give_up(Gap.LOST)
        except mysql_events.MALFORMED:
            finder.give_up(Gap.BAD_EVENT)
        finder.finish()
        if finder.has_questions:
            with self.database.connect("describe the tables in its binary log") as connection:
                finder.ask_server(connection)
        if finder.undecided - present.undecided_xids:
            finder.give_up(Gap.PREPARED)
        if not (stamp and present.is_visible):  # the next run reads this part again
            return since, finder.gaps
        return present.reach(stamp, finder.prepared), finder.gaps

    def _feed(self, finder: ChangeFinder, since: _Position, end: FileOffset) -> str | None:
        """Give the finder the events between two places. Returns the last file's stamp if it got there."""
        file, stamp, is_last_file = since.place.file, None, False
        with closing(self._events(since.place)) as events:
            for kind, offset, body in events:
                if kind == ROTATE:
                    if is_last_file:
                        return stamp
                    file = mysql_events.next_file(body)
                elif kind == FORMAT:
                    is_first, stamp, is_last_file = not stamp, mysql_events.file_stamp(body), file == end.file
                    if is_first and stamp != since.stamp:
                        raise _Lost
                    if is_first and end.order <= since.place.order:
                        return stamp if end == since.place else None
                    if not is_first and mysql_events.follows_restart(body):
                        finder.give_up(Gap.RESTARTED)  # it may have run without its log, or lost the end
                else:
                    finder.add(kind, body)
                    if finder.has_given_up:
                        break
                    if is_last_file and offset >= end.offset:
                        return stamp
        return None

    def _stamp(self, place: FileOffset) -> str:
        with closing(self._events(place)) as events, suppress(*mysql_events.MALFORMED):
            for kind, _, body in events:
                if kind == FORMAT:
                    return mysql_events.file_stamp(body)
        raise _Lost

    def _events(self, start: FileOffset) -> Generator[Event, None, None]:
        with suppress(_Finished), self.database.connect("read its binary log") as connection:
            try:
                yield from mysql_events.unpack(
                    mysql_events.dump(connection.connection.driver_connection, *start)
                )
            except pymysql.MySQLError as error:
                if error.args[0] in mysql_server.DENIED:
                    raise _Denied from None
                if error.args[0] == _CANNOT_SEND:
                    raise _Lost from None
                raise
            raise _Finished

    def _of_driver(self) -> Iterator[Requirement]:
        if (driver := self.database.engine.dialect.driver) != "pymysql":
            yield Requirement(
                "failed", f"The binary log cannot be read through {driver}. Start the URL with mysql://."
            )

    def _of_table(self, server: LoggingServer, name: TableName) -> Iterator[Requirement]:
        if setting := server.filter_on(name.database):
            yield Requirement(
                "failed",
                f"The server's {setting} keeps {name.database} out of the binary log. Change that setting, "
                'or use changes="scan".',
            )
        if name.database not in self._unlogged:
            with self.database.connect("list its tables") as connection:
                self._unlogged[name.database] = mysql_catalog.unlogged_tables(connection, name.database)
        if engine := self._unlogged[name.database].get(name.table):
            kind = "view" if engine == "VIEW" else f"{engine} table"
            yield Requirement(
                "failed", f'{name.table} is a {kind}, whose changes are not logged. Use changes="scan".'
            )


def _of_key(table: LoggedTable, columns: Mapping[str, DeclaredColumn]) -> Iterator[Requirement]:
    for name in table.key:
        if (column := columns.get(name.lower())) and not mysql_keys.can_decode(column):
            yield Requirement(
                "warning",
                f"The key {table}.{name} cannot be taken from the log, as it is of type {column.type}. So a "
                "run after any change compares the table whole. Name another primary_key if it has one.",
            )


def _of_foreign_keys(catalog: LogCatalog) -> Iterator[Requirement]:
    for parent, child in sorted({(key.parent, key.child) for key in catalog.foreign_keys}):
        if parent not in catalog.columns:
            yield Requirement(
                "warning",
                f"{child.table} refers to {'.'.join(parent)}, which this login cannot see. If that foreign "
                f"key cascades, most runs compare {child.table} whole. Grant SELECT on {'.'.join(parent)}.",
            )


def _refuse(requirements: Iterator[Requirement]) -> None:
    if failed := [requirement.message for requirement in requirements if requirement.status == "failed"]:
        raise ConfigError(" ".join(failed))


def _name(table: LoggedTable, default_database: str) -> TableName:
    return TableName(table.schema or default_database, table.name)


def _default_database(connection: sa.Connection) -> str:
    return connection.dialect.default_schema_name or ""


LOG = BinaryLog

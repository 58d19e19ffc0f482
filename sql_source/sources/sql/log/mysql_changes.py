"""Go through the binary log's events, and find each table's changed keys, or why they are unknown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from sql_source.sources.sql.log import mysql_catalog, mysql_events, mysql_keys, mysql_rows
from sql_source.sources.sql.log.base import Gap, LoggedTable, LogSink
from sql_source.sources.sql.log.mysql_catalog import DeclaredColumn, LogCatalog, TableName, Writes
from sql_source.sources.sql.log.mysql_events import DELETES, INSERTS, MALFORMED, UPDATES, Unreadable
from sql_source.sources.sql.log.mysql_rows import ABSENT, Image, RowReader
from sql_source.sources.sql.log.mysql_server import digest
from sql_source.sources.sql.log.mysql_statements import LoggedStatement

# XA transactions that are prepared and undecided, by a digest of their ids, with the tables that they write.
Prepared = Mapping[str, Sequence[TableName]]

_KEYS_A_BATCH = 50_000
_KEYS_FOR_THE_SERVER = 500_000  # beyond this many that only it can decode, a comparison is no slower
_MAPS_KEPT = 4096


@dataclass
class _Keys:
    """The keys of one table that wait to be decoded and handed over."""

    table: LoggedTable
    columns: list[DeclaredColumn]
    decoders: list[mysql_keys.Decoder] = field(default_factory=list)
    waiting: set[Image] = field(default_factory=set)
    for_server: set[tuple[Any, ...]] = field(default_factory=set)


@dataclass
class _Mapped:
    """A table as a TABLE_MAP event has it. Its images hold each of its keys, and then `referenced`."""

    name: TableName
    reader: RowReader | None = None  # None if its rows cannot be read, or are of no interest
    keys: list[tuple[_Keys, slice]] = field(default_factory=list)
    referenced: dict[str, int] = field(default_factory=dict)  # columns that foreign keys refer to


class ChangeFinder:
    """Give it each event in order, and then call `finish`."""

    def __init__(
        self,
        tables: Mapping[LoggedTable, TableName],
        catalog: LogCatalog,
        sink: LogSink,
        prepared: Prepared,
        undecided: Iterable[str],
        is_mariadb: bool,
    ) -> None:
        self.gaps: dict[LoggedTable, Gap] = {}
        self.has_given_up = False  # then every table has a gap, and further events do not matter
        self.prepared = dict(prepared)
        self.undecided = set(undecided)  # other XA transactions, until we see them end
        self._tables, self._catalog, self._sink, self._is_mariadb = tables, catalog, sink, is_mariadb
        self._keys: dict[LoggedTable, _Keys] = {}
        self._keys_waiting = 0
        self._maps: dict[bytes, _Mapped] = {}  # by the whole event, which is repeated for each statement
        self._by_id: dict[bytes, _Mapped] = {}
        self._writes = Writes()
        self._has_removals = False  # whether any table at all had an update or a delete
        self._in_transaction: set[TableName] = set()
        self._prepared_here: set[str] = set()  # those whose keys we have seen

    def add(self, kind: int, body: bytes) -> None:
        """Raises one of `MALFORMED` if the event may have changed any table."""
        if kind in mysql_events.ROWS:
            self._add_rows(kind, body)
        elif kind == mysql_events.TABLE_MAP:
            mapped = self._by_id[body[:6]] = self._maps.get(body) or self._map(body)
            self._in_transaction.add(mapped.name)
        elif kind == mysql_events.COMMIT:
            self._in_transaction.clear()
        elif kind == mysql_events.QUERY:
            if not body.endswith(b"\0BEGIN") or mysql_events.statement(body)[1] != b"BEGIN":
                self._add_statement(LoggedStatement(*mysql_events.statement(body)))
        elif kind == mysql_events.LOAD_DATA:
            self.give_up(Gap.STATEMENT)
        elif kind == mysql_events.XA_PREPARE:
            self._prepare(mysql_events.prepared_xid(body))
        elif kind not in mysql_events.HARMLESS:
            raise Unreadable

    def give_up(self, gap: Gap) -> None:
        self.gaps, self.has_given_up = dict.fromkeys(self._tables, gap) | self.gaps, True

    @property
    def has_questions(self) -> bool:
        """Whether `ask_server` has anything to do. It is known after `finish`."""
        has_texts = any(keys.for_server for keys in self._keys.values())
        return has_texts or any(map(self._writes.may_set_off, self._catalog.foreign_keys))

    def finish(self) -> None:
        self._flush()
        if self._has_removals:  # a table that we cannot see may have foreign keys of its own
            for name in self._catalog.tables - self._catalog.columns.keys():
                self._writes.add_unknown(name, self._catalog.foreign_keys)

    def ask_server(self, connection: sa.Connection) -> None:
        """Find what foreign keys have changed, and decode the keys that only the server can."""
        for name in mysql_catalog.cascades(connection, self._catalog.foreign_keys, self._writes):
            self._add_gap(name, Gap.CASCADE)
        for keys in self._keys.values():
            if keys.for_server and keys.table not in self.gaps:
                try:
                    values = [
                        mysql_keys.decode_on_server(connection, c, v) if mysql_keys.needs_server(c) else v
                        for c, v in zip(keys.columns, zip(*keys.for_server, strict=True), strict=True)
                    ]
                except ValueError:
                    self.gaps[keys.table] = Gap.NO_KEYS
                else:
                    self._hand_over(keys, values)

    def _map(self, body: bytes) -> _Mapped:
        if len(self._maps) == _MAPS_KEPT:
            self._maps.clear()
        name = self._catalog.name(*mysql_rows.table_name(body))
        mapped = self._maps[body] = _Mapped(name)
        if not (columns := self._catalog.columns.get(name)):
            return mapped
        try:
            fields = mysql_rows.table_fields(body)
        except MALFORMED:
            return mapped
        # MariaDB logs hidden columns too, after the others.
        declared = max(column.number for column in columns.values()) + 1
        if len(fields) < declared or (len(fields) > declared and not self._is_mariadb):
            return mapped
        wanted: list[int] = []
        for table in (table for table, its_name in self._tables.items() if its_name == name):
            key = [columns[c.lower()] for c in table.key if c.lower() in columns]
            decoders = [d for column in key if (d := mysql_keys.decoder(column, fields[column.number]))]
            if len(decoders) < len(table.key):
                return mapped
            keys = self._keys.setdefault(table, _Keys(table, key))
            keys.decoders = decoders  # if they differ from the last, DDL has made a gap
            mapped.keys.append((keys, slice(len(wanted), len(wanted) + len(key))))
            wanted += [column.number for column in key]
        for column in {c for key in self._catalog.foreign_keys if key.parent == name for c in key.referenced}:
            if column not in columns:
                return mapped
            if columns[column].number not in wanted:
                wanted.append(columns[column].number)
            mapped.referenced[column] = wanted.index(columns[column].number)
        mapped.reader = RowReader(fields, wanted)
        return mapped

    def _add_rows(self, kind: int, body: bytes) -> None:
        if not (mapped := self._by_id.get(body[:6])):
            raise Unreadable
        if kind not in INSERTS:
            self._has_removals = True
        if mapped.name not in self._catalog.tables:
            return
        if not mapped.reader:
            self._add_unknown(mapped.name, Gap.NO_KEYS)
            return
        images = mapped.reader.images(kind, body)
        if kind in DELETES:
            self._writes.deleted_from.add(mapped.name)
        elif kind in UPDATES:
            images[1::2] = map(_completed, images[::2], images[1::2])
            for column, place in mapped.referenced.items():
                if any(old[place] != new[place] for old, new in zip(images[::2], images[1::2], strict=True)):
                    self._writes.updated[mapped.name].add(column)
        for keys, part in mapped.keys:
            keys.waiting.update([image[part] for image in images])
            self._keys_waiting += len(images)
        if self._keys_waiting >= _KEYS_A_BATCH:
            self._flush()

    def _add_statement(self, statement: LoggedStatement) -> None:
        if (xid := statement.ended_xid()) is not None:
            self._decide(digest(xid), is_commit=not statement.is_rollback)
        elif statement.is_definition:
            for name in self._catalog.tables:
                if statement.may_name(*name):
                    self._add_unknown(name, Gap.TRUNCATED if statement.is_truncate else Gap.ALTERED)
        elif not statement.changes_no_rows:
            self.give_up(Gap.STATEMENT)

    def _prepare(self, xid: bytes | None) -> None:
        if xid is not None:
            self.prepared[digest(xid)] = sorted(self._in_transaction)
            self._prepared_here.add(digest(xid))
        self._in_transaction.clear()

    def _decide(self, xid: str, is_commit: bool) -> None:
        """An XA transaction's rows are logged when it is prepared, which may be before this read began."""
        tables = self.prepared.pop(xid, None)
        if is_commit:
            if tables is None:
                self.give_up(Gap.PREPARED)
            elif xid not in self._prepared_here:
                self._has_removals = True
                for name in tables:
                    self._add_unknown(name, Gap.PREPARED)
        self._prepared_here.discard(xid)
        self.undecided.discard(xid)

    def _add_unknown(self, name: TableName, gap: Gap) -> None:
        """Note that anything may have happened to a table's rows."""
        self._add_gap(name, gap)
        self._writes.add_unknown(name, self._catalog.foreign_keys)

    def _add_gap(self, name: TableName, gap: Gap) -> None:
        """The first reason stays, except that a TRUNCATE must be known, to allow the deletes after it."""
        found = {table: gap for table, its_name in self._tables.items() if its_name == name}
        self.gaps = self.gaps | found if gap is Gap.TRUNCATED else found | self.gaps

    def _flush(self) -> None:
        for keys in self._keys.values():
            if keys.waiting and keys.table not in self.gaps:
                try:
                    self._decode(keys)
                except (ValueError, OverflowError, IndexError):
                    self.gaps[keys.table] = Gap.NO_KEYS
            keys.waiting.clear()
        self._keys_waiting = 0

    def _decode(self, keys: _Keys) -> None:
        values = []
        for decode, raw in zip(keys.decoders, zip(*keys.waiting, strict=True), strict=True):
            if None in raw or ABSENT in raw:
                raise ValueError
            values.append(list(map(decode, raw)))
        if not any(map(mysql_keys.needs_server, keys.columns)):
            self._hand_over(keys, values)
        elif len(keys.for_server) < _KEYS_FOR_THE_SERVER:
            keys.for_server.update(zip(*values, strict=True))
        else:
            raise ValueError

    def _hand_over(self, keys: _Keys, values: Iterable[Sequence[Any]]) -> None:
        self._sink.add_keys(keys.table, list(map(mysql_keys.to_arrow, keys.columns, values)))


def _completed(before: Image, after: Image) -> Image:
    """A minimal image of an updated row has only the columns that were set."""
    if ABSENT not in after:
        return after
    return tuple(old if new is ABSENT else new for old, new in zip(before, after, strict=True))

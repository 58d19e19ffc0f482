"""PostgreSQL's log, by logical decoding with the built-in pgoutput.

The slot is only peeked at, over an ordinary connection, and is advanced after the commit. The publication has
the slot's name. https://www.postgresql.org/docs/current/logicaldecoding-explanation.html
"""

from __future__ import annotations

import io
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from sql_source.core.audit import LogRetention
from sql_source.core.errors import ConfigError, SourceError
from sql_source.core.info import megabytes
from sql_source.sources.sql.database import Cancelled, Database, Interrupted
from sql_source.sources.sql.dialects import postgres_errors, postgres_session
from sql_source.sources.sql.dialects.postgres_columns import quoted
from sql_source.sources.sql.log import pgoutput, postgres_tables
from sql_source.sources.sql.log.base import (
    Gap,
    LoggedTable,
    LogPosition,
    LogSink,
    Requirement,
    ServerLog,
)
from sql_source.sources.sql.log.postgres_tables import Family
from sql_source.sources.sql.selection import Selection, bound, comparable

_OLDEST_VERSION = 130_000  # the first that publishes partitioned tables, and can limit a slot
_SERVER = """
    SELECT CAST(current_setting('server_version_num') AS int) AS version,
        current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby,
        quote_ident(current_user) AS login,
        (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user) OR EXISTS (
            SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')
        ) AS may_replicate,
        has_database_privilege(current_database(), 'CREATE') AS may_create,
        CAST(current_setting('max_replication_slots') AS int)
            - (SELECT count(*) FROM pg_replication_slots) AS free_slots,
        pg_size_bytes(current_setting('max_slot_wal_keep_size', true)) AS keep_limit,
        p.oid IS NOT NULL AS has_publication, pg_has_role(pubowner, 'USAGE') AS owns_publication,
        pubinsert AND pubupdate AND pubdelete AND pubtruncate
            AND (to_jsonb(p) ->> 'pubviaroot') IS DISTINCT FROM 'true' AS publishes_all,
        slot_name IS NOT NULL AS has_slot,
        restart_lsn IS NOT NULL AND (to_jsonb(s) ->> 'wal_status') IS DISTINCT FROM 'lost'
            AND (to_jsonb(s) ->> 'invalidation_reason') IS NULL AS is_slot_valid,
        CAST(confirmed_flush_lsn - '0/0' AS bigint) AS confirmed,
        CAST(restart_lsn - '0/0' AS bigint) AS oldest,
        CASE WHEN NOT pg_is_in_recovery()
            THEN CAST(pg_current_wal_flush_lsn() - '0/0' AS bigint) END AS flushed
    FROM (SELECT) one LEFT JOIN pg_publication p ON pubname = :name
        LEFT JOIN pg_replication_slots s ON slot_name = :name
"""
_WRITTEN_AND_FLUSHED = """
    SELECT CAST(pg_current_wal_insert_lsn() - '0/0' AS bigint),
        CAST(pg_current_wal_flush_lsn() - '0/0' AS bigint)
"""
_SNAPSHOT = "SELECT CAST(txid_current_snapshot() AS text), set_config('client_encoding', 'UTF8', true)"
_PEEK = """
    COPY (SELECT data FROM pg_logical_slot_peek_binary_changes(
        '{name}', '{end}', NULL, 'proto_version', '1', 'publication_names', '{name}'
    )) TO STDOUT (FORMAT binary)
"""
_ADVANCE = """
    SELECT pg_replication_slot_advance(slot_name, CAST(:place AS pg_lsn)) FROM pg_replication_slots
    WHERE slot_name = :name AND restart_lsn IS NOT NULL AND CAST(:place AS pg_lsn) > confirmed_flush_lsn
"""
# An advance frees only the log from before the previous one. A second, to the same place, frees the rest.
_FREE = """
    SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn) FROM pg_replication_slots
    WHERE slot_name = :name
"""
_OUR_SLOTS = """
    SELECT slot_name AS name, database, CAST(restart_lsn - '0/0' AS bigint) AS oldest
    FROM pg_replication_slots WHERE starts_with(slot_name, 'sql_source_') AND restart_lsn IS NOT NULL
    ORDER BY 1
"""
# Sort the keys and walk the index. The planner's own choices cost the server two to three times as much.
_BY_INDEX = """
    SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_hashagg = off;
    SET LOCAL jit = off; SET LOCAL work_mem = '32MB'
"""
_PUBLISHED = """
    SELECT nspname, relname, CAST(current_setting('server_version_num') AS int)
    FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid JOIN pg_class c ON c.oid = prrelid
        JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pubname = :name AND pg_has_role(pubowner, 'USAGE')
"""
_DROP_SLOT = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{}'"
_CREATE_SLOT = "SELECT pg_create_logical_replication_slot('{}', 'pgoutput')"
# Each open transaction that has written, and whether it may have written to one of some relations.
_WRITERS = """
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT CAST(CAST(own.transactionid AS text) AS bigint), EXISTS (
        SELECT FROM locks l WHERE l.virtualtransaction = own.virtualtransaction
            AND l.mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock')
            AND CAST(l.relation AS bigint) = ANY (CAST(:relations AS bigint[]))
            AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
    )
    FROM locks own WHERE own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
"""
_TAKEN = ("55006", "42710", "23505")  # another run is using the slot, or has just created it
_UNDECODABLE = (
    *("42704", "55000", "58P01"),  # the slot is gone or invalid, or a file of its log is gone
    *("22021", "22P05", "53400", "54000"),  # text that is not UTF-8, temp_file_limit, a row of 1 GB
)
_WRITER_WAIT = 2  # seconds in a run, for the transactions that were open when their tables were published
_FLUSH_WAIT = 2  # seconds
_PAUSE = 0.02  # seconds
_BUFFER = 2**20
_EPOCH = 2**32


@dataclass(frozen=True)
class _Place:
    """A `LogPosition`."""

    lsn: int
    timeline: int | None
    digest: str  # of the table's `Family`
    # Transactions whose changes to the table may be in neither the log nor the copy.
    writers: tuple[int, ...] = ()

    def to_text(self) -> LogPosition:
        return json.dumps(
            {"lsn": self.lsn, "timeline": self.timeline, "digest": self.digest, "writers": self.writers}
        )

    @classmethod
    def from_text(cls, text: LogPosition | None) -> _Place:
        data = json.loads(text or "{}")
        return cls(
            data.get("lsn", 0), data.get("timeline"), data.get("digest", ""), (*data.get("writers", ()),)
        )


class _Visibility:
    """Finds the first commit in the log that a snapshot does not see yet."""

    def __init__(self, snapshot: str, end: int) -> None:
        _, newest, running = snapshot.split(":")
        self._next, self._running = int(newest), {int(each) % _EPOCH for each in running.split(",") if each}
        self.end = end

    def note(self, commit: int, transaction: int) -> None:
        if transaction in self._running or (transaction - self._next) % _EPOCH < _EPOCH // 2:
            self.end = min(self.end, commit)


class _Into(io.RawIOBase):
    """Lets a buffer that is written in C gather the driver's rows for the decoder."""

    def __init__(self, decoder: pgoutput.KeyDecoder) -> None:
        self._decoder = decoder

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._decoder.write(data)
        return len(data)


class _Undecodable(SourceError):
    """The slot cannot be decoded from where it stands."""


class PostgresLog(ServerLog):
    keys_a_statement = 250_000

    def __init__(self, database: Database, name: str, *, may_write: bool) -> None:
        super().__init__(database, name, may_write=may_write)
        self._retention: LogRetention | None = None
        self._families: dict[tuple[str | None, str], Family] = {}  # of the tables that were read
        self._patience = float(_WRITER_WAIT)
        self._end: int | None = None
        self._is_slot_unusable = False
        self._no_slot: SourceError | None = None  # one table's wait for a new slot is enough

    def requirements(self, tables: Sequence[LoggedTable]) -> list[Requirement]:
        with self._session("check its log") as connection:
            server = self._server(connection)
            is_new_enough = server.version >= _OLDEST_VERSION
            families = (
                [*postgres_tables.describe(connection, tables, self.name).values()] if is_new_enough else []
            )
            slots = connection.exec_driver_sql(_OUR_SLOTS).all() if is_new_enough else []
        obstacles = [family.obstacle(server.version) for family in families]
        possible = [family for family, obstacle in zip(families, obstacles, strict=True) if not obstacle]
        failures = [*self._missing_settings(server), *obstacles, self._missing_ownership(server, possible)]
        found = [Requirement("failed", message) for message in failures if message]
        if is_new_enough and server.keep_limit < 0:
            unlimited = (
                "max_slot_wal_keep_size is unlimited, so the log fills the source's disk if runs stop. Set "
                "what the disk can spare: ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; "
                "SELECT pg_reload_conf();"
            )
            found.append(Requirement("warning", unlimited))
        return found if server.is_standby else [*found, *self._large_slots(server, slots)]

    def start(self, table: LoggedTable) -> LogPosition | None:
        timeline = self._timeline()
        with self._session(f"follow {table} in its log") as connection:
            server = self._ready_server(connection)
            family = self._family(connection, table)
            if obstacle := family.obstacle(server.version):
                raise ConfigError(obstacle)
            if ownership := self._missing_ownership(server, [family]):
                raise ConfigError(ownership)
            has_slot = server.has_publication and server.is_slot_valid and not self._is_slot_unusable
            if family.unpublished or not has_slot:
                if not self.may_write:
                    return None
                self._subscribe(connection, server, family, has_slot=has_slot)
                family = self._family(connection, table)
            lsn = self._end_of_log(connection)
            writers = self._wait_for_writers(connection, family)
        return _Place(lsn, timeline, family.digest, writers).to_text()

    def read(self, tables: Sequence[LoggedTable], sink: LogSink) -> Mapping[LoggedTable, LogPosition]:
        timeline, self._end = self._timeline(), None
        try:
            with self._session("read its log") as connection:
                server = self._ready_server(connection)
                end = self._end_of_log(connection)
                families = postgres_tables.describe(connection, tables, self.name)
                followed: dict[LoggedTable, Family] = {}
                for table in tables:
                    if gap := self._gap(table, families.get(table), server, timeline):
                        sink.add_gap(table, gap)
                    # A TRUNCATE alters a table too, and only the log tells it from other changes.
                    if gap in (None, Gap.ALTERED) and table in families:
                        followed[table] = families[table]
                writers = self._late_writers(connection, followed, sink)
                if followed and end > server.confirmed:
                    end = self._decode(connection, followed, end, sink)
                    server = self._server(connection)  # another run may have advanced the slot meanwhile
        except (Cancelled, _Undecodable):
            # Another try would end alike, and so might an advance. A new slot needs no decoding.
            self._is_slot_unusable = True
            for table in tables:
                sink.add_gap(table, Gap.UNREADABLE)
            return {}
        self._families |= {table.full_name: family for table, family in followed.items()}
        return {
            table: _Place(end, timeline, family.digest, writers.get(table, ())).to_text()
            for table, family in followed.items()
            if not self._gap(table, family, server, timeline)
        }

    def matching(self, rows: Selection, keys: pa.Table) -> Selection:
        """The keys go back as the server's own text, so it finds them whatever their types."""
        assert isinstance(rows.source, sa.Table)
        types, names = self._families[rows.source.schema, rows.source.name].types, keys.column_names
        arrays = [sa.cast(bound(_array(keys[name])), _Named(f"{types[name]}[]")) for name in names]
        columns = list(map(rows.column, names))
        values = (sa.func.unnest(array, type_=c.type) for array, c in zip(arrays, columns, strict=True))
        return rows.where(sa.tuple_(*columns).in_(sa.select(*map(comparable, values))))

    @contextmanager
    def reading(self, rows: Selection, statements: int) -> Iterator[sa.Connection]:
        assert isinstance(rows.source, sa.Table)
        with self.database.reading(rows) as connection:
            if statements > 1:
                connection.rollback()
                postgres_session.begin(
                    connection, self.database.dialect.timeouts, locking=quoted(connection, rows.source)
                )
                self.database.dialect.begin_read(connection, rows)
            if connection.exec_driver_sql("SELECT pg_is_in_recovery()").scalar_one():  # it may lag the log
                raise SourceError(
                    f"Source {self.database}: a standby answered, and not the server whose log was read. "
                    "If the address balances load, give that of the primary."
                )
            if self._families[rows.source.schema, rows.source.name].has_index_on_key:
                connection.exec_driver_sql(_BY_INDEX)
            yield connection

    def retention(self) -> LogRetention | None:
        return self._retention

    def acknowledge(self, needed: Iterable[LogPosition]) -> None:
        """A place that is lost already holds the slot still, as another run may be comparing its table."""
        places = [_Place.from_text(position).lsn for position in needed]
        with self._session("release its log") as connection:
            self._protect_writers(connection)
            facts = {
                "name": self.name,
                "place": _lsn(min(places) if places else self._end_of_log(connection)),
            }
            if connection.execute(sa.text(_ADVANCE), facts).first():
                connection.execute(sa.text(_FREE), {"name": self.name})

    def remove(self, leaving: Sequence[LoggedTable], *, is_last: bool) -> None:
        with self._session("remove the replication slot and publication") as connection:
            server = self._server(connection)
            if is_last and server.has_slot:
                connection.exec_driver_sql(_DROP_SLOT.format(self.name))
            if is_last and server.has_publication:
                self._commit(connection, f"DROP PUBLICATION IF EXISTS {self.name}")
            elif server.owns_publication:
                self._unpublish(connection, postgres_tables.describe(connection, leaving, self.name).values())

    @classmethod
    def removal_sql(cls, name: str) -> Iterator[str]:
        yield f"{_DROP_SLOT.format(name)};"
        yield f"DROP PUBLICATION IF EXISTS {name};"

    # What the server needs

    def _server(self, connection: sa.Connection) -> sa.Row[Any]:
        server = connection.execute(sa.text(_SERVER), {"name": self.name}).one()
        if server.is_slot_valid and not (server.is_standby or self._retention):
            self._retention = _retention(server, server.oldest)
        return server

    def _missing_settings(self, server: sa.Row[Any]) -> Iterator[str]:
        if server.version < _OLDEST_VERSION:
            yield 'changes="log" needs PostgreSQL 13 or later. Set changes="scan".'
        if not (driver := self.database.engine.dialect.driver).startswith("psycopg"):
            yield f"The log cannot be read through {driver}. Start the URL with postgresql://."
        if server.is_standby:
            yield 'The source is a standby. Read the log from the primary, or set changes="scan".'
        if server.wal_level != "logical":
            yield (
                f"wal_level is {server.wal_level}, so the log holds no keys. Restart the server after: "
                "ALTER SYSTEM SET wal_level = logical;"
            )
        if not server.has_slot and server.free_slots < 1:
            yield "No replication slot is free. Drop an unused one, or raise max_replication_slots."
        if not server.may_replicate:
            yield (
                "This login may not read the log. Have an administrator run: "
                f"ALTER ROLE {server.login} REPLICATION;"
            )
        if server.publishes_all is False:
            yield (
                f"The publication leaves changes out. Run: ALTER PUBLICATION {self.name} "
                "SET (publish = 'insert, update, delete, truncate', publish_via_partition_root = false);"
            )

    def _large_slots(self, server: sa.Row[Any], slots: Sequence[sa.Row[Any]]) -> Iterator[Requirement]:
        """Those of other pipelines too, since nothing else may be left to tell of a forgotten one."""
        for slot in slots:
            if (kept := _retention(server, slot.oldest)).is_much:
                whose = "This pipeline's" if slot.name == self.name else "Another pipeline's"
                yield Requirement(
                    "warning",
                    f"{whose} slot keeps {megabytes(kept.size)} of log. Run that pipeline. If it is retired, "
                    f"run in database {slot.database}: {' '.join(self.removal_sql(slot.name))}",
                )

    def _ready_server(self, connection: sa.Connection) -> sa.Row[Any]:
        server = self._server(connection)
        if missing := " ".join(self._missing_settings(server)):
            raise ConfigError(missing)
        return server

    def _missing_ownership(self, server: sa.Row[Any], families: Sequence[Family]) -> str | None:
        members = [member for family in families for member in family.unpublished]
        may_publish = server.owns_publication if server.has_publication else server.may_create
        if not members or (may_publish and all(member.is_ours for member in members)):
            return None
        return (
            "Only a table's owner, with CREATE on the database, may publish it. A published table must keep "
            "its primary key, or its UPDATEs and DELETEs fail. Have an administrator run: "
            f"{self._publishing(server, members)};"
        )

    def _publishing(self, server: sa.Row[Any], members: Sequence[sa.Row[Any]]) -> str:
        """The statements for several tables may be run one after another, each as if it were the first."""
        create = f"DO $$BEGIN CREATE PUBLICATION {self.name}; EXCEPTION WHEN duplicate_object THEN END$$"
        add = f"ALTER PUBLICATION {self.name} ADD TABLE {_only(members)}"
        return "; ".join([create] * (not server.has_publication) + [add] * bool(members))

    # Beginning and ending

    def _family(self, connection: sa.Connection, table: LoggedTable) -> Family:
        if not (family := postgres_tables.describe(connection, [table], self.name).get(table)):
            raise SourceError(f"Source {self.database}: {table} has been dropped or renamed.")
        return family

    def _subscribe(
        self, connection: sa.Connection, server: sa.Row[Any], family: Family, *, has_slot: bool
    ) -> None:
        """The publication comes first, since a slot cannot decode past a time when it was not there."""
        if self._no_slot:
            raise self._no_slot
        if server.has_slot and not has_slot:
            connection.exec_driver_sql(_DROP_SLOT.format(self.name))
        if family.unpublished or not server.has_publication:
            self._commit(connection, self._publishing(server, family.unpublished))
        if not has_slot:
            try:
                connection.exec_driver_sql(_CREATE_SLOT.format(self.name))
            except sa.exc.DBAPIError as error:
                if postgres_errors.trouble(error.orig or error) != "locked":
                    raise
                self._no_slot = SourceError(
                    f"Source {self.database}: a new replication slot waits for every transaction that has "
                    "written to end, and one is still open. End it, or raise lock_timeout."
                )
                raise self._no_slot from None
            self._is_slot_unusable, self._end = False, None
            self._retention = self._retention or _retention(server, server.flushed)

    def _protect_writers(self, connection: sa.Connection) -> None:
        """Stop publishing a table that has lost its key, since the server now refuses each UPDATE of it."""
        if published := connection.execute(sa.text(_PUBLISHED), {"name": self.name}).all():
            tables = [LoggedTable(schema, name, ()) for schema, name, _ in published]
            families = postgres_tables.describe(connection, tables, self.name).values()
            self._unpublish(
                connection, [each for each in families if each.endangers_writers(published[0][2])]
            )

    def _unpublish(self, connection: sa.Connection, families: Iterable[Family]) -> None:
        if members := [member for family in families for member in family.members if member.is_published]:
            self._commit(connection, f"ALTER PUBLICATION {self.name} DROP TABLE {_only(members)}")

    def _commit(self, connection: sa.Connection, statement: str) -> None:
        """Commit a statement, and go on in a read-only transaction."""
        timeouts = self.database.dialect.timeouts
        connection.rollback()
        postgres_session.begin(connection, timeouts, may_write=True)
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
        connection.commit()
        postgres_session.begin(connection, timeouts)

    def _wait_for_writers(self, connection: sa.Connection, family: Family) -> tuple[int, ...]:
        """Wait a little for the transactions that are writing to a table now, and return those that go on.

        What they wrote before it was published is not in the log, and no snapshot sees it until they end.
        """
        facts = {"relations": [member.oid for member in family.members]}
        writers = {each for each, has_written in connection.execute(sa.text(_WRITERS), facts) if has_written}
        while writers and self._patience > 0:
            time.sleep(_PAUSE)
            self._patience -= _PAUSE
            writers &= set(connection.scalars(sa.text(_WRITERS), facts))
        return tuple(sorted(writers))

    def _late_writers(
        self, connection: sa.Connection, tables: Iterable[LoggedTable], sink: LogSink
    ) -> dict[LoggedTable, tuple[int, ...]]:
        """Those that `start` gave up on, and that are still open. Once one ends, its table is compared."""
        late = {table: writers for table in tables if (writers := _Place.from_text(table.since).writers)}
        running = set(connection.scalars(sa.text(_WRITERS), {"relations": []})) if late else set()
        for table, writers in late.items():
            if not running.issuperset(writers):
                sink.add_gap(table, Gap.LATE_WRITER)
        return {table: tuple(sorted(running.intersection(writers))) for table, writers in late.items()}

    # Reading

    def _timeline(self) -> int | None:
        position = self.database.server_position()
        return position.timeline if position else None

    def _gap(
        self, table: LoggedTable, family: Family | None, server: sa.Row[Any], timeline: int | None
    ) -> Gap | None:
        since = _Place.from_text(table.since)
        if since.timeline != timeline or since.lsn > server.flushed:
            return Gap.OTHER_SERVER
        if not (server.has_publication and server.is_slot_valid) or since.lsn < server.confirmed:
            return Gap.LOST
        if not family or family.digest != since.digest or family.obstacle(server.version):
            return Gap.ALTERED
        return None

    def _end_of_log(self, connection: sa.Connection) -> int:
        """A place after every commit so far, up to which the log can be decoded. A run's tables share it.

        Only flushed log can be decoded. The flushed part may lack asynchronous commits, and may end within a
        record, for which decoding would wait up to 15 s. Any commit, even of nothing, has the rest flushed.
        """
        if self._end is None:
            written, flushed = connection.exec_driver_sql(_WRITTEN_AND_FLUSHED).one()
            if flushed < written:
                self._commit(connection, "SELECT txid_current()")
            deadline = time.monotonic() + _FLUSH_WAIT
            while flushed < written and time.monotonic() < deadline:
                time.sleep(_PAUSE)
                _, flushed = connection.exec_driver_sql(_WRITTEN_AND_FLUSHED).one()
            self._end = int(min(written, flushed))
        return self._end

    def _decode(
        self, connection: sa.Connection, tables: Mapping[LoggedTable, Family], end: int, sink: LogSink
    ) -> int:
        """Send the keys up to `end` to the sink, and return the position that they reach."""
        by_oid: dict[int, list[LoggedTable]] = {}
        for table, family in tables.items():
            for leaf in family.leaves:
                by_oid.setdefault(leaf.oid, []).append(table)
        visibility = _Visibility(connection.exec_driver_sql(_SNAPSHOT).scalar_one(), end)
        decoder = pgoutput.KeyDecoder(by_oid, sink, visibility.note)
        statement, driver = (
            _PEEK.format(name=self.name, end=_lsn(end)),
            connection.connection.driver_connection,
        )
        assert driver
        try:
            with io.BufferedWriter(_Into(decoder), _BUFFER) as buffer, driver.cursor() as cursor:
                if connection.dialect.driver == "psycopg2":
                    cursor.copy_expert(statement, buffer)
                else:
                    with cursor.copy(statement) as rows:
                        buffer.writelines(rows)
            decoder.finish()
        except Exception as error:
            if isinstance(error, pgoutput.Malformed) or postgres_errors.report(error).code in _UNDECODABLE:
                raise _Undecodable from None
            raise
        return visibility.end

    @contextmanager
    def _session(self, doing: str) -> Iterator[sa.Connection]:
        with self.database.connect(doing) as connection:
            try:
                yield connection
            except Exception as error:
                if postgres_errors.report(getattr(error, "orig", None) or error).code in _TAKEN:
                    raise Interrupted(
                        f"Source {self.database}: another session is using the replication slot {self.name}."
                    ) from None
                raise


class _Named(sa.types.UserDefinedType[Any]):
    """A type by the server's own name for it."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: Any) -> str:
        return self.name.replace("%", "%%")


def _retention(server: sa.Row[Any], oldest: int) -> LogRetention:
    return LogRetention(
        max(server.flushed - oldest, 0), server.keep_limit if server.keep_limit >= 0 else None
    )


def _array(texts: pa.ChunkedArray) -> str:
    escaped = pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"')
    return '{"' + '","'.join(escaped.to_pylist()) + '"}'


def _only(members: Iterable[sa.Row[Any]]) -> str:
    """Without ONLY, the tables that inherit from each would be published too, though they have no key."""
    return ", ".join(dict.fromkeys(f"ONLY {member.name}" for member in members))


def _lsn(place: int) -> str:
    return f"{place >> 32:X}/{place & 0xFFFFFFFF:X}"


LOG = PostgresLog

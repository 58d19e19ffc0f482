"""A distant source costs few round trips and is read on several connections, with the same result."""

import itertools
import logging
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

import sql_source
from benchmarks.slow_link import Link, slow_link
from sql_source import incremental, sql_database, sql_table
from sql_source.pipelines import committer
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.reader import Reader
from tests.pipelines.copies import ids, pipeline, query

DISTANT = Link(round_trip=0.005)


@pytest.fixture(params=["postgres", "mysql"])
def server(request):
    return request.getfixturevalue(request.param)


def make(db, tables):
    for n in tables:
        db.run(
            f"CREATE TABLE t{n:02} (id integer PRIMARY KEY, at date)",
            f"INSERT INTO t{n:02} VALUES (1, '2020-01-01'), (2, '2020-06-01'), ({n + 3}, '2021-01-01')",
        )


def with_cursors(url, **options):
    source = sql_database(url, **options)
    for resource in source.resources.values():
        resource.apply_hints(incremental=incremental("at"))
    return source


def logins(proxy):
    return sum(b"sql-source" in request or b"_client_name" in request for request in proxy.requests)


def test_each_further_table_costs_few_round_trips(server):
    def idle_trips(proxy):
        for _ in range(2):
            proxy.requests.clear()
            pipeline().run(with_cursors(proxy.url, max_connections=1))
        return len(proxy.requests)

    with slow_link(server.url, Link()) as proxy:
        make(server, range(2))
        few = idle_trips(proxy)
        make(server, range(2, 22))
        many = idle_trips(proxy)
    assert round((many - few) / 20) == {"postgres": 1, "mysql": 4}[server.kind]


def test_each_further_table_costs_a_destination_few_round_trips(sqlite, server, monkeypatch):
    monkeypatch.setattr(committer, "_BATCH_SECONDS", 600)  # or the number of commits would vary

    def trips(proxy, dataset):
        """Of a first load, an idle run, and a count of the rows."""
        copy, counts = sql_source.pipeline("p", sql_source.destinations.sqlalchemy(proxy.url), dataset), []
        for _ in range(2):
            proxy.requests.clear()
            copy.run(with_cursors(sqlite.url))
            counts.append(len(proxy.requests))
        assert {rows for _, rows in copy.dataset().row_counts().fetchall()} == {3}
        server.run(f"DROP SCHEMA {dataset}" + " CASCADE" * (server.kind == "postgres"))
        return *counts, len(proxy.requests) - counts[-1]

    with slow_link(server.url, Link()) as proxy:
        make(sqlite, range(1))
        few = trips(proxy, f"few_{uuid.uuid4().hex}")
        make(sqlite, range(1, 21))
        many = trips(proxy, f"many_{uuid.uuid4().hex}")
    each = [(more - fewer) / 20 for fewer, more in zip(few, many, strict=True)]
    # A further connection's login may add a little.
    assert each == pytest.approx({"postgres": [4, 3, 0], "mysql": [3, 9, 0]}[server.kind], abs=0.9)


def test_distant_tables_are_read_side_by_side(server):
    make(server, range(12))
    with slow_link(server.url, DISTANT) as proxy:
        pipeline().run(with_cursors(proxy.url))
        assert logins(proxy) == 4
        server.run("DELETE FROM t07 WHERE id = 1")
        info = pipeline().run(with_cursors(proxy.url))
    assert list(info.tables) == [f"t{n:02}" for n in range(12)]
    assert [ids(f"t{n:02}") for n in (0, 7, 11)] == [[1, 2, 3], [2, 10], [1, 2, 14]]


def test_the_users_code_stays_on_their_thread(postgres):
    make(postgres, range(8))
    threads = set()

    def note(given, *_):
        threads.add(threading.current_thread())
        return given

    with slow_link(postgres.url, DISTANT) as proxy:
        source = sql_database(proxy.url)
        source.t05.add_map(note)
        source.t06.add_check(lambda chunk, state: bool(note(chunk)), name="hook")
        pipeline().run(source)
        pipeline().run(sql_database(proxy.url, query_adapter_callback=note))
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("limit", [1, 2])
def test_a_login_with_few_connections_is_kept_to_them(postgres, limit, caplog):
    make(postgres, range(10))
    login = f"few_{uuid.uuid4().hex[:8]}"
    postgres.run(
        f"CREATE ROLE {login} LOGIN PASSWORD 'pw' CONNECTION LIMIT {limit}",
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {login}",
    )
    url = sa.make_url(postgres.url).set(username=login, password="pw").render_as_string(hide_password=False)
    with slow_link(url, DISTANT) as proxy, caplog.at_level(logging.WARNING):
        info = pipeline().run(sql_database(proxy.url))
    assert [table.rows_loaded for table in info.tables.values()] == [3] * 10
    assert "Trying again" not in caplog.text


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_read_that_waits_on_another_thread(postgres, monkeypatch, ctrl_c):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__LOCK_TIMEOUT", "100")
    make(postgres, range(6))
    with slow_link(postgres.url, DISTANT) as proxy, postgres.engine.connect() as other:
        other.exec_driver_sql("BEGIN; LOCK TABLE t05")

        def interrupt():
            while not postgres.rows(
                "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 't05'::regclass"
            ):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        started = time.monotonic()
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            pipeline().run(sql_database(proxy.url))
        assert time.monotonic() - started < 90  # it did not wait for the lock's time-out
        other.exec_driver_sql("ROLLBACK")


def make_large(postgres):
    postgres.run(
        "CREATE TABLE t WITH (fillfactor = 10) AS SELECT id, 0 AS moved FROM generate_series(1, 30000) id",
        "ANALYZE t",
    )


def before_each_piece(monkeypatch, action):
    """Call `action` with the server's process id of each session that is about to read a piece."""
    read = Reader.chunks_on

    def chunks_on(self, connection, selection, **options):
        if selection.filters:
            action(connection.connection.driver_connection.info.backend_pid)
        return read(self, connection, selection, **options)

    monkeypatch.setattr(Reader, "chunks_on", chunks_on)


@pytest.mark.parametrize("connections", [2, 4])
def test_a_large_table_on_a_slow_link_is_read_on_every_connection_in_one_snapshot(
    postgres, monkeypatch, connections
):
    make_large(postgres)
    sessions, turn = [], threading.Lock()

    def write(session):
        with turn:
            sessions.append(session)
            postgres.run("UPDATE t SET moved = moved + 1 WHERE id % 500 = 0")

    before_each_piece(monkeypatch, write)
    with slow_link(postgres.url, Link(bytes_per_second=1e6)) as proxy:
        pipeline().run(sql_database(proxy.url, max_connections=connections))
    assert (len(sessions) > 20, len(set(sessions))) == (True, connections)
    assert ids() == list(range(1, 30001))
    assert query("SELECT DISTINCT moved FROM data.t") == [(0,)]


def test_losing_the_connection_that_holds_the_snapshot_mixes_no_snapshots(postgres, monkeypatch):
    make_large(postgres)
    turns = itertools.count()

    def drop_the_holder(session):
        if threading.current_thread() is threading.main_thread() and next(turns) == 2:
            postgres.run("UPDATE t SET moved = 1", f"SELECT pg_terminate_backend({session}, 60000)")

    before_each_piece(monkeypatch, drop_the_holder)
    with slow_link(postgres.url, Link(bytes_per_second=1e6)) as proxy:
        pipeline().run(sql_table(proxy.url, "t"))
    assert query("SELECT moved, count(*), count(DISTINCT id) FROM data.t GROUP BY 1") == [(1, 30000, 30000)]


def test_a_project_that_cannot_keep_pieces_reads_a_slow_link_on_one_connection(postgres, project):
    make_large(postgres)
    (project / "file").touch()
    with slow_link(postgres.url, Link(bytes_per_second=1e6)) as proxy:
        pipeline(pipelines_dir="file/pipelines").run(sql_table(proxy.url, "t"))
    assert len(ids()) == 30000


def test_an_address_that_leads_to_several_servers_is_read_on_one(postgres, shared_logging_postgres):
    """Or a replica that lags would be read, and another's position saved."""
    make(postgres, range(8))
    with (
        shared_logging_postgres.database() as replica,
        slow_link(postgres.url, DISTANT) as first,
        slow_link(replica.url, DISTANT) as second,
    ):
        make(replica, range(8))
        replica.run(*(f"DELETE FROM t{n:02} WHERE id = 1" for n in range(8)))
        servers = itertools.cycle([sa.make_url(first.url), sa.make_url(second.url)])
        source = sql_database(first.url)
        source.t00.source.database.close()

        @sa.event.listens_for(source.t00.source.database.engine, "do_connect")
        def balance(_dialect, _record, _arguments, options):
            url = next(servers)
            options.update(port=url.port, dbname=url.database)

        pipeline().run(source)
    assert len({len(ids(f"t{n:02}")) for n in range(2, 8)}) == 1


def test_counting_the_connections_does_not_wait_for_one_that_is_being_opened(postgres):
    database, is_opening, may_go_on = Database.of(postgres.url), threading.Event(), threading.Event()

    @sa.event.listens_for(database.engine, "checkout")
    def stall_the_first(*_):
        if not is_opening.is_set():
            is_opening.set()
            may_go_on.wait()

    def read():
        with database.connect():
            pass

    with closing(database), ThreadPoolExecutor(2) as threads:
        threads.submit(read)
        is_opening.wait()
        try:
            assert threads.submit(database.open_connections).result(5) == 4
        finally:
            may_go_on.set()

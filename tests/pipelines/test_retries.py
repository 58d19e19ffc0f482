"""A source that drops, deadlocks or cancels a read. The servers and their errors are real."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from sql_source import SourceError
from sql_source.sources.sql import retry
from tests.pipelines.copies import copied, ids, load, pipeline, query, table
from tests.pipelines.gates import gated, loading, numbers, slowed, until
from tests.servers import IS_MARIADB, PASSWORD, postgres_server, postgres_standby

ROWS = [(i, i) for i in range(200)]


@pytest.fixture(params=["postgres", "mysql"])
def server(request):
    db = request.getfixturevalue(request.param)
    numbers(db, len(ROWS))
    return db


def limit_statements(db, seconds):
    """The URL of a login whose statements time out."""
    if db.kind == "postgres":
        return f"{db.url}?options=-c%20statement_timeout%3D{int(seconds * 1000)}"
    limit = f"max_statement_time%3D{seconds}" if IS_MARIADB else f"max_execution_time%3D{int(seconds * 1000)}"
    return f"{db.url}?init_command=SET%20{limit}"


@pytest.mark.parametrize("drops", [1, 3])
def test_a_dropped_connection_is_retried_and_repeats_no_row(server, drops):
    gated(server, 150)
    with loading(server, table(server, name="v", key="id"), write_disposition="append") as (gate, done):
        for _ in range(drops):  # the third finds the read in pieces
            gate.drop_next_reader()
    assert done.result().rows_read == len(ROWS)
    assert copied(name="v") == ROWS


def test_retries_are_bounded_and_leave_the_old_table(server, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__RETRIES", "1")
    gated(server, 150)
    load(table(server, name="v"))
    server.run("DELETE FROM t WHERE id < 100")
    with loading(server, table(server, name="v")) as (gate, done):
        gate.drop_next_reader()
        gate.drop_next_reader()
    with pytest.raises(SourceError, match=r"Gave up after 2 attempts.*sql_database\.retries") as raised:
        done.result()
    assert PASSWORD not in str(raised.value)
    assert copied(name="v") == ROWS


def test_a_server_that_refuses_connections_for_a_while_after_a_drop(postgres, shared_postgres, monkeypatch):
    numbers(postgres, len(ROWS))
    gated(postgres, 150)
    allow, pauses = f"ALTER DATABASE {postgres.engine.url.database} ALLOW_CONNECTIONS", []

    def pause(seconds):
        pauses.append(seconds)
        shared_postgres.admin.run(f"{allow} {len(pauses) == 3}")

    monkeypatch.setattr(retry, "time", type("Clock", (), {"sleep": pause}))
    with loading(postgres, table(postgres, name="v")) as (gate, done):
        gate.drop_next_reader()
    assert done.result().rows_loaded == len(ROWS)
    assert pauses == [0.2, 0.4, 0.8]


def test_a_deadlock_is_retried(postgres):
    numbers(postgres, len(ROWS))
    gated(postgres, 150)
    with ThreadPoolExecutor(1) as thread, postgres.engine.connect() as rival:
        rival.exec_driver_sql("SET deadlock_timeout = '1h'; SELECT pg_advisory_xact_lock(2)")
        with loading(postgres, table(postgres, name="v")) as (gate, done):
            gate.next_reader()
            locked = thread.submit(rival.exec_driver_sql, "LOCK TABLE t")
            until(
                lambda: postgres.rows("SELECT 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")
            )
            gate.open()  # the reader holds t and now wants lock 2, which the rival holds
            locked.result()  # so this returns only once the reader has been thrown out
            rival.rollback()
    assert done.result().rows_loaded == len(ROWS)
    assert copied(name="v") == ROWS


def test_a_statement_time_out_is_met_with_pieces(server):
    slowed(server, "PERFORM pg_sleep(0.006)", "DO SLEEP(0.006)")
    server.url = limit_statements(server, 1)
    load(table(server, "id", name="v", key="id"))
    assert copied(name="v") == ROWS
    assert pipeline().state["tables"]["v"]["mark"] == 199


def test_pieces_shrink_and_a_cursor_that_is_slow_to_ask_for_is_asked_piece_by_piece(postgres, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "200")
    numbers(postgres, len(ROWS))
    slowed(postgres, "PERFORM pg_sleep(0.003)", "")
    postgres.url = limit_statements(postgres, 0.5)
    load(table(postgres, "n", name="v", key="id"))
    assert copied(name="v") == ROWS
    assert pipeline().state["tables"]["v"]["mark"] == 199


def test_a_time_out_with_nothing_to_cut_by_asks_for_a_key(mysql, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__RETRIES", "1")
    numbers(mysql, len(ROWS))
    slowed(mysql, "", "DO SLEEP(0.1)")
    mysql.url = limit_statements(mysql, 0.5)
    with pytest.raises(SourceError, match=r"time exceeded.*Give the table a primary_key"):
        load(table(mysql, name="v"))


@pytest.fixture(scope="module")
def replicated():
    with postgres_server() as primary, postgres_standby(primary, max_standby_streaming_delay=0) as standby:
        yield primary, standby


@pytest.mark.parametrize("workers", [0, 2])
def test_a_standby_that_cancels_the_read(replicated, workers):
    primary, standby = replicated
    with primary.database() as db, ExitStack() as cleanup:
        numbers(db, len(ROWS))
        gated(db, 150)
        ((written,),) = db.rows("SELECT pg_current_wal_insert_lsn()")
        db.run("SET synchronous_commit = on", "CREATE TABLE flush ()")
        until(lambda: standby.admin.rows(f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{written}'"))
        replica = standby.open(db.engine.url.database)
        resource = table(replica, name="v", key="id")
        resource.hints = resource.hints.updated(chunk_size=20)
        executor = cleanup.enter_context(ThreadPoolExecutor(workers)) if workers else None
        with loading(replica, resource, executor=executor) as (gate, done):
            gate.next_reader()
            db.run("SET synchronous_commit = on", "DELETE FROM t WHERE id = 199", "VACUUM t")
            gate.next_reader()  # the first was cancelled, since it could still see that row
        assert done.result().rows_loaded == 199
    assert ids("v") == list(range(199))
    assert query("SELECT status FROM _sql_source_loads") == [("loaded",)]

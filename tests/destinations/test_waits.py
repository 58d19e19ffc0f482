"""No wait for a destination is without end, and no message about it holds a secret."""

import sqlite3
import threading
from contextlib import closing

import pytest
import sqlalchemy as sa

import sql_source as dlt
from tests.destinations.targets import TOTALS, only
from tests.proxy import proxied
from tests.servers import PASSWORD

servers = only("postgres", "mysql")


def load(target, total, url=None, **timeouts):
    destination = getattr(dlt.destinations, target.kind)(url, **timeouts)
    rows = [{"id": 1, "total": total}]
    target.pipeline(destination=destination).run(
        rows, table_name="orders", write_disposition="merge", primary_key="id"
    )


@only("postgres", "mysql", "sqlite")
@pytest.mark.parametrize("table", ["orders", "_sql_source_catalog"])
def test_a_locked_table_ends_the_run(target, table):
    load(target, 1)
    lock = {"postgres": "LOCK TABLE {}", "mysql": "LOCK TABLES {} WRITE", "sqlite": "BEGIN EXCLUSIVE"}
    with target.pipeline().open() as store, store.server.engine.connect() as other:
        other.exec_driver_sql(lock[target.kind].format(store.label(table)))
        with pytest.raises(dlt.DestinationError, match="wait longer with lock_timeout"):
            load(target, 2, lock_timeout=0.2)
        other.invalidate()
    assert target.rows(TOTALS) == [(1, 1)]


@only("sqlite")
@pytest.mark.parametrize("lock", ["EXCLUSIVE", "IMMEDIATE"], ids=["read", "write"])
def test_sqlite_waits_for_lock_timeout_whatever_the_engines_own_timeout(target, lock):
    load(target, 1)
    engine = sa.create_engine("sqlite:///out.sqlite", connect_args={"timeout": 0.01})
    with closing(sqlite3.connect("out.sqlite", check_same_thread=False)) as other:
        other.execute(f"BEGIN {lock}")
        (release := threading.Timer(1.5, other.rollback)).start()
        try:
            load(target, 2, engine, lock_timeout=30)
        finally:
            release.join()
    assert target.rows(TOTALS) == [(1, 2)]
    with engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() == 10
    engine.dispose()


@servers
def test_a_stalled_handshake_ends_the_run(target):
    with proxied(target.database.url) as proxy:
        proxy.stall_after = 0
        with pytest.raises(dlt.DestinationError, match=r"no answer came for 0.8 s") as raised:
            load(target, 1, proxy.url, read_timeout=0.8)
    assert PASSWORD not in str(raised.value)


@servers
def test_a_stalled_commit_ends_the_run_and_leaves_no_lock(target, caplog):
    load(target, 1)
    with proxied(target.database.url) as proxy:
        engine = sa.create_engine(target.database.engine.url.set(port=sa.make_url(proxy.url).port))

        @sa.event.listens_for(engine, "before_cursor_execute")
        def stall(_connection, _cursor, statement, *_):
            if statement.startswith("DELETE") and "orders" in statement:
                proxy.stall_after, proxy.stalls = 0, 1

        with pytest.raises(dlt.DestinationError, match=r"could not write to it: no answer.*read_timeout"):
            load(target, 2, engine, read_timeout=1, lock_timeout=3)
        engine.dispose()
        assert "Waiting for destination" in caplog.text
        assert PASSWORD not in caplog.text
        assert target.rows(TOTALS) == [(1, 1)]
        load(target, 3, lock_timeout=3)
    assert target.rows(TOTALS) == [(1, 3)]


@only("postgres")
def test_an_error_that_quotes_the_password_does_not_show_it(target):
    load(target, 1)
    target.sql(
        f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'not {PASSWORD}'; END$$",
        "CREATE TRIGGER t BEFORE INSERT ON orders FOR EACH ROW EXECUTE FUNCTION f()",
    )
    with pytest.raises(dlt.DestinationError, match=r"not \*\*\*"):
        load(target, 2)
    assert PASSWORD not in str(target.rows("FROM _sql_source_loads"))


def test_keys_in_a_buckets_url_are_refused_and_not_shown():
    with pytest.raises(dlt.ConfigError, match="Give the keys as credentials") as raised:
        dlt.pipeline("p", dlt.destinations.filesystem("s3://key:s3/cret@bucket")).run(
            [{"n": 1}], table_name="t"
        )
    assert "cret" not in str(raised.value)

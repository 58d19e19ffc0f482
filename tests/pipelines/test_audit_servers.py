"""The audit against what happens on a server: long transactions, replicas, restores, DDL and time limits."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa

import sql_source
from sql_source.sources.sql.database import Cancelled
from sql_source.sources.sql.reader import Reader
from tests.pipelines.copies import copied, ids, load, pipeline, query, table
from tests.pipelines.test_audit import STEP, drift, fill, problems, source_rows
from tests.servers import IS_MARIADB, mysql_server, postgres_server, postgres_standby
from tests.sources.test_history import new_login

ROWS = 10_500  # enough for PostgreSQL's row versions to be used


def read_at(url, **hints):
    return sql_source.sql_table(url, "t", incremental=sql_source.incremental("n"), **hints)


def in_place_of(primary, server):
    """The table on another server, which answers at the primary's address."""
    engine = sa.create_engine(primary.admin.engine.url, poolclass=sa.NullPool)
    sa.event.listen(
        engine, "do_connect", lambda dialect, record, args, options: options.update(port=server.port)
    )
    return read_at(engine)


def wait_for(standby, primary):
    deadline = time.monotonic() + 30
    while source_rows(standby) != source_rows(primary):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("audit_rows", [None, 6000])
def test_a_transaction_that_outlasts_the_window_and_several_runs_arrives(postgres, audit_rows):
    fill(postgres, ROWS)
    resource = table(postgres, "n", late_window=0).apply_hints(audit_rows=audit_rows)
    with postgres.engine.begin() as slow:
        slow.exec_driver_sql("UPDATE t SET v = 'slow' WHERE id = 3")
        for id_ in range(4, 104):  # more subtransactions than a snapshot can list
            with slow.begin_nested():
                slow.exec_driver_sql(f"UPDATE t SET v = 'nested' WHERE id = {id_ * 100}")
        slow.exec_driver_sql("SAVEPOINT s; DELETE FROM t WHERE id = 5; ROLLBACK TO s")
        slow.exec_driver_sql("INSERT INTO t VALUES (-1, 1, 'slow')")
        for number in range(3):
            postgres.run(f"INSERT INTO t VALUES ({ROWS + 1 + number}, {(ROWS + 1 + number) * STEP}, 'v')")
            load(resource)
    infos = [load(resource) for _ in range(2 if audit_rows else 1)]
    assert copied() == source_rows(postgres)
    assert sum(info.rows_audited for info in infos) < 110


@pytest.mark.parametrize("key", ["INTEGER", "TEXT"])
def test_a_row_that_was_deleted_by_hand_hides_no_delete_in_the_source(postgres, key):
    fill(postgres, ROWS, key)
    resource = table(postgres).apply_hints(changes="scan")
    load(resource)
    query("DELETE FROM t WHERE id = '1'")
    postgres.run("DELETE FROM t WHERE id = '2'")
    load(resource)
    assert sorted(copied()) == sorted(source_rows(postgres))


@pytest.mark.parametrize(
    "mask",
    [lambda row: row | {"v": os.environ["SALT"]}, lambda row: row | {"v": sql_source.secrets["salt"]}],
)
def test_a_new_salt_in_the_settings_reaches_the_old_rows(postgres, monkeypatch, mask):
    fill(postgres, ROWS)
    for salt in ("old", "new"):
        monkeypatch.setenv("SALT", salt)
        load(table(postgres).apply_hints(changes="scan").add_map(mask))
    assert query("SELECT DISTINCT v FROM t") == [("new",)]


def test_changes_arrive_across_a_wraparound():
    with postgres_server(next_transaction=2**32 - 10, autovacuum="off") as server:
        db = server.admin
        fill(db, ROWS)
        load(table(db, "n"))
        db.run(*(f"UPDATE t SET v = 'new' WHERE id = {id_}" for id_ in range(1, 21)))
        assert db.rows("SELECT txid_current() > 2^32") == [(True,)]
        assert [load(table(db, "n")).rows_audited for _ in range(2)] == [20, 0]
        assert copied() == source_rows(db)


def test_a_standby_is_audited_unless_it_is_behind():
    with postgres_server(autovacuum="off") as primary:
        fill(primary.admin, ROWS)
        with postgres_standby(primary, autovacuum="off") as standby:

            def run(server):
                return load(in_place_of(primary, server))

            run(primary)
            drift(primary.admin)
            wait_for(standby.admin, primary.admin)
            assert (run(standby).rows_audited, copied()) == (2, source_rows(primary.admin))

            standby.admin.run("SELECT pg_wal_replay_pause()")
            primary.admin.run(
                "UPDATE t SET v = 'lost' WHERE id = 3",
                f"UPDATE t SET v = 'lost', n = n + 1 WHERE id = {ROWS}",
                "INSERT INTO t VALUES (-1, 1, 'lost')",
            )
            run(primary)
            for _ in range(2):
                assert "back in time" in run(standby).warnings[0]
                assert (copied(), problems()) == (source_rows(primary.admin), {"source_behind": 0})
            pipeline().reconcile(in_place_of(primary, standby), repair=True)
            assert (copied(), problems()) == (source_rows(standby.admin), {})
            assert (run(standby).warnings, run(primary).warnings) == ([], [])
            assert copied() == source_rows(primary.admin)


def test_after_a_failover_the_writes_that_were_lost_are_undone():
    with postgres_server(autovacuum="off") as primary:
        fill(primary.admin, ROWS)
        with postgres_standby(primary) as standby:
            standby.admin.run("SELECT pg_promote()")
            primary.admin.run("UPDATE t SET v = 'lost' WHERE id = 3")
            load(table(primary.admin, "n"))
            # Its new transactions reuse the ids of the lost ones.
            standby.admin.run(*(f"UPDATE t SET v = 'new' WHERE id = {id_}" for id_ in range(4, 9)))
            load(in_place_of(primary, standby))
            assert (copied(), problems()) == (source_rows(standby.admin), {})


def test_a_mysql_server_that_went_back_in_time_deletes_nothing_until_a_repair():
    gtids = {} if IS_MARIADB else {"gtid_mode": "ON", "enforce_gtid_consistency": "ON"}
    with mysql_server(log_bin="binlog", server_id=1, **gtids) as server, server.database() as db:
        fill(db)
        db.run(*(f"UPDATE t SET v = 'later' WHERE id = {id_}" for id_ in range(1, 6)))
        load(table(db, "n"))
        before = copied()
        db.run("RESET MASTER" if IS_MARIADB else "RESET BINARY LOGS AND GTIDS", "UPDATE t SET v = 'v'")
        db.run("DELETE FROM t WHERE id = 1")
        load(table(db, "n"))
        db.run(*(f"UPDATE t SET v = 'v{number}'" for number in range(12)))  # it passes the old position
        load(table(db, "n"))
        assert (copied(), problems()) == (before, {"source_behind": 0})
        pipeline().reconcile(table(db, "n"), repair=True)
        assert (load(table(db, "n")).warnings, copied()) == ([], source_rows(db))


def test_changes_that_write_no_row_arrive_in_that_run(postgres):
    postgres.run(
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE TABLE t (id int PRIMARY KEY, n bigint, v mood, w int DEFAULT 1) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (5)",
        "CREATE TABLE high PARTITION OF t FOR VALUES FROM (5) TO (99)",
        f"INSERT INTO t SELECT i, i * {STEP}, 'sad' FROM generate_series(1, 20) i",
        "CREATE TABLE spare (LIKE t); INSERT INTO spare SELECT id, n, v, 2 FROM low WHERE id > 1",
        "CREATE TABLE old (LIKE t INCLUDING ALL); INSERT INTO old SELECT id, n, v, 3 FROM t WHERE id != 9",
    )
    resource = table(postgres, "n").apply_hints(audit_rows=3)
    for change in (
        "SELECT",
        "ALTER TABLE t DETACH PARTITION low",
        "ALTER TABLE t ATTACH PARTITION spare FOR VALUES FROM (0) TO (5)",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TABLE t DROP w; ALTER TABLE t ADD w int DEFAULT 7",
        "ALTER TABLE t RENAME TO gone; ALTER TABLE old RENAME TO t",
    ):
        postgres.run(change)
        load(resource)
        assert (copied(), problems()) == (sorted(postgres.rows("SELECT * FROM t")), {}), change


def test_rows_that_a_policy_hides_are_kept_and_those_that_it_shows_arrive(postgres, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__ROW_SECURITY", "true")
    fill(postgres, ROWS)
    name, url = new_login(postgres)
    postgres.run(
        f"GRANT SELECT ON t TO {name}",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY p ON t USING (id != 1)",
    )
    load(read_at(url))
    postgres.run("ALTER POLICY p ON t USING (id != 2)")
    info = load(read_at(url))
    assert (copied(), info.rows_kept, info.warnings) == (source_rows(postgres), 1, [])


def test_a_server_that_refuses_to_tell_its_position_has_its_rows_compared(postgres):
    fill(postgres, ROWS)
    name, url = new_login(postgres)
    postgres.run(f"GRANT SELECT ON t TO {name}")
    load(read_at(url))
    postgres.run("REVOKE EXECUTE ON FUNCTION txid_snapshot_xmin FROM PUBLIC")
    drift(postgres)
    assert (load(read_at(url)).warnings, copied()) == ([], source_rows(postgres))


def cancelling(db, words):
    """An engine on which the statements with these words outlast a statement_timeout."""
    engine = sa.create_engine(db.engine.url, poolclass=sa.NullPool)

    @sa.event.listens_for(engine, "before_cursor_execute", retval=True)
    def slow(connection, cursor, statement, parameters, context, many):
        if words in statement:
            with closing(cursor.connection.cursor()) as plain:
                plain.execute("SET LOCAL statement_timeout = 1; SELECT pg_sleep(5)")
        return statement, parameters

    return engine


@pytest.mark.parametrize("is_sized", [True, False])
def test_a_cancelled_audit_lets_the_increment_commit_and_says_so(postgres, is_sized):
    fill(postgres, ROWS)
    load(table(postgres, "n").apply_hints(audit_rows=None if is_sized else 0))
    drift(postgres)
    postgres.run(f"INSERT INTO t VALUES ({ROWS + 1}, {(ROWS + 1) * STEP}, 'v')")
    assert "cancelled the audit" in load(read_at(cancelling(postgres, "count("))).warnings[0]
    assert (ids()[-1], 1 in ids(), problems()) == (ROWS + 1, True, {"audit_cancelled": 0})
    load(table(postgres, "n"))
    assert (copied(), problems()) == (source_rows(postgres), {})


def cancel_after_one_row(patch, is_slow):
    read = Reader.chunks

    def chunks(reader, rows, snapshot=None):
        for chunk in read(reader, rows, snapshot):
            if is_slow(rows):
                yield replace(chunk, data=chunk.data[:1], rows_read=1)
                raise Cancelled("The statement took too long.")
            yield chunk

    patch.setattr(Reader, "chunks", chunks)


def test_a_cancelled_listing_deletes_nothing(sqlite):
    fill(sqlite)
    resource = table(sqlite, "n", initial_value=2)
    load(resource)
    drift(sqlite)
    sqlite.run("UPDATE t SET n = 1 WHERE id = 3")
    with pytest.MonkeyPatch.context() as patch:
        cancel_after_one_row(patch, lambda rows: len(rows.schema.names) == 1)
        load(resource)
    assert (ids(), problems()) == ([0, 1, 2, 3, 4, 5], {"audit_cancelled": 0})
    load(resource)
    assert (ids(), problems()) == ([0, 2, 3, 4, 5], {})


def test_a_cancelled_read_of_versions_reverts_no_key(sqlite, monkeypatch):
    sqlite.run("CREATE TABLE t (id INTEGER NOT NULL, n BIGINT NOT NULL, v TEXT)")
    sqlite.insert("t", [(1, STEP, "old"), (1, 2 * STEP, "new"), (2, 9 * STEP, "new")])
    resource = table(sqlite, "n", key="id").apply_hints(audit_rows=2)
    load(resource)
    cancel_after_one_row(monkeypatch, lambda rows: rows.order)
    load(resource)
    assert (copied("v"), problems()) == ([("new",)] * 2, {"audit_cancelled": 0})


def test_a_resumed_first_load_misses_no_change_to_its_early_pieces(postgres, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "4000")
    fill(postgres, ROWS)
    seen = []

    def stop_once(rows):
        seen.append(rows["id"][0].as_py())
        if len(seen) == 2:
            raise KeyboardInterrupt
        return rows

    resource = read_at(postgres.url, backend="pyarrow").add_map(stop_once)
    with pytest.raises(KeyboardInterrupt):
        load(resource)
    drift(postgres)
    load(resource)
    assert (seen, query("SELECT v FROM t WHERE id = 2")) == ([1, 4001, 4001, 8001], [("v",)])
    load(resource)
    assert copied() == source_rows(postgres)


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_the_application_writes_while_the_audit_reads(kind, request):
    db, written = request.getfixturevalue(kind), []
    short_wait = "SET lock_timeout = 1000" if kind == "postgres" else "SET innodb_lock_wait_timeout = 1"

    def write(row):
        if row["v"] == "new":
            db.run(short_wait, "UPDATE t SET v = 'again' WHERE id < 9", "DELETE FROM t WHERE id = 9")
            written.append(row["id"])
        return row

    fill(db, 20)
    resource = table(db, "n").apply_hints(audit_rows=10).add_map(write)
    load(resource)
    drift(db)
    for _ in range(6):  # two rotations
        load(resource)
    assert (set(written), copied()) == ({2}, source_rows(db))

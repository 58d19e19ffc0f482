"""changes="log" on a real PostgreSQL."""

import datetime as dt
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import sqlalchemy as sa

import sql_source
from sql_source import CheckFailed, ConfigError, SourceError
from sql_source.pipelines import health, table_load
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log import postgres, subscriber
from sql_source.sources.sql.log.base import LoggedTable
from sql_source.sources.sql.log.postgres import PostgresLog
from tests.pipelines.copies import copied, ids, pipeline, query
from tests.servers import LOGICAL, postgres_standby

COMPARED = "It was compared whole, as "


@pytest.fixture
def db(logging_postgres):
    for name in "tu":
        logging_postgres.run(
            f"CREATE TABLE {name} (id int PRIMARY KEY, v int)",
            f"INSERT INTO {name} SELECT i, i FROM generate_series(1, 5) i",
        )
    return logging_postgres


def source(db, *names, url=None):
    return sql_source.sql_database(url or db.url, table_names=names or ["t"], changes="log")


def run(db, *names, url=None, **options):
    """Load some tables, see that each equals its source, and return their infos."""
    tables = pipeline().run(source(db, *names, url=url), **options).tables
    for name in tables:
        assert copied("id, v", name) == db.rows(f"SELECT id, v FROM {name} ORDER BY 1, 2")
    return tables


def why_compared(info):
    return next((note.removeprefix(COMPARED) for note in info.notes if note.startswith(COMPARED)), None)


def status():
    return pipeline().status().tables["t"]


def slots(db):
    return dict(db.rows("SELECT slot_name, confirmed_flush_lsn - '0/0' FROM pg_replication_slots"))


def published(db):
    return [name for (name,) in db.rows("SELECT tablename FROM pg_publication_tables ORDER BY 1")]


def waiting_changes(db):
    (name,) = slots(db)
    peek = f"'{name}', NULL, NULL, 'proto_version', '1', 'publication_names', '{name}'"
    return db.rows(f"SELECT count(*) FROM pg_logical_slot_peek_binary_changes({peek})")[0][0]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_only_changed_rows_are_read_and_an_idle_run_releases_the_log(db):
    run(db, "t", "u")
    db.run(
        "UPDATE t SET v = 0 WHERE id = 1", "UPDATE t SET id = 9 WHERE id = 2", "DELETE FROM u WHERE id = 3"
    )
    db.run("INSERT INTO u VALUES (7, 7)", "DELETE FROM u WHERE id = 7", "INSERT INTO u VALUES (8, 8)")
    infos = run(db, "t", "u").values()
    assert [(each.rows_read, each.rows_deleted, why_compared(each)) for each in infos] == [
        (2, 1, None),
        (1, 1, None),
    ]
    assert waiting_changes(db) == 0

    db.run("CREATE TABLE other AS SELECT 1")
    before = slots(db)
    assert [each.rows_read for each in run(db, "t", "u").values()] == [0, 0]
    assert [*slots(db).values()] > [*before.values()]


KEYS = {
    "bigint": ("-9223372036854775808", "0", "9223372036854775807"),
    "text": ("", 'a "b", {c} \\ % :d\n\'é', "NULL"),
    "char(4)": ("a", "b c", "dddd"),
    "uuid": tuple(f"{digit * 8}-0000-0000-0000-000000000000" for digit in "1af"),
    "numeric": ("1.50", "-2", "1234567.891"),
    "float8": ("0.1", "1e-300", "3.0000000000000004"),
    "bytea": ("\\x00", "\\x5c22", "\\xff"),
    "date": ("2020-01-01", "0001-01-01", "9999-12-31"),
    "timestamptz": ("2020-01-01 00:00:00.000001+05", "1900-01-01 00:00+00", "2030-06-01 12:00-08"),
    "timestamp(3)": ("2020-01-01 00:00:00.001", "1900-01-01", "2030-06-01"),
    "time": ("00:00", "12:00:00.5", "23:59"),
    "interval": ("1 day", "-2 mons", "00:00:01.5"),
    "inet": ("10.0.0.1", "10.0.0.0/8", "::1"),
    "bit(3)": ("001", "010", "111"),
    "jsonb": ('{"a": 1}', "[1]", '"x"'),
    "mood": ("sad", "so so", "glad"),
    "feeling": ("sad", "so so", "glad"),
    "code": ("1", "2", "3"),
    "money": ("1.50", "1000", "-3"),
    "int[]": ("{1}", "{1,2}", "{}"),
}


def test_keys_of_every_type_alone_and_together(db):
    db.run(
        "DROP TABLE t, u", "CREATE TYPE mood AS ENUM ('sad', 'so so', 'glad')", "CREATE DOMAIN code AS int"
    )
    db.run("CREATE DOMAIN feeling AS mood")
    db.run(f"ALTER DATABASE {db.engine.url.database} SET DateStyle = 'German'")
    tables = {f"k{place}": (type_, "k") for place, type_ in enumerate(KEYS)}
    tables |= {
        f"both{place}": (type_, "n, k")
        for place, type_ in enumerate(("text", "char(4)", "timestamptz", "bytea", "feeling"))
    }
    changes = []
    for name, (type_, key) in tables.items():
        a, b, c = ("'" + value.replace("'", "''") + "'" for value in KEYS[type_])
        db.run(
            f"CREATE TABLE {name} (v int, k {type_}, n int DEFAULT 0, PRIMARY KEY ({key}))",
            f"INSERT INTO {name} VALUES (1, {a}), (2, {b})",
        )
        changes += [f"UPDATE {name} SET k = {c} WHERE v = 2", f"UPDATE {name} SET v = 3 WHERE v = 1"]
    pipeline().run(source(db, *tables))
    db.run(*changes)
    infos = pipeline().run(source(db, *tables)).tables
    values = " UNION ALL ".join(f"SELECT '{name}', list(v ORDER BY v) FROM {name}" for name in tables)
    assert dict(query(values)) == {name: [2, 3] for name in tables}
    assert {tables[name][0] for name, info in infos.items() if why_compared(info)} <= {
        "money",
        "int[]",
        "numeric",
    }
    assert pipeline().reconcile(source(db, *tables)).in_sync


def test_values_that_the_log_lacks_and_a_key_that_is_stored_out_of_line(db):
    long = "(SELECT string_agg(md5(CAST(i AS text)), '') FROM generate_series(1, {}) i)"
    db.run(
        "CREATE TABLE w (k text PRIMARY KEY, big text, v int, twice int GENERATED ALWAYS AS (2 * v) STORED)",
        "ALTER TABLE w ALTER k SET STORAGE EXTERNAL",
        f"INSERT INTO w VALUES ({long.format(80)}, {long.format(999)}, 1)",
    )
    pipeline().run(source(db, "w"))
    db.run("UPDATE w SET v = 2")
    assert why_compared(pipeline().run(source(db, "w")).tables["w"]) is None
    assert copied("length(k), length(big), twice", "w") == [(2560, 31968, 4)]


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE t ALTER v TYPE int USING v * 2",
        "UPDATE t SET v = 0; ALTER TABLE t ADD w int DEFAULT 1; DELETE FROM t WHERE id = 1",
        "DROP TABLE t; ALTER TABLE u RENAME TO t; DELETE FROM t WHERE id = 2",
        "ALTER PUBLICATION {0} DROP TABLE t; UPDATE t SET v = 0; ALTER PUBLICATION {0} ADD TABLE t",
        "DROP PUBLICATION {0}; UPDATE t SET v = 0",
        "UPDATE t SET v = 0; SELECT pg_drop_replication_slot('{0}')",
        "UPDATE t SET v = 0; SELECT pg_replication_slot_advance('{0}', pg_current_wal_lsn())",
    ],
)
def test_what_the_log_does_not_tell_is_found_by_one_comparison(db, statement):
    run(db)
    db.run("SET synchronous_commit = on", *statement.format(*slots(db)).split("; "))
    assert why_compared(run(db)["t"])
    db.run("UPDATE t SET v = 7 WHERE id = 5")
    assert (run(db)["t"].rows_read, len(slots(db))) == (1, 1)


def test_an_enum_label_that_is_renamed(db):
    db.run("CREATE TYPE mood AS ENUM ('sad')", "ALTER TABLE t ALTER v TYPE mood USING 'sad'")
    run(db)
    db.run("ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'")
    assert run(db)["t"].rows_loaded == 5


def test_deletes_that_were_held_back_follow_once_the_cause_is_gone(db):
    run(db)
    other = pipeline(pipeline_name="other", destination=sql_source.destinations.duckdb("copy.duckdb"))
    other.run(sql_source.sql_table(db.url, "t", changes="scan"))
    for gone in (1, 2):
        db.run(f"DELETE FROM t WHERE id = {gone}")
        pipeline().run(source(db))
        assert [(each.kind, each.rows) for each in status().alerts] == [("shared_table", gone)]
    other.drop_all()
    assert (why_compared(run(db)["t"]), status().state) == ("some of its deletes were held back.", "ok")
    assert why_compared(run(db)["t"]) is None


def test_a_truncate_empties_even_a_large_table(db):
    db.run("INSERT INTO t SELECT i, i FROM generate_series(6, 3000) i")
    run(db)
    db.run("TRUNCATE t")
    info = run(db)["t"]
    assert (why_compared(info), info.warnings) == ("it was truncated.", [])
    db.run("INSERT INTO t VALUES (1, 1)")
    assert why_compared(run(db)["t"]) is None


def test_partitions(db):
    db.run(
        "CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high (v int, id int NOT NULL)",
        "ALTER TABLE p ATTACH PARTITION high FOR VALUES FROM (10) TO (20)",
        "INSERT INTO p VALUES (1, 1), (2, 2), (11, 3)",
    )
    run(db, "p")
    db.run("UPDATE p SET id = 12 WHERE id = 1", "UPDATE high SET v = 0 WHERE id = 11")
    assert why_compared(run(db, "p")["p"]) is None
    attach = "ALTER TABLE p ATTACH PARTITION low FOR VALUES FROM (0) TO (10)"
    detach = "ALTER TABLE p DETACH PARTITION low"
    for statements in ([detach, "UPDATE low SET v = 9", attach], [detach], [attach], ["TRUNCATE high"]):
        db.run(*statements)
        assert why_compared(run(db, "p")["p"])


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg"])
def test_a_large_transaction_is_read_in_batches_from_one_snapshot(db, monkeypatch, driver):
    monkeypatch.setattr(PostgresLog, "keys_a_statement", 4000)
    url = db.url.replace("postgresql", f"postgresql+{driver}")
    run(db, url=url)
    db.run("INSERT INTO t SELECT i, i FROM generate_series(6, 12000) i")

    def meddle(table):
        db.run("UPDATE t SET v = -1 WHERE id = 9999")
        return table

    resource = sql_source.sql_table(url, "t", changes="log", backend="pyarrow").add_map(meddle)
    pipeline().run(resource)  # a new map compares the table
    db.run("UPDATE t SET v = 0")
    assert why_compared(pipeline().run(resource).tables["t"]) is None
    assert query("SELECT count(*), min(v), max(v) FROM t") == [(12_000, 0, 0)]


def test_a_large_transaction_takes_flat_memory(db):
    db.run("CREATE TABLE wide (pad text, id int PRIMARY KEY)")
    log, counts = PostgresLog(Database.of(db.url), "reader", may_write=True), []
    table = LoggedTable(None, "wide", ("id",), log.start(LoggedTable(None, "wide", ("id",))))
    db.run("INSERT INTO wide SELECT repeat('x', 1000), i FROM generate_series(1, 40000) i")
    tracemalloc.start()
    try:
        assert log.read([table], mock.Mock(add_keys=lambda table, keys: counts.append(len(keys[0]))))
        assert tracemalloc.get_traced_memory()[1] < 8_000_000  # of 40 MB
    finally:
        tracemalloc.stop()
    assert sum(counts) == 40_000


def test_a_table_joins_while_a_transaction_has_written_to_it(db, monkeypatch):
    monkeypatch.setattr(postgres, "_WRITER_WAIT", 0.1)
    run(db)
    db.run("BEGIN; UPDATE u SET v = 0 WHERE id = 1; PREPARE TRANSACTION 'slow'")
    run(db, "t", "u")
    db.run("UPDATE u SET v = 0 WHERE id = 2")
    assert run(db, "t", "u")["u"].rows_read == 1
    db.run("COMMIT PREPARED 'slow'")
    assert [bool(why_compared(each)) for each in run(db, "t", "u").values()] == [False, True]
    assert run(db, "t", "u")["u"].rows_read == 0


def test_a_commit_that_is_logged_before_it_is_visible(db):
    run(db)
    db.run("ALTER SYSTEM SET synchronous_standby_names = 'absent'", "SELECT pg_reload_conf()")
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    writer = threading.Thread(
        target=db.run, args=("SET synchronous_commit = on", "UPDATE t SET v = 0 WHERE id = 1")
    )
    try:
        time.sleep(0.2)  # for the checkpointer, which tells the other processes
        writer.start()
        until(lambda: db.rows(f"SELECT 1 {waiting}"))
        db.run("UPDATE t SET v = 0 WHERE id = 2")
        run(db)
        assert copied()[:2] == [(1, 1), (2, 0)]
    finally:
        db.run("ALTER SYSTEM RESET synchronous_standby_names", "SELECT pg_reload_conf()")
        writer.join()
    assert why_compared(run(db)["t"]) is None
    assert copied()[0] == (1, 0)


def test_a_log_that_is_flushed_to_the_middle_of_a_record_is_not_waited_for(db):
    run(db)
    with db.engine.connect() as writer:
        writer.exec_driver_sql("INSERT INTO u SELECT i, i FROM generate_series(6, 500) i")
        ((written,),) = db.rows("SELECT pg_current_wal_insert_lsn() - '0/0'")
        run(db)
        assert min(slots(db).values()) >= written


@pytest.mark.parametrize("atomic", [False, True])
def test_a_failing_table_pins_no_log(db, atomic):
    run(db, "t", "u")
    db.run("UPDATE t SET v = -1", "DELETE FROM u WHERE id = 1")
    failing = source(db, "t", "u")
    failing.t.expect_column_values_to_be_between("v", 0)
    with pytest.raises(CheckFailed):
        pipeline().run(failing, atomic=atomic)
    assert waiting_changes(db) == 0
    assert [bool(why_compared(each)) for each in run(db, "t", "u").values()] == [True, atomic]


def test_a_new_slot_waits_once_for_an_open_transaction_and_leaves_nothing(db, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__LOCK_TIMEOUT", "0.3")
    with db.engine.connect() as writer:
        writer.exec_driver_sql("UPDATE t SET v = 0")
        with pytest.raises(SourceError, match="one is still open"):
            run(db, "t", "u")
    assert (slots(db), published(db)) == ({}, [])


def test_a_log_that_the_server_cannot_decode_is_passed_over(db):
    run(db)
    db.run("INSERT INTO t SELECT i, i FROM generate_series(6, 3000) i")
    limited = f"{db.url}?options=-ctemp_file_limit%3D0 -cwork_mem%3D64"
    assert why_compared(run(db, url=limited)["t"]) == "the server could not decode its log."
    assert waiting_changes(db) == 0


def test_a_first_load_on_workers_with_names_that_need_quotes(db):
    name = '"S %s"."a:b""%"'
    db.run('CREATE SCHEMA "S %s"', f'CREATE TABLE {name} (id int, "K:1%" text, PRIMARY KEY (id, "K:1%"))')
    db.run(f"INSERT INTO {name} SELECT i, 'x' FROM generate_series(1, 3000) i")
    resource = sql_source.sql_table(db.url, 'a:b"%', "S %s", changes="log").with_name("odd")
    with ThreadPoolExecutor(2) as workers:
        pipeline().run(resource, executor=workers)
    db.run(f"UPDATE {name} SET id = -id WHERE id > 2998")
    info = pipeline().run(resource).tables["odd"]
    assert (info.rows_read, info.rows_deleted, ids("odd")[:3]) == (2, 2, [-3000, -2999, 1])


def test_tables_that_load_in_turn_share_the_log_and_one_that_is_left_out_pins_none(db):
    run(db, "t", "u")
    for name in "tutu":
        db.run("UPDATE t SET v = v + 1 WHERE id = 1", "UPDATE u SET v = v + 1 WHERE id = 1")
        assert run(db, name)[name].rows_read == 1
    until(lambda: run(db, "u") and waiting_changes(db) == 0)


def test_tables_whose_runs_overlap_come_to_share_the_log(db, monkeypatch):
    start = dt.datetime.now(dt.timezone.utc)
    starts = (start + dt.timedelta(hours=hour, seconds=second) for hour in range(4) for second in (0, 1))
    monkeypatch.setattr(subscriber, "dt", mock.Mock(**{"datetime.now.side_effect": starts}))

    def load(name):
        loader = pipeline(destination=sql_source.destinations.postgres(db.url))
        return loader.run(source(db, name)).tables[name]

    def compare(*arguments):
        """The run of u begins after that of t, and ends before it."""
        with mock.patch.object(table_load, "compare", real_compare):
            db.run("UPDATE t SET v = v + 1 WHERE id = 1", "UPDATE u SET v = v + 1 WHERE id = 1")
            load("u")
        return real_compare(*arguments)

    real_compare, reads = table_load.compare, []
    for _ in range(4):
        with mock.patch.object(table_load, "compare", compare):
            reads.append(load("t").rows_read)
    assert reads[2:] == [1, 1]


def test_a_dry_run_dev_mode_and_an_extract_leave_the_log_alone(db):
    pipeline().run(source(db), dry_run=True)
    pipeline(pipeline_name="trial", dev_mode=True).run(source(db))
    assert (slots(db), published(db)) == ({}, [])
    pipeline().extract(source(db))
    pipeline().load()
    db.run("DELETE FROM t WHERE id = 1")
    before = slots(db)
    assert pipeline().run(source(db), dry_run=True).tables["t"].rows_deleted == 1
    assert pipeline().extract(source(db)).tables["t"].rows_read == 0
    assert slots(db) == before
    pipeline().load()
    assert (ids(), waiting_changes(db)) == ([2, 3, 4, 5], 0)


def test_an_extract_recovers_from_a_lost_slot(db):
    run(db)
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    resource = source(db).t.add_map(lambda row: db.run("UPDATE u SET v = 0") or row)  # the log moves on
    for is_compared in (True, False):
        assert bool(why_compared(pipeline().extract(resource).tables["t"])) is is_compared
        pipeline().load()


def test_a_stopped_first_load_leaves_no_slot_and_a_later_one_keeps_its_place(db):
    def stopped():
        with (
            mock.patch.object(table_load, "compare", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            run(db)

    stopped()
    assert (slots(db), db.rows("SELECT * FROM pg_publication")) == ({}, [])
    run(db)
    db.run("UPDATE t SET v = 0 WHERE id = 1")
    stopped()
    assert run(db)["t"].rows_read == 1


def test_rows_that_can_come_and_go_with_no_write_are_refused(db, monkeypatch):
    def window(query, table):
        return query.where(table.c.v > sa.func.random())

    with pytest.raises(ConfigError, match="is a view or a query"):
        pipeline().run(sql_source.sql_table(db.url, "t", changes="log", query_adapter_callback=window))
    monkeypatch.setenv("SOURCES__SQL_DATABASE__ROW_SECURITY", "true")
    with pytest.raises(ConfigError, match="With row_security"):
        run(db)
    assert slots(db) == {}


def test_each_pipeline_has_its_own_slot_which_goes_with_its_last_table(db):
    others = [pipeline(pipeline_name="other"), pipeline(dataset_name="other")]
    others.append(pipeline(destination=sql_source.destinations.duckdb("elsewhere.duckdb")))
    run(db, "t", "u")
    for other in others:
        other.run(source(db))
    assert len(slots(db)) == 4
    for other in others:
        other.drop_all()
    pipeline().drop("t")
    assert (len(slots(db)), published(db)) == (1, ["u"])
    pipeline().run(sql_source.sql_table(db.url, "u", changes="scan"))
    assert (slots(db), db.rows("SELECT * FROM pg_publication")) == ({}, [])


def test_a_map_that_changes_the_key_is_refused_and_leaves_no_slot(db):
    masked = source(db).t.add_map(lambda row: {**row, "id": -row["id"]})
    with pytest.raises(ConfigError, match=r"A map changes the key \(id\)"):
        pipeline().run(masked)
    assert (slots(db), published(db)) == ({}, [])


def test_filters_masks_quarantine_and_archives(db):
    def load():
        resource = sql_source.sql_table(db.url, "t", changes="log", on_delete="archive")
        resource.add_filter(lambda row: row["v"] < 100).add_map(lambda row: {**row, "v": row["v"] * 2})
        pipeline().run(resource.expect_column_values_to_be_between("v", 0, on_fail="quarantine"))

    load()
    db.run(
        "UPDATE t SET v = 100 WHERE id = 1", "UPDATE t SET v = -1 WHERE id = 2", "DELETE FROM t WHERE id = 3"
    )
    load()
    assert (copied(), ids("t__deleted"), ids("t__quarantine")) == ([(2, 4), (4, 8), (5, 10)], [1, 3], [2])


def test_scd2_and_a_copy_that_was_emptied_by_hand(db):
    scd2 = {"disposition": "merge", "strategy": "scd2"}
    pipeline().run(source(db, "u"), write_disposition=scd2)
    db.run("UPDATE u SET v = 0 WHERE id = 1", "DELETE FROM u WHERE id = 2")
    pipeline().run(source(db, "u"), write_disposition=scd2)
    assert copied("id, v, _dlt_valid_to IS NULL", "u")[:3] == [(1, 0, True), (1, 1, False), (2, 2, False)]
    run(db)
    query("DELETE FROM t")
    assert run(db)["t"].rows_loaded == 5


def test_no_publication_breaks_an_update(db):
    db.run(
        "CREATE TABLE keyless AS SELECT * FROM t",
        "CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, v int)",
        "CREATE TABLE whole (id int PRIMARY KEY, v int, twice int GENERATED ALWAYS AS (2 * v) STORED)",
        "CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY, v int)",
        "ALTER TABLE whole REPLICA IDENTITY FULL",
        "ALTER TABLE u REPLICA IDENTITY NOTHING",
    )
    names = ["t", "u", "keyless", "deferred", "whole", "scratch"]
    with pytest.raises(ConfigError) as refusal:
        pipeline().run(source(db, *names))
    assert {"u", "deferred", "scratch"} <= {
        name for name, info in refusal.value.info.tables.items() if info.error
    }
    assert "ALTER TABLE public.u REPLICA IDENTITY FULL" in str(refusal.value)
    db.run(*(f"UPDATE {name} SET v = 0" for name in names))
    db.run("ALTER TABLE u REPLICA IDENTITY FULL")
    run(db, "t", "u")
    db.run("ALTER TABLE t DROP CONSTRAINT t_pkey", "UPDATE u SET id = 9 WHERE id = 1")
    assert run(db, "t", "u")["u"].rows_read == 1
    db.run("UPDATE t SET v = 1", "ALTER TABLE u REPLICA IDENTITY NOTHING")
    with pytest.raises(ConfigError, match="replica identity"):
        run(db, "u")
    db.run("UPDATE u SET v = 1")


def test_a_login_that_may_not_publish_gets_the_sql_for_an_administrator(db):
    login = f"{db.engine.url.database}_reader"
    db.run(f"CREATE ROLE {login} LOGIN PASSWORD 'pw'", f"GRANT SELECT ON t, u TO {login}")
    url = db.engine.url.set(username=login, password="pw").render_as_string(hide_password=False)
    for _ in ("the role", "the publication"):
        with pytest.raises(ConfigError, match="administrator run: ") as refusal:
            run(db, "t", "u", url=url)
        db.run(*{line.rpartition("run: ")[2] for line in str(refusal.value).splitlines()})
    run(db, "t", "u", url=url)
    db.run("DELETE FROM t WHERE id = 1")
    assert run(db, "t", "u", url=url)["t"].rows_read == 0
    pipeline().drop_all()
    assert slots(db) == {}


def test_health_shows_the_retained_log_and_an_invalidated_slot_is_replaced(db):
    def waste(files):
        db.run(*["CREATE TABLE waste AS SELECT 1; DROP TABLE waste", "SELECT pg_switch_wal()"] * files)

    db.run("ALTER SYSTEM SET max_slot_wal_keep_size = '64MB'", "SELECT pg_reload_conf()")
    try:
        run(db)
        assert (status().state, status().log_bytes, status().log_limit) == ("ok", 0, 64 * 2**20)
        db.run("CHECKPOINT")
        waste(3)
        db.run("CHECKPOINT")  # a slot can restart only at certain records, and this writes one
        (warning,) = PostgresLog(Database.of(db.url), "another", may_write=False).requirements([])
        assert f"DROP PUBLICATION IF EXISTS {min(slots(db))};" in warning.message
        assert "keeping much log" in run(db)["t"].warnings[0]
        assert [each.kind for each in status().alerts] == ["log_retained"]
        assert status().log_bytes > 32 * 2**20
        run(db)  # one idle run has released it all
        assert (status().state, status().log_bytes < 2**20) == ("ok", True)

        waste(6)
        db.run("UPDATE t SET v = 0", "CHECKPOINT")
        assert db.rows("SELECT wal_status FROM pg_replication_slots") == [("lost",)]
        assert why_compared(run(db)["t"])
        assert run(db)["t"].warnings == []
    finally:
        db.run("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")


def test_health_warns_once_runs_have_stopped_and_the_log_has_no_limit(db, monkeypatch):
    run(db)
    assert status().state == "ok"
    monkeypatch.setattr(health, "_LOG_UNREAD", dt.timedelta(0))
    assert status().state == "warning"
    assert status().problems[0].endswith("If the pipeline is retired, run: sql-source pipeline copy drop")
    pipeline().run(sql_source.sql_table(db.url, "t", changes="scan"))
    assert (status().state, status().log_bytes) == ("ok", None)


def test_a_standby_behind_the_same_address_and_then_a_failover(db, shared_logging_postgres):
    run(db)
    db.run("SET synchronous_commit = on", "UPDATE t SET v = 0 WHERE id = 1")
    with postgres_standby(shared_logging_postgres, **LOGICAL) as standby:
        promoted = standby.open(db.engine.url.database)
        engine, route = sa.create_engine(db.engine.url, poolclass=sa.NullPool), {}
        sa.event.listen(engine, "do_connect", lambda *call: call[3].update(route))

        def read(*arguments, read=PostgresLog.read):
            positions = read(*arguments)
            route["port"] = standby.port
            return positions

        with (
            mock.patch.object(PostgresLog, "read", read),
            pytest.raises(SourceError, match="a standby answered"),
        ):
            run(db, url=engine)

        with pytest.raises(ConfigError, match="The source is a standby"):
            run(promoted, source_moved=True)
        promoted.run("SELECT pg_promote()", "DELETE FROM t WHERE id = 2")
        assert why_compared(run(promoted, source_moved=True)["t"]) == "the log is now that of another server."
        promoted.run("DELETE FROM t WHERE id = 3")
        assert why_compared(run(promoted)["t"]) is None

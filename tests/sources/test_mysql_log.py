"""changes="log" on MariaDB and MySQL. After each run the copy must equal the source."""

import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import duckdb
import pymysql
import pytest
import sqlalchemy as sa

import sql_source
from sql_source.core.errors import SqlSourceError
from sql_source.sources.sql.database import Database
from sql_source.sources.sql.log import mysql_events
from sql_source.sources.sql.log.base import Gap, LoggedTable
from sql_source.sources.sql.log.mysql import BinaryLog
from sql_source.sources.sql.log.mysql_catalog import LogCatalog, TableName
from sql_source.sources.sql.log.mysql_changes import ChangeFinder
from tests.pipelines.copies import pipeline
from tests.servers import IS_MARIADB, PASSWORD, USER

only_mariadb = pytest.mark.skipif(not IS_MARIADB, reason="MySQL has no such feature")
only_oracle = pytest.mark.skipif(IS_MARIADB, reason="MariaDB has no such feature")

STATUS = "SHOW MASTER STATUS" if IS_MARIADB else "SHOW BINARY LOG STATUS"
TABLE = "CREATE TABLE t (id INT PRIMARY KEY, v VARCHAR(20))"
ROWS = "INSERT INTO t (id, v) VALUES (1, 'a'), (2, 'b'), (3, 'c')"
CHANGES = (
    "INSERT INTO t (id, v) VALUES (4, 'd')",
    "UPDATE t SET v = 'new' WHERE id = 1",
    "UPDATE t SET id = 20 WHERE id = 2",
    "DELETE FROM t WHERE id = 3",
)


@pytest.fixture
def db(logging_mysql):
    return logging_mysql


def run(db, *names, url=None, **options):
    """Load from the log, and require the copy to equal the source. Returns why tables were compared whole."""
    names = names or ("t",)
    tables = pipeline().run(
        sql_source.sql_database(url or db.url, table_names=names, changes="log", **options)
    )
    pipeline(pipeline_name="whole").run(sql_source.sql_database(db.url, table_names=names))
    assert copied("copy", *names) == copied("whole", *names)
    notes = {name: " ".join(info.notes) for name, info in tables.tables.items()}
    return {name: gap for name, text in notes.items() for gap in Gap if gap.value in text}


def copied(file, *names):
    def rows(name):
        columns = ", ".join(f"{column}::VARCHAR" for column in sorted(copy.table(f"data.{name}").columns))
        return copy.execute(f"SELECT {columns} FROM data.{name} ORDER BY ALL").fetchall()

    with duckdb.connect(f"{file}.duckdb") as copy:
        return {name: rows(name) for name in names}


def loaded(db, *statements):
    db.run(*(statements or (TABLE, ROWS)))
    pipeline().run(sql_source.sql_database(db.url, changes="log"))


@contextmanager
def setting(db, **values):
    before = {name: db.rows(f"SELECT @@global.{name}")[0][0] for name in values}
    db.run(*(f"SET GLOBAL {name} = {value!r}" for name, value in values.items()))
    try:
        yield
    finally:
        db.run(*(f"SET GLOBAL {name} = {value!r}" for name, value in before.items()))


@contextmanager
def login(db, *grants):
    """The URL of a new login that has only these grants."""
    url = sa.make_url(db.url)
    user = f"{url.database}@'127.0.0.1'"
    db.run(f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'", *(f"GRANT {g} TO {user}" for g in grants))
    yield url.set(username=url.database).render_as_string(hide_password=False)
    db.run(f"DROP USER {user}")


def connect(db):
    url = db.engine.url
    return pymysql.connect(host=url.host, port=url.port, user=USER, password=PASSWORD, database=url.database)


def problems(url, *tables):
    with closing(Database.of(url)) as database:  # a global grant reaches only new connections
        log = BinaryLog(database, "reader", may_write=False)
        return log.requirements(tables or [LoggedTable(None, "t", ("id",))])


# Keys


KEYS = {
    "TINYINT": ["-128", "127", "0"],
    "SMALLINT UNSIGNED": ["65535", "0", "32768"],
    "MEDIUMINT": ["-8388608", "8388607", "-1"],
    "INT UNSIGNED ZEROFILL": ["4294967295", "0", "7"],
    "BIGINT": ["-9223372036854775808", "9223372036854775807", "9223372036854775806"],
    "BIGINT UNSIGNED": ["18446744073709551615", "18446744073709551614", "1"],
    "DECIMAL(30, 11)": ["-1234567890123456789.00000000001", "-1234567890123456789.00000000002", "0.5"],
    "DECIMAL(9, 0)": ["-999999999", "0", "10"],
    "DECIMAL(4, 4)": ["-0.0001", "0", "0.9999"],
    "BIT(1)": ["0", "1"],
    "BIT(64)": ["18446744073709551615", "0", "256"],
    "YEAR": ["1901", "2155", "0"],
    "DATE": ["'0001-01-01'", "'9999-12-31'", "'2024-02-29'"],
    "DATETIME": ["'1000-01-01 00:00:00'", "'9999-12-31 23:59:59'", "'2024-02-29 12:00:01'"],
    "DATETIME(3)": ["'2024-01-01 00:00:00.001'", "'2024-01-01 00:00:00.999'", "'2024-01-01'"],
    "TIMESTAMP(6)": ["'1971-01-01 00:00:00.000001'", "'2038-01-01 00:00:00.999999'", "'2024-01-01'"],
    "TIME": ["'-838:59:59'", "'838:59:59'", "'00:00:00'"],
    "TIME(1)": ["'-00:00:00.1'", "'-01:02:03.9'", "'01:02:03.4'"],
    "TIME(4)": ["'-00:00:00.0001'", "'-01:02:03'", "'01:02:03.4567'"],
    "TIME(6)": ["'-00:00:00.000001'", "'-100:02:03.5'", "'01:02:03.456789'"],
    "CHAR(100)": ["'it''s 100% :x \\\\'", "''", "'😀 '"],
    "VARCHAR(300) COLLATE utf8mb4_bin": ["'a'", "'A'", "REPEAT('é', 300)"],
    "VARCHAR(9) CHARSET latin1": ["'€é'", "x'81'", "'a '"],
    "VARCHAR(9) CHARSET latin1 COLLATE latin1_german2_ci": ["'ä'", "'ß'", "'z'"],
    "CHAR(9) CHARSET utf16": ["'😀'", "'a'", "'Ġ'"],
    "CHAR(9) CHARSET utf32": ["'😀'", "'a'", "'Ġ'"],
    "VARCHAR(9) CHARSET sjis": ["'表'", "'ｱ'", "''"],
    "CHAR(9) CHARSET koi8r": ["'да'", "'нет'", "'a'"],
    "BINARY(16)": ["x'00'", "x'ff0020'", "x'0102030405060708090a0b0c0d0e0f20'"],
    "VARBINARY(300)": ["x'00'", "x'0000'", "x'ff27'"],
    "ENUM('b', 'it''s', 'é', '1')": ["'it''s'", "'é'", "'1'"],
    "SET('a', 'b', 'c')": ["''", "'a,c'", "'b'"],
}
if IS_MARIADB:
    KEYS["INET4"] = ["'1.2.0.0'", "'0.0.0.0'", "'255.1.2.3'"]
    KEYS["UUID"] = [f"'01020304-0506-{v}708-890a-0b0c0d0e0f00'" for v in (1, 4, 7)]


@pytest.mark.parametrize("is_composite", [False, True])
def test_every_type_of_key_finds_its_row(db, is_composite):
    keys = list(KEYS.items())[:: 3 if is_composite else 1]
    names = [f"t{number}" for number in range(len(keys))]
    key = "k, n" if is_composite else "k"
    for name, (type_, values) in zip(names, keys, strict=True):
        db.run(
            f"CREATE TABLE {name} (v INT, n INT NOT NULL DEFAULT 7, k {type_} NOT NULL, PRIMARY KEY ({key}))",
            f"INSERT INTO {name} (v, k) VALUES {', '.join(f'({n}, {v})' for n, v in enumerate(values))}",
        )
    pipeline().run(sql_source.sql_database(db.url, changes="log"))
    db.run(*(f"UPDATE {name} SET v = v + 10" for name in names))
    db.run(*(f"DELETE FROM {name} WHERE v = 10" for name in names))
    assert run(db, *names) == {}


COLUMNS = {
    **{type_: values[0] for type_, values in KEYS.items()},
    **{
        f"{kind}({digits})": "'2024-01-01 01:02:03.456'" for kind in ("DATETIME", "TIME") for digits in (2, 5)
    },
    **dict.fromkeys(("CHAR(255)", "CHAR(0)"), "''"),
    **dict.fromkeys(("TINYBLOB", "BLOB", "MEDIUMTEXT", "LONGTEXT"), "REPEAT('x', 255)"),
    **dict.fromkeys(("FLOAT", "DOUBLE", "DECIMAL(65, 30)", "BIT(9)"), "1"),
    "JSON": "'{\"a\": [1]}'",
    "GEOMETRY": "POINT(1, 2)",
    f"ENUM({', '.join(repr(f'e{n}') for n in range(300))})": "'e299'",
    f"SET({', '.join(repr(f's{n}') for n in range(40))})": "'s39'",
    "INT AS (1 + 1) VIRTUAL": "DEFAULT",
    "INT AS (1 + 2) STORED": "DEFAULT",
    "INT INVISIBLE": "5",
}
if IS_MARIADB:
    COLUMNS |= {"INET6": "'::1'", "TEXT UNIQUE": "UUID()"}
    COLUMNS |= dict.fromkeys(
        ("VARCHAR(255) COMPRESSED CHARSET latin1", "BLOB COMPRESSED"), "REPEAT('x', 200)"
    )
else:
    COLUMNS |= {"VECTOR(2)": "STRING_TO_VECTOR('[1, 2]')"}


def wide_table(db):
    columns = ", ".join(
        f"c{n} {type_.replace('TIMESTAMP(6)', 'TIMESTAMP(6) NULL')}" for n, type_ in enumerate(COLUMNS)
    )
    db.run(f"CREATE TABLE t ({columns}, v INT, id INT PRIMARY KEY, KEY ({'v' if IS_MARIADB else '(v + 1)'}))")


def wide_rows(ids):
    """Each row has other NULLs."""
    for id_ in ids:
        chosen = {f"c{n}": value for n, value in enumerate(COLUMNS.values()) if n % id_ == 0}
        yield f"INSERT INTO t ({', '.join(chosen)}, id) VALUES ({', '.join(chosen.values())}, {id_})"


@pytest.mark.parametrize("image", ["FULL", "NOBLOB", "MINIMAL"])
def test_a_key_is_found_after_every_type_of_column(db, image):
    wide_table(db)
    loaded(db, *wide_rows([1, 2, 3]))
    db.run(
        f"SET binlog_row_image = {image}",
        *wide_rows([4, 5]),
        "UPDATE t SET v = 1 WHERE id = 1",
        "UPDATE t SET id = 20 WHERE id = 2",
        "DELETE FROM t WHERE id = 3",
    )
    assert run(db) == {}


def test_a_key_that_only_changes_its_case(db):
    loaded(db, "CREATE TABLE t (id VARCHAR(9) PRIMARY KEY)", "INSERT INTO t VALUES ('a'), ('b')")
    db.run("UPDATE t SET id = 'A' WHERE id = 'a'")
    assert run(db) == {}


def test_a_minimal_image_of_part_of_a_key(db):
    loaded(db, "CREATE TABLE t (a INT, b INT DEFAULT 5, PRIMARY KEY (a, b))", "INSERT INTO t VALUES (1, 1)")
    db.run("SET binlog_row_image = MINIMAL", "UPDATE t SET b = 2")
    assert run(db) == {}
    db.run("SET binlog_row_image = MINIMAL", "INSERT INTO t (a) VALUES (2)")
    assert run(db) in ({}, {"t": Gap.NO_KEYS})  # a server may leave out a default


@pytest.mark.parametrize(
    ("type_", "value"), [("DOUBLE", "0.1"), ("VARCHAR(5) CHARSET cp932", "x'ED40'"), ("ENUM('a', '😀')", "2")]
)
def test_a_key_that_cannot_be_looked_up_makes_a_comparison(db, type_, value):
    loaded(db, f"CREATE TABLE t (id {type_} PRIMARY KEY, v INT)", f"INSERT INTO t VALUES ({value}, 1)")
    db.run("UPDATE t SET v = 2")
    assert run(db) == {"t": Gap.NO_KEYS}


# The forms of events


def test_checksums_and_files_may_change_between_events(db):
    loaded(db)
    db.run(CHANGES[0], "FLUSH BINARY LOGS", CHANGES[1])
    with setting(db, binlog_checksum="NONE"):
        db.run(CHANGES[2])
        assert run(db) == {}
    with setting(db, binlog_row_metadata="FULL"):
        db.run(CHANGES[3], "FLUSH BINARY LOGS")
    assert run(db) == {}
    assert run(db) == {}


def compression(db):
    if IS_MARIADB:
        return setting(db, log_bin_compress=1, log_bin_compress_min_len=10)
    return setting(db, binlog_transaction_compression=1)


def test_compressed_events(db):
    loaded(db, TABLE.replace("20", "900"), ROWS)
    with compression(db):
        db.run("UPDATE t SET v = REPEAT('x', 900)", *CHANGES)
        assert run(db) == {}
        db.run("TRUNCATE TABLE t")
        assert run(db) == {"t": Gap.TRUNCATED}


@only_oracle
@pytest.mark.parametrize("image", ["FULL", "MINIMAL"])
def test_partial_json_updates(db, image):
    document = repr(json.dumps({"a": 1, "pad": "x" * 200}))
    loaded(
        db,
        f"CREATE TABLE t ({', '.join(f'j{n} JSON' for n in range(10))}, id INT PRIMARY KEY)",
        f"INSERT INTO t (j0, j9, id) VALUES ({document}, {document}, 1), (NULL, {document}, 2)",
        "INSERT INTO t (id) VALUES (3)",
    )
    db.run(
        f"SET binlog_row_value_options = PARTIAL_JSON, binlog_row_image = {image}",
        "UPDATE t SET j9 = JSON_SET(j9, '$.a', 2), id = id + 10",
    )
    assert run(db) == {}


def test_an_event_of_several_packets(db):
    loaded(db, TABLE, ROWS, "CREATE TABLE big (v LONGBLOB, id INT PRIMARY KEY)")
    db.run("INSERT INTO big VALUES (REPEAT('x', 17000000), 1)", "DELETE FROM big", *CHANGES)
    assert run(db, "t", "big") == {}


class Sink:
    def __init__(self):
        self.keys, self.gaps, self.objects = 0, {}, []

    def add_keys(self, table, keys):
        self.keys += len(keys[0])
        self.objects.append(sys.getallocatedblocks())

    def add_gap(self, table, gap):
        self.gaps[table.name] = gap


def test_a_large_transaction_takes_flat_memory(db):
    db.run("CREATE TABLE t (id INT PRIMARY KEY)", "CREATE TABLE n (n INT)")
    db.insert("n", [(n,) for n in range(500)])
    log, sink = BinaryLog(Database.of(db.url), "reader", may_write=False), Sink()
    table = LoggedTable(None, "t", ("id",), log.start(LoggedTable(None, "t", ("id",))))
    with compression(db):
        db.run("INSERT INTO t SELECT a.n * 500 + b.n FROM n a, n b")
    log.read([table], sink)
    assert (sink.keys, sink.gaps) == (250_000, {})
    assert len(sink.objects) >= 4
    assert max(sink.objects) - sink.objects[0] < 20_000


# What the log does not tell by key


def test_ddl_compares_only_the_tables_that_it_names(db):
    partitioned = (
        "PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (2), PARTITION b VALUES LESS THAN (99))"
    )
    changes = {
        "emptied": ["/* why */ truncate `emptied`", "INSERT INTO emptied VALUES (9, 'z')"],
        "moved": ["DELETE FROM moved WHERE id = 1", "ALTER TABLE moved MODIFY v VARCHAR(20) FIRST"],
        "cut": ["ALTER TABLE cut DROP PARTITION a"],
        "traded": ["ALTER TABLE traded EXCHANGE PARTITION a WITH TABLE spare"],
        "swapped": [
            "CREATE TABLE new LIKE swapped",
            "RENAME TABLE swapped TO old, new TO swapped",
            ROWS.replace(" t ", " swapped ").replace("'a'", "'x'"),
        ],
        "spare": [],
        "parted": ["UPDATE parted SET id = 50 WHERE id = 1"],
        "t": ["ANALYZE TABLE t", "CREATE TABLE t2 (id INT)", *CHANGES],
    }
    for name in changes:
        db.run(TABLE.replace(" t ", f" {name} ") + partitioned * (name in ("cut", "traded", "parted")))
        db.run("INSERT INTO spare VALUES (0, 'z')" if name == "spare" else ROWS.replace(" t ", f" {name} "))
    pipeline().run(sql_source.sql_database(db.url, changes="log"))
    db.run(*(statement for statements in changes.values() for statement in statements))
    gaps = run(db, *changes)
    assert gaps.keys() == changes.keys() - {"t", "parted"}
    assert gaps["emptied"] is Gap.TRUNCATED


def test_triggers_and_statements(db):
    trigger = "CREATE TRIGGER copies AFTER INSERT ON other FOR EACH ROW INSERT INTO t VALUES (NEW.id, 'x')"
    loaded(db, TABLE, ROWS, "CREATE TABLE other (id INT PRIMARY KEY)", trigger)
    db.run("INSERT INTO other VALUES (7)")
    assert run(db) == {}
    db.run("SET binlog_format = STATEMENT", "INSERT INTO other VALUES (8)")
    assert run(db) == {"t": Gap.STATEMENT}
    with setting(db, binlog_format="MIXED"):
        db.run(*CHANGES)
        assert run(db) == {"t": Gap.STATEMENT}
        assert ["binlog_format = ROW" in message for _, message in problems(db.url)] == [True]


def test_cascades_compare_only_the_tables_that_they_reach(db):
    def child(name, parent, action):
        reference = f"FOREIGN KEY (up) REFERENCES {parent} (id) {action}"
        yield f"CREATE TABLE {name} (id INT PRIMARY KEY, up INT, {reference})"
        yield f"INSERT INTO {name} VALUES (1, 1), (2, {'1' if name == 'strict' else '2'})"

    db.run(
        TABLE,
        ROWS,
        *child("middle", "t", "ON DELETE CASCADE"),
        *child("leaf", "middle", "ON DELETE SET NULL"),
    )
    db.run(*child("strict", "t", ""), *child("follower", "t", "ON UPDATE CASCADE"))
    db.run("UPDATE follower SET up = 3")
    names = ("leaf", "strict", "follower")
    with login(db, "SELECT ON *", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*") as url:
        run(db, *names, url=url)
        db.run("UPDATE t SET v = 'other'")
        assert run(db, *names, url=url) == {}
        db.run("DELETE FROM t WHERE id = 2")
        assert run(db, *names, url=url) == {"leaf": Gap.CASCADE}
        db.run("UPDATE t SET id = 30 WHERE id = 3")
        assert run(db, *names, url=url) == {"follower": Gap.CASCADE}
    with login(db, "SELECT ON leaf", "REPLICATION SLAVE, REPLICATION CLIENT ON *.*") as url:
        assert "cannot see" in problems(url, LoggedTable(None, "leaf", ("id",)))[0].message
        db.run("DELETE FROM strict", "DELETE FROM t WHERE id = 1")
        assert run(db, "leaf", url=url) == {"leaf": Gap.CASCADE}


def prepare(xid, statement):
    return [f"XA START {xid}", statement, f"XA END {xid}", f"XA PREPARE {xid}"]


@contextmanager
def prepared(db, xid, statement):
    """An XA transaction that commits after the block."""
    with connect(db) as driver:
        driver.autocommit(True)
        for step in prepare(xid, statement):
            driver.query(step)
        try:
            yield
        finally:
            driver.query(f"XA COMMIT {xid}")


def test_xa_transactions(db):
    loaded(db, TABLE, ROWS, "CREATE TABLE other (id INT PRIMARY KEY)")
    db.run(*prepare("'a'", CHANGES[0]), "XA ROLLBACK 'a'")
    db.run(*prepare("'b', 'c'", CHANGES[1]), "XA COMMIT 'b', 'c'")
    db.run(*prepare("'d'", CHANGES[2])[:-1], "XA COMMIT 'd' ONE PHASE")
    with prepared(db, "x'00ff27', 'it''s', 7", CHANGES[3]):
        assert run(db, "t", "other") == {}
    assert run(db, "t", "other") == {"t": Gap.PREPARED}


def test_an_xa_transaction_from_before_the_first_load(db):
    db.run(TABLE, ROWS)
    with prepared(db, "'a'", CHANGES[0]):
        run(db)
    assert run(db) == {"t": Gap.PREPARED}


def test_a_purged_log(db):
    loaded(db)
    db.run(*CHANGES, "FLUSH BINARY LOGS")
    while len(db.rows("SHOW BINARY LOGS")) > 1:  # MariaDB keeps a file until its checkpoint
        db.run("FLUSH ENGINE LOGS", f"PURGE BINARY LOGS TO '{db.rows(STATUS)[0][0]}'")
    assert run(db) == {"t": Gap.LOST}
    db.run("DELETE FROM t WHERE id = 1")
    assert run(db) == {}


def test_a_log_that_was_reset_and_has_grown_to_the_same_place(db):
    reset = "RESET MASTER" if IS_MARIADB else "RESET BINARY LOGS AND GTIDS"
    loaded(db, TABLE, ROWS, reset, "UPDATE t SET v = 'x' WHERE id = 1")
    place = db.rows(STATUS)[0][:2]
    time.sleep(1)  # a file's time is in seconds
    db.run(reset, "UPDATE t SET v = 'y' WHERE id = 1")
    assert db.rows(STATUS)[0][:2] == place
    assert run(db) == {"t": Gap.LOST}


@only_mariadb
def test_another_server_at_the_address(db):
    loaded(db)
    db.run("SET sql_log_bin = 0", *CHANGES)
    with setting(db, server_id=2):
        assert run(db) == {"t": Gap.OTHER_SERVER}


# Commits and readers at the same time


@contextmanager
def commits_held(db):
    """With no replica to answer, a semi-synchronous commit is logged and then waits, unseen."""
    if IS_MARIADB:
        values = {"wait_point": "AFTER_SYNC", "timeout": 60_000, "enabled": 1}
        values = {f"rpl_semi_sync_master_{name}": value for name, value in values.items()}
    else:  # its plugin may be missing, so the wait is for a group of commits to fill
        values = {"sync_binlog": 1, "binlog_group_commit_sync_delay": 1_000_000}
    with setting(db, **values):
        yield


@pytest.mark.parametrize("is_first_load", [False, True])
def test_a_commit_that_is_logged_before_it_is_visible(db, is_first_load):
    db.run(TABLE, ROWS)
    if not is_first_load:
        run(db)
    before = db.rows(STATUS)[0][:2]
    with ThreadPoolExecutor() as pool, commits_held(db):
        pool.submit(db.run, CHANGES[0])
        while db.rows(STATUS)[0][:2] == before:
            time.sleep(0.01)
        assert db.rows("SELECT count(*) FROM t") == [(3,)]
        pipeline().run(sql_source.sql_table(db.url, "t", changes="log"))
    run(db)
    assert len(copied("copy", "t")["t"]) == 4


@only_oracle
def test_the_position_waits_while_a_commit_may_be_unseen(db):
    db.run(TABLE, ROWS)
    log, sink = BinaryLog(Database.of(db.url), "reader", may_write=False), Sink()
    table = LoggedTable(None, "t", ("id",), log.start(LoggedTable(None, "t", ("id",))))
    db.run(CHANGES[0])
    with connect(db) as driver:
        driver.query("SET gtid_next = '00000000-0000-0000-0000-000000000001:1'")  # as in a commit
        assert log.read([table], sink) == {table: table.since}
        assert (sink.keys, log.start(table)) == (1, None)
    assert log.read([table], sink) != {table: table.since}


def test_two_pipelines_hand_over_and_follow_while_writers_run(db):
    db.run(TABLE)
    stop = threading.Event()

    def write(seed):
        draw = random.Random(seed).randrange
        with db.engine.connect() as connection:
            while not stop.wait(0.002):
                with suppress(sa.exc.OperationalError), connection.begin():  # a deadlock
                    connection.exec_driver_sql(f"REPLACE INTO t VALUES ({draw(3000)}, '{draw(99)}')")
                    connection.exec_driver_sql(
                        f"UPDATE IGNORE t SET id = {draw(3000)} WHERE id = {draw(3000)}"
                    )
                    connection.exec_driver_sql(f"DELETE FROM t WHERE id = {draw(3000)}")

    def follow(name):
        for _ in range(3):
            info = pipeline(pipeline_name=name).run(sql_source.sql_table(db.url, "t", changes="log"))
            assert "compared whole" not in str(info.tables["t"].notes)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, seed) for seed in range(2)]
        try:
            list(pool.map(follow, ["copy", "second"]))
        finally:
            stop.set()
        assert [writer.result() for writer in writers] == [None, None]
    assert run(db) == {}
    pipeline(pipeline_name="second").run(sql_source.sql_table(db.url, "t", changes="log"))
    assert copied("second", "t") == copied("copy", "t")


# Set-up


def test_each_missing_grant_is_named(db):
    db.run(TABLE, ROWS)
    with login(db, "SELECT ON t") as url:
        messages = [message for status, message in problems(url) if status == "failed"]
        assert [m.split("Run: ")[1].split(" ON ")[0] for m in messages] == [
            "GRANT REPLICATION CLIENT",
            "GRANT REPLICATION SLAVE",
        ]
        for message in messages:
            with pytest.raises(SqlSourceError, match=message.split("Run: ")[1][:23]):
                run(db, url=url)
            db.run(message.split("Run: ")[1])
        assert problems(url) == []
        run(db, url=url)
        db.run(*CHANGES)
        assert run(db, url=url) == {}


def test_a_server_without_a_log_is_refused(mysql):
    mysql.run(TABLE)
    assert problems(mysql.url)[0] == ("failed", "The binary log is off. Set log_bin, and restart the server.")
    with pytest.raises(SqlSourceError, match="Set log_bin"):
        run(mysql)


def test_tables_that_the_log_leaves_out_are_refused(db):
    db.run("CREATE DATABASE unlogged", TABLE.replace(" t ", " unlogged.t "))
    db.run(f"{TABLE.replace(' t ', ' part ')} ENGINE MyISAM", f"{TABLE} ENGINE MRG_MyISAM UNION (part)")
    with pytest.raises(SqlSourceError, match="binlog_ignore_db keeps unlogged out"):
        pipeline().run(sql_source.sql_table(db.url, "t", schema="unlogged", changes="log"))
    with pytest.raises(SqlSourceError, match="whose changes are not logged"):
        run(db)


def test_a_users_engine_is_left_usable(db):
    db.run(TABLE, ROWS)
    engine = sa.create_engine(db.url, pool_size=1, max_overflow=0)
    run(db, url=engine)
    db.run(*CHANGES)
    assert run(db, url=engine) == {}
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT @@time_zone").scalar() == "+05:30"
    engine.dispose()


# Damage


@pytest.fixture
def recording(db):
    """Events of many kinds, without checksums, and a function that reads such events."""
    wide_table(db)
    with setting(db, binlog_checksum="NONE"):
        file, offset, *_ = db.rows(STATUS)[0]
        db.run(
            *wide_rows([1, 2]),
            "UPDATE t SET id = id + 5",
            "XA START 'a'",
            "DELETE FROM t WHERE id = 6",
            "XA END 'a'",
            "XA PREPARE 'a'",
            "XA COMMIT 'a'",
        )
        with compression(db):
            db.run(*wide_rows([3]), "DELETE FROM t", "CREATE TABLE other (id INT)")
        with connect(db) as driver:
            events = list(mysql_events.dump(driver, file, offset))
    name = TableName(db.engine.url.database, "t")
    with db.engine.connect() as connection:
        catalog = LogCatalog(connection, [name], ignores_case=False)
    keys = [("id",), *((f"c{n}",) for n in range(len(KEYS)))]

    def read(events, key=0):
        table = LoggedTable(None, "t", keys[key % len(keys)])
        finder = ChangeFinder({table: name}, catalog, sink := Sink(), {}, (), IS_MARIADB)
        for kind, _, body in mysql_events.unpack(events):
            if kind not in (mysql_events.FORMAT, mysql_events.ROTATE):
                finder.add(kind, body)
        finder.finish()
        return sink.keys, finder.gaps

    return events, read


def test_damaged_events_raise_only_what_makes_a_comparison(recording):
    events, read = recording
    assert read(events) == (5, {})
    chance, refused = random.Random(1), 0
    for attempt in range(2000):
        place = chance.randrange(len(events))
        event = bytearray(events[place])
        for _ in range(chance.randint(1, 4)):
            event[chance.randrange(len(event))] = chance.choice([0, 255, chance.randrange(256)])
        if attempt % 4 == 0:
            del event[chance.randint(19, len(event)) :]
            event[9:13] = len(event).to_bytes(4, "little")
        try:
            read([*events[:place], bytes(event), *events[place + 1 :]], attempt)
        except mysql_events.MALFORMED:
            refused += 1
    assert 200 < refused < 1800


@pytest.mark.parametrize("fault", ["unknown type", "wrong checksum"])
def test_an_event_that_cannot_be_read_makes_a_comparison(db, monkeypatch, fault):
    def damaged(*request, dump=mysql_events.dump):
        for event in dump(*request):
            is_rows = event[4] in mysql_events.ROWS
            place = 4 if fault == "unknown type" else len(event) - 5
            yield event[:place] + b"\x7f" + event[place + 1 :] if is_rows else event

    with setting(db, binlog_checksum="NONE" if fault == "unknown type" else "CRC32"):
        loaded(db)
        db.run(*CHANGES)
        monkeypatch.setattr(mysql_events, "dump", damaged)
        assert run(db) == {"t": Gap.BAD_EVENT}

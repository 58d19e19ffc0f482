"""MySQL and MariaDB as they are found: in use, with odd defaults, and behind proxies."""

import gc
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import pymysql
import pytest
import sqlalchemy as sa

from sql_source import SourceError, incremental, sql_database, sql_table
from sql_source.sources.sql import catalog
from sql_source.sources.sql.cursor import Cursor
from sql_source.sources.sql.database import Database
from tests.certificates import make_certificates
from tests.pipelines.gates import until
from tests.servers import IS_MARIADB, PASSWORD
from tests.sources.copies import ask, copied, load, rows
from tests.sources.mysql_proxy import proxied

ROWS = [(1, Decimal("1.25")), (2, Decimal("2.50"))]
WAITING = "SELECT id FROM information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for%'"


@pytest.fixture
def shop(mysql):
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, price decimal(5, 2))", "CREATE VIEW v AS SELECT * FROM t")
    mysql.insert("t", ROWS)
    return mysql


@pytest.fixture
def settings(monkeypatch):
    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"SOURCES__SQL_DATABASE__{name.upper()}", str(value))

    return change


@contextmanager
def session(db, *statements):
    """Another client, which has run these statements and stays connected."""
    with db.engine.connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
        yield connection


@contextmanager
def server_defaults(db, **values):
    before = db.rows(f"SELECT {', '.join(f'@@global.{name}' for name in values)}")[0]
    change = sa.text(f"SET {', '.join(f'GLOBAL {name} = :{name}' for name in values)}")
    with session(db) as admin:
        admin.execute(change, values)
        try:
            yield
        finally:
            admin.execute(change, dict(zip(values, before, strict=True)))


# Migrations

WIDEN = ("ALTER TABLE t MODIFY price decimal(9, 4)", "UPDATE t SET price = 1000.0001 WHERE id = 2")
WIDENED = [ROWS[0], (2, Decimal("1000.0001"))]
MIGRATIONS = {
    "rebuild": (("ALTER TABLE t MODIFY id bigint",), ROWS),
    "reload": (("TRUNCATE t", "INSERT INTO t VALUES (3, 3), (4, 4)"), [(3, 3), (4, 4)]),
    "widen": (WIDEN, WIDENED),
}
SOURCES = {
    "table": {"table": "t"},
    "view": {"table": "v"},
    "query": {"query": "SELECT * FROM t"},
    "callback": {"query_adapter_callback": lambda query, table: query.where(table.c.id > 0)},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("migration", MIGRATIONS)
def test_a_migration_that_commits_while_we_wait(shop, migration, source):
    statements, expected = MIGRATIONS[migration]
    with ThreadPoolExecutor(1) as thread, session(shop, "LOCK TABLES t WRITE") as rival:
        done = thread.submit(copied, shop.url, **SOURCES[source])
        until(lambda: shop.rows(WAITING))
        for statement in (*statements, "COMMIT", "UNLOCK TABLES"):
            rival.exec_driver_sql(statement)
    assert done.result() == expected


SWAP = (
    "CREATE TABLE new AS SELECT 7 AS id, 'free' AS cost",
    "RENAME TABLE t TO old, new TO t",
)


@pytest.mark.parametrize(
    ("source", "statements", "expected"),
    [*((source, WIDEN, WIDENED) for source in SOURCES), ("table", SWAP, [(7, "free")])],
    ids=[*SOURCES, "swap"],
)
def test_a_migration_between_reflection_and_read(shop, reader, source, statements, expected):
    pending, sent = list(statements), []

    def migrate_before_the_read(statement):
        is_described = re.search("ORDER BY ordinal_position|q WHERE 1 = 0", " ".join(sent))
        if is_described and sent[-1] == "ROLLBACK":
            shop.run(*pending)
            pending.clear()
        sent.append(statement)

    with proxied(shop, refuse=migrate_before_the_read) as url:
        assert copied(url, **SOURCES[source], defer_table_reflect=True) == expected
    assert not pending


# The server's defaults

ISOLATION = "tx_isolation" if IS_MARIADB else "transaction_isolation"


@pytest.mark.parametrize("level", ["READ-UNCOMMITTED", "SERIALIZABLE"])
@pytest.mark.parametrize("completion", ["NO_CHAIN", "CHAIN"])
def test_an_open_transaction_is_neither_seen_nor_waited_for(shop, level, completion):
    with (
        session(shop, "INSERT INTO t VALUES (3, 3)", "UPDATE t SET price = 0"),
        server_defaults(shop, **{ISOLATION: level}, completion_type=completion),
    ):
        assert copied(shop.url) == ROWS
        assert copied(shop.engine) == ROWS


MODES = ["ANSI", "TRADITIONAL", "NO_BACKSLASH_ESCAPES,HIGH_NOT_PRECEDENCE,PAD_CHAR_TO_FULL_LENGTH"]
MODES += ["ORACLE", "MSSQL", "MAXDB", "EMPTY_STRING_IS_NULL"] if IS_MARIADB else []
DEFAULTS = [
    *({"sql_mode": mode} for mode in MODES),
    {"sql_select_limit": 1, "max_join_size": 1, "autocommit": 0},
    {"sql_select_limit": 0},
    {"completion_type": "RELEASE"},
    {"init_connect": "SET NAMES latin1, time_zone = '-08:00', sql_select_limit = 1; START TRANSACTION"},
]


@pytest.mark.parametrize("defaults", DEFAULTS, ids=lambda defaults: str(next(iter(defaults.values())))[:20])
def test_the_servers_defaults_change_nothing(mysql, settings, defaults):
    settings(piece_rows=2, retries=0)
    user = mysql.engine.url.database  # init_connect spares an administrator
    mysql.run(
        "SET sql_mode = '', time_zone = '+00:00'",
        "CREATE TABLE t (id char(5) PRIMARY KEY, `a b` text, at timestamp NULL)",
        r"INSERT INTO t VALUES ('', '', 0), ('a\\', '日', NULL), ('b''', '%', '2024-01-01')",
        f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'",
        f"GRANT SELECT ON t TO {user}",
    )
    for fast in (True, False):
        settings(fast_reader=fast)
        with server_defaults(mysql, **defaults):
            table = sql_table(mysql.url.replace("tester", user), "t", incremental=incremental("at"))
            load(table, refresh="drop_sources")
        (found,) = ask('SELECT id, a_b, epoch("at") FROM t ORDER BY id')
        assert found == [("", "", None), ("a\\", "日", None), ("b'", "%", 1704067200)]


def test_a_query_is_still_read_in_the_servers_grammar(shop):
    with server_defaults(shop, sql_mode="ANSI"):
        assert copied(shop.url, query="""SELECT "id" || 'x' AS a FROM t""") == [("1x",), ("2x",)]


# Waits


def test_a_lock_is_waited_for_no_longer_than_lock_timeout(shop, settings):
    copied(shop.url)
    settings(lock_timeout=0.5, retries=0)
    with session(shop, "LOCK TABLES t WRITE"), pytest.raises(SourceError, match="raise lock_timeout"):
        copied(shop.url)
    assert rows("t") == ROWS


def test_the_servers_shorter_lock_timeout_stays(shop):
    query = "SELECT @@lock_wait_timeout AS seconds"
    assert copied(shop.url, query=query) == [(60,)]
    with server_defaults(shop, lock_wait_timeout=7):
        assert copied(shop.url, query=query) == [(7,)]


@pytest.mark.parametrize("stall_at", [b"", b"last row"], ids=["handshake", "rows"])
def test_a_stall_ends_at_read_timeout(mysql, reader, settings, stall_at):
    mysql.run("CREATE TABLE t AS SELECT 'first row' AS a UNION ALL SELECT 'last row'")
    settings(read_timeout=0.5, retries=0)
    started = time.monotonic()
    with (
        proxied(mysql, stall_at=stall_at) as url,
        pytest.raises(SourceError, match="no answer came"),
    ):
        copied(url)
    assert time.monotonic() - started < 9
    gc.collect()  # a driver that complains of its lost result fails this test, and not a later one


def test_a_stalled_read_lets_go_of_its_table(mysql, settings):
    mysql.run("CREATE TABLE t AS SELECT 'first row' AS a")
    settings(read_timeout=0.5, retries=0)
    with proxied(mysql, stall_at=b"first row") as url:
        with pytest.raises(SourceError, match="no answer"):
            copied(url)
        mysql.run("SET lock_wait_timeout = 2", "ALTER TABLE t ADD b int")
    assert mysql.rows("SELECT * FROM t") == [("first row", None)]


def test_a_stop_ends_a_wait_for_a_lock(shop):
    command = [sys.executable, "-m", "sql_source", "load", shop.url, "copy.duckdb"]
    with session(shop, "LOCK TABLES t WRITE"), subprocess.Popen(command) as run:
        until(lambda: shop.rows(WAITING) or run.poll())
        run.send_signal(signal.SIGTERM)
        assert run.wait(5) == 128 + signal.SIGTERM


# Cursors


@pytest.fixture(params=["timestamp", "datetime(6)", "date"])
def diary(mysql, request):
    """A table with a row for each of 300 days."""
    mysql.run(f"CREATE TABLE t (id int PRIMARY KEY, at {request.param} NOT NULL, note text, KEY (at))")
    days = (f"({n}, '2020-01-01' + INTERVAL {n} DAY, '')" for n in range(1, 301))
    mysql.run(f"INSERT INTO t VALUES {', '.join(days)}", "ANALYZE TABLE t")
    return mysql


def cursor_of(db, saved, **options):
    database = Database.of(db.url)
    table = catalog.select_table(database, catalog.reflect(database, None, ["t"])["t"])
    return Cursor(incremental("at", **options), database, table, saved)


def test_a_zero_cursor_arrives_through_the_index(diary):
    statements = []
    with proxied(diary, refuse=statements.append) as url:
        load(table := sql_table(url, "t", incremental=incremental("at"), audit_rows=0))
        diary.run("SET sql_mode = ''", "INSERT INTO t VALUES (0, 0, 'zero')")
        assert load(table).tables["t"].rows_loaded == 1
    assert rows("t")[0] == (0, None, "zero")
    read = [statement for statement in statements if "t.note" in statement][-1]
    with session(diary, "SET sql_mode = ''") as connection:
        plan = connection.exec_driver_sql(f"EXPLAIN FORMAT = TRADITIONAL {read}").one()
    assert (plan.type, plan.key) == ("range", "at")


def test_zero_cursors_can_be_excluded_and_counted(diary):
    diary.run("SET sql_mode = ''", "INSERT INTO t VALUES (0, 0, ''), (-1, 0, '')")
    assert len(copied(diary.url, incremental=incremental("at", on_cursor_value_missing="exclude"))) == 300
    assert cursor_of(diary, {}, on_cursor_value_missing="exclude").count_excluded() == 2
    assert cursor_of(diary, {}).count_excluded() == 0


# Tables and values


@pytest.mark.parametrize("size", [300_000, 3_000_000])
def test_wide_rows_can_be_sorted(mysql, reader, size):
    documents = [(n, 9 - n, json.dumps([str(n) * size])) for n in range(4)]
    mysql.run("CREATE TABLE t (id int PRIMARY KEY, n int, document json)")
    mysql.insert("t", documents)
    table = sql_table(mysql.url, "t", incremental=incremental("n", row_order="asc"))
    assert [row["id"] for row in table] == [3, 2, 1, 0]


@pytest.mark.parametrize("query", [None, "SELECT * FROM t"], ids=["table", "query"])
def test_bytes_with_no_letter_are_unfit(mysql, reader, query):
    gaps = {"cp1250": "c381", "cp1251": "3f98", "greek": "41ff", "tis620": "41ff"}
    gaps |= {"sjis": "8540", "gbk": "a140", "euckr": "c9a1", "hebrew": "41bf"}
    gaps |= {"ascii": "41e9"} if IS_MARIADB else {"gb18030": "fe39fe39"}
    mysql.run(
        "SET sql_mode = ''",
        f"CREATE TABLE t (id int, {', '.join(f'{name}_ text CHARSET {name}' for name in gaps)})",
        f"INSERT INTO t VALUES (1, {', '.join(f'unhex({code!r})' for code in gaps.values())})",
        f"""INSERT INTO t VALUES (2, {", ".join(["'why? '"] * len(gaps))})""",
    )
    assert copied(mysql.url, query=query) == [(1, *[None] * len(gaps)), (2, *["why? "] * len(gaps))]
    assert ask("SELECT count(*) FROM _sql_source_unfit") == [[(len(gaps),)]]


def test_a_letter_with_two_codes_is_not_unfit(mysql):
    mysql.run("CREATE TABLE t (a text CHARSET cp932)", "INSERT INTO t VALUES (x'81e0'), (x'8790')")
    assert copied(mysql.url) == [("≒",), ("≒",)]


def test_a_login_that_may_read_only_some_columns(shop):
    user = shop.engine.url.database
    shop.run(
        f"CREATE USER {user} IDENTIFIED BY '{PASSWORD}'",
        "CREATE TABLE whole AS SELECT 1 AS a",
        f"GRANT SELECT (id) ON t TO {user}",
        f"GRANT SELECT ON whole TO {user}",
    )
    url = shop.url.replace("tester", user)
    with pytest.raises(SourceError, match="Not every column of t "):
        load(sql_database(url))
    assert rows("whole") == [(1,)]
    assert copied(url, included_columns=["id"]) == [(1,), (2,)]


def test_advice_follows_the_code_and_not_the_words(shop):
    with pytest.raises(SourceError, match=r"password_encoding_ssl.*\(error 1054\)\.$"):
        copied(shop.url, query="SELECT password_encoding_ssl FROM t")


@pytest.mark.skipif(IS_MARIADB, reason="MariaDB only warns of a bad value in a SELECT")
def test_an_error_does_not_quote_a_value(mysql):
    mysql.run("CREATE TABLE t AS SELECT 'top secret' AS a")
    with pytest.raises(SourceError, match=r"Incorrect string value: \(a value\) for function uuid_to_bin"):
        copied(mysql.url, query="SELECT uuid_to_bin(a) AS b FROM t")


# Proxies, and servers that only speak the protocol


def like_tidb(statement):
    return 1235 if "READ ONLY" in statement else None


def like_vitess(statement):
    return 1231 if any(int(number) >= 2**63 for number in re.findall(r"\d+", statement)) else None


@pytest.mark.parametrize("refuse", [like_tidb, like_vitess])
def test_a_server_that_refuses_what_mysql_allows(shop, refuse):
    with server_defaults(shop, sql_select_limit=1), proxied(shop, refuse=refuse) as url:
        assert copied(url) == ROWS


def test_tls_that_ends_at_a_proxy(shop, tmp_path):
    files = make_certificates(tmp_path)
    with proxied(shop, certificates=files) as url:
        assert copied(f"{url}?ssl_ca={files.ca}") == ROWS


@pytest.mark.parametrize("private", ["_execute_command", "_read_packet", "_rfile", "_sock", "_result"])
def test_a_pymysql_whose_private_names_differ(shop, tmp_path, private):
    (tmp_path / "pymysql").mkdir()
    for file in (installed := Path(pymysql.__file__).parent).rglob("*.py"):
        (copy := tmp_path / "pymysql" / file.relative_to(installed)).parent.mkdir(exist_ok=True)
        copy.write_text(re.sub(rf"\b{private}\b", "_renamed", file.read_text()))
    script = f"""if True:
        import pymysql, sql_source
        assert pymysql.__file__.startswith({str(tmp_path)!r})
        for query in (None, "SELECT id, price, 'é' AS note FROM t"):
            rows = sql_source.sql_table({shop.url!r}, "t", query=query)
            print(*(value for row in rows for value in row.values()))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["1 1.25 2 2.50", "1 1.25 é 2 2.50 é"]

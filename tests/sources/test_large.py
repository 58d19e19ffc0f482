"""Values and tables that cross the readers' blocks and the servers' packets."""

from __future__ import annotations

import hashlib
import time

import pytest

import sql_source
from tests.sources.copies import ask, column_types, load, rows

FULL_PACKET = 2**24 - 1
COUNT = {
    "postgres": "SELECT generate_series(1, {}) AS i",
    "mysql": "SELECT row_number() OVER () AS i "
    "FROM information_schema.collations a, information_schema.collations b LIMIT {}",
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) SELECT i FROM n",
}


def digests(db, table: str) -> list[tuple[str]]:
    load(sql_source.sql_table(db.url, table))
    return ask(f"SELECT md5(v) FROM {table} ORDER BY length(v)")[0]


def md5(text: str) -> tuple[str]:
    return (hashlib.md5(text.encode()).hexdigest(),)


def test_a_value_of_50_megabytes(db, reader):
    line = "é" * 499 + '"\n'
    values = ["a", line * 50_000, "bb"]
    repeated = "replace(hex(zeroblob(50000)), '00', v)" if db.kind == "sqlite" else "repeat(v, 50000)"
    db.run(f"CREATE TABLE t (v {'longtext' if db.kind == 'mysql' else 'text'})")
    db.insert("t", [("a",), (line,), ("bb",)])
    db.run(f"UPDATE t SET v = {repeated} WHERE length(v) > 2")
    assert digests(db, "t") == [md5(value) for value in sorted(values, key=len)]


@pytest.mark.parametrize("filling", ["\r\n", "\n\r", '"\n', '\n"', "\ufeff", "\\\n", "\\n"])
def test_line_ends_and_escapes_across_the_parsers_steps(postgres, filling):
    values = [filling * (500_000 + n) for n in range(6)]
    postgres.run("CREATE TABLE t (v text)")
    postgres.insert("t", [(value,) for value in values])
    assert digests(postgres, "t") == [md5(value) for value in values]


def test_mysql_rows_that_just_fill_their_packets(mysql):
    # A row starts with 2 bytes. A length takes 4 below 16 MB, and 9 from there on.
    sizes = [
        1,
        2**16 - 1,
        2**16,
        FULL_PACKET - 7,
        FULL_PACKET - 6,
        FULL_PACKET - 5,
        2**24,
        2 * FULL_PACKET - 11,
    ]
    mysql.run(
        "CREATE TABLE t (v longtext) ENGINE = MyISAM",
        *(f"INSERT INTO t SELECT repeat('x', {n})" for n in sizes),
    )
    assert digests(mysql, "t") == [md5("x" * size) for size in sizes]


def test_a_mysql_value_beyond_max_allowed_packet(mysql, reader):
    mysql.run("CREATE TABLE t (v longtext)", "INSERT INTO t SELECT repeat('x', 2000000)")
    mysql.run("SET GLOBAL max_allowed_packet = 1048576")
    try:
        assert digests(mysql, "t") == [md5("x" * 2_000_000)]
    finally:
        mysql.run("SET GLOBAL max_allowed_packet = 268435456")


def test_a_mysql_server_that_prepares_no_statement(mysql):
    mysql.run(
        "CREATE TABLE t (v text)", "INSERT INTO t VALUES ('a')", "SET GLOBAL max_prepared_stmt_count = 0"
    )
    try:
        assert digests(mysql, "t") == [md5("a")]
    finally:
        mysql.run("SET GLOBAL max_prepared_stmt_count = DEFAULT")


def test_the_most_columns_that_a_table_can_have(db):
    count = {"postgres": 1500, "mysql": 1000, "sqlite": 1998}[db.kind]
    written = [tuple(None if (row + n) % 7 == 0 else row + n for n in range(count)) for row in range(120)]
    kinds = ("smallint", "real" if db.kind == "sqlite" else "smallint")
    columns = ", ".join(f"c{n} {kinds[n % 2]}" for n in range(count))
    values = ", ".join(map(str, written)).replace("None", "NULL")
    db.run(f"CREATE TABLE t ({columns})", f"INSERT INTO t VALUES {values}")
    load(sql_source.sql_table(db.url, "t"))
    assert ask("FROM t")[0] == written


@pytest.mark.parametrize("late", ["NULL", "'a,b'", "char(30)", "char(31)", "0.1 + 0.2", "9e999", "'1.0x'"])
def test_sqlite_columns_that_turn_odd_in_a_late_block(sqlite, monkeypatch, late):
    sqlite.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT, b DECIMAL(9, 2), c INTEGER, d TEXT)",
        f"INSERT INTO t SELECT i, 'x', i, i, 'y' FROM ({COUNT['sqlite'].format(5000)})",
        f"INSERT INTO t VALUES (5001, {late}, {late}, {late}, 'y'), (5002, NULL, NULL, NULL, NULL)",
    )

    def loaded(fast: str) -> list:
        monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", fast)
        load(sql_source.sql_table(sqlite.url, "t"), refresh="drop_data")
        return [
            column_types("t"),
            *ask("FROM t ORDER BY id", "SELECT column_name, value FROM _sql_source_unfit ORDER BY ALL"),
        ]

    assert loaded("true") == loaded("false")


def test_a_slow_map_outlasts_net_write_timeout(mysql, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__RETRIES", "0")
    numbers = COUNT["mysql"].format(1500)
    mysql.run(f"CREATE TABLE t ENGINE = MyISAM AS SELECT repeat('x', 60000) AS v FROM ({numbers}) n")
    pauses = [2.5]

    def slow(chunk):
        time.sleep(pauses.pop() if pauses else 0)
        return chunk

    url = f"{mysql.url}?init_command=SET net_write_timeout = 1"
    assert (
        load(sql_source.sql_table(url, "t", backend="pyarrow").add_map(slow)).tables["t"].rows_loaded == 1500
    )


def test_a_column_that_is_null_until_the_last_row(db, reader):
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, padding text, day date, price decimal(5, 2))",
        f"INSERT INTO t (id, padding) SELECT i, '{'x' * 1000}' FROM ({COUNT[db.kind].format(10_000)}) n",
        "INSERT INTO t VALUES (10001, '', '2024-01-31', 0.5)",
    )
    load(sql_source.sql_table(db.url, "t"))
    query = "SELECT count(DISTINCT id), count(*), max(day)::VARCHAR, sum(price)::VARCHAR FROM t"
    assert ask(query) == [[(10_001, 10_001, "2024-01-31", "0.50")]]


@pytest.mark.parametrize("suffix", ["", "WITHOUT ROWID"])
def test_a_late_fraction_widens_a_sqlite_column(sqlite, reader, suffix):
    sqlite.run(
        f"CREATE TABLE t (id INTEGER PRIMARY KEY, v INTEGER) {suffix}",
        f"INSERT INTO t SELECT i * i * i - 1000, i FROM ({COUNT['sqlite'].format(9000)})",
        f"INSERT INTO t VALUES ({-(2**63)}, 0), ({2**63 - 1}, 2.5)",
    )
    load(sql_source.sql_table(sqlite.url, "t"))
    assert column_types("t")["v"] == "DOUBLE"
    assert rows("t") == sqlite.rows("SELECT * FROM t ORDER BY id")

"""What is read: tables, views, queries, callbacks and the user's own metadata."""

from __future__ import annotations

import datetime as dt
import re
from decimal import Decimal

import numpy as np
import pendulum
import pytest
import sqlalchemy as sa

import sql_source
from sql_source import ConfigError, SourceError, sql_database, sql_table
from tests.servers import IS_MARIADB
from tests.sources.copies import column_types, copied, load, rows

NAMES = ('a"b', "a`b", "it's", "%s", ":c", "a?", "a.b", "名前", "a\nb", "a\\b", "[x]", "select")
ONE, TWO = (1, Decimal("1.25"), "a:b"), (2, Decimal("2.50"), "50%")


@pytest.fixture
def shop(db):
    db.run("CREATE TABLE t (id integer PRIMARY KEY, price decimal(5, 2), note varchar(9))")
    db.insert("t", [ONE, TWO])
    return db


def quote(db, name: str) -> str:
    mark = "`" if db.kind == "mysql" else '"'
    return mark + name.replace(mark, mark * 2) + mark


def test_odd_names(db, reader, monkeypatch):
    monkeypatch.setenv("SCHEMA__NAMING", "direct")
    odd = "".join(NAMES)
    columns = ", ".join(f"{quote(db, name)} numeric DEFAULT 2" for name in NAMES)
    db.run(
        f"CREATE TABLE {quote(db, odd)} ({quote(db, odd)} int DEFAULT 1 PRIMARY KEY, {columns})",
        f"INSERT INTO {quote(db, odd)} ({quote(db, odd)}) VALUES (1)",
    )
    source = sql_database(db.url)
    source[odd].apply_hints(incremental=sql_source.incremental(odd, initial_value=0))
    assert load(source).tables[odd].disposition == "merge"
    assert list(column_types(odd)) == [odd, *NAMES]
    assert rows(odd) == [(1, *[2] * len(NAMES))]


def test_mysql_tables_that_differ_only_in_case(mysql):
    mysql.run(
        "CREATE TABLE t (a int PRIMARY KEY) SELECT 1 AS a", "CREATE TABLE T (b int PRIMARY KEY) SELECT 2 AS b"
    )
    load(sql_database(mysql.url))
    assert (rows("t"), rows("t_2")) == ([(1,)], [(2,)])


def test_a_query_from_sqlalchemy(shop):
    table = sa.table("t", sa.column("id"), sa.column("price"))
    assert copied(shop.url, query=sa.select(table).where(table.c.id == 2)) == [TWO[:2]]


def test_no_mysql_column_is_overlooked(mysql):
    compressed, versioned = ("COMPRESSED", "WITH SYSTEM VERSIONING") if IS_MARIADB else ("", "")
    mysql.run(
        f"""CREATE TABLE t (
            a int INVISIBLE DEFAULT 1, b text {compressed} DEFAULT ('x'), c int AS (a + 2) VIRTUAL,
            d enum('x)', 'y\\n''') DEFAULT 'x)' COMMENT 'one\\ntwo', e int DEFAULT (1 + 4) CHECK (e > 0)
        ) {versioned}""",
        "INSERT INTO t VALUES ()",
    )
    load(sql_database(mysql.url))
    assert rows("t") == [(1, "x", 3, "x)", 5)]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT * FROM t WHERE note = 'a:b';\n", [ONE]),
        ("SELECT * FROM t WHERE note LIKE '%0%' -- a :comment", [TWO]),
        ("SELECT id FROM t WHERE id = 1; -- done", [(1,)]),
        ("WITH c AS (SELECT * FROM t) SELECT * FROM c ORDER BY id DESC LIMIT 1", [TWO]),
        ("SELECT count(*) AS n, sum(price) AS total, NULL AS void FROM t", [(2, 3.75, None)]),
        ("SELECT id * 5000000000 AS n, price * 0.125 FROM t WHERE id = 1", [(5 * 10**9, 0.15625)]),
        ("SELECT ':x' a, '%s' b, '?' d, '; -- e' e", [(":x", "%s", "?", "; -- e")]),
    ],
)
def test_a_query(shop, query, expected):
    assert copied(shop.url, "q", query=query) == expected


def test_a_postgres_query_with_casts_and_backslashes(postgres, reader):
    assert copied(postgres.url, query=r"SELECT '1'::int AS a, '\:b' AS b, (ARRAY[1, 2])[2:2] AS c") == [
        (1, r"\:b", [2])
    ]


def test_a_query_with_one_name_twice(postgres):
    with pytest.raises(ConfigError, match="aliases"):
        copied(postgres.url, query="SELECT 1 AS a, 2 AS a")


def test_a_query_cannot_write(postgres):
    postgres.run("CREATE SEQUENCE s")
    with pytest.raises(SourceError, match="read-only"):
        copied(postgres.url, query="SELECT nextval('s')")


def test_views(shop, reader):
    shop.run("CREATE VIEW v AS SELECT id, price, price * 2 AS twice FROM t WHERE id = 1")
    assert list(sql_database(shop.url).resources) == ["t"]
    load(sql_database(shop.url, include_views=True))
    assert rows("v") == [(1, 1.25, 2.5)]


@pytest.mark.parametrize("kind", ["mysql", "sqlite"])
def test_a_broken_view_stops_no_other_table(request, kind):
    db = request.getfixturevalue(kind)
    db.run("CREATE TABLE t (a int)", "CREATE TABLE gone (a int)", "CREATE VIEW v AS SELECT a FROM gone")
    db.run("DROP TABLE gone", "INSERT INTO t VALUES (1)")
    with pytest.raises(SourceError, match="could not describe v"):
        load(sql_database(db.url, include_views=True))
    assert rows("t") == [(1,)]


def test_a_sqlite_view_may_break_its_declared_types(sqlite, reader):
    sqlite.run(
        "CREATE TABLE t (s text, r real)",
        "INSERT INTO t VALUES ('a', 0.1 + 0.2)",
        "CREATE VIEW v AS SELECT s FROM t UNION ALL SELECT r FROM t",
    )
    assert set(copied(sqlite.url, "v")) == {(str(s),) for (s,) in sqlite.rows("SELECT * FROM v")}


def test_partitions_arrive_once_in_their_parent(postgres):
    postgres.run(
        "CREATE TABLE t (id int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10) PARTITION BY HASH (id)",
        "CREATE TABLE lowest PARTITION OF low FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
        "CREATE TABLE rest PARTITION OF t DEFAULT",
        "INSERT INTO t VALUES (1), (11)",
    )
    assert list(load(sql_database(postgres.url)).tables) == ["t"]
    assert rows("t") == [(1,), (11,)]
    assert copied(postgres.url, "rest") == [(11,)]


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_an_unreadable_table_is_named_and_the_others_load(request, reader, kind):
    db = request.getfixturevalue(kind)
    user = sa.make_url(db.url).database
    db.run(
        f"CREATE USER {user} {'PASSWORD' if kind == 'postgres' else 'IDENTIFIED BY'} 'open-sesame'",
        "CREATE TABLE t AS SELECT 1 AS a",
        "CREATE TABLE wages AS SELECT 1 AS a",
        f"GRANT SELECT ON t TO {user}",
        f"GRANT INSERT ON wages TO {user}",
    )
    with pytest.raises(SourceError, match=r"wages.*Grant this login SELECT"):
        load(sql_database(sa.make_url(db.url).set(username=user, password="open-sesame")))
    assert rows("t") == [(1,)]


def test_another_schema(postgres):
    postgres.run('CREATE SCHEMA "My %"', 'CREATE TABLE "My %".t AS SELECT 1', "CREATE TABLE t AS SELECT 2")
    assert copied(postgres.url, schema="My %") == [(1,)]
    with pytest.raises(ConfigError, match=re.escape("Did you mean 'My %'?")):
        sql_database(postgres.url, schema="my%")


def test_a_table_adapter_removes_columns(shop):
    def without_note(table):
        table._columns.remove(table.c.note)

    assert copied(shop.url, table_adapter_callback=without_note) == [ONE[:2], TWO[:2]]


def test_a_table_adapter_computes_a_column(shop, reader):
    def with_square(table):
        return sa.select(table.c.id, (table.c.price * table.c.price).label("square")).subquery()

    assert copied(shop.url, table_adapter_callback=with_square) == [(1, 1.5625), (2, 6.25)]


def test_an_adapter_keeps_what_sqlite_declared(sqlite):
    sqlite.run("CREATE TABLE t (a TIMESTAMPTZ, b STRING)", "INSERT INTO t VALUES (NULL, 'x')")
    assert copied(sqlite.url, table_adapter_callback=lambda table: None) == [(None, "x")]
    assert column_types("t") == {"a": "TIMESTAMP WITH TIME ZONE", "b": "VARCHAR"}


@pytest.mark.parametrize(("type_", "expected"), [(sa.Double, 1.25), (sa.String, "1.25"), (sa.Integer, None)])
def test_a_type_adapter(postgres, reader, type_, expected):
    postgres.run("CREATE TABLE t AS SELECT 1.25 AS v")
    assert copied(postgres.url, type_adapter_callback=lambda _: type_) == [(expected,)]


@pytest.mark.parametrize(
    "adapter",
    [
        lambda query, table: query.where(table.c.note.in_(["50%", "x"])),
        lambda query, table, incremental, engine: sa.text("SELECT * FROM t WHERE note = :n").bindparams(
            n="50%"
        ),
    ],
    ids=["select", "text"],
)
def test_a_query_adapter(shop, reader, adapter):
    assert copied(shop.url, query_adapter_callback=adapter) == [TWO]


def test_the_parameters_of_a_text_query_keep_their_values(db):
    db.run("CREATE TABLE t (id integer, note varchar(9), made timestamp)")
    db.insert("t", [(1, "a\\b", "2024-01-02 00:00:00"), (1, "a\\b", "2023-01-02 00:00:00")])
    query = sa.text("SELECT id FROM t WHERE note = :note AND made > :start AND id IN :ids")
    ids = sa.bindparam("ids", list(np.arange(2)), expanding=True)
    query = query.bindparams(ids, note="a\\b")
    assert copied(db.url, query=query.bindparams(start=pendulum.naive(2024, 1, 1))) == [(1,)]
    with pytest.raises(ConfigError, match="no value for :start"):
        copied(db.url, query=query)
    with pytest.raises(ConfigError, match="Give each parameter as text"):
        copied(db.url, query=query.bindparams(start=object()))


@pytest.mark.parametrize("section", ["", ".order_items", ".OrderItem", ".main.OrderItems"])
def test_an_exclusion_that_no_table_reads_is_refused(sqlite, project, section):
    sqlite.run("CREATE TABLE OrderItems (id integer, card text)")
    (project / ".dlt").mkdir(exist_ok=True)
    settings = project / ".dlt" / "config.toml"
    settings.write_text(f"[sources.sql_database{section}]\nexcluded_columns = ['card']\n")
    with pytest.raises(ConfigError, match=r'\[sources.sql_database.(<table>|"OrderItems")\]'):
        sql_database(sqlite.url)
    if section:
        settings.write_text(f"{settings.read_text()}[sources.sql_database.OrderItems]\n")
        assert list(sql_database(sqlite.url).resources) == ["OrderItems"]


def test_an_exclusion_in_the_environment_has_no_letter_case(sqlite, monkeypatch):
    sqlite.run("CREATE TABLE OrderItems (id integer, card text)", "INSERT INTO OrderItems VALUES (1, 'x')")
    monkeypatch.setenv("SOURCES__SQL_DATABASE__ORDERITEMS__EXCLUDED_COLUMNS", "card")
    load(sql_database(sqlite.url))
    assert rows("order_items") == [(1,)]


def test_declared_metadata_chooses_the_columns_and_the_key(shop, reader):
    metadata = sa.MetaData()
    sa.Table(
        "t", metadata, sa.Column("note", sa.Text, primary_key=True), sa.Column("id", sa.Integer, key="n")
    )
    table = sql_table(shop.url, "t", metadata=metadata, incremental=sql_source.incremental("id"))
    assert load(table).tables["t"].disposition == "merge"
    assert rows("t") == [("50%", 2), ("a:b", 1)]


def test_a_zoned_time_that_is_declared_naive_is_in_utc(postgres, reader):
    postgres.run("CREATE TABLE t AS SELECT timestamptz '2024-01-31 12:00+00' AS v")
    sa.Table("t", metadata := sa.MetaData(), sa.Column("v", sa.DateTime))
    url = f"{postgres.url}?options=-c TimeZone=Asia/Tokyo"
    assert copied(url, metadata=metadata) == [(dt.datetime(2024, 1, 31, 12),)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "tt"}, r"no table 'tt'.*Did you mean 't'\?"),
        ({"included_columns": ["prize"]}, r"no column 'prize'.*Did you mean 'price'\?"),
        ({"excluded_columns": "price"}, "as a list"),
        ({"query": "SELECT prize FROM t"}, "could not run the query for t.*prize"),
    ],
)
def test_a_wrong_name(shop, options, message):
    with pytest.raises(sql_source.SqlSourceError, match=message):
        copied(shop.url, **options)

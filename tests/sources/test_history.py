"""What a source tells of its history: a table's identity, its rows' versions and the server's position."""

import time
import uuid
from contextlib import closing

import pytest
import sqlalchemy as sa

from sql_source.sources.sql import catalog
from sql_source.sources.sql.database import Database, Interrupted, Unreachable
from sql_source.sources.sql.dialects import mysql_gtids
from sql_source.sources.sql.reader import Reader
from tests.servers import IS_MARIADB, free_port, mysql_server, postgres_server, postgres_standby

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v int)"


def selected(url, name="t"):
    with closing(Database.of(url)) as source:
        return catalog.select_table(source, catalog.reflect(source, None, [name])[name])


def position(url):
    with closing(Database.of(url)) as source:
        return source.server_position()


def changed_ids(url, mark):
    """The rows of t that were written since the mark. Both readers must agree."""
    rows, found = selected(url), []
    with closing(Database.of(url)) as source:
        for fast in (True, False):
            chunks = Reader(source, fast).chunks(rows.where(source.dialect.changed_since(mark)))
            found.append(sorted(key for chunk in chunks for key in chunk.data["id"].to_pylist()))
    assert found[0] == found[1]
    return found[0]


def new_login(db):
    name = f"reader_{uuid.uuid4().hex[:8]}"
    db.run(f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
    return name, sa.make_url(db.url).set(username=name, password="secret").render_as_string(False)


def assert_each_changes_identity(db, *steps):
    for step in steps:
        before = selected(db.url).identity
        if db.kind == "mysql":
            time.sleep(1.05)  # create_time counts whole seconds
        db.run(*step.split("; "))
        assert selected(db.url).identity not in (before, None), step


def test_only_a_table_has_an_identity(db):
    db.run(TABLE, "CREATE VIEW w AS SELECT * FROM t")
    with closing(Database.of(db.url)) as source:
        query = catalog.select_query(source, "q", "SELECT * FROM t")
    table = selected(db.url).only(["id"]).first(1)
    assert (table.is_table, len(table.identity), table.has_row_versions) == (True, 16, db.kind == "postgres")
    for rows in (selected(db.url, "w"), query):
        assert (rows.is_table, rows.identity, rows.has_row_versions) == (False, None, False)


def test_another_dialect_tells_a_table_from_a_view(project):
    import duckdb

    with duckdb.connect(project / "other.duckdb") as file:
        file.execute(f"{TABLE}; CREATE VIEW w AS FROM t")
    url = "duckdb:///other.duckdb"
    assert [selected(url, name).is_table for name in "tw"] == [True, False]
    assert (selected(url).identity, position(url)) == (None, None)


def test_writes_and_upkeep_keep_the_identity(db):
    db.run(TABLE)
    before = selected(db.url).identity
    if db.kind == "mysql":
        time.sleep(1.05)
    upkeep = {
        "postgres": [
            "VACUUM FULL",
            "ANALYZE t",
            "CREATE INDEX i ON t (v)",
            "ALTER TABLE t ALTER v SET DEFAULT 1",
        ],
        "mysql": ["ANALYZE TABLE t"],
        "sqlite": ["ANALYZE", "CREATE INDEX i ON t (v)", "VACUUM"],
    }
    db.run("INSERT INTO t VALUES (1, 1), (2, 2)", "UPDATE t SET v = 3", "DELETE FROM t WHERE id = 1")
    db.run(*upkeep[db.kind])
    assert selected(db.url).identity == before


def test_a_replaced_table_or_column_changes_the_identity(db):
    db.run(TABLE)
    assert_each_changes_identity(
        db,
        "CREATE TABLE n (id int PRIMARY KEY, v int); ALTER TABLE t RENAME TO o; ALTER TABLE n RENAME TO t",
        f"DROP TABLE o; DROP TABLE t; {TABLE.replace(')', ', w int)')}",
        "ALTER TABLE t DROP COLUMN v; ALTER TABLE t ADD COLUMN v int",
    )


def test_postgres_notices_changes_that_write_no_row(postgres):
    postgres.run(
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE TYPE size AS ENUM ('big')",
        "CREATE DOMAIN sizes AS size[]",
        "CREATE TYPE crate AS (s sizes)",
        "CREATE TABLE t (id int, m mood, c crate, g int GENERATED ALWAYS AS (id) STORED) "
        "PARTITION BY LIST (id)",
    )
    database = postgres.engine.url.database
    assert_each_changes_identity(
        postgres,
        "CREATE TABLE p PARTITION OF t FOR VALUES IN (1) PARTITION BY LIST (id)",
        "CREATE TABLE pp PARTITION OF p DEFAULT",
        "ALTER TABLE t DETACH PARTITION p",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TYPE size RENAME VALUE 'big' TO 'large'",
        "ALTER TYPE crate ADD ATTRIBUTE weight int",
        "ALTER TABLE t ALTER g DROP EXPRESSION",
        f"DROP TABLE t; {TABLE}",
        f"DROP TABLE t; {TABLE}",
        "ALTER TABLE t DROP v; ALTER TABLE t ADD v int",
        "CREATE TABLE child () INHERITS (t)",
        "ALTER TABLE child NO INHERIT t",
        f"CREATE SCHEMA s; CREATE TABLE s.t (LIKE t); ALTER DATABASE {database} SET search_path = s, public",
    )


def test_row_versions_need_local_heap_tables_and_a_grant(postgres):
    postgres.run(
        TABLE,
        "CREATE MATERIALIZED VIEW m AS SELECT 1 AS id",
        "CREATE TABLE parted (id int) PARTITION BY LIST (id)",
        "CREATE TABLE near PARTITION OF parted FOR VALUES IN (1)",
        "CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler",
        "CREATE TABLE columnar (id int) USING other",
    )
    assert selected(postgres.url, "parted").has_row_versions
    postgres.run(
        "CREATE FOREIGN DATA WRAPPER nothing",
        "CREATE SERVER nowhere FOREIGN DATA WRAPPER nothing",
        "CREATE FOREIGN TABLE far PARTITION OF parted FOR VALUES IN (2) SERVER nowhere",
    )
    found = [selected(postgres.url, name) for name in ("parted", "columnar", "far", "m")]
    assert [rows.has_row_versions for rows in found] == [False] * 4
    assert [rows.is_table for rows in found] == [True, True, False, False]

    name, url = new_login(postgres)
    postgres.run(f"GRANT SELECT (id, v) ON t TO {name}")
    assert not selected(url).has_row_versions
    postgres.run(f"GRANT SELECT ON t TO {name}")
    assert selected(url).has_row_versions

    postgres.run(  # as Citus marks a distributed table
        "CREATE FUNCTION citus_truncate_trigger() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END'",
        "CREATE TRIGGER c AFTER TRUNCATE ON t EXECUTE FUNCTION citus_truncate_trigger()",
    )
    assert not selected(url).has_row_versions


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "pg8000"])
def test_postgres_finds_a_row_that_commits_late(postgres, driver):
    url = postgres.url.replace("postgresql:", f"postgresql+{driver}:")
    postgres.run(
        f"{TABLE} PARTITION BY RANGE (id)",
        "CREATE TABLE p PARTITION OF t DEFAULT",
        "INSERT INTO t VALUES (1), (2)",
    )
    with postgres.engine.begin() as slow:
        slow.exec_driver_sql("INSERT INTO t VALUES (3)")
        postgres.run("INSERT INTO t VALUES (4)")
        found = position(url)
    postgres.run("UPDATE t SET v = 1 WHERE id = 1", "VACUUM FREEZE t")
    assert found.oldest_open < found.progress
    assert found.timeline == 1
    assert changed_ids(url, found.oldest_open) == [1, 3, 4]
    assert changed_ids(url, found.progress) == [1]


def test_postgres_finds_changes_across_a_wraparound_and_on_a_standby():
    with postgres_server(next_transaction=2**32 - 20, autovacuum="off") as primary:
        db = primary.admin
        db.run(TABLE, "INSERT INTO t VALUES (0)")
        before = position(db.url)
        db.run(*(f"INSERT INTO t VALUES ({key})" for key in range(1, 31)))
        after = position(db.url)
        db.run("INSERT INTO t VALUES (31)")
        assert before.progress < 2**32 < after.oldest_open
        with postgres_standby(primary) as standby:
            for url in (db.url, standby.admin.url):
                assert changed_ids(url, before.oldest_open) == list(range(1, 32))
                assert changed_ids(url, after.oldest_open) == [31]
                assert changed_ids(url, 2**32) == changed_ids(url, 2**32 + 3)
                assert changed_ids(url, position(url).progress) == []
            found, rows = position(standby.admin.url), selected(standby.admin.url)
            assert (found.progress, found.timeline) == (after.progress + 1, None)
            assert (rows.identity, rows.has_row_versions) == (selected(db.url).identity, True)


def test_postgres_position_is_kept_until_close(postgres):
    source = Database.of(postgres.url)
    first = source.server_position()
    postgres.run(TABLE)
    assert source.server_position() == first
    second = source.server_position(fresh=True)
    postgres.run("DROP TABLE t")
    source.close()
    assert first.progress < second.progress < source.server_position().progress
    source.close()


def test_postgres_tells_as_much_of_its_position_as_it_allows(postgres):
    _, url = new_login(postgres)
    assert position(url).timeline == 1
    postgres.run("REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    assert position(url).timeline is None
    postgres.run("REVOKE EXECUTE ON FUNCTION txid_current_snapshot FROM PUBLIC")
    assert position(url) is None


def test_postgres_position_is_not_guessed_after_an_interruption(postgres):
    postgres.run(
        "CREATE FUNCTION public.pg_is_in_recovery() RETURNS bool LANGUAGE plpgsql "
        "AS 'BEGIN RAISE query_canceled; END'",
        f"ALTER DATABASE {postgres.engine.url.database} SET search_path = public, pg_catalog",
    )
    with pytest.raises(Interrupted):
        position(postgres.url)
    with pytest.raises(Unreachable):
        position(f"postgresql://nobody@127.0.0.1:{free_port()}/none")


def test_no_position_without_gtids(mysql, sqlite):
    assert (position(mysql.url), position(sqlite.url)) == (None, None)


def test_mysql_position_counts_transactions():
    gtids = {} if IS_MARIADB else {"gtid_mode": "ON", "enforce_gtid_consistency": "ON"}
    with mysql_server(log_bin="binlog", server_id=1, **gtids) as server, server.database() as db:
        before = position(db.url)
        db.run(TABLE, "INSERT INTO t VALUES (1, 1), (2, 2)")
        after = position(db.url)
    assert (after.progress, after.oldest_open, after.timeline) == (before.progress + 2, None, None)


def test_gtid_sets_are_counted():
    server = "3e11fa47-71ca-11e1-9e33-c80aa9429562"
    assert mysql_gtids.count_mysql(f"{server}:1-5:7,\n{server}:11-12:tag_1:1-3") == 11
    assert mysql_gtids.count_mariadb("0-1-100,1-22-5") == 105

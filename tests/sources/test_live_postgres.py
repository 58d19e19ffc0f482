"""PostgreSQL beside other sessions, policies, odd defaults and a connection pooler."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import sqlalchemy as sa

from sql_source import ConfigError, SourceError, incremental, sql_database, sql_table
from sql_source.cli import main
from sql_source.sources.sql.database import Database
from tests.pipelines.copies import copied, load, pipeline
from tests.pipelines.gates import numbers, until
from tests.servers import PASSWORD, USER, free_port, pgbouncer

ROWS = [(i, i) for i in range(100)]
FILL = "INSERT INTO t SELECT i, i FROM generate_series(0, 99) i"
RELOAD = f"TRUNCATE t; {FILL}"
WIDEN = "ALTER TABLE t ALTER n TYPE bigint USING n + 5000000000"
SWAP = "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u TABLE t; DROP TABLE t; ALTER TABLE u RENAME TO t"
DRIVERS = ["psycopg2", "psycopg", "pg8000"]


def through(driver, url):
    return url.replace("postgresql", f"postgresql+{driver}", 1)


def load_during(db, migration, resource, **options):
    """Load while another session migrates, and commits only once the load waits for it."""
    with ThreadPoolExecutor(1) as thread, db.engine.connect() as rival:
        rival.exec_driver_sql(migration)
        done = thread.submit(load, resource, **options)
        until(lambda: done.done() or db.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
        rival.commit()
    return done.result()


MIGRATIONS = {
    "reload": (RELOAD, ROWS),
    "swap": (SWAP, ROWS),
    "widen": (WIDEN, [(i, i + 5_000_000_000) for i in range(100)]),
    "retype": ("ALTER TABLE t ALTER n TYPE text USING 'n' || n", [(i, f"n{i}") for i in range(100)]),
    "add": ("ALTER TABLE t ADD m int DEFAULT 7", [(i, i, 7) for i in range(100)]),
    "drop": ("ALTER TABLE t DROP n", [(i,) for i in range(100)]),
}


@pytest.mark.parametrize(
    ("way", "change"),
    [
        *product(["psycopg2", "query", "adapter", "pieces", "workers"], MIGRATIONS),
        *product(["psycopg", "pg8000"], ["reload", "retype", "drop"]),  # new rows, a new type, and an error
    ],
)
def test_a_migration_that_commits_while_we_wait(postgres, monkeypatch, way, change):
    migration, expected = MIGRATIONS[change]
    numbers(postgres, len(ROWS))
    if way in ("pieces", "workers"):
        monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "40")
    url = through(way, postgres.url) if way in DRIVERS else postgres.url
    ways = {
        "query": {"query": "SELECT * FROM t"},
        "adapter": {"query_adapter_callback": lambda query, _: query},
    }
    resource = sql_table(url, "t", **ways.get(way, {}))
    with ThreadPoolExecutor(2) as workers:
        load_during(postgres, migration, resource, executor=workers if way == "workers" else None)
    assert copied() == expected


@pytest.mark.parametrize("migration", [RELOAD, SWAP, "ALTER TABLE t ALTER id TYPE bigint"])
def test_a_migration_that_holds_up_the_reflection_of_a_merged_table(postgres, migration):
    numbers(postgres, len(ROWS), "id int PRIMARY KEY, n int DEFAULT 1 CHECK (n >= 0)")
    resource = sql_table(postgres.url, "t", incremental=incremental("n"), write_disposition="merge")
    load_during(postgres, migration, resource)
    assert copied() == ROWS


@pytest.mark.parametrize("name", ["t", "v", "through_function"])
def test_one_partition_is_reloaded(postgres, name):
    postgres.run(
        "CREATE TABLE t (id int, n int) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (50)",
        "CREATE TABLE high PARTITION OF t DEFAULT",
        FILL,
        "CREATE VIEW v AS TABLE t",
        "CREATE FUNCTION f() RETURNS SETOF t STABLE LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE t; END'",
        "CREATE VIEW through_function AS SELECT * FROM f()",
    )
    reload = "TRUNCATE low; INSERT INTO low SELECT i, i FROM generate_series(0, 49) i"
    load_during(postgres, reload, sql_table(postgres.url, name))
    assert copied(name=name) == ROWS


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_workers_give_way_to_a_migration_that_waits_for_their_snapshot(postgres, monkeypatch, key):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "10")
    monkeypatch.setenv("SOURCES__SQL_DATABASE__MAX_CONNECTIONS", "2")
    postgres.run(f"CREATE TABLE t (id int {key}, n int, pad char(900) DEFAULT '')", FILL)
    migrations = []

    def migrate_once(rows):
        if not migrations:
            migrations.append(threads.submit(postgres.run, "SET lock_timeout = '8s'", RELOAD))
            until(lambda: postgres.rows("SELECT 1 FROM pg_locks WHERE NOT granted"))
        return rows

    with ThreadPoolExecutor(2) as threads:
        load(sql_table(postgres.url, "t", backend="pyarrow").add_map(migrate_once), executor=threads)
    migrations[0].result()
    assert copied("id, n") == ROWS


@pytest.fixture
def tenant(postgres):
    """The URL of a login whom a policy shows one row of three."""
    numbers(postgres, 3)
    login = postgres.engine.url.database
    postgres.run(
        f"CREATE USER {login} PASSWORD '{PASSWORD}'",
        f"GRANT SELECT ON t TO {login}",
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY own ON t USING (id = 1)",
        "CREATE VIEW v AS TABLE t",
        f"ALTER VIEW v OWNER TO {login}",
    )
    return postgres.url.replace(USER, login)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(("name", "query"), [("t", None), ("v", None), ("q", "SELECT * FROM t")])
def test_hidden_rows_are_refused_unless_they_are_meant(tenant, monkeypatch, driver, name, query):
    url = through(driver, tenant)
    with pytest.raises(SourceError, match=r'row-level security policy for table "t".*row_security = true'):
        load(sql_table(url, name, query=query))
    monkeypatch.setenv(f"SOURCES__SQL_DATABASE__{name.upper()}__ROW_SECURITY", "true")
    load(sql_table(url, name, query=query))
    assert copied(name=name) == [(1, 1)]


def test_a_repair_deletes_no_row_that_a_policy_hides(postgres, tenant):
    load(sql_table(postgres.url, "t", incremental=incremental("id")))
    with pytest.raises(SourceError, match="row_security"):
        pipeline().reconcile(sql_table(tenant, "t", incremental=incremental("id")), repair=True)
    assert copied() == ROWS[:3]


def test_check_names_a_policy(tenant, project, capsys, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS", tenant)
    assert main(["check", "--json"]) == 3
    (failed,) = (f for f in json.loads(capsys.readouterr().out)["findings"] if f["status"] == "failed")
    assert (failed["about"], "row_security = true" in failed["message"]) == ("t", True)
    (project / ".dlt/config.toml").write_text("[sources.sql_database]\nrow_security = true")
    assert main(["check"]) == 0


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_servers_defaults_change_nothing(postgres, driver):
    postgres.run(
        "CREATE TABLE t (a text, b char(2)[], c date, d interval, e float8, f bytea, g numeric(4, 1))",
        r"INSERT INTO t VALUES ('a\b', '{x,NULL}', '2024-02-03', '-1 day 2:00', 0.1::float8 + 0.2, 'é', 1.5)",
    )

    def both():
        url = through(driver, postgres.url)
        pipeline().run([sql_table(url, "t"), sql_table(url, "q", query="SELECT * FROM t")])
        return copied(), copied(name="q")

    usual = both()
    odd = {
        "default_transaction_isolation": "serializable",
        "DateStyle": "'SQL, DMY'",
        "IntervalStyle": "sql_standard",
        "extra_float_digits": -5,
        "bytea_output": "escape",
        "array_nulls": "off",
        "quote_all_identifiers": "on",
        "standard_conforming_strings": "off",
        "row_security": "off",
    }
    postgres.run(*(f"ALTER DATABASE {postgres.engine.url.database} SET {k} = {v}" for k, v in odd.items()))
    assert both() == usual


def test_a_childs_rows_load_once_in_a_whole_schema(postgres):
    numbers(postgres, 1)
    postgres.run(
        "CREATE TABLE child (extra text) INHERITS (t)",
        "CREATE TABLE grandchild () INHERITS (child)",
        "CREATE SCHEMA other",
        "CREATE TABLE other.cousin () INHERITS (t)",
        "INSERT INTO child VALUES (1, 1, 'a')",
        "INSERT INTO grandchild VALUES (2, 2, 'b')",
        "INSERT INTO other.cousin VALUES (3, 3)",
    )
    pipeline().run(sql_database(postgres.url))
    assert [copied(name=name) for name in ("t", "child", "grandchild")] == [
        [(0, 0), (3, 3)],
        [(1, 1, "a")],
        [(2, 2, "b")],
    ]
    load(sql_database(postgres.url).with_resources("t"))
    assert copied() == ROWS[:4]


@pytest.mark.parametrize("driver", DRIVERS[:2])
def test_a_name_stays_a_name_while_its_table_is_locked(postgres, driver):
    name = r"a'b\ %s :c"
    postgres.run(f'CREATE TABLE "{name}" AS SELECT 1 AS id', f'CREATE VIEW "{name}2" AS TABLE "{name}"')
    for each in (name, f"{name}2"):
        assert (
            load(sql_table(through(driver, postgres.url), each, incremental=incremental("id"))).rows_read == 1
        )


def test_a_foreign_table(postgres):
    numbers(postgres, 3)
    url = postgres.engine.url
    postgres.run(
        "CREATE EXTENSION postgres_fdw",
        "CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw "
        f"OPTIONS (host '{url.host}', port '{url.port}', dbname '{url.database}')",
        f"CREATE USER MAPPING FOR PUBLIC SERVER here OPTIONS (user '{USER}', password '{PASSWORD}')",
        "CREATE FOREIGN TABLE far (id int, n numeric) SERVER here OPTIONS (table_name 't')",
    )
    pipeline().run(sql_database(postgres.url, include_views=True))
    assert copied(name="far") == ROWS[:3]
    assert load(sql_table(postgres.url, "far", incremental=incremental("id"))).rows_read == 3


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("value", ["v::int", "v::date", "v::json", "to_date(v, 'YYYY')", "refuse(v)"])
def test_an_error_shows_no_value_and_takes_no_advice_from_one(postgres, driver, value):
    postgres.run(
        """CREATE TABLE t AS SELECT 'zq "zq"\nzq encoding password' AS v""",
        "CREATE FUNCTION refuse(v text) RETURNS int LANGUAGE plpgsql AS $$BEGIN RAISE 'bad %', v; END$$",
    )
    with pytest.raises(SourceError, match="server's log") as raised:
        load(sql_table(through(driver, postgres.url), "q", query=f"SELECT {value} AS x FROM t"))
    assert not any(word in str(raised.value) for word in ("zq", "UTF-8", "password"))


def test_a_service_that_leads_elsewhere_is_another_source(postgres, shared_postgres, project, monkeypatch):
    with shared_postgres.database() as other:
        services = project / "services.conf"
        for name, db in (("a", postgres), ("b", other)):
            numbers(db, 3)
            with services.open("a") as file:
                file.write(f"[{name}]\nhost=127.0.0.1\nport={shared_postgres.port}\n")
                file.write(f"dbname={db.engine.url.database}\nuser={USER}\npassword={PASSWORD}\n")
        monkeypatch.setenv("PGSERVICEFILE", str(services))
        for url in (postgres.url, "postgresql://?service=a"):
            load(sql_table(url, "t", incremental=incremental("id")))
        with pytest.raises(ConfigError, match="source_moved"):
            load(sql_table("postgresql://?service=b", "t", incremental=incremental("id")))


@pytest.mark.parametrize(
    ("url", "variables", "address"),
    [
        ("postgresql://u:p@127.0.0.1/db", {}, "localhost:5432/db"),
        ("postgresql://u@h:6/db", {"PGHOST": "x", "PGPORT": "1", "PGDATABASE": "y"}, "h:6/db"),
        ("postgresql:///db?host=/run/pg", {}, "/run/pg:5432/db"),
        ("postgresql://h/db?options=-csearch_path%3Da,b", {}, "h:5432/db?search_path=a,b"),
        ("postgresql://h/db", {"PGOPTIONS": "--search-path=a"}, "h:5432/db?search_path=a"),
        ("postgresql://", {"PGHOST": "x", "PGPORT": "1", "PGDATABASE": "y"}, "x:1/y"),
        ("postgresql://u@h", {}, "h:5432/u"),
        ("postgresql://h?dbname=db", {}, "h:5432/db"),
        ("postgresql://b:2,a:1/db", {}, "a:1,b:2/db"),
        ("postgresql:///db?host=a:1&host=b:2", {}, "a:1,b:2/db"),
        ("postgresql://u@?service=unknown", {}, "localhost:5432/u?service=unknown"),
    ],
)
def test_addresses(monkeypatch, url, variables, address):
    for name in ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGOPTIONS", "PGSERVICE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert Database.of(url).address == address


@pytest.mark.parametrize("driver", DRIVERS[:2])
def test_the_second_of_two_hosts(postgres, driver):
    numbers(postgres, 3)
    load(sql_table(through(driver, postgres.url).replace("@", f"@127.0.0.1:{free_port()},"), "t"))
    assert copied() == ROWS[:3]


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_transaction_pooler_serves_the_load_and_keeps_nothing(
    shared_postgres, postgres, monkeypatch, driver
):
    numbers(postgres, len(ROWS))
    monkeypatch.setenv("SOURCES__SQL_DATABASE__PIECE_ROWS", "10")
    left = """
        SELECT name FROM pg_settings
        WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
        UNION ALL SELECT statement FROM pg_prepared_statements
    """
    with pgbouncer(shared_postgres) as pooler, ThreadPoolExecutor(2) as workers:
        pooled = pooler.open(postgres.engine.url.database)
        engine = sa.create_engine(url := through(driver, pooled.url))
        for credentials, executor in ((url, None), (url, workers), (engine, None)):
            load(sql_table(credentials, "t"), executor=executor)
            assert copied() == ROWS
        engine.dispose()
        assert [pooled.rows(left) for _ in range(6)] == [[]] * 6  # the pooler takes its sessions in turn

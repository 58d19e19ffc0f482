"""Servers that are set up as hosting providers set them up."""

import secrets
import uuid

import pytest
import sqlalchemy as sa

import sql_source as dlt
from tests.servers import IS_MARIADB, PASSWORD, USER, mysql_server, pgbouncer


def exercise(destination, dataset="d", table="t", runs=1):
    """Create, merge, widen, add a column and replace."""
    pipeline = dlt.pipeline("p", destination, dataset, progress=None)

    def load(disposition, *rows):
        pipeline.run(list(rows), table_name=table, write_disposition=disposition, primary_key="id")
        return pipeline.dataset()(f"FROM {table} ORDER BY id").fetchall()

    for n in range(runs):
        assert load("merge", {"id": "a", "my_row_id": n}, {"id": "b", "my_row_id": 2}) == [("a", n), ("b", 2)]
    assert load("merge", {"id": "a", "my_row_id": 0.5, "v": '"\\'}) == [("a", 0.5, '"\\'), ("b", 2, None)]
    assert load("replace", {"id": "c", "v": ""}) == [("c", "")]


@pytest.fixture(scope="module")
def managed_mysql():
    with mysql_server(sql_mode="ANSI", lower_case_table_names=1) as server:
        yield server


KEY_SETTINGS = (
    ["innodb_force_primary_key"]
    if IS_MARIADB
    else ["sql_require_primary_key", "sql_generate_invisible_primary_key"]
)


@pytest.mark.parametrize("setting", ["sql_safe_updates", *KEY_SETTINGS])
def test_mysql_in_ansi_mode_with_names_in_lower_case(managed_mysql, setting, monkeypatch):
    monkeypatch.setenv("SCHEMA__NAMING", "direct")
    dataset = f"Shop_{setting}"
    managed_mysql.admin.run(f"SET GLOBAL {setting} = ON")
    try:
        exercise(dlt.destinations.mysql(managed_mysql.admin.url), dataset, "Orders")
    finally:
        managed_mysql.admin.run(f"SET GLOBAL {setting} = OFF")
    assert managed_mysql.admin.rows(f"SELECT * FROM {dataset}.Orders") == [("c", "")]


@pytest.mark.parametrize("count", [200, 500])
def test_mysql_takes_many_text_columns(mysql, count):
    pipeline = dlt.pipeline("p", dlt.destinations.mysql(mysql.url), mysql.engine.url.database, progress=None)
    for row in ({f"c{n}": "short" for n in range(count)}, {f"c{n}": "other" for n in range(count + 1)}):
        pipeline.run([{"id": 1, **row}], table_name="t", write_disposition="merge", primary_key="id")
        assert mysql.rows("SELECT * FROM t") == [(1, *row.values())]


@pytest.mark.parametrize("is_late", [False, True])
def test_postgres_with_a_publication_for_all_tables(postgres, is_late):
    destination = dlt.destinations.postgres(postgres.url)
    if is_late:
        dlt.pipeline("p", destination, "d").run([{"id": "a"}], table_name="t", primary_key="id")
        postgres.run("ALTER TABLE d._sql_source_catalog DROP CONSTRAINT _sql_source_catalog_pkey")
    postgres.run("CREATE PUBLICATION everything FOR ALL TABLES")
    exercise(destination)


def test_postgres_with_no_right_to_temporary_tables(postgres):
    login, database = f"loader_{uuid.uuid4().hex[:8]}", postgres.engine.url.database
    postgres.run(
        f"CREATE ROLE {login} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA d AUTHORIZATION {login}",
        f"REVOKE TEMP ON DATABASE {database} FROM PUBLIC; CREATE PUBLICATION everything FOR ALL TABLES",
    )
    destination = dlt.destinations.postgres(postgres.url.replace(USER, login))
    exercise(destination)
    postgres.run("ALTER TABLE d.t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    with pytest.raises(dlt.DestinationError, match=r"row-level security.*BYPASSRLS"):
        dlt.pipeline("p", destination, "d").run([{"id": "d"}], table_name="t", write_disposition="replace")
    assert postgres.rows("SELECT id FROM d.t") == [("c",)]


@pytest.mark.parametrize("key", [["k"], ["n", "k"]])
@pytest.mark.parametrize("is_late", [False, True])
def test_postgres_takes_a_long_key(postgres, key, is_late):
    pipeline, long = dlt.pipeline("p", dlt.destinations.postgres(postgres.url), "d"), secrets.token_hex(1500)
    for k, v in [("short", 0)] * is_late + [(long, 1), (long, 2), ("short", 3)]:
        pipeline.run([{"n": 1, "k": k, "v": v}], table_name="t", write_disposition="merge", primary_key=key)
    assert postgres.rows("SELECT k, v FROM d.t ORDER BY v") == [(long, 2), ("short", 3)]
    ((index,),) = postgres.rows("SELECT indexdef FROM pg_indexes WHERE tablename = 't'")
    assert index.endswith("USING hash (k)")


@pytest.fixture(scope="module")
def pooler(shared_postgres):
    with pgbouncer(shared_postgres) as server:
        yield server


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "an Engine"])
def test_postgres_behind_pgbouncer(postgres, pooler, driver):
    url = sa.make_url(pooler.url(postgres.engine.url.database))
    if driver == "an Engine":
        credentials = sa.create_engine(url.set(drivername="postgresql+psycopg"), poolclass=sa.NullPool)
    else:
        credentials = url.set(drivername=f"postgresql+{driver}")
    exercise(dlt.destinations.postgres(credentials), runs=2)

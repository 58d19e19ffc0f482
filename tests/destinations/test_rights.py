"""A destination tells whether a load could write to it, and is the same afterwards."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import duckdb
import pytest
import sqlalchemy as sa

import sql_source as dlt
from tests.destinations.targets import only


def probe(destination, dataset="data"):
    with dlt.pipeline("shop", destination, dataset).open() as store:
        store.probe_writing()


def login(database, name):
    return sa.make_url(database.url).set(username=name, password="pw").render_as_string(False)


def contents(target):
    if target.database:
        return target.database.rows("SELECT schema_name FROM information_schema.schemata ORDER BY 1")
    if target.kind == "s3":
        import boto3

        name = os.environ["DESTINATION__FILESYSTEM__BUCKET_URL"].split("/")[2]
        return list(boto3.Session().resource("s3").Bucket(name).objects.all())
    return sorted(Path().rglob("*"))


@only("duckdb", "postgres", "mysql", "sqlite", "stranger", "disk", "s3")
def test_a_probe_creates_no_dataset(target):
    before = contents(target)
    with target.pipeline().open() as store:
        store.probe_writing()
    assert contents(target) == before


@pytest.mark.parametrize(
    "destination",
    [
        dlt.destinations.duckdb("file/new/out.duckdb"),
        dlt.destinations.duckdb("out.duckdb", publish="file/copy.duckdb"),
        dlt.destinations.sqlite("file/out.sqlite"),
        dlt.destinations.filesystem("file/lake"),
    ],
)
def test_a_folder_that_cannot_be_made(destination, project):
    (project / "file").touch()
    with pytest.raises(dlt.DestinationError, match="Choose a folder that you may write to"):
        probe(destination)


def test_a_read_only_duckdb_connection(project):
    duckdb.connect("out.duckdb").close()
    with (
        duckdb.connect("out.duckdb", read_only=True) as db,
        pytest.raises(dlt.DestinationError, match="only"),
    ):
        probe(dlt.destinations.duckdb(db))


def test_postgres_needs_the_schema_and_the_pipelines_own_tables(postgres):
    name = f"loader_{uuid.uuid4().hex[:8]}"
    postgres.run(f"CREATE ROLE {name} LOGIN PASSWORD 'pw'")
    destination = dlt.destinations.postgres(login(postgres, name))
    with pytest.raises(dlt.DestinationError, match="permission denied for database"):
        probe(destination)
    dlt.pipeline("shop", dlt.destinations.postgres(postgres.url), "data").run([{"n": 1}], table_name="t")
    postgres.run(f"GRANT USAGE ON SCHEMA data TO {name}; GRANT SELECT ON ALL TABLES IN SCHEMA data TO {name}")
    for lacking, right in (("schema", "CREATE ON SCHEMA"), ("table", "ALL ON ALL TABLES IN SCHEMA")):
        with pytest.raises(dlt.DestinationError, match=f"permission denied for {lacking}"):
            probe(destination)
        postgres.run(f"GRANT {right} data TO {name}")
    probe(destination)
    assert not postgres.rows("SELECT 1 FROM pg_tables WHERE tablename ~ 'stage'")


def test_mysql_needs_each_right_that_a_load_uses(mysql):
    name = f"loader_{uuid.uuid4().hex[:8]}"
    rights = ["CREATE", "CREATE TEMPORARY TABLES", "INDEX", "ALTER", "INSERT", "UPDATE", "DELETE", "DROP"]
    mysql.run(
        f"CREATE USER {name} IDENTIFIED BY 'pw'",
        f"GRANT SELECT ON {sa.make_url(mysql.url).database}.* TO {name}",
        f"GRANT SELECT, {', '.join(rights)} ON {name}.* TO {name}",
    )
    destination = dlt.destinations.mysql(login(mysql, name))
    try:
        for right in rights:
            mysql.run(f"REVOKE {right} ON {name}.* FROM {name}")
            with pytest.raises(dlt.DestinationError, match="Let this login create tables"):
                probe(destination, name)
            mysql.run(f"GRANT {right} ON {name}.* TO {name}")
        probe(destination, name)
        dlt.pipeline("shop", destination, name).run([{"n": 1}], table_name="t", primary_key="n")
        probe(destination, name)
    finally:
        mysql.run(f"DROP USER {name}", f"DROP DATABASE IF EXISTS {name}")

"""Other tests rely on these properties of the fixtures, and would pass by luck without them."""

from __future__ import annotations

from datetime import datetime
from decimal import Decimal
from unittest import SkipTest

import pytest
import sqlalchemy as sa
from pyarrow import fs

from tests.databases import Database
from tests.servers import IS_MARIADB, PASSWORD, mysql_server, pgbouncer, postgres_standby, program


def test_sql_and_values_reach_the_database_as_written(db):
    db.run(
        "CREATE TABLE notes (id INT, note TEXT, price DECIMAL(5, 2), seen TIMESTAMP NULL)",
        "INSERT INTO notes (id, note) VALUES (1, '5% :off')",
    )
    db.insert("notes", [(2, "é", Decimal("1.50"), datetime(2024, 1, 2))])
    db.insert("notes", [{"id": 3, "seen": "2024-01-03 00:00:00"}])
    assert db.rows("SELECT note FROM notes WHERE note LIKE '%' ORDER BY id") == [("5% :off",), ("é",)]
    assert db.rows("SELECT count(seen), sum(price) FROM notes") == [(2, 1.5)]


@pytest.mark.parametrize("db", ["postgres", "mysql"], indirect=True)
def test_servers_check_passwords(db):
    with pytest.raises(sa.exc.OperationalError, match=r"password"):
        Database(db.kind, db.url.replace(PASSWORD, "wrong")).run("SELECT 1")


def test_mysql_is_neither_on_utc_nor_encrypted(mysql):
    assert mysql.rows("SELECT @@time_zone") == [("+05:30",)]
    assert mysql.rows("SHOW STATUS LIKE 'Ssl_cipher'") == [("Ssl_cipher", "")]


def test_tests_know_mysql_from_mariadb(mysql):
    assert mysql.rows("SELECT version() LIKE '%MariaDB%'") == [(IS_MARIADB,)]


def test_pgbouncer_hands_one_session_to_several_clients(shared_postgres, postgres):
    with pgbouncer(shared_postgres, default_pool_size=1) as pooler:
        pooled = pooler.open(postgres.engine.url.database)
        with pooled.engine.connect() as first:
            session = first.exec_driver_sql("SELECT pg_backend_pid()").all()
            first.commit()
            assert pooled.rows("SELECT pg_backend_pid()") == session


def test_mysql_with_tls_accepts_its_client_certificate():
    with mysql_server(tls=True) as server:
        files = server.certificates
        options = f"ssl_ca={files.ca}&ssl_cert={files.client_cert}&ssl_key={files.client_key}"
        [(_, cipher)] = server.open(f"mysql?{options}").rows("SHOW STATUS LIKE 'Ssl_cipher'")
    assert cipher


def test_a_standby_holds_the_rows_of_its_primary(shared_postgres, postgres):
    postgres.run("CREATE TABLE numbers AS SELECT 7 AS n")
    with postgres_standby(shared_postgres) as standby:
        replica = standby.open(postgres.engine.url.database)
        assert replica.rows("SELECT n, pg_is_in_recovery() FROM numbers") == [(7, True)]


@pytest.mark.parametrize(("ci", "outcome"), [("", SkipTest), ("true", RuntimeError)])
def test_a_missing_program_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="apt-get install some-package"):
        program("no-such-program", "some-package")


def test_the_bucket_is_empty(s3, s3_endpoint):
    store = fs.S3FileSystem(endpoint_override=s3_endpoint)
    assert store.get_file_info(fs.FileSelector(s3.removeprefix("s3://"))) == []

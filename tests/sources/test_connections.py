"""URLs, passwords, TLS and the user's own Engine."""

from __future__ import annotations

import shutil
import sqlite3
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
import sqlalchemy as sa

from sql_source import (
    ConfigError,
    ConnectionStringCredentials,
    SourceError,
    SqlSourceError,
    sql_database,
    sql_table,
)
from sql_source.sources.sql.dialects.base import Dialect
from tests.certificates import make_certificates
from tests.servers import IS_MARIADB, PASSWORD, free_port, mysql_server, postgres_server
from tests.sources.copies import copied, load

HOSTILE = "p#@ %41 w/o?r:d&=é日"
# Their three forms, as dlt's documentation gives them.
ENCRYPTED = "ssl_ca="
VERIFIED = "ssl_ca=server-ca.pem&ssl_check_hostname=false"
WITH_CLIENT_KEY = "ssl_ca=&ssl_cert=client-cert.pem&ssl_key=client-key.pem"


def one_row(db) -> str:
    db.run("CREATE TABLE t AS SELECT 1 AS a")
    return db.url


@pytest.mark.parametrize(
    ("kind", "schemes"),
    [
        ("postgres", ["postgres", "postgresql", "postgresql+psycopg2", "postgresql+psycopg"]),
        ("mysql", ["mysql", "mysql+pymysql", "mariadb", "mariadb+pymysql"]),
        ("sqlite", ["sqlite", "sqlite+pysqlite"]),
    ],
)
def test_every_spelling_of_a_url_takes_the_fast_reader(request, monkeypatch, kind, schemes):
    rest = one_row(request.getfixturevalue(kind)).partition("://")[2]
    monkeypatch.delattr(Dialect, "fetch_blocks")
    assert [copied(f"{scheme}://{rest}") for scheme in schemes] == [[(1,)]] * len(schemes)


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_usual_read_does_not_import_pandas(request, kind):
    db = request.getfixturevalue(kind)
    db.run("CREATE TABLE t (a bigint, b decimal(38, 18), c date, d text, e float)")
    db.run("INSERT INTO t VALUES (1, 100.5, '2024-01-31', 'x', 0.5), (NULL, NULL, NULL, NULL, NULL)")
    script = f"""if True:
        import sys
        from sql_source.sources.sql import catalog, database, reader
        source = database.Database.of({db.url!r})
        table = catalog.select_table(source, catalog.reflect(source, None, ["t"])["t"])
        assert [chunk.rows_read for chunk in reader.Reader(source).chunks(table)] == [2]
        print(*sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "pandas" not in done.stdout.split()


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_a_hostile_password_connects_and_is_never_shown(request, capfd, kind):
    db = request.getfixturevalue(kind)
    url = sa.make_url(one_row(db))
    user = url.database
    db.run(f"CREATE USER {user} {'PASSWORD' if kind == 'postgres' else 'IDENTIFIED BY'} '{HOSTILE}'")
    db.run(f"GRANT SELECT ON t TO {user}")
    bare, escaped = (
        db.url.replace(f"tester:{PASSWORD}", f"{user}:{password}") for password in (HOSTILE, quote(HOSTILE))
    )
    parts = {
        **url.translate_connect_args(),
        "drivername": url.drivername,
        "username": user,
        "password": HOSTILE,
    }
    shown = []
    for credentials in (bare, escaped, parts, ConnectionStringCredentials(bare)):
        table = sql_table(credentials, "t")
        shown += [repr(table), repr(vars(table)), repr(info := load(table)), repr(info.asdict())]
        assert info.tables["t"].rows_loaded == 1
    for wrong in (
        {"password": f"{HOSTILE}!"},
        {"port": free_port()},
        {"database": "no"},
        {"query": {"x": "1"}},
    ):
        with pytest.raises(SourceError) as caught:
            load(sql_table({**parts, **wrong}, "t", defer_table_reflect=True), refresh="drop_sources")
        shown += traceback.format_exception(caught.value)
    stored = [file.read_bytes().decode(errors="replace") for file in Path().rglob("*") if file.is_file()]
    everything = "".join([*shown, *stored, *capfd.readouterr()])
    assert "w/o?r" not in everything
    assert "o%3Fr" not in everything


@pytest.mark.parametrize("kind", ["postgres", "mysql"])
@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"password": "wrong"}, "Check the user name and password"),
        ({"database": "nowhere"}, "Check the database name"),
        ({"port": free_port()}, "Check the host and port"),
        ({"query": {"colour": "red"}}, "colour.*Check the options"),
    ],
    ids=["password", "database", "port", "option"],
)
def test_a_wrong_part_names_its_remedy(request, kind, change, remedy):
    url = sa.make_url(request.getfixturevalue(f"shared_{kind}").admin.url)
    with pytest.raises(SourceError, match=f"could not connect.*{remedy}"):
        sql_database(url.set(**change))


@pytest.mark.parametrize(
    ("credentials", "message"),
    [
        ("shop.db", "not a database URL"),
        ("postgresql://u:s3cret@127.0.0.1:port/db", "not a database URL"),
        ("postgress://u:s3cret@127.0.0.1/db", "no database driver 'postgress'"),
        ("mysql+mysqldb://u:s3cret@127.0.0.1/db", "pip install mysqlclient"),
        ("postgresql+psycopg_async://u:s3cret@127.0.0.1/db", "async"),
        ("mysql://u:s3cret@127.0.0.1/db?ssl_cafile=x", r"Did you mean 'ssl_ca\w*'"),
        ("mysql://u:s3cret@127.0.0.1/db?ssl_ca=gone.pem", "gone.pem, which does not exist"),
        ("mysql://u:s3cret@127.0.0.1/db?connect_timeout=soon", "options.*are wrong"),
        ("sqlite:///gone.db", "no SQLite file at .*gone.db"),
        (f"sqlite:///{__file__}", "names a SQLite file"),
        (5432, "must be a URL"),
    ],
)
def test_wrong_credentials(credentials, message):
    with pytest.raises(SqlSourceError, match=message) as caught:
        sql_database(credentials)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
    assert not list(Path().glob("*.db"))


def test_a_mysql_url_without_a_database(mysql):
    server, _, name = one_row(mysql).rpartition("/")
    with pytest.raises(ConfigError, match="names no database"):
        sql_database(server)
    assert copied(server, schema=name) == [(1,)]


@pytest.fixture(scope="module")
def secure_mysql():
    with mysql_server(tls=True) as server, server.database() as db:
        one_row(db)
        db.run(
            f"CREATE USER certified IDENTIFIED BY '{PASSWORD}' REQUIRE X509", "GRANT SELECT ON t TO certified"
        )
        yield db, server.certificates


@pytest.fixture
def tls(secure_mysql, project) -> str:
    """The URL of a MySQL server with TLS on. Its certificates are in the project folder."""
    db, files = secure_mysql
    shutil.copy(files.ca, "server-ca.pem")
    for file in (files.client_cert, files.client_key, files.server_cert):
        shutil.copy(file, project)
    return db.url


def cipher(url: str) -> str:
    status = f"{'information' if IS_MARIADB else 'performance'}_schema.session_status"
    return copied(url, query=f"SELECT variable_value FROM {status} WHERE variable_name = 'Ssl_cipher'")[0][0]


@pytest.mark.parametrize("options", [ENCRYPTED, VERIFIED, WITH_CLIENT_KEY, "ssl=true", "sslMode=required"])
def test_tls_that_is_asked_for_is_used_or_refused(tls, shared_mysql, options):
    assert cipher(f"{tls}?{options}")
    with pytest.raises(SourceError, match="TLS"):
        sql_database(f"{shared_mysql.admin.url}?{options}")


def test_no_password_is_sent_when_tls_is_missing(shared_mysql):
    def refusals():
        if IS_MARIADB:
            return shared_mysql.admin.rows("SHOW GLOBAL STATUS LIKE 'Access_denied_errors'")
        errors = "performance_schema.events_errors_summary_global_by_error"
        return shared_mysql.admin.rows(f"SELECT sum_error_raised FROM {errors} WHERE error_number = 1045")

    before = refusals()
    with pytest.raises(SourceError, match="TLS"):
        sql_database(f"{shared_mysql.admin.url.replace(PASSWORD, 'wrong')}?{ENCRYPTED}")
    assert refusals() == before


def test_a_blank_tls_option_survives_every_form(shared_mysql, monkeypatch):
    url = shared_mysql.admin.url
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS__URL", url)
    monkeypatch.setenv("SOURCES__SQL_DATABASE__CREDENTIALS__QUERY__SSL_CA", "")
    asking = f"{url}?{ENCRYPTED}"
    for form in (None, ConnectionStringCredentials(asking), {"url": asking, "query": {"read_timeout": 9}}):
        with pytest.raises(SourceError, match="TLS"):
            sql_database(form)


def test_the_generic_reader_keeps_tls(tls, monkeypatch):
    monkeypatch.setenv("SOURCES__SQL_DATABASE__FAST_READER", "false")
    assert cipher(f"{tls}?{ENCRYPTED}")


def test_tls_can_be_turned_off(tls):
    assert cipher(f"{tls}?ssl_mode=disabled") == ""


def test_the_server_is_verified(tls, tmp_path_factory):
    wrong_host, stranger = (
        tls.replace("127.0.0.1", "localhost"),
        make_certificates(tmp_path_factory.mktemp("ca")),
    )
    for url in (f"{tls}?ssl_ca=server-ca.pem", f"{tls}?ssl_ca=server-cert.pem", f"{wrong_host}?{VERIFIED}"):
        assert copied(url) == [(1,)]
    for url in (f"{wrong_host}?ssl_ca=server-ca.pem", f"{tls}?ssl_ca={stranger.ca}&ssl_check_hostname=false"):
        with pytest.raises(SourceError, match="certificate verify failed"):
            sql_database(url)


def test_a_client_certificate(tls):
    url = tls.replace("tester", "certified")
    assert copied(f"{url}?{WITH_CLIENT_KEY}") == [(1,)]
    with pytest.raises(SourceError, match="Access denied"):
        sql_database(f"{url}?{ENCRYPTED}")


def test_postgres_sslmode(shared_postgres, secure_mysql, project, monkeypatch):
    with pytest.raises(SourceError, match="TLS"):
        sql_database(f"{shared_postgres.admin.url}?sslmode=require")
    files = secure_mysql[1]
    shutil.copy(files.ca, "ca.pem")
    with postgres_server() as server:
        # The server insists on a key that only it can read.
        folder = server.admin.rows("SHOW data_directory")[0][0]
        for name, file in (("server.crt", files.server_cert), ("server.key", files.server_key)):
            shutil.copy(file, copy := Path(folder, name))
            shutil.chown(copy, Path(folder).owner())
            copy.chmod(0o600)
        server.admin.run("ALTER SYSTEM SET ssl = on", "SELECT pg_reload_conf()", "SELECT pg_sleep(0.5)")
        (project / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        url = f"{server.admin.url}?sslmode=verify-full&sslrootcert=ca.pem"
        query = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        assert list(sql_table(url, "t", query=query)) == [{"ssl": True}]
        with pytest.raises(SourceError, match="does not match host name"):
            sql_database(url.replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize("pool", [{}, {"poolclass": sa.StaticPool}], ids=["default", "static"])
def test_an_engine_in_memory(reader, pool):
    engine = sa.create_engine("sqlite://", **pool)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t AS SELECT 1 AS a")
        connection.exec_driver_sql("CREATE TABLE u AS SELECT 2 AS a")
    assert [table.rows_loaded for table in load(sql_database(engine).parallelize()).tables.values()] == [1, 1]
    assert copied(engine) == [(1,)]
    engine.dispose()


def test_an_engines_own_way_of_connecting(sqlite):
    one_row(sqlite)
    engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect("source.db"))
    assert copied(engine) == [(1,)]
    engine.dispose()


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT", "READ COMMITTED"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("postgres", "SELECT array_agg(setting ORDER BY name) FROM pg_settings"),
        ("mysql", "SELECT @@time_zone, @@net_write_timeout, @@sql_select_limit, @@autocommit, @@sql_mode"),
    ],
    ids=["postgres", "mysql"],
)
def test_a_users_engine_is_left_as_it_was(request, kind, settings, isolation):
    db = request.getfixturevalue(kind)
    one_row(db)
    engine = sa.create_engine(db.engine.url, isolation_level=isolation, pool_size=1, max_overflow=0)
    with engine.connect() as connection:
        before = connection.exec_driver_sql(settings).all()
    assert copied(engine) == [(1,)]
    with engine.connect() as connection:
        assert connection.exec_driver_sql(settings).all() == before
        connection.exec_driver_sql("INSERT INTO t VALUES (2)")
    assert len(db.rows("SELECT a FROM t")) == (2 if isolation == "AUTOCOMMIT" else 1)
    engine.dispose()

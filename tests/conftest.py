"""Fixtures for every test: a project folder of its own, empty databases and an S3 bucket."""

from __future__ import annotations

import gc
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.databases import Database
from tests.servers import BINARY_LOG, LOGICAL, Server, mysql_server, postgres_server

# Set on import, because some libraries read these when they are imported.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GX_ANALYTICS_ENABLED="false",
    RUNTIME__DLTHUB_TELEMETRY="false",
    # No test needs the public authorities, and PyMySQL would read them all again for each connection.
    SSL_CERT_FILE=os.devnull,
)
# Many tests start a Python, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile(
    "quick",
    max_examples=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# For a longer search with new examples: ./test --hypothesis-profile=thorough
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False)
settings.load_profile("quick")

# The test files whose outcome depends on a server's version, and on which servers. A test elsewhere can ask
# for the second pass with `pytest.mark.newest_servers`.
_ANY = "mysql|postgres|sqlite"
_BY_VERSION = {
    "destinations/test_additions": "mysql|postgres",
    "destinations/test_contract": rf"(values|keys_match|columns_are|merge_takes).*\[({_ANY})|\[mysql",
    "destinations/test_managed": "mysql",
    "destinations/test_rights": "mysql",
    "destinations/test_sql": "mysql|postgres",
    "destinations/test_waits": "locked_table",
    "explore/test_splitters": "mysql",
    "pipelines/test_audit_servers": "mysql|wraparound|standby",
    "pipelines/test_cursors": "mysql",
    "pipelines/test_distance": "round_trips|slow_link",
    "pipelines/test_pieces": "mysql",
    "pipelines/test_retries": "mysql",
    "sources/test_catalogues": _ANY,
    "sources/test_connections": "mysql",
    "sources/test_history": _ANY,
    "sources/test_large": "_mysql_",
    "sources/test_live_postgres": r"\[psycopg2|partition|foreign",
    "sources/test_mysql": "mysql",
    "sources/test_mysql_log": r"_type.*\[(False|MIN)|compress|json|ddl|cascade|_xa_|purge|visible|unseen",
    "sources/test_postgres_log": "publication_breaks|partitions|retained|visible|failover|flushed",
    "sources/test_sqlite_files": "sqlite",
    "sources/test_sqlite_times": "sqlite",
    "sources/test_tables": _ANY,
    "sources/test_values": "",
    "test_servers": "mysql",
}


def pytest_itemcollected(item: pytest.Function) -> None:
    """Mark the tests that CI runs again on the newest servers, going by their names and fixtures."""
    pattern = _BY_VERSION.get(item.path.relative_to(Path(__file__).parent).with_suffix("").as_posix())
    if pattern is not None and re.search(pattern, " ".join([item.name, *item.fixturenames])):
        item.add_marker("newest_servers")


def pytest_collection_finish() -> None:
    """Keep the collector off the many libraries that the tests import."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The test's working directory: an empty project that none of the developer's settings reach."""
    for name in list(os.environ):
        if name.startswith(("SOURCES__", "DESTINATION__", "DLT_", "AWS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (tmp_path / ".dlt").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def shared_postgres() -> Iterator[Server]:
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def shared_mysql() -> Iterator[Server]:
    with mysql_server() as server:
        yield server


@pytest.fixture
def postgres(shared_postgres: Server) -> Iterator[Database]:
    with shared_postgres.database() as database:
        yield database


@pytest.fixture
def mysql(shared_mysql: Server) -> Iterator[Database]:
    with shared_mysql.database() as database:
        yield database


@pytest.fixture(scope="session")
def shared_logging_postgres() -> Iterator[Server]:
    with postgres_server(**LOGICAL) as server:
        yield server


@pytest.fixture(scope="session")
def shared_logging_mysql() -> Iterator[Server]:
    with mysql_server(**BINARY_LOG, binlog_ignore_db="unlogged") as server:
        yield server


@pytest.fixture
def logging_postgres(shared_logging_postgres: Server) -> Iterator[Database]:
    """A database for `changes="log"`."""
    with shared_logging_postgres.database() as database:
        yield database
        database.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


@pytest.fixture
def logging_mysql(shared_logging_mysql: Server) -> Iterator[Database]:
    with shared_logging_mysql.database() as database:
        yield database


@pytest.fixture
def sqlite(tmp_path: Path) -> Database:
    file = tmp_path / "source.db"
    file.touch()
    return Database("sqlite", f"sqlite:///{file}")


@pytest.fixture(params=["postgres", "mysql", "sqlite"])
def db(request: pytest.FixtureRequest) -> Database:
    """Runs the test once on each kind of database."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def s3_endpoint() -> Iterator[str]:
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def s3(s3_endpoint: str, project: Path, monkeypatch: pytest.MonkeyPatch) -> str:
    """The URL of a fresh bucket, `s3://<name>`. The AWS_* variables lead any client to it."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing-s3cret")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    bucket = f"bucket-{uuid.uuid4().hex[:12]}"
    client = boto3.Session().client("s3")
    client.create_bucket(Bucket=bucket)
    client.close()
    return f"s3://{bucket}"

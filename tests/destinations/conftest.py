from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator

import duckdb
import pytest

from tests.databases import Database
from tests.destinations.targets import Target

KINDS = ["duckdb", "postgres", "mysql", "sqlite", "stranger", "duckdb_engine", "disk", "s3"]


@pytest.fixture(params=KINDS)
def target(request, project, monkeypatch) -> Iterator[Target]:
    kind, dataset, database = request.param, "shop_data", None
    if kind == "s3" and sys.version_info < (3, 11):
        pytest.skip("Python 3.10's deltalake keeps the GIL, so the S3 server in this process cannot answer.")
    if kind in ("postgres", "stranger"):
        database = request.getfixturevalue("postgres")
        name, place = ("postgres", database.url)
        if kind == "stranger":
            name, place = "sqlalchemy", place.replace("postgresql", "stranger")
    elif kind == "mysql":
        database = request.getfixturevalue("mysql")
        name, place, dataset = "mysql", database.url, f"data_{uuid.uuid4().hex[:8]}"
    elif kind == "duckdb_engine":
        pytest.importorskip("duckdb_engine")
        if duckdb.__version__ < "2":
            pytest.skip("DuckDB 1.x cannot alter a table in the transaction that changed its rows.")
        name, place = "sqlalchemy", f"duckdb:///{project}/out.duckdb"
    elif kind in ("disk", "s3"):
        name, place = "filesystem", f"{request.getfixturevalue('s3')}/lake" if kind == "s3" else "lake"
    else:
        name, place = kind, f"out.{kind}"
    setting = "BUCKET_URL" if name == "filesystem" else "CREDENTIALS"
    monkeypatch.setenv("DESTINATION_NAME", name)
    monkeypatch.setenv(f"DESTINATION__{name.upper()}__{setting}", place)
    monkeypatch.setenv(f"DESTINATION__{name.upper()}__LOCK_TIMEOUT", "20")
    yield Target(kind, dataset, database)
    if kind == "mysql":
        database.run(f"DROP DATABASE IF EXISTS {dataset}")


@pytest.fixture
def source(sqlite: Database) -> Database:
    sqlite.run(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER, at TIMESTAMP)",
        "INSERT INTO orders VALUES (1, 10, '2024-01-01 10:00:00'), (2, 20, '2024-01-01 10:05:00')",
    )
    return sqlite

"""A dataset from before Delta Lake converts on its next run.

A folder in `lakes/` that is named for a commit was written by it, and is never changed. It holds two
runs of `tables`, of which the second found `SOURCE`, and the table `café` with a column for each of `VALUES`.
"""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source.core import duck
from sql_source.core.schema import Column
from tests.destinations import lake
from tests.destinations.lake import outside
from tests.destinations.targets import TOTALS, only
from tests.destinations.test_contract import ORDINARY

LAKES = Path(__file__).parent / "lakes"
SOURCE = (
    "CREATE TABLE orders (id INTEGER PRIMARY KEY, total INTEGER, at DATETIME)",
    "INSERT INTO orders VALUES (2, -1, '2024-01-01'), (3, 31, '2024-02-01'), (4, 40, '2024-01-01')",
    "CREATE TABLE log (id INTEGER, note TEXT)",
    "INSERT INTO log VALUES (1, NULL), (900000, NULL), (900000, NULL), (1800000, 'x')",
    "CREATE TABLE empty (n INTEGER)",
)
VALUES = ORDINARY | {
    "UUID[]": ["[ffffffff-0000-4000-8000-00000000000a, NULL]"],
    "HUGEINT": [str(2**127 - 1)],
    "TIMESTAMP_NS[]": ["['2024-01-01 00:00:00.123456789']"],
}
ORDERS = [(1, 10), (3, 31), (4, 40)]  # the first is only in the lake
LOG = [(1, None), (900_000, None), (900_000, None), (1_800_000, "x")]


def tables():
    source = dlt.sql_database("sqlite:///source.db")
    source.log.apply_hints(incremental=dlt.incremental("id"))
    source.orders.apply_hints(incremental=dlt.incremental("at"))
    source.orders.expect_column_values_to_be_between("total", 0, on_fail="quarantine")
    return source


def install(target, commit):
    """Put an old dataset in the target. Returns a function that lists the dataset's files."""
    url = os.environ["DESTINATION__FILESYSTEM__BUCKET_URL"]
    if target.kind == "disk":
        folder = shutil.copytree(LAKES / commit, Path(url, target.dataset))
        return lambda: {file.relative_to(folder).as_posix() for file in folder.rglob("*.*")}
    import boto3

    bucket, prefix = boto3.Session().resource("s3").Bucket(url.split("/")[2]), f"lake/{target.dataset}/"
    for file in (LAKES / commit).rglob("*.*"):
        bucket.put_object(Key=prefix + file.relative_to(LAKES / commit).as_posix(), Body=file.read_bytes())
    return lambda: {found.key.removeprefix(prefix) for found in bucket.objects.all()}


def assert_values_are_exact(target):
    columns = [Column(f"c{place}", type_) for place, type_ in enumerate(VALUES)]
    rows = duck.values(columns, zip(*([*v, *[None] * 11][:11] for v in VALUES.values()), strict=True))
    spelled = "SELECT COLUMNS(*)::VARCHAR, typeof(COLUMNS(*)) FROM {} ORDER BY ALL".format
    with duck.connect() as db:
        assert target.rows(spelled("café")) == duck.rows(db, spelled(rows))


@pytest.mark.parametrize(
    ("target", "commit"), [("disk", "deed7c0"), ("disk", "ab9d2ad"), ("s3", "deed7c0")], indirect=["target"]
)
def test_an_old_dataset_is_read_as_it_is_and_converts_whole(target, commit, sqlite, monkeypatch):
    monkeypatch.setenv("DESTINATION__FILESYSTEM__KEEP_SECONDS", "0")
    files = install(target, commit)
    old_files = files()
    assert_values_are_exact(target)
    assert files() == old_files

    sqlite.run(*SOURCE, "INSERT INTO orders VALUES (5, 50, '2024-03-01')")
    info = target.run(tables())
    assert {name: table.rows_loaded for name, table in info.tables.items()} == {
        "empty": 0,
        "log": 0,
        "orders": 1,
    }
    assert not files() & old_files
    assert outside(target, "orders") == [*ORDERS, (5, 50)]
    assert outside(target, "orders__quarantine") == [(2, -1)]
    assert lake.by_polars(target, "log").sort("id").collect().rows() == LOG
    assert lake.by_polars(target, "empty").collect().shape == (0, 1)
    assert len(outside(target, "_sql_source_loads", "load_id")) == 9
    assert set(lake.by_deltalake(target, "café")["c18"].to_pylist()) == {*VALUES["TIMESTAMP_NS"], None}
    assert_values_are_exact(target)


@only("disk")
def test_a_kill_during_the_conversion_loses_nothing(target, project):
    files = install(target, "deed7c0")
    with lake.moments(project / "lake") as copies, target.pipeline().open(write=True):
        pass
    assert len(copies) > 10
    for copy in copies[:4] + copies[4::3]:
        lake.restore(project / "lake", copy)
        assert "manifest.json" not in files() or not any("_delta_log" in name for name in files())
        assert target.rows(TOTALS) == ORDERS
        with target.pipeline().open(write=True) as store, store.cursor() as db:
            assert [store.count(db, name) for name in ("log", "café", "_sql_source_state")] == [4, 11, 3]
        assert outside(target, "orders") == ORDERS
        assert "manifest.json" not in files()


@only("disk")
def test_a_conversion_that_fails_leaves_the_dataset_as_it_was(target, project):
    files = install(target, "deed7c0")
    for file in project.glob("lake/*/log/*"):
        file.write_bytes(b"torn")
    # Any run deletes the files that were replaced over an hour ago.
    replaced = json.loads((project / "lake" / target.dataset / "manifest.json").read_text())["retired"]
    old_files = files() - replaced.keys()
    with pytest.raises(dlt.DestinationError, match="Could not convert log"):
        target.run([{"n": 1}], table_name="other")
    assert files() - {".lock", *replaced} == old_files
    shutil.rmtree(project / "lake" / target.dataset / "log")
    target.run([{"n": 1}], table_name="other")
    assert outside(target, "orders") == ORDERS

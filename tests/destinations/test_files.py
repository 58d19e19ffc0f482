"""The filesystem destination's files, and the copy that DuckDB publishes."""

from __future__ import annotations

import json
import os
import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest

import sql_source as dlt
from sql_source.stores import buckets, table_files
from tests.destinations.targets import TOTALS, only, orders


def listed(folder):
    return [
        folder / name
        for name in json.loads((folder / "manifest.json").read_text())["tables"]["orders"]["files"]
    ]


@only("disk")
def test_old_files_go_when_readers_have_had_their_time(target, source, project, monkeypatch):
    folder = project / "lake" / target.dataset
    target.run(orders(source, None))
    (first,) = listed(folder)
    stale, young, foreign = (
        folder / "orders" / f"{n}.parquet" for n in ("a" * 32 + "_0", "b" * 32 + "_0", "mine")
    )
    for file in (stale, young, foreign):
        file.touch()
    for file in (stale, foreign):
        os.utime(file, (0, 0))
    target.run(orders(source, None))
    assert first.exists()
    monkeypatch.setenv("DESTINATION__FILESYSTEM__KEEP_SECONDS", "0")
    target.run(orders(source, None))
    assert set((folder / "orders").iterdir()) == {*listed(folder), young, foreign}


@only("disk")
def test_a_merge_opens_only_the_files_near_its_keys_and_small_files_are_joined(target, project, monkeypatch):
    def merge(key):
        target.run(
            [{"id": key, "total": 0}], table_name="orders", write_disposition="merge", primary_key="id"
        )

    monkeypatch.setattr(table_files, "_MOST_SMALL_FILES", 2)
    merge(1)
    (first,) = listed(folder := project / "lake" / target.dataset)
    opened = []
    monkeypatch.setattr(buckets.Disk, "get", lambda _, name, __: opened.append(folder / name) or opened[-1])
    merge(2)
    assert first not in opened
    merge(3)
    assert len(listed(folder)) == 1
    assert target.rows(TOTALS) == [(1, 0), (2, 0), (3, 0)]


@only("disk")
@pytest.mark.parametrize("rows", [1000, 600_000], ids=["staged", "drafted"])
def test_the_two_zeros_stay_apart_where_values_repeat(target, rows):
    target.run(pa.table({"v": [0.0, -0.0] * (rows // 2)}), table_name="t")
    assert target.rows("SELECT count_if(signbit(v)) FROM t") == [(rows // 2,)]


@only("disk", "s3")
def test_a_commit_that_slips_in_before_ours_is_kept(target, source, monkeypatch):
    kind = buckets.Disk if target.kind == "disk" else buckets.S3
    swap = kind.swap_manifest

    def overtaken(*arguments):
        monkeypatch.setattr(kind, "swap_manifest", swap)
        target.pipeline("rival").run([{"n": 1}], table_name="other")
        return swap(*arguments)

    monkeypatch.setattr(kind, "swap_manifest", overtaken)
    target.run(orders(source))
    assert target.rows("SELECT sum(total), sum(n) FROM orders, other") == [(30, 2)]
    assert target.rows("SELECT count(*) FROM _sql_source_loads") == [(2,)]


@only("s3")
def test_a_store_that_ignores_conditions_is_refused(target, source, monkeypatch):
    monkeypatch.setattr(buckets.S3, "_put_if", lambda *_: True)
    with pytest.raises(dlt.DestinationError, match="conditional writes"):
        target.run(orders(source))


def test_bad_places(s3, source, project):
    (project / "file").touch()
    for place, message in [
        (f"{s3}-gone", "Check the bucket"),
        ("gs://x", "s3://bucket"),
        ("file/x", "Choose a"),
    ]:
        with pytest.raises(dlt.SqlSourceError, match=message):
            dlt.pipeline("p", dlt.destinations.filesystem(place)).run(orders(source))


def test_a_folder_whose_name_looks_like_a_pattern(source):
    pipeline = dlt.pipeline("p", dlt.destinations.filesystem("it's [a]/id=7"))
    pipeline.run(orders(source))
    assert pipeline.dataset()(TOTALS).fetchall() == [(1, 10), (2, 20)]


def test_a_reader_of_the_published_copy_blocks_no_load(source, project):
    pipeline = dlt.pipeline(
        "p", dlt.destinations.duckdb("w.duckdb", publish="bi/r.duckdb", lock_timeout=1), "d"
    )
    pipeline.run(orders(source))
    source.run("INSERT INTO orders VALUES (3, 30, NULL)")
    script = (
        "import duckdb; db = duckdb.connect('bi/r.duckdb', read_only=True); print(flush=True); input(); "
        "print(db.sql('SELECT count(*) FROM d.orders').fetchall()[0][0])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as reader:
        reader.stdout.readline()
        pipeline.run(orders(source))
        assert reader.communicate("\n")[0] == "2\n"
    assert [file.name for file in (project / "bi").iterdir()] == ["r.duckdb"]
    with duckdb.connect("bi/r.duckdb", read_only=True) as db:
        assert db.sql("SELECT count(*) FROM d.orders").fetchall() == [(3,)]


def test_the_copy_cannot_be_the_file_itself(source):
    with pytest.raises(dlt.ConfigError, match="other than the destination"):
        dlt.pipeline("p", dlt.destinations.duckdb("w.duckdb", publish="./w.duckdb")).run(orders(source))


def test_a_load_into_duckdb_imports_no_other_store():
    script = (
        "import sys, sql_source as dlt;"
        "dlt.pipeline('p', dlt.destinations.duckdb()).run([{'a': 1}], table_name='t');"
        "print([name for name in sys.modules if name.startswith(('sql_source.stores.', 'boto3'))])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "['sql_source.stores.destinations']"

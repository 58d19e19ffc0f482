"""The copy that DuckDB publishes."""

from __future__ import annotations

import subprocess
import sys

import duckdb
import pytest

import sql_source as dlt
from tests.destinations.targets import orders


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
        "others = tuple(f'sql_source.destinations.{part}' for part in ('sql', 'lake', 'remote'));"
        "print([name for name in sys.modules if name.startswith((*others, 'boto3', 'deltalake'))])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"

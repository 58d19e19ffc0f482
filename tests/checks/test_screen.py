"""Checking chunks as they arrive."""

import pickle
import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest

from sql_source.checks import Screen, Suite
from sql_source.core.duck import connect
from sql_source.core.schema import Column, TableSchema
from tests.checks.loads import Loads

SCHEMA = TableSchema("orders", (Column("total", "INTEGER"),))
GOOD, BAD = pa.table({"total": [1, None]}), pa.table({"total": [-1, 1]})


def positive(**options):
    return Suite().expect_column_values_to_be_between("total", min_value=0, **options)


@pytest.mark.parametrize(
    ("options", "goes_on"),
    [
        ({}, False),
        ({"mostly": 1, "on_fail": "quarantine"}, False),
        ({"mostly": 0.99}, True),
        ({"on_fail": "quarantine"}, True),
        ({"on_fail": "warn"}, True),
    ],
)
def test_the_read_stops_only_once_failure_is_certain(options, goes_on):
    screen = Screen(positive(**options), SCHEMA, connect())
    assert screen.add(GOOD.slice(0, 0))
    assert screen.add(GOOD)
    assert screen.add(BAD) is goes_on


def test_the_tallies_of_workers_add_up_to_the_whole():
    screens = [Screen(pickle.loads(pickle.dumps(positive())), SCHEMA, connect()) for _ in range(4)]
    for screen, chunk in zip(screens, [GOOD, BAD, pa.concat_tables([GOOD, BAD])], strict=False):
        screen.add(chunk)
    good, bad, both, idle = (pickle.loads(pickle.dumps(screen.tally)) for screen in screens)
    assert idle + good + bad == both


def test_no_query_is_made_without_row_checks():
    db = connect()
    db.close()
    assert Screen(Suite().expect_column_values_to_be_unique("total"), SCHEMA, db).add(BAD)


def test_a_stopped_read_reports_only_the_row_checks():
    suite = positive().expect_table_row_count_to_equal(100).expect_column_values_to_be_null("nope")
    found, broken = Loads(suite, total="INTEGER").run(chunk=BAD, screen_size=2, complete=False)
    assert "1 of 2 rows is unexpected, and the read stopped there" in found.finding
    assert "no column 'nope'" in broken.error


def test_what_the_first_chunk_teaches_does_not_decide_later_ones():
    suite = (
        Suite()
        .expect_column_values_to_match_regex("code", "^[A-Z]+$")
        .expect_column_values_to_be_json_parseable("code")
    )
    chunk = pa.table({"code": ["A", "B", "c"] * 10_000 + ["NEW", "bad", "NaN", "[1,]"]})
    results = Loads(suite, code="VARCHAR").run(chunk=chunk, screen_size=15_000)
    assert [r.result["unexpected_count"] for r in results] == [10_003, 30_003]


@pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1.x imports pandas to read Arrow")
def test_checks_import_neither_pandas_nor_pytz():
    script = """
import sys
from sql_source.checks import Hook, Screen, Subject, Suite, judge
from sql_source.core.duck import connect, to_arrow
from sql_source.core.schema import Column, TableSchema
db = connect()
db.execute("CREATE TABLE new AS SELECT 'a' || (range // 2) AS code, now() AS seen FROM range(3000)")
schema = TableSchema("t", (Column("code", "VARCHAR"), Column("seen", "TIMESTAMPTZ")))
suite = Suite().expect_column_values_to_match_regex("code", "(?<=a)1$", on_fail="quarantine")
suite.expect_column_values_to_be_unique("seen").expect_table_to_be_fresh("seen", 60)
Screen(suite, schema, db).add(to_arrow(db, "FROM new"))
hook = Hook(lambda chunk, state: [code != "a0" for code in chunk["code"].to_pylist()], on_fail="warn")
verdict = judge(suite, Subject(db, schema, "new", new_rows=3000), [hook])
print(verdict.rejected, [r.error for r in verdict.validation.results], {"pandas", "pytz"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "2998 [None, None, None, None] set()"

"""Checking chunks as they arrive."""

import pickle
import subprocess
import sys

import duckdb
import pyarrow as pa
import pytest

from sql_source.checks import ChunkEvaluator, Suite
from sql_source.core.chunk import Chunk, Evaluation
from sql_source.core.schema import Column
from tests.checks.helpers import Orders

GOOD, BAD = pa.table({"total": [1, None]}), pa.table({"total": [-1, 1]})


def evaluate(suite, data):
    return ChunkEvaluator(suite).evaluate(Chunk(data, (Column("total", "INTEGER"),), len(data)))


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
    fatal = [evaluate(positive(**options), data).is_fatal for data in (GOOD.slice(0, 0), GOOD, BAD)]
    assert fatal == [False, False, not goes_on]


def test_the_evaluations_of_workers_add_up_to_the_whole():
    good, bad, both = (
        pickle.loads(pickle.dumps(evaluate(pickle.loads(pickle.dumps(positive())), data)))
        for data in (GOOD, BAD, pa.concat_tables([GOOD, BAD]))
    )
    assert Evaluation() + good + bad == both


def test_a_row_that_is_sure_to_be_quarantined_is_marked_with_every_check_that_it_fails():
    suite = positive(on_fail="quarantine").expect_rows_to_satisfy("total > 5", on_fail="warn")
    reasons = ["expect_column_values_to_be_between(total)", "expect_rows_to_satisfy(total > 5)"]
    assert evaluate(suite, BAD).reasons.to_pylist() == [reasons, None]


def test_a_large_suite_sees_only_some_short_chunks_and_the_others_are_checked_later():
    suite = Suite().expect_column_values_to_be_between("n", 0)
    for limit in range(101):
        suite.expect_rows_to_satisfy(f"n < {limit + 2}")
    results = Orders(Suite.load(suite, on_fail="warn"), n="INTEGER").run(
        data=pa.table({"n": [1, -1, 1, -1]}), chunk_size=1
    )
    assert results[0].result["unexpected_count"] == 2


def test_a_stopped_read_reports_only_the_row_checks():
    suite = positive().expect_table_row_count_to_equal(100).expect_column_values_to_be_null("nope")
    found, broken = Orders(suite, total="INTEGER").run(data=BAD, chunk_size=2)
    assert "1 of 2 rows is unexpected, and the read stopped there" in found.finding
    assert "no column 'nope'" in broken.error


def test_what_the_first_chunk_teaches_does_not_decide_later_ones():
    suite = (
        Suite()
        .expect_column_values_to_match_regex("code", "^[A-Z]+$")
        .expect_column_values_to_be_json_parseable("code")
    )
    chunk = pa.table({"code": ["A", "B", "c"] * 10_000 + ["NEW", "bad", "NaN", "[1,]"]})
    results = Orders(Suite.load(suite, on_fail="warn"), code="VARCHAR").run(data=chunk, chunk_size=15_000)
    assert [r.result["unexpected_count"] for r in results] == [10_003, 30_003]


@pytest.mark.skipif(duckdb.__version__ < "2", reason="DuckDB 1.x imports pandas to read Arrow")
def test_checks_import_neither_pandas_nor_pytz():
    script = """
import sys
from sql_source.checks import ChunkEvaluator, Hook, LoadContext, NewRows, Target, Suite, validate
from sql_source.core.chunk import Chunk
from sql_source.core.duck import connect, to_arrow
from sql_source.core.schema import Column, TableSchema
db = connect()
db.execute("CREATE TABLE new AS SELECT 'a' || (range // 2) AS code, now() AS seen FROM range(3000)")
schema = TableSchema("t", (Column("code", "VARCHAR"), Column("seen", "TIMESTAMPTZ")))
suite = Suite().expect_column_values_to_match_regex("code", "(?<=a)1$", on_fail="quarantine")
suite.expect_column_values_to_be_unique("seen").expect_table_to_be_fresh("seen", 60)
ChunkEvaluator(suite).evaluate(Chunk(to_arrow(db, "FROM new"), schema.columns, 3000))
hook = Hook(lambda chunk, state: [code != "a0" for code in chunk["code"].to_pylist()], on_fail="warn")
target = Target(db, schema, NewRows("new", 3000, has_rowid=True), LoadContext("rejects"))
verdict = validate(suite, target, [hook])
print(verdict.rejected, [r.error for r in verdict.validation.results], {"pandas", "pytz"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "2998 [None, None, None, None] set()"

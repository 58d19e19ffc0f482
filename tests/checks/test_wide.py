"""A wide table is judged a few columns at a time, which changes no result."""

import random

import pyarrow as pa
import pytest

from sql_source.checks import Screen, Suite
from sql_source.checks.judging import groups, screen
from sql_source.core.duck import connect
from sql_source.core.schema import Column, TableSchema
from sql_source.explore.validator import Validator
from tests.checks.cases import TYPES, random_calls, random_table
from tests.checks.loads import Loads


@pytest.mark.parametrize("seed", range(2))
def test_groups_give_the_results_of_the_whole(seed, monkeypatch):
    rng = random.Random(seed)
    first, second, suite = random_table(rng), random_table(rng), Suite()
    for name, kwargs in random_calls(rng):
        getattr(suite, name)(**kwargs)
    suite.expect_column_values_to_be_null("nope")

    def results():
        table = Loads(Suite.load(suite, on_fail="warn"), ("id",) if seed else (), **TYPES)
        found = [*table.run(chunk=first, screen_size=25), *table.run(chunk=second)]
        found += Validator(first).validate(suite, "SUMMARY").results
        return [(r.name, r.success, r.error, repr(r.result)) for r in found if "fresh" not in r.name]

    whole = results()
    monkeypatch.setattr(groups, "_MOST_COLUMNS", 2)
    assert results() == whole


def test_reasons_keep_the_order_of_the_suite(monkeypatch):
    monkeypatch.setattr(groups, "_MOST_COLUMNS", 1)
    suite = Suite().expect_column_values_to_be_null("b", on_fail="quarantine")
    table = Loads(suite.expect_rows_to_satisfy("a < 0", on_fail="warn"), a="INTEGER", b="INTEGER")
    table.run((1, 2))
    assert table.rows("rejects") == [
        (1, 2, ["expect_column_values_to_be_null(b)", "expect_rows_to_satisfy(a < 0)"])
    ]


def test_chunks_that_the_screen_passes_over_are_judged_later(monkeypatch):
    monkeypatch.setattr(screen, "_MANY_CHECKS", 0)
    suite = Suite().expect_column_values_to_be_between("n", 0)
    chunk = pa.table({"n": [1, -1, 1, -1]})
    (result,) = Loads(suite, n="INTEGER").run(chunk=chunk, screen_size=1)
    assert result.result["unexpected_count"] == 2
    assert not Screen(suite, TableSchema("t", (Column("n", "INTEGER"),)), connect()).add(chunk)

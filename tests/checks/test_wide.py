"""A wide table is checked a few columns at a time, which changes no result."""

import random

import pyarrow as pa
import pytest

from sql_source.checks import Suite
from sql_source.explore.validator import Validator
from tests.checks.cases import TYPES, random_calls, random_table
from tests.checks.helpers import Orders

# Their names sort between the other columns', so that those fall into different groups.
FILLERS = [f"{letter}_{number}" for letter in "aw" for number in range(50)]


@pytest.mark.parametrize("seed", range(2))
def test_groups_give_the_results_of_the_whole(seed):
    rng = random.Random(seed)
    tables, calls = [random_table(rng), random_table(rng)], random_calls(rng)
    # The results of these depend on the time, or on how many columns there are.
    calls = [call for call in calls if "fresh" not in call[0] and "table_column" not in call[0]]

    def results(fillers):
        suite = Suite()
        for name, kwargs in calls:
            getattr(suite, name)(**kwargs)
        suite.expect_column_values_to_be_null("nope")
        compared = {check.name for check in suite.checks()}
        for name in fillers:
            suite.expect_column_values_to_not_be_null(name).expect_column_min_to_be_between(name, 0)
        first, second = (
            pa.table([*t.columns, *[t["id"]] * len(fillers)], [*t.column_names, *fillers]) for t in tables
        )
        types = TYPES | dict.fromkeys(fillers, "BIGINT")
        table = Orders(Suite.load(suite, on_fail="warn"), ("id",) if seed else (), **types)
        found = [*table.run(data=first, chunk_size=25, write_disposition="append"), *table.run(data=second)]
        found += Validator(first).validate(suite, "SUMMARY").results
        # An error goes on to list the table's columns.
        return [
            (r.name, r.success, str(r.error).split(". ")[0], repr(r.result))
            for r in found
            if r.name in compared
        ]

    assert results(FILLERS) == results([])


def test_reasons_keep_the_order_of_the_suite():
    suite = Suite().expect_column_values_to_be_null("b", on_fail="quarantine")
    for name in FILLERS:
        suite.expect_column_values_to_not_be_null(name)
    suite.expect_rows_to_satisfy("a < 0", on_fail="warn")
    table = Orders(suite, **dict.fromkeys(["a", "b", *FILLERS], "INTEGER"))
    table.run(row := (1, 2, *[0] * len(FILLERS)))
    assert table.quarantined() == [
        (*row, ["expect_column_values_to_be_null(b)", "expect_rows_to_satisfy(a < 0)"])
    ]

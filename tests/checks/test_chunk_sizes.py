"""No verdict depends on the size of the chunks, or on the order in which rows arrive."""

import random

import pytest

import sql_source
from sql_source.checks import Suite, expectation_types
from sql_source.core.results import Expectation
from sql_source.explore.validator import Validator
from tests.checks.cases import TYPES, random_calls, random_table
from tests.checks.loads import Loads


def random_suite(seed, on_fail):
    return Suite.load(
        Suite("random", [Expectation(*call) for call in random_calls(random.Random(seed))]), on_fail
    )


def essentials(results):
    """Verdicts and figures by check, but for the checks that need a destination."""
    keys = ("element_count", "unexpected_count", "missing_count", "observed_value")
    return {
        result.name: [result.success, result.error]
        + [round(v, 9) if isinstance(v, float) else v for v in map(result.result.get, keys)]
        for result in results
        if "orders" not in result.expectation_config.kwargs.values()
    }


def test_the_random_calls_cover_every_expectation():
    assert {name for name, _ in random_calls(random.Random(0))} == set(expectation_types())


@pytest.mark.parametrize("seed", range(5))
def test_a_load_in_any_chunks_agrees_with_a_validator(seed):
    rng = random.Random(seed)
    table, suite = random_table(rng), random_suite(seed, "warn")
    wanted = essentials(Validator(table).validate(suite).results)
    assert not any(error for _, error, *_ in wanted.values())
    for size in (None, rng.randint(2, 9), 1000):
        shuffled = table.take(rng.sample(range(len(table)), len(table)))
        assert essentials(Loads(suite, ("id",), **TYPES).run(chunk=shuffled, screen_size=size)) == wanted


@pytest.mark.parametrize("seed", range(5, 8))
def test_the_same_rows_are_quarantined_for_the_same_reasons(seed):
    rng = random.Random(seed)
    table, suite = random_table(rng), random_suite(seed, "quarantine")
    outcomes = []
    for size in (None, rng.randint(2, 9)):
        loads = Loads(suite, ("id",), **TYPES)
        results = loads.run(chunk=table.take(rng.sample(range(len(table)), len(table))), screen_size=size)
        outcomes.append((essentials(results), repr(loads.rows("rejects"))))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("seed", range(8, 11))
def test_table_checks_mean_the_same_on_an_increment(seed):
    table, suite = random_table(random.Random(seed)), random_suite(seed, "warn")
    suite.expectations = [
        check.expectation
        for check in suite.checks()
        if check.among in (None, "all") and "stable" not in check.name
    ]
    loads = Loads(suite, ("id",), **TYPES)
    loads.run(chunk=table.slice(3))
    assert essentials(loads.run(chunk=table.slice(0, 4))) == essentials(
        Validator(table).validate(suite).results
    )


@pytest.mark.parametrize("seed", range(11, 15))
def test_a_pipeline_with_any_chunk_size_agrees_with_a_validator(seed, sqlite):
    rng = random.Random(seed)
    table, suite = random_table(rng), random_suite(seed, "warn")
    sqlite.run(f"CREATE TABLE orders ({', '.join(map(' '.join, TYPES.items()))}, PRIMARY KEY (id))")
    sqlite.insert("orders", rng.sample(table.to_pylist(), len(table)))
    wanted = essentials(Validator(table).validate(suite).results)
    for size in (rng.randint(2, 9), 1000):
        orders = sql_source.sql_table(sqlite.url, "orders", chunk_size=size).add_suite(suite)
        info = sql_source.pipeline(f"chunks_of_{size}").run(orders)
        assert essentials(info.tables["orders"].validation.results) == wanted

"""No verdict depends on the size of the chunks, or on the order in which rows arrive."""

import random
from dataclasses import replace

import pytest

import sql_source
from sql_source.checks import Suite, expectation_types
from sql_source.core.results import Expectation
from sql_source.explore.validator import Validator
from tests.checks.cases import TYPES, random_calls, random_table
from tests.checks.helpers import Orders


def ways_to_load(rng):
    """A merge is checked on the stage, and a first append chunk by chunk."""
    sizes = (rng.randint(2, 9), 1000)
    return [
        {"write_disposition": "merge"},
        *({"write_disposition": "append", "chunk_size": n} for n in sizes),
    ]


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
    for hints in ways_to_load(rng):
        shuffled = table.take(rng.sample(range(len(table)), len(table)))
        assert essentials(Orders(suite, ("id",), **TYPES).run(data=shuffled, **hints)) == wanted


@pytest.mark.parametrize("seed", range(5, 8))
def test_the_same_rows_are_quarantined_for_the_same_reasons(seed):
    rng = random.Random(seed)
    table, suite = random_table(rng), random_suite(seed, "quarantine")
    # A load that fails quarantines nothing, so aggregates only warn, and no `mostly` is missed.
    for place, each in enumerate(suite.expectations):
        if each.on_fail == "fail":
            suite.expectations[place] = replace(each, on_fail="warn")
        elif "mostly" in each.kwargs:
            suite.expectations[place] = replace(each, kwargs=each.kwargs | {"mostly": 0})
    outcomes = []
    for hints in ways_to_load(rng)[:2]:
        loads = Orders(suite, ("id",), **TYPES)
        results = loads.run(data=table.take(rng.sample(range(len(table)), len(table))), **hints)
        outcomes.append((essentials(results), repr(loads.quarantined())))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("seed", range(8, 11))
def test_table_checks_mean_the_same_on_an_increment(seed):
    table, suite = random_table(random.Random(seed)), random_suite(seed, "warn")
    suite.expectations = [
        check.expectation
        for check in suite.checks()
        if check.among in (None, "all") and "stable" not in check.name
    ]
    loads = Orders(suite, ("id",), **TYPES)
    loads.run(data=table.slice(3))
    assert essentials(loads.run(data=table.slice(0, 4))) == essentials(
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

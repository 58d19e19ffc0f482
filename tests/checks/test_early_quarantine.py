"""Bad rows that go straight to the quarantine give what moving them out of the stage gives."""

import pytest

from sql_source import CheckFailed, Suite
from tests.pipelines.copies import copied, load, query, table

SUITES = {
    "alone": lambda suite: suite,
    "with a warning": lambda suite: suite.expect_column_values_to_match_regex("code", "1", on_fail="warn"),
    "with mostly": lambda suite: suite.expect_rows_to_satisfy("id % 7 > 0", mostly=0.5, on_fail="quarantine"),
    "with uniqueness": lambda suite: suite.expect_column_values_to_be_unique("code", on_fail="quarantine"),
    "with an aggregate": lambda suite: suite.expect_column_min_to_be_between("v", 0),
    "with Python": lambda suite: suite.expect_column_values_to_match_regex("code", "(?<=1)2", on_fail="warn"),
    "with order": lambda suite: suite.expect_column_values_to_be_increasing("v", on_fail="warn"),
    "with a broken check": lambda suite: suite.expect_column_values_to_be_null("nope", on_fail="warn"),
}


def positive():
    return Suite().expect_column_values_to_be_between("v", 0, on_fail="quarantine")


@pytest.fixture
def source(sqlite):
    sqlite.run("CREATE TABLE t (id INTEGER PRIMARY KEY, v INTEGER, code TEXT)")
    sqlite.insert("t", [(n, n % 5 - 2, f"c{n % 90}") for n in range(1, 101)])
    return sqlite


@pytest.mark.parametrize("name", SUITES)
def test_the_outcome_is_the_same(source, name):
    def outcome(resource):
        info = load(resource.add_suite(SUITES[name](positive())))
        results = [result.to_json_dict() for result in info.validation.results if result.name != "any"]
        kept = copied("* EXCLUDE _load_id", "t__quarantine")
        assert copied("DISTINCT _load_id", "t__quarantine") == query(
            "SELECT max(load_id) FROM _sql_source_loads"
        )
        return (
            info.rows_loaded,
            info.rows_quarantined,
            results,
            copied(),
            kept,
            query("DESCRIBE t__quarantine"),
        )

    # A hook must see every row, so with one no row leaves before the stage.
    assert outcome(table(source)) == outcome(table(source).add_check(lambda chunk, state: True, "any"))


def test_a_later_run_continues_from_it(source):
    runs = [load(table(source, "id").add_suite(positive())) for _ in range(2)]
    assert [run.rows_quarantined for run in runs] == [40, 0]


def test_a_row_with_an_unfit_value_is_quarantined_too(source):
    source.run("UPDATE t SET v = 'odd' WHERE id = 50")
    info = load(table(source).add_suite(positive()))
    assert (info.rows_quarantined, info.unfit_values) == (40, 1)


def test_a_replace_that_would_keep_no_row_fails(source):
    source.run("UPDATE t SET v = -1")
    with pytest.raises(CheckFailed, match="No row would be left"):
        load(table(source).add_suite(positive()))
    assert query("SELECT table_name FROM duckdb_tables() WHERE table_name SIMILAR TO 't.*|.*stage.*'") == []

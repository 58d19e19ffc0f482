"""The spaces that fill a char(n) value mean nothing to a check, as in the source."""

import pytest

import sql_source as dlt
from sql_source import Suite, Validator


@pytest.fixture
def tickets(postgres):
    postgres.run(
        "CREATE TABLE states (code CHAR(8) PRIMARY KEY)",
        "INSERT INTO states VALUES ('open'), ('closed')",
        'CREATE TABLE tickets (id INT PRIMARY KEY, "State" CHAR(6),'
        " wide CHAR(9), plain VARCHAR(9), date CHAR(5))",
        "INSERT INTO tickets VALUES (1, 'open', 'open', 'open', 'x'), (2, 'closed', 'closed', 'closed', 'x'),"
        " (3, 'open', 'open', 'open  ', 'x'), (4, NULL, NULL, NULL, NULL)",
    )
    return postgres


def true_of_tickets():
    both = ["open", "closed"]
    suite = Suite("tickets")
    for column, values in (("State", both), ("wide", ["open ", "closed"])):
        suite.expect_column_values_to_be_in_set(column, values)
        suite.expect_column_distinct_values_to_equal_set(column, values)
        suite.expect_column_most_common_value_to_be_in_set(column, values[:1])
        suite.expect_column_values_to_exist_in(column, "states", "code")
    suite.expect_column_values_to_exist_in("plain", "states", "code")
    suite.expect_column_values_to_be_between("State", "closed", "open")
    suite.expect_column_max_to_be_between("State", "open", "open")
    suite.expect_column_value_lengths_to_be_between("wide", 4, 6)
    suite.expect_column_values_to_match_regex("wide", "^[a-z]+$")
    suite.expect_column_values_to_match_regex("State", r"^(?!x)\w+$")
    suite.expect_column_values_to_match_like_pattern_list("State", ["%n", "%d"])
    suite.expect_column_pair_values_to_be_equal("State", "wide")
    suite.expect_column_pair_values_to_be_equal("State", "plain")
    suite.expect_column_pair_values_a_to_be_greater_than_b("State", "plain", or_equal=True)
    suite.expect_column_pair_values_to_be_in_set("State", "wide", list(zip(both, both, strict=True)))
    suite.expect_rows_to_satisfy("\"State\" = WIDE AND length(wide) < 7 AND wide IN ('open   ', 'closed')")
    suite.expect_rows_to_satisfy("date = 'x' AND DATE '2025-01-01' = '2025-01-01'::date AND 'wide' <> wide")
    suite.unexpected_rows_expectation("SELECT * FROM {batch} WHERE wide NOT IN ('open', 'closed')")
    for condition in ("State = 'open'", "wide = 'open '", 'col("State") == "open"'):
        suite.expect_table_row_count_to_equal(2, row_condition=condition)
    return suite


def test_a_load_ignores_padding_and_stores_it(tickets):
    source, pipeline = dlt.sql_database(tickets.url), dlt.pipeline("desk")
    source.tickets.add_suite(true_of_tickets(), on_fail="quarantine")
    table = pipeline.run(source).tables["tickets"]
    assert table.validation.success, table.validation
    assert table.rows_loaded == 4
    assert pipeline.dataset()("SELECT state FROM tickets WHERE id = 1").fetchall() == [("open  ",)]


def test_a_validator_ignores_padding(tickets):
    source = dlt.get_context().add_sql("desk", tickets.url)
    validator = Validator(source.get_asset("tickets").batches()[0])
    validation = validator.validate(true_of_tickets())
    assert validation.success, validation
    assert validator.expect_column_values_to_not_be_in_set("State", ["open"]).result["unexpected_count"] == 2
    kept = validator.expect_column_values_to_be_in_set("plain", ["open", "closed"])
    assert kept.result["partial_unexpected_list"] == ["open  "]


def test_a_query_and_a_domain_are_padded_too(tickets):
    tickets.run("CREATE DOMAIN code AS CHAR(6)", "CREATE TABLE coded AS SELECT 'open'::code AS wide")
    for resource in (
        dlt.sql_table(tickets.url, "some", query="SELECT wide FROM tickets"),
        dlt.sql_table(tickets.url, "coded"),
    ):
        assert Validator(resource).expect_column_values_to_be_in_set("wide", ["open", "closed"]).success

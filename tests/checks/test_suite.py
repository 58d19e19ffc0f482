"""Declaring expectations, and keeping them in suites."""

import inspect
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from sql_source.checks import Suite
from sql_source.core.errors import ConfigError
from sql_source.core.results import Expectation
from tests.checks.helpers import validator


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("values_to_be_between", {"min_vaule": 1}, "Did you mean 'min_value'"),
        ("values_to_be_between", {"min_value": 2, "max_value": 1}, "2 is above max_value 1"),
        ("values_to_be_between", {}, "give min_value"),
        ("values_to_be_between", {"min_value": {"$PARAMETER": 3}}, "must be a name or an expression"),
        ("values_to_be_in_set", {}, "needs value_set"),
        ("values_to_be_in_set", {"value_set": "abc"}, "must be a list"),
        ("values_to_be_null", {"mostly": 95}, "from 0 to 1"),
        ("values_to_be_null", {"on_fail": "quarantene"}, "Did you mean 'quarantine'"),
        ("values_to_be_null", {"result_format": "FULL"}, "Choose from: BOOLEAN_ONLY"),
        ("values_to_be_null", {"row_condition": "col('x') >"}, "Cannot read the row_condition"),
        ("values_to_be_null", {"row_condition": 3}, "Cannot read the row_condition"),
        ("values_to_be_null", {"meta": "note"}, "meta must be a dict"),
        ("values_to_match_regex", {"regex": "("}, "not a valid regex"),
        ("values_to_match_strftime_format", {"strftime_format": "%Q"}, "not a format"),
        ("values_to_match_json_schema", {"json_schema": {"type": "list"}}, "not a valid schema"),
        ("mean_to_be_between", {"on_fail": "quarantine"}, "blames no rows"),
        (
            "kl_divergence_to_be_less_than",
            {"partition_object": {"values": [1], "weights": [2]}},
            "add up to 1",
        ),
    ],
)
def test_a_bad_call_is_refused_at_once(name, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        getattr(Suite(), f"expect_column_{name}")("x", **kwargs)


def test_help_shows_the_real_arguments():
    method = Suite().expect_column_values_to_be_in_set
    assert list(inspect.signature(method).parameters)[:4] == [
        "column",
        "value_set",
        "mostly",
        "row_condition",
    ]
    assert method.__doc__.startswith("Each value is one of")


def test_the_same_check_on_the_same_column_is_updated():
    suite = Suite().expect_column_values_to_be_between("x", 0).expect_column_values_to_be_between("y", 0)
    suite.expect_column_values_to_be_between("x", 1).expect_column_values_to_be_between(
        "y", 0, on_fail="warn"
    )
    assert [(e.kwargs["min_value"], e.on_fail) for e in suite.expectations] == [(1, "fail"), (0, "warn")]


def test_another_condition_or_threshold_is_another_check():
    suite = (
        Suite()
        .expect_column_values_to_be_between("x", 0)
        .expect_column_values_to_be_between("x", 5, on_fail="warn")
    )
    suite.expect_column_values_to_be_between("x", 9, row_condition="y > 1")
    assert [check.name.partition("(")[2] for check in suite.checks()] == ["x)", "x) #2", "x) #3"]


def test_remove():
    suite = Suite().expect_column_values_to_be_null("x", mostly=0.5)
    assert suite.remove(Expectation("expect_column_values_to_be_null", {"column": "x"})).expectations == []
    with pytest.raises(ConfigError, match="has no expect_column_values_to_be_null"):
        suite.remove(Expectation("expect_column_values_to_be_null", {"column": "x"}))


def test_a_suite_survives_saving_and_pickling(tmp_path):
    suite = Suite("orders").expect_rows_to_satisfy("x > 0", on_fail="quarantine")
    suite.expect_column_values_to_be_in_set("x", {2, 1}, on_fail="warn", meta={"notes": "é"})
    suite.expect_column_values_to_not_be_in_set("x", np.arange(2)).expect_table_to_be_fresh("at", "1 day")
    suite.expect_column_values_to_be_unique("x", on_fail="quarantine", scope="load")
    for copy in (Suite.load(suite.save(tmp_path / "new" / "orders.json")), pickle.loads(pickle.dumps(suite))):
        assert (copy.name, copy.expectations) == ("orders", suite.expectations)


def test_old_and_new_json_and_what_on_fail_does_to_them():
    null, mean = "expect_column_values_to_be_null", "expect_column_mean_to_be_between"
    old = [
        {"expectation_type": name, "kwargs": {"column": "x", "batch_id": "b"}} for name in (null, null, mean)
    ]
    new = [
        {"type": null, "kwargs": {"column": "x"}, "severity": level}
        for level in ("critical", "warning", "info")
    ]
    suite = Suite.load({"expectation_suite_name": "old", "expectations": old}, on_fail="quarantine")
    assert (suite.name, [e.on_fail for e in suite.expectations]) == (
        "old",
        ["quarantine", "quarantine", "fail"],
    )
    assert [e.on_fail for e in Suite.load({"expectations": new}).expectations] == ["fail", "warn", "warn"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Cannot read the suite"),
        ("[]", "needs a list 'expectations'"),
        (
            json.dumps({"expectations": [{"type": "expect_column_to_exits"}]}),
            "Did you mean 'expect_column_to_exist'",
        ),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "suite.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        Suite.load(tmp_path / "suite.json")


X_ABOVE_1 = {"type": "comparison", "column": {"name": "x"}, "operator": ">", "parameter": 1}
NO_NAME = {"type": "nullity", "column": {"name": "a name"}, "is_null": True}


@pytest.mark.parametrize(
    ("condition", "parser", "rows"),
    [
        ("x > 1 -- in SQL", None, 2),
        ('col("x") > 1', "great_expectations", 2),
        ('col("a name") == "a|b"', "great_expectations__experimental__", 1),
        ('col("a name").notnull()', None, 2),
        ('x >= 1 & `a name` != "c"', "pandas", 2),
        ("~(x in [1, 2]) | `a name`.isna()", "pandas", 1),
        ("1 < x <= 2", "pandas", 1),
        ("x == [1, 3]", "pandas", 2),
        (r'`a name` in ["\"", "a|b"]', "pandas", 1),
        ({"type": "and", "conditions": [X_ABOVE_1, NO_NAME]}, None, 1),
        ({"type": "pass_through", "pass_through_filter": "x == 2"}, "pandas", 1),
    ],
)
def test_conditions_in_every_notation(condition, parser, rows):
    data = validator(x=[1, 2, 3], **{"a name": ["a|b", "c", None]})
    assert data.expect_table_row_count_to_equal(
        rows, row_condition=condition, condition_parser=parser
    ).success


def test_a_user_adds_an_expectation():
    # In a process of its own, since a registration cannot be undone.
    script = """
import pyarrow as pa
from sql_source import Validator, register_expectation
from sql_source.checks import Rows, columns_read, other_columns
from sql_source.core.schema import Column, TableSchema

@register_expectation
def expect_multiples(column: str, of: int = 2):
    return Rows(f"{column} must be a multiple of {of}", [column], lambda t: f"{t[column]} % {of} = 0")

data = Validator(pa.table({"x": [3, 4, None]}))
assert data.expect_multiples("x", of=3, mostly=0.5).result["partial_unexpected_list"] == [4]
suite = data.expectation_suite
assert data.validate(suite.to_json_dict()).statistics["successful_expectations"] == 1
assert suite.to_json_dict()["expectations"] == [], "Great Expectations does not know it"

schema = TableSchema("t", (Column("x", "BIGINT"), Column("y", "BIGINT")))
assert columns_read(suite.checks()[0], schema, "BASIC") == {"x", "y"}, "it may read anything"
assert other_columns(suite, "other") is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)

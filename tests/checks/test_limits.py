"""No value stalls a check, and input past any real use is refused at once."""

import functools
import json
import re
import time
from pathlib import Path

import pytest

import sql_source as dlt
from sql_source import Suite
from sql_source.checks.rules import regexes
from sql_source.core.errors import ConfigError
from tests.checks.helpers import validator

EMAIL = r"(?i)^([a-z0-9]+[._-]?)+@x\.com$"
ENDLESS = r"^(?=.)(a|aa)+$"  # the look-ahead keeps it from RE2
STALLS = "a" * 60 + "!"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(regexes, "PATIENCE", 0.1)
    start = time.process_time()
    yield
    assert time.process_time() - start < 10


def test_a_backtracking_regex_gets_a_verdict_in_a_load(db):
    db.run("CREATE TABLE people (email VARCHAR(99))")
    db.insert("people", [("Ann.Li@X.com",), ("a" * 45 + "!",)])
    people = dlt.sql_table(db.url, "people")
    people.expect_column_values_to_match_regex("email", EMAIL, on_fail="quarantine")
    table = dlt.pipeline("mail").run(people).tables["people"]
    assert (table.rows_loaded, table.rows_quarantined) == (1, 1)


@pytest.mark.parametrize("texts", [[STALLS], [f"{'a' * 22}!{number}" for number in range(5000)]])
def test_one_endless_value_or_many_slow_ones_stop_the_check(texts):
    result = validator(x=texts).expect_column_values_to_match_regex("x", ENDLESS)
    assert "was stopped. Rewrite it" in result.error


DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": ENDLESS}, STALLS),
        ({"not": {"pattern": ENDLESS}, "multipleOf": 2}, STALLS),
        ({**DRAFT, "pattern": ENDLESS, "items": {"$ref": "#"}, "multipleOf": 2}, [STALLS]),
        ({"propertyNames": {"pattern": ENDLESS}}, {STALLS: 1}),
        ({"additionalProperties": False, "patternProperties": {ENDLESS: True}}, {STALLS: 1}),
        ({"unevaluatedProperties": False, "allOf": [{"patternProperties": {ENDLESS: True}}]}, {STALLS: 1}),
    ],
)
def test_a_json_schema_s_regexes_are_stopped(schema, value):
    result = validator(x=[json.dumps(value)]).expect_column_values_to_match_json_schema("x", schema)
    assert "was stopped" in result.error


def test_pattern_properties_keep_their_meaning():
    schema = {
        "patternProperties": {"^n": {"type": "integer"}, r"\.$": {"minimum": 0}},
        "properties": {"patternProperties": {"$ref": "#/patternProperties/^n"}},
        "additionalProperties": False,
    }
    good = ['{"n": 1, "n.": 2}', "{}", '{"patternProperties": 1}']
    bad = ['{"n": "1"}', '{"n.": -1}', '{"a.": 1, "ab": 1}', '{"patternProperties": "1"}']
    result = validator(x=good + bad).expect_column_values_to_match_json_schema("x", schema)
    assert result.result["partial_unexpected_list"] == bad


def test_like_and_dateutil_do_not_stall():
    data = validator(x=["a" * 500, "a.a%a\nab", "1" * 1_000_000])
    assert (
        data.expect_column_values_to_match_like_pattern("x", "%a_" * 12 + "%b").result["unexpected_count"]
        == 3
    )
    found = data.expect_column_values_to_not_match_like_pattern("x", "%.%!%%a_a_", escape="!")
    assert found.result["partial_unexpected_list"] == ["a.a%a\nab"]
    assert data.expect_column_values_to_be_dateutil_parseable("x").result["unexpected_count"] == 3


@pytest.mark.parametrize("regex", [r"\b\w+\b$", r"[^\W\d]\B", r"[\S\w]\s(?=b)", "(?i)[a-z]$", "a{e}(?=$)"])
def test_the_time_limit_keeps_python_s_meaning(regex):
    texts = ["", "e\u0301", "½", "a\x1cb", "\u212a", "a{e}", "ab", "x²", "a\u203f"]
    search = regexes.Search(re.compile(regex))
    assert list(map(search, texts)) == [bool(re.search(regex, text)) for text in texts]


def test_a_regex_that_unrolls_cannot_run():
    result = validator(x=["a"]).expect_column_values_to_match_regex("x", "((a{2000}){2000}){2000}")
    assert "repeats over 200,000 parts" in result.error


def nested(wrap, levels, inner):
    return functools.reduce(lambda value, _: wrap(value), range(levels), inner)


@pytest.mark.parametrize("levels", [100, 100_000])
def test_a_deep_suite_is_refused(levels):
    Path("deep.json").write_text(f'{{"expectations": [], "meta": {{"a": {"[" * levels}{"]" * levels}}}}}')
    with pytest.raises(ConfigError, match=r"deep\.json: It is nested over 64 levels"):
        Suite.load("deep.json")


def test_a_huge_suite_is_refused():
    with Path("huge.json").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ConfigError, match="over 32 MB"):
        Suite.load("huge.json")


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"row_condition": "(" * 5000 + "x" + ")" * 5000},
        lambda: {"row_condition": "~" * 500 + "x", "condition_parser": "pandas"},
        lambda: {"row_condition": "~" * 50_000 + "x", "condition_parser": "pandas"},
        lambda: {"row_condition": nested(lambda part: {"type": "and", "conditions": [part]}, 2000, {})},
        lambda: {"row_condition": "x > 1 OR " * 200_000},
        lambda: {"meta": nested(lambda part: {"a": part}, 2000, 1)},
        lambda: {"value_set": nested(lambda part: [part] * 1000, 9, 1)},
        lambda: {"value_set": range(10**12)},
    ],
)
def test_excessive_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=r"over (64 levels|2,000,000 values|1,000,000 characters)"):
        Suite().expect_column_values_to_be_in_set("x", **{"value_set": [1], **arguments()})


def test_excessive_json_schemas_are_refused():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    for schema in (nested(lambda part: {"not": part}, 500, {}), {"$defs": doubling}, {"$ref": "#"}):
        with pytest.raises(ConfigError, match=r"over (64 levels|10,000 schemas)"):
            Suite().expect_column_values_to_match_json_schema("x", schema)
    deepest = nested(lambda part: {"not": part}, 62, {})
    assert validator(x=["1"]).expect_column_values_to_match_json_schema("x", deepest).success


@pytest.mark.parametrize(
    "text",
    [
        lambda: "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12)),
        lambda: (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
        ),
        lambda: "a: &a [*a]",
        lambda: "a: " + "[" * 5000 + "]" * 5000,
        lambda: "#" * 2_000_000,
    ],
)
def test_excessive_yaml_is_refused(text):
    with pytest.raises(
        ConfigError, match=r"The YAML .* over (64 levels|200,000 values|1,000,000 characters)"
    ):
        dlt.get_context().test_yaml_config(text())

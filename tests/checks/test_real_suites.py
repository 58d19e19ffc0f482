"""What suites written for Great Expectations hold: pandas conditions, null arguments and parameters."""

import datetime as dt
import random

import pandas as pd
import pytest

from sql_source import ConfigError, Suite, Validator
from tests.checks.helpers import Orders, validator

FRAME = pd.DataFrame(
    {
        "id": range(8),
        "a": [1, 2, 3, -4, 5, 0, -7, 2],
        "b": [2, 2, 1, 3, -2, 4, -2, 5],
        "f": [0.5, None, 3.0, -1.5, 2.0, 0.0, None, 2.0],
        "s": ["xa", "X.b", None, " ax ", "12", "", "é", "a|b"],
        "the t": ["xa", "b", None, "c", None, "", "a", "z"],
        "ok": [True, False] * 4,
        "at": pd.to_datetime([f"2025-0{month}-1{month} 0{month}:00" for month in range(1, 8)] + [None]),
    }
)
PANDAS_CONDITIONS = r"""
a > b
1 < a
2 != f
a + b > 3
0 < a <= b < 5
a == f
f != f
s != `the t`
s < `the t`
a % b == -1 or a // b == -2
f // 2 == -1 | f % 2 == 1
a / f > 2
a ** 2 - -b * 2 >= 9
abs(a) > 3 & f.abs() < 2
a.between(1, 2)
a.between(b, 5, inclusive="left")
~f.between(left=0, right=2, inclusive="neither")
a.isin([1, 2]) and not ok
ok == False
f.isnull() == False
f.fillna(3) == 3
s.fillna("none") == "none"
a.ge(b)
s.str.startswith("x")
~s.str.endswith(".b")
s.str.contains(".", regex=False)
s.str.contains("^x", case=False, na=True)
s.str.match("a|x")
s.str.fullmatch(r"\d+")
s.str.len() > 2
s.str.strip().str.upper() == "AX"
s.str.isdigit() or s.str.isalpha()
"xa" in s
at > "2025-03-13"
at.dt.month == a or at.dt.day_of_week == 0
""".strip().splitlines()


def chosen(condition, parser="pandas"):
    result = Validator(FRAME).expect_column_values_to_be_null(
        "id", row_condition=condition, condition_parser=parser, result_format="COMPLETE"
    )
    assert not result.error
    return result.result["unexpected_list"]


@pytest.mark.parametrize("condition", PANDAS_CONDITIONS)
def test_a_condition_chooses_the_rows_that_pandas_does(condition):
    if ".str." in condition and pd.__version__ < "3":
        pytest.skip("pandas 2 cannot choose rows by a text method where a value is missing.")
    wanted = FRAME.query(condition, engine="python")["id"].tolist()
    assert 0 < len(wanted) < len(FRAME)
    assert chosen(condition) == wanted


def test_random_conditions_choose_the_rows_that_pandas_does():
    pick = random.Random(0).choice

    def number(depth):
        if not depth:
            return pick(["a", "b", "f"])
        op = pick(["+", "-", "*", "/", "%", "//"])
        divisors = ["b", "2", "-3", "1.5"]  # never zero, for which pandas' answer depends on the type
        return f"({number(depth - 1)} {op} {number(pick(range(depth))) if op in '+-*' else pick(divisors)})"

    def test():
        return f"{pick(['', '~'])}({number(pick([0, 1, 2]))} {pick(['<', '>=', '==', '!='])} {pick('abf1')})"

    for condition in (f"{test()} {pick('&|')} {test()}" for _ in range(40)):
        assert chosen(condition) == FRAME.query(condition, engine="python")["id"].tolist(), condition


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a > b & s.str.startswith("1")', [4]),
        ("`the t` = \"xa\" OR s = '12'", [0, 4]),
        ("length(s) > 3", [3]),
    ],
    ids=["pandas", "spark", "spark function"],
)
def test_a_saved_condition_has_lost_its_parser(text, rows):
    assert chosen({"type": "pass_through", "pass_through_filter": text}, None) == rows


def test_a_comparison_of_two_columns_leaves_out_missing_values():
    columns = {"column": {"name": "a"}, "other_column": {"name": "f"}}
    assert chosen({"type": "column_comparison", "operator": "!=", **columns}, None) == [0, 3, 4]


@pytest.mark.parametrize("part", ["a.shift(1)", "s.str.contains('(?<=a)b')", "s.str.match('a', flags=2)"])
def test_what_has_no_translation_is_refused_by_name(part):
    with pytest.raises(ConfigError, match=r"is not supported\. Write it as a SQL predicate") as refusal:
        chosen(f"a > 1 and {part}")
    assert f": {part} is" in str(refusal.value)


def test_a_condition_cannot_grow_without_bound():
    result = Validator(FRAME).expect_column_values_to_be_null(
        "id", row_condition="a" + " % b" * 40 + " > 1", condition_parser="pandas"
    )
    assert "too complex" in result.error


def test_the_nulls_of_the_old_profiler_allow_anything_and_survive_saving():
    sets = ["values_to_be_in", "values_to_not_be_in", "most_common_value_to_be_in"]
    sets += [f"distinct_values_to_{verb}" for verb in ("be_in", "contain", "equal")]
    calls = {f"expect_column_{name}_set": {"column": "a", "value_set": None} for name in sets} | {
        "expect_table_columns_to_match_ordered_list": {"column_list": None},
        "expect_table_columns_to_match_set": {"column_set": None},
        "expect_column_values_to_be_in_type_list": {"column": "a", "type_list": None},
        "expect_column_mean_to_be_between": {"column": "a", "min_value": None, "max_value": None},
        "expect_column_kl_divergence_to_be_less_than": {
            "column": "a",
            "partition_object": None,
            "threshold": None,
        },
    }
    old = {"expectations": [{"expectation_type": type_, "kwargs": given} for type_, given in calls.items()]}
    suite = Suite.load(Suite.load(old).to_json_dict())
    assert [each.success for each in Validator(FRAME).validate(suite).results] == [True] * len(calls)
    assert not any(each.success for each in validator(z=[1]).validate(suite).results[:6])


def parameter(expression):
    return {"$PARAMETER": expression}


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("rows", 10),
        ("urn:great_expectations:validations:a:b", 7),
        ("my-limit", 4),
        ("trunc(rows * 0.95) - -1", 10),
        ("2 * 3 ^ 2 + text", 21),
        ("round(PI * rows) / 2", 15.5),
        ("day - timedelta(weeks=1)", dt.datetime(2025, 1, 24)),
        ("datetime(2025, 1, rows)", dt.datetime(2025, 1, 10)),
    ],
)
def test_a_parameter_is_a_name_or_an_expression(expression, value):
    suite = Suite().expect_column_max_to_be_between("x", parameter(expression))
    given = {"urn:great_expectations:validations:a:b": 7, "my-limit": 4, "text": "3", "day": "2025-01-31"}
    assert suite.filled({"rows": 10, **given}).expectations[0].kwargs["min_value"] == value


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"min_value": parameter("9 ^ 9 ^ 9 ^ 9")}, "cannot be computed"),
        ({"min_value": parameter("open(n)")}, "it may use numbers"),
        ({"min_value": 1, "mostly": parameter("n")}, "from 0 to 1"),
        ({"min_value": parameter("n"), "max_value": 1}, "5 is above max_value 1"),
    ],
)
def test_a_parameter_is_checked_like_any_value(kwargs, message):
    suite = Suite().expect_column_values_to_be_between("x", **kwargs)
    with pytest.raises(ConfigError, match=message):
        validator(x=[1]).validate(suite, parameters={"n": 5})


def test_parameters_have_saved_defaults_and_a_missing_one_fails_only_its_check(tmp_path):
    suite = Suite().expect_column_values_to_be_in_set("x", parameter("known"), mostly=parameter("share"))
    suite.expect_column_max_to_be_between("x", max_value=parameter("top")).parameters = {"top": 2}
    suite = Suite.load(suite.save(tmp_path / "suite.json"))
    data = validator(x=[1, 2])

    lacking, by_default = data.validate(suite).results
    assert (lacking.success, by_default.success) == (False, True)
    assert "known, share has no value" in lacking.error
    assert "value_set = known" in repr(suite)
    given = data.validate(suite, parameters={"known": {1}, "share": 0.5, "top": 1})
    assert [each.success for each in given.results] == [True, False]


def test_a_load_takes_each_suite_s_own_values_and_reads_the_clock_on_every_run():
    limit = Suite().expect_column_values_to_be_between("n", max_value=parameter("top"))
    limit.expect_column_max_to_be_between("at", max_value=parameter("now() + timedelta(days=top)"))
    strict, lenient = Suite.load(limit, on_fail="quarantine"), Suite.load(limit, on_fail="warn")
    strict.parameters, lenient.parameters = {"top": 5}, {"top": 1}
    table = Orders(Suite().extend(strict).extend(lenient), n="INTEGER", at="TIMESTAMP")

    first = table.run((2, dt.datetime(2025, 1, 1)), (9, dt.datetime(2025, 1, 1)))
    second = table.run((1, dt.datetime(2025, 1, 1)))

    assert [each.action for each in first] == ["quarantine", "none", "warn", "none"]
    assert [n for n, _ in table.rows()] == [1, 2]
    before, after = (results[1].expectation_config.kwargs["max_value"] for results in (first, second))
    assert before < after

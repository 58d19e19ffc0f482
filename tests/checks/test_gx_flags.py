"""An argument of Great Expectations that changes a verdict is honoured or refused, and never ignored."""

import datetime as dt

import pytest

import sql_source as dlt
from sql_source import Suite
from sql_source.core.errors import ConfigError
from tests.checks.helpers import validator

PARSE = {"parse_strings_as_datetimes": True}
DAYS = ["9 March 2024", "2024-03-10", "2024-03-11T01:00:00+02:00", "12/31/2024", None]


def unexpected(result):
    assert not result.error
    return result.result["partial_unexpected_list"]


def test_texts_compare_as_times():
    data = validator(at=[*DAYS, "soon"], end=["1 April 2024"] * 6)
    between = data.expect_column_values_to_be_between("at", "1 March 2024", "2024-03-10T23:00", **PARSE)
    assert unexpected(between) == ["12/31/2024", "soon"]
    some = ["2024-03-09", dt.date(2024, 3, 10)]
    assert unexpected(data.expect_column_values_to_be_in_set("at", some, **PARSE)) == [*DAYS[2:4], "soon"]
    assert unexpected(data.expect_column_values_to_not_be_in_set("at", some, **PARSE)) == [*DAYS[:2], "soon"]
    assert unexpected(data.expect_column_values_to_be_increasing("at", **PARSE)) == ["soon"]
    later = data.expect_column_pair_values_a_to_be_greater_than_b("end", "at", **PARSE)
    assert [at for _, at in unexpected(later)] == ["12/31/2024", None, "soon"]
    assert "'soon', which is not a date" in data.expect_column_max_to_be_between("at", "2024", **PARSE).error
    assert not data.expect_column_values_to_be_increasing(
        "end", True, parse_strings_as_datetimes=False
    ).success


def test_aggregates_and_their_format():
    result = validator(at=DAYS).expect_column_min_to_be_between(
        "at", "2024-03-09", "2024-03-09", output_strftime_format="%d.%m.%Y", **PARSE
    )
    assert (result.success, result.result) == (True, {"observed_value": "09.03.2024"})


def test_a_saved_flag_works_in_loads(db):
    db.run("CREATE TABLE t (id INT PRIMARY KEY, at VARCHAR(40))")
    suite = Suite().expect_column_values_to_be_between(
        "at", max_value="2024-06-01", on_fail="quarantine", **PARSE
    )
    suite.expect_column_min_to_be_between("at", "2024-03-09", "2024-03-09", **PARSE).save("t.json")
    assert not any(PARSE.keys() & each["kwargs"] for each in suite.to_json_dict()["expectations"])
    pipeline = dlt.pipeline("days")
    for rows in ([*enumerate(DAYS)][:2], [*enumerate(DAYS)][2:]):
        db.insert("t", rows)
        pipeline.run(dlt.sql_table(db.url, "t", incremental=dlt.incremental("id")).add_suite("t.json"))
    assert pipeline.dataset()('SELECT "at" FROM t__quarantine').fetchall() == [("12/31/2024",)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"auto": True}, "auto is not supported"),
        ({"min_value": 1, "windows": [{"range": 3}]}, "windows are not supported"),
        ({"row_condition": "x > 1", "condition_parser": "panda"}, "Did you mean 'pandas'"),
        ({"catch_exceptions": "no"}, "True or False"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Suite().expect_column_mean_to_be_between("x", **arguments)

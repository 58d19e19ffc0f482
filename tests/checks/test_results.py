"""Results in the shape that Great Expectations gives them."""

import json
from decimal import Decimal

import pytest

from sql_source.core.results import Validation
from tests.checks.helpers import validator

BASIC = {
    "element_count": 5,
    "unexpected_count": 3,
    "unexpected_percent": 75.0,
    "missing_count": 1,
    "missing_percent": 20.0,
    "unexpected_percent_total": 60.0,
    "unexpected_percent_nonmissing": 75.0,
    "partial_unexpected_list": [9, 7, 7],
}
SUMMARY = BASIC | {
    "partial_unexpected_counts": [{"value": 7, "count": 2}, {"value": 9, "count": 1}],
    "partial_unexpected_index_list": [0, 3, 4],
}
COMPLETE = SUMMARY | {"unexpected_list": [9, 7, 7], "unexpected_index_list": [0, 3, 4]}


def at_most_five(result_format):
    data = validator(id=list("abcde"), x=[9, 1, None, 7, 7])
    return data.expect_column_values_to_be_between("x", max_value=5, result_format=result_format)


@pytest.mark.parametrize(
    ("name", "wanted"), [("BOOLEAN_ONLY", {}), ("BASIC", BASIC), ("SUMMARY", SUMMARY), ("COMPLETE", COMPLETE)]
)
def test_the_four_formats(name, wanted):
    result = dict(at_most_five(name)["result"])
    assert ("SELECT" in result.pop("unexpected_index_query", "")) == (name == "COMPLETE")
    assert result == wanted


def test_the_long_form_of_a_format():
    form = {
        "partial_unexpected_count": 1,
        "unexpected_index_column_names": ["id"],
        "include_unexpected_rows": True,
    }
    result = at_most_five({"result_format": "SUMMARY", **form}).result
    assert result["partial_unexpected_index_list"] == result["unexpected_rows"] == [{"id": "a", "x": 9}]
    assert "partial_unexpected_list" not in at_most_five({"exclude_unexpected_values": True}).result


def test_a_validation_survives_json():
    data = validator(x=[Decimal("1.10"), Decimal("12345678901234567890.12")])
    data.expect_column_values_to_be_null("x", on_fail="quarantine", meta={"owner": "sales"})
    data.expect_column_to_exist("x")
    data.expect_column_values_to_be_null("y", on_fail="warn")
    validation = data.validate()

    back = Validation.from_json_dict(json.loads(json.dumps(validation.to_json_dict())))

    assert back.to_json_dict() == validation.to_json_dict()
    assert back.results[0].result["partial_unexpected_list"] == [1.1, "12345678901234567890.12"]
    assert [(r.action, r.error is None) for r in back.results] == [
        ("quarantine", True),
        ("none", True),
        ("warn", False),
    ]
    assert back["statistics"]["unsuccessful_expectations"] == 2
    assert repr(back).startswith("default: 1 of 3 checks passed\n  FAILED: x must be null. 2 of 2 rows")

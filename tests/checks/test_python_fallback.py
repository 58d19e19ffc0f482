"""Shortcuts that spare Python most values must give Python's own verdict."""

import datetime as dt
import json
import random
import sys
import warnings

import jsonschema
import pytest
from dateutil.parser import parse

from tests.checks.helpers import validator

COMPLETE = {"result_format": "COMPLETE"}


def refused(read, texts):
    def is_read(text):
        try:
            return read(text) is not False
        except (ValueError, OverflowError):
            return False

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [text for text in texts if not is_read(text)]


def test_dateutil():
    parts = [
        [
            "2020-01-05",
            "2020-02-30",
            "5/13/2021",
            "13/13/21",
            "May 5",
            "5 May",
            "Mon",
            "",
            "5 PM",
            "5h",
            "1:00",
        ],
        [" ", " ", "T", ", ", " at ", " +", "."],
        ["0", "00", "7", "12", "13", "23", "24", "99"],
        [":00", ":59", ":60", ":5", ":30:59", ":30:60", ":30:15.123456789", ":30.5"],
        ["", "", " AM", " PM", "pm", " P"],
        ["", "", "Z", " UTC", "+05:30", " -0800", "+25:00", " EST", " 2021", "x"],
    ]
    rng = random.Random(0)
    texts = ["".join(map(rng.choice, parts)) for _ in range(8000)]
    result = validator(x=texts).expect_column_values_to_be_dateutil_parseable("x", **COMPLETE)
    assert result.result["unexpected_list"] == refused(parse, texts)


def test_fractions_of_a_second():
    texts = ["01:02.123456", "01:02.1", "01:02.1234567", "01:02.", "01:61.000000", "01:02,123456"]
    result = validator(x=texts).expect_column_values_to_match_strftime_format("x", "%M:%S.%f", **COMPLETE)
    assert result.result["unexpected_list"] == refused(lambda t: dt.datetime.strptime(t, "%M:%S.%f"), texts)


DOCUMENTS = [
    *("1", "1.0", "0.07", "NaN", "[1e999]", "-Infinity", str(2**53 + 1), "true", "null", "[1, 1.0]", "{"),
    *('"naïve"', r'"a\n"', r'"\ud800"', '"x!"', '{"é": 1}', '{"a": "b"}', '{"a": {"a": 1}}'),
]


@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "maximum": 2**53},
        {"type": ["number", "array"], "items": {"maximum": 5}, "uniqueItems": True},
        {"multipleOf": 0.01},
        {"enum": [1, None]},
        {"type": "string", "pattern": r"^\w+$", "format": "email"},
        {"maxLength": 5},
        {"patternProperties": {r"^\w$": {"type": "string"}}},
        {"type": ["object", "integer"], "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
        {"$schema": "http://json-schema.org/draft-07/schema#", "contentEncoding": "base64"},
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "integer"},
    ],
    ids=str,
)
def test_json_schema(schema, is_quick, monkeypatch):
    if not is_quick:
        monkeypatch.setitem(sys.modules, "jsonschema_rs", None)
    documents = [d for d in DOCUMENTS if "multipleOf" not in schema or d not in ("NaN", "-Infinity")]
    exact = jsonschema.validators.validator_for(schema)(schema)
    result = validator(x=documents).expect_column_values_to_match_json_schema("x", schema, **COMPLETE)
    assert result.result["unexpected_list"] == refused(
        lambda text: exact.is_valid(json.loads(text)), documents
    )


def test_values_are_asked_about_a_few_at_a_time():
    result = validator(x=[f"n{n}" for n in range(45_000)] * 2).expect_column_values_to_match_regex(
        "x", r"(?<=[02468])$"
    )
    assert result.result["unexpected_count"] == 45_000

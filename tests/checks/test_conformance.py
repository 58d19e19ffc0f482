"""Great Expectations' own test cases."""

import datetime as dt
import json
from pathlib import Path

import pyarrow as pa
import pytest

from sql_source.explore.validator import Validator

FILE = Path(__file__).parents[3] / "shared" / "conformance" / "gx_cases.jsonl"
CASES = [json.loads(line) for line in FILE.read_text(encoding="utf-8").splitlines()] if FILE.exists() else []


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(item) for key, item in value.items()}
    if isinstance(value, list):
        return [close_to(item) for item in value]
    return pytest.approx(value, rel=1e-6) if isinstance(value, float) else value


@pytest.mark.skipif(not CASES, reason="the cases are not beside the project")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["type"])
def test_case(case):
    data = dict(case["data"])
    for name in case.get("timestamps", ()):
        data[name] = [text and dt.datetime.fromisoformat(text) for text in data[name]]

    result = getattr(Validator(pa.table(data)), case["type"])(**case["kwargs"], result_format="COMPLETE")

    assert result.error is None
    found = {"success": result.success, **result.to_json_dict()["result"]}
    assert {key: found[key] for key in case["want"]} == close_to(case["want"])

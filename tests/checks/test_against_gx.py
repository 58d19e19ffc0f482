"""Great Expectations itself, on pandas, as the oracle for random tables and for saved suites."""

import json
import math
import os
import random
import sys
import warnings

import pytest

from sql_source.checks import Suite
from sql_source.core.results import Expectation, jsonable
from sql_source.explore.validator import Validator
from tests.checks.cases import random_calls, random_table

os.environ["GX_ANALYTICS_ENABLED"] = "false"
with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
    warnings.simplefilter("ignore")
    # GX imports Spark Connect, which takes a test worker for a doctest run, and exits.
    patch.setitem(sys.modules, "pyspark.sql.connect", None)
    gx = pytest.importorskip("great_expectations")

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(int(os.environ.get("GX_SEEDS", "6")))
NOT_ON_PANDAS = ("like_pattern", "other_table", "query_results", "unexpected_rows")


def our_suite(seed):
    return Suite("random", [Expectation(*call) for call in random_calls(random.Random(seed))])


def their_suite(saved):
    return gx.ExpectationSuite(**json.loads(json.dumps(saved)))


def comparable(value):
    """The same for both: pandas has floats where a column of integers lacks values."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else round(value, 8)
    return None if value == "NaT" else value


@pytest.fixture(scope="module")
def batch_definition():
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    return (
        context.data_sources.add_pandas("memory")
        .add_dataframe_asset("data")
        .add_batch_definition_whole_dataframe("all")
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_same_verdicts_counts_and_values(seed, batch_definition):
    table = random_table(random.Random(seed))
    frame = table.to_pandas().astype(dict.fromkeys(["word", "day", "doc"], object))
    batch = batch_definition.get_batch({"dataframe": frame})
    validator = Validator(table)
    differences = []
    for expectation in our_suite(seed).expectations:
        saved = Suite("one", [expectation]).to_json_dict()
        if not saved["expectations"] or any(word in expectation.type for word in NOT_ON_PANDAS):
            continue
        if "value_pairs_set" in expectation.kwargs and "row_condition" in expectation.kwargs:
            continue  # there it loses the condition
        saved["expectations"][0]["kwargs"] = expectation.kwargs
        theirs = batch.validate(
            gx.ExpectationSuite(**saved).expectations[0], result_format="COMPLETE"
        ).to_json_dict()
        (ours,) = validator.validate(Suite("one", [expectation]), result_format="COMPLETE").results
        wanted = {"success": theirs["success"], **theirs["result"]}
        found = jsonable({"success": ours.success, **ours.result})
        if "type" in expectation.type:
            wanted.pop("observed_value")  # each names types in its own way
        for result in (wanted, found):
            # It lists missing values in no fixed order.
            result["partial_missing_list"] = len(result.get("partial_missing_list", ()))
        for key in wanted.keys() - {"unexpected_index_query", "partial_unexpected_counts"}:
            if comparable(found.get(key, "absent")) != comparable(wanted[key]):
                differences.append((expectation, key, found.get(key, "absent"), wanted[key]))
    assert not differences, "\n".join(map(str, differences))


def test_gx_reads_a_saved_suite_and_we_read_it_back():
    gx.get_context(mode="ephemeral")
    suite = our_suite(0)
    suite.expect_column_values_to_not_be_null("b", on_fail="quarantine", scope="load", row_condition="a > 1")
    suite.expect_column_values_to_not_be_null("id", on_fail="warn", meta={"notes": "**key**"})

    theirs = their_suite(suite.to_json_dict())
    back = Suite.load(theirs)

    assert len(theirs.expectations) == len(suite.expectations) - 4
    assert [(e.type, e.on_fail, e.meta) for e in back.expectations] == [
        (e.type, e.on_fail, e.meta) for e in suite.expectations
    ]
    validator = Validator(random_table(random.Random(0)))
    assert [r.success for r in validator.validate(back).results] == [
        r.success for r in validator.validate(suite).results
    ]

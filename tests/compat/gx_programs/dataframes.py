"""Expectations and suites on a DataFrame."""

import copy
import json

import great_expectations as gx
import great_expectations.expectations as gxe
import pandas as pd
from great_expectations.core import ExpectationSuite
from great_expectations.core.result_format import ResultFormat
from great_expectations.exceptions import DataContextError, SuiteParameterError
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.expectations.metadata_types import FailureSeverity
from great_expectations.expectations.row_conditions import Column


def say(label, value):
    print(label, json.dumps(value, sort_keys=True))


def error_of(kind, call):
    try:
        call()
    except kind:
        return kind.__name__
    return "no error"


parcels = pd.DataFrame(
    {
        "id": [1, 2, 3, 4, 5, 5],
        "grams": [120.0, 950.0, None, 31000.0, 480.0, 15.0],
        "limit": [500, 500, 500, 20000, 500, 20],
        "zone": ["north", "south", "north", "moon", None, "south"],
    },
    index=[10, 20, 30, 40, 50, 60],
)
context = gx.get_context()
context.variables.progress_bars = {"globally": False}
asset = context.data_sources.add_pandas(name="memory").add_dataframe_asset(name="parcels")
batch = asset.add_batch_definition_whole_dataframe("all").get_batch(batch_parameters={"dataframe": parcels})
say("batch", [batch.id, batch.columns(), batch.head(n_rows=2).data["id"].tolist()])

light = gx.expectations.ExpectColumnValuesToBeBetween(column="grams", min_value=20, max_value=20000)
result = batch.validate(light)
say("one", result.describe_dict())
say("members", [result["success"], result.expectation_config.type, result.expectation.max_value])
say("printed", json.loads(str(result))["result"]["unexpected_count"])
light.mostly = 0.5
say("changed", batch.validate(light, result_format=ResultFormat.BOOLEAN_ONLY).describe_dict())
say("complete", batch.validate(light, result_format="COMPLETE").result["unexpected_index_list"])
say(
    "dict",
    batch.validate(light, result_format={"result_format": "BASIC", "partial_unexpected_count": 1}).result,
)
say("defaults", [light.strict_min, light.severity.value, light.expectation_type, light.configuration.kwargs])

conditions = {
    "object": (Column("zone") == "north") | (Column("grams") > 900) & Column("zone").is_not_null(),
    "not": Column("zone") != "north",
    "set": Column("zone").is_not_in(["south"]) & Column("id").is_in([1, 4, 5]),
    "columns": Column("grams") != Column("limit"),
}
for name, condition in conditions.items():
    found = batch.validate(gxe.ExpectColumnValuesToBeNull(column="id", row_condition=condition))
    say(f"condition {name}", found.result["partial_unexpected_index_list"])
for text, parser in [
    ('grams > limit & zone.str.startswith("s")', "pandas"),
    ('col("id")>3', "great_expectations"),
]:
    chosen = gxe.ExpectColumnValuesToBeNull(column="id", row_condition=text, condition_parser=parser)
    say(f"condition {parser}", batch.validate(chosen).result["partial_unexpected_index_list"])


suite = context.suites.add(ExpectationSuite(name="parcels", notes="From the depot.", meta={"owner": "depot"}))
suite.add_expectation(gxe.ExpectColumnValuesToBeUnique(column="id", severity="warning", meta={"ticket": 7}))
suite.add_expectation(
    gxe.ExpectColumnValuesToBeInSet(
        column="zone",
        value_set=["north", "south"],
        severity=FailureSeverity.INFO,
        notes="Ask the drivers.",
        description="We deliver there.",
    )
)
rows = suite.add_expectation(gxe.ExpectTableRowCountToBeBetween(min_value={"$PARAMETER": "rows - 2"}))
suite.add_expectation(gxe.ExpectColumnMaxToBeBetween(column="id", max_value={"$PARAMETER": "top"}))
suite.add_expectation(gxe.ExpectColumnMinToBeBetween(column="id", min_value=1))
suite.add_expectation(gxe.ExpectColumnMinToBeBetween(column="id", min_value=0))
suite.add_expectation(gxe.ExpectColumnMinToBeBetween(column="id", min_value=0))
values = {"rows": 8, "top": 5}
found = batch.validate(suite, expectation_parameters=values)
say("suite", found.describe_dict())
say("worst", [found.get_max_severity_failure().value, FailureSeverity.CRITICAL > FailureSeverity.WARNING])
failed = found.get_failed_validation_results().results
say(
    "failed",
    [[each.expectation_config.description, each.expectation_config.severity.value] for each in failed],
)
say("no value", error_of(SuiteParameterError, lambda: batch.validate(suite)))

rows.min_value = 7
rows.save()
suite.delete_expectation(suite.expectations[-1])
again = context.suites.get("parcels")
say(
    "saved",
    [[type(each).__name__, each.notes, each.meta or {}, each.severity.value] for each in again.expectations],
)
say("saved suite", [again.notes, again.meta["owner"], again.expectations[2].min_value])
say("again", batch.validate(again, expectation_parameters=values).statistics)
say("taken", error_of(DataContextError, lambda: context.suites.add(gx.ExpectationSuite(name="parcels"))))
say("absent", error_of(DataContextError, lambda: context.suites.get("letters")))

configuration = ExpectationConfiguration(type="expect_column_to_exist", kwargs={"column": "id"})
other = gx.core.expectation_suite.ExpectationSuite(
    name="other",
    expectations=[copy.copy(light), configuration, gxe.ExpectColumnValuesToNotBeNull(column="nowhere")],
)
found = batch.validate(context.suites.add_or_update(other))
say("order", [[each.expectation_config.type, each.success] for each in found.results])
context.suites.delete("parcels")
say("names", [each.name for each in context.suites.all()])
looser = ExpectationConfiguration(type=light.expectation_type, kwargs={"column": "grams", "max_value": 40000})
other.add_expectation_configuration(expectation_configuration=looser)
say(
    "replaced",
    [len(other.expectations), int(other.expectations[0].max_value), other.expectations[0].min_value],
)
say("kept", error_of(DataContextError, lambda: other.add_expectation_configuration(looser, "domain", False)))
say(
    "given",
    [
        "min_value" in other.expectations[0].dict(exclude_none=True),
        "column" in light.dict(exclude={"column"}),
    ],
)
say(
    "metadata",
    context.data_sources.pandas_default.read_dataframe(parcels, batch_metadata={"a": 1}).metadata["a"],
)
say("default", context.data_sources.pandas_default.read_dataframe(parcels).validate(light).success)

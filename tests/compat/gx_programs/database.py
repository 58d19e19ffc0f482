"""Tables, queries, validation definitions and a checkpoint with actions."""

import json
import os
import sqlite3
from contextlib import closing
from typing import Literal

import great_expectations as gx
from great_expectations import expectations as gxe
from great_expectations.checkpoint import (
    ActionContext,
    CheckpointResult,
    UpdateDataDocsAction,
    ValidationAction,
)
from great_expectations.exceptions.exceptions import NoAvailableBatchesError
from great_expectations.expectations.row_conditions import Column


def say(label, value):
    print(label, json.dumps(value, sort_keys=True))


def error_of(kind, call):
    try:
        call()
    except kind:
        return kind.__name__
    return "no error"


def run(script):
    with closing(sqlite3.connect("library.db")) as db:
        db.executescript(script)


run(
    """
    CREATE TABLE members (id INTEGER PRIMARY KEY, name TEXT);
    CREATE TABLE loans (id INTEGER PRIMARY KEY, member_id INTEGER, days INTEGER, lent_on DATE);
    INSERT INTO members VALUES (1, 'Ada'), (2, NULL);
    INSERT INTO loans VALUES (1, 1, 14, '2024-12-30'), (2, 2, 45, '2025-01-05'), (3, 9, 7, '2025-01-05'),
        (4, 1, NULL, '2025-02-11'), (5, 8, 21, '2025-02-12');
    """
)
os.environ["LIBRARY_URL"] = "sqlite:///library.db"
context = gx.get_context(mode="ephemeral")
source = context.data_sources.add_sqlite("library", connection_string="${LIBRARY_URL}")
loans = source.add_table_asset(name="loans", table_name="loans", batch_metadata={"desk": 1})
long_loans = source.add_query_asset(name="long", query="SELECT id, days FROM loans WHERE days > 10")
whole = loans.add_batch_definition_whole_table("whole")
yearly = loans.add_batch_definition_yearly(name="yearly", column="lent_on", sort_ascending=False)
monthly = loans.add_batch_definition_monthly(name="monthly", column="lent_on")
daily = loans.add_batch_definition_daily(name="daily", column="lent_on")

count = gxe.ExpectTableRowCountToEqual(value=2)
say("months", monthly.get_batch_identifiers_list())
for definition, wanted in [
    (whole, None),
    (yearly, None),
    (monthly, None),
    (monthly, {"year": 2024}),
    (daily, {"year": 2025, "month": 1, "day": 5}),
    (long_loans.add_batch_definition_whole_table("whole"), None),
]:
    batch = definition.get_batch(batch_parameters=wanted)
    say("rows", [batch.id, batch.validate(count).result])
say("none", error_of(NoAvailableBatchesError, lambda: monthly.get_batch({"year": 1999})))
say("no source", error_of(KeyError, lambda: context.data_sources.get("shop")))
say("no asset", error_of(LookupError, lambda: source.get_asset("members")))
say("no definition", error_of(KeyError, lambda: loans.get_batch_definition("hourly")))
say("asset taken", error_of(ValueError, lambda: source.add_table_asset("loans")))
say("assets", sorted(context.data_sources.get("library").get_asset_names()))
say(
    "older call",
    context.get_datasource(name="library").get_asset("loans").get_batch_definition("monthly").name,
)

batch = whole.get_batch()
say("before", batch.validate(count).result)
run("INSERT INTO loans VALUES (6, 2, 3, '2025-02-20')")
say("after", batch.validate(count).result)

for condition in [Column("days") != 7, Column("days").is_not_in([7]) | (Column("id") == 3), 'col("days")!=7']:
    parser = "great_expectations" if isinstance(condition, str) else None
    chosen = gxe.ExpectTableRowCountToEqual(value=4, row_condition=condition, condition_parser=parser)
    say("condition", batch.validate(chosen).result)

orphans = gxe.UnexpectedRowsExpectation(
    unexpected_rows_query="SELECT l.id FROM {batch} AS l LEFT JOIN members m ON m.id = l.member_id "
    "WHERE m.id IS NULL"
)
sundays = gxe.UnexpectedRowsExpectation(
    unexpected_rows_query="SELECT id FROM {batch} WHERE strftime('%w', lent_on) = '0'"
)
for definition in (whole, monthly):
    for query in (orphans, sundays):
        say("query", definition.get_batch().validate(query, result_format="COMPLETE").result)
same = gxe.ExpectQueryResultsToMatchComparison(
    base_query="SELECT DISTINCT member_id AS id FROM {batch} WHERE member_id < 3",
    comparison_data_source_name="library",
    comparison_query="SELECT id FROM members",
)
say("comparison", batch.validate(same).success)

suite = gx.ExpectationSuite(name="loans")
suite.add_expectation(gxe.ExpectColumnValuesToNotBeNull(column="days", mostly=0.6))
suite.add_expectation(gxe.ExpectColumnMaxToBeBetween(column="days", max_value={"$PARAMETER": "longest"}))
suite.add_expectation(orphans)
context.suites.add(suite)
by_month = context.validation_definitions.add(
    gx.ValidationDefinition(name="by month", data=monthly, suite=suite)
)
by_day = context.validation_definitions.add(gx.ValidationDefinition(name="by day", data=daily, suite=suite))
result = by_month.run(batch_parameters={"year": 2025, "month": 1}, expectation_parameters={"longest": 30})
say("definition", result.describe_dict())
say("its batch", [result.suite_name, result.asset_name, result.batch_parameters, result.batch_id])
say("unexpected rows", by_month.get_unexpected_rows(orphans, batch_parameters={"month": 1}))


class Announce(ValidationAction):
    type: Literal["announce"] = "announce"
    word: str
    times: int = 1

    def run(self, checkpoint_result: CheckpointResult, action_context: ActionContext | None = None) -> dict:
        built = len(action_context.filter_results(UpdateDataDocsAction))
        say("action", [self.word * self.times, checkpoint_result.name, checkpoint_result.success, built])
        return {}


context.checkpoints.add(
    gx.Checkpoint(
        name="nightly",
        validation_definitions=[by_month, by_day],
        actions=[Announce(name="shout", word="ho", times=2), UpdateDataDocsAction(name="docs")],
        result_format={"result_format": "BASIC"},
    )
)
result = context.checkpoints.get("nightly").run(
    expectation_parameters={"longest": 30}, run_id=gx.RunIdentifier(run_name="tuesday")
)
say("checkpoint", json.loads(result.describe()))
for key, found in result.run_results.items():
    names = [key.expectation_suite_identifier.name, key.batch_identifier, found.meta["run_id"].run_name]
    say("key", [*names, found["statistics"]["unsuccessful_expectations"]])

"""A saved project with files and a database. The first run defines it, and each later one only runs it."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import great_expectations as gx
from great_expectations.checkpoint.actions import UpdateDataDocsAction
from great_expectations.core.validation_definition import ValidationDefinition
from great_expectations.exceptions import DataContextError
from great_expectations.expectations import ExpectColumnSumToBeBetween, ExpectColumnValuesToBeOfType
from great_expectations.expectations.core.expect_column_values_to_not_be_null import (
    ExpectColumnValuesToNotBeNull,
)


def say(label, value):
    print(label, json.dumps(value, sort_keys=True))


class ExpectNamedStation(ExpectColumnValuesToNotBeNull):
    column: str = "station"


def define():
    context = gx.get_context(mode="file")
    suite = context.suites.add(gx.ExpectationSuite(name="rain.daily"))
    suite.add_expectation(ExpectColumnSumToBeBetween(column="mm", max_value={"$PARAMETER": "flood"}))
    suite.add_expectation(ExpectNamedStation(severity="info"))

    folder = context.data_sources.add_pandas_filesystem(name="exports", base_directory="exports")
    files = folder.add_csv_asset(name="rain", sep=";")
    memory = context.data_sources.add_or_update_pandas("single")
    table = context.data_sources.add_sqlite("gauges", connection_string="sqlite:///rain.db").add_table_asset(
        "rain"
    )
    definitions = {
        "newest": files.add_batch_definition_monthly(
            "monthly", regex=r"rain-(?P<month>\d+)-(?P<year>\d+)\.csv"
        ),
        "path": files.add_batch_definition_path("december", path="rain-12-2024.csv"),
        "single": memory.add_csv_asset(
            "one", filepath_or_buffer="exports/rain-12-2024.csv", sep=";", nrows=1
        ).add_batch_definition_whole_dataframe("all"),
        "table": table.add_batch_definition_yearly("yearly", column="day"),
    }
    validations = [
        context.validation_definitions.add(ValidationDefinition(name=name, data=data, suite=suite))
        for name, data in definitions.items()
    ]
    actions = [UpdateDataDocsAction(name="docs")]
    context.checkpoints.add(
        gx.checkpoint.Checkpoint(name="rain", validation_definitions=validations, actions=actions)
    )


Path("exports").mkdir(exist_ok=True)
Path("exports/rain-12-2024.csv").write_text("station;mm\n007;4\n008;30\n")
Path("exports/rain-01-2025.csv").write_text("station;mm\n007;1\n;2\n")
with closing(sqlite3.connect("rain.db")) as db:
    db.executescript(
        "DROP TABLE IF EXISTS rain; CREATE TABLE rain (station TEXT, mm INTEGER, day DATE);"
        "INSERT INTO rain VALUES ('007', 40, '2024-05-01'), ('007', 9, '2025-05-01')"
    )
try:
    gx.get_context().checkpoints.get("rain")
except DataContextError:
    define()

context = gx.get_context()
say("mode", context.mode)
say("sources", sorted(set(context.data_sources.all()) - {"default_pandas_datasource"}))
say("definitions", sorted(each.name for each in context.validation_definitions.all()))
result = context.checkpoints.get("rain").run(expectation_parameters={"flood": 10})
for found in result.run_results.values():
    worst = found.get_max_severity_failure()
    say("result", [found.batch_id, int(found.results[0].result["observed_value"]), worst and worst.value])
monthly = context.data_sources.get("exports").get_asset("rain").get_batch_definition("monthly")
say("files", monthly.get_batch_identifiers_list())
batch = monthly.get_batch({"year": "2024", "month": "12"})
say("type", batch.validate(ExpectColumnValuesToBeOfType(column="station", type_="int64")).success)
batch = context.data_sources.pandas_default.read_csv(
    "exports/rain-12-2024.csv", sep=";", dtype={"station": str}
)
say("read", batch.head().data["station"].tolist())
say("sites", list(context.build_data_docs()))

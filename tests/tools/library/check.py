"""Check the loans that were loaded."""

import duckdb
import great_expectations as gx
import great_expectations.expectations as gxe

with duckdb.connect("library.duckdb", read_only=True) as db:
    loans = db.sql("SELECT id, days, _dlt_id, _dlt_load_id FROM raw.loans ORDER BY id, days").df()

context = gx.get_context(mode="ephemeral")
asset = context.data_sources.add_pandas("copy").add_dataframe_asset(name="loans")
suite = context.suites.add(gx.ExpectationSuite(name="loans"))
suite.add_expectation(gxe.ExpectColumnValuesToBeBetween(column="days", min_value=1, max_value=30))
suite.add_expectation(gxe.ExpectColumnValuesToBeUnique(column="_dlt_id"))
suite.add_expectation(gxe.ExpectColumnValuesToNotBeNull(column="_dlt_load_id"))
definition = context.validation_definitions.add(
    gx.ValidationDefinition(name="loans", data=asset.add_batch_definition_whole_dataframe("all"), suite=suite)
)
checkpoint = context.checkpoints.add(gx.Checkpoint(name="nightly", validation_definitions=[definition]))
(result,) = checkpoint.run(batch_parameters={"dataframe": loans}).run_results.values()
for each in sorted(result.results, key=lambda each: each.expectation_config.type):
    print(each.expectation_config.type, each.success, each.result["partial_unexpected_list"])

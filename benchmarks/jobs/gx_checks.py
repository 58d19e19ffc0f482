"""The 20 checks in Great Expectations, as one suite on pandas, its fastest engine."""

import great_expectations as gx
import pyarrow as pa
from great_expectations.expectations.registry import get_expectation_impl
from lineitem_checks import add_checks


class SuiteBuilder:
    """Collects `expect_*` calls. GX's own validator would run each one as it came, which is slower."""

    def __init__(self):
        self.suite = gx.ExpectationSuite("lineitem")

    def __getattr__(self, name):
        return lambda **arguments: self.suite.add_expectation(get_expectation_impl(name)(**arguments))


context = gx.get_context(mode="ephemeral")
context.variables.progress_bars = {"globally": False}
asset = context.data_sources.add_pandas("memory").add_dataframe_asset("lineitem")
batches = asset.add_batch_definition_whole_dataframe("whole")
builder = SuiteBuilder()
add_checks(builder)


def to_frame(table):
    """With floats and native dates, since GX is several times slower on Python objects."""
    fields = [
        field.with_type(pa.float64()) if pa.types.is_decimal(field.type) else field for field in table.schema
    ]
    return table.cast(pa.schema(fields)).to_pandas(date_as_object=False)


def validate(frame):
    result = batches.get_batch({"dataframe": frame}).validate(builder.suite)
    assert result.statistics["successful_expectations"] == 20, result.describe()

"""The 20 checks on an Arrow table."""

import pyarrow.parquet as pq
from call_timer import time_call
from lineitem_checks import add_checks
from load import asked

from sql_source import Suite, Validator

suite = Suite("lineitem")
add_checks(suite)
validation = time_call(lambda table: Validator(table).validate(suite), pq.read_table(asked().source))
assert [result.success for result in validation.results] == [True] * 20, validation

"""A profile of an Arrow table, with its candidate suite."""

import pyarrow.parquet as pq
from call_timer import time_call
from load import asked

from sql_source import Validator, profile

table = pq.read_table(asked().source)
suite = time_call(lambda data: profile(data).suite, table)
assert len(suite.expectations) >= table.num_columns
assert Validator(table).validate(suite).success

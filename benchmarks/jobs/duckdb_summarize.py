"""DuckDB's own statistics of an Arrow table. They have no histograms, top values or suite."""

import duckdb
import pyarrow.parquet as pq
from call_timer import time_call
from load import asked


def summarize(data):
    duckdb.register("data", data)
    return duckdb.sql("SUMMARIZE data").fetchall()


table = pq.read_table(asked().source)
assert len(time_call(summarize, table)) == table.num_columns

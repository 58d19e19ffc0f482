"""The 20 checks on a DataFrame, by pandera or Great Expectations."""

from importlib import import_module

import pyarrow.parquet as pq
from call_timer import time_call
from load import asked

load = asked()
checker = import_module(f"{load.checker}_checks")
time_call(checker.validate, checker.to_frame(pq.read_table(load.source)))

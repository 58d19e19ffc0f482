"""Ages a destination by copying the records of its one run, since 10,000 real runs take hours."""

from __future__ import annotations

from pathlib import Path

import duckdb

from benchmarks.jobs.load import DATASET

# The tables that grow with every run, and the column in each that names the run.
_RECORDS = {
    "_sql_source_loads": "load_id",
    "_sql_source_checks": "load_id",
    "_dlt_loads": "load_id",
    "_dlt_pipeline_state": "_dlt_load_id",
}


def lengthen_history(file: Path, runs: int) -> None:
    with duckdb.connect(file) as duck:
        duck.execute(f"USE {DATASET}")
        tables = {name for (name,) in duck.sql("SHOW TABLES").fetchall()}
        for table in tables & _RECORDS.keys():
            run = _RECORDS[table]
            copies = (
                f"SELECT past.* REPLACE ('0.' || n AS {run}) FROM {table} AS past, range(1, {runs}) AS t(n)"
            )
            duck.execute(f"INSERT INTO {table} {copies}")
